"""What to copy for each pointer: what can be inferred, and the TOML file that says the rest."""

import copy
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sfi._errors import StubError
from sfi._tools import naming
from sfi.stubs import effects, expressions
from sfi.stubs.lengths import counted_buffers, has_counter_before, is_counter
from sfi.stubs.model import CHAR, STRING, Int, Interface, Pointer, Record, Signature, Transfer, Type
from sfi.stubs.rules import Place, Scope, checked, matches

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
_DOES_NOT_FIT = "its description does not fit this version: {}"
_TABLES: dict[str, tuple[type, str]] = {
    "functions": (dict, "a table"),
    "callbacks": (dict, "a table"),
    "structs": (dict, "a table"),
    "macros": (str, "a string of C parameters"),
    "definitions": (str, "a string"),
    "notes": (int, "a number"),
    "library": (object, ""),
}


@dataclass
class Library:
    """What a file says of the library as a whole."""

    names: list[str] = field(default_factory=list)
    """As `-l` takes them."""
    headers: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    private_variables: list[str] = field(default_factory=list)
    """Those of which a proxy gives the program its own, with zeros at first."""
    independent: bool = False
    """Whether all its state is in its objects, so that each can have a domain of its own."""


@dataclass
class Rules:
    """The content of a marshalling file."""

    path: Path | None = None
    functions: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    structs: dict[str, Any] = field(default_factory=dict)
    macros: dict[str, str] = field(default_factory=dict)
    definitions: dict[str, str] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    library: Library = field(default_factory=Library)
    is_shipped: bool = False
    """One that comes with sfi serves many versions of its library, so parts of it may not apply."""
    symbols: set[str] | None = None
    """If the interface may have other libraries' functions too: those that the rules are for."""


def _library(path: Path, table: dict[str, Any]) -> Library:
    defaults = vars(Library())
    for key, value in table.items():
        if key not in defaults:
            raise StubError(f"{path}: library.{key}: it is not one of {[*defaults]}")
        is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
        if not (is_list if defaults[key] == [] else isinstance(value, bool)):
            wanted = "a list of strings" if defaults[key] == [] else "true or false"
            raise StubError(f"{path}: library.{key}: it must be {wanted}")
    return Library(**table)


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
        kind, wanted = _TABLES[name]
        for key, value in table.items():
            if not isinstance(value, kind) and (name, value) != ("structs", "handle"):
                raise StubError(f"{path}: {name}.{key}: it must be {wanted}")
    # These join C source, which is held as `os.fsdecode` gives it, whatever the locale.
    macros = {name: os.fsdecode(it.encode()) for name, it in tables.pop("macros", {}).items()}
    return Rules(path, macros=macros, library=_library(path, tables.pop("library", {})), **tables)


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


def _is_count(type: Type | None) -> bool:
    return isinstance(type, Int) and type.size <= 8


def _lengths(transfer: Transfer | None) -> Iterator[int | str | None]:
    """Of a rule, the rules after it, and those for the pointers behind it."""
    if transfer is not None:
        yield from (transfer.length, transfer.filled, transfer.position, transfer.allocates)
        yield from _lengths(transfer.to)
        yield from _lengths(transfer.otherwise)


def _as_number(signature: Signature, name: str) -> bool:
    """Whether a parameter is an integer. If it points to one, it is marked as a pointer to just one."""
    found = signature.parameters[signature.position(name)]
    known = found.transfer
    is_single = known.length in (None, 1) and known.filled is None and not known.kept
    if isinstance(found.type, Pointer) and _is_count(found.type.target) and is_single:
        single = replace(known, length=1, direction=known.direction or "inout", string=False)
        signature.parameters[signature.position(name)] = replace(found, transfer=single)
        return True
    return _is_count(found.type)


def _names_in_effects(signature: Signature) -> Iterator[str]:
    known = signature.effects
    for condition, _ in known.checks_before + known.checks_after:
        yield from expressions.names(condition)
    yield from expressions.names(known.ends_if)
    yield from expressions.names(known.clears_if)
    for _, value in known.notes_before + known.notes_after + known.notes_new:
        yield from expressions.names(value)
    yield from (name for name, _ in (known.failure.stores if known.failure else ()))


