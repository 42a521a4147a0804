"""The command line of sfi-inspect."""

import argparse
import signal
import sys
import warnings
from pathlib import Path

from sfi import __version__
from sfi._tools import die_on_interrupt, printable
from sfi.inspect.inputs import load
from sfi.inspect.listing import listings
from sfi.inspect.records import BadInput
from sfi.inspect.summary import summary

EXAMPLES = """Examples:
  sfi-inspect z.sfi                 the guards in a module, and what they add to its size
  sfi-inspect libz.a                the same for an archive that is yet to be rewritten
  sfi-inspect z.sfi -f adler32      one function, before and after"""


def report(path: Path, function: str | None) -> list[str]:
    binaries, was_plain = load(path)
    if function is not None:
        lines = list(listings(binaries, function))
        if not lines:
            raise BadInput(f"it has no rewritten function named {function}")
        return lines

    is_archive = not binaries or binaries[0].member
    kind = f"archive of {len(binaries):,} objects" if is_archive else binaries[0].kind
    state = "as it would be rewritten with" if was_plain else "rewritten with"
    policies = " and ".join(sorted({str(binary.policy) for binary in binaries})) or "any policy"
    return [f"{path}: {kind}, {state} {policies}", *summary(binaries)]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="sfi-inspect",
        description="Show what the rewriter did, or would do, to an object, a library or a module.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "-f", "--function", metavar="SYMBOL", help="list a function before and after, side by side"
    )
    arguments = parser.parse_args()
    die_on_interrupt()
    # End quietly when piped into `head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # LIEF warns of each field whose value it has no name for.
    warnings.simplefilter("ignore", RuntimeWarning)

    try:
        lines = report(arguments.file, arguments.function)
    except (BadInput, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        print(printable(f"sfi-inspect: {arguments.file}: {cause}"), file=sys.stderr)
        return 1
    try:
        with open(sys.stdout.fileno(), "w", errors="backslashreplace", closefd=False) as output:
            print("\n".join(map(printable, lines)), file=output)
    except OSError as error:
        print(f"sfi-inspect: cannot write to standard output: {error.strerror}", file=sys.stderr)
        return 1
    return 0
