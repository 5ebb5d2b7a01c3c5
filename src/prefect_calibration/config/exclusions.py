"""`exclude`: spans that are known to be bad, and what they leave of a series in a window."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from prefect_calibration.config.sections import DateRange
from prefect_calibration.config.values import Remark, SegmentName
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.windows import Window


class Exclusion(DateRange):
    """It takes out every window that it touches, since only whole windows are judged."""

    segment: SegmentName = ALL
    why: Remark

    def touches(self, window: Window) -> bool:
        return self.start < window.end and window.start < self.before

    def is_cut_by(self, column: str | None) -> bool:
        return column is not None and self.segment.startswith(f"{column}=")


class ExclusionEffect(NamedTuple):
    """What `exclude` does to one series in one window.

    Attributes:
        rest: the segments that hold the rows which still count. Empty if none do.
    """

    reason: str
    rest: Sequence[Series] = ()


def exclusion_effect(
    exclusions: Sequence[Exclusion], series: Series, window: Window, present: Collection[Series]
) -> ExclusionEffect | None:
    """None if all its rows count. `present` are the series that have rows in the window.

    The segments of one column add up to the whole, so the whole can do without some of them. Those
    of another column cannot: the store does not know how two columns cross.
    """
    if not (touching := [each for each in exclusions if each.touches(window)]):
        return None
    if own := [each for each in touching if each.segment in (ALL, series.segment)]:
        return ExclusionEffect(f"Excluded: {_why(own)}")
    parts = [each for each in present if each.whole == series.whole and not each.is_whole]
    # A segment that is known to have no rows here spoils nothing.
    foreign = [
        each
        for each in touching
        if not each.is_cut_by(series.column)
        if any(part.segment == each.segment for part in parts)
        or not any(each.is_cut_by(part.column) for part in parts)
    ]
    if not foreign:
        return None
    names = dict.fromkeys(each.segment for each in foreign)
    rest = [
        part
        for part in parts
        if part.segment not in names and all(each.is_cut_by(part.column) for each in foreign)
    ]
    listed = " and ".join(names)
    if series.is_whole and rest:
        return ExclusionEffect(
            f"This leaves out {listed}, which is excluded: {_why(foreign)}", rest
        )
    return ExclusionEffect(
        f"Excluded, as its rows cannot be told from those of {listed}: {_why(foreign)}"
    )


def _why(exclusions: Sequence[Exclusion]) -> str:
    reasons = dict.fromkeys(each.why for each in exclusions)
    return " ".join(why if why.endswith((".", "!", "?")) else f"{why}." for why in reasons)
