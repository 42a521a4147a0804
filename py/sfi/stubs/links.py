"""Describes each function for calls from another domain. `loader/marshal` reads the result.

A host can be given a pointer and decide for itself what to do with it. Between two domains nobody
is there to decide, so a function is refused unless the header or the marshalling file accounts for
every pointer in it.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

from sfi.stubs import abi, expressions, model
from sfi.stubs.lengths import has_counter_before, is_counter
from sfi.stubs.model import (
    Array,
    Field,
    Function,
    Int,
    Interface,
    Parameter,
    Pointer,
    Record,
    Signature,
    Transfer,
    Type,
    Void,
)

VERSION = 1
_LARGEST_STRUCT = 1 << 20
_MOST_FIELDS = 4096

Json = dict[str, Any]
Count = Json | list[Any]
"""Where to find a number, or an operator and its two operands."""


class Refusal(Exception):
    """Why a function cannot be called from another domain."""


@dataclass
class Links:
    functions: dict[str, Json] = field(default_factory=dict)
    structs: dict[str, Json] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        """JSON, in ASCII, with a line for each function and struct."""
        yield f'{{"version":{VERSION}'
        for title, table in vars(self).items():
            yield f',"{title}":{{'
            for at, (name, each) in enumerate(table.items()):
                comma = "," if at else ""
                yield f"{comma}{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}"
            yield "}"
        yield "}"


def _data_bytes(type: Type) -> list[bool]:
    return [bool(each) for each in abi.data_bits(type).to_bytes(type.size, "little")]


def _eightbytes(type: Type) -> list[int]:
    """For each, a bit for each byte that is not padding. A caller extends a narrow integer."""
    data = [True] * 4 if isinstance(type, Int) and type.size < 4 else _data_bytes(type)
    return [
        sum(each << bit for bit, each in enumerate(data[at : at + 8]))
        for at in range(0, len(data), 8)
    ]


class _Registers:
    """The bytes that count in each register and stack word."""

    def __init__(self) -> None:
        self.cursor = abi.Cursor()
        self.masks: dict[str, list[int]] = {"integers": [], "vectors": [], "stack": []}

    def put(self, type: Type) -> int:
        """Returns the number of its first word: 0 to 5 are the integer registers, then the stack."""
        integers, vectors, stack = self.masks.values()
        places, masks, word = self.cursor.next(type), _eightbytes(type), len(integers)
        if isinstance(places, int):
            stack += [0] * (places // 8 - len(stack)) + masks
            return abi.INTEGER_REGISTERS + places // 8
        for (letter, _), mask in zip(places, masks, strict=True):
            if letter == "U":
                vectors[-1] |= mask << 8
            elif letter != "N":
                (integers if letter == "I" else vectors).append(mask)
        return word


def _number(type: Type, at: int) -> Json:
    assert isinstance(type, Int)
    return {"at": at, "size": type.size, "signed": type.signed}


def _count(length: int | str, named: Callable[[str], Json]) -> Count:
    def leaf(part: int | str) -> Count:
        return named(part) if isinstance(part, str) else {"fixed": part}

    return expressions.fold(length, leaf, lambda *operation: [*operation])


def _buffer(target: Type, transfer: Transfer, count: Count) -> Json:
    if model.holds_pointers(target):
        raise Refusal("it is an array whose elements hold pointers")
    if not isinstance(target, Void):
        _require_size(target)
    return {
        "direction": transfer.direction or "inout",
        "count": count,
        "step": target.size or 1,
        "align": target.align,
    }


def _require_size(type: Type) -> None:
    last = type.fields[-1].type if isinstance(type, Record) and type.fields else type
    is_opaque = isinstance(type, Record) and type.kind == "opaque"
    if is_opaque or not type.size or (isinstance(last, Array) and not last.count):
        raise Refusal("what it points to has no known size")


class _Describer:
    def __init__(self, interface: Interface) -> None:
        self.interface, self.links = interface, Links()
        self.refused_structs: dict[Record, str] = {}

    def is_handle(self, type: Type) -> bool:
        return isinstance(type, Record) and (
            type.kind == "opaque" or type in self.interface.handles
        )

    def uncopied(self, target: Type, transfer: Transfer) -> Json | str | None:
        """How a pointer passes, if nothing behind it is copied."""
        if transfer.link in ("null", "shared"):
            return transfer.link
        if isinstance(target, Signature):
            raise Refusal('it is a function pointer; use an import, or `link = "null"`')
        if self.is_handle(target) or (
            transfer.link == "handle" and not isinstance(target, Pointer)
        ):
            name = target.name if isinstance(target, Record) else "void"
            return {"handle": {"kind": name, "ends": transfer.ends}}
        return None

    def matters(self, record: Record) -> bool:
        """Whether any of its fields may need more than a copy."""
        return record.size > 0 and (model.holds_pointers(record) or bool(self.interface.fields))

    def members(self, record: Record, bit: int, prefix: str) -> Iterator[tuple[Field, Transfer]]:
        """With those of the structs inside it. Those have dots in their names."""
        rules = self.interface.fields.get(record, {})
        for each in record.members():
            rule = rules.get(each.name, Transfer())
            moved = replace(each, name=prefix + each.name, bit=bit + each.bit)
            if isinstance(each.type, Record) and rule.link != "private" and self.matters(each.type):
                yield from self.members(each.type, moved.bit, f"{moved.name}.")
            else:
                yield moved, rule

    def field(self, each: Field, rule: Transfer, members: list[Field]) -> Json | str:
        if not isinstance(each.type, Pointer):
            raise Refusal("it is an array that holds pointers")
        others = (it for it in members if it is not each)
        if any(it.bit < each.end_bit and each.bit < it.end_bit for it in others):
            raise Refusal("it is a pointer in a union")
        if found := self.uncopied(each.type.target, rule):
            return found
        if rule.string:
            return "message" if rule.direction == "out" else "string"
        if rule.length is None:
            raise Refusal('it needs a `length`, `string = true`, or `link = "private"`')

        def sibling(name: str) -> Json:
            outer, dot, _ = each.name.rpartition(".")
            [counter] = (it for it in members if it.name == outer + dot + name)
            return {"field": _number(counter.type, counter.offset)}

        count = _count(rule.length, sibling)
        direction = rule.direction or ("in" if each.type.const else "inout")
        buffer = _buffer(each.type.target, replace(rule, direction=direction), count)
        return {"buffer": buffer | {"advances": rule.advances}}

    def struct(self, record: Record) -> str:
        if record.name not in self.links.structs and record not in self.refused_structs:
            try:
                self.new_struct(record)
            except Refusal as refusal:
                self.refused_structs[record] = str(refusal)
        if record in self.refused_structs:
            raise Refusal(self.refused_structs[record])
        return record.name

    def new_struct(self, record: Record) -> None:
        _require_size(record)
        if record.size > _LARGEST_STRUCT:
            raise Refusal(f"{record.name} is over {_LARGEST_STRUCT} bytes")
        members = [*islice(self.members(record, 0, ""), _MOST_FIELDS + 1)]
        if len(members) > _MOST_FIELDS:
            raise Refusal(f"{record.name} has over {_MOST_FIELDS} fields")
        data, pointers = _data_bytes(record), []
        for each, rule in members:
            if rule.link == "private":
                data[each.offset : each.end_bit // 8] = [False] * each.type.size
            elif model.holds_pointers(each.type):
                try:
                    passes = self.field(each, rule, [it for it, _ in members])
                except Refusal as refusal:
                    raise Refusal(f"{record.name}.{each.name}: {refusal}") from None
                pointers.append({"name": each.name, "at": each.offset, "passes": passes})
                if rule.used_by is not None:
                    pointers[-1]["used_by"] = rule.used_by
        has_twin = any(rule.link == "private" for _, rule in members)
        self.define(record.name, record, data, pointers, has_twin)

    def define(
        self, name: str, type: Type, data: list[bool], pointers: list[Json], has_twin: bool
    ) -> str:
        edges = [at for at, (a, b) in enumerate(pairwise([False, *data, False])) if a != b]
        self.links.structs[name] = {
            "size": type.size,
            "align": type.align,
            "data": [*zip(edges[::2], edges[1::2], strict=True)],
            "pointers": pointers,
            "has_twin": has_twin,
        }
        return name

    def single(self, signature: Signature, index: int, target: Type) -> str | None:
        """The name of the struct that stands for it, if it points to just one thing."""
        each = signature.parameters[index]
        transfer, after = each.transfer, signature.parameters[index + 1 :][:1]
        if transfer.length not in (None, 1) or transfer.filled is not None:
            return None
        if isinstance(target, Pointer):
            inner = self.uncopied(target.target, replace(transfer, ends=False))
            if inner is None or transfer.direction is None:
                wanted = "a `direction`" if inner else 'to be to a handle, or `link = "null"`'
                raise Refusal(f"it points to a pointer, so it needs {wanted}")
            pointers = [{"name": "", "at": 0, "passes": inner}]
            return self.define(f"{inner} *", target, [True] * 8, pointers, False)
        if isinstance(target, Int) and transfer.length == 1:
            return self.define(f"{target.size} bytes", target, [True] * target.size, [], False)
        if not isinstance(target, Record):
            return None
        name = self.struct(target)
        is_counted = any(isinstance(it.type, Int) and is_counter(it.type) for it in after)
        is_counted |= has_counter_before(signature, index)
        if transfer.length is None and is_counted and not self.links.structs[name]["has_twin"]:
            raise Refusal("it may be an array, so it needs a `length`, even if that is 1")
        return name

    def count(self, signature: Signature, length: int | str, words: list[int]) -> Count:
        def named(name: str) -> Json:
            if name == expressions.RESULT:
                return {"result": _number(signature.result, 0)}
            index = signature.position(name)
            counter = signature.parameters[index]
            if not isinstance(counter.type, Pointer):
                return {"word": _number(counter.type, words[index])}
            if counter.transfer.link is not None:
                raise Refusal(f"its length is behind `{name}`, which is not copied")
            return {"behind": _number(counter.type.target, words[index])}

        return _count(length, named)

    def argument(self, signature: Signature, index: int, words: list[int]) -> Json | str:
        each = signature.parameters[index]
        assert isinstance(each.type, Pointer)
        target, transfer = each.type.target, each.transfer
        if transfer.link == "shared" and transfer.length is not None:
            element = target if isinstance(target, Void) else Array(model.UCHAR, target.size)
            count = self.count(signature, transfer.length, words)
            return {"shared_buffer": _buffer(element, transfer, count)}
        if found := self.uncopied(target, transfer):
            return found
        name = None if transfer.string else self.single(signature, index, target)
        has_twin = name is not None and self.links.structs[name]["has_twin"]
        if transfer.kept and not has_twin:
            raise Refusal("the library keeps it, and a copy lasts for one call")
        if transfer.ends and not has_twin:
            raise Refusal("only a handle, or a struct with a private field, `ends`")
        if name is not None:
            direction = transfer.direction or "inout"
            return {"struct": {"name": name, "direction": direction, "ends": transfer.ends}}
        if transfer.string:
            return "string"
        if transfer.length is None:
            raise Refusal(f"it needs a `{'capacity' if transfer.filled else 'length'}`")
        buffer = _buffer(target, transfer, self.count(signature, transfer.length, words))
        if transfer.filled is not None:
            buffer["filled"] = self.count(signature, transfer.filled, words)
        return {"buffer": buffer}

    def result(self, signature: Signature, target: Type, words: list[int]) -> Json | str:
        transfer = signature.returned
        if transfer.link == "argument":
            return "argument"
        if found := self.uncopied(target, transfer):
            return found
        if not transfer.string and transfer.length is None:
            raise Refusal("it needs a `length`, `string = true`, or a `link`")
        if transfer.free not in (None, "__sfi_free"):
            raise Refusal(f"the caller would give its own copy to {transfer.free}")
        copy: Json = {"step": target.size or 1, "is_owned": transfer.free is not None}
        if transfer.length is not None:
            copy["count"] = self.count(signature, transfer.length, words)
        return {"copy": copy}

    def function(self, signature: Signature) -> Json:
        if signature.variadic:
            raise Refusal("it is variadic")
        given, returned = _Registers(), _Registers()
        result, letters, pointers = signature.result, abi.classes(signature.result), []
        described: Json = {}
        if letters == "M":
            room = _buffer(Array(model.UCHAR, result.size), Transfer("out"), {"fixed": 1})
            passes: Json | str = {"buffer": room | {"align": result.align}}
            pointers.append({"name": "its result", "at": given.put(model.ULONG), "passes": passes})
            returned.put(model.ULONG)
            described |= {"result": "argument", "has_hidden_pointer": True}
        elif letters in abi.X87_COUNTS:
            described["x87_results"] = abi.X87_COUNTS[letters]
        elif not isinstance(result, Void):
            returned.put(result)
        words = [given.put(each.type) for each in signature.parameters]
        for index, each in enumerate([*signature.parameters, Parameter("its result", result)]):
            try:
                if not isinstance(each.type, Pointer):
                    if model.holds_pointers(each.type):
                        raise Refusal("it is passed by value, and holds pointers")
                elif index == len(words):
                    described["result"] = self.result(signature, each.type.target, words)
                else:
                    passes = self.argument(signature, index, words)
                    pointers.append({"name": each.name, "at": words[index], "passes": passes})
            except Refusal as refusal:
                raise Refusal(f"{each.name}: {refusal}") from None
        # A buffer's length may be behind another pointer, which must be read first.
        described["pointers"] = sorted(pointers, key=lambda it: "struct" not in it["passes"])
        described["arguments"], described["results"] = (
            {name: masks for name, masks in each.masks.items() if masks}
            for each in (given, returned)
        )
        return {name: value for name, value in described.items() if value}


def is_plain(function: Function) -> bool:
    """A macro or an inline function is compiled into the caller, so it is never an import."""
    return function.order is None and not function.symbol.startswith(model.GLUE_PREFIX)


def describe(interface: Interface) -> Links:
    describer = _Describer(interface)
    for each in filter(is_plain, interface.functions):
        try:
            describer.links.functions[each.symbol] = describer.function(each.signature)
        except Refusal as refusal:
            describer.links.refused[each.symbol] = str(refusal)
    return describer.links
