"""`sfi.load` and `sfi.package`. The work is in `sfi.stubs`, which is imported only when it is needed."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sfi._errors import StubError
from sfi._forks import postponing_forks

if TYPE_CHECKING:
    from _typeshed import StrPath

    from sfi.stubs.request import Request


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


@contextlib.contextmanager
def _importing_tools() -> Iterator[None]:
    try:
        with postponing_forks():
            yield
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("sfi.stubs."):
            raise
        raise StubError(
            "this is sfi-runtime, which cannot build a library. Install the whole sfi wheel, or"
            " run sfi-package where that is installed, and import the package that it writes"
        ) from None


def _request(inputs: Iterable[StrPath], imports: Iterable[str], given: dict[str, Any]) -> Request:
    """`given` has each of the named arguments of `load`."""
    with _importing_tools():
        from sfi.stubs.request import Declarations, Request

    def listed(name: str) -> list[Any]:
        return [given[name]] if isinstance(given[name], str | os.PathLike) else list(given[name])

    words = []
    for each in inputs:
        is_option = isinstance(each, str) and each.startswith("-")
        words += shlex.split(os.fspath(each)) if is_option else _as_input(os.fspath(each))
    headers = [Declarations(it) if _is_c(it) else os.fspath(it) for it in listed("header")]
    if isinstance(given["declarations"], str):
        headers.append(Declarations(given["declarations"]))
    elif given["declarations"] is not None:
        raise TypeError("`declarations` must be a str of C; for a file, use `header`")
    flags, marshalling = given["flags"], given["marshalling"]
    return Request(
        inputs=words,
        headers=headers,
        flags=shlex.split(flags) if isinstance(flags, str) else list(flags),
        marshalling=marshalling if marshalling in (None, False) else os.fspath(marshalling),
        exports=listed("exports"),
        imports=[imports] if isinstance(imports, str) else sorted(imports),
        mode=given["mode"],
        protect=given["protect"],
        threads=given["threads"],
        instrument=given["instrument"],
        profiles=[str(Path(each).absolute()) for each in listed("profile")],
    )


def load(
    *inputs: StrPath,
    header: StrPath | Sequence[StrPath] = (),
    declarations: str | None = None,
    flags: str | Sequence[str] = (),
    marshalling: StrPath | Literal[False] | None = None,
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
    marshalling: a TOML file of directions, lengths and ownership. By default, any that comes with
        sfi for the library adds its checks, and describes it for links. False asks for none.
    exports: symbols to export besides the header's own, such as `fopen`.
    threads: lets the library start threads, and several of the host's be inside it at once.
    instrument: makes it count what it runs, for `library.sfi.domain.save_profile(path)`.
    profile: files saved that way, by which to lay the library out.
    options: those of `Domain`.
    """
    request = _request(inputs, options.get("imports") or (), locals())
    with _importing_tools():
        from sfi.stubs.load import load

    return load(request, options)


def package(*inputs: StrPath, output: StrPath, imports: Iterable[str] = (), **given: Any) -> None:
    """Write what `load` builds as a Python package, which needs only sfi-runtime to run.

    output: the package's folder. Its last part is the name to import.
    imports: the names of the functions that the host will supply.
    given: the other arguments of `load`. Those of `Domain` go to the package's own `load`.
    """
    defaults = load.__kwdefaults__ or {}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(
            f"`{min(unknown)}` is not an argument of sfi.package. Give the options of a domain"
            " to the package's own `load`"
        )
    request = _request(inputs, imports, defaults | given)
    with _importing_tools():
        from sfi.stubs.package import write_package

    write_package(request, Path(output))
