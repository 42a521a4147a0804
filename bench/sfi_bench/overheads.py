"""From times to ratios, with their confidence intervals."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sfi_bench.measure import Times
from sfi_bench.sides import NATIVE, baseline
from sfi_bench.suite import Program

RESAMPLES = 2000


@dataclass(frozen=True)
class Ratio:
    """A time over native's, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    program: str
    kernel: str
    size: str
    ratios: dict[str, Ratio]
    nanoseconds: dict[str, list[int]]

    @property
    def title(self) -> str:
        return f"{self.program}.{self.kernel} {self.size}".strip()


@dataclass(frozen=True)
class Overheads:
    """Each innermost dictionary is keyed by side."""

    rows: list[Row]
    by_program: dict[str, dict[str, Ratio]]
    geometric_mean: dict[str, Ratio]
    worst: dict[str, str]
    code_growth: dict[str, dict[str, float]]
    mean_code_growth: dict[str, float]


def ratio(cases: Sequence[dict[str, list[int]]], side: str) -> Ratio:
    """The geometric mean over `cases` of least time over least native time.

    The interval is a bootstrap over whole rounds, which keeps together what ran together.
    """
    own, native = (np.array([case[name] for case in cases]) for name in (side, baseline(side)))
    rounds = own.shape[1]

    def estimate(picks: NDArray[np.int64]) -> NDArray[np.float64]:
        ratios = own[:, picks].min(axis=-1) / native[:, picks].min(axis=-1)
        return np.asarray(np.exp(np.log(ratios).mean(axis=0)))

    value = float(estimate(np.arange(rounds)))
    resampled = estimate(np.random.default_rng(0).integers(rounds, size=(RESAMPLES, rounds)))
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Ratio(value, min(float(low), value), max(float(high), value))


def summarise(programs: Sequence[Program], times: Times) -> Overheads:
    sides = [side.name for side in programs[0].sides if side.name != baseline(side.name)]

    def ratios(cases: Sequence[dict[str, list[int]]]) -> dict[str, Ratio]:
        return {side: ratio(cases, side) for side in sides}

    def growth(program: Program) -> dict[str, float]:
        sizes = {side.name: side.code_size for side in program.sides if side.code_size}
        native = sizes.pop(NATIVE, None)
        return {name: size / native for name, size in sizes.items()} if native else {}

    rows = [
        Row(name, case.kernel, case.size, ratios([taken]), dict(taken))
        for (name, case), taken in times.items()
    ]
    code_growth = {program.name: growth(program) for program in programs}
    return Overheads(
        rows,
        by_program={
            name: ratios([row.nanoseconds for row in rows if row.program == name])
            for name in code_growth
        },
        geometric_mean=ratios([row.nanoseconds for row in rows]),
        worst={side: max(rows, key=lambda row: row.ratios[side].value).title for side in sides},
        code_growth=code_growth,
        mean_code_growth={
            side: statistics.geometric_mean(each[side] for each in code_growth.values())
            for side in growth(programs[0])
        },
    )
