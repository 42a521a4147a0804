"""Leaves each pointer only as much of its rule as stubs can follow.

A host that uses stubs is there to decide, so any other pointer reaches it as one with no rule does.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from sfi.stubs import expressions
from sfi.stubs.links.operands import Names, Refusal
from sfi.stubs.model import (
    Effects,
    Interface,
    Parameter,
    Pointer,
    Signature,
    Transfer,
    Type,
    holds_pointers,
)


def _is_simple(length: int | str | None, signature: Signature, is_callback: bool) -> bool:
    given = (
        it for it in signature.parameters if not (is_callback and isinstance(it.type, Pointer))
    )
    known = {expressions.RESULT, *(each.name for each in given)}
    return length is None or (
        expressions.is_arithmetic(length) and {*expressions.names(length)} <= known
    )


def _simplified(
    transfer: Transfer, type: Type, signature: Signature, is_callback: bool
) -> Transfer:
    if not isinstance(type, Pointer):
        return Transfer()
    is_result = transfer is signature.returned
    bare = Transfer("in" if type.const and not is_result else None, kept=transfer.kept)
    extras = transfer.when, transfer.to, transfer.until, transfer.position, transfer.cast
    lengths = transfer.length, transfer.filled
    if (
        transfer.kept
        or any(each is not None for each in extras)
        or not all(_is_simple(each, signature, is_callback) for each in lengths)
        or transfer.direction == "none"
        or (transfer.string and transfer.length is not None)
        or (is_result and (transfer.slot or transfer.link == "data" or holds_pointers(type.target)))
    ):
        return bare
    if is_callback:
        return replace(bare, string=transfer.string, length=transfer.length)
    return replace(
        bare,
        direction=transfer.direction,
        string=transfer.string,
        length=transfer.length,
        filled=transfer.filled,
        free=transfer.free,
        shipped=transfer.shipped,
    )


def _with_checks(inferred: Parameter, stated: Transfer) -> Parameter:
    """`stated` has been simplified."""
    type, length = inferred.type, stated.length
    if (
        length is None
        or not isinstance(type, Pointer)
        or holds_pointers(type.target)
        or inferred.transfer.has_length
        or inferred.fixed is not None
        # A number is the most that the library could need, and a caller may know that less will do.
        or (isinstance(length, int) and length != 1)
    ):
        return inferred
    checks = replace(
        inferred.transfer, length=length, filled=stated.filled, shipped=stated.direction or "inout"
    )
    return replace(inferred, transfer=checks)


def _can_count(signature: Signature, transfer: Transfer) -> bool:
    """Whether each pointer that its lengths name is itself copied."""
    names = {*expressions.names(transfer.length), *expressions.names(transfer.filled)}
    return all(
        each.transfer.length == 1
        for each in signature.parameters
        if each.name in names and isinstance(each.type, Pointer)
    )


def _is_cleared(signature: Signature, expression: int | str | None) -> bool:
    """Whether it names a number that a link would set to zero first. Stubs pass what the host has there."""
    names = expressions.names(expression)
    return any(
        (each.transfer.shipped or each.transfer.direction) in ("out", "none")
        for each in signature.parameters
        if each.name in names
    )


def _can_check(signature: Signature, condition: str) -> bool:
    """Whether it needs only the arguments, the integers that they point to, and the result."""
    parameters = {each.name: each for each in signature.parameters}
    numbers = {
        name
        for name, each in parameters.items()
        if not isinstance(each.type, Pointer) or each.transfer.length == 1
    }
    for sign, *operands in expressions.operations(condition):
        if sign in ("old", "given"):
            if len(operands) != 1 or operands[0] not in (*parameters, expressions.RESULT):
                return False
        elif sign not in expressions.OPERATORS:
            return False
    if not {*expressions.names(condition)} <= {*numbers, expressions.RESULT}:
        return False
    try:
        Names(Interface(), signature, (0,) * len(parameters)).count(condition)
    except Refusal:
        return False
    return not _is_cleared(signature, condition)


def _checks(signature: Signature) -> list[tuple[str, str]]:
    """Those that Python makes after a call. They are for what the host is told of its own memory."""
    effects, types = signature.effects, (each.type for each in signature.parameters)
    may_write = any(isinstance(each, Pointer) and not each.const for each in types)
    # A call that `check-before` would refuse need not keep to the rest.
    if not may_write or effects.checks_before or effects.refusal is not None:
        return []
    return [each for each in effects.checks_after if _can_check(signature, each[0])]


def _keep_meaning(signature: Signature, inferred: Signature, is_callback: bool) -> None:
    stated, signature.returned = [*signature.parameters], inferred.returned
    signature.parameters[:] = inferred.parameters
    if is_callback or signature.effects.refusal is not None:
        return
    for index, each in enumerate(stated):
        # A link has no length for what it does not copy, such as a handle or the caller's data.
        if each.transfer.link is None:
            rule = _simplified(each.transfer, each.type, signature, is_callback)
            if _is_cleared(replace(signature, parameters=stated), rule.filled):
                rule = replace(rule, filled=None)
            signature.parameters[index] = _with_checks(inferred.parameters[index], rule)
    signature.parameters[:] = [
        each if _can_count(signature, each.transfer) else plain
        for each, plain in zip(signature.parameters, inferred.parameters, strict=True)
    ]


@contextlib.contextmanager
def only_checking(interface: Interface) -> Iterator[None]:
    """Of the rules that are applied meanwhile, stubs keep only the lengths of functions' arguments.

    This is for rules that the host has not asked for. Any other would change a type, or who frees
    or keeps something, under a program that is right without it.
    """
    before = [
        (each, replace(each, parameters=[*each.parameters]), is_callback)
        for each, is_callback in _signatures(interface)
    ]
    yield
    for signature, inferred, is_callback in before:
        _keep_meaning(signature, inferred, is_callback)


def _signatures(interface: Interface) -> list[tuple[Signature, bool]]:
    """Each with whether it is a callback's."""
    callbacks = {each for each in interface.types() if isinstance(each, Signature)}
    functions = {each.signature for each in interface.functions}
    return [(each, each in callbacks) for each in callbacks | functions]


def simplify(interface: Interface) -> None:
    for signature, is_callback in _signatures(interface):
        signature.parameters[:] = [
            replace(it, transfer=_simplified(it.transfer, it.type, signature, is_callback))
            for it in signature.parameters
        ]
        returned = _simplified(signature.returned, signature.result, signature, is_callback)
        signature.returned = returned
        signature.effects = Effects(checks_after=[] if is_callback else _checks(signature))
