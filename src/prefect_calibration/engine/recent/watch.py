"""Looking at the days that are not yet mature. Incidents and their news are committed together."""

from datetime import date, datetime
from functools import cache

from prefect_calibration.core.days import Recent
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.plain import to_plain
from prefect_calibration.core.series import ALL
from prefect_calibration.core.windows import (
    utc_now,
    window_of,
)
from prefect_calibration.drift.identity import with_ids
from prefect_calibration.drift.news import with_headline
from prefect_calibration.drift.recent.early import look_at_events, progress_of
from prefect_calibration.drift.recent.feed import look_at_quality, look_at_silence
from prefect_calibration.drift.recent.news import recent_news
from prefect_calibration.drift.recent.scene import Scene, withdraw_unwatched
from prefect_calibration.drift.recent.shift import Yardstick, look_at_shifts
from prefect_calibration.drift.recent.summary import summarise
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import History
from prefect_calibration.engine.recent.expectation import (
    calibrated_since,
    expectation_of,
    why_no_early,
)
from prefect_calibration.engine.recent.look import RecentDays
from prefect_calibration.quality.gate import faulty_rows
from prefect_calibration.recalibration.register import as_raw
from prefect_calibration.sources.extent import Extent
from prefect_calibration.storage.database import Stored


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
    if (findings := _judge(look, may_warn=False)) is None:
        # Older days are read again only in turn, and a warning must not rest on stale ones.
        look.read(look.span.start)
        findings = _judge(look, may_warn=True)
    return findings or []


def _judge(look: RecentDays, *, may_warn: bool) -> list[Finding] | None:
    """Does nothing, and returns None, if an early warning would open and may not."""
    with look.job.writing() as stored:
        if look.is_overtaken(stored.days.memory()):
            return []
        before = stored.judgements.incidents()
        days = [] if look.is_over else look.complete
        scene = Scene(
            look.monitor, look.series, days, look.today, look.mature_before, [*before], look.cuts()
        )
        withdraw_unwatched(scene, is_over=look.is_over)
        summary = None if look.is_over else _detect(look, stored, scene)
        if not may_warn and any(each.kind == "early" and not each.id for each in scene.incidents):
            return None
        if not look.is_over or "today" in look.memory:
            look.save(stored, summary)
        incidents = with_ids(look.monitor.name, scene.incidents, utc_now())
        stored.judgements.save_incidents([each for each in incidents if each not in before])
        findings = with_headline(recent_news(incidents, stored.outbox.told()), incidents)
        stored.outbox.add(findings, muted=not look.job.alerts)
        return findings


def _detect(look: RecentDays, stored: Stored, scene: Scene) -> Recent:
    monitor, diary, checks = look.monitor, look.diary, stored.judgements.checks()
    register = stored.decisions.register()
    switches = cache(register.as_of(look.today).switches_of)
    failed = {start for start, check in checks.items() if ALL in check.problems}
    reference = [
        day
        for day in (diary.during(look.usual) if look.memory["basis"][0] else ())
        if window_of(day.day, monitor.window).start not in failed
    ]
    live = register.live_on(look.today)
    yardstick = Yardstick(
        reference,
        look.bins,
        diary.during(look.accepted),
        lambda series, tally: as_raw(monitor.family, switches(series.version), tally),
        lambda series, since: calibrated_since(History(look.job, stored, checks), series, since),
        live.number if live and not monitor.predictions.version else None,
    )
    learnt = look.memory.get("learnt")
    expect = cache(
        lambda version: expectation_of(monitor, learnt, look.usual.end, switches(version))
    )
    progress = progress_of(scene, expect, diary.during(look.span))
    # A table that is filled only once outcomes are known has nothing to tell early.
    delay, waited = look.memory["delay"], monitor.outcomes.delay.days
    if monitor.predictions.delay is not None or delay <= max(waited - 2, 2):
        look_at_silence(scene, reference)
    look_at_quality(scene, lambda *counts: list(faulty_rows(monitor, *counts)), look.suite)
    look_at_shifts(scene, yardstick)
    look_at_events(scene, progress)
    notes = [] if reference else ["Shifts are looked for once the reference's days have passed."]
    if why := why_no_early(monitor):
        notes.append(f"There are no early warnings, as {why}.")
    elif not (learnt and learnt["habits"]):
        notes.append("Early warnings need a mature reference with 50 events that have a time.")
    elif doubt := expect(None).doubt:
        notes.append(doubt)
    return summarise(scene, yardstick, progress, delay, notes)
