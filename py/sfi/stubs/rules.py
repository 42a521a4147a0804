"""One pointer's rule in a marshalling file, checked and turned into a `Transfer`."""

import fnmatch
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from sfi._errors import StubError
from sfi.stubs import expressions
from sfi.stubs.model import (
    CHAR,
    UCHAR,
    Array,
    Int,
    Interface,
    Pointer,
    Record,
    Signature,
    Transfer,
    Type,
    holds_pointers,
)
from sfi.stubs.type_names import type_named

Place = Literal["parameter", "result", "field", "callback's parameter", "callback's result"]

_EXPRESSIONS = ("length", "capacity", "position", "when", "room", "allocates")
_KEYS: dict[str, tuple[type, ...]] = dict.fromkeys(_EXPRESSIONS, (int, str))
_KEYS |= dict.fromkeys(["string", "kept", "ends", "begins", "advances", "partial"], (bool,))
_KEYS |= dict.fromkeys(["null", "immutable", "frees", "zeroed", "needed"], (bool,))
_KEYS |= dict.fromkeys(["direction", "link", "free", "type", "until", "kind", "slot"], (str,))
_KEYS |= dict.fromkeys(["lasts", "access", "totals", "high"], (str,))
_KEYS |= {"used_by": (list,), "freed_by": (list,), "reach": (list,), "to": (dict, list)}
_KEYS |= {"group": (int,)}
_ONLY_IN: dict[str, tuple[Place, ...]] = {
    "advances": ("field",),
    "freed_by": ("field",),
    "totals": ("field",),
    "high": ("field",),
    "access": ("parameter",),
    "immutable": ("result",),
    "needed": ("parameter",),
    "kept": ("parameter", "field", "callback's result"),
    "allocates": ("result", "callback's result"),
    "zeroed": ("result", "callback's result"),
    "frees": ("parameter", "callback's parameter"),
    "when": ("parameter", "field", "callback's parameter"),
}
_ANYWHERE = ["handle", "shared", "data"]
_LINKS: dict[Place, list[str]] = {
    "parameter": [*_ANYWHERE, "null", "path", "descriptor", "stream", "format", "result"],
    "result": [*_ANYWHERE, "argument"],
    "field": [*_ANYWHERE, "null", "private", "state", "unused", "result", "argument"],
    "callback's parameter": [*_ANYWHERE, "argument", "object"],
    "callback's result": [*_ANYWHERE, "null"],
}


def matches(patterns: str, name: str) -> bool:
    """`patterns` has names or globs, with spaces between. One that starts with `!` takes some out again."""
    is_in = False
    for pattern in patterns.split():
        if fnmatch.fnmatchcase(name, pattern.removeprefix("!")):
            is_in = not pattern.startswith("!")
    return is_in


@dataclass
class Scope:
    """What the names in a rule can mean."""

    interface: Interface
    definitions: Mapping[str, str]
    is_lenient: bool
    """Whether it may name what this version of the library lacks."""
    specialise: Callable[[Signature, str], Signature | None]
    """A callback's type with the rules that a slot has, if it has any."""

    def __post_init__(self) -> None:
        constants = self.interface.constants
        self.constants = {it.name: it.value for it in constants if isinstance(it.value, int)}
        self.records = {it.name: it for it in self.interface.types() if isinstance(it, Record)}
        self.symbols = {it.name: it.symbol for it in self.interface.functions}

    def expanded(self, text: int | str, local: Collection[str], depth: int = 0) -> int | str:
        """With no definitions or constants left in it. A lone name or number loses its parentheses."""

        def meaning_of(name: str) -> str | None:
            if name in local or name in self.interface.notes:
                return None
            if name not in self.definitions:
                return str(self.constants[name]) if name in self.constants else None
            if depth > len(self.definitions):
                raise StubError(f"the definition of `{name}` uses itself")
            return str(self.expanded(self.definitions[name], local, depth + 1))

        if isinstance(text, int):
            return text
        whole = expressions.substitute(text, meaning_of)
        return whole if isinstance(tree := expressions.parse(whole), tuple) else tree

    def type_named(self, name: str) -> Type:
        if (found := type_named(name, {**self.records, **self.interface.typedefs})) is None:
            raise StubError(f"no type `{name}` is declared")
        return found

    def functions(self, key: str, patterns: list[object]) -> list[str]:
        """The symbols of those that a list names. It may name definitions, which are lists themselves."""
        if not all(isinstance(each, str) for each in patterns):
            raise StubError(f"`{key}` must be a list of names")
        words = [self.definitions.get(str(each), str(each)) for each in patterns]
        for word in words if not self.is_lenient else ():
            if not any(matches(word.removeprefix("!"), name) for name in self.symbols):
                raise StubError(f"`{key}` names {word!r}, which has no stub")
        found = (it for name, it in self.symbols.items() if matches(" ".join(words), name))
        return [*dict.fromkeys(found)]


