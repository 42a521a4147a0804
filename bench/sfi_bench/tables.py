"""The terminal's tables."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Column, Table

from sfi_bench.hosting import Placement
from sfi_bench.overheads import Overheads, Ratio
from sfi_bench.proxies import ProxyTiming
from sfi_bench.sides import CONTROL, NATIVE, SHARED
from sfi_bench.threads import SpeedUp
from sfi_bench.timing import Timing


def duration(nanoseconds: float) -> str:
    for unit, size in ("s", 1e9), ("ms", 1e6), ("µs", 1e3):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.2f} {unit}"
    return f"{nanoseconds:.1f} ns"


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def with_interval(ratio: Ratio) -> str:
    return f"{percent(ratio.value)} ±{max(ratio.high - ratio.value, ratio.value - ratio.low) * 100:4.1f}"


def new_table(title: str, first: str, others: Sequence[str]) -> Table:
    columns = [Column(name, justify="right", overflow="fold") for name in others]
    return Table(
        Column(first, overflow="fold"),
        *columns,
        title=title,
        title_justify="left",
        box=box.SIMPLE,
        collapse_padding=True,
        min_width=len(title),
    )


def kernel_table(title: str, overheads: Overheads) -> Table:
    sides = list(overheads.geometric_mean)
    table = new_table(f"{title} (± the 95% interval's longer arm)", "kernel", [NATIVE, *sides])
    for row in overheads.rows:
        cells = map(with_interval, row.ratios.values())
        table.add_row(row.title, duration(min(row.nanoseconds[NATIVE])), *cells)
    table.add_section()
    table.add_row("geometric mean", "", *map(with_interval, overheads.geometric_mean.values()))
    worst = (max(row.ratios[side].value for row in overheads.rows) for side in sides)
    table.add_row("worst", "", *map(percent, worst))
    table.add_row(
        "worst kernel", "", *(re.sub("[ .]", "\n", overheads.worst[side]) for side in sides)
    )
    growth = overheads.mean_code_growth
    table.add_row("code growth", "", *(percent(growth[s]) if s in growth else "" for s in sides))
    return table


def program_table(overheads: Overheads) -> Table:
    sides = [side for side in overheads.geometric_mean if side != CONTROL]
    columns = [f"time\n{side}" for side in sides]
    columns += [f"code\n{side}" for side in overheads.mean_code_growth]
    table = new_table("Overhead by program (Wahbe et al., table 1)", "program", columns)

    def cells(times: dict[str, Ratio], growth: dict[str, float]) -> Iterator[str]:
        yield from (percent(times[side].value) for side in sides)
        yield from (percent(ratio) for ratio in growth.values())

    for name, times in overheads.by_program.items():
        table.add_row(name, *cells(times, overheads.code_growth[name]))
    table.add_section()
    table.add_row("all", *cells(overheads.geometric_mean, overheads.mean_code_growth))
    return table


def shared_table(overheads: Overheads) -> Table:
    columns = ["archive", "shared object", "points more"]
    table = new_table("Overhead by library, each against its own native build", "library", columns)

    def cells(times: dict[str, Ratio]) -> list[str]:
        archive, shared = times["sandbox"].value, times[SHARED].value
        return [percent(archive), percent(shared), f"{(shared - archive) * 100:+.1f}"]

    for name, times in overheads.by_program.items():
        table.add_row(name, *cells(times))
    table.add_section()
    table.add_row("all", *cells(overheads.geometric_mean))
    return table


def threads_table(speed_ups: Sequence[SpeedUp]) -> Table:
    columns = ["side", "1 worker", f"{speed_ups[0].workers} workers", "speed-up"]
    table = new_table("Codecs with worker threads", "kernel", columns)
    for row in speed_ups:
        for side, one in row.one.items():
            several = row.several[side]
            table.add_row(row.title, side, duration(one), duration(several), ratio(one, several))
    return table


def ratio(time: float, baseline: float) -> str:
    return f"{time / baseline:.2f}" if time * 10 >= baseline else f"1/{baseline / time:.0f}"


def timing_table(title: str, timings: Sequence[Timing]) -> Table:
    has_sizes = any(timing.tenfold for timing in timings)
    columns = ["time", "baseline", "its time", "ratio"]
    if has_sizes:
        columns += ["at 10x", "growth", "its growth"]
    table = new_table(title, "", columns)
    for row in timings:
        cells = [row.title, duration(row.time), row.baseline_title]
        cells += (
            [duration(row.baseline), ratio(row.time, row.baseline)] if row.baseline else ["", ""]
        )
        if row.tenfold:
            cells += [duration(row.tenfold), f"{row.tenfold / row.time:.1f}x"]
        if row.baseline and row.baseline_tenfold:
            cells.append(f"{row.baseline_tenfold / row.baseline:.1f}x")
        table.add_row(*cells)
    return table


def proxy_table(timings: Sequence[ProxyTiming]) -> Table:
    columns = ["native", "the module alone", "the proxy", "points more", "time more"]
    table = new_table("zlib through a proxy", "", columns)
    for row in timings:
        more = row.proxy - (row.module or row.native)
        points = f"{100 * more / row.native:+.1f}" if row.module else ""
        times = (duration(each) if each else "" for each in (row.native, row.module, row.proxy))
        table.add_row(row.title, *times, points, duration(max(more, 0)))
    return table


def size_table(sizes: dict[str, int]) -> Table:
    table = new_table("", "", ["size"])
    for title, size in sizes.items():
        table.add_row(title, f"{size / 1e6:,.2f} MB")
    return table


def query_table(queries: Sequence[Placement]) -> Table:
    title = "An SQLite query with a user-defined function (Wahbe et al., table 3)"
    columns = ["unprotected", "in a domain", "overhead", "in a process", "overhead"]
    table = new_table(title, "calls", columns)
    for query in queries:
        cells = [f"{query.size:,}", duration(query.plain)]
        for time in query.domain, query.process:
            cells += [duration(time), percent(time / query.plain)]
        table.add_row(*cells)
    return table
