"""From a library's archives and headers to a module and its Python stubs."""

import contextlib
import marshal
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import lief

from sfi._errors import StubError
from sfi._tools import GLUE_OBJECT, naming, printable, run, run_to_success, tool
from sfi.stubs import python_printer
from sfi.stubs.marshalling import Rules, read_rules
from sfi.stubs.outputs import read_make_rule, write_whole
from sfi.stubs.readers import fit
from sfi.stubs.readers.clang_source import Headers
from sfi.stubs.readers.cxx import mangled_functions, refuse_if_mangled
from sfi.stubs.readers.dwarf import read_dwarf
from sfi.stubs.readers.exports import read_exports
from sfi.stubs.readers.header import Declared, glue_source, read_headers
from sfi.stubs.readers.libraries import shipped_rules
from sfi.stubs.request import CODE, MODULE, STUBS, Declarations, Request


class Built(NamedTuple):
    sources: list[Path]
    """The files that the result depends on."""
    warnings: list[str]


def _sfi_link(request: Request, module: Path, options: Iterable[str], work: Path) -> Built:
    imports = (f"--import={each}" for each in request.imports)
    policy = ["--mode", request.mode, "--protect", request.protect]
    if request.threads:
        policy.append("--threads")
    rule = ["--depfile", str(work / "rule"), "--depfile-target=it"]
    # There may be more exports than a command line holds.
    escaped = (re.sub(r"""[\s"'\\]""", r"\\\g<0>", each) for each in options)
    write_whole(work / "options", os.fsencode("\n".join(escaped)))
    command = [tool("sfi-link"), "-o", str(module), f"@{work}/options", *request.inputs, *imports]
    _, warnings = run_to_success(*command, *policy, *rule, work=work)
    paths = read_make_rule((work / "rule").read_bytes())
    return Built(
        sources=[each for each in paths if work not in each.parents],
        warnings=warnings,
    )


def _defined_symbols(request: Request, symbols: Iterable[str], work: Path) -> set[str]:
    """Finds which of `symbols` the inputs or the C library define, by linking all that they can."""
    module = work / "probe.sfi"
    _sfi_link(request, module, ["--export=malloc", *(f"-u{each}" for each in symbols)], work)
    defined, is_hidden = set(), False
    table, _ = run_to_success("readelf", "--syms", "--wide", module)
    for line in table.splitlines():
        match line.split():
            # ld makes hidden symbols local, and lists them after a file with no name.
            case [_, _, _, "FILE", _, _, _, *name]:
                is_hidden = not name
            case [_, _, _, _, binding, _, section, name] if section != "UND":
                if binding != "LOCAL" or is_hidden:
                    defined.add(name)
    return defined


def _files(inputs: Sequence[str]) -> list[Path]:
    """Those that a link would read."""
    listed, _ = run_to_success(tool("sfi-link"), "--list-files", *inputs)
    return [Path(each) for each in listed.split("\0") if each]


def _mangled_functions(request: Request) -> set[str]:
    """They only improve a message, so failing to find them is no error."""
    try:
        found = [mangled_functions(path.read_bytes()) for path in _files(request.inputs)]
    except (StubError, OSError):
        return set()
    return set().union(*found)


def _exports_and_glue(request: Request, declared: Declared, work: Path) -> list[str]:
    """The options of sfi-link for what the headers declare."""
    needs = {symbol for each in declared.glue.values() for symbol in each.needs}
    own = declared.own - set(request.imports)
    defined = _defined_symbols(request, sorted(own | needs), work)
    if not own & defined and not request.exports:
        library, header = " ".join(request.inputs), declared.headers.names[-1]
        refuse_if_mangled(library, own, _mangled_functions(request))
        raise StubError(f"{library} defines nothing that {declared.headers.shown(header)} declares")
    source, wrappers = glue_source(declared, defined)
    options = [f"--export={each}" for each in [*sorted(own & defined), *wrappers]]
    if wrappers:
        write_whole(work / "glue.c", os.fsencode(source))
        # The search for identical functions is quadratic when they all look alike.
        flags = ["-c", "-O2", "-fno-ipa-icf", "-fPIE", "-w", *declared.headers.flags]
        run_to_success("gcc", *flags, work / "glue.c", "-o", work / GLUE_OBJECT, work=work)
        options.append(str(work / GLUE_OBJECT))
    return options


def _link_as_given(request: Request, declared: Declared | None, module: Path) -> Built:
    # A library cannot catch the signal that ends its host. In the cache, what is left gets removed.
    with tempfile.TemporaryDirectory(dir=module.absolute().parent) as folder:
        options = [f"--export={each}" for each in request.exports]
        if request.instrument:
            options.append("--instrument")
        options += [f"--profile={each}" for each in request.profiles]
        if declared is not None:
            options += _exports_and_glue(request, declared, Path(folder))
        return _sfi_link(request, module, options, Path(folder))


