"""Domains, and the forms that calls in and out of them take."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeAlias, TypeVar

from sfi import _native
from sfi._errors import Error
from sfi._targets import HostFunction, Results, describe

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike, StrPath
    from typing_extensions import Self

    # A key is the host's path, or that and the domain's name for it. A mapping's key type must match exactly.
    PathGrants: TypeAlias = Mapping[Any, "Grant"]

T = TypeVar("T")
Grant: TypeAlias = Literal["ro", "rw"]
Wrapper: TypeAlias = Callable[[_native.Crossing], object]

_WRITABLE = {"ro": False, "rw": True}


def _is_writable(mode: str) -> bool:
    if mode not in _WRITABLE:
        raise ValueError(f'a directory or a region is granted "ro" or "rw", not {mode!r}')
    return _WRITABLE[mode]


def _path_grants(grants: PathGrants | None) -> list[tuple[StrPath, StrPath | None, bool]]:
    """Each path, with the domain's name for it if that is another, and whether it is writable."""
    found = []
    for key, mode in (grants or {}).items():
        path, name = key if isinstance(key, tuple) else (key, None)
        found.append((path, name, _is_writable(mode)))
    return found


def _number(file: FileDescriptorLike) -> int:
    return file if isinstance(file, int) else file.fileno()


def _selection(chosen: bool | Iterable[T] | None) -> Sequence[T | str] | None:
    """None stands for all of the kind."""
    if chosen is None or isinstance(chosen, bool):
        return None if chosen else []
    return [chosen] if isinstance(chosen, str) else [*dict.fromkeys(chosen)]


def native_options(
    *,
    name: str | None = None,
    timeout: float | None = None,
    memory_limit: int | None = None,
    mapping_limit: int | None = None,
    thread_limit: int | None = None,
    imports: Mapping[str, HostFunction] | None = None,
    wrappers: Sequence[Wrapper] = (),
    share: Mapping[_native.Region, Grant] | None = None,
    standard_streams: bool = False,
    descriptors: Mapping[int, FileDescriptorLike] | None = None,
    directories: PathGrants | None = None,
    files: PathGrants | None = None,
    system: bool = False,
    arguments: Sequence[StrPath] = (),
    env: Mapping[str, str] | None = None,
    hook: Callable[[_native.Syscall], int | None] | None = None,
    trace: Callable[[str], object] | None = None,
    block_signals: bool = False,
    trust_signal_handlers: bool = False,
    at_address_zero: bool = False,
) -> dict[str, object]:
    for option, given in (("directories", directories), ("files", files), ("share", share)):
        if given and not hasattr(given, "items"):
            raise TypeError(f'{option} must be a dict that grants each "ro" or "rw"')
    for option, unit, number in (
        ("timeout", "seconds", timeout),
        ("memory_limit", "bytes", memory_limit),
    ):
        if not isinstance(number, SupportsFloat | None):
            raise TypeError(f"{option} must be a number of {unit}, not {number!r}")
    return {
        "name": name,
        "timeout": timeout,
        "memory_limit": memory_limit,
        "mapping_limit": mapping_limit,
        "thread_limit": thread_limit,
        "imports": {key: describe(function) for key, function in (imports or {}).items()},
        "wrappers": wrappers,
        "share": [(region, _is_writable(mode)) for region, mode in (share or {}).items()],
        "standard_streams": standard_streams,
        "descriptors": [(number, _number(file)) for number, file in (descriptors or {}).items()],
        "directories": _path_grants(directories),
        "files": _path_grants(files),
        "system": system,
        "arguments": [*map(os.fsencode, arguments)],
        "env": [(os.fsencode(key), os.fsencode(value)) for key, value in (env or {}).items()],
        "hook": hook,
        "trace": trace,
        "block_signals": block_signals,
        "trust_signal_handlers": trust_signal_handlers,
        "at_address_zero": at_address_zero,
    }


_OPTIONS = frozenset(native_options())

# PyO3 takes a lock as it first reads each option, which the child of a fork could find held.
_native.Pool(0, False, native_options())


def run(module: _native.Module, *arguments: StrPath, **options: Any) -> int:
    """Run a program module to its end, with the options of `Domain`, and return its exit status."""
    return _native.run(module, native_options(arguments=[module.name, *arguments], **options))