class _Annotator:
    def __init__(self, interface: Interface, rules: Rules, exported: set[str]) -> None:
        self.interface, self.rules, self.exported = interface, rules, exported
        self.scope = Scope(interface, rules.definitions, rules.is_shipped, self.specialise)
        self.slots: dict[str, Signature] = {}

    def specialise(self, signature: Signature, slot: str) -> Signature | None:
        if slot in self.rules.callbacks and slot not in self.slots:
            self.slots[slot] = replace(
                signature,
                parameters=[*signature.parameters],
                effects=copy.deepcopy(signature.effects),
            )
            try:
                self.apply(self.slots[slot], [(self.rules.callbacks[slot], False)], True)
            except StubError as error:
                raise StubError(f"callbacks.{slot}.{error}") from None
        return self.slots.get(slot)

    def with_free(self, transfer: Transfer) -> Transfer:
        """Names the function that frees it by its symbol."""
        to, otherwise = (it and self.with_free(it) for it in (transfer.to, transfer.otherwise))
        free = transfer.free and self.scope.symbols.get(transfer.free, transfer.free)
        if free == "free" and free not in self.scope.symbols:
            free = "__sfi_free"
        if free is not None and free not in self.exported:
            raise StubError(f"the module does not export `{free}`")
        return replace(transfer, free=free, to=to, otherwise=otherwise)

    def check_lengths(self, signature: Signature, transfer: Transfer) -> None:
        parameters = [each.name for each in signature.parameters]
        for name in (name for length in _lengths(transfer) for name in expressions.names(length)):
            if name == expressions.RESULT:
                if not _is_count(signature.result):
                    raise StubError("its length uses `return`, and the result is not an integer")
            elif name not in parameters and (
                name in self.interface.notes or name.partition(".")[0] in parameters
            ):
                continue
            elif name not in parameters or not _as_number(signature, name):
                raise StubError(f"its length, `{name}`, is not an integer parameter")

    def apply(
        self, signature: Signature, entries: list[tuple[dict[str, Any], bool]], is_callback: bool
    ) -> None:
        """Each entry says whether it is for many functions, of which some may lack a parameter."""
        names = [each.name for each in signature.parameters]
        pointers: dict[str, object] = {}
        name = ""
        try:
            for entry, is_for_many in entries:
                for name, rule in entry.items():
                    if effects.is_effect(name):
                        effects.apply(signature.effects, name, rule, self.scope, names, is_callback)
                    elif name in names or name == expressions.RESULT:
                        pointers[name] = rule
                    elif not is_for_many:
                        raise StubError(f"no such parameter; there are {names}")
            for name, rule in pointers.items():
                if name == expressions.RESULT:
                    place: Place = "callback's result" if is_callback else "result"
                    made = checked(
                        rule, signature.result, place, signature.returned, self.scope, names
                    )
                    signature.returned = self.with_free(made)
                else:
                    each = signature.parameters[names.index(name)]
                    place = "callback's parameter" if is_callback else "parameter"
                    made = checked(rule, each.type, place, each.transfer, self.scope, names)
                    each = replace(each, transfer=self.with_free(made))
                    signature.parameters[names.index(name)] = each
            for name in pointers:
                is_result = name == expressions.RESULT
                self.check_lengths(
                    signature,
                    signature.returned
                    if is_result
                    else signature.parameters[names.index(name)].transfer,
                )
        except StubError as error:
            raise StubError(f"{name}: {error}") from None
        for used in {*_names_in_effects(signature)} & {*names}:
            _as_number(signature, used)

    def field(self, record: Record, name: str, rule: object) -> Transfer:
        members = {each.name: each for each in record.members() if each.width is None}
        if name not in members:
            raise StubError(f"no such field; there are {[*members]}")
        transfer = checked(rule, members[name].type, "field", Transfer(), self.scope, members)
        for used in expressions.names(transfer.length):
            if used in members and not _is_count(members[used].type):
                raise StubError(f"its length, `{used}`, is not an integer field")
        return self.with_free(transfer)

    def struct(self, name: str, entry: Any) -> None:
        interface, where = self.interface, f"{self.rules.path}: structs.{name}"
        record = interface.typedefs.get(name, self.scope.records.get(name))
        record = record.target if isinstance(record, Pointer) else record
        if not isinstance(record, Record):
            if self.rules.is_shipped:
                return
            raise StubError(f"{where}: no such struct is declared")
        if entry == "handle" or "starts-with" in entry:
            interface.handles[record] = None if entry == "handle" else str(entry["starts-with"])
            return
        known = interface.fields.setdefault(record, {})
        for member, rule in entry.items():
            try:
                if member == "check-after":
                    local = [each.name for each in record.members()]
                    interface.checks[record] = effects.conditions(rule, self.scope, local)
                elif not self.rules.is_shipped or any(it.name == member for it in record.members()):
                    known[member] = self.field(record, member, rule)
            except StubError as error:
                if not self.rules.is_shipped:
                    raise StubError(f"{where}.{member}: {error}") from None
                interface.refusals[record] = _DOES_NOT_FIT.format(f"{name}.{member}: {error}")
        for member, each in known.items():
            if any(known.get(it, each).link == "private" for it in expressions.names(each.length)):
                raise StubError(f"{where}.{member}: its length is private")

    def table(self, title: str, signatures: dict[str, list[Signature]]) -> None:
        """A key is a name, a definition, or names and globs with spaces between."""
        entries: dict[Signature, list[tuple[dict[str, Any], bool]]] = {}
        titles: dict[Signature, str] = {}
        for key, entry in getattr(self.rules, title).items():
            patterns = " ".join(self.rules.definitions.get(it, it) for it in key.split())
            is_for_many = not patterns.isidentifier()
            names = (
                [it for it in signatures if matches(patterns, it)] if is_for_many else [patterns]
            )
            found = {each: name for name in names for each in signatures.get(name, [])}
            is_optional = self.rules.is_shipped or (title == "callbacks" and self.is_slot(key))
            if not found and not is_optional:
                reason = self.interface.left_out.get(key, "it is not declared")
                raise StubError(f"{self.rules.path}: {title}.{key}: {reason}")
            titles |= found
            for signature in found:
                entries.setdefault(signature, []).append((entry, is_for_many))
        for signature, its_entries in entries.items():
            try:
                self.apply(signature, its_entries, title == "callbacks")
            except StubError as error:
                message = f"{self.rules.path}: {title}.{titles[signature]}.{error}"
                if not self.rules.is_shipped:
                    raise StubError(message) from None
                signature.effects.refusal = _DOES_NOT_FIT.format(error)

    def is_slot(self, name: str) -> bool:
        def has(value: object) -> bool:
            if isinstance(value, dict):
                return value.get("slot") == name or any(map(has, value.values()))
            return isinstance(value, list) and any(map(has, value))

        return has([self.rules.functions, self.rules.structs])