def _with_shared_objects(inputs: Sequence[str]) -> list[str]:
    """Puts the shared object beside each archive that `-l` finds in its place."""
    archives = [each for each in _files(inputs) if each.suffix == ".a"]
    shared = {
        f"-l{path.stem.removeprefix('lib')}": str(path)
        for path in (archive.with_suffix(".so") for archive in archives)
        if path.is_file() and lief.is_elf(str(path))
    }
    return [shared.get(each, each) for each in inputs]


def _completions(request: Request) -> Iterator[list[str]]:
    """An archive does not say which libraries it needs, but its shared object does."""
    yield [*request.inputs, "-lm"]
    # That could give a library's own copy of a function that was meant to be an import too.
    if not request.imports and (inputs := _with_shared_objects(request.inputs)) != request.inputs:
        yield [*inputs, "-lm"]


def _refuse_python_extension(inputs: Sequence[str]) -> None:
    for path in inputs:
        binary = lief.ELF.parse(path) if Path(path).is_file() and lief.is_elf(path) else None
        symbols = [*binary.symbols] if binary else []
        defines = any(it.shndx and os.fsdecode(it.name).startswith("PyInit_") for it in symbols)
        if defines and any(
            not it.shndx and re.match("_?Py", os.fsdecode(it.name)) for it in symbols
        ):
            raise StubError(
                f"{printable(path)} is a CPython extension module. It works on the interpreter's own"
                " objects and memory, which a domain cannot reach. Load the C library that it wraps"
                " instead, with that library's header"
            ) from None


def _link(request: Request, declared: Declared | None, module: Path) -> Built:
    try:
        return _link_as_given(request, declared, module)
    except StubError as error:
        _refuse_python_extension(request.inputs)
        if str(error).startswith("sfi-link: undefined symbol"):
            for inputs in _completions(request):
                with contextlib.suppress(StubError):
                    return _link_as_given(replace(request, inputs=inputs), declared, module)
        if declared is None and "no function to export" in str(error):
            raise StubError(
                f"{error}; or name a header, which exports all that it declares"
            ) from None
        raise


def trim_cache() -> None:
    """A cache that stays too large is no reason to fail."""
    with contextlib.suppress(OSError):
        run([tool("sfi-cache"), "trim"])


def _read_headers(headers: Headers, wanted: set[str], macro_types: dict[str, str]) -> Declared:
    """On a thread that runs no signal handlers.

    libclang's callbacks would swallow a KeyboardInterrupt, and give a struct only its first fields.
    """
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(read_headers, headers, wanted, macro_types).result()
    finally:
        pool.shutdown(wait=False)


def _headers(request: Request, folder: Path) -> Headers:
    """Declarations go in a file, so that libclang and the glue can include them."""
    names: list[str] = []
    strings: list[str] = []
    for each in request.headers:
        if isinstance(each, Declarations):
            path = folder.resolve() / f"declarations{len(strings)}.h"
            # The last semicolon may be left out.
            write_whole(path, f"{each.text}\n;\n".encode(errors="surrogateescape"))
            strings.append(str(path))
        names.append(each if isinstance(each, str) else strings[-1])
    return Headers(names, request.flags, strings=strings)


def build(request: Request, folder: Path) -> Built:
    if not request.inputs:
        raise StubError('name the library to load, such as "-lz", or "-lc" for the C library')
    if request.instrument and request.profiles:
        raise StubError("`instrument` makes a profile and `profile` uses one, so give only one")
    module, headers = folder / MODULE, _headers(request, folder)
    rules = read_rules(Path(request.marshalling)) if request.marshalling else Rules()
    sources = [rules.path] if rules.path else []
    wanted = {*request.exports, *request.imports}
    if request.is_module and (request.instrument or request.profiles):
        raise StubError(f"{request.inputs[0]} is already linked; give that option to sfi-link")
    if request.is_module:
        sources.append(Path(request.inputs[0]))
        wanted = read_exports(sources[-1]).symbols
        with naming(sources[-1]):
            write_whole(module, sources[-1].read_bytes())
    declared = _read_headers(headers, wanted, rules.macros) if headers.names else None
    linked = Built([], []) if request.is_module else _link(request, declared, module)
    exports = read_exports(module)
    found = (
        declared.interface if declared else read_dwarf(module, exports, " ".join(request.inputs))
    )
    if not request.is_module and any(it.symbol not in exports.symbols for it in found.functions):
        # The link has dropped what nothing exports.
        exports.mangled |= _mangled_functions(request)
    shipped = shipped_rules(module, declared) if declared and request.marshalling is None else []
    interface = fit(found, exports, rules, shipped)
    if not interface.functions and not interface.imports:
        refuse_if_mangled(" ".join(request.inputs), interface.left_out, exports.mangled)
    [text] = python_printer.files(interface, "library").values()
    write_whole(folder / STUBS, text.encode())
    code = compile(text, folder.absolute() / STUBS, "exec", dont_inherit=True)
    write_whole(folder / CODE, marshal.dumps(code))
    return Built(sources + linked.sources + (declared.files if declared else []), linked.warnings)
