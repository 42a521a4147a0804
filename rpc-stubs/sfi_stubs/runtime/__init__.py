"""What generated Python stubs run on."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from sfi_stubs.runtime.callbacks import Callback, Rest
from sfi_stubs.runtime.library import Global, Library, NotExported, mark_missing, require_version
from sfi_stubs.runtime.numbers import LongDouble
from sfi_stubs.runtime.session import Session
from sfi_stubs.runtime.values import Member, Pointer, Struct, define

Data: TypeAlias = Any
"""None, a pointer, a struct, a string, a list, or any buffer."""
Fields: TypeAlias = Mapping[str, object]

__all__ = [
    "Callback",
    "Data",
    "Fields",
    "Global",
    "Library",
    "LongDouble",
    "Member",
    "NotExported",
    "Pointer",
    "Rest",
    "Session",
    "Struct",
    "define",
    "mark_missing",
    "require_version",
]
