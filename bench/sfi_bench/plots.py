"""The plots."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sfi._tools import naming
from sfi_bench.hosting import HostResults
from sfi_bench.overheads import Overheads, Ratio
from sfi_bench.sides import CONTROL, OTHER, PROFILED, SHARED

# The first eight are Okabe and Ito's colours, which stay distinct for colour-blind readers.
STYLES = {
    CONTROL: ("#888888", "|"),
    "sandbox": ("#0072b2", "o"),
    PROFILED: ("#cc79a7", "p"),
    "sandbox-at-0": ("#000000", "x"),
    "sandbox-writes": ("#56b4e9", "s"),
    "sandbox-threads": ("#009e73", "*"),
    "match": ("#d55e00", "D"),
    "match-writes": ("#e69f00", "v"),
    SHARED: ("#882255", "d"),
    "wasm2c": ("#8c510a", "^"),
    "wasmtime": ("#6a1fb0", "P"),
}
DOMAIN, PROCESS = STYLES["sandbox"][0], STYLES["match"][0]
DOTS_PER_INCH = 130
# As many of the longest names as fit under a panel.
LEGEND_COLUMNS = 3


def style_of(side: str) -> dict[str, Any]:
    """Another installation's side is a faint copy of this one's."""
    colour, marker = STYLES[side.partition(OTHER)[0]]
    faint = {"markerfacecolor": "white", "alpha": 0.6} if OTHER in side else {}
    return {"marker": marker, "color": colour, "linestyle": "none", **faint}


def percent(fraction: float, _position: object = None) -> str:
    return f"{round(100 * fraction, 6) + 0:g}%"


def save(figure: Figure, path: Path) -> None:
    with naming(path):
        figure.savefig(path, dpi=DOTS_PER_INCH)


def draw_ratios(axes: Axes, ratios: list[dict[str, Ratio]], sides: list[str]) -> None:
    for index, side in enumerate(sides):
        value, low, high = np.array([[r[side].value, r[side].low, r[side].high] for r in ratios]).T
        rows = np.arange(len(ratios)) + (index - (len(sides) - 1) / 2) * 0.8 / len(sides)
        errors = [value - low, high - value]
        axes.errorbar(value - 1, rows, xerr=errors, label=side, ms=4, lw=1, **style_of(side))
    for row in range(0, len(ratios), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter(percent)
    axes.locator_params(axis="x", nbins=6)
    axes.tick_params(labeltop=len(ratios) > 30)
    axes.grid(axis="x", alpha=0.4)
    axes.set(xlabel="time added to native, with 95% interval", ylim=(len(ratios) - 0.5, -0.5))


def panel_of(side: str) -> str:
    """Segment matching has its own, since its scale would hide the rest."""
    return "Segment matching" if side.startswith("match") else "Sandboxing"


def overheads_figure(title: str, overheads: Overheads) -> Figure:
    titles = [row.title for row in overheads.rows] + ["geometric mean"]
    ratios = [row.ratios for row in overheads.rows] + [overheads.geometric_mean]
    sides = list(overheads.geometric_mean)
    panels: dict[str, list[str]] = {}
    for side in sides:
        panels.setdefault(panel_of(side), []).append(side)
    columns = min(len(sides), LEGEND_COLUMNS * len(panels))
    row_height = max(0.24, 0.045 * max(map(len, panels.values())))
    height = 1.7 + row_height * len(titles) + 0.25 * math.ceil(len(sides) / columns)
    figure = Figure((4 + 4 * len(panels), height), layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (name, own) in zip(row, panels.items(), strict=True):
        draw_ratios(axes, ratios, own)
        axes.set_title(name)
    row[0].set_yticks(range(len(titles)), titles, fontsize=9, parse_math=False)
    row[0].get_yticklabels()[-1].set_fontweight("bold")
    figure.suptitle(title, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    return figure


def round_duration(nanoseconds: float, _position: object = None) -> str:
    power = min(max(int(np.log10(nanoseconds) // 3), 0), 3)
    return f"{nanoseconds / 1000**power:.3g} {['ns', 'µs', 'ms', 's'][power]}"


def break_even_figure(hosts: HostResults, suite: Overheads | None) -> Figure:
    figure = Figure((13, 4.6), layout="constrained")
    measured, model = figure.subplots(1, 2)
    plain, domain, process = np.array([[c.plain, c.domain, c.process] for c in hosts.calls]).T
    measured.loglog(plain, domain / plain, "o-", color=DOMAIN, label="in a domain")
    measured.loglog(plain, process / plain, "s-", color=PROCESS, label="in another process")
    measured.yaxis.set_major_formatter("{x:g}x")
    measured.set(title="Measured on one function", ylabel="time over an unprotected call")
    measured.legend(loc="upper right")

    # A process adds a round trip to each call. A domain adds a crossing, and a share of the work.
    saved = process[0] - domain[0]
    means = suite.geometric_mean if suite else {}
    marked = {side: it.value - 1 for side, it in means.items() if side != CONTROL and it.value > 1}
    least, most = min([0.004, *marked.values()]) / 2, max([0.8, *marked.values()]) * 1.25
    overheads = np.geomspace(least, most)
    shortest, longest = saved / most / 4, saved / least
    model.loglog(saved / overheads, overheads, color="black")
    model.fill_betweenx(overheads, shortest, saved / overheads, color=DOMAIN, alpha=0.15)
    model.fill_betweenx(overheads, saved / overheads, longest, color=PROCESS, alpha=0.15)
    model.text(0.04, 0.05, "a domain is faster", color=DOMAIN, transform=model.transAxes)
    model.text(
        0.96, 0.92, "a process is faster", color=PROCESS, transform=model.transAxes, ha="right"
    )
    for side, overhead in marked.items():
        label = f"{side}: {overhead:.1%}, {round_duration(saved / overhead)}"
        model.plot(saved / overhead, overhead, label=label, **style_of(side))
    if marked:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        model.legend(title="the suite's mean, and its break-even", fontsize=9, **beside)
    model.yaxis.set_major_formatter(percent)
    model.set(xlim=(shortest, longest), ylim=(least, most), ylabel="overhead of guarded code")
    model.set_title(f"Break-even, when a domain saves {round_duration(saved)} a call")

    for axes in measured, model:
        axes.set_xlabel("native work in each call")
        axes.xaxis.set_major_formatter(round_duration)
        axes.grid(alpha=0.4)
    return figure
