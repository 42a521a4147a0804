"""What there is to measure: the built-in kernels, or a user's own objects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from sfi_bench.sides import Side, build_shared_sides, build_sides, find_library, own_library
from sfi_bench.workshop import HARNESS, PACKAGE, Word, Workshop

SCALES = {"small": 1, "large": 10}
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

    @property
    def scale(self) -> int:
        return SCALES.get(self.size, 1)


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
    """A file in kernels/, and those of its kernels that were chosen."""

    source: Path
    kernels: Sequence[str]

    @property
    def name(self) -> str:
        return self.source.stem

    def directive(self, name: str) -> list[str]:
        found = re.search(rf"^// @{name}: (.*)", self.source.read_text(), re.MULTILINE)
        return found[1].split() if found else []

    def is_installed(self) -> bool:
        return all(find_library(option.removeprefix("-l")) for option in self.directive("link"))

    def has_shared_objects(self) -> bool:
        own = [name for option in self.directive("link") if (name := own_library(option))]
        return bool(own) and all(find_library(name, "so") for name in own)

    def cases(self, sizes: Sequence[str]) -> list[Case]:
        return [Case(kernel, size) for kernel in self.kernels for size in sizes]

    def build(
        self,
        shop: Workshop,
        policies: Sequence[str],
        sizes: Sequence[str],
        with_shared: bool = False,
    ) -> Program:
        own = shop.at(self.name)
        kernels = own.compile(self.source, *self.directive("flags"))
        inputs: list[Word] = [kernels, *map(shop.compile, SERVER), *self.directive("link")]
        sides = build_sides(own, inputs, policies)
        sides += build_shared_sides(own, inputs) if with_shared else []
        return Program(self.name, sides, self.cases(sizes))


def choose_libraries(patterns: Sequence[str] = ("*",)) -> list[Library]:
    """A pattern matches `library` or `library.kernel`."""
    libraries = []
    for source in sorted((PACKAGE / "kernels").iterdir()):
        kernels = [
            kernel
            for kernel in re.findall(r"^KERNEL\((\w+)", source.read_text(), re.MULTILINE)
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
    shop: Workshop, inputs: Sequence[Word], functions: Sequence[str], policies: Sequence[str]
) -> Program:
    """Make a kernel of each `long function(void)`. The names must be C identifiers."""
    source = '#include "kernel.h"\nvoid restart_random(void) {}\n' + "".join(
        FUNCTION_KERNEL.format(name=name, index=index) for index, name in enumerate(functions)
    )
    # The harness's own names must not meet the user's.
    shared = "add_kernel", "produced", "restart_random", "scale"
    renames = [f"-D{name}=sfi_bench_{name}" for name in shared]
    sources = shop.write("functions.c", source), HARNESS / "serve.c"
    harness = [shop.at("harness").compile(path, *renames) for path in sources]
    sides = build_sides(shop, [*harness, *inputs], policies)
    return Program("own", sides, [Case(name) for name in functions])


def build_main(
    shop: Workshop, inputs: Sequence[Word], arguments: Sequence[str], policies: Sequence[str]
) -> Program:
    sides = build_sides(shop, [shop.compile(HARNESS / "time_main.c"), *inputs], policies)
    return Program("own", sides, [Case("main")], own_main=True, arguments=arguments)
