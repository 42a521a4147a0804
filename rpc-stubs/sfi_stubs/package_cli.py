"""The command line of sfi-package."""

import argparse
import difflib
import re
import shlex
import warnings

import sfi
from sfi._tools import exiting_on_signals, printable
from sfi_stubs.reporting import say, status_of

EXAMPLES = """Examples:
  sfi-package -o safe_zlib -lz --header zlib.h
  sfi-package -o app/parser parse.o -lexpat --header parse.h --import on_element
  python -c 'import safe_zlib; print(safe_zlib.load(timeout=1).zlibVersion())'"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sfi-package",
        usage="%(prog)s -o DIR INPUT... [OPTION]...",
        description="Write what sfi.load builds as a Python package, which needs only sfi-runtime.\n"
        "The inputs are objects, archives, shared objects, -l and -L options, or one module.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # What is left out takes the default of `sfi.load`.
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument

    def repeated(option: str, dest: str, metavar: str, help: str) -> None:
        add(option, dest=dest, action="append", metavar=metavar, help=help)

    add("--version", action="version", version=f"%(prog)s {sfi.__version__}")
    add(
        "-o",
        dest="output",
        required=True,
        metavar="DIR",
        help="its last part is the name to import",
    )
    repeated("--header", "header", "FILE.h", "a path, or a name; with none, DWARF is read")
    add("--declarations", metavar="C", help="in place of a header, or after it")
    repeated("-I", "I", "DIR", "look for headers here")
    repeated("-D", "D", "NAME[=VALUE]", "define a macro")
    add("--marshalling", metavar="FILE.toml", help="directions, lengths and ownership")
    add(
        "--no-marshalling",
        dest="marshalling",
        action="store_false",
        help="use none of the files that come with sfi",
    )
    repeated("--export", "exports", "NAME", "export this besides what the header declares")
    repeated("--import", "imports", "NAME", "the host will supply this function")
    add(
        "--mode", choices=["sandbox", "match"], help="mask a stray address (default), or stop at it"
    )
    add("--protect", choices=["all", "writes"], help="confine reads too (default), or not")
    add("--threads", action="store_true", help="let it have threads")
    add("--instrument", action="store_true", help="make it count what it runs, for a profile")
    repeated("--profile", "profile", "FILE", "lay it out by this profile")
    return parser


def main() -> int:
    parser = _parser()
    # The rest is for the linker, and keeps its order.
    known, words = parser.parse_known_args()
    if not words:
        parser.error("name the library, such as -lz")
    # The linker would take a slip for an option of its own, and give its own advice.
    options = re.findall(r"--[a-z-]+", parser.format_help())
    for word in words:
        for meant in difflib.get_close_matches(word.partition("=")[0], options, 1, cutoff=0.9):
            parser.error(printable(f"there is no option {word}; did you mean {meant}?"))
    given = vars(known)
    flags = [f"-{option}{value}" for option in "ID" for value in given.pop(option, [])]
    # `sfi.package` would split an option at its spaces, and the shell has done that already.
    inputs = [f"-{shlex.quote(it[1:])}" if it.startswith("-") else it for it in words]
    warnings.showwarning = lambda message, *_, **__: say("sfi-package", message)

    def write() -> int:
        with exiting_on_signals():
            sfi.package(*inputs, flags=flags, **given)
        return 0

    return status_of("sfi-package", write)
