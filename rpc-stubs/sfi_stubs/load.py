"""`sfi.load`: links a library, makes its stubs, and keeps both for next time."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi import Module

if TYPE_CHECKING:
    from typing import Literal

    from sfi_stubs.runtime import Library

CACHE_VERSION = 1
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")
_HOUR = 3600 * 10**9
MODULE, STUBS, RECEIPT = "library.sfi", "library_stubs.py", "receipt.json"


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    headers: Sequence[str]
    flags: Sequence[str]
    marshalling: str | None
    exports: Sequence[str]
    imports: Sequence[str]
    mode: str
    protect: Literal["all", "writes"]
    threads: bool

    @property
    def is_module(self) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].endswith(".sfi")


def _cache() -> Path:
    if folder := os.environ.get("SFI_CACHE_DIR"):
        return Path(folder) / "stubs"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sfi" / "stubs"


def _stamp(path: str) -> list[int] | None:
    try:
        found = Path(path).stat()
    except OSError:
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _key(request: Request) -> str:
    words = [*request.inputs, *request.headers, *request.flags, request.marshalling or ""]
    folders = [word[2:] for word in words if word.startswith(("-I", "-L"))]
    is_relative = any(it and not os.path.isabs(it) and _stamp(it) for it in words + folders)  # noqa: PTH117
    searched = [*map(os.environ.get, _SEARCH_PATHS)]
    described = repr((CACHE_VERSION, request, is_relative and Path.cwd(), searched, __file__))
    return hashlib.sha256(described.encode(errors="surrogatepass")).hexdigest()[:32]


def _current(receipt: Path) -> Path | None:
    """The folder that the receipt names, if no file that it was made from has changed."""
    try:
        content = json.loads(receipt.read_text())
        folder = receipt.parent / content["folder"]
        is_whole = all((folder / name).exists() for name in (MODULE, STUBS))
        is_fresh = all(_stamp(path) == stamp for path, stamp in content["sources"].items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return folder if is_whole and is_fresh else None


@contextlib.contextmanager
def _in_use(entry: Path) -> Iterator[None]:
    """`sfi-cache` removes the entries that were used longest ago, but none that is locked."""
    while True:
        entry.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(entry, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                with contextlib.suppress(OSError):
                    os.utime(descriptor)
                yield
                return
        finally:
            os.close(descriptor)


def _built(request: Request, entry: Path) -> Path:
    if folder := _current(entry / RECEIPT):
        return folder
    # The tools take longer to import than a cached library takes to load.
    from sfi_stubs.build import build, trim_cache

    # Another process may be building too, so only what is long finished goes.
    for stale in entry.glob("*/"):
        if (stamp := _stamp(str(stale))) and stamp[2] < time.time_ns() - _HOUR:
            shutil.rmtree(stale, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(dir=entry))
    try:
        sources = build(request, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    sources += Path(__file__).parent.rglob("*.py")
    stamps = {str(path.absolute()): _stamp(str(path)) for path in sources}
    (folder / RECEIPT).write_text(json.dumps({"folder": folder.name, "sources": stamps}))
    (folder / RECEIPT).replace(entry / RECEIPT)
    trim_cache()
    return folder


@functools.lru_cache(maxsize=64)
def _opened(folder: Path, protect: Literal["all", "writes"]) -> tuple[type[Library], Module]:
    specification = importlib.util.spec_from_file_location("library_stubs", folder / STUBS)
    assert specification is not None and specification.loader is not None
    stubs = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(stubs)
    return stubs.Library, Module(folder / MODULE, protect=protect)


def load(request: Request, options: dict[str, Any]) -> Library:
    entry = _cache() / _key(request)
    with _in_use(entry):
        library, module = _opened(_built(request, entry), request.protect)
    return library(module, **{"name": " ".join(request.inputs), **options})
