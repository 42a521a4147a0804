"""Pointers and structs. Native code reads and writes numbers and pointers, and this does the rest."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, overload

from sfi import _native
from sfi._errors import BadRange
from sfi._native import Member, Place
from sfi.stubs import model
from sfi.stubs.model import Array, Field, Float, Int, Record, Signature, Type, Void, describe
from sfi.stubs.runtime.host_objects import as_buffer, from_ctypes, gathered, refusal
from sfi.stubs.runtime.memory import Memory, checked_size
from sfi.stubs.runtime.numbers import decode_wide, encode_wide

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


def _data(place: Place) -> bytearray | None:
    """The bytes of a value that is on the host's side, as a struct that came by value is."""
    return None if place.owner is None else place.owner.data


def size_of(place: Place, count: int | None) -> int:
    """Of `count` elements, or of all."""
    count = place.length if count is None else operator.index(count)
    if count is None:
        raise TypeError("the length behind this pointer is not known, so give a count")
    if count < 0 or (place.length is not None and count > place.length):
        raise BadRange(f"{count} elements are not within {place.length or 'the domain'}")
    return checked_size(count * place.ctype.step)


class Reference(_native.Reference):
    __slots__ = ()

    def _sfi_key(self) -> tuple[int, int]:
        place = self._sfi_place
        return place.memory.tenant if _data(place) is None else id(place.owner), place.address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._sfi_key() == self._sfi_key()

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        place = self._sfi_place
        where = f"at {place.address:#x}" if _data(place) is None else "by value"
        return f"<{place.ctype.name} {where}>"

    def __iter__(self) -> Iterator[Any]:
        length = self._sfi_place.length
        if length is None:
            raise TypeError("the length behind this pointer is not known")
        return (self[index] for index in range(length))

    def _sfi_slice(self, part: slice) -> list[Any]:
        return [self[index] for index in self._sfi_indices(part)]

    def _sfi_set_slice(self, part: slice, values: Any) -> None:
        indices, place = self._sfi_indices(part), self._sfi_place
        if len(values) != len(indices):
            raise ValueError(f"{len(values)} values cannot fill {len(indices)} elements")
        if indices.step == 1:
            fill(place.moved(indices.start).cast(place.ctype, len(indices)), values, "an element")
            return
        for index, value in zip(indices, values, strict=True):
            self[index] = value

    def _sfi_indices(self, part: slice) -> range:
        length = self._sfi_place.length
        if length is None and (
            part.stop is None or min(part.start or 0, part.stop, part.step or 0) < 0
        ):
            raise TypeError("the length behind this pointer is not known, so give an end")
        return range(part.stop if length is None else length)[part]


class Pointer(Reference, Generic[T]):
    """A pointer into a domain, or an array there. A null pointer is None."""

    __slots__ = ()

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> T: ...
        @overload
        def __getitem__(self, index: slice) -> list[T]: ...
        def __getitem__(self, index: int | slice) -> T | list[T]: ...

    read_string = _native.Reference._sfi_read_string

    @property
    def _as_parameter_(self) -> NoReturn:
        """ctypes asks for this. It would follow the address unchecked, and might find no page there."""
        raise TypeError(
            "ctypes cannot follow a pointer into a domain; use its `read`, `write` or `view`"
        )

    @property
    def __array_interface__(self) -> NoReturn:
        """Otherwise numpy makes an array of one object from a pointer with no length."""
        if self._sfi_place.length is None:
            raise TypeError(
                "this pointer has no length; use `numpy.frombuffer(p.view(count), dtype)`"
            )
        raise AttributeError("__array_interface__")

    def __add__(self, count: int) -> Pointer[T]:
        moved: Pointer[T] = self._sfi_place.moved(count).refer()
        return moved

    @overload
    def __sub__(self, other: int) -> Pointer[T]: ...
    @overload
    def __sub__(self, other: Pointer[T]) -> int: ...
    def __sub__(self, other: int | Pointer[T]) -> Pointer[T] | int:
        if not isinstance(other, Pointer):
            return self + -other
        step = self._sfi_place.ctype.step
        (ours, end), (theirs, start) = self._sfi_key(), other._sfi_key()
        if ours != theirs or not 0 < step == other._sfi_place.ctype.step:
            raise TypeError(f"{self!r} and {other!r} are not in one array")
        return (end - start) // step

    def __bytes__(self) -> bytes:
        return self.read()

    def __len__(self) -> int:
        return size_of(self._sfi_place, None) // (self._sfi_place.ctype.step or 1)

    def __call__(self, *arguments: object) -> Any:
        place = self._sfi_place
        if not isinstance(place.ctype.type, Signature):
            raise TypeError(f"{self!r} is not a function")
        _ = place.memory.domain
        return place.memory.context().function_at(place.address, place.ctype.type)(*arguments)

    def read(self, count: int | None = None) -> bytes:
        """Copies out `count` elements."""
        place = self._sfi_place
        return place.read(size_of(place, count))

    def write(self, data: object) -> None:
        """Sets the first elements from a buffer, a string or a sequence."""
        fill(self._sfi_place, data, "an element")

    def view(self, count: int | None = None) -> memoryview:
        """The bytes of `count` elements, with no copy."""
        place = self._sfi_place
        size = size_of(place, count)
        if (data := _data(place)) is not None:
            return memoryview(data)[place.address : place.address + size]
        if (start := place.prepare_view(size)) is None:
            return place.memory.view(place.address, size, place.owner)
        assert place.owner is not None
        if isinstance(place.owner.original, list | tuple):
            raise TypeError("this points into a list, which has no bytes to view")
        return memoryview(place.owner.original).cast("B")[start : start + size]


