"""Pointers and structs, and the bytes of any value. Every access is checked."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast, overload

from sfi._errors import BadRange
from sfi.stubs import model
from sfi.stubs.model import Array, Field, Float, Int, Record, Signature, Type, Void
from sfi.stubs.runtime.memory import Allocation, Copy, Memory, located
from sfi.stubs.runtime.numbers import decode_number, encode_number, from_bits, in_range

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
Got = TypeVar("Got")
Given = TypeVar("Given")

INTEGER_FORMATS, FLOAT_FORMATS = "?hHiIlLqQnN", "fdg"
_WIDE_TEXT_FORMATS = "uw"

_classes: dict[Record, type[Struct]] = {}


class Place(NamedTuple):
    memory: Memory | Copy
    address: int
    type: Type
    length: int | None = None
    """How many elements are there, if the host knows."""
    owner: Allocation | None = None

    @property
    def origin(self) -> Memory:
        return self.memory.origin if isinstance(self.memory, Copy) else self.memory

    @property
    def step(self) -> int:
        return model.step_of(self.type)

    def usable(self) -> int:
        if self.owner is not None and not self.owner.block:
            raise BadRange("this memory has been freed")
        return self.address

    def span(self, count: int | None) -> tuple[int, int]:
        """The address and size of `count` elements, or of all."""
        count = self.length if count is None else operator.index(count)
        if count is None:
            raise TypeError("the length behind this pointer is not known, so give a count")
        if count < 0 or (self.length is not None and count > self.length):
            raise BadRange(f"{count} elements are not within {self.length or 'the domain'}")
        return self.usable(), count * self.step

    def moved(self, count: int) -> Place:
        if not self.step:
            raise TypeError("the size of what this points to is not known")
        length = self.length - count if self.length is not None and count >= 0 else None
        if length is not None and length < 0:
            raise IndexError(f"index {count} of {self.length}")
        return self._replace(address=self.address + count * self.step, length=length)

    def element(self, index: int) -> Place:
        if isinstance(self.type, Void):
            raise TypeError("this points to void; cast it, or use `read`")
        if self.length is not None and not 0 <= index < self.length:
            raise IndexError(f"index {index} of {self.length}")
        return self.moved(operator.index(index))

    def indices(self, part: slice) -> range:
        if self.length is not None:
            return range(self.length)[part]
        if part.stop is None or min(part.start or 0, part.stop, part.step or 0) < 0:
            raise TypeError("the length behind this pointer is not known, so give an end")
        return range(part.stop)[part]


class Reference:
    """Its one attribute has a name that no C field is likely to want."""

    __slots__ = ("_sfi_place",)

    def __init__(self, place: Place) -> None:
        self._sfi_place = place

    def __int__(self) -> int:
        return self._sfi_place.address

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._sfi_place[:2] == self._sfi_place[:2]

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        place = self._sfi_place
        where = "by value" if isinstance(place.memory, Copy) else f"at {place.address:#x}"
        return f"<{describe(place.type)} {where}>"

    def __iter__(self) -> Iterator[Any]:
        place = self._sfi_place
        if place.length is None:
            raise TypeError("the length behind this pointer is not known")
        return (load(place.element(index)) for index in range(place.length))


class Pointer(Reference, Generic[T]):
    """A pointer into a domain, or an array there. A null pointer is None."""

    __slots__ = ()

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[each] for each in self._sfi_place.indices(index)]
        return cast(T, load(self._sfi_place.element(index)))

    def __setitem__(self, index: int, value: object) -> None:
        store(self._sfi_place.element(index), value)

    def __add__(self, count: int) -> Pointer[T]:
        return Pointer(self._sfi_place.moved(count))

    @overload
    def __sub__(self, other: int) -> Pointer[T]: ...
    @overload
    def __sub__(self, other: Pointer[T]) -> int: ...
    def __sub__(self, other: int | Pointer[T]) -> Pointer[T] | int:
        if not isinstance(other, Pointer):
            return self + -other
        ours, theirs = self._sfi_place, other._sfi_place
        if ours.memory is not theirs.memory or not 0 < ours.step == theirs.step:
            raise TypeError(f"{self!r} and {other!r} are not in one array")
        return (ours.address - theirs.address) // ours.step

    def __bytes__(self) -> bytes:
        return self.read()

    def __len__(self) -> int:
        return self._sfi_place.span(None)[1] // (self._sfi_place.step or 1)

    def __call__(self, *arguments: object) -> Any:
        place = self._sfi_place
        if not isinstance(place.type, Signature):
            raise TypeError(f"{self!r} is not a function")
        _ = place.origin.domain
        return place.origin.resolver.function_at(place.address, place.type)(*arguments)

    def read(self, count: int | None = None) -> bytes:
        """Copies out `count` elements."""
        return self._sfi_place.memory.read(*self._sfi_place.span(count))

    def write(self, data: object) -> None:
        """Sets the first elements from a buffer, a string or a sequence."""
        fill(self._sfi_place, data)

    def read_string(self, limit: int = 1 << 32) -> bytes:
        """Copies out a string, which must end within `limit` bytes."""
        place = self._sfi_place
        if place.length is None and isinstance(place.memory, Memory):
            return place.memory.domain.read_string(place.usable(), limit)
        text, end, _ = self.read()[:limit].partition(b"\0")
        if not end:
            raise BadRange("the string does not end within its array")
        return text

    def view(self, count: int | None = None) -> memoryview:
        """The bytes of `count` elements, writable and with no copy."""
        place = self._sfi_place
        address, size = place.span(count)
        if isinstance(place.memory, Copy):
            return memoryview(place.memory.data)[address : address + size]
        return place.memory.view(address, size, place.owner)


class Struct(Reference):
    """A struct or a union, or a pointer to one. Generated classes add its fields."""

    __slots__ = ()

    def __getitem__(self, index: int) -> Self:
        return type(self)(self._sfi_place.element(index))

    def __bytes__(self) -> bytes:
        place = self._sfi_place
        first = place.element(0)
        return first.memory.read(*first.span(place.length or 1))

    def __eq__(self, other: object) -> bool:
        """Those that came by value are equal if their fields are. The rest are pointers."""
        if not isinstance(other, Struct):
            return super().__eq__(other)
        ours, theirs = self._sfi_place, other._sfi_place
        if isinstance(ours.memory, Copy) and isinstance(theirs.memory, Copy):
            return ours.type is theirs.type and _content(ours) == _content(theirs)
        return super().__eq__(other)

    def __hash__(self) -> int:
        return 0 if isinstance(self._sfi_place.memory, Copy) else super().__hash__()


def _content(place: Place) -> object:
    """What a value means, which leaves its padding out."""
    type = place.type
    if isinstance(type, Array):
        elements = place._replace(type=type.element, length=type.count)
        return [_content(elements.element(index)) for index in range(type.count)]
    if not isinstance(type, Record) or type.kind == "complex":
        return load(place)
    struct = Struct(place)
    members: list[Member[object, object]] = [*map(Member, type.members())]
    return [it.__get__(struct) if it.field.width else _content(it._place(struct)) for it in members]


class Member(Generic[Got, Given]):
    def __init__(self, field: Field) -> None:
        self.field = field

    def _place(self, struct: Struct) -> Place:
        memory, address, _, _, owner = struct._sfi_place.element(0)
        return Place(memory, address + self.field.offset, self.field.type, 1, owner)

    def __get__(self, struct: Struct | None, _: object = None) -> Got:
        return cast(Got, self if struct is None else self._load(self._place(struct)))

    def _bytes_of_bits(self, place: Place) -> bytes:
        return place.memory.read(place.usable(), -(-self.field.end_bit // 8) - self.field.offset)

    def _load(self, place: Place) -> Any:
        field = self.field
        if not (field.width and isinstance(field.type, Int)):
            return load(place)
        raw = self._bytes_of_bits(place)
        return from_bits(field.type, int.from_bytes(raw, "little") >> field.bit % 8, field.width)

    def __set__(self, struct: Struct, value: Given) -> None:
        field, place = self.field, self._place(struct)
        if not (field.width and isinstance(field.type, Int)):
            return store(place, value)
        raw = self._bytes_of_bits(place)
        shift, mask = field.bit % 8, (1 << field.width) - 1
        bits = (in_range(field.type, value, field.width) & mask) << shift
        merged = int.from_bytes(raw, "little") & ~(mask << shift) | bits
        place.memory.write(place.address, merged.to_bytes(len(raw), "little"))


def define(cls: type[Struct], record: Record, names: Sequence[str], fields: list[Field]) -> None:
    """Completes a record, and gives its class an attribute for each member."""
    record.fields = fields
    _classes[record] = cls
    for name, field in zip(names, record.members(), strict=True):
        setattr(cls, name, Member(field))


def describe(type: Type) -> str:
    match type:
        case model.Pointer(target):
            return f"{describe(target)} *"
        case Array(element, count):
            return f"{describe(element)}[{count}]"
        case Void():
            return "void"
    return type.name


def refer(place: Place) -> Reference:
    if isinstance(place.type, Record) and place.type.kind != "complex":
        return _classes.get(place.type, Struct)(place)
    return Pointer(place)


def is_compatible(one: Type, other: Type) -> bool:
    """Whether a pointer to one may stand for a pointer to the other."""
    match one, other:
        case (Void(), _) | (_, Void()):
            return True
        case Int(), Int():
            return one.size == other.size
        case (model.Pointer(left), model.Pointer(right)) | (Array(left), Array(right)):
            return is_compatible(left, right)
        case Signature(), Signature():
            ours, theirs = ([it.result, *(p.type for p in it.parameters)] for it in (one, other))
            return len(ours) == len(theirs) and all(map(is_compatible, ours, theirs))
    return one == other


def in_domain(memory: Memory, target: Type, value: object) -> Place | None:
    """Where a value points, if it needs no copy: null, a pointer, a buffer there, or a callback."""
    if isinstance(value, Reference):
        place = value._sfi_place
        decayed = place.type.element if isinstance(place.type, Array) else place.type
        if not (is_compatible(place.type, target) or is_compatible(decayed, target)):
            raise TypeError(
                f"it needs a pointer to {describe(target)}, not to {describe(place.type)}"
            )
        if isinstance(place.memory, Copy):
            return None
        if place.memory is not memory:
            _ = place.memory.domain
            raise TypeError("this points into another domain")
        place.usable()
        return place
    if value is None or (type(value) is int and value == 0):
        return Place(memory, 0, target)
    if isinstance(target, Signature) and callable(value):
        return Place(memory, memory.resolver.callback_pointer(value, target), target)
    return None


def _holds_host_pointers(view: memoryview) -> bool:
    """A domain must neither see nor choose them. ctypes calls a union a byte, whatever is in it."""
    if view.format == "B":
        return view.itemsize != 1
    return re.search("[OPXz&]|Z(?![fdg])", re.sub(":[^:]*:", "::", view.format)) is not None


def as_buffer(target: Type, value: Any) -> memoryview | None:
    """Bytes and anything else without pointers stand for each other. Other elements must match."""
    try:
        view = memoryview(value.encode() if isinstance(value, str) else value)
    except TypeError:
        return None
    while isinstance(target, Array):
        target = target.element
    code = view.format.lstrip("@=<")
    if isinstance(target, Signature) or model.holds_pointers(target) or _holds_host_pointers(view):
        fits = False
    elif isinstance(target, Record):
        fits = target.kind != "opaque" and view.itemsize in (1, target.size)
    elif target in (model.VOID, model.CHAR, model.UCHAR):
        fits = True
    elif code in ("B", "b", "c"):
        fits = target.size == 1 or not hasattr(value, "dtype")
    elif code.startswith("Z"):  # complex numbers, as pairs
        fits = isinstance(target, Float) and view.itemsize == 2 * target.size
    else:
        codes = FLOAT_FORMATS if isinstance(target, Float) else INTEGER_FORMATS + _WIDE_TEXT_FORMATS
        fits = len(code) == 1 and code in codes and view.itemsize == target.size
    if not fits or (isinstance(value, str) and target.size > 1):
        raise TypeError(f"a buffer of {view.format!r} cannot stand for {describe(target)}")
    return view


def copy_in(copy: Allocation, view: memoryview, size: int) -> None:
    if size:
        data = view.cast("B") if view.c_contiguous else view.tobytes()
        copy.memory.write(copy.address, data[:size])


def lasting(memory: Memory, target: Type, value: object) -> Place:
    """A pointer that outlives a call. Only what is immutable is copied, as nothing is copied back."""
    if (place := in_domain(memory, target, value)) is not None:
        return place
    view = as_buffer(target, value)
    if view is not None and (found := located(memory, view)):
        return Place(memory, found[0], target, None, found[1])
    if view is None or not view.readonly:
        raise TypeError(
            f"it needs a pointer into the domain, as from `sfi.new` or `sfi.buffer` of the library,"
            f" not {type(value).__name__}"
        )
    copy = memory.allocate(view.nbytes + 1, target.align)
    copy_in(copy, view, view.nbytes)
    memory.write(copy.address + view.nbytes, b"\0")
    return Place(memory, copy.address, target, None, copy)


def _kept(place: Place) -> dict[int, Allocation]:
    return (place.owner or place.memory).kept


def load(place: Place) -> Any:
    type = place.type
    if isinstance(type, Array):
        return refer(place._replace(type=type.element, length=type.count or None))
    if isinstance(type, Record) and type.kind != "complex":
        return refer(place)
    data = place.memory.read(place.usable(), type.size)
    return decode(place.origin, type, data, _kept(place).get(place.address))


def store(place: Place, value: Any) -> None:
    type = place.type
    if isinstance(type, Int | Float):
        place.memory.write(place.usable(), encode_number(type, value))
    elif isinstance(type, model.Pointer):
        to = lasting(place.origin, type.target, value)
        place.memory.write(place.usable(), (to.address % (1 << 64)).to_bytes(8, "little"))
        _kept(place).pop(place.address, None)
        if to.owner is not None:
            _kept(place)[place.address] = to.owner
    elif isinstance(type, Array):
        fill(place._replace(type=type.element, length=type.count or None), value)
    elif not isinstance(type, Record) or type.kind == "opaque":
        raise TypeError(f"{describe(type)} has no known layout")
    elif type.kind == "complex":
        parts = (value.real, value.imag) if hasattr(value, "imag") else value
        fill(place._replace(type=type.fields[0].type, length=2), parts)
    elif isinstance(value, Struct) and value._sfi_place.type is type:
        source = value._sfi_place
        place.memory.write(place.usable(), source.memory.read(source.usable(), type.size))
        for address, owner in list(_kept(source).items()):
            if 0 <= address - source.address < type.size:
                _kept(place)[address - source.address + place.address] = owner
    elif isinstance(value, Mapping):
        struct = refer(place)
        for name, each in value.items():
            setattr(struct, name, each)
    else:
        raise TypeError(f"it needs a {type.name} or a dict, not {value.__class__.__name__}")


def fill(place: Place, values: Any) -> None:
    """Sets the first elements from a buffer, a string or a sequence."""
    view = None if isinstance(values, Reference) else as_buffer(place.type, values)
    if view is None:
        for index, value in enumerate(values):
            store(place.element(index), value)
        return
    address, size = place.span(-(-view.nbytes // (place.step or 1)))
    ends = isinstance(values, str | bytes) and place.type == model.CHAR and size != place.length
    terminator = b"\0" if ends and place.length is not None else b""
    place.memory.write(address, view.tobytes() + terminator)


def encode(memory: Memory, type: Type, value: object) -> Copy:
    copy = Copy(memory, bytes(type.size))
    store(Place(copy, 0, type, 1), value)
    return copy


def decode(memory: Memory, type: Type, data: bytes, owner: Allocation | None = None) -> Any:
    if isinstance(type, Int | Float):
        return decode_number(type, data)
    if isinstance(type, model.Pointer):
        address = int.from_bytes(data, "little")
        owner = owner if owner is not None and owner.holds(address) else None
        return refer(Place(memory, address, type.target, None, owner)) if address else None
    if isinstance(type, Record) and type.kind == "complex":
        part = type.fields[0].type
        return complex(
            decode(memory, part, data[: part.size]), decode(memory, part, data[part.size :])
        )
    return None if isinstance(type, Void) else refer(Place(Copy(memory, data), 0, type, 1))
