"""The command line of sfi-stubs."""

import argparse
import sys
from pathlib import Path

from sfi import StubError, __version__
from sfi._tools import die_on_interrupt, exiting_on_signals, printable
from sfi.stubs import python_printer
from sfi.stubs.marshalling import Rules, read_rules
from sfi.stubs.model import Interface
from sfi.stubs.outputs import make_rule, write_files, write_whole
from sfi.stubs.readers import NOT_EXPORTED, fit
from sfi.stubs.readers.clang_source import Headers
from sfi.stubs.readers.cxx import CxxError, refuse_if_mangled
from sfi.stubs.readers.dwarf import read_dwarf
from sfi.stubs.readers.exports import read_exports
from sfi.stubs.readers.header import glue_source, read_headers
from sfi.stubs.readers.libraries import shipped_rules
from sfi.stubs.text import identifier, is_identifier
from sfi_stubs.printers import c, cxx, rust
from sfi_stubs.reporting import status_of

NAMES_IN_A_NOTE = 8
EXAMPLES = """Examples:
  sfi-stubs z.sfi --header zlib.h --lang c -o stubs
  sfi-stubs jpeg.sfi --header jpeglib.h --lang c++ -o stubs
  sfi-stubs plugin.sfi --lang rust -o src        (from the module's DWARF)
  sfi-stubs z.sfi --header zlib.h --lang links -o stubs"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sfi-stubs",
        description="Write the stubs through which a host calls a module.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("module", type=Path, metavar="M.sfi")
    add(
        "--header",
        action="append",
        default=[],
        metavar="FILE.h",
        help="a path, or a name to search for; with none, DWARF is read",
    )
    add(
        "--lang",
        required=True,
        choices=["c", "c++", "rust", "python", "glue", "links"],
        help="glue is C that wraps macros and inline functions, to link into the module;"
        " links describes the functions for calls from other domains",
    )
    add("-o", dest="folder", type=Path, required=True, metavar="DIR")
    add("--name", help="of the files, and the prefix or namespace (default: the module's)")
    add("--marshalling", type=Path, metavar="FILE.toml", help="directions, lengths and ownership")
    add(
        "--no-marshalling",
        dest="marshalling",
        action="store_false",
        default=None,
        help="use none of the files that come with sfi",
    )
    add(
        "--backend",
        choices=["sfi", "none"],
        default="sfi",
        help="none calls the plainly linked library, for C++ and Rust",
    )
    add(
        "--require",
        action="append",
        default=[],
        metavar="NAME",
        help="fail unless this gets a stub",
    )
    add("--depfile", type=Path, metavar="FILE", help="write a Make rule of the files read")
    add("-I", action="append", default=[], metavar="DIR", help="look for headers here")
    add("-D", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    return parser


def _report(module: Path, interface: Interface, required: list[str]) -> None:
    present = {each.name for each in interface.functions + interface.imports}
    present |= {each.name for each in interface.variables}
    for name in required:
        if name not in present:
            raise StubError(
                f"{module}: {name}: {interface.left_out.get(name, 'it is not declared')}"
            )
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(interface.left_out.items()):
        by_reason.setdefault(reason, []).append(name)
    if not present:
        lacks = ", ".join(by_reason.get(NOT_EXPORTED, [])[:NAMES_IN_A_NOTE])
        examples = f", such as {lacks}" if lacks else ""
        raise StubError(f"{module}: it exports nothing that is declared{examples}")
    for reason, names in by_reason.items():
        more = f" and {len(names) - NAMES_IN_A_NOTE} more" if len(names) > NAMES_IN_A_NOTE else ""
        note = f"sfi-stubs: no stub for {', '.join(names[:NAMES_IN_A_NOTE])}{more}: {reason}"
        print(printable(note), file=sys.stderr)


def _links(module: Path, interface: Interface, required: list[str]) -> str:
    described = interface.links
    kept = [each for each in interface.functions if each.symbol in described.functions]
    if described.refused and not kept and not required:
        name, reason = next(iter(described.refused.items()))
        raise StubError(
            f"{module}: another domain can call none of its functions; {name}: {reason}"
        )
    _report(module, Interface(kept, left_out=interface.left_out | described.refused), required)
    return "".join(f"{line}\n" for line in described.lines())


def _generate(given: argparse.Namespace, sources: list[Path]) -> dict[str, str]:
    """The main file comes first. The other files that were read are added to `sources`."""
    name = given.name or identifier(given.module.stem)
    headers = Headers(
        given.header, [*(f"-I{it}" for it in given.I), *(f"-D{it}" for it in given.D)]
    )
    rules = read_rules(given.marshalling) if given.marshalling else Rules()
    exports = read_exports(given.module)
    shipped = []
    if given.header:
        declared = read_headers(headers, exports.symbols, rules.macros)
        sources += declared.files
        if given.lang == "glue":
            return {f"{name}_glue.c": glue_source(declared, exports.symbols)[0]}
        found = declared.interface
        if given.marshalling is None:
            shipped = shipped_rules(given.module, declared)
            sources += [each.path for each in shipped if each.path]
    else:
        found = read_dwarf(given.module, exports, str(given.module))
    interface = fit(found, exports, rules, shipped)
    if not interface.functions and not interface.imports:
        refuse_if_mangled(str(given.module), interface.left_out, exports.mangled)
    if given.lang == "links":
        return {f"{name}_links.json": _links(given.module, interface, given.require)}
    _report(given.module, interface, given.require)
    is_native = given.backend == "none"
    match given.lang:
        case "c":
            return c.files(interface, name)
        case "c++":
            return cxx.files(interface, name, is_native)
        case "rust":
            return rust.files(interface, name, is_native)
    return python_printer.files(interface, name)


def _write(given: argparse.Namespace) -> int:
    sources = [*filter(None, [given.module, given.marshalling])]
    try:
        files = _generate(given, sources)
    except CxxError:
        raise
    except StubError as error:
        # It runs no other tool, so a line break can only be from a name.
        raise StubError(printable(str(error))) from None
    with exiting_on_signals():
        written = write_files(given.folder, files)
        if given.depfile:
            write_whole(given.depfile, make_rule(written, sources))
    return 0


def main() -> int:
    die_on_interrupt()
    parser = _parser()
    given = parser.parse_args()
    if given.name is not None and not is_identifier(given.name):
        parser.error("--name must be an identifier")
    if given.backend == "none" and given.lang not in ("c++", "rust"):
        parser.error("--backend none is for C++ and Rust")
    if given.lang == "glue" and not given.header:
        parser.error("glue needs --header")
    return status_of("sfi-stubs", lambda: _write(given))
