"""The command line."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from sfi import __version__
from sfi_bench.build_dir import Word
from sfi_bench.large import DEFAULT_LIBRARY
from sfi_bench.sides import POLICIES
from sfi_bench.suite import SCALES, choose_libraries

PARTS = ["suite", "shared", "threads", "peers", "hosts", "proxies", "large", "tools"]
EXAMPLES = """examples:
  sfi-bench -k zlib,lua.calls --policies sandbox
  sfi-bench parse.o -lexpat --function parse_all"""


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)}")
        return [choice for choice in choices if choice in text.split(",")]

    return parse


def patterns(text: str) -> list[str]:
    for pattern in text.split(","):
        if not choose_libraries([pattern]):
            raise argparse.ArgumentTypeError(f"no kernel matches {pattern!r}; --list names them")
    return text.split(",")


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def identifier(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,999}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a C identifier")
    return text


def installation(text: str) -> Path:
    for name in "sfi-link", "sfi-run":
        if not Path(text, "bin", name).is_file():
            raise argparse.ArgumentTypeError(f"{text!r} has no bin/{name}")
    return Path(text).absolute()


def parse_options(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sfi-bench",
        description="Measure what fault isolation costs, against native code.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    add = parser.add_argument_group("what to measure").add_argument
    add("--parts", type=some_of(PARTS), help=f"some of {','.join(PARTS)}")
    add(
        "-k",
        "--kernels",
        type=patterns,
        metavar="PATTERNS",
        help="such as zlib,lua.calls,'*.decode'",
    )
    for name, choices in ("--policies", POLICIES), ("--sizes", SCALES):
        add(name, type=some_of(choices), default=list(choices), help=f"some of {','.join(choices)}")
    add(
        "--against",
        type=installation,
        action="append",
        default=[],
        metavar="PREFIX",
        help="also time the suite as another installation of sfi builds and runs it",
    )
    add(
        "--large",
        default=DEFAULT_LIBRARY,
        metavar="LIBRARY",
        help="the shared object of the part `large`, by name or path (default: %(default)s)",
    )
    add("--list", action="store_true", help="name the built-in kernels")

    add = parser.add_argument_group("your own code, in place of the suite").add_argument
    add("files", nargs="*", type=Path, metavar="INPUT", help="an object, archive or shared object")
    add("-l", dest="libraries", action="append", default=[], metavar="NAME")
    add("-L", dest="folders", action="append", default=[], metavar="DIR")
    add(
        "--function",
        dest="functions",
        type=identifier,
        action="append",
        default=[],
        metavar="NAME",
        help="time `long NAME(void)`, and not `main`",
    )
    add("--args", type=shlex.split, default=[], help="the arguments of `main`, as one word")

    add = parser.add_argument_group("how").add_argument
    add("--rounds", type=at_least(2), default=6, help="default: %(default)s")
    add(
        "--milliseconds",
        type=at_least(1),
        default=24,
        help="for each side of each kernel in a round (default: %(default)s)",
    )
    cpus = sorted(os.sched_getaffinity(0))
    add("--cpu", type=int, choices=cpus, default=cpus[-1], metavar="N", help="the one to run on")
    add("--work", type=Path, metavar="DIR", help="build here, and keep the files")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("sfi-bench-results"),
        metavar="DIR",
        help="for results.json and the plots (default: %(default)s)",
    )

    options = parser.parse_intermixed_args(words)
    inputs: list[Word] = [path.absolute() for path in options.files]
    inputs += [f"-L{folder}" for folder in options.folders]
    options.inputs = inputs + [f"-l{name}" for name in options.libraries]
    options.functions = list(dict.fromkeys(options.functions))
    if options.inputs and (options.kernels or options.parts):
        parser.error("--kernels and --parts do not go with your own code")
    if not options.inputs and (options.functions or options.args):
        parser.error("--function and --args need objects or archives")
    if options.functions and options.args:
        parser.error("--args is for `main`, and does not go with --function")
    options.parts = options.parts or (["suite"] if options.inputs or options.kernels else PARTS)
    options.kernels = options.kernels or ["*"]
    return options
