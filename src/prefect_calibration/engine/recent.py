"""Looking at the days that are not yet mature. Incidents and their news are committed together."""

from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from functools import cache
from typing import Any

from prefect_calibration.config.exclusions import Cut, cut_of
from prefect_calibration.config.maturity import mature_before
from prefect_calibration.core.bins import Bins
from prefect_calibration.core.days import Day, Recent
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.core.series import ALL, EVERYONE, Series
from prefect_calibration.core.windows import (
    DAY,
    Window,
    each_day,
    moved,
    span_json,
    utc_now,
    window_of,
)
from prefect_calibration.drift.identity import with_ids
from prefect_calibration.drift.news import with_headline
from prefect_calibration.drift.recent.early import look_at_events, progress_of
from prefect_calibration.drift.recent.feed import FeedFault, look_at_quality, look_at_silence
from prefect_calibration.drift.recent.loading import lag, learnt_delay
from prefect_calibration.drift.recent.news import recent_news
from prefect_calibration.drift.recent.scene import Scene, withdraw_unwatched
from prefect_calibration.drift.recent.shift import Yardstick, accepted_span, look_at_shifts
from prefect_calibration.drift.recent.summary import summarise
from prefect_calibration.engine.bins import feature_bins
from prefect_calibration.engine.days import READ_AGAIN, Diary
from prefect_calibration.engine.expectation import (
    calibrated_since,
    expectation_of,
    learnt_habits,
    usual_span,
    why_no_early,
)
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import History
from prefect_calibration.engine.recent_suite import suite_faults
from prefect_calibration.engine.suite import suite_of
from prefect_calibration.quality.gate import faulty_rows
from prefect_calibration.recalibration.register import as_raw
from prefect_calibration.sources.extent import Extent
from prefect_calibration.storage.database import Stored

SHORTEST = timedelta(weeks=9)
"""Days are kept for this long even once they are mature, as they show what is usual."""
LONGEST = timedelta(weeks=106)
LONGEST_REFERENCE = timedelta(weeks=53)
_MOST_FAULTY = 28