class Domain(_native.Domain):
    """One instance of a library module, in its own 4 GiB of this process.

    By default it has 1 GiB of memory, clocks, random bytes, time zones and locales.

    name: what errors call it. The default is the module's.
    timeout: seconds, for start-up and for each call.
    memory_limit: the limit on its data, heap and threads' stacks, in bytes. With `--threads` the
        default has 8 MiB more for each thread that it may have.
    mapping_limit: the limit on its separate runs of pages.
    thread_limit: the limit on its threads, the host's included, if the module has `--threads`.
    imports: for each of the module's imports, a host function (see `add_callback`), another
        domain's function, or a `constant`.
    wrappers: each sees every call out of the domain, from start-up on. See `wrap`.
    share: regions to map, each "ro" or "rw".
    standard_streams: grants standard input, output and error.
    descriptors: grants duplicates of open files, by the number that the domain is to use.
    directories: grants directories, each "ro" or "rw", under the host's names for them. With the
        key `(path, name)`, the domain knows one by another name, which is any absolute path.
    files: grants single files likewise. A writable one need not exist yet.
    system: grants the distribution's public data for reading, such as /usr/share and /etc/fonts.
    env: its environment.
    hook: sees each system call first. It returns None to pass it on, a negated errno to refuse
        it, or its result.
    trace: is given a line about each system call afterwards.
    block_signals: holds the process's signals back from the calling thread during each call.
    trust_signal_handlers: makes calls of a module with threads quicker, in a process that never
        installs a handler by a raw system call.
    at_address_zero: makes loads quicker, for one domain in the process. A null or truncated
        pointer in the host may then land in the module's memory.
    """

    def __new__(
        cls,
        module: _native.Module,
        *,
        name: str | None = None,
        timeout: float | None = None,
        memory_limit: int | None = None,
        mapping_limit: int | None = None,
        thread_limit: int | None = None,
        imports: Mapping[str, HostFunction] | None = None,
        wrappers: Sequence[Wrapper] = (),
        share: Mapping[_native.Region, Grant] | None = None,
        standard_streams: bool = False,
        descriptors: Mapping[int, FileDescriptorLike] | None = None,
        directories: PathGrants | None = None,
        files: PathGrants | None = None,
        system: bool = False,
        env: Mapping[str, str] | None = None,
        hook: Callable[[_native.Syscall], int | None] | None = None,
        trace: Callable[[str], object] | None = None,
        block_signals: bool = False,
        trust_signal_handlers: bool = False,
        at_address_zero: bool = False,
    ) -> Self:
        options = {key: value for key, value in locals().items() if key in _OPTIONS}
        domain = super().__new__(cls, (module, native_options(**options)))
        domain.reset()
        return domain

    @classmethod
    def _unstarted(cls, module: _native.Module, **options: Any) -> Self:
        if unknown := options.keys() - (_OPTIONS - {"arguments"}):
            raise TypeError(f"a domain has no option {min(unknown)!r}")
        return super().__new__(cls, (module, native_options(**options)))

    @classmethod
    def _leased(cls, lease: _native.Lease) -> Self:
        return super().__new__(cls, lease)

    def call_with(
        self,
        target: str | int,
        integer: Sequence[int] = (),
        sse: bytes = b"",
        stack: bytes = b"",
        x87_count: int = 0,
    ) -> Results:
        """Call an export or a function pointer with any System V signature.

        `sse` has 16 bytes for each register, and sets %al. `x87_count` is 1 for a long double
        result, and 2 for a complex one.
        """
        return Results(*self._call_with(target, integer, sse, stack, x87_count))

    def add_callback(self, function: HostFunction) -> int:
        """Make a function pointer for the module, good until it is removed or the domain is reset.

        A plain callable gets a signed 64-bit integer for each parameter that it requires. It may
        use this domain, even to call it. An exception ends the domain's call, and comes out of it.
        """
        return self._add_callback(describe(function))

    def add_file(self, name: StrPath, file: FileDescriptorLike) -> int:
        """Give the domain a duplicate of an open file, until `remove_file` or a reset.

        The module can use the descriptor that this returns, or open `name`, which is any absolute
        path.
        """
        return self._add_file(name, _number(file))

    def rebind(self, name: str, function: HostFunction) -> None:
        """Make an import lead somewhere else. Its wrappers stay, and a reset does not undo it."""
        self._rebind(name, describe(function))

    def wrap(
        self,
        wrapper: Wrapper,
        *,
        imports: bool | Iterable[str] | None = None,
        callbacks: bool | None = None,
        syscalls: bool | Iterable[str | int] | None = None,
    ) -> None:
        """Show calls out of the domain to `wrapper`: all of them, or those that the options choose.

        Unless it answers, refuses, redirects or passes on the `Crossing`, the call goes on
        afterwards. Later wrappers go outside earlier ones. An exception ends the domain's call.
        """
        if imports is None and callbacks is None and syscalls is None:
            imports = callbacks = syscalls = True
        chosen = _selection(imports), bool(callbacks), _selection(syscalls)
        self._wrap(wrapper, chosen)

    def share(self, region: _native.Region, grant: Grant) -> int:
        """Map a region until `unshare`, even across a reset, and return its address here."""
        return self._share(region, _is_writable(grant))

    def lend(
        self,
        region: _native.Region,
        grant: Grant,
        body: Callable[[int], T],
        *,
        start: int = 0,
        size: int | None = None,
    ) -> T:
        """Map whole pages of a region while `body` runs, which is given their address."""
        end = region.size if size is None else start + size
        return self._lend(region, (start, end), _is_writable(grant), body)

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Limit the time that the block has for all of its calls, after which each raises `Timeout`.

        Of blocks that overlap, the earliest deadline holds. A reset takes it away.
        """
        ends = self._deadlines[threading.get_ident() if self.module.has_threads else 0]
        end = time.monotonic() + seconds
        self._set_deadline(min([end, *ends]) - time.monotonic())
        ends.append(end)
        try:
            yield
        finally:
            ends.remove(end)
            # The block may have closed the domain.
            with suppress(Error):
                self._set_deadline(min(ends, default=math.inf) - time.monotonic())

    @cached_property
    def _deadlines(self) -> defaultdict[int, list[float]]:
        """When each block in progress must end, by the thread that it applies to."""
        return defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