def annotate(interface: Interface, rules: Rules, exported: set[str]) -> None:
    """Sets the `Transfer` of every pointer. A macro follows the rules of the function that it calls."""
    callbacks = [each for each in interface.types() if isinstance(each, Signature)]
    for signature in callbacks + [each.signature for each in interface.functions]:
        _infer(signature)
    apply_rules(interface, rules, exported)


def apply_rules(interface: Interface, rules: Rules, exported: set[str]) -> None:
    """On top of what has been inferred, and of other libraries' rules."""
    callbacks = [each for each in interface.types() if isinstance(each, Signature)]
    for name, types in rules.macros.items():
        if name not in interface.macros and not rules.is_shipped:
            reason = f"it does not compile with parameters of the types {types!a}"
            if name not in interface.left_out:
                reason = "the headers have no such macro with parameters"
            raise StubError(f"{rules.path}: macros.{name}: {reason}")

    interface.notes |= rules.notes
    annotator = _Annotator(interface, rules, exported)
    callback_names = {each.name: [each] for each in callbacks}
    for name, type in interface.typedefs.items():
        if isinstance(type, Pointer) and isinstance(type.target, Signature):
            callback_names[name] = [type.target]
    # A slot's rules go on top of those of its callback's type.
    annotator.table("callbacks", callback_names)
    for name, entry in rules.structs.items():
        annotator.struct(name, entry)
    by_symbol: dict[str, list[Signature]] = {}
    for each in interface.functions:
        by_symbol.setdefault(each.symbol, []).append(each.signature)
    own = (it for it in interface.functions if rules.symbols is None or it.symbol in rules.symbols)
    annotator.table("functions", {it.name: by_symbol[it.symbol] for it in own})
