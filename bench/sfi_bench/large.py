"""What a large shared object costs, with all that it needs: to link, to open, and for each domain."""

import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sfi_bench.build_dir import BuildDir, Word, run, tool
from sfi_bench.hosting import HOSTS, figures
from sfi_bench.timing import Timing

DEFAULT_LIBRARY = "libarchive.so.13"

# A process of its own, as the peak that the kernel reports for children is that of them all.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter_ns()
status = subprocess.call(sys.argv[1:])
print(time.perf_counter_ns() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
sys.exit(status)
"""


@dataclass(frozen=True)
class LargeResults:
    library: str
    timings: list[Timing]
    sizes: dict[str, int]
    """In bytes."""


def measure(build_dir: BuildDir, library: Path) -> LargeResults:
    module = build_dir.folder / "large.sfi"
    source = build_dir.write("main.c", "int main(void) {}\n")
    flags = f"-Wl,--no-as-needed,--allow-shlib-undefined,-rpath,{library.parent}"
    program = build_dir.make("program", "cc", source, flags, library)
    needed = re.findall(r"=> (/.*) \(0x", run("ldd", library))
    link: list[Word] = [sys.executable, "-c", MEASURE, tool("sfi-link"), "-o", module, library]
    with tempfile.TemporaryDirectory(dir=build_dir.folder) as folder:
        cache = {"SFI_CACHE_DIR": folder, "SFI_CACHE_SIZE": "100G"}
        cold, warm = ([int(word) for word in run(*link, env=cache).split()] for _ in range(2))
    host = dict(figures(sys.executable, HOSTS / "large_host.py", module, program))
    process = "a process with it", host["process"]
    timings = [
        Timing("link, with an empty cache", cold[0]),
        Timing("link again", warm[0]),
        Timing("open and verify", host["open"]),
        Timing("new domain", host["new domain"], *process),
        Timing("reset after using 64 KiB", host["reset"], *process),
    ]
    sizes = {
        "the libraries": sum(Path(path).stat().st_size for path in [library, *needed]),
        "the module": module.stat().st_size,
        "the link's peak": cold[1],
        "memory that its domains share": int(host["shared"]),
        "private memory for each domain": int(host["private"]),
    }
    return LargeResults(library.name, timings, sizes)
