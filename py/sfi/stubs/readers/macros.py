"""Macros and inline functions, which no module exports.

Clang expands each macro in a line of its own. One that is a constant, another name for a function,
or a call with constants for some arguments, needs nothing in the module. The rest need *glue*: a C
function that wraps it, which is compiled and linked into the module.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from clang.cindex import Cursor

from sfi.stubs.model import GLUE_PREFIX, STRING, Constant, Float, Function, Int, Pointer
from sfi.stubs.readers.clang_library import is_kind, kind_of
from sfi.stubs.readers.clang_source import Headers, evaluate, unwrapped
from sfi.stubs.readers.clang_types import Types
from sfi.stubs.readers.macro_sizes import in_steps, too_large
from sfi.stubs.readers.macro_types import LENIENT, UNTYPED, Macro, bodies, infer
from sfi.stubs.text import is_identifier

_PROBE = "sfi_probe_"
_PARAMETER = "sfi_"
_CHANGES = {"++", "--", "=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_STRICT = ["-Werror=incompatible-pointer-types", "-Werror=return-stack-address"]


@dataclass
class Glue:
    source: str
    needs: set[str]
    """The symbols that it refers to."""


@dataclass
class Expanded:
    constants: list[Constant] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    glue: dict[str, Glue] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def _evaluated(cursor: Cursor) -> Iterator[Cursor]:
    """The parts of an expression, but for those under `sizeof` or in a type."""
    pending = [cursor]
    while pending:
        yield (cursor := pending.pop())
        if not is_kind(cursor, "CXX_UNARY_EXPR", "STRUCT_DECL", "UNION_DECL"):
            pending += cursor.get_children()


def _referenced(cursor: Cursor, kind: str) -> Cursor | None:
    if is_kind(cursor, "DECL_REF_EXPR") and is_kind(cursor.referenced, kind):
        return cast(Cursor, cursor.referenced)
    return None


def _needs(definition: Cursor, known: Mapping[str, set[str]]) -> set[str]:
    """`known` has the answers for some inline functions, by USR."""
    symbols: set[str] = set()
    seen, pending = set(), [definition]
    while pending:
        for part in _evaluated(pending.pop()):
            used = _referenced(part, "FUNCTION_DECL") or _referenced(part, "VAR_DECL")
            if used is None or used.get_usr() in seen or used.spelling.startswith("__builtin"):
                continue
            seen.add(used.get_usr())
            if used.get_usr() in known:
                symbols |= known[used.get_usr()]
            elif (body := used.get_definition()) is not None and used.linkage.name != "EXTERNAL":
                pending.append(body)
            elif used.linkage.name == "EXTERNAL":
                symbols.add(used.mangled_name)
    return symbols


def _as_call(
    name: str, given: list[str], body: Cursor, known: Mapping[str, Function]
) -> Function | None:
    call = unwrapped(body)
    if not is_kind(call, "CALL_EXPR") or call.type.get_canonical() != body.type.get_canonical():
        return None
    callee = _referenced(unwrapped(next(call.get_children())), "FUNCTION_DECL")
    target = known.get(callee.spelling) if callee is not None else None
    if target is None or target.signature.variadic:
        return None
    parameters, positions = list(target.signature.parameters), {}
    for index, argument in enumerate(call.get_arguments()):
        inner = unwrapped(argument)
        is_cast = is_kind(inner, "CSTYLE_CAST_EXPR")
        if is_cast and inner.type.get_canonical() == argument.type.get_canonical():
            inner = unwrapped(list(inner.get_children())[-1])
        passed = _referenced(inner, "PARM_DECL")
        if passed is not None and passed.spelling not in positions:
            positions[passed.spelling] = index
        elif passed is None and (value := evaluate(argument)) is not None:
            parameters[index] = replace(parameters[index], fixed=value)
        else:
            return None
    if len(positions) != len(given):
        return None
    signature = replace(target.signature, parameters=parameters)
    order = [positions[each] for each in given]
    return Function(
        name, target.symbol, signature, f"A macro that calls {target.declaration}", order
    )


def _specifier(type: str) -> str:
    """A spelling that a name can follow."""
    return f"__typeof__({type})" if set(type) & set("([") else type


def _wrapper(name: str, result: str, parameters: Mapping[str, str], callee: str) -> str:
    declared = ", ".join(f"{_specifier(type)} {each}" for each, type in parameters.items())
    call = f"{'' if result == 'void' else 'return '}{callee}({', '.join(parameters)});"
    return f"{_specifier(result)} {GLUE_PREFIX}{name}({declared or 'void'}) {{ {call} }}"


def _macro_wrapper(name: str, probe: Cursor, body: Cursor, is_typed: bool) -> str | None:
    types = {each.spelling: each.type.spelling for each in probe.get_arguments()}
    parts = list(_evaluated(body))
    used = {it.spelling for each in parts if (it := _referenced(each, "PARM_DECL"))}
    untyped = set() if is_typed else {each for each, type in types.items() if type == UNTYPED}
    for call in (each for each in parts if is_kind(each, "CALL_EXPR")):
        for argument in call.get_arguments():
            passed = _referenced(unwrapped(argument), "PARM_DECL")
            if passed is not None and passed.spelling in untyped:
                untyped.remove(passed.spelling)
                types[passed.spelling] = argument.type.spelling
    is_floating = any(kind_of(each.type).endswith(("FLOAT", "DOUBLE")) for each in parts)
    if not is_typed and (used != set(types) or (untyped and is_floating)):
        return None
    result = "const char *" if is_kind(unwrapped(body), "STRING_LITERAL") else body.type.spelling
    return _wrapper(
        name, "void" if kind_of(body.type.get_canonical()) == "VOID" else result, types, name
    )


def _probes(macros: Mapping[str, Macro], known: Mapping[str, list[str]]) -> Iterator[str]:
    for name, macro in macros.items():
        if not macro.is_expression:
            continue
        if macro.parameters is None:
            yield f"static const __auto_type {_PROBE}{name} = ({name});"
            continue
        names = [_PARAMETER + each for each in macro.parameters]
        types = known.get(name, [UNTYPED] * len(names))
        if len(types) == len(names):
            parameters = ", ".join(
                f"{_specifier(type)} {each}" for type, each in zip(types, names, strict=True)
            )
            yield f"void {_PROBE}{name}({parameters or 'void'}) {{ ({name}({', '.join(names)})); }}"


def _value_wrappers(
    headers: Headers, macros: Mapping[str, Macro], taken: set[str]
) -> dict[str, str]:
    """For the macros that stand for a variable, its address, or what a function gives."""
    lines = [
        f"void {_PROBE}{name}(void) {{ ({name}); }}"
        for name, macro in macros.items()
        if macro.parameters is None
        and macro.is_expression
        and name not in taken
        and not any(_CHANGES.intersection(body) for body in bodies(name, macros))
    ]
    wrappers = {}
    for probe in headers.probe(lines, ["-fno-spell-checking"]):
        name = probe.spelling.removeprefix(_PROBE)
        blocks = list(probe.get_children()) if name in macros else []
        if not blocks or (body := next(blocks[-1].get_children(), None)) is None:
            continue
        if (
            any(_referenced(it, "VAR_DECL") or is_kind(it, "CALL_EXPR") for it in _evaluated(body))
            # A copy of a struct would lose what is written to it.
            and kind_of(body.type.get_canonical()) not in ("RECORD", "VOID")
        ):
            result = _specifier(body.type.spelling)
            wrappers[name] = f"{result} {GLUE_PREFIX}{name}(void) {{ return {name}; }}"
    return wrappers


def _large_constants(
    headers: Headers, types: Types, macros: Mapping[str, Macro], wanted: set[str]
) -> Iterator[Constant]:
    """Computes numbers that are too long to expand, by putting variables in place of their parts."""
    lines = []
    for name, is_named in in_steps(macros) if wanted else ():
        if is_named or name in wanted:
            lines.append(f"static const __typeof__(({name})) {_PROBE}{name} = ({name});")
        if is_named:
            lines += [f"#undef {name}", f"#define {name} ({_PROBE}{name})"]
    for probe in headers.probe(lines, LENIENT):
        name = probe.spelling.removeprefix(_PROBE)
        constant = as_constant(name, probe, types) if name in wanted else None
        # A string may have been made from the spelling of a part.
        if constant and not isinstance(constant.value, bytes):
            yield constant


def expand(
    headers: Headers,
    types: Types,
    definitions: Mapping[str, Cursor],
    inline: Sequence[Cursor],
    known: Mapping[str, Function],
    declared: Mapping[str, str],
    structs: Mapping[str, set[str]],
    variables: Iterable[str],
) -> Expanded:
    """`declared` has the types of some macros' parameters, separated by commas."""
    found, wrappers = Expanded(), {}
    every = {name: Macro.read(each) for name, each in definitions.items()}
    # Other names are the implementation's, and often stand in for one compiler's built-ins.
    public = [name for name in every if is_identifier(name) and not name.startswith("__")]
    large = too_large(every).intersection(public)
    macros = {name: every[name] for name in public if name not in large}
    typed = infer(headers, macros, structs) | {name: it.split(",") for name, it in declared.items()}
    for probe in headers.probe(list(_probes(macros, typed)), LENIENT):
        name = probe.spelling.removeprefix(_PROBE)
        children = list(probe.get_children())
        if name == probe.spelling or not children:
            continue
        if is_kind(probe, "FUNCTION_DECL"):
            body = next(children[-1].get_children(), None)
            given = [each.spelling for each in probe.get_arguments()]
            if body is None or name in known:
                continue
            if function := _as_call(name, given, body, known):
                found.functions.append(function)
            elif wrapper := _macro_wrapper(name, probe, body, name in declared):
                wrappers[name] = wrapper
        elif (callee := _referenced(unwrapped(children[-1]), "FUNCTION_DECL")) is not None:
            if (target := known.get(callee.spelling)) and target.name != name:
                signature = replace(target.signature, parameters=list(target.signature.parameters))
                found.functions.append(replace(target, name=name, signature=signature))
        elif constant := as_constant(name, probe, types):
            found.constants.append(constant)

    found.constants += _large_constants(headers, types, every, large)
    taken = {*known, *variables, *(each.name for each in found.functions + found.constants)}
    values = _value_wrappers(headers, macros, taken)
    wrappers |= values
    inline_needs: dict[str, set[str]] = {}
    for cursor in inline:
        inline_needs[cursor.get_usr()] = _needs(cursor, inline_needs)
        if kind_of(cursor.type) == "FUNCTIONPROTO" and not cursor.type.is_function_variadic():
            parameters = {
                _PARAMETER + each.spelling: each.type.spelling for each in cursor.get_arguments()
            }
            name = cursor.spelling
            wrappers[name] = _wrapper(name, cursor.result_type.spelling, parameters, f"({name})")
    for cursor in headers.probe(list(wrappers.values()), _STRICT):
        if (name := cursor.spelling.removeprefix(GLUE_PREFIX)) in wrappers:
            signature = types.function(cursor)
            signature.parameters = [
                replace(each, name=each.name.removeprefix(_PARAMETER))
                for each in signature.parameters
            ]
            function = Function(name, cursor.spelling, signature, f"{name}, through glue")
            found.functions.append(replace(function, is_value=name in values))
            found.glue[cursor.spelling] = Glue(wrappers[name], _needs(cursor, inline_needs))

    for name in sorted(large - taken):
        found.left_out[name] = "it is a macro whose expansion is too long or too deep"
    done = {each.name for each in found.functions} | set(known)
    for name, macro in macros.items():
        if name not in done and macro.parameters is not None:
            found.left_out[name] = (
                "it is a macro that is no expression, or whose types a marshalling file must give"
            )
    return found


def as_constant(name: str, variable: Cursor, types: Types) -> Constant | None:
    children = list(variable.get_children())
    value = evaluate(children[-1]) if children else None
    if isinstance(value, bytes):
        return Constant(name, STRING, value)
    if value is None:
        return None
    type = types.convert(variable.type, None, name)
    return Constant(name, type, value) if isinstance(type, Int | Float | Pointer) else None
