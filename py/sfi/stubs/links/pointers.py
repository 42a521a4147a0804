"""How each pointer passes, and the structs that pointers lead to."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Literal

from sfi.stubs import model
from sfi.stubs.description import Description, Json
from sfi.stubs.links.masks import data_bytes
from sfi.stubs.links.operands import Count, Names, Refusal, number
from sfi.stubs.model import (
    Array,
    Field,
    Int,
    Interface,
    Pointer,
    Record,
    Signature,
    Transfer,
    Type,
    Void,
)

_LARGEST_STRUCT = 1 << 20
_MOST_FIELDS = 4096
_LEAST_STAND_IN = 64
FILES = ("path", "descriptor", "stream")

Passes = Json | str


@dataclass(frozen=True)
class Site:
    """Where a pointer is."""

    names: Names
    kind: Literal["argument", "field", "result"]
    is_from_library: bool = False
    """For a function's result and a callback's argument."""
    may_be_array: bool = False
    """Whether what may be its count is beside it."""
    is_summed: bool = False
    """Whether another's length is the sum of its elements."""


def _require_size(type: Type) -> None:
    last = type.fields[-1].type if isinstance(type, Record) and type.fields else type
    is_opaque = isinstance(type, Record) and type.kind == "opaque"
    if is_opaque or not type.size or (isinstance(last, Array) and not last.count):
        raise Refusal("what it points to has no known size")


def flat_buffer(target: Type, direction: str, count: Count) -> Json:
    if not isinstance(target, Void):
        _require_size(target)
    return {"direction": direction, "count": count, "step": target.size or 1, "align": target.align}


def _stated(**keys: object) -> Json:
    return {key: value for key, value in keys.items() if value is not None and value is not False}


def alternatives(transfer: Transfer) -> Iterator[Transfer]:
    yield transfer
    if transfer.otherwise is not None:
        yield from alternatives(transfer.otherwise)


def _is_allocator(signature: Signature) -> bool:
    frees = any(each.transfer.frees for each in signature.parameters)
    return frees or signature.returned.allocates is not None


