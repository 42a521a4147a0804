"""Describes functions and callbacks as a whole."""

from typing import Any

from sfi.stubs import abi, expressions, model
from sfi.stubs.description import Description, Json, tables_in
from sfi.stubs.lengths import has_counter_before, is_counter
from sfi.stubs.links.masks import Registers
from sfi.stubs.links.operands import Names, Refusal, number
from sfi.stubs.links.pointers import FILES, Passes, Pointers, Site, alternatives, flat_buffer
from sfi.stubs.model import (
    Array,
    Failure,
    Function,
    Int,
    Interface,
    Parameter,
    Pointer,
    Record,
    Signature,
    Transfer,
    Void,
)

_MOST_CALLBACK_STACK_WORDS = 16
"""A proxy's frame has room for this many."""
_ACCESS = {"r": "read", "w": "write", "rw": "read_write"}


def _is_list(parameter: Parameter) -> bool:
    target = parameter.type.target if isinstance(parameter.type, Pointer) else None
    return isinstance(target, Record) and "va_list_tag" in target.name


def _needs_only_words(count: Any) -> bool:
    """Whether the loader can work it out with neither side's memory."""
    if isinstance(count, list):
        return all(map(_needs_only_words, count[1:]))
    return {*count} <= {"fixed", "negative", "word"}


def _can_be_repeated(passes: Passes) -> bool:
    """Whether a proxy can pass the argument again later, to another domain."""
    match passes:
        case {"kept": {"of": inner}} | {"required": inner}:
            return _can_be_repeated(inner)
        case {"buffer": {"direction": "in", "count": count}}:
            return _needs_only_words(count)
    return passes in ("string", "null") or "data" in passes or "callback" in passes


def _ends_only(described: Json, kind: str) -> bool:
    """Whether the function ends a handle of this kind, and takes nothing else."""
    ending = [{"handle": {"kind": kind, "ends": True}}]
    arguments = described.get("arguments", {})
    return (
        [each["passes"] for each in described.get("pointers", ())] == ending
        and [*map(len, arguments.values())] == [1]
        and "ends_if" not in described
    )


def _has_only_integers(described: Json) -> bool:
    """Whether it takes integers and pointers in registers, and gives one at most."""
    arguments, results = (described.get(it, {}) for it in ("arguments", "results"))
    return {*arguments, *results} <= {"integers"} and len(results.get("integers", ())) <= 1


