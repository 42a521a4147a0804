"""Calls into a domain: the plan that native code follows for each function."""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

from sfi import _native
from sfi._errors import labelled
from sfi._forks import postponing_forks
from sfi.stubs import abi, expressions, model
from sfi.stubs.links.operands import Names
from sfi.stubs.model import Function, Int, Interface, Parameter, Type
from sfi.stubs.runtime.numbers import LongDouble, in_range
from sfi.stubs.runtime.values import CType, ctype_of, number_code

Slot: TypeAlias = tuple[str, int]
"""For one eightbyte: a class and a register's number, as `abi.Cursor` gives them, or M and an offset."""
Json: TypeAlias = str
"""Part of a description, as `links` writes it for the loader."""

_CTYPES_NUMBERS: dict[str, Type]
_CTYPES_NUMBERS = {"f": model.FLOAT, "d": model.DOUBLE, "?": model.BOOL, "c": model.CHAR}
_CTYPES_NUMBERS |= dict(zip("bBhHiIlL", model.INTEGERS, strict=False))
_CTYPES_NUMBERS |= {"q": model.LONG, "Q": model.ULONG, "u": model.INT, "g": model.LDOUBLE}


class ParameterPlan(NamedTuple):
    position: int
    label: str
    ctype: CType
    slots: list[Slot]
    given: int | None
    """Which of the caller's arguments it is. With none, it is `fixed`."""
    fixed: object
    is_input: bool
    is_string: bool
    must_be_writable: bool
    starts_as_zeros: bool
    kept: bool | None
    length: Json
    filled: Json
    only_checks: bool
    """Whether those two change nothing about what is copied."""


class ResultPlan(NamedTuple):
    label: str
    ctype: CType
    slots: list[Slot]
    x87_count: int
    is_in_memory: bool
    is_string: bool
    length: Json
    free: str | None


class Plan(NamedTuple):
    name: str
    help: str
    count: int  # type: ignore[assignment]
    """Of the caller's arguments."""
    parameters: list[ParameterPlan]
    """Each after those that its length needs."""
    returned: ResultPlan
    checks: Json
    remembered: Json
    is_in_integer_registers: bool
    forward: Callable[..., object] | None
    """What takes a call that has more arguments."""


class Typed(NamedTuple):
    """An argument of a variadic function, with its C type."""

    type: Type
    value: object


@dataclass(frozen=True)
class Described:
    """What `sfi.Domain` needs of a stub, to bind an import to it with no detour through Python."""

    function: Function
    target: str | int

    @property
    def takes_only_integers(self) -> bool:
        signature = self.function.signature
        types = [signature.result, *(each.type for each in signature.parameters)]
        is_plain = self.function.order is None and abi.is_all_words(signature)
        return is_plain and not any(map(model.holds_pointers, types))

    def link(self, session: Any, constants: list[int]) -> _native.Link:
        signature = self.function.signature
        if self.takes_only_integers:
            takes = [number_code(each.type) for each in signature.parameters]
            returns = number_code(signature.result) or "void"
            untyped = session.domain.function(self.target, returns=returns, takes=takes)
            made: _native.Link = untyped.__self__.link(constants)
        elif self.function.order is None and isinstance(self.target, str):
            made = session.description._link(session.domain, self.target, constants)
        else:
            name = self.function.name
            raise TypeError(f"another domain cannot call {name}: it is a macro or a pointer")
        return made


def _from_ctypes(value: Any) -> object:
    if isinstance(value, ctypes.Structure | ctypes.Union):
        raise TypeError("pass a struct by `byref`, or by value with `sfi.typed` of the library")
    code = getattr(value, "_type_", "") if isinstance(value, ctypes._SimpleCData) else ""
    if (type := _CTYPES_NUMBERS.get(code)) is None:
        return value
    if isinstance(type, Int):
        return Typed(type, int.from_bytes(value, "little", signed=type.signed))
    return Typed(type, LongDouble(bytes(value)) if type == model.LDOUBLE else value.value)


def _promoted(value: object) -> Typed:
    value = _from_ctypes(value)
    if isinstance(value, Typed):
        if isinstance(value.type, Int) and value.type.size < 4:
            return Typed(model.INT, in_range(value.type, value.value))
        return Typed(model.DOUBLE, value.value) if value.type == model.FLOAT else value
    # numpy's numbers are buffers too.
    if isinstance(value, Integral):
        return Typed(model.LONG if int(value) < 0 else model.ULONG, value)
    return Typed(model.DOUBLE if isinstance(value, Real) else model.Pointer(model.VOID), value)


def _slots(cursor: abi.Cursor, type: Type) -> list[Slot]:
    places = cursor.next(type)
    if isinstance(places, int):
        return [("M", offset) for offset in range(places, places + type.size, 8)]
    return places


def count_json(names: Names, length: int | str | None) -> Json:
    return "null" if length is None else json.dumps(names.count(length))


