"""The timelines of the recent days, whose outcomes are not yet mature."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise
from statistics import median

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.exclusions import exclusion_effect
from prefect_calibration.core.bins import Bins
from prefect_calibration.core.days import Day, score_tally
from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.maps.register import Switch
from prefect_calibration.maps.switches import as_raw, as_served
from prefect_calibration.stats.arrivals import recording_lag
from prefect_calibration.timeline.events import EventReference
from prefect_calibration.timeline.periods import NO_SCORES, Period, Timeline

NO_EVENTS = np.empty((0, 5))


@dataclass(frozen=True, eq=False, kw_only=True)
class DailyTimeline(Timeline):
    """One series, day by day up to the latest complete one. The days reach into mature windows.

    Attributes:
        mature_before: The first day that no verdict covers.
        is_loaded_promptly: False for a table that is filled only once the outcomes are known.
        has_own_scores: False for a series that pools several model versions or classes.
        switches, live_map: The changes of map, and the number of a live map that does not know
            which model version it corrects.
        bins: The bins of each feature, cut from the reference.
        accepted: The days of the latest shift under which calibration held. They count as usual.
        suite_failures: The failures of the user's suite on the latest days.
        events: Cells of the day scored, the day of the event, weight, squared weight and count.
        event_reference: What those events are compared with, if there are early warnings.
        calibrated_since: Returns the latest mature windows from a day on, if they show that the
            series is calibrated.
    """

    monitor: Monitor
    today: date
    mature_before: date
    is_loaded_promptly: bool = True
    has_own_scores: bool = True
    switches: Sequence[Switch] = ()
    live_map: int | None = None
    bins: Mapping[str, Bins] = field(default_factory=dict)
    accepted: Sequence[Period] = ()
    suite_failures: QualityEvidence | None = None
    events: Floats = field(default_factory=lambda: NO_EVENTS)
    event_reference: EventReference | None = None
    calibrated_since: Callable[[date], Window | None] = lambda _: None

    def start_of(self, now: int) -> date:
        return self.periods[now].start if self.periods else self.today - DAY

    @property
    def last_day(self) -> date:
        return self.start_of(-1)

    @cached_property
    def included(self) -> list[Period]:
        """The days that `exclude` does not touch."""
        return without_exclusions(self.periods)

    @cached_property
    def is_batched(self) -> bool:
        return is_batched([day.start for day in self.periods if day.predictions])

    def served_scores(self, days: Sequence[Period]) -> Tally:
        """Pool the scores of these days as they were served."""
        return as_served(self.rule.family, self.switches, _logged_scores(days))

    def raw_scores(self, days: Sequence[Period]) -> Tally:
        """Pool the model's own scores of these days, before any map."""
        return as_raw(self.rule.family, self.switches, _logged_scores(days))


def without_exclusions(days: Sequence[Period]) -> list[Period]:
    return [day for day in days if not day.exclusion]


def is_batched(scored_on: Sequence[date]) -> bool:
    """Return whether a model is scored so rarely that one day's rows must suffice."""
    return len(scored_on) > 1 and median((b - a).days for a, b in pairwise(scored_on)) > 3


def _logged_scores(days: Sequence[Period]) -> Tally:
    return score_tally([day.start for day in days], [day.scores for day in days])


def day_periods(
    monitor: Monitor, series: Series, days: Sequence[Day], present: Collection[Series]
) -> list[Period]:
    """Describe one series on each of the stored `days`. `present` are all the known series."""
    name, periods = series.name, []
    for day in days:
        window = Window(day.day, day.day + DAY)
        exclusion = exclusion_effect(monitor.exclude, series, window, present)
        period = Period(
            window,
            predictions=day.size(name),
            left_out=day.faults.get(name, {}),
            others_have_rows=day.size() > 0,
            exclusion=exclusion.reason if exclusion else None,
            is_excluded=bool(exclusion and not exclusion.rest),
            scores=day.scores.get(name, NO_SCORES),
            features=day.features.get(name, {}),
        )
        periods.append(period)
    return periods


def events_of(days: Sequence[Day], series: Series) -> Floats:
    """Join the cells of a series' events that were first seen on these days."""
    cells = ((day.arrivals or {}).get(series.name, NO_EVENTS) for day in days)
    return np.concatenate([NO_EVENTS, *cells])


def latest_recording_lag(days: Sequence[Day]) -> int:
    """Return the days that it took to record the last week's events, as a feed may have slowed."""
    cells = [(d.day.toordinal(), own) for d in days[-7:] for own in (d.arrivals or {}).values()]
    lags = np.concatenate([np.empty(0), *(seen - own[:, 1] for seen, own in cells)])
    return recording_lag(lags, np.concatenate([np.empty(0), *(own[:, 4] for _, own in cells)]))
