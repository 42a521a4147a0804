"""The command line of sfi-inspect."""

import argparse
import json
import os
import signal
import sys
import warnings
from pathlib import Path

from sfi import __version__
from sfi._tools import PACKAGED_MODULE, die_on_interrupt, printable
from sfi.inspect.changes import compare
from sfi.inspect.cyclonedx import bill_of_materials
from sfi.inspect.inputs import load
from sfi.inspect.inventory import list_inputs
from sfi.inspect.listing import listings
from sfi.inspect.records import BadInput
from sfi.inspect.summary import recorded_inputs, summary

EXAMPLES = """Examples:
  sfi-inspect z.sfi                 the guards in a module, and what they add to its size
  sfi-inspect libz.a                the same for an archive that is yet to be rewritten
  sfi-inspect z.sfi -f adler32      one function, before and after
  sfi-inspect z.sfi --inputs        the files and packages that it was made from
  sfi-inspect z.sfi --changed       those that have had an update since"""

# 1 is for a bad file, and 2 for a bad command line.
STALE = 3


def report(path: Path, function: str | None, lists_all: bool = False) -> list[str]:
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
    return [f"{path}: {kind}, {state} {policies}", *summary(binaries, lists_all)]


def report_inputs(arguments: argparse.Namespace) -> tuple[list[str], int]:
    """Also returns the exit status."""
    path: Path = arguments.file
    binaries, _ = load(path)
    inputs = recorded_inputs(binaries)
    if not inputs:
        raise BadInput("it has no record of its inputs; make it again with this release")
    if arguments.changed:
        changes = compare(inputs, arguments.folders)
        return list(changes.lines()), STALE if changes.is_stale else 0
    if arguments.cyclonedx:
        is_program = binaries[0].kind == "program module"
        document = bill_of_materials(printable(path.name), path.read_bytes(), is_program, inputs)
        return json.dumps(document, indent=2).splitlines(), 0
    return list(list_inputs(inputs)), 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sfi-inspect",
        description="Show what the rewriter did, or would do, to an object, a library or a module.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("file", type=Path, metavar="FILE")
    views = parser.add_mutually_exclusive_group()
    views.add_argument(
        "-f", "--function", metavar="SYMBOL", help="list a function before and after, side by side"
    )
    for option, purpose in {
        "--symbols": "list every export, import, kept section and trap in the summary",
        "--inputs": "list the files that it was made from, with their digests and packages",
        "--cyclonedx": "print those as a bill of materials, in CycloneDX JSON",
        "--changed": f"say which have changed on this machine; the status is then {STALE}",
    }.items():
        views.add_argument(option, action="store_true", help=purpose)
    parser.add_argument(
        "-L",
        dest="folders",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="with --changed, look here for the inputs that were not installed",
    )
    arguments = parser.parse_args()
    # The folder that sfi-package has written stands for its module.
    if os.path.isfile(packaged := arguments.file / PACKAGED_MODULE):  # noqa: PTH113
        arguments.file = packaged
    if arguments.folders and not arguments.changed:
        parser.error("-L needs --changed")
    for folder in arguments.folders:
        if not os.path.isdir(folder):  # noqa: PTH112
            parser.error(printable(f"-L {folder}: no such folder"))
    return arguments


def main() -> int:
    arguments = parse_arguments()
    die_on_interrupt()
    # End quietly when piped into `head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # LIEF warns of each field whose value it has no name for.
    warnings.simplefilter("ignore", RuntimeWarning)

    try:
        if arguments.inputs or arguments.cyclonedx or arguments.changed:
            lines, status = report_inputs(arguments)
        else:
            lines, status = report(arguments.file, arguments.function, arguments.symbols), 0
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
    return status
