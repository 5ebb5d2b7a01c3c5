"""Judging the windows that changed. Verdicts and the news of them are committed together."""

from collections.abc import Mapping
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.drift.findings import Finding, news
from prefect_calibration.drift.judge import HISTORY, judge_segment
from prefect_calibration.drift.rule import Rule
from prefect_calibration.errors import InputError
from prefect_calibration.readings import Check
from prefect_calibration.recalibration.approval import check_settings
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.storage.readings import Readings
from prefect_calibration.storage.recalibrations import Recalibrations
from prefect_calibration.tasks.common import database_task
from prefect_calibration.tasks.history import History
from prefect_calibration.tasks.reference import reference_panels, settle_reference, unjudged
from prefect_calibration.windows import Window


@database_task
def judge_windows(
    monitor: Monitor, checks: Mapping[date, Check], muted: bool
) -> list[Finding] | None:
    """Does nothing, and returns None, if another run has changed a window since `checks`."""
    with Database(monitor).writing() as connection:
        readings, judgements = Readings(connection, monitor), Judgements(connection, monitor)
        register = Recalibrations(connection, monitor).register()
        check_settings(register, monitor)
        history = History(readings, readings.unbroken(min(checks)), checks, register.switches)
        revisions = {item.window.start: item.revision for item in history.stored}
        judged = judgements.checks()
        changed = {start: check for start, check in checks.items() if judged.get(start) != check}
        if revisions != {start: check.revision for start, check in checks.items()}:
            return None
        if not changed:
            return []
        pinned = judgements.reference()
        if pinned and min(changed) >= pinned.end:
            judgements.save_checks(changed)
            return judge_from(history, pinned, min(changed), muted)
        try:
            reference = settle_reference(monitor, history, pinned)
        except InputError:
            # The windows and their faults stay on view, and no earlier verdict is lost.
            if not pinned:
                _save_unjudged(judgements, history)
                connection.commit()
            raise
        judgements.save_checks(changed)
        if reference is None:
            _save_unjudged(judgements, history)
            return []
        judgements.save_reference(reference, reference_panels(monitor, history, reference))
        return judge_from(history, reference, history.span.start, muted, not pinned)


def _save_unjudged(judgements: Judgements, history: History) -> None:
    judgements.drop_other_segments(list(history.first_seen))
    for segment, first in history.first_seen.items():
        verdicts = unjudged(judgements.monitor, history, segment, Window(first, date.max))
        judgements.replace(segment, date.min, verdicts, [])


def judge_from(
    history: History,
    reference: Window,
    start: date,
    muted: bool,
    is_first: bool = False,
) -> list[Finding]:
    """Judge every segment from the window `start` on, and queue what people must be told."""
    connection, monitor = history.readings.connection, history.readings.monitor
    judgements, outbox = Judgements(connection, monitor), Outbox(connection, monitor)
    # To a first run, all of history is the past: only what is open now is news.
    known = date.max if is_first else judgements.latest_start() or date.max
    panels = judgements.reference_panels()
    rule = Rule.for_monitor(monitor, segments=len(panels))
    earlier = history.windows(Window(reference.end, start))[-HISTORY - 1 :]
    resumes = judgements.verdicts(earlier[-1].start) if earlier else {}
    judgements.drop_other_segments(list(history.first_seen))
    for segment, first in history.first_seen.items():
        resume = resumes[segment][0] if segment in resumes else None
        after = resume.window.start if resume else date.min
        span = Window(earlier[0].start if resume else reference.end, date.max)
        periods, corrected = history.measured(segment, history.periods(segment, span), after)
        verdicts, incidents = judge_segment(
            rule,
            segment,
            history.periods(segment, reference),
            periods,
            reference_metrics=panels[segment].metrics if segment in panels else {},
            resume=resume,
            rebases=history.rebases(segment, reference, after),
        )
        if resume is None:
            before = unjudged(monitor, history, segment, Window(first, reference.start))
            verdicts = before + [verdict for verdict in verdicts if verdict.window.start >= first]
        judgements.replace(segment, after, verdicts, incidents)
        judgements.replace_corrected(segment, after, corrected)
    reached = judgements.latest_start() or date.max
    found = news(judgements.incidents(), outbox.told(), known, reached)
    outbox.add(found, muted=muted)
    return found
