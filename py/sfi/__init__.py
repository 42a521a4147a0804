"""Run verified modules in fault domains, inside this process."""

from sfi._domain import Domain, run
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
    PoolFull,
    Rejected,
    StubError,
    Timeout,
    TooDeep,
    TooManyThreads,
)
from sfi._load import load, package
from sfi._native import Crossing, Module, Syscall, __version__, claim_signals
from sfi._pool import Pool
from sfi._region import Region
from sfi._targets import Arguments, Description, General, Link, Results, constant, with_constant

__all__ = [
    "Arguments",
    "BadRange",
    "Busy",
    "Cancelled",
    "Crossing",
    "Description",
    "Domain",
    "Error",
    "Fault",
    "Frame",
    "General",
    "Link",
    "Module",
    "NeedsReset",
    "NotFound",
    "OutOfMemory",
    "Pool",
    "PoolFull",
    "Region",
    "Rejected",
    "Results",
    "StubError",
    "Syscall",
    "Timeout",
    "TooDeep",
    "TooManyThreads",
    "__version__",
    "claim_signals",
    "constant",
    "load",
    "package",
    "run",
    "with_constant",
]
