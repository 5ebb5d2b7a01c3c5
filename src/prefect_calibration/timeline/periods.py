"""Defines the timeline that every detector receives, and chooses and checks its reference."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import EndReason, Evidence
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.row_states import only_bad_rows
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.stats.sampling import (
    REPEAT_SUM_COUNT,
    design_effect_from_sums,
    repeat_sums,
)
from prefect_calibration.text.formatting import window_name

T = TypeVar("T")
NO_ROWS = Tally.of([], [])
NO_SCORES = np.empty((0, 3))
"""The empty value of `Period.scores`."""

FULL_YEAR_DAYS = 364
"""The number of days that a reference must cover to show every season."""
MIN_REFERENCE_WINDOWS: dict[Cadence, int] = {
    "day": 28,
    "week": 8,
    "month": 4,
    "quarter": 2,
    "year": 1,
}
"""The minimum number of windows in an automatically chosen reference, by window length.

A reference must be long enough to show how much days and windows vary when nothing is wrong.
"""


@dataclass(frozen=True)
class Period:
    """Holds the data of one series in one window, or on one recent day.

    Attributes:
        tally: The rows that have a known outcome, with their served scores. The tally is empty on a
            recent day, whose outcomes are not mature.
        problems: The reasons why the period failed the quality checks or is excluded, if any.
        metrics: The window's metrics. They are filled in only where they are needed, such as to
            check `drift.limits`.
        predictions: The number of rows, valid or not.
        left_out: The number of rows that are not judged, by reason.
        missing_outcomes: The number of rows that have no outcome.
        undated: The estimated number of the series' events that are in no window, because their
            predictions have no valid time. A negative number counts non-events.
        reported_share: The estimated share of the period's events that have been recorded so far.
            The tally already allows for the others.
        assumed_recalibration: The number of the recalibration that was applied to the source's raw
            scores to get the tally's scores, if any.
        others_have_rows: Whether any segment has rows in this period. If none has, the gap is
            reported for the whole source, and not for each segment.
        exclusion: A sentence that describes the exclusion, if one removes any of the rows.
        is_excluded: Whether the exclusion removes all of the rows.
        scores: On a recent day, the valid scores as the source logged them. Each array row is a
            cell, and the columns are score, row count and weight.
        features: On a recent day, the row count in each bin of each feature.
    """

    window: Window
    tally: Tally = NO_ROWS
    problems: Sequence[str] = ()
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    predictions: int = 0
    left_out: Mapping[str, int] = field(default_factory=dict)
    missing_outcomes: int = 0
    undated: float = 0.0
    reported_share: float = 1.0
    assumed_recalibration: int | None = None
    others_have_rows: bool = False
    exclusion: str | None = None
    is_excluded: bool = False
    scores: Floats = field(default_factory=lambda: NO_SCORES)
    features: Mapping[str, Sequence[float]] = field(default_factory=dict)

    @property
    def start(self) -> date:
        return self.window.start

    @property
    def is_usable(self) -> bool:
        """Whether the period has rows with outcomes, and passed the quality checks."""
        return len(self.tally) > 0 and not self.problems

    def with_assumption(self, evidence: Evidence) -> Evidence:
        """Return the evidence, marked with the recalibration that its figures assume, if any."""
        if not (self.assumed_recalibration and self.is_usable):
            return evidence
        return evidence.updated(assumed_recalibration=self.assumed_recalibration)

    @property
    def bad_rows(self) -> int:
        return sum(only_bad_rows(self.left_out).values())

    @property
    def treated_share(self) -> float:
        """The share of rows that are left out because someone intervened to change the outcome.

        An example is a high-risk patient who was given extra care.
        """
        return self.left_out.get("treated", 0) / (self.predictions or 1)


def usable_tally(periods: Iterable[Period]) -> Tally:
    """Pool the rows of the usable periods into one tally."""
    return Tally.sum(period.tally for period in periods if period.is_usable)


@dataclass(frozen=True)
class Reference:
    """Describes what a series is compared with, from the day `start` onwards.

    Attributes:
        periods: The reference's windows or days. There are none if `kind` is `stated`.
        kind: The type of reference. `period` means rows on which the model is trusted. `map`
            means the windows on which the live recalibration was fitted and tested. `stated` means
            perfect calibration, which needs no data.
        set_by: The change that brought this reference into force, such as a recalibration going
            live. It is also the reason given for closing the calibration incidents open then.
        metrics: The metrics of the reference's pooled rows. They are needed where `drift.limits`
            restricts how far a metric may move from its value in the reference.
        scaling_periods: If `kind` is `stated`, the first windows of the series. The mean and spread
            of their scores are used to standardise all scores, so judging can begin only at the
            last of these windows.
        stand_in_periods: If the reference has no dated rows, the first windows of the series. They
            show what the reference cannot, such as the usual number of rows.
        is_undated: Whether the series began with a validation set, which is a single period that
            says nothing about how days differ.
    """

    periods: Sequence[Period] = ()
    kind: Literal["period", "map", "stated"] = "period"
    start: date = date.min
    set_by: EndReason = "reference_changed"
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    scaling_periods: Sequence[Period] = ()
    stand_in_periods: Sequence[Period] = ()
    is_undated: bool = False

    @property
    def usual_periods(self) -> Sequence[Period]:
        """The periods that show the series' usual number of rows."""
        return self.stand_in_periods or self.periods


