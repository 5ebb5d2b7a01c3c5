"""What recalibration reads of a monitor's past, and how much of it is enough."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple, Protocol

from prefect_calibration.recalibration.losses import Loss
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window

Samples = Mapping[Window, Tally]
"""Served scores in order, without the windows that are empty or failed the quality gate."""


class Alarm(NamedTuple):
    """An open incident about calibration. `segment` is None when it concerns everyone."""

    segment: str | None
    opened: date
    since: date


class Past(Protocol):
    @property
    def windows(self) -> Sequence[Window]:
        """Those judged since the reference."""

    def samples(self, span: Window) -> Samples:
        """Of the windows that start within `span`."""

    def segments(self, span: Window) -> Mapping[str, Tally]:
        """The same rows, by segment and not by window."""

    def alarms(self, window: Window) -> Sequence[Alarm]:
        """Those that were open in a window, oldest first."""

    def judge_again(self, day: date) -> None:
        """The live map has changed from `day` on."""


class Amount(NamedTuple):
    """`size` is in events or rows. `days` keeps daily windows from taking a blip for a change."""

    size: float
    windows: int
    days: int

    @classmethod
    def of(cls, loss: Loss, samples: Samples) -> "Amount":
        days = sum((window.end - window.start).days for window in samples)
        return cls(loss.count(Tally.sum(samples.values())), len(samples), days)

    def reaches(self, needed: "Amount") -> bool:
        return all(have >= need for have, need in zip(self, needed, strict=True))

    def lacks(self, needed: "Amount", loss: Loss) -> str:
        """What falls short, such as '74 of 200 events and 1 of 2 windows'."""
        parts = [(self.size, needed.size, loss.unit), (self.windows, needed.windows, "windows")]
        if self.windows >= needed.windows:
            parts.append((self.days, needed.days, "days"))
        short = [f"{have:,.0f} of {need:,.0f} {unit}" for have, need, unit in parts if have < need]
        return " and ".join(short)


def span_of(samples: Samples) -> Window:
    return Window(min(samples).start, max(samples).end)


def latest(loss: Loss, samples: Samples, enough: Amount) -> Samples:
    """The fewest of the latest windows that are enough, or all of them."""
    windows, count, days = list(samples), 0.0, 0
    for taken, window in enumerate(reversed(windows), 1):
        count, days = count + loss.count(samples[window]), days + (window.end - window.start).days
        if Amount(count, taken, days).reaches(enough):
            return {window: samples[window] for window in windows[-taken:]}
    return samples
