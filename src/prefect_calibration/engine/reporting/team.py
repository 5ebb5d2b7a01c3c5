"""Many monitors at once: where each stands, whatever is wrong with the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.schedule import next_run
from prefect_calibration.core.series import ALL
from prefect_calibration.core.windows import window_of
from prefect_calibration.engine.namesakes import own_store
from prefect_calibration.engine.reporting.report import next_due, under_served_name
from prefect_calibration.errors import CalibrationError
from prefect_calibration.report import privacy
from prefect_calibration.report.glance import SMALL_SEGMENT, Glance, latest_word, placed
from prefect_calibration.storage.database import Database, store_url
from prefect_calibration.storage.store import Status, Store
from prefect_calibration.text.advice import HEADLINES
from prefect_calibration.text.figures import day, first_sentence
from prefect_calibration.text.headline import (
    leading_incident,
    under_a_label,
)
from prefect_calibration.text.incidents import owners
from prefect_calibration.text.labels import STATES


@dataclass(frozen=True)
class Member:
    """It has a store and a status, or else an error."""

    config: Path
    glance: Glance
    store: Store | None = None
    status: Status | None = None
    error: CalibrationError | None = None


@contextmanager
def team(configs: Sequence[Path]) -> Iterator[list[Member]]:
    """Worst first. A store is opened once, so one that is down is waited for once."""
    with ExitStack() as stack:
        opened: dict[sa.URL, Database | Exception] = {}

        def store_of(monitor: Monitor) -> Store:
            if (url := store_url(monitor, monitor.folder)) not in opened:
                try:
                    fresh = stack.enter_context(closing(Database.of(monitor, keeps=True)))
                    fresh.exists()
                    opened[url] = fresh
                except CalibrationError as error:
                    opened[url] = error
            if isinstance(database := opened[url], Exception):
                raise database
            return own_store(monitor, database)

        members = []
        for config in {config.absolute(): config for config in configs}.values():
            name = config.name
            try:
                monitor = Monitor.from_file(config)
                name = monitor.name
                store = store_of(monitor)
                status = store.status()
                members.append(Member(config, glance(store, status), store, status))
            except Exception as error:
                members.append(unreadable(config, name, error))
        names = Counter(member.glance.name for member in members)
        for index, member in enumerate(members):
            if names[name := member.glance.name] > 1:
                apart = replace(member.glance, name=f"{name} ({member.config})")
                members[index] = replace(member, glance=apart)
        yield sorted(members, key=lambda member: member.glance.order)


def unreadable(config: Path, name: str, error: Exception) -> Member:
    if not isinstance(error, CalibrationError):
        error = CalibrationError(f"{config}: failed unexpectedly with {type(error).__name__}.")
    cause = "Its file or its store cannot be read. The command “status” gives the cause."
    return Member(config, Glance(name, "unreadable", cause, error=str(error)), error=error)


def glance(store: Store, status: Status) -> Glance:
    """A fault in the running leads, since nothing else is then known to be current."""
    monitor = store.monitor
    run, candidate = status.last_run, status.recalibrations.candidate
    found = replace(
        _finding(store, status),
        latest=status.latest[0].verdict.window if status.latest else None,
        last_run=run.started_at if run else None,
        ready=candidate.number if candidate and candidate.state == "ready" else None,
        acknowledged_by=owners(status.open_incidents),
    )
    before = f" Its last status: {STATES[found.state].lower()}." if status.latest else ""
    if run and run.state == "failed":
        cause = f"Its last run failed, and the command “status” says why.{before}"
        error = f"{run.message}{before}"
        with store.open() as stored:
            since = (stored.runs.failing_since() or run.started_at).date()
        return replace(found, state="failed", since=since, cause=cause, error=error)
    if missed := _missed(monitor, status):
        cause = f"A run was due on {day(missed)}, and nothing has been judged since.{before}"
        return replace(found, state="stopped", since=missed, cause=cause)
    return replace(found, is_owned={bool(i.acknowledged) for i in status.open_incidents} == {True})


def _finding(store: Store, status: Status) -> Glance:
    monitor = store.monitor
    versions = {each.segment: each.series for each in status.latest if each.series.version}
    incidents = [
        under_served_name(each, versions.get(each.segment)) for each in status.open_incidents
    ]
    whole = status.latest[0] if status.latest else None
    if worst := leading_incident(whole, incidents):
        # The latest mature window says nothing of how many there were on later days.
        own = (r.cases for r in status.latest if r.segment == worst.segment and not worst.is_recent)
        cases = next(own, 0)
        (when_found,) = privacy.sentences([worst.summary], worst.details, cases)
        cause = first_sentence(latest_word(worst, status.latest) or when_found)
        name = SMALL_SEGMENT if worst.segment != ALL and privacy.is_small(cases) else worst.segment
        return Glance(monitor.name, worst.kind, placed(cause, name), worst.since)
    if not whole:
        cause = f"{HEADLINES['reference']}." if status.last_run else "It has never run."
        return Glance(monitor.name, "new", cause)
    verdict, cause = whole.verdict, privacy.reasons(whole)[0]
    with store.open() as stored:
        since = stored.judgements.held_since(ALL, verdict.status)
    return Glance(monitor.name, verdict.status, under_a_label(cause), since)


def _missed(monitor: Monitor, status: Status) -> date | None:
    """The day of the first run that is over a day late."""
    due, is_overdue = next_due(monitor, status)
    if is_overdue or not status.last_run or (status.latest and not due):
        return due
    began = status.last_run.started_at.replace(tzinfo=UTC).astimezone(monitor.zone)
    # The default schedule says nothing of a monitor that something else runs, perhaps weekly.
    if "schedule" in monitor.model_fields_set:
        expected = next_run(monitor.schedule, began)
        return expected.date() if datetime.now(UTC) > expected + timedelta(days=1) else None
    if status.latest:
        return None
    end = window_of(began.date(), monitor.window).end
    return end if datetime.now(monitor.zone).date() > end + timedelta(days=1) else None
