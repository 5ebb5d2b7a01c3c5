"""What people who are scored again and again do to a variance.

A 12-month risk that is scored monthly counts each event up to 12 times. A tally says so in
further columns. Each is a figure of the cell's window times the cell's rows, so they add up.
"""

from dataclasses import replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import SCATTER, Floats, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft, rounded

SUMS = 6
"""How many `repeat_sums` there are."""

MOSTLY_SINGLE = 0.05
"""Up to this share of rows, choosing among an id's scores cannot bias calibration much."""

_SLOPES = ("slope", "joint_intercept")


class Repeats(NamedTuple):
    """One window's figures, named as the tally's columns. All are 0 for independent rows.

    Attributes:
        level_repeats: the share by which a person's rows in this window raise the variance of
            the level.
        slope_repeats: the same for the slope.
        lasting_repeats: the same over all windows: how often an event is counted again.
        gap: the mean days from one of a person's scores to the next.
        passed_over: the share of scores that `repeats: last` or `highest` leaves out.
    """

    level_repeats: float = 0.0
    slope_repeats: float = 0.0
    lasting_repeats: float = 0.0
    gap: float = 0.0
    passed_over: float = 0.0

    @classmethod
    def of(cls, tally: Tally) -> "Repeats":
        rows = tally.rows.sum() or 1.0
        return cls(
            *(float(tally.sums[n].sum() / rows) if n in tally.sums else 0.0 for n in cls._fields)
        )

    def added_to(self, tally: Tally) -> Tally:
        columns = {name: value * tally.rows for name, value in self._asdict().items() if value}
        return replace(tally, sums={**tally.sums, **columns})

    @property
    def reach(self) -> float:
        """The days over which a person's rows share an outcome."""
        return (1 + self.lasting_repeats) * self.gap

    @property
    def is_chosen(self) -> bool:
        """Whether the scores that count were picked with knowledge of what came after them."""
        return self.passed_over > MOSTLY_SINGLE


def repeat_sums(tally: Tally) -> Floats:
    """What `inflation` needs. They add up over windows."""
    names, days = ("level_repeats", "lasting_repeats", "gap"), tally.rows * tally.day
    sums = [tally.sums[name].sum() if name in tally.sums else 0.0 for name in names]
    return np.array([tally.rows.sum(), *sums, days.sum(), (days * tally.day).sum()])


def inflation(sums: Floats) -> Floats:
    """By how much repeats multiply the variance over a span, from its sums (first axis).

    Two rows of a person are taken to be as alike as their horizons overlap.

    >>> months = Tally.of([0.1] * 12, [0] * 12, day=30 * np.arange(12))
    >>> scored = Repeats(lasting_repeats=11, gap=30).added_to(months)
    >>> [round(design_effect(scored[:length]), 1) for length in (1, 3, 12)]
    [1.0, 2.8, 8.0]
    """
    within, lasting, gap, day, square = sums[1:] / np.maximum(sums[0], 1e-9)
    length = np.sqrt(12 * np.maximum(square - day * day, 0) + gap * gap)
    horizons = length / np.maximum((1 + lasting) * gap, 1e-9)
    shared = np.where(horizons < 1, horizons * (1 - horizons / 3), 1 - 1 / (3 * horizons + 1e-9))
    factor: Floats = np.maximum(np.maximum(1 + within, (1 + lasting) * shared), 1)
    return factor


def design_effect(tally: Tally) -> float:
    if tally.sums.keys().isdisjoint(Repeats._fields):
        return 1.0
    return float(inflation(repeat_sums(tally)))


def thinned(tally: Tally, factor: float) -> Tally:
    """As few independent rows as would be no more precise."""
    sums = {name: column / factor for name, column in tally.sums.items()}
    return replace(tally, rows=tally.rows / factor, total=tally.total / factor, sums=sums)


def allow_for_repeats(draft: Draft, fewer: Draft, tally: Tally) -> None:
    """Take intervals and tests from `fewer`, which measured the tally thinned by its design effect.

    For the tests that is Rao and Scott's first-order correction.
    """
    repeats, factor = Repeats.of(tally), design_effect(tally)
    is_within = factor <= 1.001 * (1 + repeats.level_repeats)
    along_the_score = sqrt(max(1 + repeats.slope_repeats, 1) / factor) if is_within else 1.0
    for name, own in draft.metrics.items():
        other = fewer.metrics.get(name, Estimate(reason="too few distinct events"))
        if name.endswith(("_p", "_z", "_statistic")):
            draft.metrics[name] = other
        elif own.value is not None and own.lower is not None:
            draft.metrics[name] = _spread(
                own.value, other, along_the_score if name in _SLOPES else 1
            )
    for table in draft.tables.values():
        if {"observed", "lower", "upper"} <= table.keys():
            least, most = (-np.inf, np.inf) if SCATTER[0] in tally.sums else (0, 1)
            most = np.inf if "exposure" in table else most
            middle = np.array(table["observed"], float)
            for end in ("lower", "upper"):
                wider = middle + sqrt(factor) * (np.array(table[end], float) - middle)
                table[end] = rounded(wider.clip(least, most), DRAWN_DIGITS)
    draft.notes.append(
        f"People are scored more than once, so intervals and tests count {factor:.1f} rows as one."
    )


def _spread(value: float, like: Estimate, scale: float) -> Estimate:
    if like.value is None or like.lower is None or like.upper is None:
        return Estimate(value)
    lower, upper = (value + scale * (end - like.value) for end in (like.lower, like.upper))
    return Estimate(value, like.se and like.se * scale, lower, upper)
