"""What a marshalling file says of a function or a callback as a whole.

These keys have hyphens, which no parameter's name can.
"""

from collections.abc import Collection
from typing import Any

from sfi._errors import StubError
from sfi.stubs.model import Effects, Failure
from sfi.stubs.rules import Scope

_FOR_BOTH = ("check-before", "check-after", "note-before", "note-after")
_FOR_FUNCTIONS = (
    *_FOR_BOTH,
    "note-new",
    "sends-slots",
    "clears-slots",
    "clears-if",
    "ends-if",
    "on-fault",
    "not-offered",
    "has-filled",
    "is-getter",
)
_FOR_CALLBACKS = (*_FOR_BOTH, "only-during", "may-jump")


def is_effect(key: str) -> bool:
    return "-" in key


def _of_type(value: Any, kind: type, example: str) -> Any:
    if not isinstance(value, kind):
        raise StubError(f"it must be like {example}")
    return value


def _strings(value: object, example: str) -> list[str]:
    values = [value] if isinstance(value, str) else _of_type(value, list, example)
    return [_of_type(each, str, example) for each in values]


def conditions(value: object, scope: Scope, local: Collection[str]) -> list[tuple[str, str]]:
    texts = _strings(value, '"return <= size", or a list of such')
    return [(str(scope.expanded(text, local)), " ".join(text.split())) for text in texts]


def _assignments(
    value: object, scope: Scope, local: Collection[str]
) -> list[tuple[str, int | str]]:
    table = _of_type(value, dict, '{ name = "size + 1" }')
    if any(type(each) not in (int, str) for each in table.values()):
        raise StubError("each value must be a number or an expression")
    return [(name, scope.expanded(text, local)) for name, text in table.items()]


def _constant(value: object, scope: Scope) -> int:
    if value in ("NULL", "none"):
        return 0
    if not isinstance(value, int | str) or not isinstance(found := scope.expanded(value, ()), int):
        raise StubError(f'{value!r} is not a number, a constant of the header, "NULL" or "none"')
    return found


def _failure(value: object, scope: Scope) -> Failure:
    table = value if isinstance(value, dict) else {"result": value}
    if unknown := table.keys() - {"result", "sets", "calls"}:
        raise StubError(f"`{min(unknown)}` is not one of ['result', 'sets', 'calls']")
    gives_message = table.get("result") == "message"
    stores = _of_type(table.get("sets", {}), dict, 'sets = { error = "FAILED" }')
    return Failure(
        _constant(table["result"], scope) if "result" in table and not gives_message else None,
        tuple((name, _constant(each, scope)) for name, each in stores.items()),
        tuple(_strings(table.get("calls", []), 'calls = ["slot"]')),
        gives_message,
    )


def apply(
    effects: Effects, key: str, value: Any, scope: Scope, local: Collection[str], is_callback: bool
) -> None:
    """Checks and notes add to those of earlier entries. The rest replace them."""
    if key not in (known := _FOR_CALLBACKS if is_callback else _FOR_FUNCTIONS):
        raise StubError(f"it is not one of {[*known]}")
    match key:
        case "check-before":
            effects.checks_before += conditions(value, scope, local)
        case "check-after":
            effects.checks_after += conditions(value, scope, local)
        case "note-before" | "note-after" | "note-new":
            notes = _assignments(value, scope, local)
            if unknown := {name for name, _ in notes} - scope.interface.notes.keys():
                raise StubError(f"`{min(unknown)}` is not in the table [notes]")
            later = effects.notes_new if key == "note-new" else effects.notes_after
            (effects.notes_before if key == "note-before" else later).extend(notes)
        case "sends-slots":
            effects.sends = _assignments(value, scope, local)
        case "clears-slots":
            effects.clears = _strings(value, '["slot"]')
        case "ends-if":
            effects.ends_if = str(scope.expanded(_of_type(value, str, '"return == 0"'), local))
        case "clears-if":
            effects.clears_if = str(scope.expanded(_of_type(value, str, '"return != 0"'), local))
        case "on-fault":
            effects.failure = None if value == "stop" else _failure(value, scope)
        case "not-offered":
            effects.refusal = _of_type(value, str, '"the reason"')
        case "only-during":
            effects.used_by = scope.functions(key, [*_strings(value, '["function"]')])
        case "has-filled":
            effects.has_filled = str(scope.expanded(_of_type(value, str, '"row(image)"'), local))
        case "is-getter":
            effects.is_getter = _of_type(value, bool, "true")
        case "may-jump":
            effects.may_jump = _of_type(value, bool, "true")
