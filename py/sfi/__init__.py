"""Run verified modules in fault domains, inside this process."""

from sfi._domain import Arguments, Domain, General, Results
from sfi._errors import (
    BadRange,
    Busy,
    Cancelled,
    Error,
    Fault,
    Frame,
    NeedsReset,
    NotFound,
    OutOfMemory,
    Rejected,
    StubError,
    Timeout,
    TooDeep,
)
from sfi._load import load
from sfi._native import Module, Syscall, __version__, claim_signals

__all__ = [
    "Arguments",
    "BadRange",
    "Busy",
    "Cancelled",
    "Domain",
    "Error",
    "Fault",
    "Frame",
    "General",
    "Module",
    "NeedsReset",
    "NotFound",
    "OutOfMemory",
    "Rejected",
    "Results",
    "StubError",
    "Syscall",
    "Timeout",
    "TooDeep",
    "__version__",
    "claim_signals",
    "load",
]
