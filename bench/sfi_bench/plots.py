"""The plots."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from sfi._tools import naming
from sfi_bench.hosting import HostResults
from sfi_bench.overheads import Overheads, Ratio
from sfi_bench.sides import CONTROL, OTHER, PROFILED, SHARED

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
STYLES = {
    CONTROL: ("#888888", "|"),
    "sandbox": ("#0072b2", "o"),
    PROFILED: ("#cc79a7", "p"),
    "sandbox-at-0": ("#000000", "x"),
    "sandbox-writes": ("#56b4e9", "s"),
    "sandbox-threads": ("#009e73", "*"),
    SHARED: ("#cc79a7", "d"),
    "match": ("#d55e00", "D"),
    "match-writes": ("#e69f00", "v"),
    "wasm2c": ("#009e73", "^"),
    "wasmtime": ("#cc79a7", "P"),
}
DOMAIN, PROCESS = STYLES["sandbox"][0], STYLES["match"][0]
DOTS_PER_INCH = 130


def draw_ratios(axes: Axes, ratios: list[dict[str, Ratio]], sides: list[str]) -> None:
    for index, side in enumerate(sides):
        value, low, high = np.array([[r[side].value, r[side].low, r[side].high] for r in ratios]).T
        rows = np.arange(len(ratios)) + (index - (len(sides) - 1) / 2) * 0.7 / len(sides)
        colour, marker = STYLES[side.partition(OTHER)[0]]
        style: dict[str, Any] = {"fmt": marker, "color": colour, "ms": 4, "lw": 1}
        if OTHER in side:
            style |= {"markerfacecolor": "white", "alpha": 0.6}
        axes.errorbar(value - 1, rows, xerr=[value - low, high - value], label=side, **style)
    for row in range(0, len(ratios), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(labeltop=len(ratios) > 30)
    axes.grid(axis="x", alpha=0.4)
    axes.set(xlabel="time over native, with 95% interval", ylim=(len(ratios) - 0.5, -0.5))


def plot_overheads(title: str, overheads: Overheads, path: Path) -> None:
    """Segment matching has a panel of its own, since its scale would hide the rest."""
    titles = [row.title for row in overheads.rows] + ["geometric mean"]
    ratios = [row.ratios for row in overheads.rows] + [overheads.geometric_mean]
    matching = [side for side in overheads.geometric_mean if side.startswith("match")]
    others = [side for side in overheads.geometric_mean if side not in matching]
    panels = [others, matching] if matching else [others]
    figure = Figure((4 + 4 * len(panels), 1.8 + 0.24 * len(titles)), layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, sides in zip(row, panels, strict=True):
        draw_ratios(axes, ratios, sides)
    row[0].set_yticks(range(len(titles)), titles, fontsize=9)
    row[0].get_yticklabels()[-1].set_fontweight("bold")
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=len(overheads.geometric_mean), frameon=False)
    with naming(path):
        figure.savefig(path, dpi=DOTS_PER_INCH)


def round_duration(nanoseconds: float, _position: object = None) -> str:
    power = min(max(int(np.log10(nanoseconds) // 3), 0), 3)
    return f"{nanoseconds / 1000**power:.3g} {['ns', 'µs', 'ms', 's'][power]}"


def plot_break_even(hosts: HostResults, suite: Overheads | None, path: Path) -> None:
    figure = Figure((11, 4.6), layout="constrained")
    measured, model = figure.subplots(1, 2)
    plain, domain, process = np.array([[c.plain, c.domain, c.process] for c in hosts.calls]).T
    measured.loglog(plain, domain / plain, "o-", color=DOMAIN, label="in a domain")
    measured.loglog(plain, process / plain, "s-", color=PROCESS, label="in another process")
    measured.yaxis.set_major_formatter("{x:g}x")
    measured.set(title="Measured on one function", ylabel="time over an unprotected call")

    # A process adds a round trip to each call. A domain adds a crossing, and a share of the work.
    saved = process[0] - domain[0]
    overheads = np.geomspace(0.002, 1)
    model.loglog(saved / overheads, overheads, color="black")
    model.fill_betweenx(overheads, 1, saved / overheads, color=DOMAIN, alpha=0.15)
    model.fill_betweenx(overheads, saved / overheads, 1e9, color=PROCESS, alpha=0.15)
    model.text(0.04, 0.05, "a domain is faster", color=DOMAIN, transform=model.transAxes)
    model.text(
        0.96, 0.92, "a process is faster", color=PROCESS, transform=model.transAxes, ha="right"
    )
    for side, ratio in suite.geometric_mean.items() if suite else ():
        if side != CONTROL and (overhead := ratio.value - 1) > 0:
            colour, marker = STYLES[side]
            label = f"{side}: {overhead:.1%}, {round_duration(saved / overhead)}"
            model.plot(saved / overhead, overhead, marker, color=colour, label=label)
    model.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    model.set(xlim=(saved / 4, saved * 500), ylim=(0.002, 1), ylabel="overhead of guarded code")
    model.set_title(f"Break-even, when a domain saves {round_duration(saved)} a call")

    for axes in measured, model:
        axes.set_xlabel("native work in each call")
        axes.xaxis.set_major_formatter(FuncFormatter(round_duration))
        axes.grid(alpha=0.4)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc=(0.03, 0.11) if axes is model else "upper right")
    with naming(path):
        figure.savefig(path, dpi=DOTS_PER_INCH)