class Pointers:
    def __init__(
        self,
        interface: Interface,
        is_proxy: bool,
        callback: Callable[[Signature, Transfer], str],
        grant: Callable[[Transfer, Names], Passes],
    ) -> None:
        """`callback` describes one, and gives its name. `grant` describes a file."""
        self.grant = grant
        self.interface, self.is_proxy, self.callback = interface, is_proxy, callback
        self.description = Description(notes=[*interface.notes.values()])
        self.refused_structs: dict[Record, str] = {}
        self.begun: list[Record] = []
        self.unnamed: dict[str, str] = {}

    def slot(self, name: str | None) -> int | None:
        slots = self.description.slots
        if name is not None and name not in slots:
            slots.append(name)
        return None if name is None else slots.index(name)

    def lent(self, rule: Transfer) -> Json:
        return _stated(slot=self.slot(rule.slot), ends_with_call=rule.kept is False)

    def handle(self, target: Type, rule: Transfer) -> Json:
        kind = rule.kind or (target.name if isinstance(target, Record) else "void")
        if self.is_proxy:
            mirrored = self.interface.handles.get(target) if isinstance(target, Record) else None
            size = max(target.size, _LEAST_STAND_IN)
            self.description.stand_ins[kind] = _stated(size=size, starts_with=self.slot(mirrored))
        return {"handle": {"kind": kind, "ends": rule.ends} | _stated(begins=rule.begins)}

    def is_handle(self, target: Type, rule: Transfer) -> bool:
        if isinstance(target, Record) and (
            target.kind == "opaque" or target in self.interface.handles
        ):
            return True
        return rule.link == "handle" and not isinstance(target, Pointer)

    def uncopied(self, target: Type, rule: Transfer, site: Site) -> Passes | None:
        """How a pointer passes, if nothing behind it is copied."""
        if rule.link == "shared" and self.is_proxy:
            raise Refusal("it points into a region, and only two domains can share one")
        if rule.link == "shared" and rule.length is not None and site.kind == "argument":
            element = target if isinstance(target, Void) else Array(model.UCHAR, target.size)
            count = site.names.count(rule.length)
            return {"shared_buffer": flat_buffer(element, rule.direction or "inout", count)}
        if rule.link in ("null", "shared"):
            return rule.link
        if rule.link == "object":
            return "owner"
        if rule.link == "result" and site.kind == "argument":
            if not self.is_proxy:
                raise Refusal("only a proxy can take a result back")
            return "given_back"
        if rule.link == "argument":
            return {"within": [*map(site.names.count, rule.reach)]} if rule.reach else "argument"
        if rule.link == "data" and rule.length is not None:
            if rule.slot is None or site.kind != "result":
                raise Refusal("only a result with a `slot` can be room for the caller's data")
            return {"room": [self.slot(rule.slot), site.names.count(rule.length)]}
        if rule.link == "data" and not (isinstance(target, Pointer) and rule.direction):
            return {"data": self.lent(rule)}
        if isinstance(target, Signature):
            if not self.is_proxy:
                raise Refusal('it is a function pointer; use an import, or `link = "null"`')
            return {"callback": [self.callback(rule.callback or target, rule), self.lent(rule)]}
        return self.handle(target, rule) if self.is_handle(target, rule) else None

    def unnamed_struct(self, type: Type, pointers: list[Json]) -> str:
        """Stands for a number or some pointers. Those that are alike share one entry."""
        name = self.unnamed.setdefault(json.dumps([type.size, pointers]), f"#{len(self.unnamed)}")
        self.define(name, type, [True] * type.size, pointers, {"has_twin": False})
        return name

    def element(self, target: Type, rule: Transfer, site: Site, owner: str) -> str | None:
        """The name of the struct that stands for each element, unless those are plain bytes."""
        is_one = rule.length in (None, 1) and rule.filled is None and rule.until is None
        if isinstance(target, Pointer):
            inner = rule.to or Transfer(link=rule.link, kind=rule.kind, slot=rule.slot)
            is_known = rule.to or rule.link == "data" or self.is_handle(target.target, inner)
            if not is_known or (rule.direction is None and not site.is_from_library):
                wanted = "a `direction`" if is_known else 'a `to`, or `link = "null"`'
                raise Refusal(f"it points to a pointer, so it needs {wanted}")
            rules = self.entries("", 0, target, inner, Site(site.names, "field"), owner)
            pointers = [each | {"at": 8 * at} for at in range(rule.group) for each in rules]
            return self.unnamed_struct(Array(target, rule.group), pointers)
        is_number = is_one and rule.length == 1 and site.kind != "result"
        if isinstance(target, Int) and (site.is_summed or is_number):
            return self.unnamed_struct(target, [])
        if isinstance(target, Record) and (is_one or rule.until or self.has_rules(target)):
            return self.struct(target)
        if model.holds_pointers(target):
            raise Refusal("it is an array whose elements hold pointers")
        return None

    def has_rules(self, record: Record) -> bool:
        return model.holds_pointers(record) or record in self.interface.checks

    def elements(self, name: str, target: Type, rule: Transfer, site: Site, direction: str) -> Json:
        known = self.description.structs.get(name, {})
        has_twin = known.get("has_twin") or "state" in known
        if rule.until is not None:
            if isinstance(target, Record):
                is_last = replace(site.names, holder=target, prefix="").count(rule.until)
            else:
                is_last = ["==", {"field": number(model.ULONG, 0)}, {"fixed": 0}]
            end: Json = {"until": is_last}
            if direction == "out" and rule.length is not None and not site.is_from_library:
                room = {"capacity": site.names.count(rule.length), "is_last": is_last}
                end = {"room": room | _stated(filled=rule.filled and site.names.count(rule.filled))}
            return {"array": {"name": name, "direction": direction, "extent": end}}
        if rule.filled is not None:
            raise Refusal("it is an array whose elements hold pointers, so it has no `capacity`")
        if rule.length not in (None, 1):
            assert rule.length is not None
            extent = {"count": site.names.count(rule.length)}
            return {"array": {"name": name, "direction": direction, "extent": extent}}
        may_be_array = site.may_be_array and isinstance(target, Record)
        if rule.length is None and may_be_array and not has_twin:
            raise Refusal("it may be an array, so it needs a `length`, even if that is 1")
        if rule.ends and not has_twin:
            raise Refusal("only a handle, or a struct with a private field, `ends`")
        keys = {"name": name, "direction": direction, "ends": rule.ends}
        return {"struct": keys | _stated(begins=rule.begins, is_needed=rule.needed)}

    def copied(self, pointer: Pointer, rule: Transfer, site: Site, owner: str) -> Passes:
        target = rule.cast or pointer.target
        direction = rule.direction or ("in" if pointer.const else "inout")
        if rule.string and rule.length is None:
            return "string"
        is_unbounded = rule.length is None and rule.until is None
        if is_unbounded and site.kind == "field":
            raise Refusal('it needs a `length`, `string = true`, or `link = "private"`')
        if is_unbounded and site.kind == "result":
            raise Refusal("it needs a `length`, `string = true`, or a `link`")
        if not rule.string and (name := self.element(target, rule, site, owner)):
            return self.elements(name, target, rule, site, direction)
        if rule.ends:
            raise Refusal("only a handle, or a struct with a private field, `ends`")
        if rule.length is None:
            raise Refusal(f"it needs a `{'capacity' if rule.filled else 'length'}`")
        count = site.names.count
        return {
            "buffer": flat_buffer(target, direction, count(rule.length))
            | _stated(
                filled=rule.filled and count(rule.filled),
                position=rule.position and count(rule.position),
                reach=rule.reach and [*map(count, rule.reach)],
                capacity=self.room(target, rule, site) if site.kind == "argument" else None,
                advances=rule.advances,
                is_partial=rule.partial,
                is_string=rule.string,
            )
        }

    def room(self, target: Type, rule: Transfer, site: Site) -> Count | None:
        """In bytes."""
        step = {"fixed": target.size or 1}
        return ["*", site.names.count(rule.room), step] if rule.room else None

    def returned(self, of: Passes, target: Type, rule: Transfer, site: Site) -> Json:
        if rule.free not in (None, "__sfi_free") and not self.is_proxy:
            raise Refusal(f"the caller would give its own copy to {rule.free}")
        room = self.room(target, rule, site)
        keys = _stated(free=rule.free, freed_by=rule.freed_by, slot=self.slot(rule.slot))
        keys |= _stated(ends_with_object=rule.lasts == "object", capacity=room)
        if site.kind == "result" and rule.used_by is not None:
            is_flat = isinstance(of, dict) and "buffer" in of
            if not (is_flat and self.is_proxy) or rule.free or rule.slot:
                raise Refusal(
                    "only a proxy keeps a result up to date, and only one of plain numbers"
                )
            keys["changed_by"] = rule.used_by
        return {"returned": {"of": of} | keys}

    def kept(self, of: Passes, rule: Transfer, site: Site, owner: str) -> Passes:
        if isinstance(of, dict) and "struct" in of:
            known = self.description.structs.get(of["struct"]["name"], {})
            if known.get("has_twin") or "state" in known:
                return of
        if not rule.has_length and rule.until is None:
            raise Refusal("the library keeps it, and a copy lasts for one call")
        is_repeated = site.kind == "argument" and rule.used_by is not None
        # A field is passed again by each call, which must not make another copy each time.
        slot = rule.slot or (owner if is_repeated or site.kind == "field" else None)
        keys = _stated(slot=self.slot(slot), used_by=rule.used_by if is_repeated else None)
        return {"kept": {"of": of} | keys}

    def passes(self, pointer: Pointer, rule: Transfer, site: Site, owner: str) -> Passes:
        """`owner` names the parameter or field, among all of the library's."""
        if rule.link in FILES and self.is_proxy:
            return self.grant(rule, site.names)
        target = rule.cast or pointer.target
        is_message = site.kind == "field" and rule.string and rule.direction == "out"
        is_returned = (is_message and rule.length is None) or rule.link == "result"
        is_returned |= site.is_from_library and (
            site.kind == "result" or bool(rule.free or rule.lasts)
        )
        if found := self.uncopied(target, rule, site):
            is_required = site.is_from_library and site.kind == "argument"
        elif is_returned:
            inner = replace(site, is_from_library=True)
            found = self.returned(self.copied(pointer, rule, inner, owner), target, rule, site)
            is_required = site.kind == "argument"
        elif rule.kept and not rule.has_length and not isinstance(target, Record):
            raise Refusal("the library keeps it, and a copy lasts for one call")
        elif rule.kept:
            # For one struct, `until` says when the library has done with it.
            is_one = isinstance(target, Record) and rule.length == 1 and rule.until is not None
            copied = self.copied(
                pointer, replace(rule, until=None) if is_one else rule, site, owner
            )
            found, is_required = self.kept(copied, rule, site, owner), False
            if is_one and isinstance(found, dict) and isinstance(target, Record) and rule.until:
                found["kept"]["until"] = Names(self.interface, holder=target).count(rule.until)
        else:
            found = self.copied(pointer, rule, site, owner)
            array = found.get("array") if isinstance(found, dict) else None
            if site.is_from_library and array and array["direction"] != "in":
                raise Refusal('it is an array that holds pointers, so it needs `direction = "in"`')
            is_required = site.is_from_library or site.kind == "field"
        if rule.null is False or (is_required and self.is_proxy and rule.null is None):
            return {"required": found}
        return found

    def entries(
        self, name: str, at: int, pointer: Pointer, first: Transfer, site: Site, owner: str
    ) -> list[Json]:
        """One for each of a pointer's rules. Where none applies, it must be null."""
        found = []
        for rule in alternatives(first):
            users = rule.used_by if site.kind == "field" else None
            entry = {"name": name, "at": at, "passes": self.passes(pointer, rule, site, owner)}
            found.append(
                entry | _stated(used_by=users, when=rule.when and site.names.count(rule.when))
            )
        return (
            found
            if "when" not in found[-1]
            else [*found, {"name": name, "at": at, "passes": "null"}]
        )

    def members(self, record: Record, bit: int, prefix: str) -> Iterator[tuple[Field, Transfer]]:
        """With those of the structs inside it. Those have dots in their names."""
        if record in self.interface.refusals:
            raise Refusal(self.interface.refusals[record])
        rules = self.interface.fields.get(record, {})
        for each in record.members():
            rule = rules.get(each.name, Transfer())
            moved = replace(each, name=prefix + each.name, bit=bit + each.bit)
            if not self.is_proxy and self.is_for_allocator(each.type, rule, record):
                yield moved, Transfer(link="private")
            elif (
                isinstance(each.type, Record) and rule.link != "private" and self.matters(each.type)
            ):
                yield from self.members(each.type, moved.bit, f"{moved.name}.")
            else:
                yield moved, rule

    def matters(self, record: Record) -> bool:
        """Whether any of its fields may need more than a copy."""
        return record.size > 0 and (model.holds_pointers(record) or bool(self.interface.fields))

    def has_allocator(self, record: Type) -> bool:
        rules = self.interface.fields.get(record, {}) if isinstance(record, Record) else {}
        members = record.members() if isinstance(record, Record) else ()
        targets = (
            rules.get(it.name, Transfer()).callback or it.type.target
            for it in members
            if isinstance(it.type, Pointer)
        )
        return any(isinstance(each, Signature) and _is_allocator(each) for each in targets)

    def is_for_allocator(self, type: Type, rule: Transfer, holder: Record) -> bool:
        """Another domain's allocator is of no use to the library, which then keeps to its own."""
        if not isinstance(type, Pointer):
            return False
        is_part = isinstance(type.target, Signature) or rule.link == "data"
        return self.has_allocator(holder if is_part else type.target)

    def checks(self, record: Record, names: Names) -> Iterator[tuple[Count, str]]:
        """With those of the structs inside it."""
        yield from names.checks(self.interface.checks.get(record, []))
        for each in record.members() if self.interface.checks else ():
            if isinstance(each.type, Record):
                yield from self.checks(
                    each.type, replace(names, prefix=f"{names.prefix}{each.name}.")
                )

    def struct(self, record: Record) -> str:
        is_known = record.name in self.description.structs or record in self.refused_structs
        if not is_known and record not in self.begun:
            self.begun.append(record)
            try:
                self.new_struct(record)
            except Refusal as refusal:
                self.refused_structs[record] = str(refusal)
            self.begun.pop()
        if record in self.refused_structs:
            raise Refusal(self.refused_structs[record])
        return record.name

    def field(self, each: Field, rule: Transfer, names: Names, others: list[Field]) -> list[Json]:
        if isinstance(each.type, Array) and rule.link == "handle":
            return [{"name": each.name, "at": each.offset, "passes": self.handle(each.type, rule)}]
        if not isinstance(each.type, Pointer):
            raise Refusal("it is an array that holds pointers")
        assert names.holder is not None
        site, owner = Site(names, "field"), f"{names.holder.name}.{each.name}"
        found = self.entries(each.name, each.offset, each.type, rule, site, owner)
        if not any(
            it is not each and it.bit < each.end_bit and each.bit < it.end_bit for it in others
        ):
            return found
        if any(it.when is None for it in alternatives(rule)):
            raise Refusal(
                "it is a pointer in a union, so it needs a `when`,"
                ' or `STRUCT = "handle"` if callers never look inside'
            )
        return found[:-1]

    def total(self, each: Field, rule: Transfer, names: Names) -> tuple[Json, int]:
        counted, high = names.field(rule.totals or ""), names.field(rule.high or "")
        if counted is None or (rule.high and (high is None or high.bit != each.end_bit)):
            raise Refusal(
                "`totals` names a pointer field, and `high` the field just after this one"
            )
        size = each.type.size + (high.type.size if high else 0)
        return number(Int("total", size, signed=False), each.offset, each.name), counted.offset

    def new_struct(self, record: Record) -> None:
        _require_size(record)
        if record.size > _LARGEST_STRUCT:
            raise Refusal(f"{record.name} is over {_LARGEST_STRUCT} bytes")
        members = [*islice(self.members(record, 0, ""), _MOST_FIELDS + 1)]
        if len(members) > _MOST_FIELDS:
            raise Refusal(f"{record.name} has over {_MOST_FIELDS} fields")
        data, pointers, totals, terminators, state = data_bytes(record), [], [], [], None
        sealed: list[int] = []
        for each, rule in members:
            names = Names(
                self.interface, holder=record, prefix=each.name[: each.name.rfind(".") + 1]
            )
            try:
                if rule.link in ("private", "state", "unused"):
                    data[each.offset : each.end_bit // 8] = [False] * each.type.size
                    state = each.offset if rule.link == "state" else state
                elif model.holds_pointers(each.type):
                    pointers += self.field(each, rule, names, [it for it, _ in members])
                    if isinstance(each.type, Array):
                        sealed += range(each.offset + 8, each.end_bit // 8 - 7, 8)
                elif rule.totals is not None:
                    totals.append(self.total(each, rule, names))
                elif rule.string:
                    terminators.append(each.end_bit // 8 - 1)
            except Refusal as refusal:
                raise Refusal(f"{record.name}.{each.name}: {refusal}") from None
        checks = [*self.checks(record, Names(self.interface, holder=record))]
        lists = {"totals": totals, "terminators": terminators, "sealed": sealed, "checks": checks}
        keys: Json = {key: each for key, each in lists.items() if each}
        keys |= {"has_twin": any(rule.link == "private" for _, rule in members)} | _stated(
            state=state
        )
        self.define(record.name, record, data, sorted(pointers, key=lambda it: it["at"]), keys)

    def define(
        self, name: str, type: Type, data: list[bool], pointers: list[Json], keys: Json
    ) -> None:
        edges = [at for at, (a, b) in enumerate(pairwise([False, *data, False])) if a != b]
        self.description.structs[name] = {
            "size": type.size,
            "align": type.align,
            "data": [*zip(edges[::2], edges[1::2], strict=True)],
            "pointers": pointers,
        } | keys
