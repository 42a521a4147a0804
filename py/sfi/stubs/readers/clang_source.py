"""Runs libclang, and asks it the values of expressions."""

import ast
import ctypes
import functools
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from clang import cindex
from clang.cindex import Cursor, Diagnostic, TranslationUnit

from sfi._errors import StubError
from sfi.stubs.readers.clang_library import function, is_kind, kind_of

MAIN = "sfi-stubs.c"
_EVALUATED_INT, _EVALUATED_FLOAT = 1, 2


@functools.cache
def _compiler_headers() -> str:
    """libclang comes without stddef.h and its kin."""
    return os.fsdecode(subprocess.check_output(["gcc", "-print-file-name=include"])).strip()


@dataclass(frozen=True)
class Headers:
    names: Sequence[str]
    """Each is a path, or a name to look for as `#include <...>` does."""
    flags: Sequence[str] = ()
    assumed: Sequence[str] = ()
    """Standard headers that they need and do not include."""
    strings: Sequence[str] = ()
    """Those of the paths that hold declarations which the user gave as a string."""

    def shown(self, name: str) -> str:
        """What a message calls a header."""
        return "<declarations>" if name in self.strings else name

    def includes(self) -> list[str]:
        lines = []
        for name in self.names:
            path = Path(name)
            spelled = str(path.resolve()) if path.is_file() else name
            if set(spelled) & set('">\n\r') or min(spelled, default=" ") < " ":
                raise StubError(f"{name}: `#include` cannot spell this name")
            lines.append(f'#include "{spelled}"' if path.is_file() else f"#include <{spelled}>")
        return lines

    def parse(self, lines: Sequence[str] = (), flags: Sequence[str] = ()) -> TranslationUnit:
        """Parses the headers, and then `lines`."""
        text = "\n".join([*self.includes(), *lines, ""])
        given = ["-xc", "-std=gnu17", "-ferror-limit=0", "-idirafter", _compiler_headers()]
        given += [word for name in self.assumed for word in ("-include", name)]
        options = 0 if lines else TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD
        try:
            unit: TranslationUnit = cindex.Index.create().parse(
                MAIN,
                [*map(os.fsencode, (*given, *self.flags, *flags))],
                [(MAIN, os.fsencode(text))],
                options,
            )
        except cindex.TranslationUnitLoadError:
            raise StubError(
                f"{self.shown(self.names[-1])}: libclang refuses the flags {[*self.flags]}"
            ) from None
        return unit

    def probe(self, lines: Sequence[str], flags: Sequence[str]) -> Iterator[Cursor]:
        """Yields the declarations of those `lines` that have no error."""
        if not lines:
            return
        unit = self.parse(lines, flags)
        failed = {each.line for each in errors(unit) if each.file == MAIN}
        for cursor in unit.cursor.get_children():
            if in_main(cursor.location) and cursor.location.line not in failed:
                yield cursor


def in_main(location: cindex.SourceLocation) -> bool:
    return location.file is not None and location.file.name == MAIN


class Error(NamedTuple):
    """A copy, as libclang's own diagnostic dangles once its unit is freed."""

    file: str | None
    line: int
    text: str


def errors(unit: TranslationUnit) -> list[Error]:
    return [
        Error(each.location.file and each.location.file.name, each.location.line, each.spelling)
        for each in unit.diagnostics
        if each.severity >= Diagnostic.Error
    ]


def unwrapped(expression: Cursor) -> Cursor:
    """Without parentheses, implicit conversions and casts to pointers."""
    while True:
        children = list(expression.get_children())
        to_pointer = kind_of(expression.type.get_canonical()) == "POINTER"
        is_cast = is_kind(expression, "CSTYLE_CAST_EXPR") and to_pointer
        is_wrapper = is_kind(expression, "PAREN_EXPR", "UNEXPOSED_EXPR")
        if not (is_cast or (is_wrapper and len(children) == 1)):
            return expression
        expression = children[-1]


def evaluate(expression: Cursor) -> int | float | bytes | None:
    if kind_of(expression.type.get_canonical()) == "POINTER":
        expression = unwrapped(expression)
    if is_kind(expression, "STRING_LITERAL"):
        # Clang spells it as one ASCII literal, with escapes that Python shares.
        spelling = expression.spelling.removeprefix("u8")
        return bytes(ast.literal_eval(f"b{spelling}")) if spelling.startswith('"') else None
    result = function("Cursor_Evaluate", ctypes.c_void_p, Cursor)(expression)
    if not result:
        return None
    kind = function("EvalResult_getKind", ctypes.c_int)(result)
    value: int | float | None = None
    if kind == _EVALUATED_FLOAT:
        value = function("EvalResult_getAsDouble", ctypes.c_double)(result)
    elif kind == _EVALUATED_INT and expression.type.get_size() <= 8:
        if function("EvalResult_isUnsignedInt", ctypes.c_uint)(result):
            value = function("EvalResult_getAsUnsigned", ctypes.c_ulonglong)(result)
        else:
            value = function("EvalResult_getAsLongLong", ctypes.c_longlong)(result)
    function("EvalResult_dispose", None)(result)
    return value
