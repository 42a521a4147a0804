"""Leaves each pointer only as much of its rule as stubs can follow.

A host that uses stubs is there to decide, so any other pointer reaches it as one with no rule does.
"""

from dataclasses import replace

from sfi.stubs import expressions
from sfi.stubs.model import Interface, Pointer, Signature, Transfer, Type, holds_pointers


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
    )


def simplify(interface: Interface) -> None:
    callbacks = {each for each in interface.types() if isinstance(each, Signature)}
    for signature in callbacks | {each.signature for each in interface.functions}:
        is_callback = signature in callbacks
        signature.parameters[:] = [
            replace(it, transfer=_simplified(it.transfer, it.type, signature, is_callback))
            for it in signature.parameters
        ]
        returned = _simplified(signature.returned, signature.result, signature, is_callback)
        signature.returned = returned