class _Describer:
    def __init__(self, interface: Interface, is_proxy: bool) -> None:
        self.interface, self.is_proxy = interface, is_proxy
        self.pointers = Pointers(interface, is_proxy, self.callback, self.grant)
        self.description = self.pointers.description
        self.callbacks: dict[str, Signature] = {}

    def callback(self, signature: Signature, rule: Transfer) -> str:
        name = rule.slot or signature.name
        if self.callbacks.setdefault(name, signature) is not signature:
            raise Refusal(f"the slot `{name}` is for callbacks of another type")
        if name not in self.description.callbacks:
            # A callback may be given, or may give, one of its own type.
            self.description.callbacks[name] = {}
            try:
                if obstacle := abi.obstacle(signature):
                    raise Refusal(obstacle)
                described = self.function(signature, name, is_callback=True)
                if (
                    len(described.get("arguments", {}).get("stack", ()))
                    > _MOST_CALLBACK_STACK_WORDS
                ):
                    raise Refusal("it has too many arguments")
            except Refusal as refusal:
                del self.description.callbacks[name]
                raise Refusal(f"{name}: {refusal}") from None
            slot = {} if rule.slot is None else {"slot": self.pointers.slot(rule.slot)}
            self.description.callbacks[name] = described | slot
        return name

    def grant(self, rule: Transfer, names: Names) -> Passes:
        access = rule.access or ("rw" if rule.link != "path" else "")
        if access not in _ACCESS and not access.isidentifier():
            raise Refusal(
                'it needs an `access`: "r", "w", "rw", or a parameter with a mode for fopen'
            )
        mode = None if access in _ACCESS else names.place(access, is_word=True).get("word")
        keys: Json = {
            "by": rule.link,
            "access": {"mode": mode["at"]} if mode else _ACCESS.get(access),
        }
        keys |= {"is_kept": bool(rule.kept), "is_closed": rule.ends, "used_by": rule.used_by}
        return {"grant": keys | {"slot": self.pointers.slot(rule.slot)}}

    def parameter(self, names: Names, index: int, owner: str, is_callback: bool) -> list[Json]:
        assert names.signature is not None
        signature, word = names.signature, names.words[index]
        each = signature.parameters[index]
        entry = {"name": each.name, "at": word}
        if each.transfer.link in FILES and self.is_proxy and not isinstance(each.type, Pointer):
            return [entry | {"passes": self.grant(each.transfer, names)}]
        links = {it.link for it in alternatives(each.transfer)}
        if links & {"stream", "format"} and not self.is_proxy:
            raise Refusal("only a proxy can pass it")
        if not isinstance(each.type, Pointer):
            if model.holds_pointers(each.type):
                raise Refusal("it is passed by value, and holds pointers")
            return []
        if each.transfer.frees:
            return []
        if _is_list(each) and any(it.transfer.link == "format" for it in signature.parameters):
            return [entry | {"passes": "list"}]
        after = [it.type for it in signature.parameters[index + 1 :][:1]]
        is_counted = any(isinstance(it, Int) and is_counter(it) for it in after)
        is_counted |= has_counter_before(signature, index)
        lengths = (it.transfer.length for it in signature.parameters)
        is_summed = any(expressions.is_summed(each.name, it) for it in lengths)
        site = Site(names, "argument", is_callback, is_counted, is_summed)
        is_name = each.transfer.link == "path" and not self.is_proxy
        rule = Transfer("in", string=True) if is_name else each.transfer
        return self.pointers.entries(each.name, word, each.type, rule, site, f"{owner}.{each.name}")

    def allocator(self, signature: Signature, names: Names) -> Json | None:
        size = signature.returned.allocates
        frees = [
            at
            for at, it in zip(names.words, signature.parameters, strict=True)
            if it.transfer.frees
        ]
        if size is None and not frees:
            return None
        if not self.is_proxy:
            raise Refusal("only a proxy can serve an allocator")
        keys = {"size": size and names.count(size), "frees": frees[0] if frees else None}
        return keys | {"is_zeroed": signature.returned.zeroed}

    def failure(self, failure: Failure, names: Names) -> Json:
        stores = []
        for name, value in failure.stores:
            if (behind := names.behind(name)) is None:
                raise Refusal(f"on-fault: `{name}` is not behind a pointer")
            type = (
                model.ULONG if isinstance(behind["type"], Pointer) and not value else behind["type"]
            )
            place = number(type, behind["at"], name) | {"offset": behind["offset"]}
            stores.append((place, value % (1 << 64)))
        result = None if failure.result is None else failure.result % (1 << 64)
        keys = {"result": result, "stores": stores, "calls": failure.calls}
        return keys | {"gives_message": failure.gives_message}

    def effects(self, signature: Signature, names: Names) -> Json:
        known, slot, notes = signature.effects, self.pointers.slot, [*self.interface.notes]
        words = dict(zip(names.words, signature.parameters, strict=True))
        text = next((at for at, it in words.items() if it.transfer.link == "format"), None)
        values = next((at for at, it in words.items() if _is_list(it)), None)
        return {
            "checks_before": names.checks(known.checks_before),
            "checks_after": names.checks(known.checks_after),
            "notes_before": [(notes.index(it), names.count(to)) for it, to in known.notes_before],
            "notes_after": [(notes.index(it), names.count(to)) for it, to in known.notes_after],
            "notes_new": [(notes.index(it), names.count(to)) for it, to in known.notes_new],
            "sends": [(slot(name), names.count(size)) for name, size in known.sends],
            "clears": [*map(slot, known.clears)],
            "ends_if": known.ends_if and names.count(known.ends_if),
            "clears_if": known.clears_if and names.count(known.clears_if),
            "allocator": self.allocator(signature, names),
            "format": text is not None and {"at": text, "list": values},
            "failure": self.is_proxy and known.failure and self.failure(known.failure, names),
            "may_jump": known.may_jump,
            "has_filled": known.has_filled and names.count(known.has_filled),
        }

    def makes_object(self, described: Json) -> bool:
        """Whether it gives a handle, or takes a struct that may get state."""
        found = [*tables_in(described.get("result"))]
        for struct in (it["struct"] for it in tables_in(described["pointers"]) if "struct" in it):
            known = self.description.structs.get(struct["name"], {})
            if "state" in known:
                return True
            found += tables_in(known.get("pointers")) if struct["direction"] != "in" else ()
        return any("handle" in each for each in found)

    def function(self, signature: Signature, owner: str, is_callback: bool = False) -> Json:
        if signature.effects.refusal is not None:
            raise Refusal(signature.effects.refusal)
        if signature.variadic and not any(
            it.transfer.link == "format" for it in signature.parameters
        ):
            raise Refusal("it is variadic")
        given, returned = Registers(), Registers()
        result, letters = signature.result, abi.classes(signature.result)
        pointers: list[Json] = []
        described: Json = {}
        if letters in abi.X87_COUNTS and self.is_proxy:
            raise Refusal("a proxy cannot return a long double")
        if letters == "M" and is_callback:
            raise Refusal("it returns a large struct")
        if letters == "M":
            room = flat_buffer(Array(model.UCHAR, result.size), "out", {"fixed": 1})
            passes = {"buffer": room | {"align": result.align}}
            pointers.append({"name": "its result", "at": given.put(model.ULONG), "passes": passes})
            returned.put(model.ULONG)
            described |= {"result": "argument", "has_hidden_pointer": True}
        elif letters in abi.X87_COUNTS:
            described["x87_results"] = abi.X87_COUNTS[letters]
        elif not isinstance(result, Void):
            returned.put(result)
        words = tuple(given.put(each.type) for each in signature.parameters)
        names, name = Names(self.interface, signature, words, is_callback=is_callback), ""
        try:
            for index, each in enumerate(signature.parameters):
                name = each.name
                pointers += self.parameter(names, index, owner, is_callback)
            name = "its result"
            if not isinstance(result, Pointer) and model.holds_pointers(result):
                raise Refusal("it is passed by value, and holds pointers")
            if isinstance(result, Pointer) and signature.returned.allocates is None:
                site = Site(names, "result", is_from_library=not is_callback)
                owner += f".{expressions.RESULT}"
                described["result"] = self.pointers.passes(result, signature.returned, site, owner)
            elif isinstance(result, Pointer) and not is_callback:
                # The library runs only to raise an error, and the caller could not use its block.
                described["result"] = "null"
        except Refusal as refusal:
            raise Refusal(f"{name}: {refusal}") from None
        described["pointers"] = pointers
        described["makes_object"] = not is_callback and self.makes_object(described)
        described["arguments"], described["results"] = (
            {name: masks for name, masks in each.masks.items() if masks}
            for each in (given, returned)
        )
        described = {
            key: it for key, it in (described | self.effects(signature, names)).items() if it
        }
        if self.is_proxy and signature.effects.is_getter and _has_only_integers(described):
            described["is_getter"] = True
        users = signature.effects.used_by
        return described if users is None else described | {"used_by": users}

    def replicas_ended_by(self, described: Json) -> str:
        """For a function whose result is immutable."""
        result = [each["handle"] for each in tables_in(described.get("result")) if "handle" in each]
        if not result or not result[0].get("begins"):
            raise Refusal("its result: only a handle that `begins` can be `immutable`")
        for each in described.get("pointers", ()):
            if "when" in each or not _can_be_repeated(each["passes"]):
                raise Refusal(f"{each['name']}: what is `immutable` is made only from plain input")
        callbacks = (it["callback"][0] for it in tables_in(described) if "callback" in it)
        if any("stack" in self.description.callbacks[it].get("arguments", {}) for it in callbacks):
            raise Refusal("its result: it is `immutable`, and a callback has too many arguments")
        for name, other in self.description.functions.items():
            if _ends_only(other, result[0]["kind"]):
                return name
        raise Refusal("its result: it is `immutable`, so a function must take it alone and end it")

    def finish(self) -> None:
        """Adds what needs the whole library to be known."""
        for each in self.interface.functions if self.is_proxy else ():
            described = self.description.functions.get(each.symbol)
            if described is not None and each.signature.returned.immutable:
                try:
                    described["replicas_ended_by"] = self.replicas_ended_by(described)
                except Refusal as refusal:
                    del self.description.functions[each.symbol]
                    self.description.refused[each.symbol] = str(refusal)
        functions = self.description.functions
        for returned in [each["returned"] for each in tables_in(functions) if "returned" in each]:
            for name in functions.keys() & returned.get("changed_by", ()):
                functions[name]["changes_results"] = True
        for kept in [each["kept"] for each in tables_in(functions) if "kept" in each]:
            for name in functions.keys() & kept.get("used_by", ()):
                functions[name]["uses_kept"] = True
        for described in functions.values():
            if failure := described.get("failure"):
                failure["calls"] = [
                    it for it in failure["calls"] if it in self.description.callbacks
                ]


def _is_plain(function: Function) -> bool:
    """A macro or an inline function is compiled into the caller, so it is never an import."""
    return function.order is None and not function.symbol.startswith(model.GLUE_PREFIX)


def describe(interface: Interface, is_proxy: bool = False) -> Description:
    describer = _Describer(interface, is_proxy)
    description = describer.description
    for each in filter(_is_plain, interface.functions):
        try:
            description.functions[each.symbol] = describer.function(each.signature, each.symbol)
        except Refusal as refusal:
            description.refused[each.symbol] = str(refusal)
    describer.finish()
    return description
