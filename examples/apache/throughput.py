"""Times Apache as it renders Markdown with discount in a domain, and unprotected."""

import argparse
import ctypes
import re
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from httpd import EXAMPLE, MODELS, Server, add_page, temporary_build, temporary_server

# Pages are the first so many KiB of this.
SOURCE = EXAMPLE.parents[1] / "docs/hosts.md"
SIZES = 1, 4, 24
CLIENTS = 4


class Turn(NamedTuple):
    """Seconds for each request."""

    elapsed: float
    processor: float


def processor_seconds(processes: set[int]) -> float:
    total, clock = 0.0, ctypes.c_int()
    for process in processes:
        if ctypes.CDLL(None).clock_getcpuclockid(process, ctypes.byref(clock)):
            raise SystemExit("a child of the server has ended")
        total += time.clock_gettime(clock.value)
    return total


def url(server: Server, page: str) -> str:
    return f"http://127.0.0.1:{server.port}/{page}"


def turn(server: Server, page: str, requests: int) -> Turn:
    children = server.children()
    before = processor_seconds(children)
    command = ["ab", "-q", "-k", f"-c{CLIENTS}", f"-n{requests}", url(server, page)]
    report = subprocess.check_output(command, text=True)
    rate = re.search(r"Requests per second: +([\d.]+)", report)
    if not rate or "Non-2xx" in report or not re.search(r"Failed requests: +0\n", report):
        raise SystemExit(report + server.log())
    return Turn(1 / float(rate[1]), (processor_seconds(children) - before) / requests)


def compare(plain: Server, domain: Server, page: str, requests: int, rounds: int) -> str:
    """The two sides take turns, and turns to go first. The first round warms up."""
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    if fetch(url(plain, page)).read() != fetch(url(domain, page)).read():
        raise SystemExit(f"{page}: the answers differ")
    results = []
    for number in range(rounds + 1):
        order = (plain, domain) if number % 2 else (domain, plain)
        turns = {server: turn(server, page, requests) for server in order}
        results.append((turns[plain], turns[domain]))
    del results[0]
    rates = [
        1 / statistics.median(each.elapsed for each in side) for side in zip(*results, strict=True)
    ]
    lost = statistics.median(1 - a.elapsed / b.elapsed for a, b in results)
    by_processor = statistics.median(1 - a.processor / b.processor for a, b in results)
    return f"{rates[0]:,.0f} | {rates[1]:,.0f} | {lost:.1%} | {by_processor:.1%}"


def measure(build: Path, requests: int, rounds: int) -> None:
    print("| page | unprotected, requests/s | in a domain | throughput lost | by processor time |")
    print("|---|---|---|---|---|")
    for size in SIZES:
        add_page(build, f"{size}.md", SOURCE.read_bytes()[: size << 10])
    for model in MODELS:
        with (
            temporary_server(build, model, "mod_markdown_unprotected.so") as plain,
            temporary_server(build, model) as domain,
        ):
            for size in SIZES:
                count = max(CLIENTS, requests // size)
                figures = compare(plain, domain, f"{size}.md", count, rounds)
                print(f"| {size} KiB, {model} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000, help="in a turn, for a page of 1 KiB")
    parser.add_argument("--rounds", type=int, default=41, help="the median of these counts")
    options = parser.parse_args()
    with temporary_build() as build:
        measure(build, options.requests, options.rounds)


if __name__ == "__main__":
    main()
