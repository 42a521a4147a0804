"""`sfi.load`: links a library, makes its stubs, and keeps both for next time."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import json
import marshal
import os
import shutil
import tempfile
import time
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sfi._errors import StubError
from sfi._forks import postponing_forks
from sfi._native import Module
from sfi.stubs.request import CODE, MODULE, STUBS, Request

if TYPE_CHECKING:
    from typing import Literal

    from sfi.stubs.runtime import Library

T = TypeVar("T")

CACHE_VERSION = 2
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")
_HOUR = 3600 * 10**9
MANIFEST = "manifest.json"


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
    headers = [each for each in request.headers if isinstance(each, str)]
    words = [*request.inputs, *headers, *request.flags, request.marshalling or ""]
    folders = [word[2:] for word in words if word.startswith(("-I", "-L"))]
    is_relative = any(it and not os.path.isabs(it) and _stamp(it) for it in words + folders)  # noqa: PTH117
    searched = [*map(os.environ.get, _SEARCH_PATHS)]
    versions = CACHE_VERSION, importlib.util.MAGIC_NUMBER
    described = repr((versions, request, is_relative and Path.cwd(), searched, __file__))
    return hashlib.sha256(described.encode(errors="surrogatepass")).hexdigest()[:32]


class _Result(NamedTuple):
    folder: Path
    checksum: str
    warnings: list[str]
    """The linker's, which hold for as long as the module does."""


class _Damaged(Exception):
    """A folder of the cache does not hold what was put there."""


class Contents(NamedTuple):
    code: bytes
    module: bytes
    stubs: bytes


def _contents(folder: Path) -> Contents:
    return Contents(*((folder / name).read_bytes() for name in (CODE, MODULE, STUBS)))


def _checksum(folder: Path, contents: Contents) -> str:
    """It takes in the entry's name, so that another entry's files do not pass for this one's."""
    digest = hashlib.sha256(folder.parent.name.encode())
    for content in contents:
        digest.update(b"%d " % len(content))
        digest.update(content)
    return digest.hexdigest()


def _current(manifest: Path) -> _Result | None:
    """What the manifest describes, if no file that it was made from has changed."""
    try:
        content = json.loads(manifest.read_bytes())
        folder, checksum = manifest.parent / content["folder"], str(content["checksum"])
        said = [str(line) for line in content["warnings"]]
        is_whole = all((folder / name).is_file() for name in (MODULE, STUBS, CODE))
        is_fresh = all(_stamp(path) == stamp for path, stamp in content["sources"].items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return _Result(folder, checksum, said) if is_whole and is_fresh else None


@contextlib.contextmanager
def _in_use(entry: Path) -> Iterator[None]:
    """`sfi-cache` removes the entries that were used longest ago, but none that is locked."""
    if not entry.is_dir():
        # This cannot remove a folder that another process has made since.
        with contextlib.suppress(OSError):
            entry.unlink()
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


def _build(request: Request, entry: Path) -> _Result:
    # The tools take longer to import than a cached library takes to load.
    from sfi.stubs.build import build, trim_cache
    from sfi.stubs.outputs import write_whole
    from sfi.stubs.shipped import FOLDER

    # Another process may be building too, so only what is long finished goes.
    for stale in entry.glob("*/"):
        if (stamp := _stamp(str(stale))) and stamp[2] < time.time_ns() - _HOUR:
            shutil.rmtree(stale, ignore_errors=True)
    # Damage may have left a folder in the manifest's place.
    shutil.rmtree(entry / MANIFEST, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(dir=entry))
    try:
        built = build(request, folder)
        # The folder itself changes when it gains a file.
        shipped = [FOLDER, *FOLDER.glob("*.toml")]
        sources = [*built.sources, *shipped, *Path(__file__).parent.rglob("*.py")]
        stamps = {str(path.absolute()): _stamp(str(path)) for path in sources}
        checksum = _checksum(folder, _contents(folder))
        manifest = {
            "folder": folder.name,
            "checksum": checksum,
            "sources": stamps,
            "warnings": built.warnings,
        }
        write_whole(folder / MANIFEST, json.dumps(manifest).encode())
        (folder / MANIFEST).replace(entry / MANIFEST)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, RecursionError):
            raise StubError(
                f"{' '.join(request.inputs)}: the declarations nest too deeply"
            ) from None
        raise
    trim_cache()
    return _Result(folder, checksum, built.warnings)


def _checked(folder: Path, checksum: str) -> Contents:
    try:
        contents = _contents(folder)
    except OSError as error:
        raise _Damaged(folder) from error
    if _checksum(folder, contents) != checksum:
        raise _Damaged(folder)
    return contents


@functools.lru_cache(maxsize=64)
def _opened(
    folder: Path, checksum: str, protect: Literal["all", "writes"]
) -> tuple[type[Library], Module]:
    stubs = types.ModuleType("library_stubs")
    exec(marshal.loads(_checked(folder, checksum).code), vars(stubs))  # noqa: S102
    return stubs.Library, Module(folder / MODULE, protect=protect)


def _from_cache(request: Request, read: Callable[[Path, str], T]) -> tuple[T, list[str]]:
    """Builds what is missing, stale or damaged. `read` takes its folder and its checksum."""
    entry = _cache() / _key(request)
    with postponing_forks(), _in_use(entry):
        if current := _current(entry / MANIFEST):
            with contextlib.suppress(_Damaged):
                return read(current.folder, current.checksum), current.warnings
        built = _build(request, entry)
        return read(built.folder, built.checksum), built.warnings


def built_files(request: Request) -> tuple[Contents, list[str]]:
    """What `load` would open, and the linker's warnings."""
    return _from_cache(request, _checked)


def load(request: Request, options: dict[str, Any]) -> Library:
    opening = functools.partial(_opened, protect=request.protect)
    (library, module), link_warnings = _from_cache(request, opening)
    for line in link_warnings:
        warnings.warn(line, RuntimeWarning, stacklevel=3)  # the caller of `sfi.load`
    name = os.fsencode(" ".join(request.inputs)).decode(errors="backslashreplace")
    return library(module, **{"name": name, **options})