def _check_keys(rule: object, place: Place) -> dict[str, Any]:
    if not isinstance(rule, dict):
        raise StubError('it must be a table, such as { length = "size" }')
    known = [key for key in _KEYS if place in _ONLY_IN.get(key, [place])]
    for key, value in rule.items():
        if key not in known:
            raise StubError(f"`{key}` is not one of {known}")
        if type(value) not in _KEYS[key]:
            raise StubError(f"`{key}` must be {' or '.join(it.__name__ for it in _KEYS[key])}")
    if rule.get("link", "handle") not in _LINKS[place]:
        raise StubError(f"`link` is one of {_LINKS[place]}")
    if rule.get("link") in ("private", "state", "unused") and len(rule) > 1:
        raise StubError(f"a field that is {rule['link']} takes no other key")
    if rule.get("direction", "in") not in ("in", "out", "inout", "none"):
        raise StubError('`direction` is "in", "out", "inout" or "none"')
    if rule.get("lasts", "object") not in ("object", "process"):
        raise StubError('`lasts` is "object" or "process"')
    if "reach" in rule and [type(it) in (int, str) for it in rule["reach"]] != [True, True]:
        raise StubError("`reach` is two lengths in bytes: before the pointer, and after it")
    if not 1 <= rule.get("group", 1) <= 16:
        raise StubError("`group` is from 1 to 16")
    return dict(rule)


def _with_lengths(rule: dict[str, Any], place: Place) -> None:
    """Puts the rule in the terms of `Transfer`, whose `length` is always known before the call."""
    if expressions.RESULT in expressions.names(rule.get("capacity")):
        raise StubError("`capacity` is needed before the call, so it cannot use `return`")
    uses_result = expressions.RESULT in expressions.names(rule.get("length"))
    if "capacity" not in rule and not uses_result:
        return
    if place in ("result", "callback's result"):
        raise StubError("only the length of a function's parameter can use `return`")
    # A pointer that the other side sets has no capacity, and its length is read afterwards anyway.
    if "capacity" not in rule and (place == "field" or "to" in rule):
        return
    if "length" not in rule and not rule.get("string"):
        raise StubError("`capacity` needs a `length`, to say how much of it the call fills")
    if "length" in rule:
        rule["filled"] = str(rule.pop("length"))
    if "capacity" in rule:
        rule["length"] = rule.pop("capacity")


