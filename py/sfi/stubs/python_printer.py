"""An importable module with type hints. It describes the interface, and `runtime` does the work."""

import keyword
import math
from collections.abc import Iterator
from dataclasses import fields

from sfi.stubs import model
from sfi.stubs.model import (
    Array,
    Constant,
    Field,
    Float,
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
from sfi.stubs.runtime.library import VERSION
from sfi.stubs.text import Scope, comment, is_identifier

CLASS = "Library"
_SCALARS = {value: name for name, value in vars(model).items() if isinstance(value, Int | Float)}
_BUILTINS = ("bool", "bytes", "complex", "float", "int", "property")
_RESERVED = [*keyword.kwlist, "_m", "_rt", "_t", "_b", "_cached", "_sfi_place"]
_LIBRARY = [
    "sfi",
    "_sfi_types",
    "_sfi_imports",
    "_sfi_links",
    "_sfi_bind",
    "_sfi_maker",
    "_sfi_value",
]


def _public(name: str) -> str:
    """In a class, two leading underscores are Python's."""
    return f"_{name.lstrip('_')}" if name.startswith("__") else name


def _literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'_b.float("{value}")'
    return ascii(value)


class _Printer:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.types = interface.types()
        self.records = [each for each in self.types if isinstance(each, Record)]
        used = interface.names()
        used += [*interface.typedefs, *(it.name for each in self.records for it in each.members())]
        self.shadowed = set(used) & set(_BUILTINS)
        scope = Scope([*_RESERVED, *_BUILTINS, CLASS, *map(_public, used)])
        self.classes = {each: scope.claim(f"{each.kind}_{each.name}") for each in self.records}
        self.not_members = frozenset([*_RESERVED, *self.classes.values()])
        named = [each for each in self.types if isinstance(each, Record | Signature)]
        self.names = {each: scope.claim(f"_{each.name.lstrip('_')}_type") for each in named}
        self.printed: set[Signature] = set()

    def builtin(self, name: str) -> str:
        return f"_b.{name}" if name in self.shadowed else name

    def type(self, type: Type) -> str:
        match type:
            case Pointer(target, const):
                return f"_m.Pointer({self.type(target)}{', const=True' if const else ''})"
            case Array(element, count):
                return f"_m.Array({self.type(element)}, {count})"
            case Record() | Signature():
                return self.names[type]
        return "_m.VOID" if isinstance(type, Void) else f"_m.{_SCALARS[type]}"

    def got(self, type: Type, transfer: Transfer | None = None) -> str:
        """The hint for a value that comes out of the domain."""
        match type:
            case Pointer() if transfer and transfer.has_length:
                return f"{self.builtin('bytes')} | None"
            case Pointer(target):
                return f"{self.reference(target)} | None"
            case Array(element):
                return self.reference(element)
            case Record(kind="complex"):
                return self.builtin("complex")
            case Record():
                return self.classes[type]
            case Int():
                return self.builtin("bool" if type == model.BOOL else "int")
        return self.builtin("float") if isinstance(type, Float) else "None"

    def reference(self, target: Type) -> str:
        if isinstance(target, Record) and target.kind != "complex":
            return self.classes[target]
        return f"_rt.Pointer[{'_t.Any' if isinstance(target, Signature) else self.got(target)}]"

    def given(self, type: Type) -> str:
        """The hint for a value that goes in."""
        match type:
            case Pointer(Signature() as callback):
                taken = [self.passed(each) for each in callback.parameters]
                if callback.variadic:
                    taken.append("_rt.Rest")
                result = (
                    "_b.object"
                    if isinstance(callback.result, Void)
                    else self.given(callback.result)
                )
                return f"_t.Callable[[{', '.join(taken)}], {result}] | None"
            case Pointer(Record(kind="opaque") as record):
                return f"{self.classes[record]} | _rt.Pointer[None] | None"
            case Pointer() | Array():
                return "_rt.Data"
            case Record() if type.kind != "complex":
                return f"{self.classes[type]} | _rt.Fields"
        return self.got(type)

    def passed(self, parameter: Parameter) -> str:
        """The hint for a callback's parameter."""
        transfer = parameter.transfer
        return self.got(parameter.type, transfer if transfer.is_only_input else None)

    def transfer(self, transfer: Transfer) -> str:
        stated = [
            each.name
            for each in fields(transfer)
            if getattr(transfer, each.name) is not each.default
        ]
        return f"_m.Transfer({', '.join(f'{name}={getattr(transfer, name)!a}' for name in stated)})"

    def parameter(self, parameter: Parameter) -> str:
        parts = [ascii(parameter.name), self.type(parameter.type)]
        if parameter.transfer != Transfer():
            parts.append(self.transfer(parameter.transfer))
        if parameter.fixed is not None:
            parts.append(f"fixed={_literal(parameter.fixed)}")
        return f"_m.Parameter({', '.join(parts)})"

    def signature(self, signature: Signature, indent: str) -> str:
        lines = [f"_m.Signature({signature.name!a}, {self.type(signature.result)}, ["]
        lines += [f"    {self.parameter(each)}," for each in signature.parameters]
        end = "], variadic=True" if signature.variadic else "]"
        if signature.returned != Transfer():
            end += f", returned={self.transfer(signature.returned)}"
        if checks := signature.effects.checks_after:
            end += f", effects=_m.Effects(checks_after={checks!a})"
        return f"\n{indent}".join([*lines, f"{end})"])

    def callback_types(self, type: Type) -> Iterator[str]:
        """Each after those that it refers to."""
        while isinstance(type, Pointer | Array):
            type = type.target if isinstance(type, Pointer) else type.element
        if isinstance(type, Signature) and type not in self.printed:
            self.printed.add(type)
            for part in (type.result, *(each.type for each in type.parameters)):
                yield from self.callback_types(part)
            yield f"{self.names[type]} = {self.signature(type, '')}"

    def attribute(self, descriptor: str, type: Type) -> str:
        return f"_rt.{descriptor}[{self.got(type)}, {self.given(type)}]"

    def member_names(self, record: Record) -> list[str]:
        scope = Scope(self.not_members)
        return [scope.claim(_public(each.name)) for each in record.members()]

    def field(self, field: Field) -> str:
        width = "" if field.width is None else f", {field.width}"
        return f"    _m.Field({field.name!a}, {self.type(field.type)}, {field.bit}{width}),"

    def record_class(self, record: Record) -> Iterator[str]:
        yield f"class {self.classes[record]}(_rt.Struct):"
        yield "    __slots__ = ()"
        for name, each in zip(self.member_names(record), record.members(), strict=True):
            is_plain = isinstance(each.type, Int | Float)
            yield f"    {name}: {self.got(each.type) if is_plain else self.attribute('Member', each.type)}"
        yield "\n"

    def function(self, name: str, function: Function) -> Iterator[str]:
        signature = function.signature
        taken = (
            "..."
            if signature.variadic
            else f"[{', '.join(self.given(it.type) for it in function.visible)}]"
        )
        rest = f", {comment(function.declaration)!a}"
        if function.order is not None:
            rest += f", order={function.order}"
        result = self.got(signature.result, signature.returned)
        if function.is_value:
            yield f"\n    @{self.builtin('property')}"
            yield f"    def {name}(self) -> {result}:"
        else:
            yield "\n    @_cached"
            yield f"    def {name}(self) -> _t.Callable[{taken}, {result}]:"
        yield f'        """{comment(function.declaration)}"""'
        described = f"{function.name!a}, {function.symbol!a}, {self.signature(signature, ' ' * 8)}"
        bind = "_sfi_value" if function.is_value else "_sfi_bind"
        yield f"        return self.{bind}(_m.Function({described}{rest}))"

    def constant(self, name: str, constant: Constant) -> Iterator[str]:
        if isinstance(constant.type, Pointer) and isinstance(constant.value, int):
            yield f"    @{self.builtin('property')}"
            yield f"    def {name}(self) -> _t.Any:"
            yield f"        return self.sfi.pointer_to({self.type(constant.type.target)}, {constant.value})"
        else:
            yield f"    {name}: _t.Final = {_literal(constant.value)}"

    def library(self) -> Iterator[str]:
        interface, scope = self.interface, Scope([*_RESERVED, *_LIBRARY])
        yield f"class {CLASS}(_rt.Library):"
        yield '    """Give it a module, or the path of one, and any options of `sfi.Domain`."""\n'
        named: dict[str, Type] = {each.name: each for each in self.records} | interface.typedefs
        yield "    _sfi_types: _t.ClassVar = {"
        yield from (f"        {name!a}: {self.type(type)}," for name, type in named.items())
        yield "    }"
        imports = (f"{each.name!a}: {self.type(each.signature)}" for each in interface.imports)
        yield f"    _sfi_imports: _t.ClassVar = {{{', '.join(imports)}}}\n"
        yield "    _sfi_links: _t.ClassVar = ("
        yield from (f"        {line!a}" for line in interface.links.lines())
        yield "    )\n"
        for constant in interface.constants:
            yield from self.constant(scope.claim(_public(constant.name)), constant)
        for each in interface.variables:
            made = f"_rt.Global({each.symbol!a}, {self.type(each.type)})"
            yield f"    {scope.claim(_public(each.name))}: {self.attribute('Global', each.type)} = {made}"
        for function in interface.functions:
            yield from self.function(scope.claim(_public(function.name)), function)
        for name, type in interface.typedefs.items():
            is_record = isinstance(type, Record) and type.kind in ("struct", "union", "vector")
            if is_record or (isinstance(type, Array) and type.size):
                yield "\n    @_cached"
                yield f"    def {scope.claim(_public(name))}(self) -> _t.Callable[..., {self.got(type)}]:"
                yield '        """Allocates one in the domain. Fields that are not named are zero."""'
                yield f"        return self._sfi_maker({name!a})"
        yield f"\n\n_rt.mark_missing({CLASS}, {{"
        for name, reason in interface.left_out.items():
            if is_identifier(name):
                yield f"    {name!a}: {reason!a},"
        yield "})"

    def lines(self, name: str) -> Iterator[str]:
        yield f'"""Stubs for {name}, generated by sfi-stubs. Do not edit."""\n'
        yield "# fmt: off\n# ruff: noqa\nfrom __future__ import annotations\n"
        yield "import builtins as _b\nimport typing as _t\n"
        yield "import sfi.stubs.model as _m\nimport sfi.stubs.runtime as _rt"
        yield "from sfi.stubs.runtime.cached import cached_property as _cached\n"
        yield f"_rt.require_version({VERSION})\n\n"
        for record in self.records:
            yield from self.record_class(record)
        for record in self.records:
            yield f"{self.names[record]} = _m.Record({record.name!a}, {record.kind!a}, {record.size}, {record.align})"
        for type in self.types:
            yield from self.callback_types(type)
        for record in self.records:
            yield f"_rt.define({self.classes[record]}, {self.names[record]}, {self.member_names(record)}, ["
            yield from map(self.field, record.fields)
            yield "])"
        yield "\n"
        yield from self.library()


def files(interface: Interface, name: str) -> dict[str, str]:
    return {f"{name}_stubs.py": "\n".join(_Printer(interface).lines(name)) + "\n"}
