"""What recalibration reads of a monitor's past, and how much of it is enough."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from typing import Any, NamedTuple, Protocol

from prefect_calibration.config import Monitor
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import ALARMS, RANKING, Incident
from prefect_calibration.core.windows import Window, moved
from prefect_calibration.families.base import Family
from prefect_calibration.stats.repeats import design_effect

_RANKING = (RANKING, "limit:auc", "limit:gini", "limit:average_precision")
Samples = Mapping[Window, Tally]
"""Served scores in order, without the windows that are empty or failed the quality gate."""


class Past(Protocol):
    """It is only read."""

    model: str | None
    """The version of the model that it is about, if it is about one."""

    def serving(self, day: date) -> Sequence[str]:
        """The versions in use in the window from `day`, that with most rows first."""

    def of(self, model: str) -> "Past":
        """The past of one version."""

    @property
    def windows(self) -> Sequence[Window]:
        """Those judged since the reference."""

    def samples(self, span: Window) -> Samples:
        """Of the windows that start within `span`."""

    def segments(self, span: Window) -> Mapping[Series, Tally]:
        """The same rows, by segment and not by window."""

    @property
    def unjudged(self) -> Tally:
        """The served scores of the days after the last window, without outcomes."""

    @property
    def incidents(self) -> Sequence[Incident]:
        """Oldest first."""


def alarms(past: Past, window: Window) -> list[Incident]:
    """The incidents that were open in a window, and that a map could mend."""
    return [each for each in _open(past, window) if each.indicator not in _RANKING]


def lost_ranking(past: Past, window: Window) -> Incident | None:
    """The incident, if in this window the scores of all cases together had stopped ranking."""
    return next(
        (i for i in _open(past, window) if (i.indicator, i.segment) == (RANKING, ALL)), None
    )


def broken_input(past: Past, window: Window) -> Mapping[str, Any] | None:
    """The cause, if by this window a broken input was known to explain everyone's fault."""
    causes = (each.details.get("cause") for each in _open(past, window) if each.segment == ALL)
    known = (cause for cause in causes if cause and cause["before"] <= window.end.isoformat())
    return next((cause for cause in known if cause["broken_input"]), None)


def _open(past: Past, window: Window) -> list[Incident]:
    return [
        each
        for each in past.incidents
        if each.kind in ALARMS and not each.withdrawn
        if each.opened <= window.start < (each.closed or date.max)
    ]


class Amount(NamedTuple):
    """`size` is in distinct events or rows. `days` tells a blip from a change."""

    size: float
    windows: int
    days: int

    @classmethod
    def of(cls, family: Family, samples: Samples) -> "Amount":
        days = sum((window.end - window.start).days for window in samples)
        tally = Tally.sum(samples.values())
        return cls(family.size_of(tally) / design_effect(tally), len(samples), days)

    def reaches(self, needed: "Amount") -> bool:
        return all(have >= need for have, need in zip(self, needed, strict=True))

    def lacks(self, needed: "Amount", family: Family) -> str:
        """What falls short, such as '74 of 200 events and 1 of 2 windows'."""
        parts = [
            (self.size, needed.size, family.counted),
            (self.windows, needed.windows, "windows"),
        ]
        if self.windows >= needed.windows:
            parts.append((self.days, needed.days, "days"))
        short = [f"{have:,.0f} of {need:,.0f} {unit}" for have, need, unit in parts if have < need]
        return " and ".join(short)


def span_of(samples: Samples) -> Window:
    return Window(min(samples).start, max(samples).end)


def latest(family: Family, samples: Samples, enough: Amount) -> Samples:
    """The fewest of the latest windows that are enough, or all of them."""
    windows, count, days = list(samples), 0.0, 0
    for taken, window in enumerate(reversed(windows), 1):
        count, days = (
            count + family.size_of(samples[window]),
            days + (window.end - window.start).days,
        )
        if Amount(count, taken, days).reaches(enough):
            found = {window: samples[window] for window in windows[-taken:]}
            if Amount.of(family, found).reaches(enough):
                return found
    return samples


def matured(monitor: Monitor, window: Window) -> date:
    return moved(datetime.combine(window.end, time()), monitor.outcomes.delay).date()
