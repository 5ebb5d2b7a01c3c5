"""Which of the days that are not yet mature a run reads, and what it remembers of them."""

from collections.abc import Mapping
from datetime import date, datetime, timedelta
from typing import Any

from prefect_calibration.config.maturity import mature_before
from prefect_calibration.core.bins import Bins
from prefect_calibration.core.days import Day, Recent
from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.core.series import EVERYONE, Series
from prefect_calibration.core.windows import (
    DAY,
    Window,
    each_day,
    moved,
    span_json,
)
from prefect_calibration.detectors.shift import accepted_span
from prefect_calibration.engine.bins import feature_bins
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.recent.diary import READ_AGAIN, DayReader
from prefect_calibration.engine.recent.expectation import (
    learn_event_profiles,
    usual_span,
    why_no_early,
)
from prefect_calibration.engine.recent.suite import suite_faults
from prefect_calibration.engine.suite import suite_of
from prefect_calibration.stats.load_delay import lag, learnt_delay
from prefect_calibration.storage.database import Stored
from prefect_calibration.timeline.days import day_periods, without_exclusions
from prefect_calibration.timeline.events import EventProfiles

SHORTEST = timedelta(weeks=9)
"""Days are kept for this long even once they are mature, as they show what is usual."""
LONGEST = timedelta(weeks=106)
LONGEST_REFERENCE = timedelta(weeks=53)
_MOST_FAULTY = 28


