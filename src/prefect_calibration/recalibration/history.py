"""Reads the windows and incidents on which recalibrations are based, and measures sample sizes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date, datetime, time
from functools import cached_property
from typing import NamedTuple

from prefect_calibration.config import Monitor
from prefect_calibration.core.evidence import (
    DISCRIMINATION_INDICATOR,
    LOST_OUTCOMES_INDICATOR,
    Cause,
)
from prefect_calibration.core.offsets import category_code
from prefect_calibration.core.series import ALL, Series, printable_text
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Incident
from prefect_calibration.core.windows import Window, add_duration
from prefect_calibration.families.base import Family
from prefect_calibration.stats.sampling import repeat_design_effect
from prefect_calibration.timeline.windows import TallyCache, TimelineBuilder, unjudged_scores

_DISCRIMINATION_INDICATORS = (
    DISCRIMINATION_INDICATOR,
    "limit:auc",
    "limit:gini",
    "limit:average_precision",
)
WindowTallies = Mapping[Window, Tally]
"""The tally of raw scores in each window, oldest first.

Windows that are empty or that failed the quality checks are left out.
"""
Categories = Mapping[str, Mapping[float, str]]
"""The name of each category, by column and then by group code."""


class ModelHistory:
    """Reads the judged windows and the incidents of a monitor, or of one model version.

    The history of a model version is presented as if that version were the monitor's only model.
    For example, its incidents carry plain segment names such as `all`.

    Its tallies hold the model's raw scores, so that any recalibration can be tried on them.

    Args:
        model: The model version, or None for all of the monitor's rows.
        read_exactly: A function that reads some windows from the source without grouping similar
            scores, or returns None if it cannot.
    """

    def __init__(
        self,
        timelines: TimelineBuilder,
        model: str | None = None,
        read_exactly: Callable[[Window], TallyCache | None] = lambda _: None,
    ) -> None:
        self.timelines, self.model = timelines.with_raw_scores(), model
        self._read_exactly = read_exactly
        self._overall_series = Series(model=model)
        self._versions: dict[str, ModelHistory] = {}
        self._tallies: dict[Window, Tally] = {}

    def for_version(self, model: str) -> "ModelHistory":
        """Return the history of one model version."""
        if model not in self._versions:
            self._versions[model] = ModelHistory(self.timelines, model, self._read_exactly)
        return self._versions[model]

    @cached_property
    def windows(self) -> list[Window]:
        """The judged windows that follow the reference, oldest first."""
        reference = self.timelines.stored.verdicts.reference()
        later = self.timelines.windows_in(Window(reference.end, date.max)) if reference else []
        return [item.window for item in later]

    @cached_property
    def incidents(self) -> list[Incident]:
        """The incidents that opened under the current reference, oldest first."""
        stored = self.timelines.stored
        incidents = [
            i for i in stored.verdicts.incidents() if i.opened >= stored.verdicts.reference_start
        ]
        if self.model is None:
            return incidents
        series = stored.windows.series.values()
        served_names = {
            each.name: each.served.name for each in series if each.version == self.model
        }
        return [
            replace(each, segment=served_names[each.segment])
            for each in incidents
            if each.segment in served_names
        ]

    @property
    def recent_scores(self) -> Tally:
        """A tally of the raw scores of the recent days, without their outcomes."""
        return unjudged_scores(self.timelines, self._overall_series)

    def window_tallies(self, span: Window) -> WindowTallies:
        """Return the tally of each usable window that starts within `span`."""
        windows = [item.window for item in self.timelines.windows_in(span)]
        if unloaded := [window for window in windows if window not in self._tallies]:
            for period in self.timelines.periods(
                self._overall_series, Window(unloaded[0].start, unloaded[-1].end)
            ):
                self._tallies[period.window] = (
                    period.tally if period.is_usable else period.tally[:0]
                )
        return {window: self._tallies[window] for window in windows if len(self._tallies[window])}

    def exact_tally(self, span: Window) -> Tally | None:
        """Return the usable rows of `span` with their exact scores, or None if they are gone."""
        if (cache := self._read_exactly(span)) is None:
            return None
        return self.timelines.with_raw_scores(cache).pooled_tally(self._overall_series, span)

    def missing_share(self, span: Window) -> float:
        """Return the share of the predictions in `span` that have no outcome."""
        periods = [
            each for each in self.timelines.periods(self._overall_series, span) if each.is_usable
        ]
        missing = sum(each.missing_outcomes for each in periods)
        return float(missing / (missing + sum(each.tally.rows.sum() for each in periods) or 1))

    @cached_property
    def categories(self) -> Categories:
        """The known categories of each column in `recalibration.by` that is not numeric."""
        stored, by = self.timelines.stored, self.timelines.monitor.recalibration.by
        bins, names = stored.feature_bins.group_bins(), defaultdict(list)
        for series in stored.windows.series.values():
            if series.column in by and series.column not in bins:
                names[series.column].append(series.value)
        for column, each in bins.items():
            if each.levels is not None:
                names[column] += map(printable_text, each.levels)
        return {column: {category_code(x): x for x in own} for column, own in names.items()}

    def segment_tallies(self, span: Window) -> dict[Series, Tally]:
        """Return each segment's tally, over the usable windows in `span`."""
        timelines = self.timelines
        return {
            series: timelines.pooled_tally(series, span)
            for series in timelines.segments_of(self._overall_series)
        }


