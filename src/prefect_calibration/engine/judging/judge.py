"""Judging the windows that changed. Verdicts and the news of them are committed together."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import date
from functools import cache

from prefect_calibration.config.maturity import mature_before
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.readings import Check
from prefect_calibration.core.series import ALL, EVERYONE, Series
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window, span_json
from prefect_calibration.drift.case import Case, ClassResults, Rule
from prefect_calibration.drift.judge import OF_THE_FEED, judge_series
from prefect_calibration.drift.look_backs import HISTORY
from prefect_calibration.drift.news import news
from prefect_calibration.drift.population import Population
from prefect_calibration.drift.succession import holding
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.judging.history import History
from prefect_calibration.engine.judging.incidents import settle_incidents
from prefect_calibration.engine.judging.reference import (
    reference_panels,
    settle_reference,
    unjudged,
)
from prefect_calibration.engine.judging.versions import Judged, Versions
from prefect_calibration.errors import InputError
from prefect_calibration.recalibration.approval import check_settings
from prefect_calibration.text.figures import days


def judge_windows(job: Job, checks: Mapping[date, Check]) -> list[Finding] | None:
    """Does nothing, and returns None, if another run has changed a window since `checks`."""
    monitor = job.monitor
    with job.writing() as stored:
        history, judgements = History(job, stored, checks), stored.judgements
        check_settings(history.register, monitor)
        if not history.is_checked:
            return None
        judged = judgements.checks()
        changed = {start: check for start, check in checks.items() if judged.get(start) != check}
        if not changed:
            return []
        pinned = judgements.reference()
        if pinned and min(changed) >= pinned.end:
            judgements.save_checks(changed)
            return judge_from(job, history, pinned, min(changed))
        try:
            reference = settle_reference(monitor, history, pinned)
        except InputError:
            # The windows and their faults stay on view, and no earlier verdict is lost.
            if not pinned:
                _save_unjudged(history)
                stored.connection.commit()
            raise
        judgements.save_checks(changed)
        if reference is None:
            _save_unjudged(history)
            return settle_incidents(job, history, [], {}, date.max)
        judgements.save_reference(reference, reference_panels(monitor, history, reference))
        if reference != pinned:
            stated = f"the {monitor.family.words.stated}"
            named = stated if monitor.reference is PERFECT else days(reference)
            reason = f"The reference is {named}."
            stored.decisions.add(
                Decision("reference", reference.end, reason, details=span_json(reference))
            )
        return judge_from(job, history, reference, history.span.start, is_first=not pinned)


def set_aside_immature(job: Job) -> None:
    """Take back the verdicts that `until`, `outcomes.delay` or the date no longer allow."""
    with job.writing() as stored:
        judgements = stored.judgements
        before = max(mature_before(job.monitor), judgements.since)
        if (judgements.latest_start() or date.min) < before:
            return
        judgements.set_aside(before)
        register = stored.decisions.register()
        if (register.examined or date.min) >= before:
            examined = replace(register, examined=judgements.latest_start(), note=None)
            stored.decisions.extend(register, examined)
        findings = news(judgements.incidents(), stored.outbox.told(), date.max)
        stored.outbox.add(findings, muted=not job.alerts)
    job.host.log.warning(f"The windows from {before} on are no longer judged.")


def _save_unjudged(history: History) -> None:
    judgements = history.stored.judgements
    judgements.drop_other_segments([series.name for series in history.first_seen])
    for series, first in history.first_seen.items():
        verdicts = unjudged(history.monitor, history, series, Window(first, date.max))
        if series.version:
            verdicts = [v for v in verdicts if holding(history.spells(series), v.window.start)]
        judgements.replace_verdicts(series.name, date.min, verdicts)


def judge_from(
    job: Job, history: History, reference: Window, start: date, *, is_first: bool = False
) -> list[Finding]:
    """Judge every series from the window `start` on, and queue what people must be told."""
    monitor, judgements = job.monitor, history.stored.judgements
    # To a first run, all of history is the past: only what is open now is news.
    known = date.max if is_first else judgements.latest_start() or date.max
    panels = judgements.reference_panels()
    rule = _rule(history, panels)
    earlier = [item.window for item in history.within(Window(reference.end, start))][-HISTORY - 1 :]
    resumes = judgements.verdicts(earlier[-1]) if earlier else {}
    judgements.drop_other_segments([series.name for series in history.first_seen])

    pooled = Window(earlier[0].start if earlier else reference.end, date.max)

    def case_of(series: Series, span: Window = pooled) -> Case:
        return Case(
            rule,
            series,
            history.periods(series, reference),
            history.periods(series, span),
            panels[series.name].metrics if series.name in panels else {},
            history.bases(series, reference, span.start),
            history.first_periods(series),
        )

    populations = {
        whole: Population([each for each in history.first_seen if each.whole == whole], case_of)
        for whole in history.first_seen
        if whole.is_whole
    }
    versions = Versions(history, rule, reference, earlier, resumes)

    @cache
    def judge(series: Series) -> Judged:
        first = history.first_seen[series]
        resume = resumes[series.name][0] if series.name in resumes else None
        after = resume.window.start if resume else date.min
        detectors = OF_THE_FEED if monitor.predictions.version else None
        case = case_of(series, pooled if resume else Window(reference.end, date.max))
        periods, corrected = history.measured(series, case.periods, after)
        classes = {
            label: ClassResults({each.window: each for each in own.verdicts}, own.incidents)
            for label, _ in (() if series.target else monitor.predictions.classes)
            for own in [judge(series.within(Series(target=label)))]
        }
        verdicts, incidents = judge_series(
            replace(case, periods=periods, classes=classes),
            resume,
            populations[series.whole],
            detectors,
        )
        if resume is None:
            before = unjudged(monitor, history, series, Window(first, reference.start))
            verdicts = before + [verdict for verdict in verdicts if verdict.window.start >= first]
        judged = Judged(after, verdicts, corrected, incidents)
        return versions.as_served(series, judged) if detectors else judged

    found: list[Incident] = []
    judged_after: dict[str, date] = {}
    for series in history.first_seen:
        judged = versions.judge(series) if series.version else judge(series)
        judgements.replace_verdicts(series.name, judged.after, judged.verdicts)
        judgements.replace_corrected(series.name, judged.after, judged.corrected)
        judged_after[series.name] = judged.after
        # A class's incidents are part of its segment's.
        found += [] if series.target else judged.incidents
    return settle_incidents(job, history, found, judged_after, known)


def _rule(history: History, in_reference: Collection[str]) -> Rule:
    """Each target gets an equal part of the false alarms, which its segments share."""
    served = {each.name: day for each, day in history.first_seen.items() if each.whole == EVERYONE}
    later = [day for name, day in served.items() if name != ALL and name not in in_reference]
    rule = Rule.for_monitor(history.monitor, segments=len(served) - len(later), newcomers=later)
    targets = len(history.monitor.predictions.classes) or 1
    return replace(rule, false_alarms_per_year=rule.false_alarms_per_year / targets)
