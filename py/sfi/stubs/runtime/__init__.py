"""What generated Python stubs run on."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from sfi._native import Member
from sfi.stubs.runtime.callbacks import Callback, Rest
from sfi.stubs.runtime.library import Global, Library, NotExported, mark_missing, require_version
from sfi.stubs.runtime.numbers import LongDouble
from sfi.stubs.runtime.session import Session
from sfi.stubs.runtime.values import Pointer, Struct, define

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
