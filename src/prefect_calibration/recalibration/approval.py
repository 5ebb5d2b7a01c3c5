"""Approves, rejects and rolls back recalibrations, and refuses requests that are not valid."""

from dataclasses import replace
from datetime import date, datetime
from getpass import getuser

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import AUTOMATIC_ACTOR, Approver, Decision
from prefect_calibration.errors import InputError
from prefect_calibration.registry.records import RecalibrationRecord, Registry

MAX_NOTE_LENGTH = 1000
MAX_NAME_LENGTH = 100
_SHARED_ACCOUNTS = {
    *("root", "administrator", "admin", "system", "nobody", "daemon", "user", "app", "appuser"),
    *("ubuntu", "ec2-user", "azureuser", "jovyan", "prefect", "airflow", "runner", "jenkins"),
}
"""The user names that belong to a machine, a container or a service, and not to a person."""


def describe_scores(monitor: Monitor) -> str:
    """Return a phrase that identifies the monitor's scores by kind of model and column name.

    A recalibration stays valid for as long as this phrase is unchanged, whatever happens to the
    monitor's other settings.
    """
    columns = ", ".join(f"{label}: {column}" for label, column in monitor.predictions.classes)
    return f"the {monitor.kind} scores in {(columns or monitor.predictions.value).lower()!r}"


def check_settings(registry: Registry, monitor: Monitor) -> None:
    """Raise an `InputError` if the settings conflict with a recalibration that has been live.

    These changes of settings are refused:

    - Removing a column from `recalibration.by` while the live recalibration needs it.
    - A different score column or kind of model, because the recalibration would be applied to the
      wrong scores.
    - A different `recalibration.logged` while a recalibration is live. That setting says whether
      the source holds raw or corrected scores, so a change would make the monitor correct the
      scores twice, or not at all.
    """
    for activation in registry.activations:
        if activation.recalibration:
            _check_subject(activation.recalibration, monitor)
    active, logged = registry.active, monitor.recalibration.logged
    if active:
        _check_columns(active, monitor)
    if active and (before := active.decisions[-1].logged) != logged:
        raise InputError(
            f"recalibration.logged: recalibration {active.number} went live with {before}, and "
            f"the setting is now {logged or 'unset'}. Set it to {before} again. To change it, "
            "roll back until no recalibration is live, change it, and approve again with "
            "--version."
        )


def resolve_approver(
    monitor: Monitor, day: date | None, by: str | None, note: str | None = None
) -> Approver:
    """Return who makes a decision, the day on which it takes effect, and their note.

    The defaults are today, in the monitor's time zone, and the operating system's user name. There
    is no default name in a shared account, such as `root`.

    Raises:
        InputError: If the day is in the future, or the name is missing, reserved or not printable.
    """
    today = datetime.now(monitor.zone).date()
    if day and day > today:
        raise InputError(f"--from: {day} is in the future. Run this on the day itself.")
    name = _personal_user_name() if by is None else by.strip()
    if name in ("", AUTOMATIC_ACTOR) or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            "--by: give the name of the person who decides, on one line of at most "
            f"{MAX_NAME_LENGTH} characters."
        )
    note = " ".join((note or "").split())
    if len(note) > MAX_NOTE_LENGTH or not note.isprintable():
        raise InputError(f"--note: write at most {MAX_NOTE_LENGTH:,} printable characters.")
    return Approver(name, day or today, note or None)


def _personal_user_name() -> str:
    """Return the operating system's user name, or "" if it is not a person's."""
    try:
        name = getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        return ""
    return "" if name.lower() in _SHARED_ACCOUNTS else name


