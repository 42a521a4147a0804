"""A library's interface: what every reader makes and every printer prints."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

from sfi.stubs.description import Description

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class Void:
    size = 0
    align = 1


@dataclass(frozen=True)
class Int:
    """An enum is its underlying integer, as a domain can give it any value."""

    name: str
    size: int
    signed: bool

    @property
    def align(self) -> int:
        return self.size


@dataclass(frozen=True)
class Float:
    name: str
    size: int

    @property
    def align(self) -> int:
        return self.size


@dataclass(frozen=True)
class Pointer:
    target: Type
    const: bool = False
    size = 8
    align = 8


@dataclass(frozen=True)
class Array:
    """A flexible array member has a count of 0."""

    element: Type
    count: int

    @property
    def size(self) -> int:
        return self.element.size * self.count

    @property
    def align(self) -> int:
        return self.element.align


@dataclass(frozen=True)
class Field:
    """One with no name is an anonymous struct or union, or a bit-field that only pads."""

    name: str
    type: Type
    bit: int
    width: int | None = None

    @property
    def offset(self) -> int:
        return self.bit // 8

    @property
    def end_bit(self) -> int:
        return self.bit + (self.type.size * 8 if self.width is None else self.width)


@dataclass(eq=False)
class Record:
    """Complex numbers and vectors are records too. An opaque one has no known layout."""

    name: str
    kind: Literal["struct", "union", "complex", "vector", "opaque"]
    size: int = 0
    align: int = 1
    fields: list[Field] = field(default_factory=list, repr=False)

    def members(self) -> Iterator[Field]:
        """The named fields, those of anonymous members included."""
        for each in self.fields:
            if each.name:
                yield each
            elif isinstance(each.type, Record):
                yield from (
                    replace(inner, bit=each.bit + inner.bit) for inner in each.type.members()
                )


@dataclass(frozen=True)
class Transfer:
    """What is known about the memory behind a pointer. `docs/marshalling.md` has each key."""

    direction: Literal["in", "out", "inout", "none"] | None = None
    string: bool = False
    length: int | str | None = None
    """In elements: a number, or the text of an expression (see `expressions`).

    A name in it is an integer parameter or field, or a parameter that points to an integer.
    """
    kept: bool | None = None
    """Whether the library uses the pointer after the call."""
    free: str | None = None
    """For a result: the function that frees it."""
    link: str | None = None
    """How it passes from another domain or through a proxy, if not as a copy."""
    ends: bool = False
    """Whether the call is the last use of a handle, or of a struct with private fields."""
    advances: bool = False
    """For a field: whether the library moves it past what it has read or written."""
    used_by: list[str] | None = field(default=None, hash=False)
    """The only functions that use the memory behind it."""
    filled: str | None = None
    """For output: how many elements the call has filled, as an expression to evaluate after it.

    Only those are copied back, and more than `length` (or, with none, the host's container) is an
    error. If it names the result, and that is negative, nothing was filled.
    """
    shipped: Literal["in", "out", "inout", "none"] | None = None
    """For stubs, if the lengths are from a file that comes with sfi: the direction that it gives.

    The host has not asked for that file, so its lengths are checks, and `direction` is as inferred.
    """

    # Stubs have no use for the rest, and `simplify` takes it away from them.
    when: str | None = None
    otherwise: Transfer | None = None
    """The next rule for the same pointer."""
    cast: Type | None = None
    """What it really points to."""
    to: Transfer | None = None
    """For the pointers that it points to."""
    until: str | None = None
    group: int = 1
    position: str | None = None
    partial: bool = False
    reach: tuple[int | str, int | str] | None = None
    begins: bool = False
    immutable: bool = False
    kind: str | None = None
    slot: str | None = None
    null: bool | None = None
    lasts: Literal["object", "process"] | None = None
    room: int | str | None = None
    freed_by: list[str] | None = field(default=None, hash=False)
    access: str | None = None
    allocates: int | str | None = None
    zeroed: bool = False
    frees: bool = False
    needed: bool = False
    totals: str | None = None
    high: str | None = None
    callback: Signature | None = None
    """For a function pointer whose slot has rules of its own: its type, with those."""

    @property
    def has_length(self) -> bool:
        """Whether it is known how much there is to copy."""
        return self.string or self.length is not None

    @property
    def is_only_input(self) -> bool:
        """For a parameter: whether nothing is copied back."""
        return self.string or self.direction == "in"


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Type
    transfer: Transfer = Transfer()
    fixed: int | float | bytes | None = None
    """The value that a macro supplies."""


@dataclass(frozen=True)
class Failure:
    """How a function says that it has failed."""

    result: int | None = None
    stores: tuple[tuple[str, int], ...] = ()
    calls: tuple[str, ...] = ()
    gives_message: bool = False


@dataclass
class Effects:
    """What is known about a function or a callback as a whole."""

    checks_before: list[tuple[str, str]] = field(default_factory=list)
    checks_after: list[tuple[str, str]] = field(default_factory=list)
    """Each condition, and how it was written."""
    notes_before: list[tuple[str, int | str]] = field(default_factory=list)
    notes_after: list[tuple[str, int | str]] = field(default_factory=list)
    notes_new: list[tuple[str, int | str]] = field(default_factory=list)
    sends: list[tuple[str, int | str]] = field(default_factory=list)
    clears: list[str] = field(default_factory=list)
    ends_if: str | None = None
    clears_if: str | None = None
    failure: Failure | None = None
    used_by: list[str] | None = None
    may_jump: bool = False
    is_getter: bool = False
    has_filled: str | None = None
    refusal: str | None = None


@dataclass(eq=False)
class Signature:
    """As the target of a pointer, it is named after its typedef or the place where it is used."""

    name: str
    result: Type
    parameters: list[Parameter]
    variadic: bool = False
    returned: Transfer = Transfer()
    effects: Effects = field(default_factory=Effects)
    size = 0
    align = 1

    def position(self, name: str) -> int:
        return [each.name for each in self.parameters].index(name)

    def in_length_order(self) -> list[tuple[int, Parameter]]:
        """A length may be behind another pointer, which must be in the domain first.

        Such a pointer's own length is always the number 1.
        """
        return sorted(
            enumerate(self.parameters), key=lambda it: isinstance(it[1].transfer.length, str)
        )


Type: TypeAlias = Void | Int | Float | Pointer | Array | Record | Signature


@dataclass
class Function:
    name: str
    symbol: str
    signature: Signature
    declaration: str = ""
    order: list[int] | None = None
    """For a macro: the parameters that its caller gives, in its order."""
    is_value: bool = False
    """For a macro: whether it is written with no parentheses."""

    @property
    def visible(self) -> list[Parameter]:
        parameters = self.signature.parameters
        return parameters if self.order is None else [parameters[index] for index in self.order]


@dataclass(frozen=True)
class Variable:
    name: str
    symbol: str
    type: Type
    const: bool = False


@dataclass(frozen=True)
class Constant:
    name: str
    type: Type
    value: int | float | bytes


@dataclass
class Interface:
    functions: list[Function] = field(default_factory=list)
    imports: list[Function] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    typedefs: dict[str, Type] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of these names has no stub."""
    macros: set[str] = field(default_factory=set)
    """The function-like macros that could be expanded, whether the module has them or not."""
    fields: dict[Record, dict[str, Transfer]] = field(default_factory=dict)
    handles: dict[Record, str | None] = field(default_factory=dict)
    """Each with the slot that its first word mirrors, if any."""
    checks: dict[Record, list[tuple[str, str]]] = field(default_factory=dict)
    refusals: dict[Record, str] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    """These five are for calls from another domain, or through a proxy."""
    links: Description = field(default_factory=Description)

    def names(self) -> list[str]:
        functions, variables = (
            (each.name for each in self.functions),
            (each.name for each in self.variables),
        )
        return [*functions, *variables, *(each.name for each in self.constants)]

    def symbols(self) -> list[str]:
        """The jump table: each function of the module that a stub calls, once."""
        frees = (each.signature.returned.free for each in self.functions)
        return list(
            dict.fromkeys([*(each.symbol for each in self.functions), *filter(None, frees)])
        )

    def types(self) -> list[Type]:
        """Every type in use. Each comes after those that it holds by value."""
        pending: list[Type] = [*self.typedefs.values()]
        pending += [each.type for each in self.variables] + [each.type for each in self.constants]
        for function in self.functions:
            pending += _parts(function.signature)
        pending += [each.signature for each in self.imports]
        found: dict[Type, None] = {}

        def visit(type: Type) -> None:
            if type in found:
                return
            for part in _parts(type):
                if isinstance(type, Pointer | Signature):
                    pending.append(part)
                else:
                    visit(part)
            found[type] = None

        for type in pending:
            visit(type)
        return list(found)


def _parts(type: Type) -> list[Type]:
    match type:
        case Pointer(target) | Array(target):
            return [target]
        case Record():
            return [each.type for each in type.fields]
        case Signature():
            return [type.result, *(each.type for each in type.parameters)]
    return []


def describe(type: Type) -> str:
    """Its name, for messages."""
    match type:
        case Pointer(target):
            return f"{describe(target)} *"
        case Array(element, count):
            return f"{describe(element)}[{count}]"
        case Void():
            return "void"
    return type.name


def step_of(target: Type) -> int:
    """The size of one element behind a pointer. A pointer to void counts in bytes."""
    return 1 if isinstance(target, Void) else target.size


def once_per_record(find: Callable[[Record], _Fact]) -> Callable[[Record], _Fact]:
    """Remembers a fact about each finished record. Nested ones are reached by exponentially many paths."""
    known: weakref.WeakKeyDictionary[Record, _Fact] = weakref.WeakKeyDictionary()

    @functools.wraps(find)
    def remembered(record: Record) -> _Fact:
        if record not in known:
            known[record] = find(record)
        return known[record]

    return remembered


def innermost(type: Type) -> Type:
    """What an array is made of, whatever its dimensions. Any other type is its own."""
    while isinstance(type, Array):
        type = type.element
    return type


def holds_pointers(type: Type) -> bool:
    type = innermost(type)
    if isinstance(type, Record):
        return _record_holds_pointers(type)
    return isinstance(type, Pointer) or any(map(holds_pointers, _parts(type)))


@once_per_record
def _record_holds_pointers(record: Record) -> bool:
    return any(map(holds_pointers, _parts(record)))


GLUE_PREFIX = "sfi_glue_"

VOID = Void()
BOOL = Int("_Bool", 1, False)
CHAR = Int("char", 1, True)
SCHAR = Int("signed char", 1, True)
UCHAR = Int("unsigned char", 1, False)
SHORT = Int("short", 2, True)
USHORT = Int("unsigned short", 2, False)
INT = Int("int", 4, True)
UINT = Int("unsigned int", 4, False)
LONG = Int("long", 8, True)
ULONG = Int("unsigned long", 8, False)
INT128 = Int("__int128", 16, True)
UINT128 = Int("unsigned __int128", 16, False)
FLOAT = Float("float", 4)
DOUBLE = Float("double", 8)
LDOUBLE = Float("long double", 16)

INTEGERS = [SCHAR, UCHAR, SHORT, USHORT, INT, UINT, LONG, ULONG, INT128, UINT128]
SCALARS: dict[str, Int | Float] = {each.name: each for each in (BOOL, CHAR, *INTEGERS)}
SCALARS |= {each.name: each for each in (FLOAT, DOUBLE, LDOUBLE)}
STRING = Pointer(CHAR, const=True)
