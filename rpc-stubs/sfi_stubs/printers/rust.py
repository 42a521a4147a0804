"""A Rust module with a function for each export, over the crate `sfi-tainted`."""

import math
from collections.abc import Iterator

from sfi.stubs import abi, expressions, model
from sfi.stubs.model import (
    Array,
    Constant,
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
from sfi.stubs.text import Scope, comment
from sfi_stubs.printers import common

_KEYWORDS = """_ abstract as async await become box break const continue crate do dyn else enum extern
false final fn for gen if impl in let loop macro match mod move mut override priv pub ref return self
Self static struct super trait true try type typeof unsafe unsized use virtual where while
yield""".split()  # noqa: SIM905
_PRIMITIVES = [f"{letter}{bits}" for letter in "iuf" for bits in (8, 16, 32, 64, 128, "size")]
_LOCALS = ["sandbox", "result", "extra", "function", "pointer", "incoming", "builder"]
_TYPES = [
    "rt",
    "Api",
    "Library",
    "Sandbox",
    "Give",
    "Fn",
    "Send",
    "Sync",
    "Option",
    "Vec",
    "bool",
    "str",
]
_OPERATORS = {"+": "Add", "-": "Subtract", "*": "Multiply", "/": "Divide"}
_ALLOWED = """dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals, unused_imports,
    clashing_extern_declarations, clippy::all"""


def _bytes(data: bytes) -> str:
    return (
        'b"'
        + "".join(chr(it) if 32 <= it < 127 and it not in b'"\\' else f"\\x{it:02x}" for it in data)
        + '"'
    )


def _about(step: str, function: Function, parameter: Parameter | None = None) -> str:
    return f"{step}.map_err(rt::about({common.about(function, parameter)}))"


class _Printer:
    def __init__(self, interface: Interface, is_native: bool) -> None:
        self.interface, self.is_native = interface, is_native
        self.values = Scope([*_KEYWORDS, *_LOCALS, "Ok", "Some", "None"])
        self.constants = [(self.values.claim(each.name), each) for each in interface.constants]
        # A parameter with a constant's name would be a pattern.
        self.not_locals = frozenset(
            [
                *_KEYWORDS,
                *_LOCALS,
                "Ok",
                "Err",
                "Some",
                "None",
                *(it for it, _ in self.constants),
            ]
        )
        self.type_names = Scope([*_KEYWORDS, *_PRIMITIVES, *_TYPES])
        named = [each for each in interface.types() if isinstance(each, Record | Signature)]
        self.tags: dict[Record | Signature, str] = {}
        for each in named:
            self.tags[each] = self.type_names.claim(
                f"{each.name}_fn" if isinstance(each, Signature) else each.name
            )
        self.table = {symbol: index for index, symbol in enumerate(interface.symbols())}

    def type(self, type: Type) -> str:
        match type:
            case Pointer(target):
                return f"rt::Ptr<{self.element(target)}>"
            case Array(element, count):
                return f"[{self.element(element)}; {count}]"
            case Record() | Signature():
                return self.tags[type]
            case Int():
                return (
                    "bool"
                    if type == model.BOOL
                    else f"{'i' if type.signed else 'u'}{type.size * 8}"
                )
            case Float():
                return "rt::LongDouble" if type == model.LDOUBLE else f"f{type.size * 8}"
        return "()"

    def element(self, type: Type) -> str:
        """Text and untyped memory are bytes."""
        return "u8" if type in (model.CHAR, model.VOID) else self.type(type)

    def out(self, type: Type) -> str:
        return (
            f"rt::Tainted<{self.type(type)}>" if isinstance(type, Int | Float) else self.type(type)
        )

    def literal(self, type: Type, value: float) -> str:
        if isinstance(type, Pointer):
            return f"<{self.type(type)}>::from_address({int(value) % (1 << 64)})"
        if type == model.BOOL:
            return str(bool(value)).lower()
        if isinstance(type, Int):
            return f"{value}_{self.type(type)}"
        name = "f32" if type == model.FLOAT else "f64"
        if math.isfinite(value):
            return f"{float(value)!r}_{name}"
        if math.isnan(value):
            return f"{name}::NAN"
        return f"{name}::NEG_INFINITY" if value < 0 else f"{name}::INFINITY"

    def constant(self, name: str, constant: Constant) -> str:
        if isinstance(constant.value, bytes):
            return f"pub const {name}: &[u8] = {_bytes(constant.value)};"
        type = "f64" if constant.type == model.LDOUBLE else self.type(constant.type)
        return f"pub const {name}: {type} = {self.literal(constant.type, constant.value)};"

    def record(self, record: Record) -> Iterator[str]:
        tag, scope = self.tags[record], Scope(_KEYWORDS)
        if record.kind == "opaque" and not record.size:
            yield f"\npub enum {tag} {{}}"
            return
        yield f'\nrt::record!({tag}, {record.size}, {record.align}, b"{abi.classes(record)}");\nimpl {tag} {{'
        for each in record.members():
            kind, place = (
                ("Field", f"{each.offset}")
                if each.width is None
                else ("Bits", f"{each.bit}, {each.width}")
            )
            value = (
                f'rt::{kind}::new({place}).named(&"{comment(record.name)}.{comment(each.name)}")'
            )
            yield f"    pub const {scope.claim(each.name)}: rt::{kind}<Self, {self.type(each.type)}> = {value};"
        yield "}"

    def count(self, signature: Signature, length: int | str | None, passed: list[str]) -> str:
        def leaf(part: int | str) -> str:
            if isinstance(part, int):
                return f"rt::Count::of(rt::Tainted::new({part}_u64))"
            if part == expressions.RESULT:
                return "rt::Count::of(result)"
            index = signature.position(part)
            if isinstance(signature.parameters[index].type, Pointer):
                return f"sandbox.count_at({passed[index]})?"
            return f"rt::Count::of({passed[index]})"

        def operation(sign: str, left: str, right: str) -> str:
            return f"{left}.with(rt::Operator::{_OPERATORS[sign]}, {right})"

        if length is None:
            return "None"
        for each, name in zip(signature.parameters, passed, strict=True):
            if each.name == length and isinstance(each.type, Int):
                return f"Sandbox::length({name})"
        count = f"Some({expressions.fold(length, leaf, operation)}.total())"
        if common.may_fail(signature, length):
            return f"if result.unverified() < 0 {{ Some(rt::Tainted::new(0)) }} else {{ {count} }}"
        return count

    def copies_back(
        self, function: Function, names: list[str], lent: dict[int, str], passed: list[str]
    ) -> Iterator[str]:
        for index, each in common.outputs(function.signature):
            if index in lent:
                given = f"&{lent[index]}, &mut {names[index]}"
                copy = f"sandbox.copy_back({given})"
                if each.transfer.filled is not None:
                    filled = self.count(function.signature, each.transfer.filled, passed)
                    copy = f"sandbox.copy_filled_back({given}, {filled})"
                yield f"{_about(copy, function, each)}?;"

    def call_stub(self, name: str, function: Function, is_indirect: bool = False) -> Iterator[str]:
        signature, scope = function.signature, Scope(self.not_locals)
        parameters, returned = signature.parameters, signature.returned
        names = [scope.claim(each.name) for each in parameters]
        passed, taken, before, copies = list(names), {}, [], {}
        for index, each in signature.in_length_order():
            local, type, transfer = names[index], self.type(each.type), each.transfer
            is_text = isinstance(each.fixed, bytes)
            if isinstance(each.type, Pointer) and (
                is_text or (each.fixed is None and common.may_copy(each))
            ):
                lent, is_input = scope.claim(f"{local}_inside"), transfer.is_only_input
                given = f"&{_bytes(each.fixed)}" if isinstance(each.fixed, bytes) else f"&{local}"
                count = "None" if is_text else self.count(signature, transfer.length, passed)
                if transfer.string and not is_text:
                    lend = f"sandbox.lend_string({given})"
                else:
                    element = "u8" if is_text else self.element(each.type.target)
                    if isinstance(transfer.length, str) and not is_text:
                        before.append(f"let {(length := scope.claim(f'{local}_count'))} = {count};")
                        count = length
                    is_read = str(transfer.direction != "out").lower()
                    lend = f"sandbox.lend::<{element}>({given}, {count}, {is_read})"
                before.append(f"let {lent} = {_about(lend, function, each)}?;")
                copies[index] = lent
                passed[index] = f"rt::Tainted::new({lent}.ptr)"
                bound = f"impl rt::{'Input' if is_input else 'Output'}<{self.element(each.type.target)}>"
                taken[index] = f"{'' if is_input else 'mut '}{local}: {bound}"
            elif isinstance(each.fixed, int | float):
                value = self.literal(each.type, each.fixed)
                value = f"{type}::from({value})" if each.type == model.LDOUBLE else value
                before.insert(0, f"let {local} = rt::Tainted::new({value});")
            else:
                taken[index] = f"{local}: impl Give<{type}>"
                before.insert(0, f"let {local} = {local}.give();")

        heading = ["sandbox: &mut Sandbox<'_>"]
        if is_indirect:
            heading.append("pointer: rt::Ptr<Self>")
        heading += [taken[parameters.index(each)] for each in function.visible]
        if signature.variadic:
            heading.append("extra: &[&dyn rt::Passed]")
        is_fetched, result = returned.has_length, self.type(signature.result)
        out = "rt::Tainted<Option<Vec<u8>>>" if is_fetched else self.out(signature.result)
        if abi.is_all_words(signature) and len(passed) <= abi.INTEGER_REGISTERS and not is_indirect:
            words = ", ".join(f"Sandbox::word({each})" for each in passed)
            call = f"sandbox.call_words::<{result}, {len(passed)}>({self.table[function.symbol]}, [{words}])"
        else:
            target = (
                "Pointer(pointer.cast())"
                if is_indirect
                else f"Export({self.table[function.symbol]})"
            )
            given = f"&[{', '.join(f'&{each}' for each in passed)}], {'extra' if signature.variadic else '&[]'}"
            call = f"sandbox.call::<{result}>(rt::Target::{target}, {given})"
        after = [*self.copies_back(function, names, copies, passed)]
        if is_fetched and isinstance(signature.result, Pointer):
            release = f"Some({self.table[returned.free]})" if returned.free else "None"
            after.append(f"let extra = {self.count(signature, returned.length, passed)};")
            step = signature.result.target.size or 1
            after.append(
                _about(f"sandbox.fetch(result.cast(), extra, {step}, {release})", function)
            )
        elif after:
            after.append("Ok(result)")
        yield f"\n/// `{comment(function.declaration)}`"
        yield f"pub fn {name}({', '.join(heading)}) -> rt::Result<{out}> {{"
        yield from (
            f"    {line}" for line in (*before, f"let result = {call}?;" if after else call, *after)
        )
        yield "}"

    def return_stub(self, signature: Signature) -> tuple[str, list[str]]:
        """The parameter for a host function, and the lines of a closure that serves it."""
        scope = Scope(self.not_locals)
        names = [scope.claim(each.name) for each in signature.parameters]
        taken = ["&mut Sandbox<'_>", *(self.out(each.type) for each in signature.parameters)]
        given = ["sandbox", *names]
        if signature.variadic:
            taken.append("&mut rt::Incoming")
            given.append("incoming")
        result = self.type(signature.result)
        bound = f"impl Fn({', '.join(taken)}) -> rt::Result<{result}, rt::HostError> + Send + Sync + 'static"
        lines = [f"move |sandbox, {'incoming' if names or signature.variadic else '_'}| {{"]
        for name, each in zip(names, signature.parameters, strict=True):
            lines.append(f"    let {name} = incoming.take::<{self.type(each.type)}>(sandbox)?;")
        return f"function: {bound}", [
            *lines,
            f"    function({', '.join(given)}).map(rt::Tainted::new)",
            "}",
        ]

    def callback(self, signature: Signature) -> Iterator[str]:
        tag = self.tags[signature]
        yield f"\n/// What a function pointer of this type points to.\npub enum {tag} {{}}"
        if abi.obstacle(signature):
            return
        parameter, closure = self.return_stub(signature)
        lines = ["/// An error or a panic ends the domain's call, and comes out of it."]
        lines += [
            f"pub fn register(sandbox: &mut Sandbox<'_>, {parameter}) -> rt::Result<rt::Callback<Self>> {{"
        ]
        lines += ["    sandbox.register(" + "\n    ".join(closure) + ")", "}"]
        pointers = [
            Parameter(each.name, each.type, Transfer(kept=True)) for each in signature.parameters
        ]
        plain = Signature(signature.name, signature.result, pointers, signature.variadic)
        lines += self.call_stub("call", Function("", "", plain, signature.name), is_indirect=True)
        yield f"impl {tag} {{"
        yield from (f"    {line}".rstrip() for line in "\n".join(lines).splitlines())
        yield "}"

    def linked(self) -> Iterator[str]:
        functions = [symbol.removeprefix("__sfi_") for symbol in self.table]
        variables = [each.symbol for each in self.interface.variables]
        yield '\n    fn linked() -> Option<rt::Linked> {\n        unsafe extern "C" {'
        for at, symbol in enumerate(functions):
            yield f'            #[link_name = "{comment(symbol)}"] fn function{at}();'
        for at, symbol in enumerate(variables):
            yield f'            #[link_name = "{comment(symbol)}"] static variable{at}: u8;'
        yield "        }\n        // SAFETY: whoever chose `--backend none` trusts the library."
        yield "        Some(unsafe { rt::Linked::new("
        yield f"            vec![{', '.join(f'function{at} as *const () as usize' for at in range(len(functions)))}],"
        yield f"            vec![{', '.join(f'&raw const variable{at} as usize' for at in range(len(variables)))}],"
        yield "        ) })\n    }"

    def lines(self, name: str) -> Iterator[str]:
        interface = self.interface
        yield f"//! Stubs for {name}, generated by sfi-stubs. Do not edit.\n\n#![allow(\n    {_ALLOWED}\n)]\n"
        yield "use sfi_tainted::{self as rt, Give};\n\npub enum Api {}"
        yield "pub type Library = rt::Library<Api>;\npub type Sandbox<'a> = rt::Sandbox<'a, Api>;\n"
        yield "impl rt::Interface for Api {"
        for title, symbols in (
            ("FUNCTIONS", list(self.table)),
            ("VARIABLES", [it.symbol for it in interface.variables]),
        ):
            yield f"    const {title}: &'static [&'static str] = &["
            yield from (f'        "{comment(symbol)}",' for symbol in symbols)
            yield "    ];"
        # Each line is printable ASCII, so only these two characters need escaping.
        described = interface.links.lines()
        escaped = (each.replace("\\", "\\\\").replace('"', '\\"') for each in described)
        yield "    const LINKS: &'static str = \"\\"
        yield from (f"        {each}\\" for each in escaped)
        yield '    ";'
        if self.is_native:
            yield from self.linked()
        yield "}\n"
        yield from (self.constant(*each) for each in self.constants)
        for alias, type in interface.typedefs.items():
            if not (isinstance(type, Record) and type.name == alias):
                yield f"pub type {self.type_names.claim(alias)} = {'u8' if isinstance(type, Void) else self.type(type)};"
        for each in self.tags:
            yield from self.record(each) if isinstance(each, Record) else self.callback(each)
        for function in interface.functions:
            yield from self.call_stub(self.values.claim(function.name), function)
        for at, variable in enumerate(interface.variables):
            found = f"rt::Result<{self.type(Pointer(variable.type))}>"
            yield f"\n/// A pointer to the variable.\npub fn {self.values.claim(variable.name)}(sandbox: &Sandbox<'_>) -> {found} {{"
            yield f"    sandbox.variable({at})\n}}"
        for function in interface.imports:
            parameter, closure = self.return_stub(function.signature)
            yield f"\n/// Supplies the import `{comment(function.declaration)}`."
            yield f"pub fn {self.values.claim(f'import_{function.name}')}(builder: &mut rt::Builder<Api>, {parameter}) {{"
            yield f'    builder.import("{function.name}", ' + "\n    ".join(closure) + ");\n}"
        yield ""
        yield from common.left_out(interface)


def files(interface: Interface, name: str, is_native: bool) -> dict[str, str]:
    return {
        f"{name}_stubs.rs": "\n".join(_Printer(interface, is_native).lines(name)).rstrip() + "\n"
    }
