"""A C header with a function for each export. Each returns a status, and its result through a pointer."""

from collections.abc import Iterator
from dataclasses import replace

from sfi import StubError
from sfi.stubs import abi, model
from sfi.stubs.model import Function, Interface, Parameter, Pointer, Signature, Type, Void
from sfi.stubs.text import Scope, comment
from sfi_stubs.printers import common
from sfi_stubs.printers.c_types import CTypes
from sfi_stubs.printers.common import C_KEYWORDS, c_number, c_string

_LIBRARY_VERBS = ["open", "from_bytes", "attach", "close", "start", "link", "link_all", "describe"]
_LOCALS = """library status result returned copies words call free memset extra extra_count function pointer size
data rest binding domain registers stack results""".split()  # noqa: SIM905


def _form(function: Function, is_copying: bool) -> Function:
    """A length gives a parameter another type, so those of a shipped file go in a second function."""

    def settled(parameter: Parameter) -> Parameter:
        known = parameter.transfer
        if known.shipped is None:
            return parameter
        stated = replace(known, direction=known.shipped) if is_copying else model.Transfer()
        return replace(parameter, transfer=stated)

    parameters = [*map(settled, function.signature.parameters)]
    return replace(function, signature=replace(function.signature, parameters=parameters))


class _Printer:
    def __init__(self, interface: Interface, prefix: str) -> None:
        self.interface, self.prefix = interface, prefix
        self.library = f"{prefix}_library"
        own = (f"{self.library}_{verb}" for verb in _LIBRARY_VERBS)
        self.scope = Scope([*C_KEYWORDS, self.library, *own])
        # The library's own names come first, so that they are never the ones to change.
        self.names = [self.scope.claim(f"{prefix}_{name}") for name in interface.names()]
        self.types = CTypes(interface, prefix, self.scope)
        self.table = {symbol: index for index, symbol in enumerate(interface.symbols())}
        self.imported = {each.signature for each in interface.imports}

    def local_names(self, signature: Signature) -> list[str]:
        scope = Scope([*C_KEYWORDS, *_LOCALS])
        clashes = (self.prefix + "_", "sfi_", "SFI_")
        return [
            scope.claim(f"p{it.name}" if it.name.startswith(clashes) else it.name)
            for it in signature.parameters
        ]

    def by_value(self, type: Type, name: str) -> str:
        return f"bool {name}" if type == model.BOOL else self.types.declare(type, name)

    def parameter(self, parameter: Parameter, name: str) -> str:
        if isinstance(parameter.type, Pointer) and parameter.transfer.has_length:
            const = "const " if parameter.transfer.is_only_input else ""
            return const + self.types.declare(parameter.type.target, f"*{name}")
        return self.by_value(parameter.type, name)

    def count(
        self, signature: Signature, length: int | str | None, names: list[str], if_null: int = 0
    ) -> str:
        """`if_null` stands for a number behind a null pointer."""

        def operand(index: int) -> str:
            name, counter = names[index], signature.parameters[index]
            if not isinstance(counter.type, Pointer):
                return name
            if counter.fixed is not None:
                return str(if_null)
            return f"({name} ? (sfi_length)*{name} : {if_null})"

        assert length is not None
        return common.c_count(signature, length, "returned", operand)

    def copies(self, function: Function, names: list[str], passed: list[str]) -> Iterator[str]:
        """Replaces what is `passed` for each copied argument."""
        signature = function.signature
        copied = [(at, it) for at, it in enumerate(signature.parameters) if self.is_copied(it)]
        if copied:
            yield f"  sfi_copy copies[{len(copied)}];\n  memset(copies, 0, sizeof copies);"
        for number, (index, each) in enumerate(copied):
            start = f"library->domain, &copies[{number}]"
            passed[index] = f"copies[{number}].address"
            if isinstance(each.fixed, bytes):
                copy = f"sfi_copy_in({start}, {c_string(each.fixed)}, {len(each.fixed)}, &sfi_u8_shape, SFI_IN)"
            elif each.transfer.string:
                copy = f"sfi_copy_string_in({start}, {names[index]})"
            else:
                assert isinstance(each.type, Pointer)
                count = self.count(signature, each.transfer.length, names)
                shape = self.types.element_shape(each.type.target)
                direction = (each.transfer.direction or "inout").upper()
                copy = f"sfi_copy_in({start}, {names[index]}, {count}, {shape}, SFI_{direction})"
            yield f"  SFI_THEN(status, sfi_about({common.about(function, each)}, {copy}));"

    def copies_back(self, function: Function, names: list[str]) -> Iterator[str]:
        signature = function.signature
        copied = [at for at, each in enumerate(signature.parameters) if self.is_copied(each)]
        for index, each in common.outputs(signature):
            filled = each.transfer.filled
            if filled is not None and index not in copied:
                raise StubError(
                    f"functions.{function.name}.{each.name}: a C pointer does not know its size, so"
                    " the marshalling file must give its `capacity`"
                )
            if index not in copied:
                continue
            start = f"library->domain, &copies[{copied.index(index)}]"
            copy = f"sfi_copy_out({start})"
            if filled is not None:
                assert isinstance(each.type, Pointer)
                count = self.count(signature, filled, names, if_null=-1)
                shape = self.types.element_shape(each.type.target)
                copy = f"sfi_copy_filled_out({start}, {count}, {shape})"
            yield f"  SFI_THEN(status, sfi_about({common.about(function, each)}, {copy}));"

    def is_copied(self, parameter: Parameter) -> bool:
        return (
            parameter.transfer.has_length
            if parameter.fixed is None
            else isinstance(parameter.fixed, bytes)
        )

    def crossing(self, signature: Signature, function: str, passed: list[str]) -> Iterator[str]:
        result, count = signature.result, len(passed)
        is_void = isinstance(result, Void)
        if not is_void:
            yield f"  {self.types.declare(result, 'returned')};\n  memset(&returned, 0, sizeof returned);"
        if abi.is_all_words(signature):
            yield f"  uint64_t words[] = {{{', '.join(f'(uint64_t){each}' for each in passed) or 0}}};"
            yield f"  SFI_THEN(status, sfi_call(library->domain, {function}, words, {count}, {'NULL' if is_void else 'words'}));"
            if not is_void:
                yield "  memcpy(&returned, words, sizeof returned);"
            return
        taken = f"{'NULL' if is_void else '&returned'}, {self.types.shape(result)}"
        yield f"  sfi_outgoing call = sfi_begin(&status, library->domain, stack, {taken});"
        for name, each in zip(passed, signature.parameters, strict=True):
            yield f"  sfi_put(&call, &{name}, {self.types.shape(each.type)});"
        if signature.variadic:
            yield "  sfi_put_extra(&call, extra, extra_count);"
        yield f"  status = sfi_finish(status, &call, {function}, {taken});"
        if signature.variadic:
            yield "  free(stack);"

    def stack(self, signature: Signature) -> Iterator[str]:
        """Room for the arguments, even if none goes in a register."""
        bound = 1 + sum(each.type.size + each.type.align + 8 for each in signature.parameters)
        if signature.variadic:
            yield f"  unsigned char *stack = sfi_stack_for({bound}, extra, extra_count);"
            yield "  if (!stack) return sfi_host_out_of_memory();"
        elif not abi.is_all_words(signature):
            yield f"  unsigned char stack[{bound}] = {{0}};"

    def call_stub(self, name: str, function: Function, through: str | None = None) -> Iterator[str]:
        """`through` is the type of a function pointer, for a stub that calls one."""
        signature, names = function.signature, self.local_names(function.signature)
        parameters, result, returned = signature.parameters, signature.result, signature.returned
        is_fetched = returned.has_length
        taken = [f"const {self.library} *library", *([f"{through} pointer"] if through else [])]
        taken += [self.parameter(each, names[parameters.index(each)]) for each in function.visible]
        if signature.variadic:
            taken += ["const sfi_value *extra", "size_t extra_count"]
        if not isinstance(result, Void):
            taken.append("sfi_bytes *result" if is_fetched else self.by_value(result, "*result"))
        yield f"\n// {comment(function.declaration)}"
        yield self.types.heading(name, ", ".join(taken))
        if through:
            yield "  sfi_function function;"
            yield "  sfi_status status = sfi_module_function_at(library->module, pointer.address, &function);"
        else:
            yield "  sfi_status status = SFI_OK;"
        yield from self.stack(signature)
        passed = list(names)
        for index, each in enumerate(parameters):
            is_pointer = isinstance(each.type, Pointer)
            if isinstance(each.fixed, int | float):
                spelling = "uint64_t" if is_pointer else self.types.declare(each.type)
                yield f"  const {spelling} {names[index]} = {c_number(each.type, each.fixed)};"
            elif is_pointer:
                passed[index] += ".address"
        yield from self.copies(function, names, passed)
        yield from self.crossing(
            signature,
            "&function" if through else f"&library->table[{self.table[function.symbol]}]",
            passed,
        )

        copied = [each for each in parameters if self.is_copied(each)]
        yield from self.copies_back(function, names)
        if is_fetched and isinstance(result, Pointer):
            if not returned.string:
                yield f"  size_t size = sfi_size_of({self.count(signature, returned.length, names)}, {result.target.size or 1});"
            release = f"&library->table[{self.table[returned.free]}]" if returned.free else "NULL"
            size = "NULL" if returned.string else "&size"
            fetch = f"sfi_fetch(library->domain, returned.address, {size}, {release}, result)"
            yield f"  SFI_THEN(status, sfi_about({common.about(function)}, {fetch}));"
        elif not isinstance(result, Void):
            yield "  if (status == SFI_OK && result) *result = returned;"
        if copied:
            yield f"  return sfi_free_copies(status, library->domain, copies, {len(copied)});\n}}"
        else:
            yield "  return status;\n}"

    def return_stub(self, signature: Signature) -> Iterator[str]:
        names, result = self.local_names(signature), signature.result
        binding, stub = (self.types.claim(f"{signature.name}_{it}") for it in ("binding", "stub"))
        taken = [
            "void *data",
            *(
                self.by_value(it.type, name)
                for it, name in zip(signature.parameters, names, strict=True)
            ),
        ]
        given = ["binding->data", *names]
        if signature.variadic:
            taken.append("sfi_incoming *rest")
            given.append("&rest")
        if not isinstance(result, Void):
            taken.append(self.by_value(result, "*result"))
            given.append("&result")
        yield f"\n// A host function for {signature.name}, and its state. Any status but SFI_OK ends the domain's call."
        yield f"typedef struct {{\n  sfi_status (*function)({', '.join(taken)});\n  void *data;\n}} {binding};"
        yield f"static inline sfi_status {stub}(sfi_domain *domain, void *data, const sfi_arguments *registers, uint64_t stack, sfi_results *results) {{"
        yield f"  const {binding} *binding = (const {binding} *)data;"
        yield f"  sfi_incoming rest = sfi_receive(domain, registers, stack, {self.types.shape(result)});"
        yield "  sfi_status status = SFI_OK;"
        for each, name in zip(signature.parameters, names, strict=True):
            yield f"  {self.types.declare(each.type, name)};\n  memset(&{name}, 0, sizeof {name});"
            yield f"  SFI_THEN(status, sfi_take(&rest, &{name}, {self.types.shape(each.type)}));"
        if not isinstance(result, Void):
            yield f"  {self.by_value(result, 'result')};\n  memset(&result, 0, sizeof result);"
        yield f"  SFI_THEN(status, binding->function({', '.join(given)}));"
        reply = f"{'NULL' if isinstance(result, Void) else '&result'}, {self.types.shape(result)}"
        yield f"  SFI_THEN(status, sfi_reply(&rest, results, {reply}));\n  return status;\n}}"

        if signature in self.imported:
            name = self.types.claim(f"{signature.name}_import")
            yield f"// The binding must outlive the domains.\nstatic inline void {name}(sfi_config *config, {binding} *binding) {{"
            yield f'  sfi_config_import(config, "{signature.name}", {stub}, binding);\n}}'
            return
        name = self.types.claim(f"{signature.name}_register")
        pointer = self.types.pointers.get(signature)
        if pointer is None:
            return
        yield "// The binding must last until sfi_remove_callback or a reset."
        yield self.types.heading(
            name, f"const {self.library} *library, {binding} *binding, {pointer} *made"
        )
        yield f"  return sfi_add_callback(library->domain, {stub}, binding, &made->address);\n}}"
        plain = Signature(
            signature.name,
            result,
            [Parameter(it.name, it.type) for it in signature.parameters],
            signature.variadic,
        )
        caller = Function("", "", plain, "Calls such a pointer from the domain.")
        yield from self.call_stub(self.types.claim(f"{signature.name}_call"), caller, pointer)

    def library_functions(self) -> Iterator[str]:
        library, count, heading = self.library, len(self.table), self.types.heading
        names = "".join(f"\n      {c_string(symbol.encode())}," for symbol in self.table)
        yield f"""
typedef struct {library} {{
  sfi_module *module;
  sfi_domain *domain;
  sfi_function table[{max(count, 1)}];
}} {library};

// Uses a module and a domain that stay the caller's to free. It fails if an export is missing.
{heading(f"{library}_attach", f"{library} *library, sfi_module *module, sfi_domain *domain")}
  static const char *const names[] = {{{names}
      NULL}};
  sfi_status status = SFI_OK;
  library->module = module;
  library->domain = domain;
  for (size_t index = 0; names[index]; index++)
    SFI_THEN(status, sfi_module_function(module, names[index], &library->table[index]));
  return status;
}}

// Frees what {library}_open made, unless the domain is busy.
{heading(f"{library}_close", f"{library} *library")}
  sfi_status status = sfi_domain_free(library->domain);
  if (status != SFI_OK) return status;
  sfi_module_free(library->module);
  library->module = NULL;
  library->domain = NULL;
  return SFI_OK;
}}

// Starts the module that the library has been given, unless `status` is a failure.
static inline sfi_status {library}_start({library} *library, sfi_status status, const sfi_config *config) {{
  SFI_THEN(status, {library}_attach(library, library->module, NULL));
  SFI_THEN(status, sfi_domain_new(library->module, config, &library->domain));
  if (status != SFI_OK) {library}_close(library);
  return status;
}}

// Verifies the module, and starts it in a new domain. `config` may be null.
{heading(f"{library}_open", f"{library} *library, const char *path, const sfi_config *config")}
  memset(library, 0, sizeof *library);
  return {library}_start(library, sfi_module_open(path, SFI_PROTECT_ALL, &library->module), config);
}}

// The same for a module in memory.
{heading(f"{library}_from_bytes", f"{library} *library, const void *bytes, size_t size, const sfi_config *config")}
  memset(library, 0, sizeof *library);
  sfi_status status = sfi_module_from_bytes("{self.prefix}.sfi", bytes, size, SFI_PROTECT_ALL, &library->module);
  return {library}_start(library, status, config);
}}

// How the functions pass between domains. The caller frees it.
{heading(f"{library}_describe", "sfi_description **description")}
  static const char text[] ={common.c_links(self.interface)};
  return sfi_description_parse(text, sizeof text - 1, description);
}}

// Makes a target through which another domain calls the function `name`.
{heading(f"{library}_link", f"const {library} *library, const char *name, sfi_target **target")}
  sfi_description *description = NULL;
  sfi_status status = {library}_describe(&description);
  SFI_THEN(status, sfi_description_link(description, library->domain, name, target));
  sfi_description_free(description);
  return status;
}}

// Binds each import of `caller` that is one of the library's functions.
{heading(f"{library}_link_all", f"const {library} *library, const sfi_module *caller, sfi_config *config")}
  sfi_description *description = NULL;
  sfi_status status = {library}_describe(&description);
  SFI_THEN(status, sfi_description_link_all(description, library->domain, caller, config));
  sfi_description_free(description);
  return status;
}}"""

    def lines(self) -> Iterator[str]:
        interface, names = self.interface, iter(self.names)
        guard = f"SFI_GENERATED_{self.prefix}_H"
        yield f"// Stubs for {self.prefix}, generated by sfi-stubs. Do not edit."
        yield "// Every result is the domain's to choose: check it before you rely on it."
        yield f'#ifndef {guard}\n#define {guard}\n\n#include <assert.h>\n\n#include "sfi_stubs.h"\n'
        yield from self.types.definitions()
        yield from self.library_functions()
        yield from self.types.accessors(self.library)
        for function in interface.functions:
            yield from self.call_stub(next(names), _form(function, is_copying=False))
        for signature in common.callbacks(interface):
            yield from self.return_stub(signature)
        for each in interface.variables:
            pointer = self.types.pointers[each.type]
            yield f"\n// Finds the variable {each.name}."
            yield self.types.heading(
                next(names), f"const {self.library} *library, {pointer} *found"
            )
            yield f"  return sfi_variable(library->domain, {c_string(each.symbol.encode())}, &found->address);\n}}"
        for function in interface.functions:
            if any(each.transfer.shipped for each in function.signature.parameters):
                name = self.types.claim(f"{function.name}_copying")
                yield from self.call_stub(name, _form(function, is_copying=True))
        yield from self.types.try_forms()
        yield ""
        for constant in interface.constants:
            if isinstance(constant.value, bytes):
                value = c_string(constant.value)
            elif isinstance(constant.type, Pointer):
                value = f"(({self.types.declare(constant.type)}){{{c_number(constant.type, constant.value)}}})"
            else:
                value = f"(({self.types.declare(constant.type)}){c_number(constant.type, constant.value)})"
            yield f"#define {next(names)} {value}"
        yield ""
        yield from common.left_out(interface)
        yield "\n#endif"


def files(interface: Interface, name: str) -> dict[str, str]:
    header = "\n".join(_Printer(interface, name).lines()) + "\n"
    return {f"{name}_stubs.h": header} | common.support("sfi_abi.h", "sfi_stubs.h")
