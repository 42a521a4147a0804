"""A C++17 header with a class for the library, over the tainted types of `support/`."""

from collections.abc import Iterator

from sfi.stubs import model
from sfi.stubs.model import (
    Array,
    Constant,
    Function,
    Interface,
    Parameter,
    Pointer,
    Record,
    Signature,
    Type,
    Void,
)
from sfi.stubs.text import Scope, comment
from sfi_stubs.printers import common
from sfi_stubs.printers.common import C_KEYWORDS, c_number, c_string

_SPELLINGS: dict[Type, str] = {
    model.VOID: "void",
    model.BOOL: "bool",
    model.INT128: "sfi::int128",
    model.UINT128: "sfi::uint128",
}
_RESERVED = [*C_KEYWORDS, "sfi", "std", "library", "imports", "sandbox", "isolated"]
_RESERVED += ["sfi_backend", "sfi_fetch", "sfi_interface", "sfi_compute", "sfi_count_of"]
_IN_RECORD = [*C_KEYWORDS, "sfi_fields", "sfi_place", "sfi_layout", "SfiPlace"]
_SUPPORT = ["sfi_abi.h", "sfi_tainted.hpp", "sfi_backend.hpp", "sfi_calls.hpp", "sfi_sandbox.hpp"]


class _Printer:
    def __init__(self, interface: Interface, name: str, is_native: bool) -> None:
        self.interface, self.is_native = interface, is_native
        self.namespace = Scope(_RESERVED).claim(name)
        self.scope = Scope(_RESERVED)
        self.constants = [(self.scope.claim(each.name), each) for each in interface.constants]
        self.aliases: dict[Signature, str] = {}
        records = [each for each in interface.types() if isinstance(each, Record)]
        self.tags = {each: self.scope.claim(each.name) for each in records}
        self.table = {symbol: index for index, symbol in enumerate(interface.symbols())}

    def type(self, type: Type) -> str:
        match type:
            case Pointer(target, const):
                qualifier = " const" if const and not isinstance(target, Signature) else ""
                return f"{self.stored(target)}{qualifier} *"
            case Array(element, count):
                return f"sfi::array<{self.stored(element)}, {count}>"
            case Record():
                return f"::{self.namespace}::{self.tags[type]}"
            case Signature():
                return self.aliases.get(type) or self.function_type(type)
            case Void():
                return "void"
        return _SPELLINGS.get(type, type.name)

    def function_type(self, signature: Signature) -> str:
        if isinstance(signature.result, Signature):
            return "void"
        given = (each.type for each in signature.parameters if not isinstance(each.type, Void))
        parts = ", ".join(map(self.type, (signature.result, *given)))
        template = "variadic_function" if signature.variadic else "function"
        return f"sfi::{template}<{parts}>"

    def inner_aliases(self, signature: Signature) -> Iterator[str]:
        """Names the function types inside this one, whose spelling could double with each level."""
        for part in (signature.result, *(each.type for each in signature.parameters)):
            while isinstance(part, Pointer | Array):
                part = part.target if isinstance(part, Pointer) else part.element
            if isinstance(part, Signature) and part not in self.aliases:
                yield from self.inner_aliases(part)
                name = self.scope.claim(f"sfi_{part.name}")
                yield f"using {name} = {self.function_type(part)};"
                self.aliases[part] = f"::{self.namespace}::{name}"

    def stored(self, type: Type) -> str:
        """Arrays are copied in bulk, and a domain can put any byte in a bool."""
        return self.type(model.UCHAR if type == model.BOOL else type)

    def record(self, record: Record) -> Iterator[str]:
        # A tainted copy starts as zeros, so it has no padding to hide.
        yield f"\nstruct {self.tags[record]} {{"
        yield f"  static constexpr sfi_shape sfi_layout = {common.c_shape(record, 'nullptr', masked=False)};"
        yield "  template <class SfiPlace> struct sfi_fields {\n    SfiPlace sfi_place;"
        scope = Scope(_IN_RECORD)
        for each in record.members():
            if each.width is None:
                found = f"field<{self.type(each.type)}>({each.offset})"
            else:
                found = f"bit_field<{self.type(each.type)}>({each.bit}, {each.width})"
            yield f"    auto {scope.claim(each.name)}() const {{ return sfi_place.template {found}; }}"
        yield "  };\n};"

    def constant(self, name: str, constant: Constant) -> str:
        if isinstance(constant.value, bytes):
            return f"inline constexpr char {name}[] = {c_string(constant.value)};"
        value = c_number(constant.type, constant.value)
        if isinstance(constant.type, Pointer):
            cast = f"sfi::detail::at_address<void>({value}).cast<{self.type(constant.type)}>()"
            return f"inline const auto {name} = {cast};"
        return f"inline constexpr {self.type(constant.type)} {name} = {value};"

    def parameter_type(self, parameter: Parameter) -> str:
        if isinstance(parameter.type, Pointer) and (
            common.may_copy(parameter) or isinstance(parameter.fixed, bytes)
        ):
            is_input = parameter.transfer.is_only_input or parameter.fixed is not None
            const = " const" if is_input else ""
            is_string = ", true" if parameter.transfer.string else ""
            return f"sfi::argument<{self.stored(parameter.type.target)}{const}{is_string}>"
        return f"sfi::tainted<{self.type(parameter.type)}>"

    def count(self, signature: Signature, length: int | str | None, passed: list[str]) -> str:
        def operand(index: int) -> str:
            counter = signature.parameters[index]
            if not isinstance(counter.type, Pointer):
                return f"{passed[index]}.unsafe_unverified()"
            if counter.fixed is not None:
                return "-1"
            return f"sfi::detail::length_at(sfi_backend(), {passed[index]})"

        if length is None:
            return "{}"
        return common.c_count(signature, length, "result.unsafe_unverified()", operand)

    def method(self, name: str, function: Function) -> Iterator[str]:
        signature, scope = function.signature, Scope([*_RESERVED, "result", "extra", "Extra"])
        parameters, returned = signature.parameters, signature.returned
        names = [scope.claim(each.name) for each in parameters]
        taken = [
            f"{self.parameter_type(each)} {names[parameters.index(each)]}"
            for each in function.visible
        ]
        is_fetched = returned.has_length
        result = "std::optional<std::string>" if is_fetched else self.type(signature.result)
        yield f"\n  // {comment(function.declaration)}"
        if signature.variadic:
            yield "  template <class... Extra>"
            taken.append("const Extra &...extra")
        yield f"  {'void' if result == 'void' else f'sfi::tainted<{result}>'} {name}({', '.join(taken)}) {{"

        passed = list(names)
        for each, local in zip(parameters, names, strict=True):
            if isinstance(each.fixed, bytes):
                yield f"    {self.parameter_type(each)} {local}(std::string_view({c_string(each.fixed)}, {len(each.fixed)}));"
            elif each.fixed is not None and isinstance(each.type, Pointer):
                yield f"    auto {local} = sfi::detail::at_address<void>({c_number(each.type, each.fixed)});"
            elif each.fixed is not None:
                yield f"    {self.parameter_type(each)} {local} = {c_number(each.type, each.fixed)};"
        for index, each in signature.in_length_order():
            if common.may_copy(each) if each.fixed is None else isinstance(each.fixed, bytes):
                passed[index] = scope.claim(f"{names[index]}_inside")
                is_input = each.transfer.is_only_input or each.fixed is not None
                direction = "IN" if is_input else (each.transfer.direction or "inout").upper()
                count = self.count(signature, each.transfer.length, passed)
                yield f"    auto {passed[index]} = {names[index]}.enter(sfi_backend(), {common.about(function, each)}, SFI_{direction}, {count});"
        outputs = [(at, each) for at, each in common.outputs(signature) if common.may_copy(each)]

        index = self.table[function.symbol]
        if signature.variadic:
            given, stub = (
                [f"{{{index}, {{}}}}", *passed, "sfi::detail::promote(extra)..."],
                "call_general",
            )
        else:
            given, stub = [str(index), *passed], "call"
        call = (
            f"sfi::detail::{stub}<{self.type(signature.result)}>(sfi_backend(), {', '.join(given)})"
        )
        if not outputs and not is_fetched:
            yield f"    return {call};\n  }}"
            return
        yield f"    {call};" if result == "void" else f"    auto result = {call};"
        for index, each in outputs:
            filled = self.count(signature, each.transfer.filled, passed)
            yield f"    {names[index]}.leave(sfi_backend(), {filled});"
        if is_fetched:
            release = self.table[returned.free] if returned.free else "{}"
            yield f"    return sfi_fetch({common.about(function)}, result, {self.count(signature, returned.length, passed)}, {release});"
        elif result != "void":
            yield "    return result;"
        yield "  }"

    def native_constructors(self) -> Iterator[str]:
        functions = ", ".join(f"sfi_linked::function{at}" for at in range(len(self.table)))
        count = len(self.interface.variables)
        variables = ", ".join(f"sfi_linked::variable{at}" for at in range(count))
        yield f"""\
  // The library is linked into the program, so the module and the options go unused.
  explicit library(const std::string & = {{}}, const sfi::options & = {{}})
      : sandbox(std::make_unique<sfi::detail::native_backend>(
            std::vector<void (*)()>{{{functions}}},
            std::vector<void *>{{{variables}}})) {{}}
  library(const unsigned char *, std::size_t, const sfi::options & = {{}}) : library() {{}}"""

    def constructors(self) -> Iterator[str]:
        functions, variables = (
            "".join(f"\n      {c_string(symbol.encode())}," for symbol in symbols)
            for symbols in (self.table, [each.symbol for each in self.interface.variables])
        )
        yield f"""\
  static sfi::detail::interface sfi_interface() {{
    return {{{{{functions}
    }}, {{{variables}
    }},{common.c_links(self.interface)}}};
  }}

 public:
  // Each of these three starts the module in a new domain.
  explicit library(const sfi::module &module, const sfi::options &options = {{}})
      : isolated(module, options, sfi_interface()) {{}}
  explicit library(const std::string &path, const sfi::options &options = {{}})
      : library(sfi::module(path, options.weakest), options) {{}}
  library(const unsigned char *bytes, std::size_t size, const sfi::options &options = {{}})
      : library(sfi::module("{self.namespace}.sfi", bytes, size, options.weakest), options) {{}}
  // Leases the pool's domain for `origin`, until this is destroyed.
  library(sfi::pool &pool, const sfi::module &module, std::string_view origin)
      : isolated(pool, module, origin, sfi_interface()) {{}}"""

    def linked(self) -> Iterator[str]:
        yield "\nnamespace sfi_linked {"
        for at, symbol in enumerate(self.table):
            yield f"void function{at}() __asm__({c_string(symbol.removeprefix('__sfi_').encode())});"
        for at, each in enumerate(self.interface.variables):
            yield f"extern char variable{at}[] __asm__({c_string(each.symbol.encode())});"
        yield "}  // namespace sfi_linked"

    def imports(self) -> Iterator[str]:
        yield "\n// Each makes an element of sfi::options::imports.\nnamespace imports {"
        scope = Scope(_RESERVED)
        for each in self.interface.imports:
            stub = f"sfi::detail::stub_for<{self.type(each.signature)}>::wrap(std::move(function))"
            yield f"template <class F> auto {scope.claim(each.name)}(F function) {{"
            yield f'  return std::pair(std::string("{each.name}"), {stub});\n}}'
        yield "}  // namespace imports"

    def lines(self) -> Iterator[str]:
        interface = self.interface
        shielded = [name for name, _ in self.constants] + [
            each.name for each in interface.functions
        ]
        shielded = [name for name in dict.fromkeys(shielded) if name not in ("defined", *_RESERVED)]
        yield f"// Stubs for {self.namespace}, generated by sfi-stubs. Do not edit.\n#pragma once\n"
        yield f'#include "sfi_{"native" if self.is_native else "isolated"}.hpp"\n#include "sfi_sandbox.hpp"\n'
        yield "// The library's own header may have been included, and have made these macros."
        yield from (f'#pragma push_macro("{name}")\n#undef {name}' for name in shielded)
        yield f"\nnamespace {self.namespace} {{\n"
        yield from (f"struct {tag};" for tag in self.tags.values())
        for type in interface.types():
            if isinstance(type, Signature):
                yield from self.inner_aliases(type)
        for record in self.tags:
            if record.kind != "opaque":
                yield from self.record(record)
        yield ""
        for name, type in interface.typedefs.items():
            if not (isinstance(type, Record) and type.name == name):
                yield f"using {self.scope.claim(name)} = {self.type(type)};"
        yield ""
        yield from (self.constant(*each) for each in self.constants)
        if self.is_native:
            yield from self.linked()
        if interface.imports:
            yield from self.imports()
        if self.is_native:
            yield "\nclass library : public sfi::sandbox {\n public:"
            yield from self.native_constructors()
        else:
            yield "\nclass library : public sfi::isolated {"
            yield from self.constructors()
        # A host that resets must never get the module's own idea of that.
        members = Scope([*_RESERVED, "reset"])
        for function in interface.functions:
            yield from self.method(members.claim(function.name), function)
        for at, each in enumerate(interface.variables):
            found = f"sfi::detail::at_address<{self.type(each.type)}{' const' if each.const else ''}>(sfi_backend().variable({at}))"
            yield f"\n  // A pointer to the variable.\n  auto {members.claim(each.name)}() {{ return {found}; }}"
        yield f"}};\n\n}}  // namespace {self.namespace}\n"
        yield from (f'#pragma pop_macro("{name}")' for name in shielded)
        yield ""
        yield from common.left_out(interface)


def files(interface: Interface, name: str, is_native: bool) -> dict[str, str]:
    header = "\n".join(_Printer(interface, name, is_native).lines()) + "\n"
    backend = (
        ["sfi_native.hpp", "sfi_native.s"] if is_native else ["sfi_domain.hpp", "sfi_isolated.hpp"]
    )
    return {f"{name}_stubs.hpp": header} | common.support(*_SUPPORT, *backend)
