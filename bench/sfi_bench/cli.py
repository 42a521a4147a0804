"""The entry point."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sfi._tools import describe, exiting_on_signals, printable
from sfi_bench.build_dir import BenchError, BuildDir
from sfi_bench.options import parse_options
from sfi_bench.suite import choose_libraries


def main(words: Sequence[str] | None = None) -> None:
    options = parse_options(words)
    if options.list:
        for library in choose_libraries(options.kernels):
            print(*(f"{library.name}.{kernel}" for kernel in library.kernels), sep="\n")
        return
    # This takes a while to import, and --help should not wait for it.
    from sfi_bench.parts import Bench

    try:
        with exiting_on_signals(), tempfile.TemporaryDirectory(prefix="sfi-bench-") as scratch:
            Bench(options, BuildDir(Path(options.work or scratch).resolve())).run()
    except (BenchError, OSError) as error:
        text = describe(error) if isinstance(error, OSError) else str(error)
        sys.exit(f"sfi-bench: {printable(' '.join(text.split()))}")
