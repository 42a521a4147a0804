"""The method's arithmetic and its schedule, on made-up times."""

from collections import Counter

import pytest

from sfi_bench.measure import Reading, run_round
from sfi_bench.overheads import Ratio, summarise
from sfi_bench.sides import Side
from sfi_bench.suite import Case, Program


def overheads(**kernels):
    sides = [Side("native", [], 1000), Side("sandbox", [], 1250)]
    times = {
        ("library", Case(name)): {"native": native, "sandbox": sandbox}
        for name, (native, sandbox) in kernels.items()
    }
    return summarise([Program("library", sides, [])], times)


def test_mean_worst_and_growth():
    found = overheads(even=([100, 100], [100, 100]), slow=([50, 50], [200, 200]))
    assert found.geometric_mean["sandbox"].value == pytest.approx(2)
    assert found.worst == {"sandbox": "library.slow"}
    assert found.mean_code_growth == {"sandbox": pytest.approx(1.25)}


def test_a_disturbed_round_changes_nothing():
    found = overheads(kernel=([100] * 5 + [300], [900] + [200] * 5))
    assert found.rows[0].ratios["sandbox"] == Ratio(2, 2, 2)


def test_one_lucky_round_widens_the_interval():
    ratio = overheads(kernel=([100] * 6, [100] + [150] * 5)).rows[0].ratios["sandbox"]
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((1, 1, 1.5))


def test_sides_take_equal_turns_in_changing_order_and_the_first_does_not_count():
    log = []

    def runner(name):
        def run(case, count):
            log.append(name)
            return Reading("same", 1 if log.count(name) == 1 else 1000 + log.count(name))

        return run

    runners = {name: runner(name) for name in ("native", "sandbox")}
    least = run_round(Program("library", [], []), Case("kernel"), runners, budget=4e8)
    assert least == {"native": 1002, "sandbox": 1002}
    assert Counter(log) == {"native": 101, "sandbox": 101}
    assert set(zip(log[::2], log[1::2], strict=True)) == {
        ("native", "sandbox"),
        ("sandbox", "native"),
    }