@dataclass(frozen=True, eq=False)
class Timeline:
    """Holds the history of one series, period by period, with its references.

    Attributes:
        reference: The reference that the series began with.
        periods: The consecutive periods after that reference. Detectors refer to a period by its
            index in this sequence.
        later_references: The references that came into force when a recalibration went live or was
            rolled back, oldest first.
        group: The timelines of all segments of the same model and class, or None if this timeline
            stands alone.
    """

    rule: AlarmRule
    series: Series
    reference: Reference
    periods: Sequence[Period]
    later_references: Sequence[Reference] = ()
    group: "SegmentTimelines | None" = None

    def start_of(self, now: int) -> date:
        """Return the first day of the period at index `now`."""
        return self.periods[now].start

    def reference_on(self, day: date) -> Reference:
        """Return the reference that is in force on a day."""
        begun = (each for each in reversed(self.later_references) if each.start <= day)
        return next(begun, self.reference)

    @cached_property
    def segments(self) -> "SegmentTimelines":
        """The timelines of all segments of the same model and class, including this timeline."""
        return self.group or SegmentTimelines([self.series], lambda _: self)


class SegmentTimelines:
    """Gives access to the timelines of all segments of one model and class.

    A timeline is built only on request, because most windows can be judged without looking at other
    segments.

    Attributes:
        series: The series of the segments, with the segment `all` first.
        timeline_of: A function that returns the timeline of one of these series.
    """

    def __init__(self, series: Iterable[Series], timeline_of: Callable[[Series], Timeline]) -> None:
        self.series = sorted(series, key=lambda each: not each.is_overall)
        self.timeline_of = timeline_of
        self._shared: dict[object, Any] = {}

    def compute_once(self, build: Callable[["SegmentTimelines"], T]) -> T:
        """Return `build(self)`, computing it once and caching it for all the segments."""
        if build not in self._shared:
            self._shared[build] = build(self)
        result: T = self._shared[build]
        return result


def choose_reference(rule: AlarmRule, periods: Sequence[Period]) -> Window | None:
    """Return the span of the first usable windows that together are enough for a reference.

    A reference needs a minimum number of windows, and a minimum number of events (or rows, for a
    regression). Return None if the periods do not yet reach both.
    """
    usable = [period for period in periods if period.is_usable]
    # Counting needs only each window's totals, so it stays cheap over many windows.
    rows, events, repeats = 0.0, 0.0, np.zeros(REPEAT_SUM_COUNT)
    for window_count, period in enumerate(usable, 1):
        rows += period.tally.rows.sum()
        events += rule.family.events(period.tally).sum()
        repeats += repeat_sums(period.tally)
        # Divide by the design effect: an event that is counted in twelve windows is one event.
        effective_count = rule.family.limiting_count(rows, events)[0] / design_effect_from_sums(
            repeats
        )
        if (
            window_count >= MIN_REFERENCE_WINDOWS[rule.cadence]
            and effective_count >= rule.family.min_sample_size
        ):
            return Window(usable[0].window.start, period.window.end)
    return None


def spans_a_year(periods: Sequence[Period]) -> bool:
    """Return whether the periods cover enough days to show every season."""
    return (
        bool(periods) and (periods[-1].window.end - periods[0].window.start).days >= FULL_YEAR_DAYS
    )


def reference_problem(rule: AlarmRule, periods: Sequence[Period]) -> str | None:
    """Return an error message if a configured reference has too little data, or else None."""
    shortage = describe_data_shortage(rule, periods)
    if not shortage:
        return None
    advice = (
        "Lengthen or move it, leave reference unset to have it chosen, or set reference: perfect "
        "to judge the model against perfect calibration."
    )
    failed = [period for period in periods if period.problems]
    if excluded := sum(bool(period.exclusion) for period in periods):
        advice = (
            f"exclude takes rows out of {excluded} of its {len(periods)} windows. Shorten what is "
            "excluded, or lengthen or move the reference."
        )
    elif failed:
        name = window_name(failed[0].window.start, rule.cadence)
        advice = (
            f"{len(failed)} of its {len(periods)} windows failed the quality checks and are left "
            f"out, first {name}: {failed[0].problems[0].rstrip('.')}. Correct the data, or move "
            "the reference."
        )
    span = f" from {periods[0].window.start} before {periods[-1].window.end}" if periods else ""
    return f"reference: the period{span} has {shortage}. {advice}"


def describe_data_shortage(rule: AlarmRule, periods: Sequence[Period]) -> str | None:
    """Describe how far the usable periods fall short of the sample size that a reference needs.

    Returns:
        A phrase such as '37 events, and 100 are needed', or None if there is enough data.
    """
    family, tallies = rule.family, [period.tally for period in periods if period.is_usable]
    rows = sum(float(tally.rows.sum()) for tally in tallies)
    count, noun = family.limiting_count(
        rows, sum(float(family.events(tally).sum()) for tally in tallies)
    )
    if count >= family.min_sample_size:
        return None
    noun = noun.removesuffix("s") if count == 1 else noun
    return f"{count:,.0f} {noun}, and {family.min_sample_size} are needed"
