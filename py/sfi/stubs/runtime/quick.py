"""Chooses each function's stub. The commonest calls skip the general one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from sfi import _native
from sfi._forks import postponing_forks
from sfi.stubs import abi, model
from sfi.stubs.model import Float, Function, Int, Pointer, Record, Type, Void
from sfi.stubs.runtime.calls import CallContext, Stub
from sfi.stubs.runtime.copies import CANARY
from sfi.stubs.runtime.values import FLOAT_FORMATS, INTEGER_FORMATS

_MOST_PARAMETERS = abi.INTEGER_REGISTERS + abi.SSE_REGISTERS
_BYTE_FORMATS = "Bbc"


class QuickLength(NamedTuple):
    position: int | None
    """Of the parameter that counts. With none, the count is 1."""
    step: int
    slack: int
    is_exact: bool
    """Whether just so much is copied. Otherwise it only has to fit."""


class QuickPointer(NamedTuple):
    """What the native stub may do with a pointer argument."""

    target: Type
    step: int
    align: int
    formats: str
    """The `struct` codes of the buffers that it takes."""
    is_any_size: bool
    """Whether their elements may differ in size from the target."""
    cell: str | None
    """The type of the one integer in a list, if it takes such a list."""
    is_string: bool
    is_input: bool
    is_output: bool
    must_be_writable: bool
    is_kept: bool
    is_retained: bool
    length: QuickLength | None


def _code(type: Type) -> Any:
    if isinstance(type, Int):
        return "bool" if type == model.BOOL else f"{'i' if type.signed else 'u'}{type.size * 8}"
    return None if isinstance(type, Void) else f"f{type.size * 8}"


def _is_number(type: Type) -> bool:
    return isinstance(type, Int | Float) and type.size <= 8


def _formats(target: Type) -> str:
    if target in (model.VOID, model.CHAR, model.UCHAR):
        return _BYTE_FORMATS + INTEGER_FORMATS + FLOAT_FORMATS
    if isinstance(target, Int):
        return _BYTE_FORMATS + INTEGER_FORMATS
    return FLOAT_FORMATS if isinstance(target, Float) else ""


def _pointer(general: Stub, index: int, target: Type) -> QuickPointer:
    signature, step = general.signature, target.size or 1
    transfer, length = signature.parameters[index].transfer, None
    if isinstance(transfer.length, str):
        length = QuickLength(signature.position(transfer.length), step, 0, True)
    elif transfer.length is not None:
        length = QuickLength(None, transfer.length * step, 0, True)
    elif index in general.bounds:
        length = QuickLength(*general.bounds[index], False)
    is_output = not transfer.is_only_input
    # The general stub looks for such a buffer in each struct afterwards.
    may_be_stored = (
        is_output
        and transfer.kept is None
        and (isinstance(signature.result, Void) or (general.may_adopt and not transfer.has_length))
        and any(
            isinstance(each.type, Pointer) and isinstance(each.type.target, Record)
            for each in signature.parameters
        )
    )
    is_single = transfer.length in (None, 1) and not transfer.string
    return QuickPointer(
        target=target,
        step=step,
        align=target.align,
        formats="" if may_be_stored else _formats(target),
        is_any_size=target in (model.VOID, model.CHAR, model.UCHAR),
        cell=_code(target)
        if is_single and isinstance(target, Int) and _is_number(target)
        else None,
        is_string=transfer.string,
        is_input=transfer.direction != "out",
        is_output=is_output,
        must_be_writable=transfer.direction in ("out", "inout"),
        is_kept=bool(transfer.kept),
        is_retained=general.may_keep and transfer.kept is None and transfer.length is None,
        length=length,
    )


def bind(session: CallContext, function: Function, target: str | int) -> Callable[..., Any]:
    """With nothing but integers, the stub is `Domain.function`, which checks their ranges."""
    signature = function.signature
    if obstacle := abi.obstacle(signature):
        raise TypeError(f"{function.name}: {obstacle}")
    general, result = Stub(session, function, target), signature.result
    types = [each.type for each in signature.parameters]
    if (
        function.order is not None
        or signature.variadic
        or not (_is_number(result) or isinstance(result, Void))
        or not all(_is_number(each) or isinstance(each, Pointer) for each in types)
    ):
        return general
    if all(isinstance(each, Int | Void) for each in (result, *types)):
        returns: Any = _code(result) or "void"
        return session.domain.function(target, returns=returns, takes=[*map(_code, types)])
    floats = sum(isinstance(each, Float) for each in types)
    if len(types) > _MOST_PARAMETERS or floats > abi.SSE_REGISTERS:
        return general
    parameters = [
        _pointer(general, index, each.target) if isinstance(each, Pointer) else _code(each)
        for index, each in enumerate(types)
    ]
    # PyO3 takes a lock as it first reads each field of the parameters.
    with postponing_forks():
        return _native.Stub.bind(general, session.domain, target, parameters, _code(result), CANARY)