def watch_recent(job: Job, as_of: datetime, extent: Extent, since: date | None) -> list[Finding]:
    """Read what is new of those days, and open and end their incidents."""
    if extent.first_day is None or extent.last_day is None:
        return []
    look = RecentDays(job, as_of, extent.first_day, extent.last_day)
    look.memory["readable"] = to_plain(extent.readable)
    if look.is_overtaken(look.memory):
        return []
    if not look.is_over:
        look.read(since)
    if (findings := look.judge(may_warn=False)) is None:
        # Older days are read again only in turn, and a warning must not rest on stale ones.
        look.read(look.span.start)
        findings = look.judge(may_warn=True)
    return findings or []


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
        self.diary = Diary(job.source, today, self._stored, [*named, *known])
        self.bins: dict[str, Bins] = {}
        self.suite: Mapping[str, FeedFault] = {}

    def is_overtaken(self, memory: Mapping[str, Any]) -> bool:
        """Whether a run has looked on a later day, by a clock that was not ahead."""
        real = datetime.now(self.monitor.zone).date()
        return bool(self.today.isoformat() < memory.get("today", "") <= real.isoformat())

    @property
    def delay(self) -> int:
        if (given := self.monitor.predictions.delay) is not None:
            return (self.today - moved(self.now, given, -1).date()).days
        days, (first, behind) = self.diary.during(self.span), self.memory["first_look"]
        return learnt_delay(days, self.today, date.fromisoformat(first), behind)

    @property
    def complete(self) -> list[Day]:
        end = min(self.today - self.memory["delay"] * DAY, self.monitor.until or date.max)
        return self.diary.during(Window(self.span.start, end))

    def read(self, since: date | None) -> None:
        diary, memory = self.diary, self.memory
        is_new_day, every = memory.get("today") != self.today.isoformat(), each_day(self.span)
        wanted = {day for day in every if day not in diary.days or day >= (since or date.max)}
        wanted.update(every[-memory.get("delay", 0) - READ_AGAIN :])
        if is_new_day:
            wanted.update(diary.in_turn(self.span), self._doubtful())
        if is_ready := self._is_reference_loaded():
            self.bins = feature_bins(self.job, self.reference)
        basis = [is_ready and span_json(self.reference), [*self.monitor.segments], [*self.bins]]
        others = [*each_day(self.usual), *each_day(self.accepted or self.usual)] if is_ready else []
        if memory.get("basis", basis) != basis:
            wanted.update(every, others)
        # Whatever `since` says, the days that a purge has taken stay as they were read.
        asked = max(since or date.max, self.first_day + DAY)
        wanted.update(day for day in others if day not in diary.days or day >= asked)
        diary.read(wanted, self.bins, trusts_from=asked)
        memory.setdefault("first_look", [self.today.isoformat(), lag(diary.during(self.span))])
        memory |= {"basis": basis, "delay": self.delay}
        if is_ready and not why_no_early(self.monitor):
            self._read_events(since, is_new_day=is_new_day)
        else:
            memory.pop("learnt", None)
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
        days, settled = self.diary.during(self.span), self.memory.get("delay", 0) + 1
        faulty = [day.day for day in days if day.day >= self._faulty_since]
        return [*(day.day for day in days if day.age <= settled), *faulty[-_MOST_FAULTY:]]

    def _read_events(self, since: date | None, *, is_new_day: bool) -> None:
        diary, before = self.diary, self.memory.get("learnt")
        learnt = learnt_habits(self.job, diary, self.usual, before, self.first_day)
        self.memory["learnt"] = learnt
        if not (learnt and learnt["habits"]):
            return
        if not before or before["key"] != learnt["key"]:
            since = date.min
        # Unless the rows say when they came, events go on arriving for days that have passed.
        late = 0 if self.monitor.outcomes.recorded else learnt["lag"] or 7
        last = min(date.fromisoformat(self.memory.get("today", "9999-01-01")), self.today)
        start = min(last - (late + READ_AGAIN) * DAY, since or date.max)
        days = diary.during(self.span)
        seen = {day.day for day in days if day.arrivals is None or day.day >= start}
        diary.read_events(self.span, seen.union(diary.in_turn(self.span) if is_new_day else ()))

    def _run_suite(self) -> None:
        if file := suite_of(self.monitor):
            cut = self._cuts()
            days = [day for day in self.complete if not cut(EVERYONE, day.day)]
            key = [file.digest, *([str(day.day), day.size()] for day in days[-7:])]
            if self.memory.get("suite") != key:
                self.suite = suite_faults(self.job.source, file, days)
            # What failed is tried again by every run, as it may have been put right.
            self.memory["suite"] = None if self.suite else key

    def _cuts(self) -> Callable[[Series, date], Cut | None]:
        """What `exclude` does to a series on a day, given the series that are known by now."""
        exclude, present = self.monitor.exclude, self._series
        if not exclude:
            return lambda *_: None
        return cache(lambda series, day: cut_of(exclude, series, Window(day, day + DAY), present))

    @property
    def _series(self) -> list[Series]:
        columns = None, *self.monitor.segments
        known = {EVERYONE, *self.diary.series.values()}
        listed = (each for each in known if each.column in columns and not each.is_challenger)
        return sorted(listed, key=lambda each: (each != EVERYONE, each.name))

    def judge(self, *, may_warn: bool) -> list[Finding] | None:
        """Does nothing, and returns None, if an early warning would open and may not."""
        with self.job.writing() as stored:
            if self.is_overtaken(stored.days.memory()):
                return []
            before = stored.judgements.incidents()
            days = [] if self.is_over else self.complete
            scene = Scene(
                self.monitor,
                self._series,
                days,
                self.today,
                self.mature_before,
                [*before],
                self._cuts(),
            )
            withdraw_unwatched(scene, is_over=self.is_over)
            summary = None if self.is_over else self._detect(stored, scene)
            if not may_warn and any(
                each.kind == "early" and not each.id for each in scene.incidents
            ):
                return None
            if not self.is_over or "today" in self.memory:
                self._save(stored, summary)
            incidents = with_ids(self.monitor.name, scene.incidents, utc_now())
            stored.judgements.save_incidents([each for each in incidents if each not in before])
            findings = with_headline(recent_news(incidents, stored.outbox.told()), incidents)
            stored.outbox.add(findings, muted=not self.job.alerts)
            return findings

    def _detect(self, stored: Stored, scene: Scene) -> Recent:
        monitor, diary, checks = self.monitor, self.diary, stored.judgements.checks()
        register = stored.decisions.register()
        switches = cache(register.as_of(self.today).switches_of)
        failed = {start for start, check in checks.items() if ALL in check.problems}
        reference = [
            day
            for day in (diary.during(self.usual) if self.memory["basis"][0] else ())
            if window_of(day.day, monitor.window).start not in failed
        ]
        live = register.live_on(self.today)
        yardstick = Yardstick(
            reference,
            self.bins,
            diary.during(self.accepted),
            lambda series, tally: as_raw(monitor.family, switches(series.version), tally),
            lambda series, since: calibrated_since(
                History(self.job, stored, checks), series, since
            ),
            live.number if live and not monitor.predictions.version else None,
        )
        learnt = self.memory.get("learnt")
        expect = cache(
            lambda version: expectation_of(monitor, learnt, self.usual.end, switches(version))
        )
        progress = progress_of(scene, expect, diary.during(self.span))
        # A table that is filled only once outcomes are known has nothing to tell early.
        delay, waited = self.memory["delay"], monitor.outcomes.delay.days
        if monitor.predictions.delay is not None or delay <= max(waited - 2, 2):
            look_at_silence(scene, reference)
        look_at_quality(scene, lambda *counts: list(faulty_rows(monitor, *counts)), self.suite)
        look_at_shifts(scene, yardstick)
        look_at_events(scene, progress)
        notes = (
            [] if reference else ["Shifts are looked for once the reference's days have passed."]
        )
        if why := why_no_early(monitor):
            notes.append(f"There are no early warnings, as {why}.")
        elif not (learnt and learnt["habits"]):
            notes.append("Early warnings need a mature reference with 50 events that have a time.")
        elif doubt := expect(None).doubt:
            notes.append(doubt)
        return summarise(scene, yardstick, progress, delay, notes)

    def _save(self, stored: Stored, summary: Recent | None) -> None:
        diary = self.diary
        spans = filter(None, (self.span, self.usual, self.accepted))
        kept = {day for span in spans for day in each_day(span)}
        changed = (diary.days[day] for day in diary.changed & kept)
        stored.days.save(changed, self._stored.keys() - kept)
        series = [to_plain(each) for each in self._series]
        memory = {**self.memory, "today": self.today.isoformat(), "series": series}
        stored.days.save_look(memory, summary)
