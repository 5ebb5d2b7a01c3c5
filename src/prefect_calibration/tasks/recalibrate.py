"""Changing the register of maps. Each change commits with its verdicts and its news."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from prefect_calibration.config import Monitor
from prefect_calibration.drift.findings import Finding
from prefect_calibration.drift.records import ALL
from prefect_calibration.recalibration.approval import approve, check_settings, roll_back
from prefect_calibration.recalibration.lifecycle import (
    BY_HAND,
    Request,
    advance,
    is_overtaken,
    to_examine,
)
from prefect_calibration.recalibration.register import Register
from prefect_calibration.recalibration.versions import State, Version
from prefect_calibration.recalibration.wording import announcement
from prefect_calibration.storage.recalibrations import Recalibrations
from prefect_calibration.storage.store import Store
from prefect_calibration.tasks.common import database_task, logger
from prefect_calibration.tasks.past import StoredPast


@database_task
def is_recalibration_due(monitor: Monitor) -> bool:
    """Whether there is anything to decide. If not, the windows count as examined."""
    with _changing(monitor, muted=True) as (register, past):
        check_settings(register, monitor)
        windows = to_examine(register, past)
        if not windows:
            return False
        is_alarmed = any(past.alarms(window) for window in windows)
        candidate, policy = register.candidate, monitor.recalibration
        if not candidate and not is_alarmed:
            register.examined, register.note = windows[-1].start, None
            return False
        if windows[-1].start != register.examined:
            return True
        # With no new window, only late outcomes or new settings can have changed anything.
        if candidate:
            is_approvable = candidate.state == "ready" and policy.approval == "auto"
            return is_approvable or bool(candidate.incident and not is_alarmed)
        is_answered = is_overtaken(register, windows[-1])
        return policy.propose == "auto" and not is_answered and register.note in (None, BY_HAND)


@database_task
def advance_recalibration(
    monitor: Monitor, today: date, request: Request | None, *, muted: bool
) -> None:
    with _changing(monitor, muted=muted) as (register, past):
        advance(register, monitor, past, today, request)


@database_task
def approve_version(monitor: Monitor, version: int | None, day: date, actor: str) -> None:
    with _changing(monitor, muted=False) as (register, past):
        approve(register, monitor, version, day, actor)
        past.judge_again(day)


@database_task
def roll_back_version(monitor: Monitor, day: date, actor: str) -> None:
    with _changing(monitor, muted=False) as (register, past):
        roll_back(register, monitor, day, actor)
        past.judge_again(day)


@contextmanager
def _changing(monitor: Monitor, *, muted: bool) -> Iterator[tuple[Register, StoredPast]]:
    store = Store(monitor)
    store.require_a_run()
    with store.database.writing() as connection:
        stored = Recalibrations(connection, monitor)
        register = stored.register()
        states_before = {version.number: version.state for version in register.versions}
        changes_before = len(register.changes)
        past = StoredPast(connection, monitor, register, muted=muted)
        yield register, past
        stored.save(register)
        for version in register.versions:
            past.outbox.add(_news(monitor, version, states_before.get(version.number)), muted=muted)
    for change in register.changes[changes_before:]:
        logger().info(f"Recalibration {change.version} is now {change.state}. {change.reason}")


def _news(monitor: Monitor, version: Version, was: State | None) -> list[Finding]:
    """Only what holds now is news, however many versions came and went on the way."""
    state, topic = version.state, f"recalibration {version.number}"
    details = {
        "kind": "ready",
        "segment": ALL,
        "version": version.number,
        "state": state,
        "method": version.method,
        "text": announcement(version, monitor.kind),
    }
    became_ready = state == "ready" and was != "ready"
    went_live = state == "active" and was not in ("active", "retired")
    if became_ready or (went_live and version.changes[-1].is_automatic):
        return [Finding(topic, "ready", details)]
    if was == "ready" and state == "rejected":
        return [Finding(topic, "closed", details, is_correction=True)]
    return []