class Struct(Reference):
    """A struct or a union, or a pointer to one. Generated classes add its fields."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> Self: ...

    def __bytes__(self) -> bytes:
        first = self._sfi_place.element(0)
        return first.read(size_of(first, first.length or 1))

    def __eq__(self, other: object) -> bool:
        """Those that came by value are equal if their fields are. The rest are pointers."""
        if isinstance(other, Struct):
            ours, theirs = self._sfi_place, other._sfi_place
            if _data(ours) is not None and _data(theirs) is not None:
                return ours.ctype is theirs.ctype and _content(self) == _content(other)
        return super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__() if _data(self._sfi_place) is None else 0


def _content(value: object, type: Type | None = None) -> object:
    """What a value means, which leaves its padding out."""
    if isinstance(value, Reference) and isinstance(type, Array):
        return [_content(value[index], type.element) for index in range(type.count)]
    if not isinstance(value, Struct) or isinstance(type, model.Pointer):
        return value
    members = value._sfi_place.ctype.members
    return [_content(getattr(value, name), field.type) for name, field in members.items()]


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


def number_code(type: Type) -> Any:
    """Such as "u8" or "f64", for a type that one register holds."""
    if not isinstance(type, Int | Float) or type.size > 8:
        return None
    if isinstance(type, Float):
        return f"f{type.size * 8}"
    return "bool" if type == model.BOOL else f"{'i' if type.signed else 'u'}{type.size * 8}"


class CType(_native.CType):
    """Native code calls these methods for whatever is rare."""

    def __new__(cls, type: Type) -> Self:
        kind, inner = number_code(type) or "other", None
        match type:
            case Void():
                kind = "void"
            case model.Pointer(target, const):
                kind, inner = "pointer", (ctype_of(target), int(const))
            case Array(element, count):
                kind, inner = "array", (ctype_of(element), count)
            case Record() if type.kind != "complex":
                kind = "record"
        reference = Struct if kind == "record" else Pointer
        return super().__new__(cls, kind, (type.size, type.align), inner, reference)

    def __init__(self, type: Type) -> None:
        self.type, self.step = type, model.step_of(type)
        self.members: dict[str, Field] = {}
        """A record's, by the names of their attributes."""

    @property
    def name(self) -> str:
        return describe(self.type)

    def check_pointer(self, given: CType) -> None:
        decayed = given.type.element if isinstance(given.type, Array) else given.type
        if not (is_compatible(given.type, self.type) or is_compatible(decayed, self.type)):
            hint = "; put it in a list" if is_compatible(model.Pointer(decayed), self.type) else ""
            raise TypeError(f"it needs a pointer to {self.name}, not to {given.name}{hint}")

    def adapt_number(self, value: Any) -> object:
        if isinstance(value, ctypes._SimpleCData) and isinstance(value.value, int | float):
            return value.value
        kind = "an integer" if isinstance(self.type, Int) else "a number"
        raise TypeError(f"{self.name} needs {kind}, not {type(value).__name__}")

    def adapt(self, memory: Memory, value: Any, is_argument: bool, is_input: bool) -> object:
        """For a pointer to this type, gives None, a pointer, or a buffer that has been checked."""
        if isinstance(self.type, Signature) and callable(value):
            address = memory.context().callback_pointer(value, self.type)
            return Place(memory, address, self).refer()
        if isinstance(value, (list, tuple)):
            raise TypeError(
                "the type of this list's elements is not known; pass an array or `byref`, or give"
                ' it one with `sfi.typed("int *", [0])` or `sfi.new` of the library'
            )
        if (inner := getattr(value, "_as_parameter_", value)) is not value:
            is_usual = isinstance(inner, Reference | list | tuple | None)
            return inner if is_usual else self.adapt(memory, inner, is_argument, is_input)
        if (plain := from_ctypes(self.type, value, memory.base)) is not value:
            return self._at(memory, plain) if isinstance(plain, int) else plain
        if type(value) is int and value == 0:
            return None
        if (view := as_buffer(self.type, value)) is None:
            raise refusal(self.type, value)
        if view.c_contiguous:
            return value
        return gathered(view, is_argument and (is_input or view.readonly))

    def _at(self, memory: Memory, address: int) -> object:
        return Place(memory, address, self).refer() if address else None

    def load(self, place: Place) -> object:
        type = self.type
        if isinstance(type, Int | Float):
            return decode_wide(type, place.read(type.size))
        if not isinstance(type, Record):
            raise TypeError(f"{self.name} has no value to read")
        return complex(*place.cast(ctype_of(type.fields[0].type), 2).refer())

    def store(self, place: Place, value: Any, label: str) -> None:
        type = self.type
        if isinstance(type, Int | Float):
            is_wrapped = isinstance(value, ctypes._SimpleCData)
            place.write(encode_wide(type, value.value if is_wrapped else value))
        elif isinstance(type, Array):
            fill(place.cast(ctype_of(type.element), type.count or None), value, label)
        elif not isinstance(type, Record) or type.kind == "opaque":
            raise TypeError(f"{self.name} has no known layout")
        elif type.kind == "complex":
            parts = (value.real, value.imag) if hasattr(value, "imag") else value
            fill(place.cast(ctype_of(type.fields[0].type), 2), parts, label)
        elif isinstance(value, Struct) and value._sfi_place.ctype is self:
            _copy_struct(value._sfi_place, place, type.size)
        elif isinstance(value, Mapping | list | tuple):
            struct = place.refer()
            for name, each in (value if isinstance(value, Mapping) else self.named(value)).items():
                setattr(struct, name, each)
        else:
            kind = value.__class__.__name__
            raise TypeError(f"it needs a {type.name}, a dict or a tuple, not {kind}")

    def named(self, values: Sequence[object]) -> dict[str, object]:
        """Gives values to a record's first fields."""
        if len(values) > len(self.members):
            raise TypeError(f"{self.name} has {len(self.members)} fields, not {len(values)}")
        fields = [*self.members.values()][: len(values)]
        if any(later.bit < earlier.end_bit for earlier, later in pairwise(fields)):
            raise TypeError(f"{self.name} has fields that overlap, so give them by name")
        return dict(zip(self.members, values, strict=False))


