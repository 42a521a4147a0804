"""A library's headers, as an interface."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from clang.cindex import Cursor, TranslationUnit

from sfi._errors import StubError
from sfi.stubs.model import Constant, Function, Interface, Variable
from sfi.stubs.readers import macros
from sfi.stubs.readers.clang_library import is_kind, kind_of
from sfi.stubs.readers.clang_source import MAIN, Error, Headers, errors, in_main
from sfi.stubs.readers.clang_types import Types, is_const
from sfi.stubs.readers.cxx import CxxError
from sfi.stubs.readers.macro_types import field_names
from sfi.stubs.text import is_identifier

# What the C and POSIX headers declare is not the library's, unless the user names them.
_STANDARD = """aio alloca assert byteswap complex cpuid ctype dirent dlfcn endian errno fcntl features
fenv float fnmatch glob grp iconv inttypes iso646 langinfo libgen libintl limits locale malloc math
memory netdb poll pthread pwd regex sched search semaphore setjmp signal spawn stdalign stdarg
stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings syslog termios tgmath threads
time uchar ucontext unistd utime wchar wctype"""
_STANDARD_NAMES = {f"{name}.h" for name in _STANDARD.split()}
_OFTEN_ASSUMED = ("stddef.h", "stdint.h", "stdio.h")
# These leave out stdio.h's functions, which a string may declare in its own way.
_ASSUMED_BY_STRINGS = ("stddef.h", "stdint.h", "sys/types.h", "bits/types/FILE.h")
_STANDARD_FOLDERS = ("sys/", "arpa/", "net/", "netinet/", "linux/", "asm/")


@dataclass
class Declared:
    """All that the headers declare, whether a module has it or not."""

    headers: Headers
    interface: Interface = field(default_factory=Interface)
    own: set[str] = field(default_factory=set)
    """The symbols of the library's own headers."""
    glue: dict[str, macros.Glue] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    includes: dict[str, list[str]] = field(default_factory=dict)
    """What each file includes, other than standard headers."""
    symbols_in: dict[str, set[str]] = field(default_factory=dict)
    """For each of the library's own headers."""

    def names(self, header: str) -> bool:
        """Whether the user has given a header that `#include` spells in this way."""
        return any(each.endswith(f"/{header}") for each in self.includes.get(MAIN, ()))

    def symbols_from(self, header: str) -> set[str]:
        """Those in a header and in what it includes. There are none if it was not read."""
        found = [it for it in _reached(self.includes, [MAIN]) if it.endswith(f"/{header}")]
        files = {*found, *_reached(self.includes, found)}
        return {symbol for file in files for symbol in self.symbols_in.get(file, ())}


def _includes(cursors: list[Cursor]) -> dict[str, list[str]]:
    edges: dict[str, list[str]] = {}
    for cursor in cursors:
        if is_kind(cursor, "INCLUSION_DIRECTIVE") and cursor.location.file is not None:
            name = cursor.spelling
            is_standard = name in _STANDARD_NAMES or name.startswith(_STANDARD_FOLDERS)
            if in_main(cursor.location) or not is_standard:
                edges.setdefault(cursor.location.file.name, []).append(
                    cursor.get_included_file().name
                )
    return edges


def _reached(includes: dict[str, list[str]], starts: list[str]) -> set[str]:
    found, pending, edges = set(), [*starts], dict(includes)
    while pending:
        included = edges.pop(pending.pop(), [])
        found.update(included)
        pending += included
    return found


def _declaration(cursor: Cursor) -> str:
    def declare(type: str, name: str) -> str:
        return f"{type}{'' if type.endswith('*') else ' '}{name}".strip()

    parameters = [declare(each.type.spelling, each.spelling) for each in cursor.get_arguments()]
    if kind_of(cursor.type) == "FUNCTIONPROTO" and cursor.type.is_function_variadic():
        parameters.append("...")
    return declare(cursor.result_type.spelling, f"{cursor.spelling}({', '.join(parameters)})")


def _enumerators(cursor: Cursor, types: Types) -> list[Constant]:
    if is_kind(cursor, "STRUCT_DECL", "UNION_DECL"):
        return [found for each in cursor.get_children() for found in _enumerators(each, types)]
    if not is_kind(cursor, "ENUM_DECL"):
        return []
    type = types.convert(cursor.enum_type)
    named = [each for each in cursor.get_children() if is_kind(each, "ENUM_CONSTANT_DECL")]
    return [Constant(each.spelling, type, each.enum_value) for each in named]


def _is_cxx(headers: Headers, error: Error) -> bool:
    """Whether reading the headers as C++ does away with this error."""
    left = [each.text for each in errors(headers.parse(flags=["-xc++", "-std=gnu++20"]))]
    return not left or (error.text.endswith("file not found") and error.text not in left)


def _refusal(headers: Headers, error: Error) -> StubError:
    if error.file in (None, MAIN):
        name, line = headers.names[min(error.line, len(headers.names)) - 1], ""
    else:
        name, line = str(error.file), f":{error.line}"
    is_string, hint = name in headers.strings, ""
    said = f"{headers.shown(name)}{line}: {error.text}"
    if _is_cxx(headers, error):
        return CxxError(f"{said}; this is C++, and headers are read as C")
    if error.text.startswith("unknown type name"):
        hint = "; define it first" if is_string else "; name the header that defines it first"
    elif error.text.endswith("file not found"):
        hint = "; install its development package, or name its folder with -I"
    elif is_string and re.search(rb"(?<![,\s])\s*\.\.\.", Path(name).read_bytes()):
        hint = "; only `, ...` is C, so for an opaque type write `typedef struct name name;`"
    return StubError(said + hint)