def _check_sense(transfer: Transfer, rule: dict[str, Any], pointer: Pointer, place: Place) -> None:
    target, is_output = transfer.cast or pointer.target, transfer.direction in ("out", "inout")
    copied = transfer.has_length or transfer.filled is not None
    is_returned = transfer.link == "result" or (place == "field" and transfer.string and is_output)
    if transfer.filled is not None and (transfer.direction == "in" or transfer.link):
        raise StubError("only a copy that is output can have a `capacity`, or use `return`")
    if isinstance(transfer.length, int) and not 0 <= transfer.length < 1 << 32:
        raise StubError(f"a length of {transfer.length} does not fit a domain")
    if pointer.const and is_output and not is_returned:
        raise StubError("it points to const, so it can only be input")
    if transfer.string and (target not in (CHAR, UCHAR) or ("length" in rule and not is_output)):
        raise StubError("a string is a pointer to char, with no `length`")
    if transfer.string and is_output and not is_returned and transfer.length is None:
        raise StubError("a string is input; for output, give a `capacity`")
    if transfer.advances and expressions.names(transfer.length) != [transfer.length]:
        raise StubError("a field that `advances` needs another field as its `length`")
    if transfer.position is not None and transfer.length is None:
        raise StubError("a `position` needs a `length`")
    may_be_written = not transfer.is_only_input and transfer.direction != "none"
    if copied and transfer.kept and may_be_written and transfer.used_by is None:
        raise StubError(
            "a pointer that the library keeps cannot be to a copy, unless that is input or `used_by`"
            " names the functions that write it"
        )
    is_opaque = isinstance(target, Record) and target.kind == "opaque"
    if (is_opaque or isinstance(target, Signature)) and (copied or "direction" in rule):
        raise StubError("what it points to has no known size, so it cannot be copied")
    if transfer.free and not copied and transfer.until is None:
        raise StubError("`free` needs `string` or `length`, to copy the result first")
    if transfer.needed and not (isinstance(target, Int) and transfer.length == 1):
        raise StubError("only a pointer to one integer, with `length = 1`, can be `needed`")
    if transfer.to is not None and not isinstance(target, Pointer):
        raise StubError("`to` is for a pointer to pointers")


def _plain(rule: dict[str, Any], type: Type, place: Place) -> Transfer:
    """For what is not a pointer."""
    is_total = isinstance(type, Int) and "totals" in rule and rule.keys() <= {"totals", "high"}
    is_text = isinstance(type, Array) and type.element in (CHAR, UCHAR) and place == "field"
    is_descriptor = isinstance(type, Int) and rule.get("link") == "descriptor"
    is_cursor = isinstance(type, Array) and place == "field" and holds_pointers(type)
    is_cursor &= rule.get("link") == "handle" and rule.keys() == {"link", "kind"}
    if not (is_total or is_descriptor or is_cursor or (is_text and rule == {"string": True})):
        raise StubError("it is not a pointer")
    return Transfer(**rule)


def checked(
    rule: object, type: Type, place: Place, known: Transfer, scope: Scope, local: Collection[str]
) -> Transfer:
    """`known` is what has been inferred, and `local` has the names of the parameters or fields."""
    if isinstance(rule, list) and rule:
        first = checked(rule[0], type, place, known, scope, local)
        rest = checked(rule[1:], type, place, known, scope, local) if rule[1:] else None
        return replace(first, otherwise=rest)
    written = _check_keys(rule, place)
    if written.get("link") in ("private", "state", "unused"):
        return Transfer(link=written["link"])
    keys: dict[str, Any] = written | {
        it: scope.expanded(written[it], local) for it in _EXPRESSIONS if it in written
    }
    keys |= {it: scope.functions(it, keys[it]) for it in ("used_by", "freed_by") if it in keys}
    if not isinstance(type, Pointer):
        return _plain(keys, type, place)
    if "reach" in keys:
        keys["reach"] = tuple(scope.expanded(each, local) for each in keys["reach"])
    if keys.get("until", "null") != "null":
        keys["until"] = str(scope.expanded(keys["until"], ()))
    keys |= {it: str(keys[it]) for it in ("when", "position") if it in keys}
    if "type" in keys:
        keys["cast"] = scope.type_named(keys.pop("type"))
    if "to" in keys and isinstance(inner := keys.get("cast", type.target), Pointer):
        const = Transfer(direction="in" if inner.const and place == "parameter" else None)
        keys["to"] = checked(keys["to"], inner, "field", const, scope, local)
    if isinstance(type.target, Signature) and "slot" in keys:
        keys["callback"] = scope.specialise(type.target, keys["slot"])
    if keys.get("link") in ("path", "format"):
        keys["string"] = True
    elif "length" in keys or keys.get("kept") or keys.get("link") == "data":
        known = replace(known, string=False)
    if keys.get("string") or keys.get("kept"):
        known = replace(known, length=None)
    _with_lengths(keys, place)
    transfer = replace(known, **keys)
    _check_sense(transfer, written, type, place)
    return transfer
