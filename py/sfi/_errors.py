"""The exceptions that the native module raises."""

from collections.abc import Sequence
from typing import NamedTuple


class Frame(NamedTuple):
    """One line of a backtrace. Its text came from the module, and is already escaped."""

    address: int
    """In the module, as objdump shows it."""
    function: str | None
    offset: int | None
    file: str | None
    line: int | None


class Error(Exception):
    """The base of this package's exceptions."""


class StubError(Error):
    """A library could not be linked, or its header or marshalling file could not be used."""


class Rejected(Error):
    """The verifier refused the file."""

    violations: Sequence[str] = ()


class Fault(Error):
    """The domain stopped before the call returned, and refuses calls until it is reset."""

    domain: str | None = None
    """The name of the domain that stopped, which may be one that the call went on to."""
    kind: str = "fault"
    """Such as "wild access", "stack overflow", "division by zero", "abort" or "exit"."""
    access: str | None = None
    """One of "read", "write" and "execute"."""
    address: int | None = None
    signal: int | None = None
    """What would have ended a process."""
    exit_status: int | None = None
    backtrace: Sequence[Frame] = ()
    """Innermost first."""


class Timeout(Fault):
    """The time limit ran out."""


class Cancelled(Fault):
    """Another thread cancelled the call."""


class NeedsReset(Fault):
    """An earlier call did not return."""

    kind = "needs reset"


class Busy(Error):
    """Another call is in the domain."""


class PoolFull(Error):
    """All of the pool's domains are leased."""


class TooManyThreads(Error):
    """The domain is at its limit, so this thread cannot enter it."""


class TooDeep(Error, RecursionError):
    """Calls in and out of domains have used up the thread's stack."""


class NotFound(Error, LookupError):
    """The module has no such export, or the host gave nothing for one of its imports."""


class BadRange(Error, ValueError):
    """A range of addresses is not all memory of the domain that allows the access."""


class OutOfMemory(Error, MemoryError):
    """The module's `malloc` failed."""


class labelled:
    """Starts the message of an error about a value with what that value is for."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, (TypeError, ValueError, OverflowError)):
            error.args = (f"{self._label}: {error}",)
