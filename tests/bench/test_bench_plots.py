"""The plots of made-up results can be read."""

import pytest

from sfi_bench import plots
from sfi_bench.hosting import HostResults, Placement
from sfi_bench.overheads import Overheads, Ratio, Row
from sfi_bench.sides import CONTROL, OTHER, POLICIES, SHARED

SUITE = [CONTROL, *POLICIES]
SIDES = {
    "suite": SUITE,
    "against": [*SUITE, *(f"{side}{OTHER}1" for side in POLICIES)],
    "shared": [CONTROL, "sandbox", SHARED],
    "peers": [*(side for side in SUITE if "match" not in side), "wasm2c", "wasmtime"],
}


def made_up(sides, most=0.14):
    values = {side: 1 + most * index / (len(sides) - 1) for index, side in enumerate(sides)}
    ratios = {side: Ratio(value, value, value) for side, value in values.items()}
    return Overheads([Row("own", "cost$_$", "", ratios, {})], {}, ratios, {}, {}, {})


def assert_whole_and_titled(figure):
    figure.draw_without_rendering()
    drawn, page = figure.get_tightbbox(), figure.bbox_inches
    assert page.contains(*drawn.p0) and page.contains(*drawn.p1)
    assert all(axes.get_title() for axes in figure.axes)


@pytest.mark.parametrize("part", SIDES)
def test_overheads(part):
    figure = plots.overheads_figure(part, made_up(SIDES[part]))
    assert_whole_and_titled(figure)
    assert sorted(text.get_text() for text in figure.legends[0].texts) == sorted(SIDES[part])
    for axes in figure.axes:
        labels = [float(it.get_text().removesuffix("%")) for it in axes.get_xticklabels()]
        assert labels == pytest.approx(100 * axes.get_xticks())


def test_no_two_sides_share_a_colour_or_a_marker():
    colours, markers = zip(*plots.STYLES.values(), strict=True)
    assert len(set(colours)) == len(set(markers)) == len(plots.STYLES)


@pytest.mark.parametrize("most", [0.001, 3])
def test_break_even_shows_every_side(most):
    calls = [Placement(size, size, size + 6, size + 6000) for size in (1, 1000, 1_000_000)]
    sides = SIDES["against"]
    figure = plots.break_even_figure(HostResults([], [], [], calls, {}), made_up(sides, most))
    assert_whole_and_titled(figure)
    model = figure.axes[1]
    marks = [line.get_xydata()[0] for line in model.get_legend_handles_labels()[0]]
    assert len(marks) == len(sides) - 1
    assert all(model.viewLim.contains(*mark) for mark in marks)
