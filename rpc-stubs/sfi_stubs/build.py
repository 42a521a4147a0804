"""From a library's archives and headers to a module and its Python stubs."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sfi import StubError
from sfi_stubs.load import MODULE, STUBS, Request, tool
from sfi_stubs.marshalling import Rules, read_rules
from sfi_stubs.printers import python
from sfi_stubs.readers import fit
from sfi_stubs.readers.clang_source import Headers
from sfi_stubs.readers.dwarf import read_dwarf
from sfi_stubs.readers.exports import read_exports
from sfi_stubs.readers.header import Declared, glue_source, read_headers
from sfi_stubs.text import printable


def _run(*command: str | Path) -> str:
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="surrogateescape", check=False
    )
    if done.returncode != 0:
        raise StubError("\n".join(map(printable, done.stderr.splitlines())))
    return done.stdout


def _survey(
    inputs: Iterable[str], symbols: Iterable[str], work: Path
) -> tuple[set[str], list[Path]]:
    """Asks the linker which of `symbols` the inputs or the C library define, and which files it read."""
    wanted, merged = work / "wanted", work / "merged.o"
    wanted.write_text("".join(f"-u {each}\n" for each in symbols))
    flags = ["-r", "-static", "-nostdlib", "-Wl,--trace,--strip-debug,-z,muldefs", f"-Wl,@{wanted}"]
    trace = _run("gcc", *flags, "-o", merged, *inputs, "-lc")
    listed = _run("nm", "--extern-only", "--defined-only", "--format=posix", merged)
    files = [path for line in trace.splitlines() if (path := Path(line)).is_file()]
    return {line.split()[0] for line in listed.splitlines()}, files


def _link(
    request: Request, headers: Headers, declared: Declared | None, module: Path
) -> list[Path]:
    inputs, exports = list(request.inputs), list(request.exports)
    needs = (
        {symbol for each in declared.glue.values() for symbol in each.needs} if declared else set()
    )
    own = declared.own - set(request.imports) if declared else set()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        defined, sources = _survey(inputs, sorted(own | needs), work)
        if declared is not None:
            if not own & defined and not exports:
                raise StubError(
                    f"{' '.join(inputs)} defines nothing that {headers.names[-1]} declares"
                )
            exports += sorted(own & defined)
            source, wrappers = glue_source(declared, defined | set(request.imports))
            if wrappers:
                (work / "glue.c").write_text(source)
                _run(
                    "gcc",
                    "-c",
                    "-O2",
                    "-fPIE",
                    "-w",
                    *request.flags,
                    work / "glue.c",
                    "-o",
                    work / "glue.o",
                )
                inputs.insert(0, str(work / "glue.o"))
                exports += wrappers
        options = [f"--export={each}" for each in exports] + [
            f"--import={each}" for each in request.imports
        ]
        _run(
            tool("sfi-link"),
            "-o",
            module,
            *inputs,
            *options,
            "--mode",
            request.mode,
            "--protect",
            request.protect,
            *["--threads"] * request.threads,
        )
    return sources


def trim_cache() -> None:
    """A cache that stays too large is no reason to fail."""
    with contextlib.suppress(OSError):
        subprocess.run([tool("sfi-cache"), "trim"], capture_output=True, check=False)


def build(request: Request, folder: Path) -> list[Path]:
    """Returns the files that the result depends on."""
    module, headers = folder / MODULE, Headers(request.headers, request.flags)
    rules = read_rules(Path(request.marshalling)) if request.marshalling else Rules()
    sources = [rules.path] if rules.path else []
    wanted = {*request.exports, *request.imports}
    if request.is_module:
        sources.append(Path(request.inputs[0]))
        wanted = read_exports(sources[-1]).symbols
        shutil.copyfile(sources[-1], module)
    declared = read_headers(headers, wanted, rules.macros) if headers.names else None
    if not request.is_module:
        sources += _link(request, headers, declared, module)
    exports = read_exports(module)
    found = (
        declared.interface if declared else read_dwarf(module, exports, " ".join(request.inputs))
    )
    [text] = python.files(fit(found, exports, rules), "library").values()
    (folder / STUBS).write_text(text)
    return sources + (declared.files if declared else [])
