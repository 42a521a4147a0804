"""The command line of sfi-proxy."""

import argparse
import math
import os
import re
import shutil
import sys
from pathlib import Path

from sfi import StubError, __version__
from sfi._tools import die_on_interrupt, exiting_on_signals, printable
from sfi.stubs import shipped
from sfi_stubs.proxy import check, interface, shared_object
from sfi_stubs.proxy.build import Directory, Options, build
from sfi_stubs.proxy.draft import draft
from sfi_stubs.proxy.interface import Described, Sources
from sfi_stubs.proxy.shared_object import SharedObject
from sfi_stubs.reporting import status_of

EXAMPLES = """Examples:
  sfi-proxy libz.so.1 -o proxies && LD_LIBRARY_PATH=proxies git log -p
  sfi-proxy --check git
  sfi-proxy ./libmine.so --header mine.h --draft > mine.toml
  sfi-proxy ./libmine.so --marshalling mine.toml --timeout 2 --memory 256M -o proxies"""


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,12})([KMG]?)(?:i?B)?", text, re.IGNORECASE)):
        raise ValueError
    return min(int(found[1]) << 10 * " KMG".index(found[2].upper() or " "), 4 << 30)


def _directory(text: str) -> Directory:
    """As for sfi-run, a folder may really have `::` in its name."""
    both = text.removesuffix(":ro")
    path, _, name = ("", "", "") if Path(both).exists() else both.rpartition("::")
    return Directory(Path(path or both).absolute(), Path(name) if path else None, both == text)


# argparse names a type's function in its errors.
_seconds.__name__, _size.__name__ = "number of seconds", "size"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sfi-proxy",
        description="Write a shared object that stands in for a library, and runs it in fault domains.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("library", nargs="?", metavar="LIBRARY", help="a shared object's path, or its name")
    add("-o", dest="folder", type=Path, metavar="DIR", help="write the proxy here")
    add("--check", metavar="PROGRAM", help="list what it calls that has no description")
    add("--draft", action="store_true", help="print a first marshalling file")
    add("--list", action="store_true", help="list the functions that have no description, and why")
    add(
        "--header",
        action="append",
        default=[],
        metavar="FILE.h",
        help="a path, or a name to search for",
    )
    add("--marshalling", type=Path, metavar="FILE.toml", help="in place of the one that sfi has")
    add("-I", action="append", default=[], metavar="DIR", help="look for headers here")
    add("-D", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    add("-L", action="append", default=[], metavar="DIR", help="look for libraries here first")
    add = parser.add_argument_group("limits and grants").add_argument
    add("--timeout", type=_seconds, metavar="SECONDS", help="for each call, less its callbacks")
    add("--memory", type=_size, default=4 << 30, metavar="SIZE", help="for each domain, as in 64M")
    add("--fresh", action="store_true", help="reset a domain before it serves another object")
    add("--stdout", action="store_true", help="let the library print to standard output")
    add("--system", action="store_true", help="let it read the distribution's public data")
    add(
        "--dir",
        type=_directory,
        action="append",
        default=[],
        metavar="PATH[::NAME][:ro]",
        help="grant a directory",
    )
    add = parser.add_argument_group("policy").add_argument
    add("--mode", choices=["sandbox", "match"], default="sandbox")
    add("--protect", choices=["all", "writes"], default="all")
    add(
        "--threads",
        action=argparse.BooleanOptionalAction,
        help="by default, where they may be needed",
    )
    return parser


def _library(given: argparse.Namespace) -> SharedObject:
    # A name alone is the system's library, unless there is only a file of that name here.
    path = shared_object.find(given.library, given.L) or Path(given.library)
    if not path.exists():
        raise StubError(f"{given.library}: no such library; give its path, or its folder with -L")
    library = shared_object.read(path)
    if library.is_proxy:
        raise StubError(f"{path} is a proxy already")
    return library


def _check(given: argparse.Namespace, described: Described | None) -> bool:
    """Says whether all is well."""
    if (program := shutil.which(given.check) or given.check) and not Path(program).is_file():
        raise StubError(f"{given.check}: no such program")
    users = check.with_libraries(Path(program), given.L)
    if described is None:
        known = [each for each in users[1:] if shipped.for_library(each.name) and not each.is_proxy]
        sources = Sources(flags=_flags(given))
        libraries = [interface.describe(each, sources) for each in known]
    else:
        libraries = [described]
    if not any(it.library.name in user.needed for it in libraries for user in users):
        wanted = (
            described.library.name if described else "any library that sfi has a description of"
        )
        raise StubError(f"{program} does not name {wanted} among those that it needs")
    is_whole = True
    for each in libraries:
        gaps = [*check.gaps(each, users)]
        is_whole &= not gaps
        for user, name, reason in gaps:
            print(printable(f"{each.library.name}: {name}, for {user.path.name}: {reason}"))
        if not gaps:
            print(printable(f"{each.library.name}: each function that is used has a description"))
    return is_whole


def _flags(given: argparse.Namespace) -> list[str]:
    return [*(f"-I{it}" for it in given.I), *(f"-D{it}" for it in given.D)]


def _write(given: argparse.Namespace, described: Described) -> None:
    for path, name, _ in given.dir:
        if not path.is_dir():
            raise StubError(f"{path}: not a directory")
        if name is not None and (not name.is_absolute() or ".." in name.parts):
            raise StubError(f"{name}: a directory's other name is an absolute path, with no `..`")
    link_options = [f"-L{it}" for it in given.L] + [f"--rpath-link={it}" for it in given.L]
    options = Options(
        seconds=given.timeout,
        memory_limit=given.memory,
        is_fresh=given.fresh,
        has_stdout=given.stdout,
        has_system=given.system,
        directories=given.dir,
        mode=given.mode,
        protect=given.protect,
        threads=given.threads,
        link_options=link_options,
    )
    with exiting_on_signals():
        proxy = build(described, options, given.folder)
    refused = described.description.refused
    # A function that no header declares is the library's own business.
    if missing := [
        it
        for it, reason in refused.items()
        if reason not in (interface.NOT_DECLARED, interface.OLD_VERSION)
    ]:
        count = len(missing) + len(described.description.functions)
        note = f"{len(missing)} of {count} functions have no description, and stop a program that calls them"
        print(printable(f"sfi-proxy: {proxy}: {note}; see --list and --check"), file=sys.stderr)


def _serve(given: argparse.Namespace) -> bool:
    sources = Sources(given.header, _flags(given), given.marshalling)
    described = interface.describe(_library(given), sources) if given.library else None
    if described and given.draft:
        headers = [os.path.abspath(it) if Path(it).is_file() else it for it in given.header]  # noqa: PTH100
        print(draft(described, headers or described.rules.library.headers, _flags(given)), end="")
    if described and given.list:
        for name, reason in sorted(described.description.refused.items()):
            print(printable(f"{name}: {reason}"))
    if described and given.folder:
        _write(given, described)
    return given.check is None or _check(given, described)


def main() -> int:
    die_on_interrupt()
    parser = _parser()
    # argparse would take `-lz` for an option.
    given = parser.parse_args([re.sub(r"^-l([^:].*)", r"lib\1.so", it) for it in sys.argv[1:]])
    if not (given.folder or given.check or given.draft or given.list):
        parser.error("say what to do: -o DIR, --check PROGRAM, --draft or --list")
    if given.library is None and (
        given.folder or given.draft or given.list or given.header or given.marshalling
    ):
        parser.error("name the LIBRARY")
    return status_of("sfi-proxy", lambda: 0 if _serve(given) else 1)