def _readings(headers: Headers) -> Iterator[Headers]:
    """As they are, with the standard headers that they may need, and as C23."""
    usual = _ASSUMED_BY_STRINGS if headers.strings else _OFTEN_ASSUMED
    yield headers
    # A library may have its own `bool`.
    yield replace(headers, assumed=usual)
    yield replace(headers, assumed=(*usual, "stdbool.h"))
    yield replace(headers, assumed=(*usual, "stdbool.h"), flags=["-std=gnu2x", *headers.flags])


def _parse(given: Headers) -> tuple[Headers, TranslationUnit]:
    failures = []
    for headers in _readings(given):
        if not (found := errors(unit := headers.parse())):
            return headers, unit
        failures.append((headers, found))
    headers, found = min(reversed(failures), key=lambda failure: len(failure[1]))
    raise _refusal(headers, found[0])


def read_headers(headers: Headers, wanted: set[str], macro_types: dict[str, str]) -> Declared:
    """Reads the library's own declarations, and the standard ones whose symbols are `wanted`."""
    headers, unit = _parse(headers)
    cursors = list(unit.cursor.get_children())
    types, found = Types(), Declared(headers, includes=_includes(cursors))
    own_files = _reached(found.includes, [MAIN])
    found.files = sorted({Path(each.include.name).resolve() for each in unit.get_includes()})
    functions: dict[str, Function] = {}
    variables: dict[str, Variable] = {}
    constants: dict[str, Constant] = {}
    defined: dict[str, Cursor] = {}
    inline: dict[str, Cursor] = {}
    structs: dict[str, set[str]] = {}

    for cursor in cursors:
        file = cursor.location.file
        is_own = file is not None and file.name in own_files
        if is_kind(cursor, "FUNCTION_DECL", "VAR_DECL"):
            name, symbol = cursor.spelling, cursor.mangled_name
            if not (is_own or symbol in wanted) or not is_identifier(name):
                continue
            is_function = is_kind(cursor, "FUNCTION_DECL")
            if cursor.linkage.name != "EXTERNAL":
                if is_function and cursor.is_definition():
                    inline[name] = cursor
                elif is_const(cursor.type) and (
                    constant := macros.as_constant(name, cursor, types)
                ):
                    constants[name] = constant
                continue
            if is_function:
                functions[name] = Function(
                    name, symbol, types.function(cursor), _declaration(cursor)
                )
            elif cursor.tls_kind.name == "NONE":
                type = types.convert(cursor.type, cursor, name)
                variables[name] = Variable(name, symbol, type, is_const(cursor.type))
            else:
                found.interface.left_out[name] = "it is thread-local"
                continue
            if is_own:
                found.own.add(symbol)
                found.symbols_in.setdefault(file.name, set()).add(symbol)
        elif not is_own:
            continue
        elif is_kind(cursor, "MACRO_DEFINITION"):
            defined[cursor.spelling] = cursor
        elif is_kind(cursor, "TYPEDEF_DECL"):
            found.interface.typedefs[cursor.spelling] = types.convert(cursor.type)
        else:
            constants |= {each.name: each for each in _enumerators(cursor, types)}
            if is_kind(cursor, "STRUCT_DECL", "UNION_DECL") and is_identifier(cursor.spelling):
                found.interface.typedefs.setdefault(cursor.spelling, types.convert(cursor.type))
                structs.setdefault(cursor.type.spelling, set()).update(field_names(cursor))

    expanded = macros.expand(
        headers, types, defined, [*inline.values()], functions, macro_types, structs, variables
    )
    functions |= {each.name: each for each in expanded.functions}
    constants |= {each.name: each for each in expanded.constants}
    found.glue = expanded.glue
    found.interface.macros = {each.name for each in expanded.functions}
    found.interface.left_out |= expanded.left_out
    found.interface.functions = list(functions.values())
    found.interface.variables = list(variables.values())
    found.interface.constants = [each for each in constants.values() if is_identifier(each.name)]
    return found


def glue_source(declared: Declared, available: set[str]) -> tuple[str, list[str]]:
    """The glue that refers to nothing but `available` symbols, and the symbols that it defines."""
    usable = {name: each for name, each in declared.glue.items() if each.needs <= available}
    lines = ["/* Generated by sfi-stubs. Compile this, and link it into the module. */"]
    lines += [f"#include <{name}>" for name in declared.headers.assumed]
    lines += [*declared.headers.includes(), ""]
    # A header may give gcc other macros than it gave Clang.
    numbered = list(enumerate(usable, len(lines) + 1))
    source = "\n".join([*lines, *(each.source for each in usable.values()), ""])
    check = [
        "gcc",
        "-xc",
        "-fsyntax-only",
        "-ftrack-macro-expansion=0",
        *declared.headers.flags,
        "-",
    ]
    check += ["-Werror=implicit-function-declaration", "-Werror=int-conversion"]
    report = subprocess.run(
        check, input=os.fsencode(source), capture_output=True, check=False
    ).stderr
    failed = {int(line) for line in re.findall(rb"^<stdin>:(\d+):", report, re.MULTILINE)}
    symbols = [name for line, name in numbered if line not in failed]
    return "\n".join([*lines, *(usable[name].source for name in symbols), ""]), symbols
