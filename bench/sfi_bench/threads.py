"""How much worker threads speed up the codecs in workers/, whose `scale` is their number."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from sfi_bench.build_dir import PACKAGE, BuildDir
from sfi_bench.measure import Times
from sfi_bench.sides import CONTROL, build_sides
from sfi_bench.suite import ELAPSED_TIME, Case, Library, Program, read_library

# The inputs have work for no more.
MOST_WORKERS = 4


@dataclass(frozen=True)
class SpeedUp:
    """The least nanoseconds of each side, with one worker and with several."""

    title: str
    workers: int
    one: dict[str, int]
    several: dict[str, int]


def worker_count() -> int:
    return min(max(len(os.sched_getaffinity(0)), 2), MOST_WORKERS)


def counterparts(libraries: Sequence[Library]) -> list[Library]:
    sources = (PACKAGE / "workers" / library.source.name for library in libraries)
    return [read_library(source) for source in sources if source.exists()]


def build(build_dir: BuildDir, library: Library, workers: int) -> Program:
    inputs = library.inputs(build_dir, ELAPSED_TIME)
    sides = build_sides(build_dir.at(library.name), inputs, ["sandbox-threads"])
    cases = [Case(kernel, scale=count) for kernel in library.kernels for count in (1, workers)]
    return Program(library.name, [side for side in sides if side.name != CONTROL], cases)


def speed_ups(times: Times) -> list[SpeedUp]:
    least = {key: {side: min(each) for side, each in sides.items()} for key, sides in times.items()}
    return [
        SpeedUp(f"{name}.{case.kernel}", case.scale, least[name, Case(case.kernel)], several)
        for (name, case), several in least.items()
        if case.scale > 1
    ]
