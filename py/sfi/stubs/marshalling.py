"""What to copy for each pointer: what can be inferred, and the TOML file that says the rest."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sfi._errors import StubError
from sfi._tools import naming
from sfi.stubs import expressions
from sfi.stubs.lengths import counted_buffers, has_counter_before, is_counter
from sfi.stubs.model import (
    CHAR,
    STRING,
    UCHAR,
    Function,
    Int,
    Interface,
    Pointer,
    Record,
    Signature,
    Transfer,
    Type,
    holds_pointers,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
_TABLES = ("functions", "callbacks", "structs", "macros")
_CALLBACK_KEYS: dict[str, tuple[type, ...]] = {"string": (bool,), "length": (int, str)}
_RESULT_KEYS = _CALLBACK_KEYS | {"link": (str,), "free": (str,)}
_POINTER_KEYS = _CALLBACK_KEYS | {"link": (str,), "direction": (str,)}
_PARAMETER_KEYS = _POINTER_KEYS | {"kept": (bool,), "ends": (bool,), "capacity": (int, str)}
_FIELD_KEYS = _POINTER_KEYS | {"advances": (bool,), "used_by": (list,)}


@dataclass
class Rules:
    """The content of a marshalling file."""

    path: Path | None = None
    functions: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    structs: dict[str, Any] = field(default_factory=dict)
    macros: dict[str, str] = field(default_factory=dict)


def read_rules(path: Path) -> Rules:
    try:
        with naming(path):
            # All but the comments is ASCII, so those may be in any encoding.
            tables = tomllib.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StubError(f"{path}: not TOML in UTF-8: {error}") from None
    version = tables.pop("version", None)
    if type(version) is not int or version != VERSION:
        raise StubError(f"{path}: it must start with `version = {VERSION}`")
    for name, table in tables.items():
        if name not in _TABLES or not isinstance(table, dict):
            raise StubError(f"{path}: `{name}` is not a table, or not one of {[*_TABLES]}")
        for key, value in table.items():
            is_handle = (name, value) == ("structs", "handle")
            if not is_handle and not isinstance(value, str if name == "macros" else dict):
                wanted = "a string of C parameters" if name == "macros" else "a table"
                raise StubError(f"{path}: {name}.{key}: it must be {wanted}")
    # These join C source, which is held as `os.fsdecode` gives it, whatever the locale.
    macros = {name: os.fsdecode(it.encode()) for name, it in tables.pop("macros", {}).items()}
    return Rules(path, macros=macros, **tables)


def _infer(signature: Signature) -> None:
    types, bounds = [each.type for each in signature.parameters], counted_buffers(signature)
    for index, each in enumerate(signature.parameters):
        if not isinstance(each.type, Pointer) or isinstance(each.type.target, Signature):
            continue
        # Beside what may be its length, it may be bytes with no end.
        after = [it for it in types[index + 1 :] if it not in (STRING, Pointer(CHAR))][:1]
        counted = (
            index in bounds or any(map(is_counter, after)) or has_counter_before(signature, index)
        )
        string = each.type == STRING and not counted and each.transfer.length is None
        transfer = replace(
            each.transfer, direction="in" if each.type.const else None, string=string
        )
        signature.parameters[index] = replace(each, transfer=transfer)
    gives_length = any(isinstance(each, Pointer) and is_counter(each) for each in types)
    signature.returned = Transfer(string=signature.result == STRING and not gives_length)


def _names(length: int | str | None) -> list[str]:
    return expressions.names(length) if isinstance(length, str) else []


def _tidied(length: int | str) -> int | str:
    """A lone name or number loses its parentheses, and an expression goes on one line."""
    if isinstance(length, int):
        return length
    expression = expressions.parse(length)
    return " ".join(length.split()) if isinstance(expression, tuple) else expression


def _with_lengths(rule: dict[str, Any], is_parameter: bool) -> dict[str, Any]:
    """The rule in the terms of `Transfer`, whose `length` is always known before the call."""
    rule = rule | {key: _tidied(rule[key]) for key in ("length", "capacity") if key in rule}
    if expressions.RESULT in _names(rule.get("capacity")):
        raise StubError("`capacity` is needed before the call, so it cannot use `return`")
    if "capacity" not in rule and expressions.RESULT not in _names(rule.get("length")):
        return rule
    if not is_parameter:
        raise StubError("only the length of a function's parameter can use `return`")
    if "length" not in rule:
        raise StubError("`capacity` needs a `length`, to say how much of it the call fills")
    rule["filled"] = str(rule.pop("length"))
    if "capacity" in rule:
        rule["length"] = rule.pop("capacity")
    return rule


def _checked(
    rule: object, keys: Mapping[str, tuple[type, ...]], pointer: Type, known: Transfer
) -> Transfer:
    if not isinstance(rule, dict):
        raise StubError('it must be a table, such as { length = "size" }')
    for key, value in rule.items():
        if type(value) not in keys.get(key, ()):
            kinds = " or ".join(kind.__name__ for kind in keys.get(key, ()))
            raise StubError(
                f"`{key}` must be {kinds}" if kinds else f"`{key}` is not one of {[*keys]}"
            )
    is_field, is_result = keys is _FIELD_KEYS, keys is _RESULT_KEYS
    links = ["handle", "shared", "argument" if is_result else "null"]
    if is_field:
        links.append("private")
    if rule.get("link", "handle") not in links:
        raise StubError(f"`link` is one of {links}")
    if rule.get("link") == "private":
        if len(rule) > 1:
            raise StubError("a private field takes no other key")
        return Transfer(link="private")
    if not isinstance(pointer, Pointer):
        raise StubError("it is not a pointer")
    target = pointer.target
    if "length" in rule or rule.get("kept"):
        known = replace(known, string=False)
    if rule.get("string") or rule.get("kept"):
        known = replace(known, length=None)
    transfer = replace(known, **_with_lengths(rule, keys is _PARAMETER_KEYS))
    copied = transfer.has_length or transfer.filled is not None
    if transfer.filled is not None and (transfer.is_only_input or transfer.link):
        raise StubError("only a copy that is output can have a `capacity`, or use `return`")
    if isinstance(transfer.length, int) and not 0 <= transfer.length < 1 << 32:
        raise StubError(f"a length of {transfer.length} does not fit a domain")
    if transfer.direction not in (None, "in", "out", "inout"):
        raise StubError('`direction` is "in", "out" or "inout"')
    is_message = is_field and transfer.string and transfer.direction == "out"
    if pointer.const and transfer.direction in ("out", "inout") and not is_message:
        raise StubError("it points to const, so it can only be input")
    if transfer.string and (transfer.length is not None or target not in (CHAR, UCHAR)):
        raise StubError("a string is a pointer to char, with no `length`")
    if transfer.advances and _names(transfer.length) != [transfer.length]:
        raise StubError("a field that `advances` needs another field as its `length`")
    if transfer.string and transfer.direction in ("out", "inout") and not is_message:
        raise StubError("a string is input; for output, give a `length`")
    if copied and transfer.kept:
        raise StubError("a pointer that the library keeps cannot be to a copy")
    is_opaque = isinstance(target, Record) and target.kind == "opaque"
    if (is_opaque or isinstance(target, Signature)) and (copied or "direction" in rule):
        raise StubError("what it points to has no known size, so it cannot be copied")
    if transfer.free and not copied:
        raise StubError("`free` needs `string` or `length`, to copy the result first")
    if "free" in keys and copied and holds_pointers(target):
        raise StubError("a result that holds pointers cannot be copied")
    return transfer


def _is_count(type: Type | None) -> bool:
    return isinstance(type, Int) and type.size <= 8


def _check_name(signature: Signature, name: str, indirect: bool) -> None:
    """Checks a name in a length. If it is a pointer, that is marked as one to a single integer."""
    if name == expressions.RESULT:
        if not _is_count(signature.result):
            raise StubError("its length uses `return`, and the result is not an integer")
        return
    found = next((each for each in signature.parameters if each.name == name), None)
    counter = found.type if found else None
    known = found.transfer if found else Transfer()
    is_single = known.length in (None, 1) and known.filled is None and not known.kept
    if found and isinstance(counter, Pointer) and indirect and is_single:
        counter = counter.target
        direction = found.transfer.direction or "inout"
        single = replace(found.transfer, length=1, direction=direction, string=False)
        signature.parameters[signature.position(name)] = replace(found, transfer=single)
    if not _is_count(counter):
        raise StubError(f"its length, `{name}`, is not an integer parameter")


def _apply(signature: Signature, rules: dict[str, Any], is_callback: bool) -> None:
    names = [each.name for each in signature.parameters]
    name = ""
    try:
        for name, rule in rules.items():
            if name == "return" and not is_callback:
                signature.returned = _checked(
                    rule, _RESULT_KEYS, signature.result, signature.returned
                )
            elif name in names:
                each = signature.parameters[names.index(name)]
                keys = _CALLBACK_KEYS if is_callback else _PARAMETER_KEYS
                transfer = _checked(rule, keys, each.type, each.transfer)
                signature.parameters[names.index(name)] = replace(each, transfer=transfer)
            else:
                raise StubError(f"no such parameter; there are {names}")
        for name in rules:
            is_result = name == "return"
            known = (
                signature.returned
                if is_result
                else signature.parameters[names.index(name)].transfer
            )
            for used in _names(known.length) + _names(known.filled):
                _check_name(signature, used, indirect=not is_callback)
    except StubError as error:
        raise StubError(f"{name}: {error}") from None


def _field_rule(
    record: Record, name: str, rule: object, functions: Mapping[str, Function]
) -> Transfer:
    members = {each.name: each for each in record.members() if each.width is None}
    if name not in members:
        raise StubError(f"no such field; there are {[*members]}")
    transfer = _checked(rule, _FIELD_KEYS, members[name].type, Transfer())
    for used in _names(transfer.length):
        if used not in members or not _is_count(members[used].type):
            raise StubError(f"its length, `{used}`, is not an integer field")
    if transfer.used_by is None:
        return transfer
    for user in transfer.used_by:
        if not isinstance(user, str) or user not in functions:
            raise StubError(f"`used_by` names {user!r}, which has no stub")
    return replace(transfer, used_by=[functions[each].symbol for each in transfer.used_by])


def _apply_structs(interface: Interface, rules: Rules) -> None:
    records = {each.name: each for each in interface.types() if isinstance(each, Record)}
    functions = {each.name: each for each in interface.functions}
    for name, entry in rules.structs.items():
        record = interface.typedefs.get(name, records.get(name))
        record = record.target if isinstance(record, Pointer) else record
        if not isinstance(record, Record):
            raise StubError(f"{rules.path}: structs.{name}: no such struct is declared")
        if entry == "handle":
            interface.handles.add(record)
            continue
        known = interface.fields.setdefault(record, {})
        for member, rule in entry.items():
            try:
                known[member] = _field_rule(record, member, rule, functions)
            except StubError as error:
                raise StubError(f"{rules.path}: structs.{name}.{member}: {error}") from None
        for member, each in known.items():
            if any(known.get(used, each).link == "private" for used in _names(each.length)):
                raise StubError(f"{rules.path}: structs.{name}.{member}: its length is private")


def annotate(interface: Interface, rules: Rules, exported: set[str]) -> None:
    """Sets the `Transfer` of every pointer. A macro follows the rules of the function that it calls."""
    callbacks = [each for each in interface.types() if isinstance(each, Signature)]
    for signature in callbacks + [each.signature for each in interface.functions]:
        _infer(signature)

    for name, types in rules.macros.items():
        if name not in interface.macros:
            reason = f"it does not compile with parameters of the types {types!a}"
            if name not in interface.left_out:
                reason = "the headers have no such macro with parameters"
            raise StubError(f"{rules.path}: macros.{name}: {reason}")

    _apply_structs(interface, rules)
    by_name = {each.name: each for each in interface.functions}
    by_symbol: dict[str, list[Signature]] = {}
    for each in interface.functions:
        by_symbol.setdefault(each.symbol, []).append(each.signature)
    callback_names = {each.name: each for each in callbacks}
    for name, type in interface.typedefs.items():
        if isinstance(type, Pointer) and isinstance(type.target, Signature):
            callback_names[name] = type.target

    for table, entries in (("functions", rules.functions), ("callbacks", rules.callbacks)):
        for name, entry in entries.items():
            where = f"{rules.path}: {table}.{name}"
            if table == "functions" and name in by_name:
                signatures = by_symbol[by_name[name].symbol]
            elif table == "callbacks" and name in callback_names:
                signatures = [callback_names[name]]
            else:
                raise StubError(f"{where}: {interface.left_out.get(name, 'it is not declared')}")
            try:
                for signature in signatures:
                    _apply(signature, entry, table == "callbacks")
            except StubError as error:
                raise StubError(f"{where}.{error}") from None
            if (free := signatures[0].returned.free) is not None:
                if free in by_name:
                    free = by_name[free].symbol
                elif free == "free":
                    free = "__sfi_free"
                if free not in exported:
                    raise StubError(f"{where}.return: the module does not export `{free}`")
                for signature in signatures:
                    signature.returned = replace(signature.returned, free=free)
