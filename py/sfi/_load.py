"""`sfi.load`. The work is in `sfi_stubs`, which is imported only when it is needed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from _typeshed import StrPath


def load(
    *inputs: StrPath,
    header: StrPath | Sequence[StrPath] = (),
    flags: str | Sequence[str] = (),
    marshalling: StrPath | None = None,
    exports: Sequence[str] = (),
    mode: Literal["sandbox", "match"] = "sandbox",
    protect: Literal["all", "writes"] = "all",
    threads: bool = False,
    **options: Any,
) -> Any:
    """Put a library in a new domain. The header's functions and constants are its attributes.

    inputs: objects, archives, `-l` and `-L` options, or one module. A string that starts with `-`
        may hold several.
    header: paths, or names to search for. With none, the inputs' DWARF is read.
    flags: `-I` and `-D` options for the headers.
    marshalling: a TOML file of directions, lengths and ownership.
    exports: symbols to export besides the header's own, such as `fopen`.
    threads: lets the library start threads, and several of the host's be inside it at once.
    options: those of `Domain`.
    """
    from sfi_stubs.load import Request, load

    words = []
    for each in inputs:
        is_option = isinstance(each, str) and each.startswith("-")
        words += shlex.split(os.fspath(each)) if is_option else [os.fspath(each)]
    headers = [header] if isinstance(header, str | os.PathLike) else header
    request = Request(
        inputs=words,
        headers=[os.fspath(each) for each in headers],
        flags=shlex.split(flags) if isinstance(flags, str) else list(flags),
        marshalling=None if marshalling is None else os.fspath(marshalling),
        exports=list(exports),
        imports=sorted(options.get("imports") or ()),
        mode=mode,
        protect=protect,
        threads=threads,
    )
    return load(request, options)
