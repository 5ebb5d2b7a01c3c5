"""Reads the recent days from the source, and learns from the reference what to expect of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from itertools import takewhile
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.config.monitor import mature_before
from prefect_calibration.core.evidence import DiscriminationEvidence, QualityEvidence
from prefect_calibration.core.serialization import from_plain, short_hash, to_plain
from prefect_calibration.core.series import (
    ALL,
    MIN_GROUP_SIZE,
    OVERALL,
    RARE_LABEL,
    SegmentNames,
    Series,
)
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.verdicts import Verdict
from prefect_calibration.core.window_data import (
    Bins,
    DayData,
    RecentSummary,
    pool_scores,
)
from prefect_calibration.core.windows import (
    DAY,
    Window,
    add_duration,
    each_day,
    span_json,
    window_of,
)
from prefect_calibration.detectors.shift import accepted_shift_span
from prefect_calibration.engine.checks import load_suite, recent_suite_failures
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.read import feature_bins
from prefect_calibration.engine.recent_versions import RecentVersions
from prefect_calibration.sources.days import read_arrivals, read_days
from prefect_calibration.stats.arrivals import (
    EventColumns,
    estimate_load_delay,
    load_lag,
    recording_lag,
)
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.timeline.days import (
    EventProfile,
    EventProfiles,
    day_periods,
    without_exclusions,
)
from prefect_calibration.timeline.periods import MIN_REFERENCE_WINDOWS

ALWAYS_REREAD_DAYS = 3
"""How many of the latest completely loaded days every run reads again."""
ROTATING_REREAD_DAYS = 4
"""How many older days the first run of each day reads again, in rotation."""
_MAX_LOADS_KEPT = 40

_MIN_CALIBRATED_DAYS = 14
MIN_DAILY_HISTORY = timedelta(weeks=9)
"""The minimum length of daily history to keep, even once mature, because it shows what is usual."""
MAX_DAILY_HISTORY = timedelta(weeks=106)
"""The maximum length of daily history to keep, apart from the days used as a reference."""
MAX_DAILY_REFERENCE = timedelta(weeks=53)
"""The maximum length of the reference that is read by day. Only the end of a longer one is used."""
_MAX_PROBLEM_DAYS = 28


class SeenEvents(NamedTuple):
    """Holds counts of one series' events, with the day on which they appeared in the source.

    Events are counted together if they share the day of the prediction, the day of the event and
    the day of appearing in the source. Both arrays have one row for each such group.

    Attributes:
        first_seen: The day on which the group's events appeared in the source, as a date ordinal.
        cells: Five columns: the day of the prediction, the day of the event, the sum of the events'
            weights, the sum of their squared weights, and their number.
    """

    first_seen: Floats
    cells: Floats


class DayReader:
    """Reads daily data from the source, and merges it in memory with the stored days.

    The reader does not write to the store.

    Attributes:
        days: The data of each day, whether stored earlier or read in this run.
        series: Every series that the days' data mentions, by name.
        changed: The days that were read in this run.
    """

    def __init__(
        self, job: Job, today: date, days: Mapping[date, DayData], series: Iterable[Series]
    ) -> None:
        self.source, self.today, self.days = job.source, today, dict(days)
        self._known = job.days_read
        self.series = {each.name: each for each in series}
        self.source.names = SegmentNames(self.series.values())
        self.changed: set[date] = set()
        self._already_read: set[date] = set()

    def during(self, span: Window | None) -> list[DayData]:
        """Return the data of the days in `span` that are stored or have been read, in order."""
        return [self.days[day] for day in each_day(span) if day in self.days] if span else []

    def days_in_rotation(self, span: Window) -> list[date]:
        """Return the few days of `span` whose turn it is to be read again today.

        The choice moves on each day, so that a change to any day's rows is eventually noticed.
        """
        days = each_day(span)
        cycle_length = -(-len(days) // ROTATING_REREAD_DAYS)
        # The span also advances by one day each day, so positions are counted from its end.
        return days[::-1][self.today.toordinal() % max(cycle_length, 1) * ROTATING_REREAD_DAYS :][
            :ROTATING_REREAD_DAYS
        ]

    def read(self, days: Collection[date], bins: Mapping[str, Bins], overwrite_from: date) -> None:
        """Read the predictions of these days, skipping any day that this run has already read.

        Args:
            bins: The bins in which to count each feature's values.
            overwrite_from: From this day on, the data that is read always replaces the stored data.
                An earlier day keeps its stored data if the source has lost all of that day's rows
                for some series, as happens in a purge.
        """
        if not (to_read := sorted(set(days) - self._already_read)):
            return
        self._already_read.update(to_read)
        for data, series in read_days(self.source, to_read, bins, self._known):
            self.series |= {each.name: each for each in series}
            day, previous = replace(data, age=(self.today - data.day).days), self.days.get(data.day)
            if previous and day.day < overwrite_from and self._has_lost_series(previous, day):
                continue
            if previous:
                new_load = (
                    [[previous.age, previous.size()]] if day.size() != previous.size() else []
                )
                loads = [*previous.loads, *new_load][-_MAX_LOADS_KEPT:]
                day = replace(day, loads=loads, arrivals=previous.arrivals)
            self._update_day(day)

    def update_arrivals(self, scored: Window, seen: Collection[date]) -> None:
        """Read the events that appeared in the source on each day in `seen`, into that day's data.

        Args:
            scored: Only the events of predictions made in this span are read.
        """
        for span in _consecutive_spans(sorted(day for day in seen if day in self.days)):
            by_day: dict[int, dict[str, Floats]] = defaultdict(dict)
            for name, (first_seen, cells) in self.read_event_cells(scored, span).items():
                for ordinal in np.unique(first_seen):
                    by_day[int(ordinal)][name] = cells[first_seen == ordinal]
            for day in self.during(span):
                self._update_day(replace(day, arrivals=by_day[day.day.toordinal()]))

    def read_event_cells(self, scored: Window, seen: Window | None) -> dict[str, SeenEvents]:
        """Read the events of the predictions made during the span `scored`, and count them by day.

        Args:
            seen: If given, only the events that first appeared in the source in this span are read.

        Returns:
            The event counts of each series, by name.
        """
        parts_by_name: dict[str, list[Floats]] = defaultdict(list)
        versions = {None, *(series.version for series in self.series.values())}
        for series, cells in read_arrivals(self.source, scored, seen).items():
            # A model version that no day's data mentions is too rare to be named.
            parts_by_name[
                (series if series.version in versions else replace(series, model=RARE_LABEL)).name
            ].append(cells)
        arrays = {name: np.concatenate(parts) for name, parts in parts_by_name.items()}
        return {name: SeenEvents(array[:, 0], array[:, 1:]) for name, array in arrays.items()}

    def _has_lost_series(self, before: DayData, after: DayData) -> bool:
        """Return whether a re-read day has lost all its rows, or all the scores of a series.

        The loss of a segment or model version is ignored if it had under ten rows on that day.
        """
        columns = None, *self.source.monitor.segments
        for name in before.scores.keys() - after.scores.keys():
            series = self.series.get(name)
            is_named = series and series.has_real_labels and series.column in columns
            if name == ALL or (is_named and before.size(name) >= MIN_GROUP_SIZE):
                return True
        return bool(before.size() and not after.size())

    def _update_day(self, day: DayData) -> None:
        self.days[day.day] = day
        self.changed.add(day.day)


def _consecutive_spans(days: list[date]) -> list[Window]:
    """Merge sorted days into spans of consecutive days."""
    spans: list[Window] = []
    for day in days:
        start = spans.pop().start if spans and spans[-1].end == day else day
        spans.append(Window(start, day + DAY))
    return spans


def provisional_reference(monitor: Monitor, pinned: Window | None, first_day: date) -> Window:
    """Return the span of the reference or, if there is none, that of the first few windows.

    The first windows stand in for the reference because it is likely to be chosen from them.

    Args:
        pinned: The reference that an earlier run stored, if any.
        first_day: The day of the first prediction.
    """
    if pinned and pinned.start < pinned.end:
        return pinned
    if monitor.reference:
        return Window(monitor.reference.start, monitor.reference.before)
    start = end = window_of(first_day, monitor.window).start
    for _ in range(MIN_REFERENCE_WINDOWS[monitor.window]):
        end = window_of(end, monitor.window).end
    return Window(start, end)


def first_daily_spans(monitor: Monitor, today: date, first_day: date) -> list[Window]:
    """Return the spans whose days the first check of recent days is likely to need."""
    reference = provisional_reference(monitor, None, first_day)
    return [_daily_reference(reference), Window(today - MIN_DAILY_HISTORY, today)]


def _daily_reference(reference: Window) -> Window:
    """Return the end of the reference, which is the part that is read day by day."""
    return Window(max(reference.start, reference.end - MAX_DAILY_REFERENCE), reference.end)


def why_no_early_warnings(monitor: Monitor) -> str | None:
    """Return the reason why a monitor cannot give early warnings, or None if it can."""
    if not monitor.drift.early:
        return "drift.early is false"
    if not (monitor.family.has_events or monitor.family.has_exposure):
        return "they apply only to events and claims"
    return None if monitor.outcomes.time_columns else "outcomes.time is not set"


def learn_event_profiles(
    job: Job, reader: DayReader, span: Window, previous: EventProfiles | None, first_day: date
) -> EventProfiles | None:
    """Estimate, for each series, how soon after a prediction its events arrived in the reference.

    These estimates, called profiles, tell early warnings how many events to expect so far.

    Args:
        span: The days of the reference.
        previous: The profiles from an earlier run. They are reused if the reference's data and the
            relevant settings are unchanged, or if the source has purged the start of the reference.
        first_day: The day of the source's first prediction.

    Returns:
        The profiles, or None if some windows of the reference have not yet been through the quality
        checks.
    """
    monitor = job.monitor
    with job.reading() as stored:
        checks = stored.verdicts.checks()
        reference_checks = {day: check for day, check in checks.items() if day in span}
        if not reference_checks or window_of(max(checks), monitor.window).end < span.end:
            return None
        key = short_hash(
            (span, reference_checks, monitor.outcomes, monitor.exclude, sorted(monitor.segments))
        )
        is_purged = window_of(first_day, monitor.window).start > span.start
        if previous and (previous.key == key or (is_purged and previous.start == span.start)):
            return previous
        timelines = job.timeline_builder(stored, checks)
        whole_windows = Window(window_of(span.start, monitor.window).start, span.end)
        tallies = {
            series.name: timelines.pooled_tally(series, whole_windows)
            for series in timelines.first_seen
        }
    days, events = reader.during(span), reader.read_event_cells(span, None)
    age_count, family = monitor.outcomes.delay.days + 1, monitor.family.single_class_family
    profiles = {
        name: EventProfile.estimate(
            family, tally, pool_scores(days, name), events[name].cells, age_count
        )
        for name, tally in tallies.items()
        if name in events
    }
    by_series = {name: profile for name, profile in profiles.items() if profile}
    return EventProfiles(
        key, span.start, _recording_lag_days(monitor, [*events.values()]), by_series
    )


def _recording_lag_days(monitor: Monitor, events: Sequence[SeenEvents]) -> int | None:
    """Return how many days it takes for an event to be recorded, or None if that is unknown.

    If the source says both when each event happened and when it was recorded, the result is the
    95th percentile of the gap. Otherwise it is `outcomes.delay - outcomes.within`: the time after
    the horizon for which the monitor still waits for outcomes.
    """
    outcomes = monitor.outcomes
    if outcomes.recorded and outcomes.time and events:
        first_seen = np.concatenate([each.first_seen for each in events])
        columns = EventColumns.of(np.concatenate([each.cells for each in events]))
        return recording_lag(first_seen - columns.event_day, columns.events)
    if outcomes.within is None:
        return None
    return ceil((outcomes.delay - outcomes.within) / timedelta(days=1))


def calibrated_since(
    job: Job, stored: StoreTransaction, series: Series, since: date
) -> Window | None:
    """Return the span of a series' latest windows that show it to be calibrated, from `since` on.

    Return None if the latest verdict does not, or if the span is too short to show that the
    model is calibrated. A span is too short if it has under 14 days, or under twice the family's
    `min_sample_size`.
    """
    timelines, family = job.timeline_builder(stored), job.monitor.family
    verdicts = stored.verdicts.verdicts(Window(since, date.max), series.name).get(series.name, [])
    # Windows that were inconclusive at the time count once a later window is calibrated.
    ok_verdicts = list(
        takewhile(lambda v: _is_calibrated(v) or v.status == "inconclusive", reversed(verdicts))
    )
    if not (ok_verdicts and _is_calibrated(ok_verdicts[0]) and series in timelines.first_seen):
        return None
    span = Window(ok_verdicts[-1].window.start, ok_verdicts[0].window.end)
    is_enough = (
        family.tally_sample_size(timelines.pooled_tally(series, span)) >= 2 * family.min_sample_size
    )
    return span if is_enough and (span.end - span.start).days >= _MIN_CALIBRATED_DAYS else None


def _is_calibrated(verdict: Verdict) -> bool:
    """Return whether a verdict is `ok`, or would be but for a fall in discrimination.

    A narrower mix of cases lowers the AUC without harming calibration.
    """
    is_about_ranking = isinstance(verdict.evidence, DiscriminationEvidence)
    return verdict.status == "ok" or (verdict.status == "watch" and is_about_ranking)


class RecentDays:
    """Holds one run's data about the recent days, and reads and saves that data.

    Attributes:
        span: The days whose data is kept and checked, up to yesterday.
        reference: The span of the reference, or of the first windows if there is no reference.
        daily_reference: The last 53 weeks of `reference`, or all of it if it is shorter. Only these
            days of the reference are read day by day.
        accepted_shift: The span of the latest shift during which the model stayed calibrated, if
            any. Scores and features that resemble those days' do not count as a new shift.
        has_no_days: Whether there are no recent days to check. Either all the days before the
            `until` setting are mature, or the source has no rows before today.
        validation_set: The sums of the latest validation set, if the reference is one.
        versions: When each model version began to score.
        memory: The state that each run saves for the next, as JSON.
        suite_failures: The evidence of failures of the user's suite, by series name.
    """

    def __init__(self, job: Job, as_of: datetime, first_day: date, last_day: date) -> None:
        monitor = self.monitor = job.monitor
        self.job, self.first_day, self.now = job, first_day, as_of.astimezone(monitor.zone)
        self.last_day = last_day
        today = self.today = self.now.date()
        self.mature_before = mature_before(monitor, as_of)
        matured = add_duration(self.now, monitor.outcomes.delay, -1).date()
        self.has_no_days = matured >= (monitor.until or date.max) or first_day >= today
        with job.reading() as stored:
            self.memory, pinned = stored.days.saved_state(), stored.verdicts.reference()
            self.validation_set = stored.validation_sets.latest()
            self._first_in_windows = (
                job.timeline_builder(stored).first_versions if monitor.predictions.version else ()
            )
            self._stored_days = {} if self.has_no_days else stored.days.all()
            incidents = stored.verdicts.incidents()
            stored_series = stored.windows.series.values()
        # A purge moves the source's first day. The original day is remembered, so that the windows
        # that stand in for a reference do not move.
        began = self.memory.setdefault("began", first_day.isoformat())
        self.reference = provisional_reference(
            monitor, pinned, min(date.fromisoformat(began), first_day)
        )
        self.daily_reference = _daily_reference(self.reference)
        self.accepted_shift = accepted_shift_span(incidents)
        open_incidents = [each for each in incidents if each.is_recent and not each.closed]
        problem_starts = (
            each.since for each in open_incidents if each.kind in ("no_data", "bad_data")
        )
        self._data_problem_since = min(problem_starts, default=date.max)
        start = min(
            self.mature_before, today - MIN_DAILY_HISTORY, *(each.since for each in open_incidents)
        )
        self.span = Window(
            min(max(start, today - MAX_DAILY_HISTORY, date.fromisoformat(began)), today), today
        )
        remembered_series = [from_plain(Series, each) for each in self.memory.get("series", ())]
        self.reader = DayReader(job, today, self._stored_days, [*remembered_series, *stored_series])
        saved_profiles = self.memory.pop("learnt", None)
        self.event_profiles = EventProfiles.from_dict(saved_profiles) if saved_profiles else None
        self.versions = RecentVersions.from_dict(self.memory.get("versions", {}))
        self.bins: dict[str, Bins] = {}
        self.suite_failures: Mapping[str, QualityEvidence] = {}

    def is_superseded(self, memory: Mapping[str, Any]) -> bool:
        """Return whether another run has already checked the recent days as of a later date.

        A date that is still in the future does not count, since it must have come from a system
        clock that was ahead.

        Args:
            memory: The state that the last run saved, which includes that run's date.
        """
        real_today = datetime.now(self.monitor.zone).date()
        return bool(self.today.isoformat() < memory.get("today", "") <= real_today.isoformat())

    @property
    def delay(self) -> int:
        """The number of days that it takes for all of a day's predictions to reach the source.

        The value comes from `predictions.delay` if that is set, and is otherwise learnt from past
        loads.
        """
        if (configured := self.monitor.predictions.delay) is not None:
            return (self.today - add_duration(self.now, configured, -1).date()).days
        days, (first_check, first_lag) = self.reader.during(self.span), self.memory["first_look"]
        return estimate_load_delay(days, self.today, date.fromisoformat(first_check), first_lag)

    @property
    def complete_days(self) -> list[DayData]:
        """The data of the completely loaded days in `span`, up to the monitor's `until` setting."""
        end = min(self.today - self.memory["delay"] * DAY, self.monitor.until or date.max)
        return self.reader.during(Window(self.span.start, end))

    @property
    def latest_days(self) -> list[DayData]:
        """The data of all the days in `span`, even those that may not be completely loaded."""
        return self.reader.during(
            Window(self.span.start, min(self.today, self.monitor.until or date.max))
        )

    @property
    def has_reference(self) -> bool:
        """Whether the days of the reference have been read."""
        return bool(self.memory["basis"][0])

    def read(self, since: date | None) -> None:
        """Read the days that are new or may have changed, read their events, and run the suite.

        Args:
            since: The day from which to read all days again, if any.
        """
        reader, memory = self.reader, self.memory
        is_new_day, span_days = memory.get("today") != self.today.isoformat(), each_day(self.span)
        to_read = {day for day in span_days if day not in reader.days or day >= (since or date.max)}
        to_read.update(span_days[-memory.get("delay", 0) - ALWAYS_REREAD_DAYS :])
        if is_new_day:
            to_read.update(reader.days_in_rotation(self.span), self._days_to_reread())
        is_ready, features = self._is_reference_ready(), self.monitor.features
        if sums := self.validation_set:
            self.bins = {name: sums.bins[name] for name in features if name in sums.bins}
        elif is_ready:
            self.bins = feature_bins(self.job, self.reference)
        # A new validation set can have the same features as the last, but other bins.
        bins_key = short_hash(self.bins) if sums else [*self.bins]
        basis = [is_ready and span_json(self.reference), [*self.monitor.segments], bins_key]
        baseline_days = (
            [
                *each_day(self.daily_reference),
                *each_day(self.accepted_shift or self.daily_reference),
            ]
            if is_ready
            else []
        )
        if memory.get("basis", basis) != basis:
            to_read.update(span_days, baseline_days)
        # Days that the source has purged keep their stored data, even if `since` covers them.
        trusts_from = max(since or date.max, self.first_day + DAY)
        to_read.update(day for day in baseline_days if day not in reader.days or day >= trusts_from)
        reader.read(to_read, self.bins, overwrite_from=trusts_from)
        memory.setdefault(
            "first_look", [self.today.isoformat(), load_lag(reader.during(self.span))]
        )
        memory |= {"basis": basis, "delay": self.delay}
        self.versions = self.versions.updated(self.series, self.latest_days, self._first_in_windows)
        if is_ready and not why_no_early_warnings(self.monitor):
            self._read_events(since, is_new_day=is_new_day)
        else:
            self.event_profiles = None
        self._run_suite()

    def _is_reference_ready(self) -> bool:
        """Return whether the days of the reference have been read, or are ready to be read.

        They are ready once all their predictions have been loaded, and the source also has a later
        prediction, in the recent days, to compare with them.
        """
        if self.memory.get("basis", [None])[0] == span_json(self.reference):
            return True
        if self.reference.end > self.today - self.memory.get("delay", 0) * DAY:
            return False
        return self.last_day >= max(self.reference.end, self.span.start)

    def _days_to_reread(self) -> list[date]:
        """Return the days that should be read again because their stored data may be incomplete.

        There are two groups. The first is the days that were last read before they had been fully
        loaded. The second is the days of any open `no_data` or `bad_data` incident, limited to the
        latest 28.
        """
        days, settled_age = self.reader.during(self.span), self.memory.get("delay", 0) + 1
        problem_days = [day.day for day in days if day.day >= self._data_problem_since]
        return [
            *(day.day for day in days if day.age <= settled_age),
            *problem_days[-_MAX_PROBLEM_DAYS:],
        ]

    def _read_events(self, since: date | None, *, is_new_day: bool) -> None:
        """Read the events that may have reached the source since the last run, for early warnings.

        This also updates `event_profiles`, which say how soon after a prediction events arrived in
        the reference.
        """
        reader, previous = self.reader, self.event_profiles
        profiles = learn_event_profiles(
            self.job, reader, self.daily_reference, previous, self.first_day
        )
        self.event_profiles = profiles
        if not (profiles and profiles.by_series):
            return
        if not previous or previous.key != profiles.key:
            since = date.min
        # Unless the rows have a recording time, events keep arriving for days that have passed.
        late_days = 0 if self.monitor.outcomes.recorded else profiles.lag or 7
        last_checked = min(date.fromisoformat(self.memory.get("today", "9999-01-01")), self.today)
        start = min(last_checked - (late_days + ALWAYS_REREAD_DAYS) * DAY, since or date.max)
        days = reader.during(self.span)
        to_read = {day.day for day in days if day.arrivals is None or day.day >= start}
        reader.update_arrivals(
            self.span, to_read.union(reader.days_in_rotation(self.span) if is_new_day else ())
        )

    def _run_suite(self) -> None:
        """Run the user's suite on the latest completely loaded days.

        The suite is skipped if it has already passed on the same days with the same row counts.
        """
        if file := load_suite(self.monitor):
            days = without_exclusions(
                day_periods(self.monitor, OVERALL, self.complete_days, self.series)
            )
            key = [file.digest, *([str(day.start), day.predictions] for day in days[-7:])]
            if self.memory.get("suite") != key:
                self.suite_failures = recent_suite_failures(self.job.source, file, days)
            # Only a pass is remembered. Every run retries a failure, as the data may have been
            # fixed.
            self.memory["suite"] = None if self.suite_failures else key

    @property
    def series(self) -> list[Series]:
        """The series to check, starting with the series that contains all rows.

        Challengers are left out. So are the segments of any column that has been removed from the
        `segments` setting.
        """
        columns = None, *self.monitor.segments
        known = {OVERALL, *self.reader.series.values()}
        listed = (each for each in known if each.column in columns and not each.is_challenger)
        return sorted(listed, key=lambda each: (each != OVERALL, each.name))

    def save(self, stored: StoreTransaction, summary: RecentSummary | None) -> None:
        """Store the changed days, the summary and the state for the next run.

        Stored days that are no longer needed are deleted.
        """
        reader = self.reader
        incidents = stored.verdicts.incidents()
        spans = [*filter(None, (self.span, self.daily_reference, self.accepted_shift))]
        spans += (self.versions.own_reference(name, incidents) for name in self.versions.starts)
        days_to_keep = {day for span in spans for day in each_day(span)}
        changed = (reader.days[day] for day in reader.changed & days_to_keep)
        stored.days.save(changed, self._stored_days.keys() - days_to_keep)
        series = [to_plain(each) for each in self.series]
        memory = {**self.memory, "today": self.today.isoformat(), "series": series}
        memory["versions"] = self.versions.to_dict()
        memory["learnt"] = self.event_profiles and self.event_profiles.to_dict()
        stored.days.save_check(memory, summary)
