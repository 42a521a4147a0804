"""Measures the domains of a large module. Prints a name and a figure on each line.

Usage: large_host.py MODULE PROGRAM, where the program loads the same libraries and ends.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import sfi

DOMAINS = 20
REPETITIONS = 30
TOUCHED = bytes(range(256)) * 256


def resident(*kinds: str) -> int:
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return sum(int(status[kind]) << 10 for kind in kinds)


def in_sealed_files() -> int:
    entries = [entry for entry in Path("/proc/self/fd").iterdir() if entry.is_symlink()]
    return sum(it.stat().st_blocks * 512 for it in entries if "sfi-module" in str(it.readlink()))


def least(step: Callable[[], object], before: Callable[[], object] = int) -> int:
    times = []
    for _ in range(REPETITIONS):
        before()
        start = time.perf_counter_ns()
        result = step()
        times.append(time.perf_counter_ns() - start)
        del result
    return min(times)


def main(path: str, program: str) -> None:
    start = time.perf_counter_ns()
    module = sfi.Module(path)
    figures = {"open": time.perf_counter_ns() - start, "shared": in_sealed_files()}
    domains = [sfi.Domain(module)]
    before = resident("RssAnon", "VmPTE")
    domains += [sfi.Domain(module) for _ in range(DOMAINS)]
    figures["private"] = (resident("RssAnon", "VmPTE") - before) // DOMAINS
    figures["new domain"] = least(lambda: sfi.Domain(module))
    first = domains[0]
    figures["reset"] = least(
        first.reset, lambda: first.write(first.allocate(len(TOUCHED)), TOUCHED)
    )
    figures["process"] = least(lambda: os.waitpid(os.posix_spawn(program, [program], {}), 0))
    for name, figure in figures.items():
        print(f"{name}\t{figure}")


if __name__ == "__main__":
    main(*sys.argv[1:])
