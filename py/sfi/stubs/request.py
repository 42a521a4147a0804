"""What `sfi.load` is asked to build, and the names of the files that result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MODULE, STUBS = "library.sfi", "library_stubs.py"
CODE = "library_stubs.code"
"""The stubs, compiled. Python would use a file of its own in `__pycache__` without checking it."""


@dataclass(frozen=True)
class Declarations:
    """A header that is given as a string."""

    text: str


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    headers: Sequence[str | Declarations]
    flags: Sequence[str]
    marshalling: str | Literal[False] | None
    """With None, the files that come with sfi serve."""
    exports: Sequence[str]
    imports: Sequence[str]
    mode: str
    protect: Literal["all", "writes"]
    threads: bool
    instrument: bool = False
    profiles: Sequence[str] = ()

    @property
    def is_module(self) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].endswith(".sfi")