def approve(
    registry: Registry, monitor: Monitor, number: int | None, approver: Approver
) -> Registry:
    """Make a recalibration live from the approver's day, and return the updated registry.

    The recalibration must have passed its trial, or have been live before. The served scores must
    also be the ones that it was fitted to correct. For example, one that was fitted while
    recalibration 1 was live can be approved only while recalibration 1 is live.

    Args:
        number: The recalibration's number, or None for the current candidate.
    """
    check_settings(registry, monitor)
    record, day = _record_to_decide(registry, number), approver.day
    can_return = record.state == "retired" and not record.is_removal
    if not (record.state == "ready" or can_return or _was_ready_on(record, day)):
        raise InputError(_not_ready_message(registry, record))
    _check_usable(record, monitor)
    live = registry.active.number if registry.active else None
    if record.parent != live:
        raise InputError(
            f"--version: recalibration {record.number} was fitted and tested while "
            f"{_display_name(record.parent)} was live, and now {_display_name(live)} is live. "
            "Restore the earlier state first, with rollback or approve."
        )
    if day < (end := record.own_span.end):
        raise InputError(
            f"--from: recalibration {record.number} was fitted and tested on data up to the day "
            f"before {end}, so it cannot have been live on {day}. Give {end} or later."
        )
    by = "automatically" if approver.name == AUTOMATIC_ACTOR else f"by {approver.name}"
    return _change_live(registry, monitor, record, approver, f"Approved {by}")


def reject(registry: Registry, number: int | None, approver: Approver) -> Registry:
    """Record that a person rejects the candidate, and return the updated registry.

    Args:
        number: The recalibration's number, or None for the current candidate.
    """
    record = _record_to_decide(registry, number)
    if record is not registry.candidate:
        raise InputError(f"Recalibration {record.number} is {record.state}. {record.reason}")
    approver = approver._replace(day=max(approver.day, registry.decisions[-1].day))
    reason = f"Rejected by {approver.name}."
    decision = approver.decide("rejected", record.number, reason, is_declined=True)
    return registry.with_decisions(decision).with_note(None)


def _record_to_decide(registry: Registry, number: int | None) -> RecalibrationRecord:
    """Return the recalibration with this number, or by default the candidate that was announced."""
    record = find_record(registry, number) if number is not None else registry.candidate
    if record is None:
        raise InputError(f"No recalibration is ready. {registry.note or _listing_hint(registry)}")
    if number is None and record.first_offered_as != record.number:
        raise InputError(
            f"--version: recalibration {record.first_offered_as} has been superseded by "
            f"{record.number}. Read its evidence in `recalibration list`, and then name it with "
            f"--version {record.number}."
        )
    return record


def roll_back(registry: Registry, monitor: Monitor, approver: Approver) -> Registry:
    """Retire the live recalibration, and restore the one that it replaced, if any."""
    check_settings(registry, monitor)
    active = registry.active
    if active is None:
        raise InputError("No recalibration is live, so there is nothing to roll back.")
    parent = registry[active.parent] if active.parent else None
    return _change_live(
        registry, monitor, parent, approver, f"Rolled back by {approver.name}", is_rollback=True
    )


def record_to_export(
    registry: Registry, monitor: Monitor, number: int | None
) -> RecalibrationRecord:
    """Return the recalibration to export: the one with this number, or by default the live one.

    Raises:
        InputError: If there is no such recalibration, if it is on trial or was rejected, or if it
            does not match the monitor's settings.
    """
    check_settings(registry, monitor)
    record = find_record(registry, number) if number is not None else registry.active
    if record is None:
        ready = registry.candidate
        if ready and ready.state == "ready":
            remedy = (
                f"Approve recalibration {ready.number}, or export it with --version {ready.number}."
            )
            raise InputError(f"No recalibration is live. {remedy}")
        hint = _listing_hint(registry)
        raise InputError(f"No recalibration is live, so serve the model's own scores. {hint}")
    if record.is_removal:
        raise InputError(
            f"Recalibration {record.number} returns to the raw scores, so it has no export."
        )
    if record.state in ("shadow", "rejected"):
        raise InputError(_not_ready_message(registry, record))
    _check_usable(record, monitor)
    return record


