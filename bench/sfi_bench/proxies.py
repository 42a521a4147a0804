"""What a proxy of zlib costs: beside the module alone, and as a program starts."""

import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

from sfi_bench.build_dir import BuildDir, run
from sfi_bench.hosting import build_host, figures

LIBRARY = "libz.so.1"
STARTER = """
#include <zlib.h>
int main(int count, char **words) { return count > 1 && crc32(0, 0, 0); }
"""


@dataclass(frozen=True)
class ProxyTiming:
    """Times are in nanoseconds."""

    title: str
    native: float
    module: float | None
    proxy: float


def _text() -> str:
    """Words whose frequencies are as uneven as a language's, so that it compresses about as well."""
    pick = random.Random(1)
    words = ["".join(pick.choices("etaoinshrdlucmfwyp", k=pick.randint(2, 9))) for _ in range(5000)]
    return " ".join(pick.choices(words, [1 / rank for rank in range(1, 5001)], k=500_000))


def _start(command: list[str], environment: dict[str, str]) -> int:
    before = time.perf_counter_ns()
    os.waitpid(os.posix_spawn(command[0], command, environment), 0)
    return time.perf_counter_ns() - before


def measure(build_dir: BuildDir, library: Path, rounds: int) -> list[ProxyTiming]:
    folder, module = build_dir.folder / "proxies", build_dir.folder / "z.sfi"
    run("sfi-proxy", library, "-o", folder)
    run("sfi-link", "-o", module, library)
    host, text = build_host(build_dir, "proxied.c", "-ldl"), build_dir.write("text", _text())
    least: dict[str, dict[str, float]] = {}
    for name, figure in figures(host, library, module, folder / LIBRARY, text, str(4 * rounds)):
        title, side = name.split("/")
        least.setdefault(title, {})[side] = min(figure, least.get(title, {}).get(side, figure))
    timings = [ProxyTiming(title, **sides) for title, sides in least.items()]

    starter = str(build_dir.make("starter", "cc", build_dir.write("starter.c", STARTER), library))
    environments: list[dict[str, str]] = [{}, {"LD_LIBRARY_PATH": str(folder)}]
    for title, command in ("that makes no call", [starter]), ("that makes one", [starter, "call"]):
        run(*command, env=environments[1])
        times = [[_start(command, each) for each in environments] for _ in range(4 * rounds)]
        native, proxy = map(min, zip(*times, strict=True))
        timings.append(ProxyTiming(f"a whole program {title}", native, None, proxy))
    return timings
