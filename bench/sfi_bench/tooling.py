"""Times the command-line tools, on a real archive and on generated inputs of two sizes."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sfi_bench.build_dir import HARNESS, BenchError, BuildDir, Word, run
from sfi_bench.sides import find_library
from sfi_bench.timing import Timing

FUNCTIONS = 2000
LANGUAGES = ["c", "c++", "rust", "python"]

# For each title: the command, and the baseline's if there is one.
Jobs = dict[str, Sequence[Sequence[Word]]]


def rewriting(build_dir: BuildDir, path: Path) -> Sequence[Sequence[Word]]:
    return [["sfi-rewrite", path, "-o", build_dir.folder / "rewritten"], ["objdump", "-d", path]]


def generated_jobs(build_dir: BuildDir, functions: int) -> Jobs:
    build_dir = build_dir.at(str(functions))
    plain = build_dir.compile(HARNESS / "functions.S", f"-DFUNCTIONS={functions}")
    member = build_dir.compile(HARNESS / "samples.c")
    archive, guarded, module = (
        build_dir.folder / name for name in ("all.a", "guarded.o", "all.sfi")
    )
    archive.unlink(missing_ok=True)
    run("ar", "qcs", archive, *[member] * (functions // 100))
    run("sfi-rewrite", plain, "-o", guarded)
    # This also puts the rewritten C library in the cache.
    run("sfi-link", "-o", module, guarded)
    declarations = (
        f"struct record_{n} {{ long key; const char *name; }};\n"
        f"long function_{n}(struct record_{n} *records, unsigned long count);\n"
        for n in range(0, functions, 40)
    )
    header = build_dir.write("all.h", "".join(declarations))
    main = build_dir.compile(build_dir.write("main.c", "int main(void) {}\n"))
    stubs: list[Word] = ["sfi-stubs", module, "--header", header, "-o", build_dir.folder / "stubs"]
    jobs: Jobs = {
        "rewrite an object": rewriting(build_dir, plain),
        "rewrite an archive": rewriting(build_dir, archive),
        "link": [
            ["sfi-link", "-o", build_dir.folder / "linked.sfi", guarded],
            ["cc", "-static-pie", "-o", build_dir.folder / "linked", main, plain],
        ],
        "verify": [["sfi-verify", module], ["objdump", "-d", module]],
    }
    for language in LANGUAGES:
        jobs[f"stubs for {language}"] = [[*stubs, "--lang", language]]
    return jobs


def elapsed(command: Sequence[Word]) -> float:
    start = time.perf_counter_ns()
    run(*command, quiet=True)
    return time.perf_counter_ns() - start


class Tools:
    def __init__(self, build_dir: BuildDir, functions: int = FUNCTIONS) -> None:
        libc = find_library("c")
        if not libc:
            raise BenchError("libc.a is not installed")
        self.usual = {"rewrite libc.a": rewriting(build_dir, libc)} | generated_jobs(
            build_dir, functions
        )
        self.tenfold = generated_jobs(build_dir, 10 * functions)

    def measure(self, rounds: int, advance: Callable[[str], None]) -> list[Timing]:
        timings = []
        for title, commands in self.usual.items():
            both = [*commands, *self.tenfold.get(title, [])]
            taken = [[elapsed(command) for command in both] for _ in range(rounds)]
            least = [min(times) for times in zip(*taken, strict=True)]
            if len(commands) == 1:
                timings.append(Timing(title, least[0], tenfold=least[1]))
            else:
                baseline_title = " ".join(map(str, commands[1][:2]))
                timings.append(Timing(title, least[0], baseline_title, *least[1:]))
            advance(title)
        return timings
