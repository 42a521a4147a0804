"""Links a library into a module, and that into its proxy."""

import ctypes
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sfi import StubError
from sfi._tools import naming, printable, run_to_success, tool
from sfi.stubs.outputs import write_whole
from sfi_stubs.proxy import assembly
from sfi_stubs.proxy.interface import Described
from sfi_stubs.proxy.shared_object import SharedObject

_SUPPORT = Path(__file__).with_name("support")
_GLUE = ("start", "resume", "thunks", "new_stack", "open_stream", "settle", "close_stream")
_FIRST_STACK = 8 << 20
"""A call's own stack is in the heap, and is not to count against the user's limit."""


class Directory(NamedTuple):
    path: Path
    name: Path | None
    """The library's for it, if that is another."""
    is_writable: bool


@dataclass(frozen=True)
class Options:
    seconds: float | None = None
    memory_limit: int = 4 << 30
    is_fresh: bool = False
    has_stdout: bool = False
    has_system: bool = False
    directories: Sequence[Directory] = ()
    mode: str = "sandbox"
    protect: str = "all"
    threads: bool | None = None
    link_options: Sequence[str] = ()


def _runtime() -> Path:
    path = Path(tool("sfi-link")).resolve().parents[1] / "lib/libsfi_proxy.a"
    if not path.is_file():
        raise StubError(f"{path} is missing; install sfi again")
    return path


def _refuse_to_replace_libc(library: SharedObject, runtime: Path) -> None:
    """The proxy's own calls of such a function would come to its stub, again and again."""
    libc = ctypes.CDLL("libc.so.6")
    if standard := {it for it in library.functions if it.isidentifier() and hasattr(libc, it)}:
        used, _ = run_to_success("nm", "--undefined-only", "--format=posix", runtime)
        if both := standard.intersection(used.split()):
            raise StubError(
                f"{printable(library.name)} replaces the C library's {', '.join(sorted(both))},"
                " which the proxy needs for itself"
            )


def _needs_threads(described: Described) -> bool:
    """A library whose state is shared must let the program's threads in together, as it did."""
    starts_threads = {
        "pthread_create",
        "thrd_create",
        "GOMP_parallel",
    } & described.library.undefined
    return bool(starts_threads) or not described.rules.library.independent


def _link_module(described: Described, options: Options, work: Path) -> None:
    functions = described.description.functions
    table = assembly.function_table(assembly.stub_names(described.library), {*functions})
    write_whole(work / "functions.s", table.encode())
    sources = [work / "functions.s", _SUPPORT / "glue.s", _SUPPORT / "glue.c"]
    objects = [work / f"{each.name}.o" for each in sources]
    for source, compiled in zip(sources, objects, strict=True):
        run_to_success("gcc", "-c", "-O2", "-fPIE", source, "-o", compiled)
    # Lengths may ask any function, and results be freed by any, by its name.
    parts = described.description.parts
    used = {*(query[0] for query in parts("query")), *parts("free")}
    asked = used.intersection(described.library.functions)
    exports = [
        f"--export={name}" for name in (*(f"sfi_proxy_{it}" for it in _GLUE), *sorted(asked))
    ]
    policy = ["--mode", options.mode, "--protect", options.protect]
    if _needs_threads(described) if options.threads is None else options.threads:
        policy.append("--threads")
    inputs: list[str | Path] = [described.library.path.absolute(), *objects, *options.link_options]
    link: list[str | Path] = [tool("sfi-link"), "-o", work / "module", *inputs, *exports, *policy]
    for warning in run_to_success(*link, "--import=sfi_proxy_call_back")[1]:
        print(warning, file=sys.stderr)
    # Only sfi-inspect reads it, and each start of the program would copy it.
    run_to_success("objcopy", "--remove-section=.debug_sfi", work / "module")


def _settings(described: Described, options: Options) -> dict[str, object]:
    return {
        "name": printable(described.library.name),
        "functions": assembly.stub_names(described.library),
        "protect": options.protect,
        "is_independent": described.rules.library.independent,
        "is_fresh": options.is_fresh,
        "takes_files": any(described.description.parts("grant")),
        "seconds": options.seconds,
        "memory_limit": options.memory_limit + _FIRST_STACK,
        "has_stdout": options.has_stdout,
        "has_system": options.has_system,
        "directories": [
            ([*os.fsencode(path)], name and [*os.fsencode(name)], is_writable)
            for path, name, is_writable in options.directories
        ],
    }


def build(described: Described, options: Options, folder: Path) -> Path:
    """Returns the proxy's path."""
    library, runtime = described.library, _runtime()
    if "/" in library.name or library.name in ("", ".", ".."):
        raise StubError(f"{library.path}: its name, {library.name!a}, is not that of a file")
    _refuse_to_replace_libc(library, runtime)
    if options.is_fresh and not described.rules.library.independent:
        raise StubError("--fresh needs a marshalling file that says `independent = true`")
    for name, layout in described.description.structs.items():
        if described.rules.library.independent and layout["has_twin"] and "state" not in layout:
            raise StubError(
                f"with `independent = true`, {printable(name)} needs a `state` beside its "
                "`private` fields, or its next call could not find its domain"
            )
    proxy = folder / library.name
    if proxy.exists() and proxy.samefile(library.path):
        raise StubError(f"{proxy} is the library itself; name another folder with -o")
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".sfi-proxy") as name:
        work = Path(name).absolute()
        _link_module(described, options, work)
        digest = hashlib.sha256(runtime.read_bytes()).hexdigest()[:16]
        files = {
            "description": "".join(described.description.lines()),
            "settings": json.dumps(_settings(described, options)),
            "stubs.s": assembly.stubs(library, digest),
            "versions": assembly.version_script(library),
        }
        for file, text in files.items():
            write_whole(work / file, text.encode())
        # The assembler looks in the working folder first, where there may be other files of these names.
        run_to_success("env", "-C", work, "gcc", "-c", "stubs.s")
        # Signal handlers will point into it, so it is never unloaded.
        linker = [
            f"-soname={library.name}",
            f"--version-script={work}/versions",
            "-znodelete",
            "-znow",
        ]
        linker += [
            "--exclude-libs=ALL",
            "--gc-sections",
            "--strip-debug",
            "--no-undefined",
            "--as-needed",
        ]
        flags = [word for each in linker for word in ("-Xlinker", each)]
        inputs: list[str | Path] = [work / "stubs.o", runtime, "-lpthread", "-ldl", "-lm"]
        run_to_success("gcc", "-shared", "-static-libgcc", "-o", work / "proxy", *flags, *inputs)
        # A program that has the old one mapped keeps that.
        with naming(proxy):
            (work / "proxy").replace(proxy)
    return proxy