def _change_live(
    registry: Registry,
    monitor: Monitor,
    target: RecalibrationRecord | None,
    approver: Approver,
    cause: str,
    **details: bool,
) -> Registry:
    """Record that `target` is live from the approver's day, and return the updated registry.

    The recalibration that was live is retired. Any candidate other than `target` is rejected,
    because it was fitted on scores that are no longer served.

    Args:
        target: The recalibration that goes live, or None to serve raw scores. A removal is
            approved and retired at once, which leaves none live.
        cause: The opening words of the recorded reason, such as "Approved by Ana".
    """
    day = approver.day
    last_change = max(
        (c.day for c in registry.decisions if c.kind in ("active", "retired")), default=day
    )
    if day < last_change:
        raise InputError(
            f"--from: the live recalibration last changed on {last_change}, and the record before "
            f"that day cannot be changed. Give {last_change} or later."
        )
    number, decisions = target.number if target else None, []
    if (candidate := registry.candidate) and candidate.number != number:
        reason = "Withdrawn: it was fitted on scores that are no longer the ones served."
        decisions.append(Decision("rejected", day, reason, approver.name, candidate.number))
    is_removal = bool(target and target.is_removal)
    reason = f"{cause}: {_display_name(None if is_removal else number)} is live from {day}."
    if is_removal:
        reason += " The raw scores have done better than the corrected ones."
    if active := registry.active:
        decisions.append(approver.decide("retired", active.number, reason, **details))
    if target:
        details |= {"is_removal": True} if is_removal else {}
        approval = approver.decide("active", target.number, reason, **details)
        decisions.append(replace(approval, logged=monitor.recalibration.logged))
        if is_removal:
            decisions.append(approver.decide("retired", target.number, reason))
    return registry.with_decisions(*decisions).with_note(None)


def _was_ready_on(record: RecalibrationRecord, day: date) -> bool:
    """Return whether a candidate passed its trial, and was then rejected later than `day`.

    Such a candidate may still be approved with effect from `day`. This helps users who start
    serving a ready candidate before they approve it: calibration recovers, the incident closes, and
    the monitor rejects the candidate as no longer needed.
    """
    states = [decision.kind for decision in record.decisions[-2:]]
    return (
        states == ["ready", "rejected"]
        and not record.was_declined
        and day < record.decisions[-1].day
    )


def _check_usable(record: RecalibrationRecord, monitor: Monitor) -> None:
    """Raise an `InputError` unless the monitor's settings allow a recalibration to be served."""
    if monitor.predictions.version and not record.model:
        raise InputError(
            f"predictions.version: no stored window shows which of its values recalibration "
            f"{record.number} was fitted on. Run the monitor first, or fit another."
        )
    _check_subject(record, monitor)
    _check_columns(record, monitor)
    if monitor.recalibration.logged is None:
        raise InputError(
            "recalibration.logged: set this before a recalibration goes live. Set it to raw if "
            "the table will go on holding the model's own scores, or to corrected if it will hold "
            "the scores that were served."
        )


def _check_subject(record: RecalibrationRecord, monitor: Monitor) -> None:
    """Raise an `InputError` if the monitor's score column or kind has changed since the fit."""
    if record.subject != describe_scores(monitor):
        raise InputError(
            f"predictions.value: recalibration {record.number} corrects {record.subject}, and the "
            f"monitor now reads {describe_scores(monitor)}. Undo that change, or give the monitor "
            "a new name if this is a new model."
        )


def _check_columns(record: RecalibrationRecord, monitor: Monitor) -> None:
    """Raise an `InputError` if a recalibration has offsets for a column that is not listed."""
    for column in record.map.columns:
        if column not in monitor.recalibration.by:
            raise InputError(
                f"recalibration.by: recalibration {record.number} has offsets by {column!r}. List "
                "that column again, and remove it only when no such recalibration is in use."
            )


def find_record(registry: Registry, number: int) -> RecalibrationRecord:
    """Return the recalibration with this number, or raise an `InputError` if there is none."""
    if not 1 <= number <= len(registry.records):
        raise InputError(
            f"--version: there is no recalibration {number}. {_listing_hint(registry)}"
        )
    return registry[number]


def _not_ready_message(registry: Registry, record: RecalibrationRecord) -> str:
    """Return the error message for a recalibration whose state does not allow the request."""
    if record.state == "shadow":
        return (
            f"Recalibration {record.number} has not passed its trial. "
            f"{registry.note or record.reason}"
        )
    return f"Recalibration {record.number} is {record.state}. {record.reason}"


def _listing_hint(registry: Registry) -> str:
    """Return a sentence for an error message that says which recalibrations exist."""
    if registry.records:
        return (
            f"The latest recalibration is number {len(registry.records)}; see `recalibration list`."
        )
    return "None has been proposed."


def _display_name(number: int | None) -> str:
    return f"recalibration {number}" if number else "no recalibration"
