"""Fill a directory with small objects for the rewriter's fuzzer to start from."""

import itertools
import sys
import tempfile
from pathlib import Path

from support import run
from support.testbin import Build, programs

POLICY_BYTE = 15
LARGEST = 16 << 10
BUILDS = [Build("gcc", "-O2"), Build("gcc", "-O2", ("-g",)), Build("gcc", "-Os", ("-g", "-gz"))]


def main(corpus: Path) -> None:
    hazards = [program for program in programs() if program.name.startswith("hazards/")]
    policies = itertools.cycle(range(8))
    for program in hazards:
        for number, build in enumerate(BUILDS):
            with tempfile.TemporaryDirectory() as folder:
                for path in program.compile(build, Path(folder)):
                    if path.stat().st_size <= LARGEST:
                        name = f"{Path(program.name).stem}-{number}-{path.name}"
                        data = bytearray(path.read_bytes())
                        data[POLICY_BYTE] = next(policies)
                        (corpus / name).write_bytes(data)
    smallest = sorted(corpus.glob("*.o"), key=lambda path: path.stat().st_size)[:2]
    run("ar", "rcs", corpus / "archive.a", *smallest)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
