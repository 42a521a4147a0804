"""Builds and runs the hosts in hosts/, which time crossings, domains and system calls."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sfi_bench.build_dir import HARNESS, PACKAGE, BuildDir, Word, run, tool
from sfi_bench.timing import Timing

HOSTS = PACKAGE / "hosts"
RUST_HOST = "sfi-bench-rust"
PLACES = ["plain", "domain", "process"]

Figures = dict[str, float]

# The title, the hosts' name for the figure, and the same two for its baseline.
CROSSINGS = [
    ("call from C", "c call", "plain indirect call", "c plain call"),
    ("call from C, with --threads", "c threaded call", "plain indirect call", "c plain call"),
    ("the same, beside another writer", "c contended call", "plain indirect call", "c plain call"),
    ("the same, trusting handlers", "c trusting call", "plain indirect call", "c plain call"),
    ("call from C++ stubs", "c++ call", "plain indirect call", "c plain call"),
    ("call from Rust", "rust call", "plain indirect call", "rust plain call"),
    ("call from Python", "python call", "ctypes call", "python plain call"),
    ("sfi.load, one integer", "python integer", "ctypes", "plain python integer"),
    (
        "the same, beside 1,000 live buffers",
        "python live buffers",
        "ctypes",
        "plain python live buffers",
    ),
    ("sfi.load, 16 bytes in", "python bytes", "ctypes", "plain python bytes"),
    ("the same, new each time", "python new bytes", "ctypes", "plain python new bytes"),
    ("the same, 4 KiB", "python new 4 KiB", "ctypes", "plain python new 4 KiB"),
    ("the same, 64 KiB", "python new 64 KiB", "ctypes", "plain python new 64 KiB"),
    ("the same, 1 MiB", "python new 1 MiB", "ctypes", "plain python new 1 MiB"),
    ("sfi.load, numpy array in and out", "python array", "ctypes", "plain python array"),
    ("sfi.load, a new list as output", "python new list", "ctypes", "plain python new list"),
    ("sfi.load, 1 MiB rewritten", "python large", "ctypes and two copies", "plain python large"),
    ("the same, 16 MiB", "python huge", "ctypes and two copies", "plain python huge"),
    ("sfi.load, a struct's field", "python field", "cffi", "plain python field"),
    ("sfi.load, following 20,000 pointers", "python walk", "cffi", "plain python walk"),
    ("callback to C", "c callback", "plain indirect call", "c plain call"),
    ("callback to Rust", "rust callback", "plain indirect call", "rust plain call"),
    ("domain to domain", "link", "pipe round trip", "pipe"),
    ("domain to domain, with a constant", "link with a constant", "pipe round trip", "pipe"),
    ("domain to domain, wrapped in C", "wrapped link", "pipe round trip", "pipe"),
    ("constant answer", "constant", "pipe round trip", "pipe"),
    ("pipe round trip", "pipe", "plain indirect call", "c plain call"),
]
WITH_A_SIZE = [
    ("4 KiB in and out, C", "c buffer", "two copies", "c plain buffer"),
    ("4 KiB in and out, C++ stubs", "c++ buffer", "two copies", "c plain buffer"),
    ("4 KiB in and out, Rust", "rust buffer", "two copies", "c plain buffer"),
    ("4 KiB in and out, Python", "python buffer", "ctypes", "python plain buffer"),
    ("4 KiB in and out, domain to domain", "link buffer", "two copies", "c plain buffer"),
    ("new domain", "new domain", "fork and wait", "fork"),
    ("reset after using 4 KiB", "reset", "fork and wait", "fork"),
    ("pwrite of 4 KiB", "write", "native", "plain write"),
    ("mmap, fill and munmap 4 KiB", "map", "native", "plain map"),
]
WITHOUT_A_SIZE = [
    ("sfi.load, cached", "python load", "fork and wait", "fork"),
    ("open and close", "open", "native", "plain open"),
    ("clock_gettime", "clock", "native (vDSO)", "plain clock"),
]


@dataclass(frozen=True)
class Placement:
    """The nanoseconds that one job takes with its function in each place."""

    size: int
    plain: float
    domain: float
    process: float


@dataclass(frozen=True)
class HostResults:
    crossings: list[Timing]
    interfaces: list[Timing]
    queries: list[Placement]
    """`size` is the number of calls."""
    calls: list[Placement]
    """`size` is the number of steps in the call."""
    live_domains: Figures


def build_guest(build_dir: BuildDir, scale: int) -> Path:
    build_dir = build_dir.at(f"guest-{scale}")
    guest = build_dir.compile(HOSTS / "guest.c", "-fPIC", f"-DSCALE={scale}")
    build_dir.make("guest.so", "cc", "-shared", guest)
    run("sfi-link", "-o", build_dir.folder / "guest.sfi", guest)
    return build_dir.folder / "guest.sfi"


def loader_flags() -> list[str]:
    folders = filter(None, [os.environ.get("PKG_CONFIG_PATH"), f"{sys.prefix}/lib/pkgconfig"])
    environment = {"PKG_CONFIG_PATH": os.pathsep.join(folders)}
    return shlex.split(run("pkg-config", "--cflags", "--libs", "sfi", env=environment))


def build_host(build_dir: BuildDir, source: str, *more: Word, compiler: str = "cc") -> Path:
    host = build_dir.folder / Path(source).stem
    run(compiler, "-O2", f"-I{HARNESS}", HOSTS / source, *more, *loader_flags(), "-o", host)
    return host


def figures(*command: Word) -> Iterator[tuple[str, float]]:
    for line in run(*command).splitlines():
        name, figure = line.split("\t")
        yield name, float(figure)


class Hosts:
    def __init__(self, build_dir: BuildDir, with_sqlite: bool) -> None:
        self.modules = {scale: build_guest(build_dir, scale) for scale in (1, 10)}
        module = self.modules[1]
        guest = module.with_suffix(".o")
        stubs: list[Word] = [
            "sfi-stubs",
            module,
            "--header",
            HOSTS / "guest.h",
            "-o",
            build_dir.folder,
        ]
        run(*stubs, "--lang=c++")
        run(*stubs, "--lang=c", "--marshalling", HOSTS / "guest.toml")
        commands: list[Sequence[Word]] = [
            [build_host(build_dir, "crossings.c", guest)],
            [build_host(build_dir, "links.c", f"-I{build_dir.folder}")],
            [build_host(build_dir, "system_calls.c", guest)],
            [
                build_host(
                    build_dir, "stubs.cc", "-std=c++17", f"-I{build_dir.folder}", compiler="c++"
                )
            ],
            [tool(RUST_HOST)],
            [sys.executable, HOSTS / "python_host.py"],
        ]
        if with_sqlite:
            commands.append([build_host(build_dir, "query.c", guest, "-lsqlite3")])
        self.jobs = [(command, scale) for command in commands for scale in self.modules]
        run("sfi-link", "--threads", "-o", threaded := build_dir.folder / "threaded.sfi", guest)
        self.jobs.append(([build_host(build_dir, "threads.c", guest), threaded], 1))
        self.jobs.append(([build_host(build_dir, "break_even.c", guest)], 1))

    def measure(self, rounds: int, advance: Callable[[str], None]) -> HostResults:
        least: dict[int, Figures] = {scale: {} for scale in self.modules}
        for command, scale in self.jobs * rounds:
            for name, figure in figures(*command, self.modules[scale], str(scale)):
                least[scale][name] = min(figure, least[scale].get(name, figure))
            advance(Path(command[-1]).stem)
        return arrange(least[1], least[10], dict(figures(RUST_HOST, self.modules[1], "live")))


def arrange(usual: Figures, tenfold: Figures, live_domains: Figures) -> HostResults:
    def timings(rows: Sequence[tuple[str, str, str, str]], large: Figures) -> list[Timing]:
        return [
            Timing(title, usual[name], against, usual[base], large.get(name), large.get(base))
            for title, name, against, base in rows
        ]

    steps = sorted(int(name.split()[1]) for name in usual if name.startswith("process "))
    return HostResults(
        crossings=timings(CROSSINGS, {}),
        interfaces=timings(WITH_A_SIZE, tenfold) + timings(WITHOUT_A_SIZE, {}),
        queries=[
            Placement(int(each["query calls"]), *(each[f"query {place}"] for place in PLACES))
            for each in (usual, tenfold)
            if "query calls" in each
        ],
        calls=[Placement(n, *(usual[f"{place} {n}"] for place in PLACES)) for n in steps],
        live_domains=live_domains,
    )