_ctypes: dict[Type, CType] = {}


def ctype_of(type: Type) -> CType:
    return _ctypes.get(type) or _ctypes.setdefault(type, CType(type))


def _copy_struct(source: Place, to: Place, size: int) -> None:
    to.write(source.read(size))
    for address, owner in source.keeper.kept:
        if 0 <= address - source.address < size:
            to.keeper.keep(address - source.address + to.address, owner)


def define(cls: type[Struct], record: Record, names: Sequence[str], fields: list[Field]) -> None:
    """Completes a record, and gives its class an attribute for each member."""
    record.fields = fields
    ctype = ctype_of(record)
    ctype.members = dict(zip(names, record.members(), strict=True))
    if record.kind != "complex":
        ctype.set_class(cls)
    for name, field in ctype.members.items():
        type, bits = field.type, None
        if (
            field.width
            and isinstance(type, Int)
            and (field.bit % 8 or field.width != type.size * 8)
        ):
            bits = field.width, type.signed
        setattr(cls, name, Member(f"{record.name}.{field.name}", ctype_of(type), field.bit, bits))


def fill(place: Place, values: Any, label: str) -> None:
    """Sets the first elements from a buffer, a string or a sequence."""
    element = place.ctype
    view = None if isinstance(values, Reference) else as_buffer(element.type, values)
    if view is None:
        for index, value in enumerate(values):
            place.element(index).store(value, label)
        return
    size = size_of(place, -(-view.nbytes // (element.step or 1)))
    ends = isinstance(values, str | bytes) and element.type == model.CHAR and size != place.length
    place.write(view.tobytes() + (b"\0" if ends and place.length is not None else b""))


def encode(memory: Memory, type: Type, value: object, label: str) -> Place:
    """A copy on the host's side."""
    place = Place.copy(memory, ctype_of(type), bytes(type.size))
    place.store(value, label)
    return place


def decode(memory: Memory, type: Type, data: bytes) -> Any:
    return Place.copy(memory, ctype_of(type), data).load()
