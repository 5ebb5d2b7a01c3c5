"""Taking the judged windows in order, each with only what was known when it matured.

So one backfill reaches the same maps as a run after every window.
"""

from dataclasses import dataclass
from datetime import date, datetime, time

from prefect_calibration.config import Monitor
from prefect_calibration.errors import InputError
from prefect_calibration.recalibration.approval import approve, check_settings
from prefect_calibration.recalibration.doubts import ONE_SEGMENT
from prefect_calibration.recalibration.past import Alarm, Past
from prefect_calibration.recalibration.proof import follow
from prefect_calibration.recalibration.proposal import propose
from prefect_calibration.recalibration.register import Register
from prefect_calibration.recalibration.versions import AUTOMATIC, Change
from prefect_calibration.windows import Window

BY_HAND = "An incident is open. `recalibration propose` fits a map for it."


@dataclass(frozen=True)
class Request:
    """A person's wish for a candidate.

    Attributes:
        since: fit on the windows from this day. By default, since the change began.
        force: replace the present candidate, and do not decline.
    """

    since: date | None = None
    force: bool = False


def advance(
    register: Register, monitor: Monitor, past: Past, today: date, request: Request | None = None
) -> None:
    """Bring the register up to the last judged window."""
    check_settings(register, monitor)
    policy = monitor.recalibration
    for window in to_examine(register, past):
        before = register.candidate
        _examine(register, monitor, past, window)
        register.examined = window.start
        # Raw scores can be judged as if the map had gone live as soon as it could have.
        if policy.logged == "raw" and before and before.state == "shadow":
            matured = datetime.combine(window.end, time()) + monitor.outcomes.delay
            _approve_if_automatic(register, monitor, past, min(matured.date(), today))
    _approve_if_automatic(register, monitor, past, today)
    if request:
        _on_request(register, monitor, past, request)


def to_examine(register: Register, past: Past) -> list[Window]:
    """The last window that was examined comes again, since its outcomes may have changed."""
    return [window for window in past.windows if window.start >= (register.examined or date.min)]


def _examine(register: Register, monitor: Monitor, past: Past, window: Window) -> None:
    alarms = past.alarms(window)
    alarm = _for_everyone(past, window)
    register.note = None
    if candidate := register.candidate:
        register.note = follow(register, monitor, past, candidate, window, is_alarmed=bool(alarm))
    if register.candidate or not alarms or is_overtaken(register, window):
        return
    if alarm is None:
        names = ", ".join(sorted({str(each.segment) for each in alarms}))
        register.note = (
            f"Declined. The fault is confined to {names}, and a map would move everyone's "
            f"predictions. {ONE_SEGMENT}"
        )
    elif monitor.recalibration.propose == "manual":
        register.note = BY_HAND
    else:
        _propose(register, monitor, past, Window(alarm.since, window.end), alarm)


def _on_request(register: Register, monitor: Monitor, past: Past, request: Request) -> None:
    if not past.windows:
        register.note = "Waiting for the first window after the reference to be judged."
        return
    window = past.windows[-1]
    if request.since and request.since > window.start:
        raise InputError(f"--since: the last judged window starts on {window.start}.")
    if candidate := register.candidate:
        if request.since and not request.force:
            raise InputError(
                f"--since: version {candidate.number} is still a candidate. Add --force to "
                "replace it."
            )
        if not request.force:
            return
        reason = "Withdrawn: another fit was asked for."
        register.record(Change(candidate.number, "rejected", window.end, reason))
    alarm = _for_everyone(past, window)
    since = request.since or (alarm.since if alarm else past.windows[0].start)
    _propose(register, monitor, past, Window(since, window.end), alarm, force=request.force)


def _propose(
    register: Register,
    monitor: Monitor,
    past: Past,
    span: Window,
    alarm: Alarm | None,
    *,
    force: bool = False,
) -> None:
    register.note = propose(register, monitor, past, span, alarm, force=force)
    if candidate := register.candidate:
        register.note = follow(register, monitor, past, candidate, span, is_alarmed=True)


def _for_everyone(past: Past, window: Window) -> Alarm | None:
    return next((alarm for alarm in past.alarms(window) if alarm.segment is None), None)


def is_overtaken(register: Register, window: Window) -> bool:
    """Whether the live map has changed since the window began, which answers its incidents."""
    return any(switch.day > window.start for switch in register.switches)


def _approve_if_automatic(register: Register, monitor: Monitor, past: Past, day: date) -> None:
    candidate = register.candidate
    if monitor.recalibration.approval == "auto" and candidate and candidate.state == "ready":
        # A run as of an earlier day must not put a map live before its own data.
        day = max(day, *(change.day for change in register.changes))
        approve(register, monitor, candidate.number, day, AUTOMATIC)
        past.judge_again(day)
