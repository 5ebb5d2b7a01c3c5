"""From the store to a report's file."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import names_segment
from prefect_calibration.config.schedule import next_run
from prefect_calibration.core.field import Field
from prefect_calibration.core.plain import digest
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.verdicts import UNSOUND, Incident, Result
from prefect_calibration.core.windows import EVERY_DAY, Window, midnight, moved, window_of
from prefect_calibration.drift.succession import arrivals
from prefect_calibration.engine.compare import compare
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import InputError
from prefect_calibration.report.contents import Compared, Contents, Pooled
from prefect_calibration.report.file import has_stamp, save
from prefect_calibration.storage.store import Status, Store

_QUARTER = timedelta(days=92)


def write_report(job: Job, as_of: date | None = None) -> None:
    """Keep the monitor's `report` current. An earlier day's gets a file of its own."""
    current = job.monitor.folder / str(job.monitor.report)
    reports, then = {current: job.store}, Store(job.monitor, job.database, as_of=as_of)
    if as_of and _verdicts(then) != _verdicts(job.store):
        reports[current.with_stem(f"{current.stem}-as-of-{as_of}")] = then
    for path, store in reports.items():
        if save_report(store, path, unless_current=True):
            job.host.log.info(f"Wrote the report {path}")


def _verdicts(store: Store) -> object:
    status = store.status()
    return [each.verdict for each in status.latest], status.open_incidents


def save_report(
    store: Store,
    path: Path,
    period: Window | None = None,
    *,
    home: str | None = None,
    unless_current: bool = False,
) -> bool:
    """Write the monitor's report, or its review of a period. Returns whether it was written."""
    if period:
        require_whole_windows(store.monitor, period)
    # Taken first: if a run changes the store meanwhile, the stamp is old and the next one redraws.
    status = store.status()
    stamp = stamp_of(store, status, period, home)
    if unless_current and has_stamp(path, stamp):
        return False
    from prefect_calibration.report.monitor import monitor_page

    save(monitor_page(gather(store, status, period), stamp, home).html(), path)
    return True


def require_whole_windows(monitor: Monitor, period: Window) -> None:
    for key, edge in (("--from", period.start), ("--before", period.end)):
        if edge not in (date.min, date.max):
            window = window_of(edge, monitor.window)
            if window.start != edge:
                raise InputError(
                    f"{key}: {edge} is in the middle of a {monitor.window} of {monitor.name}, and "
                    f"only whole windows are stored. Use {window.start} or {window.end}."
                )


def gather(store: Store, status: Status, period: Window | None = None) -> Contents:
    contents = outline(store, status, period)
    now, span = contents.now, period or EVERY_DAY
    features = store.features_by_segment(now.span) if now else {}
    return replace(
        contents,
        features=features.pop(ALL, []),
        segment_features=features,
        reference_features=store.features(status.reference) if status.reference else [],
        compared=_compared(store, contents),
        field=_field(store, period),
        decisions=[each for each in store.decisions() if span.start <= each.day < span.end],
    )


def outline(store: Store, status: Status, period: Window | None) -> Contents:
    """Without what only the monitor's own page shows."""
    span = period or EVERY_DAY
    history = [r for r in store.history(ALL) if span.start <= r.verdict.window.start < span.end]
    with store.open() as stored:
        versions = {name: each for name, each in stored.readings.series.items() if each.version}
    standings = {
        name: within
        for name, every in store.standings().items()
        if name not in versions
        if (within := [each for each in every if span.start <= each.window.start < span.end])
    }
    reference = store.reference().get(ALL)
    due, is_overdue = next_due(store.monitor, status)
    with store.open() as stored:
        profiles = {start: item.profile for start, item in stored.readings.windows().items()}
    return Contents(
        monitor=store.monitor,
        history=history,
        latest=[each for each in status.latest if not each.series.version],
        standings=standings,
        incidents=[
            under_served_name(i, versions.get(i.segment))
            for i in store.incidents()
            if _was_open(i, span)
        ],
        profiles=profiles,
        reference=Pooled(status.reference, reference) if status.reference and reference else None,
        now=_whole(store, history) if period else _now(store, history, status),
        recalibrations=status.recalibrations,
        due=due,
        is_overdue=is_overdue and not store.as_of,
        warnings=_warnings(status),
        period=period,
        as_of=store.as_of,
        recent=status.recent,
    )