def open_calibration_incidents(history: ModelHistory, window: Window) -> list[Incident]:
    """Return the calibration incidents that were open in a window.

    Incidents about discrimination are left out, because a recalibration cannot fix them.
    """
    return [
        each
        for each in _open_alarms(history, window)
        if each.indicator not in _DISCRIMINATION_INDICATORS
    ]


def open_discrimination_incident(history: ModelHistory, window: Window) -> Incident | None:
    """Return the discrimination incident of the segment `all` that was open in a window, if any."""
    return next(
        (
            i
            for i in _open_alarms(history, window)
            if (i.indicator, i.segment) == (DISCRIMINATION_INDICATOR, ALL)
        ),
        None,
    )


def has_lost_outcomes(history: ModelHistory, window: Window) -> bool:
    """Return whether the segment `all` had an open incident about lost outcomes in a window."""
    return any(
        (each.subject, each.segment) == (LOST_OUTCOMES_INDICATOR, ALL) and not each.withdrawn
        for each in history.incidents
        if each.opened <= window.start < (each.closed or date.max)
    )


def broken_input_cause(history: ModelHistory, window: Window) -> Cause | None:
    """Return a cause that points to faulty values in a feature, or None if there is none.

    Values seem faulty if the reference had hardly any like them. The cause is taken from the
    incidents of the segment `all` that were open in `window`. A cause that was found with data from
    after `window` is ignored, since it was not known at the time.
    """
    causes = (each.evidence.cause for each in _open_alarms(history, window) if each.segment == ALL)
    known = (cause for cause in causes if cause and cause.before <= window.end)
    return next((cause for cause in known if cause.broken_input), None)


def _open_alarms(history: ModelHistory, window: Window) -> list[Incident]:
    """Return the drift and miscalibration incidents open in a window, unless withdrawn."""
    return [
        each
        for each in history.incidents
        if each.kind in CALIBRATION_KINDS and not each.withdrawn
        if each.opened <= window.start < (each.closed or date.max)
    ]


class SampleSize(NamedTuple):
    """An amount of data, either available or required, measured in three ways.

    Attributes:
        size: The effective sample size, which is a count divided by the design effect of repeated
            scores. The count is min(events, non-events) for a binary model, the number of events
            for a rate, and the number of rows for a regression.
        windows: The number of windows.
        days: The total length of the windows, in days. Requiring a minimum keeps a brief
            disturbance from being taken for a lasting change.
    """

    size: float
    windows: int
    days: int

    @classmethod
    def of(cls, family: Family, samples: WindowTallies) -> "SampleSize":
        """Measure the amount of data in the given windows."""
        days = sum((window.end - window.start).days for window in samples)
        tally = Tally.sum(samples.values())
        return cls(
            family.tally_sample_size(tally) / repeat_design_effect(tally), len(samples), days
        )

    def reaches(self, needed: "SampleSize") -> bool:
        """Return whether the size, the windows and the days are each at least those of `needed`."""
        return all(have >= need for have, need in zip(self, needed, strict=True))

    def describe_shortfall(self, needed: "SampleSize", family: Family) -> str:
        """Describe how this amount falls short of `needed`, or return "" if it does not.

        An example is "74 of 200 events and 1 of 2 windows".
        """
        parts = [
            (self.size, needed.size, family.sample_size_noun),
            (self.windows, needed.windows, "windows"),
        ]
        if self.windows >= needed.windows:
            parts.append((self.days, needed.days, "days"))
        shortfalls = [
            f"{have:,.0f} of {need:,.0f} {unit}" for have, need, unit in parts if have < need
        ]
        return " and ".join(shortfalls)


def span_of(samples: WindowTallies) -> Window:
    """Return the span from the start of the first window to the end of the last."""
    return Window(min(samples).start, max(samples).end)


def latest_sufficient_windows(
    family: Family, samples: WindowTallies, needed: SampleSize
) -> WindowTallies:
    """Return just enough of the latest windows to reach the `needed` sample size.

    If even all the windows are too few, return them all.
    """
    windows, count, days = list(samples), 0.0, 0
    for taken, window in enumerate(reversed(windows), 1):
        count += family.tally_sample_size(samples[window])
        days += (window.end - window.start).days
        if SampleSize(count, taken, days).reaches(needed):
            newest = {window: samples[window] for window in windows[-taken:]}
            if SampleSize.of(family, newest).reaches(needed):
                return newest
    return samples


def maturity_date(monitor: Monitor, window: Window) -> date:
    """Return the day on which a window becomes mature, which is its end plus `outcomes.delay`."""
    return add_duration(datetime.combine(window.end, time()), monitor.outcomes.delay).date()
