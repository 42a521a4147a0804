"""`sfi.load`. The work is in `sfi.stubs`, which is imported only when it is needed."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sfi._forks import postponing_forks

if TYPE_CHECKING:
    from _typeshed import StrPath


def _as_input(path: str) -> list[str]:
    """As with ctypes, a shared object may go by its name alone."""
    if not re.fullmatch(r"[^/]+\.so(\.[^/]*)?", path) or Path(path).exists():
        return [path]
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    found = (each for folder in folders if (each := Path(folder, path)).is_file())
    return [str(next(found, f"-l:{path}"))]


def _is_c(header: StrPath) -> bool:
    """Whether it is the text of a header, and not its name."""
    looks_like_c = isinstance(header, str) and re.search(r"[;\n]|^\s*#|\)\s*$", header)
    return bool(looks_like_c) and not os.path.exists(header)  # noqa: PTH110


def load(
    *inputs: StrPath,
    header: StrPath | Sequence[StrPath] = (),
    declarations: str | None = None,
    flags: str | Sequence[str] = (),
    marshalling: StrPath | None = None,
    exports: Sequence[str] = (),
    mode: Literal["sandbox", "match"] = "sandbox",
    protect: Literal["all", "writes"] = "all",
    threads: bool = False,
    instrument: bool = False,
    profile: StrPath | Sequence[StrPath] = (),
    **options: Any,
) -> Any:
    """Put a library in a new domain. The header's functions and constants are its attributes.

    inputs: objects, archives, shared objects, `-l` and `-L` options, or one module. A string that
        starts with `-` may hold several. A name such as "libz.so.1" is searched for.
    header: paths, or names to search for. With none, the inputs' DWARF is read.
    declarations: C, in place of a header or after it. It knows `size_t`, `ssize_t`, `wchar_t`,
        `bool`, `FILE` and the types of stdint.h.
    flags: `-I` and `-D` options for the headers.
    marshalling: a TOML file of directions, lengths and ownership.
    exports: symbols to export besides the header's own, such as `fopen`.
    threads: lets the library start threads, and several of the host's be inside it at once.
    instrument: makes it count what it runs, for `library.sfi.domain.save_profile(path)`.
    profile: files saved that way, by which to lay the library out.
    options: those of `Domain`.
    """
    with postponing_forks():
        from sfi.stubs.load import load
        from sfi.stubs.request import Declarations, Request

    words = []
    for each in inputs:
        is_option = isinstance(each, str) and each.startswith("-")
        words += shlex.split(os.fspath(each)) if is_option else _as_input(os.fspath(each))
    given = [header] if isinstance(header, str | os.PathLike) else header
    headers = [Declarations(str(each)) if _is_c(each) else os.fspath(each) for each in given]
    if isinstance(declarations, str):
        headers.append(Declarations(declarations))
    elif declarations is not None:
        raise TypeError("`declarations` must be a str of C; for a file, use `header`")
    profiles = [profile] if isinstance(profile, str | os.PathLike) else profile
    request = Request(
        inputs=words,
        headers=headers,
        flags=shlex.split(flags) if isinstance(flags, str) else list(flags),
        marshalling=None if marshalling is None else os.fspath(marshalling),
        exports=list(exports),
        imports=sorted(options.get("imports") or ()),
        mode=mode,
        protect=protect,
        threads=threads,
        instrument=instrument,
        profiles=[str(Path(each).absolute()) for each in profiles],
    )
    return load(request, options)
