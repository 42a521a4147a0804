"""Which parameters look like lengths. This serves drafts, and to infer less: that text may not end at a zero."""

import re

from sfi.stubs import model
from sfi.stubs.model import Int, Parameter, Pointer, Signature, Type, Void

_LENGTH = "(len|length|size|sz|capacity|count|bytes?)"
_ELEMENTS = "(n|num)?(items|elements|elems|samples|frames)"


def is_counter(type: Type) -> bool:
    """Whether it may be a length, or a place for one."""
    type = type.target if isinstance(type, Pointer) and not type.const else type
    return isinstance(type, Int) and type.size >= 4


def names_a_length(name: str) -> bool:
    return bool(re.search(f"(?i){_LENGTH}|^(n|{_ELEMENTS})$|^(n_|num|nb)", name))


def has_counter_before(signature: Signature, index: int) -> bool:
    return any(
        it.type == model.ULONG or (is_counter(it.type) and re.search("(?i)len|size", it.name))
        for it in signature.parameters[:index][-1:]
    )


def _counts(parameter: Parameter) -> bool:
    type = parameter.type.target if isinstance(parameter.type, Pointer) else parameter.type
    return isinstance(type, Int) and 4 <= type.size <= 8 and parameter.transfer.length in (None, 1)


def counted_buffers(signature: Signature) -> dict[int, int]:
    """Pairs `src` with `srcSize`, and any other length with the last unpaired buffer just before."""
    parameters = signature.parameters
    names = [each.name.lower().replace("_", "") for each in parameters]
    counters = [at for at, each in enumerate(parameters) if _counts(each)]
    targets = {
        at: each.type.target
        for at, each in enumerate(parameters)
        if isinstance(each.type, Pointer) and isinstance(each.type.target, Void | Int | model.Float)
    }
    pairs = {
        buffer: at
        for buffer in targets
        for at in counters
        if re.fullmatch(f"{names[buffer]}n?{_LENGTH}(avail|ptr)?|(n|num){names[buffer]}", names[at])
    }
    for at in counters:
        buffer = at - 1
        while buffer in pairs or (buffer in targets and buffer in pairs.values()):
            buffer -= 1
        if at in pairs.values() or at in targets or buffer not in targets:
            continue
        is_unnamed = names[at] == f"arg{at + 1}"
        is_likely = parameters[at].type == model.ULONG or targets[buffer] == model.VOID
        # Text needs no length, so in `version, stream_size` the size is of something else.
        is_text = parameters[buffer].type == model.STRING and buffer == at - 1
        prefix = "(n|num|buf|data|in|input|str)?" if is_text else ".*"
        is_counted = buffer == at - 1 and not is_text and re.fullmatch(_ELEMENTS, names[at])
        is_named = re.fullmatch(f"n|{prefix}{_LENGTH}", names[at])
        if is_counted or is_named or (is_unnamed and is_likely):
            pairs[buffer] = at
    for at in counters:
        # As in `size, data`. Other names would also fit a size that is set, and a label for it.
        if (
            at + 1 in targets.keys() - pairs.keys()
            and at not in (*pairs.values(), *targets)
            and re.fullmatch("len|length|size", names[at])
            and re.fullmatch("data|buf|buffer|bytes", names[at + 1])
        ):
            pairs[at + 1] = at
    return pairs
