"""Runs the sides of each program in turns, and keeps each round's least times."""

import os
import random
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from sfi_bench.build_dir import BenchError, failure
from sfi_bench.sides import NATIVE, Side, baseline
from sfi_bench.suite import Case, Program

# A turn is long enough to warm the caches again, and short enough that all sides see the same noise.
TURN_NANOSECONDS = 4e6
LEAST_TURNS = 3


@dataclass(frozen=True)
class Reading:
    result: object
    nanoseconds: int


Runner = Callable[[Case, int], Reading]

# For each program and case, each side's least time in each round.
Times = dict[tuple[str, Case], dict[str, list[int]]]


@contextmanager
def pinned(cpu: int) -> Iterator[None]:
    """Keep this thread, and the processes that it starts, on one processor."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def server(program: Program, side: Side) -> Iterator[Runner]:
    """Start a process that speaks harness/serve.c's protocol."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(side.command, stdin=pipe, stdout=pipe, stderr=errors) as process,
    ):

        def ask(case: Case, count: int) -> Reading:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{case.kernel} {case.scale} {count}\n".encode())
            for line in process.stdout:
                if answer := re.fullmatch(rb"sfi-bench (\w+) (\d+)\n", line):
                    return Reading(answer[1], int(answer[2]))
            status = process.wait()
            errors.seek(0)
            raise failure(f"{program.name}.{case.kernel} ({side.name})", status, errors.read())

        try:
            yield ask
        finally:
            process.kill()


@contextmanager
def launcher(program: Program, side: Side) -> Iterator[Runner]:
    """Run a program that has harness/time_main.c, once for each turn."""

    def launch(_case: Case, _count: int) -> Reading:
        command = [*side.command, *program.arguments]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False
        )
        time = re.search(rb"\nsfi-bench (\d+)\n", done.stderr)
        if done.returncode or not time:
            errors = done.stderr.decode(errors="replace") or "it did not end through exit()"
            raise failure(f"the program ({side.name})", done.returncode, errors)
        return Reading(done.stdout, int(time[1]))

    yield launch


def run_round(
    program: Program, case: Case, runners: dict[str, Runner], budget: float
) -> dict[str, int]:
    """Give each side the same number of turns, in an order that keeps changing."""

    def turn(count: int) -> dict[str, int]:
        order = random.sample(list(runners), len(runners))
        readings = {name: runners[name](case, count) for name in order}
        for name, reading in readings.items():
            if reading.result != readings[baseline(name)].result:
                raise BenchError(f"{program.name}.{case.kernel}: {name} and native disagree")
        return {name: max(readings[name].nanoseconds, 1) for name in runners}

    # The first turn prepares the input and touches its pages, so it only sets the pace.
    once = turn(1)[NATIVE]
    count = 1 if program.own_main else min(max(round(TURN_NANOSECONDS / once), 1), 1000)
    turns = max(round(budget / max(once, TURN_NANOSECONDS)), LEAST_TURNS)
    taken = [turn(count) for _ in range(turns)]
    return {name: min(each[name] for each in taken) for name in runners}


def measure(
    programs: Sequence[Program], rounds: int, milliseconds: float, advance: Callable[[str], None]
) -> Times:
    """Each round has new processes, and rounds lie far apart, so no one layout or moment decides."""
    times: Times = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for program in programs:
            start = launcher if program.own_main else server
            with ExitStack() as stack:
                runners = {
                    side.name: stack.enter_context(start(program, side)) for side in program.sides
                }
                for case in program.cases:
                    for name, time in run_round(program, case, runners, milliseconds * 1e6).items():
                        times[program.name, case][name].append(time)
                    advance(f"{program.name}.{case.kernel}")
    return times
