"""Runs the chosen parts in order, and reports each as it ends."""

import argparse
import dataclasses
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress

from sfi_bench import large, peers, proxies, suite, tables, threads
from sfi_bench.build_dir import BenchError, BuildDir, run
from sfi_bench.hosting import Hosts
from sfi_bench.measure import Times, measure, pinned
from sfi_bench.overheads import Overheads, summarise
from sfi_bench.peer_sources import SOURCES
from sfi_bench.sides import find_file, find_library
from sfi_bench.suite import Library, Program
from sfi_bench.tooling import Tools

FORMAT_VERSION = 1


@contextmanager
def progress(title: str, steps: int) -> Iterator[Callable[[str], None]]:
    """The bar is drawn only when a step ends, so that it takes no time from one."""
    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=steps)
        yield lambda name: bar.update(
            task, advance=1, description=f"{title} {name:20}", refresh=True
        )


def describe_machine() -> dict[str, object]:
    return {
        "processor": re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0],
        "processors": os.cpu_count(),
        "load": os.getloadavg()[0],
        "system": platform.platform(),
        "compiler": run("cc", "--version").splitlines()[0],
    }


class Bench:
    def __init__(self, options: argparse.Namespace, build_dir: BuildDir) -> None:
        self.options = options
        self.build_dir = build_dir
        self.libraries = suite.choose_libraries(options.kernels)
        self.results: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "machine": describe_machine(),
            "settings": {name: vars(options)[name] for name in ("rounds", "milliseconds", "cpu")},
            "against": [str(prefix) for prefix in options.against],
            "left_out": [],
        }
        self.has_plots = find_spec("matplotlib") is not None
        if not self.has_plots:
            self.leave_out("the plots", "they need `pip install matplotlib`")

    def run(self) -> None:
        self.options.output.mkdir(parents=True, exist_ok=True)
        parts = {
            "suite": self.run_suite,
            "shared": self.run_shared,
            "threads": self.run_threads,
            "peers": self.run_peers,
            "hosts": self.run_hosts,
            "proxies": self.run_proxies,
            "large": self.run_large,
            "tools": self.run_tools,
        }
        for part in self.options.parts:
            parts[part](self.build_dir.at(part))
        if not self.results.keys() & parts:
            raise BenchError("nothing was measured: none of those parts can run those kernels")
        print(f"The figures{' and plots' if self.has_plots else ''} are in {self.options.output}.")

    def run_suite(self, build_dir: BuildDir) -> None:
        options = self.options
        builds = options.policies, options.against
        if options.functions:
            programs = [
                suite.build_functions(build_dir, options.inputs, options.functions, *builds)
            ]
        elif options.inputs:
            programs = [suite.build_main(build_dir, options.inputs, options.args, *builds)]
        else:
            programs = self.build_all(
                [library for library in self.libraries if self.has(library)],
                lambda library: library.build(
                    build_dir, options.policies, options.sizes, options.against
                ),
            )
        if programs:
            overheads = self.compare("suite", "Overhead by kernel", programs)
            show(tables.program_table(overheads))

    def run_shared(self, build_dir: BuildDir) -> None:
        programs = self.build_all(
            [each for each in self.libraries if self.has(each) and each.has_shared_objects()],
            lambda library: library.build(
                build_dir, ["sandbox"], self.options.sizes, with_shared=True
            ),
        )
        if programs:
            overheads = self.compare("shared", "Shared objects in place of archives", programs)
            show(tables.shared_table(overheads))

    def run_threads(self, build_dir: BuildDir) -> None:
        programs = self.build_all(
            [each for each in threads.counterparts(self.libraries) if self.has(each)],
            lambda library: threads.build(build_dir, library, threads.worker_count()),
        )
        if programs:
            speed_ups = threads.speed_ups(self.time("threads", programs))
            self.record("threads", speed_ups)
            show(tables.threads_table(speed_ups))

    def run_peers(self, build_dir: BuildDir) -> None:
        options, versions = self.options, peers.installed_peers()
        if missing := peers.missing_tools():
            return self.leave_out("the peers", f"they need {', '.join(missing)}")
        for peer in sorted(peers.SIDES.keys() - versions):
            self.leave_out(peer, "no suitable version is installed")
        libraries = [library for library in self.libraries if library.name in SOURCES]
        if versions and libraries:
            self.results["peer_versions"] = versions
            # Segment matching is for finding bugs, and the peers have nothing like it.
            policies = [policy for policy in options.policies if not policy.startswith("match")]
            programs = self.build_all(
                libraries, lambda library: peers.build(build_dir, library, policies, options.sizes)
            )
            self.compare("peers", "Against WebAssembly, from the same source", programs)

    def run_hosts(self, build_dir: BuildDir) -> None:
        with_sqlite = find_library("sqlite3") is not None
        if not with_sqlite:
            self.leave_out("the query", "it needs libsqlite3-dev")
        hosts, rounds = Hosts(build_dir, with_sqlite), self.options.rounds
        with progress("hosts", rounds * len(hosts.jobs)) as advance, pinned(self.options.cpu):
            results = hosts.measure(rounds, advance)
        self.record("hosts", results)
        live = results.live_domains
        show(
            tables.timing_table("Crossings (Wahbe et al., table 2)", results.crossings),
            tables.query_table(results.queries),
            tables.timing_table("Buffers, domains and system calls", results.interfaces),
            f"{live['count']:.0f} domains lived at once, each with {live['kibibytes']:.0f} KiB of"
            " private memory and page tables.\n",
        )
        if self.has_plots:
            from sfi_bench.plots import break_even_figure, save

            figure = break_even_figure(results, self.results.get("suite"))
            save(figure, self.options.output / "break-even.png")

    def run_proxies(self, build_dir: BuildDir) -> None:
        if find_library("z") is None or not (library := find_file(proxies.LIBRARY)):
            return self.leave_out("the proxy", "it needs zlib1g-dev")
        with pinned(self.options.cpu):
            timings = proxies.measure(build_dir, library, self.options.rounds)
        self.record("proxies", timings)
        show(tables.proxy_table(timings))

    def run_large(self, build_dir: BuildDir) -> None:
        name = self.options.large
        library = Path(name).absolute() if "/" in name else find_file(name)
        if not library or not library.is_file():
            return self.leave_out("the large library", f"{name} is not installed")
        results = large.measure(build_dir, library)
        self.record("large", results)
        title = f"{results.library}, with all that it needs"
        show(tables.timing_table(title, results.timings), tables.size_table(results.sizes))

    def run_tools(self, build_dir: BuildDir) -> None:
        tools = Tools(build_dir)
        with progress("tools", len(tools.usual)) as advance:
            timings = tools.measure(self.options.rounds // 2, advance)
        self.record("tools", timings)
        show(tables.timing_table("Build tools", timings))

    def has(self, library: Library) -> bool:
        if not (installed := library.is_installed()):
            self.leave_out(library.name, f"it needs {library.directive('package')[0]}")
        return installed

    def leave_out(self, what: str, why: str) -> None:
        print(f"sfi-bench: leaving out {what}: {why}", file=sys.stderr)
        self.results["left_out"].append(what)

    def build_all(
        self, libraries: Sequence[Library], build: Callable[[Library], Program]
    ) -> list[Program]:
        programs = []
        with progress("building", len(libraries)) as advance:
            for library in libraries:
                programs.append(build(library))
                advance(library.name)
        return programs

    def time(self, part: str, programs: Sequence[Program]) -> Times:
        options = self.options
        steps = options.rounds * sum(len(program.cases) for program in programs)
        with progress(part, steps) as advance:
            return measure(programs, options.rounds, options.milliseconds, advance)

    def compare(self, part: str, title: str, programs: Sequence[Program]) -> Overheads:
        with pinned(self.options.cpu):
            overheads = summarise(programs, self.time(part, programs))
        self.record(part, overheads)
        show(tables.kernel_table(title, overheads))
        if self.has_plots:
            from sfi_bench.plots import overheads_figure, save

            save(overheads_figure(title, overheads), self.options.output / f"{part}.png")
        return overheads

    def record(self, part: str, results: object) -> None:
        self.results[part] = results
        text = json.dumps(self.results, default=dataclasses.asdict, indent=1)
        BuildDir(self.options.output).write("results.json", text + "\n")


def show(*shown: RenderableType) -> None:
    # A pipe has no width, and its reader wants whole rows.
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(*shown)