def under_served_name(incident: Incident, series: Series | None) -> Incident:
    """The report follows the scores that were served, whichever version made them."""
    if series is None:
        return incident
    summary = f"Version {series.version}: {incident.summary}"
    return replace(incident, segment=series.served.name, summary=summary)


def _field(store: Store, period: Window | None) -> Field | None:
    if not (store.monitor.predictions.version or store.monitor.predictions.challengers):
        return None
    with store.open() as stored:
        return compare(stored, period)


def _was_open(incident: Incident, span: Window) -> bool:
    """It was over by the window in which it closed."""
    ends = max(incident.closed or date.max, incident.opened + timedelta(days=1))
    return incident.opened < span.end and ends > span.start


def _whole(store: Store, history: Sequence[Result]) -> Pooled | None:
    if not history:
        return None
    span = Window(history[0].verdict.window.start, history[-1].verdict.window.end)
    return Pooled(span, panel) if (panel := store.pooled(span)).rows else None


def _compared(store: Store, contents: Contents) -> Compared | None:
    """A segment needs more windows than all cases together do, so this reaches back a quarter."""
    if not contents.now or len(contents.standings) < 2:
        return None
    span = contents.now.span
    starts = (result.verdict.window.start for result in contents.history)
    span = Window(min([span.start, *(s for s in starts if s >= span.end - _QUARTER)]), span.end)
    with store.open() as stored:
        series = [
            each
            for each in stored.readings.series.values()
            if each.name in contents.standings and not each.target
        ]
    if len(series) < 2:
        return None
    panels = store.pooled_by_segment(span, [each.name for each in series])
    return Compared(span, dict(zip(series, panels, strict=True)))


def stamp_of(store: Store, status: Status, period: Window | None, home: str | None) -> str:
    """A digest that changes whenever the report would."""
    with store.open() as stored:
        checks = stored.judgements.checks()
    shown = (
        version("prefect-calibration"),
        store.monitor.model_dump_json(exclude={"source", "store", "alerts", "folder"}),
        checks,
        [result.verdict for result in status.latest],
        store.incidents(),
        status.recent and status.recent.days and status.recent,
        (status.recalibrations.decisions, status.recalibrations.note),
        (home, period, period and store.decisions()),
        next_due(store.monitor, status),
        _warnings(status),
    )
    return digest(shown, 32)


def _now(store: Store, history: Sequence[Result], status: Status) -> Pooled | None:
    """The latest sound windows, back to where they suffice or the model was in another state."""
    sound = [r for r in history if r.panel.rows and r.verdict.status not in UNSOUND]
    if not sound:
        return None
    last = sound[-1].verdict.window
    began = [
        incident.since for incident in status.open_incidents if names_segment(ALL, incident.segment)
    ]
    began += [day for day, _ in arrivals([result.verdict for result in history])]
    began += [min(s.day, last.start) for s in status.recalibrations.switches if s.day < last.end]
    began += [status.reference.end] if status.reference else []
    earliest = max((day for day in began if day <= last.start), default=date.min)
    family = store.monitor.family
    size = 0.0
    for result in reversed([each for each in sound if each.verdict.window.start >= earliest]):
        size += family.size_in(result.panel)
        if size >= family.enough_to_draw:
            break
    span = Window(result.verdict.window.start, last.end)
    return Pooled(span, result.judged if span == last else store.pooled(span))


def next_due(monitor: Monitor, status: Status) -> tuple[date | None, bool]:
    """When the schedule will judge the next window, and whether that was over a day ago."""
    if not status.latest:
        return None, False
    end = window_of(status.latest[0].verdict.window.end, monitor.window).end
    if monitor.until and end > monitor.until:
        return None, False
    ripe = moved(midnight(end, monitor.zone).astimezone(monitor.zone), monitor.outcomes.delay)
    due = next_run(monitor.schedule, ripe - timedelta(seconds=1))
    return due.date(), datetime.now(UTC) > due + timedelta(days=1)


def _warnings(status: Status) -> list[str]:
    """Causes can name hosts and quote values, so they stay out of a file that is passed on."""
    warnings = []
    if status.last_run and status.last_run.state == "failed":
        warnings.append("The monitor's last run failed, so these results may be incomplete.")
    if any(alert.attempts for alert in status.waiting):
        warnings.append("An alert could not be delivered, so some people have not been told.")
    return [f"{' '.join(warnings)} The command “status” gives the cause."] if warnings else []
