"""What libclang's Python bindings lack, or get wrong."""

import ctypes
import functools
import os
from typing import Any

from clang import cindex
from clang.cindex import Cursor


def _decoded(text: ctypes.c_char_p) -> str | None:
    raw = ctypes.cast(text, ctypes.c_char_p).value
    return None if raw is None else os.fsdecode(raw)


# C source and paths are bytes, in any encoding, and the bindings raise an error unless it is UTF-8.
cindex.c_interop_string.value = property(_decoded)  # type: ignore[assignment,method-assign]


@functools.cache
def function(name: str, result: Any, argument: Any = ctypes.c_void_p) -> Any:
    """A function of libclang that the bindings lack."""
    found = cindex.conf.lib[f"clang_{name}"]
    found.argtypes, found.restype = [argument], result
    return found


def is_function_like(macro: Cursor) -> bool:
    return bool(function("Cursor_isMacroFunctionLike", ctypes.c_uint, Cursor)(macro))


def has_attributes(declaration: Cursor) -> bool:
    """Those that a pragma implies count too."""
    return bool(function("Cursor_hasAttrs", ctypes.c_uint, Cursor)(declaration))


def kind_of(type: cindex.Type) -> str:
    """The bindings raise an error for kinds that are newer than they are."""
    try:
        return str(type.kind.name)
    except ValueError:
        return "UNKNOWN"


def is_kind(cursor: Cursor, *kinds: str) -> bool:
    try:
        return cursor.kind.name in kinds
    except ValueError:
        return False