class RecentDays:
    """One run's look at them.

    Attributes:
        span: the days that are kept, up to yesterday.
        usual: the days that stand for the reference.
        memory: JSON that the last look left.
    """

    def __init__(self, job: Job, as_of: datetime, first_day: date, last_day: date) -> None:
        monitor = self.monitor = job.monitor
        self.job, self.first_day, self.now = job, first_day, as_of.astimezone(monitor.zone)
        self.last_day = last_day
        today = self.today = self.now.date()
        self.mature_before = mature_before(monitor, as_of)
        matured = moved(self.now, monitor.outcomes.delay, -1).date()
        self.is_over = matured >= (monitor.until or date.max) or first_day >= today
        with job.reading() as stored:
            self.memory, pinned = stored.days.memory(), stored.judgements.reference()
            self._stored = {} if self.is_over else stored.days.all()
            incidents, known = stored.judgements.incidents(), stored.readings.series.values()
        # A purge moves the source's first day, which must not move the stand-in for a reference.
        began = self.memory.setdefault("began", first_day.isoformat())
        self.reference = usual_span(monitor, pinned, min(date.fromisoformat(began), first_day))
        end = self.reference.end
        self.usual = Window(max(self.reference.start, end - LONGEST_REFERENCE), end)
        self.accepted = accepted_span(incidents)
        followed = [each for each in incidents if each.is_recent and not each.closed]
        faults = (each.since for each in followed if each.kind in ("no_data", "bad_data"))
        self._faulty_since = min(faults, default=date.max)
        start = min(self.mature_before, today - SHORTEST, *(each.since for each in followed))
        self.span = Window(
            min(max(start, today - LONGEST, date.fromisoformat(began)), today), today
        )
        named = [from_plain(Series, each) for each in self.memory.get("series", ())]
        self.reader = DayReader(job.source, today, self._stored, [*named, *known])
        learnt = self.memory.pop("learnt", None)
        self.event_profiles = EventProfiles.from_dict(learnt) if learnt else None
        self.bins: dict[str, Bins] = {}
        self.suite: Mapping[str, QualityEvidence] = {}

    def is_overtaken(self, memory: Mapping[str, Any]) -> bool:
        """Whether a run has looked on a later day, by a clock that was not ahead."""
        real = datetime.now(self.monitor.zone).date()
        return bool(self.today.isoformat() < memory.get("today", "") <= real.isoformat())

    @property
    def delay(self) -> int:
        if (given := self.monitor.predictions.delay) is not None:
            return (self.today - moved(self.now, given, -1).date()).days
        days, (first, behind) = self.reader.during(self.span), self.memory["first_look"]
        return learnt_delay(days, self.today, date.fromisoformat(first), behind)

    @property
    def complete(self) -> list[Day]:
        end = min(self.today - self.memory["delay"] * DAY, self.monitor.until or date.max)
        return self.reader.during(Window(self.span.start, end))

    @property
    def has_reference(self) -> bool:
        """Whether the days of the reference have been read."""
        return bool(self.memory["basis"][0])

    def read(self, since: date | None) -> None:
        reader, memory = self.reader, self.memory
        is_new_day, every = memory.get("today") != self.today.isoformat(), each_day(self.span)
        wanted = {day for day in every if day not in reader.days or day >= (since or date.max)}
        wanted.update(every[-memory.get("delay", 0) - READ_AGAIN :])
        if is_new_day:
            wanted.update(reader.in_turn(self.span), self._doubtful())
        if is_ready := self._is_reference_loaded():
            self.bins = feature_bins(self.job, self.reference)
        basis = [is_ready and span_json(self.reference), [*self.monitor.segments], [*self.bins]]
        others = [*each_day(self.usual), *each_day(self.accepted or self.usual)] if is_ready else []
        if memory.get("basis", basis) != basis:
            wanted.update(every, others)
        # Whatever `since` says, the days that a purge has taken stay as they were read.
        asked = max(since or date.max, self.first_day + DAY)
        wanted.update(day for day in others if day not in reader.days or day >= asked)
        reader.read(wanted, self.bins, trusts_from=asked)
        memory.setdefault("first_look", [self.today.isoformat(), lag(reader.during(self.span))])
        memory |= {"basis": basis, "delay": self.delay}
        if is_ready and not why_no_early(self.monitor):
            self._read_events(since, is_new_day=is_new_day)
        else:
            self.event_profiles = None
        self._run_suite()

    def _is_reference_loaded(self) -> bool:
        """Nor is it worth reading for a source whose rows ended long ago."""
        if self.memory.get("basis", [None])[0] == span_json(self.reference):
            return True
        if self.reference.end > self.today - self.memory.get("delay", 0) * DAY:
            return False
        return self.last_day >= max(self.reference.end, self.span.start)

    def _doubtful(self) -> list[date]:
        """The days that were last read before they had settled, and those of an open fault."""
        days, settled = self.reader.during(self.span), self.memory.get("delay", 0) + 1
        faulty = [day.day for day in days if day.day >= self._faulty_since]
        return [*(day.day for day in days if day.age <= settled), *faulty[-_MOST_FAULTY:]]

    def _read_events(self, since: date | None, *, is_new_day: bool) -> None:
        reader, before = self.reader, self.event_profiles
        profiles = learn_event_profiles(self.job, reader, self.usual, before, self.first_day)
        self.event_profiles = profiles
        if not (profiles and profiles.by_series):
            return
        if not before or before.key != profiles.key:
            since = date.min
        # Unless the rows say when they came, events go on arriving for days that have passed.
        late = 0 if self.monitor.outcomes.recorded else profiles.lag or 7
        last = min(date.fromisoformat(self.memory.get("today", "9999-01-01")), self.today)
        start = min(last - (late + READ_AGAIN) * DAY, since or date.max)
        days = reader.during(self.span)
        seen = {day.day for day in days if day.arrivals is None or day.day >= start}
        reader.read_events(self.span, seen.union(reader.in_turn(self.span) if is_new_day else ()))

    def _run_suite(self) -> None:
        if file := suite_of(self.monitor):
            days = without_exclusions(
                day_periods(self.monitor, EVERYONE, self.complete, self.series)
            )
            key = [file.digest, *([str(day.start), day.predictions] for day in days[-7:])]
            if self.memory.get("suite") != key:
                self.suite = suite_faults(self.job.source, file, days)
            # What failed is tried again by every run, as it may have been put right.
            self.memory["suite"] = None if self.suite else key

    @property
    def series(self) -> list[Series]:
        columns = None, *self.monitor.segments
        known = {EVERYONE, *self.reader.series.values()}
        listed = (each for each in known if each.column in columns and not each.is_challenger)
        return sorted(listed, key=lambda each: (each != EVERYONE, each.name))

    def save(self, stored: Stored, summary: Recent | None) -> None:
        reader = self.reader
        spans = filter(None, (self.span, self.usual, self.accepted))
        kept = {day for span in spans for day in each_day(span)}
        changed = (reader.days[day] for day in reader.changed & kept)
        stored.days.save(changed, self._stored.keys() - kept)
        series = [to_plain(each) for each in self.series]
        memory = {**self.memory, "today": self.today.isoformat(), "series": series}
        memory["learnt"] = self.event_profiles and self.event_profiles.to_dict()
        stored.days.save_look(memory, summary)