def _word(slots: list[Slot]) -> int:
    """As a description numbers it. It matters only for an integer or a pointer."""
    letter, number = slots[0] if slots else ("N", 0)
    return abi.INTEGER_REGISTERS + number // 8 if letter == "M" else number


def _remembered(names: Names, checks: list[tuple[str, str]]) -> Json:
    """The numbers behind pointers that the checks want from before the call."""
    used = (part for condition, _ in checks for part in expressions.operations(condition))
    places = (names.place(part[1]) for part in used if part[0] == "old")
    return json.dumps([each["behind"] for each in places if "behind" in each])


def _result(function: Function, names: Names) -> ResultPlan:
    signature = function.signature
    letters, transfer = abi.classes(signature.result), signature.returned
    return ResultPlan(
        label=f"{function.name}: its result",
        ctype=ctype_of(signature.result),
        slots=[] if letters in ("M", "X", "C") else _slots(abi.Cursor(), signature.result),
        x87_count=abi.X87_COUNTS.get(letters, 0),
        is_in_memory=letters == "M",
        is_string=transfer.string,
        length=count_json(names, transfer.length),
        free=transfer.free,
    )


def _parameter(
    function: Function, names: Names, position: int, slots: list[Slot], given: int | None
) -> Any:
    signature = function.signature
    parameter = signature.parameters[position]
    type, transfer, fixed = parameter.type, parameter.transfer, parameter.fixed
    if isinstance(type, model.Pointer) and isinstance(fixed, int):
        type, fixed = model.ULONG, fixed % (1 << 64)
    return ParameterPlan(
        position=position,
        label=f"{function.name}: argument {parameter.name}",
        ctype=ctype_of(type),
        slots=slots,
        given=given,
        fixed=fixed,
        is_input=transfer.is_only_input,
        is_string=transfer.string,
        must_be_writable=transfer.direction in ("out", "inout"),
        starts_as_zeros=transfer.direction == "out",
        kept=transfer.kept,
        length=count_json(names, transfer.length),
        filled=count_json(names, transfer.filled),
        only_checks=transfer.shipped is not None,
    )


def _order(function: Function) -> Sequence[int]:
    return range(len(function.signature.parameters)) if function.order is None else function.order


def _declaration(function: Function) -> str:
    """For a function pointer, or for stubs that hold no text of the header's."""
    signature = function.signature
    taken = [f"{model.describe(each.type)} {each.name}" for each in function.visible]
    if signature.variadic:
        taken.append("...")
    return f"{model.describe(signature.result)} {function.name}({', '.join(taken) or 'void'})"


def _plan(function: Function, forward: Callable[..., object] | None) -> Plan:
    signature, cursor = function.signature, abi.Cursor()
    if abi.classes(signature.result) == "M":
        cursor.next(model.ULONG)
    slots = [_slots(cursor, each.type) for each in signature.parameters]
    names, checks = (
        Names(Interface(), signature, (*map(_word, slots),)),
        signature.effects.checks_after,
    )
    given = {position: index for index, position in enumerate(_order(function))}
    is_integer = all(letter == "I" for each in slots for letter, _ in each)
    return Plan(
        name=function.name,
        help=function.declaration or _declaration(function),
        count=len(_order(function)),
        parameters=[
            _parameter(function, names, position, slots[position], given.get(position))
            for position, _ in signature.in_length_order()
        ],
        returned=_result(function, names),
        checks=json.dumps(names.checks(checks)),
        remembered=_remembered(names, checks),
        is_in_integer_registers=is_integer and abi.classes(signature.result) in ("", "I"),
        forward=forward,
    )


def _variadic(session: _native.Attachment, function: Function, target: str | int) -> Any:
    """Each list of types after the `...` gets a stub of its own."""
    signature, count = function.signature, len(_order(function))

    @functools.lru_cache(maxsize=64)
    def stub_for(*types: Type) -> Callable[..., Any]:
        extras = [Parameter(f"#{number}", type) for number, type in enumerate(types, count + 1)]
        whole = replace(signature, parameters=[*signature.parameters, *extras], variadic=False)
        order = [*_order(function), *range(len(signature.parameters), len(whole.parameters))]
        return bind(session, replace(function, signature=whole, order=order), target)

    def forward(*arguments: object) -> Any:
        with labelled(f"{function.name}: an argument in `...`"):
            extras = [_promoted(each) for each in arguments[count:]]
        stub = stub_for(*[each.type for each in extras])
        return stub(*arguments[:count], *[each.value for each in extras])

    return forward


def bind(session: _native.Attachment, function: Function, target: str | int) -> Callable[..., Any]:
    if obstacle := abi.obstacle(function.signature):
        raise TypeError(f"{function.name}: {obstacle}")
    forward = _variadic(session, function, target) if function.signature.variadic else None
    plan = _plan(function, forward)
    # PyO3 takes a lock as it first reads each field of a plan.
    with postponing_forks():
        return _native.Stub.bind(Described(function, target), session, target, plan)
