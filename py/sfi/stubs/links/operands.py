"""Turns an expression's names into the places where the loader finds those numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sfi.stubs import expressions
from sfi.stubs.description import Json
from sfi.stubs.expressions import Expression
from sfi.stubs.model import ULONG, VOID, Field, Int, Interface, Pointer, Record, Signature, Type

Count = Json | list[Any]
"""Where to find a number, or an operator and its operands."""


class Refusal(Exception):
    """Why a function cannot be called from another domain, or through a proxy."""


def number(type: Type, at: int, name: str = "") -> Json:
    if not isinstance(type, Int) or type.size > 8:
        raise Refusal(f"`{name}` is not an integer; `given({name})` says whether a pointer is set")
    return {"at": at, "size": type.size, "signed": type.signed}


def member(record: Type, path: str) -> Field | None:
    """A field, which may be in a struct inside this one."""
    first, _, rest = path.partition(".")
    members = record.members() if isinstance(record, Record) else ()
    found = next((it for it in members if it.name == first and it.width is None), None)
    if found is None or not rest:
        return found
    inner = member(found.type, rest)
    return inner and replace(inner, bit=found.bit + inner.bit)


@dataclass(frozen=True)
class Names:
    interface: Interface
    signature: Signature | None = None
    words: tuple[int, ...] = ()
    """Of each parameter."""
    holder: Record | None = None
    prefix: str = ""
    """The path to the struct inside the holder whose rule this is, with a dot after each part."""
    is_callback: bool = False

    def field(self, name: str) -> Field | None:
        """One of the rule's own struct, or else of those around it."""
        parts = self.prefix.split(".")[:-1]
        paths = (".".join([*parts[:depth], name]) for depth in range(len(parts), -1, -1))
        return next(filter(None, (member(self.holder or VOID, it) for it in paths)), None)

    def behind(self, name: str) -> Json | None:
        """A number that a parameter points to, or a field of a struct that it points to."""
        first, _, path = name.partition(".")
        if self.signature is None or first not in (it.name for it in self.signature.parameters):
            return None
        index = self.signature.position(first)
        parameter = self.signature.parameters[index]
        if not isinstance(parameter.type, Pointer):
            return None
        if parameter.transfer.link is not None:
            raise Refusal(f"its length is behind `{first}`, which is not copied")
        target = parameter.transfer.cast or parameter.type.target
        if isinstance(target, Pointer) and path == "to":
            path = ""
        if (found := member(target, path) if path else Field("", target, 0)) is None:
            raise Refusal(f"`{name}`: there is no such field")
        return {"at": self.words[index], "offset": found.offset, "type": found.type}

    def place(self, name: str, is_word: bool = False) -> Json:
        """With `is_word`, a pointer stands for itself, and not for the number behind it."""

        def typed(type: Type, at: int) -> Json:
            return number(ULONG if is_word and isinstance(type, Pointer) else type, at, name)

        signature = self.signature
        if found := self.field(name):
            return {"field": typed(found.type, found.offset)}
        if signature and name == expressions.RESULT:
            return {"result": typed(signature.result, 0)}
        if (not is_word or "." in name) and (behind := self.behind(name)):
            if isinstance(behind["type"], Pointer) and "." not in name:
                return {"is_set": behind["at"]}
            return {"behind": typed(behind["type"], behind["at"]) | {"offset": behind["offset"]}}
        if signature and name in (each.name for each in signature.parameters):
            index = signature.position(name)
            return {"word": typed(signature.parameters[index].type, self.words[index])}
        if name in self.interface.notes:
            return {"note": [*self.interface.notes].index(name)}
        kinds = "an integer field" if self.holder else "a parameter"
        raise Refusal(f"`{name}` is not {kinds}, a note or a constant")

    def query(self, name: str, arguments: tuple[Expression, ...]) -> Json:
        function = next((each for each in self.interface.functions if each.name == name), None)
        if function is None or len(arguments) != len(function.signature.parameters):
            raise Refusal(f"the library has no function `{name}` with that many parameters")

        def argument(part: Expression, type: Type) -> Count:
            if isinstance(type, Pointer) and isinstance(part, str):
                if "word" not in (place := self.place(part, is_word=True)):
                    raise Refusal(f"`{part}` is not a parameter, so `{name}` cannot be given it")
                return {"passed": place["word"]["at"]}
            return self.translated(part)

        given = [*map(argument, arguments, (each.type for each in function.signature.parameters))]
        return {"query": [function.symbol, given, number(function.signature.result, 0, name)]}

    def elements(self, name: str) -> Json:
        parameters = self.signature.parameters if self.signature else ()
        for word, each in zip(self.words, parameters, strict=False):
            rule = each.transfer
            if each.name == name and self.is_callback and rule.until is not None:
                return {"elements": word}
            if each.name == name and not self.is_callback and rule.string and rule.length is None:
                return {"characters": word}
        raise Refusal(
            f"`count({name})` needs a function's string, or a callback's parameter with `until`"
        )

    def bytes(self, name: str, start: Expression, size: int, skipped: Expression = 0) -> Json:
        parameters = self.signature.parameters if self.signature and not self.is_callback else ()
        for word, each in zip(self.words, parameters, strict=False):
            type, rule = each.type, each.transfer
            if each.name != name or not isinstance(type, Pointer) or rule.length is None:
                continue
            is_input = rule.direction == "in" or (type.const and rule.direction is None)
            is_circular = any(it[0] == "bytes" for it in expressions.operations(rule.length))
            if is_input and rule.when is None and not is_circular and 1 <= size <= 8:
                step = {"fixed": (rule.cast or type.target).size or 1}
                keys = {"at": word, "length": ["*", self.count(rule.length), step], "size": size}
                places = {"start": self.translated(start), "skipped": self.translated(skipped)}
                return {"bytes": keys | places}
        raise Refusal(
            f"`bytes({name}, ...)` reads from 1 to 8 bytes of a function's input that has a `length`"
        )

    def translated(self, part: Expression) -> Count:
        match part:
            case int():
                return {"fixed" if part >= 0 else "negative": part}
            case str():
                return self.place(part)
            case ("given", str(name)):
                return ["<", {"fixed": 0}, self.place(name, is_word=True)]
            case ("sum_of", str(name)) if behind := self.behind(name):
                return {"sum": number(behind["type"], behind["at"], name)}
            case ("count", str(name)):
                return self.elements(name)
            case ("bytes", str(name), start, int(size), *skipped) if len(skipped) < 2:
                return self.bytes(name, start, size, *skipped)
            case ("old", str(name)):
                return {"old": self.place(name)}
            case (sign, *operands) if sign in expressions.OPERATORS:
                return [sign, *map(self.translated, operands)]
        assert isinstance(part, tuple)
        return self.query(part[0], part[1:])

    def count(self, length: int | str) -> Count:
        return self.translated(expressions.tree(length))

    def checks(self, conditions: list[tuple[str, str]]) -> list[tuple[Count, str]]:
        return [(self.count(condition), text) for condition, text in conditions]
