"""What there is to measure: the built-in kernels, or a user's own objects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from sfi_bench.build_dir import HARNESS, PACKAGE, BuildDir, Word
from sfi_bench.sides import (
    Side,
    Training,
    build_shared_sides,
    build_sides,
    find_file,
    find_library,
    own_library,
)

SCALES = {"small": 1, "large": 10}
# A profile is made from the small input with this seed, so that no timed input has the same data.
TRAINING_SEED = "2"
TRAINING_RUNS = 4
ELAPSED_TIME = "-DKERNEL_CLOCK=CLOCK_MONOTONIC"
SERVER = [HARNESS / "serve.c", HARNESS / "samples.c"]
FUNCTION_KERNEL = """
uint64_t sfi_bench_run_{index}(void) __asm__("{name}");
static struct kernel sfi_bench_kernel_{index} = {{"{name}", NULL, sfi_bench_run_{index}}};
__attribute__((constructor)) static void sfi_bench_add_{index}(void) {{
    add_kernel(&sfi_bench_kernel_{index});
}}
"""


@dataclass(frozen=True)
class Case:
    kernel: str
    size: str = ""
    scale: int = 1


@dataclass(frozen=True)
class Program:
    """Sides that are ready to run. With `own_main`, each repetition is a new process."""

    name: str
    sides: Sequence[Side]
    cases: Sequence[Case]
    own_main: bool = False
    arguments: Sequence[str] = field(default_factory=list)


@dataclass(frozen=True)
class Library:
    """A file of kernels, and those of its kernels that were chosen."""

    source: Path
    kernels: Sequence[str]

    @property
    def name(self) -> str:
        return self.source.stem

    def directive(self, name: str) -> list[str]:
        found = re.search(rf"^// @{name}: (.*)", self.source.read_text(), re.MULTILINE)
        return found[1].split() if found else []

    def is_installed(self) -> bool:
        names = (option.removeprefix("-l") for option in self.directive("link"))
        return all(find_file(name[1:]) if name[0] == ":" else find_library(name) for name in names)

    def has_shared_objects(self) -> bool:
        own = [name for option in self.directive("link") if (name := own_library(option))]
        return bool(own) and all(find_library(name, "so") for name in own)

    def cases(self, sizes: Sequence[str]) -> list[Case]:
        return [Case(kernel, size, SCALES[size]) for kernel in self.kernels for size in sizes]

    def inputs(self, build_dir: BuildDir, *server_flags: str) -> list[Word]:
        kernels = build_dir.at(self.name).compile(self.source, *self.directive("flags"))
        server = [build_dir.compile(source, *server_flags) for source in SERVER]
        return [kernels, *server, *self.directive("link")]

    def build(
        self,
        build_dir: BuildDir,
        policies: Sequence[str],
        sizes: Sequence[str],
        others: Sequence[Path] = (),
        with_shared: bool = False,
    ) -> Program:
        own, inputs = build_dir.at(self.name), self.inputs(build_dir)
        sides = build_sides(own, inputs, policies, others, training_of(self.kernels))
        sides += build_shared_sides(own, inputs) if with_shared else []
        return Program(self.name, sides, self.cases(sizes))


def training_of(kernels: Sequence[str]) -> Training:
    requests = (f"{kernel} {SCALES['small']} {TRAINING_RUNS}\n" for kernel in kernels)
    return Training([TRAINING_SEED], "".join(requests))


def read_library(source: Path) -> Library:
    return Library(source, re.findall(r"^KERNEL\((\w+)", source.read_text(), re.MULTILINE))


def choose_libraries(patterns: Sequence[str] = ("*",)) -> list[Library]:
    """A pattern matches `library` or `library.kernel`."""
    libraries = []
    for source in sorted((PACKAGE / "kernels").iterdir()):
        kernels = [
            kernel
            for kernel in read_library(source).kernels
            if any(
                fnmatchcase(name, pattern)
                for name in (source.stem, f"{source.stem}.{kernel}")
                for pattern in patterns
            )
        ]
        if kernels:
            libraries.append(Library(source, kernels))
    return libraries


def build_functions(
    build_dir: BuildDir,
    inputs: Sequence[Word],
    functions: Sequence[str],
    policies: Sequence[str],
    others: Sequence[Path],
) -> Program:
    """Make a kernel of each `long function(void)`. The names must be C identifiers."""
    source = '#include "kernel.h"\nvoid restart_random(void) {}\n' + "".join(
        FUNCTION_KERNEL.format(name=name, index=index) for index, name in enumerate(functions)
    )
    # The harness's own names must not meet the user's.
    shared = "add_kernel", "produced", "restart_random", "scale", "sample_seed"
    renames = [f"-D{name}=sfi_bench_{name}" for name in shared]
    sources = build_dir.write("functions.c", source), HARNESS / "serve.c"
    # The user's code may have threads.
    clock = "-DKERNEL_CLOCK=CLOCK_PROCESS_CPUTIME_ID"
    harness = [build_dir.at("harness").compile(path, *renames, clock) for path in sources]
    sides = build_sides(build_dir, [*harness, *inputs], policies, others, training_of(functions))
    return Program("own", sides, [Case(name) for name in functions])


def build_main(
    build_dir: BuildDir,
    inputs: Sequence[Word],
    arguments: Sequence[str],
    policies: Sequence[str],
    others: Sequence[Path],
) -> Program:
    inputs = [build_dir.compile(HARNESS / "time_main.c"), *inputs]
    sides = build_sides(build_dir, inputs, policies, others, Training(arguments))
    return Program("own", sides, [Case("main")], own_main=True, arguments=arguments)
