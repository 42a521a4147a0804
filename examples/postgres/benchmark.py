"""Times queries of a million calls of overlap.o, in a domain and unprotected."""

import argparse
import re
import statistics

from server import EXAMPLE, Server, temporary_server

QUERIES = {
    "join: an index finds candidates, and the function decides": (
        "SELECT count(*) FILTER (WHERE {function}(p.outline, d.outline)), count(*)"
        " FROM district d JOIN parcel p ON box(p.outline) && box(d.outline)"
    ),
    "scan: a large region, so each call does the exact test": (
        "SELECT count(*) FILTER (WHERE {function}(outline, :'country')), count(*) FROM parcel"
    ),
    "scan: a small region, so nearly every call returns at once": (
        "SELECT count(*) FILTER (WHERE {function}(outline, :'town')), count(*) FROM parcel"
    ),
}
SIDES = PLAIN, DOMAIN = "unprotected_overlap", "overlap"
SETTINGS = "SET jit = off; SET max_parallel_workers_per_gather = 0; SET work_mem = '64MB';"


def measure(server: Server, rows: int, rounds: int) -> None:
    """One backend runs it all. The two sides take turns, and turns to go first."""
    turns = [
        (title, side)
        for title in QUERIES
        for number in range(rounds + 1)
        for side in (SIDES if number % 2 else SIDES[::-1])
    ]
    script = [rf"\set rows {rows}", (EXAMPLE / "shapes.sql").read_text(), SETTINGS, r"\timing on"]
    script += [QUERIES[title].format(function=side) + ";" for title, side in turns]
    answers = re.findall(r"(\d+)\|(\d+)\nTime: ([\d.]+) ms", server.sql("\n".join(script)))
    results = list(zip(turns, answers, strict=True))

    print("| query | calls | unprotected | in a domain | overhead | median of rounds | per call |")
    print("|---|---|---|---|---|---|---|")
    for title in QUERIES:
        own = [(side, answer) for (name, side), answer in results if name == title]
        counts = {(found, int(calls)) for _, (found, calls, _) in own}
        if len(counts) != 1:
            raise SystemExit(f"{title}: the answers differ: {counts}")
        calls = counts.pop()[1]
        # The first round warms up.
        plain, domain = (
            [float(answer[2]) for side, answer in own if side == wanted][1:] for wanted in SIDES
        )
        median = statistics.median(b / a for a, b in zip(plain, domain, strict=True))
        print(
            f"| {title} | {calls:,} | {min(plain):.1f} ms | {min(domain):.1f} ms"
            f" | {min(domain) / min(plain) - 1:.1%} | {median - 1:.1%}"
            f" | {(min(domain) - min(plain)) * 1e6 / calls:.0f} ns |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=21, help="the least time of these counts")
    options = parser.parse_args()
    with temporary_server() as server:
        measure(server, options.rows, options.rounds)


if __name__ == "__main__":
    main()
