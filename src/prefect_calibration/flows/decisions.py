"""Defines the flows in which a person decides on a recalibration, or acknowledges incidents."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from typing import Annotated, TypeVar

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from prefect_calibration.core.serialization import slug
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import acknowledge_and_report, decide_and_report
from prefect_calibration.errors import InputError
from prefect_calibration.flows import forms
from prefect_calibration.flows.base import (
    MonitorOrPath,
    OptionalDay,
    OptionalText,
    flow,
    monitor_name,
    optional,
    title,
)
from prefect_calibration.flows.entry import open_job
from prefect_calibration.flows.reviews import explain_ending, review_key, review_name
from prefect_calibration.flows.runs import completed, current_run, deployed_run, label_run
from prefect_calibration.recalibration.approval import (
    approve,
    find_record,
    reject,
    resolve_approver,
    roll_back,
)
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.report.forms import (
    acknowledgement_text,
    review_tables,
    review_text,
    rollback_text,
)
from prefect_calibration.report.markdown import escape
from prefect_calibration.text.advice import OPEN_FORM
from prefect_calibration.text.formatting import join_names

R = TypeVar("R")
Version = Annotated[int | None, optional("Number", type="integer"), title("Recalibration")]
LiveFrom = Annotated[OptionalDay, title("Live from")]
By = Annotated[OptionalText, title("Your name")]
Note = Annotated[OptionalText, title("Note")]
IncidentIds = Annotated[
    Sequence[str] | str | None,
    optional("Ids", type="array", items={"type": "string"}),
    title("Incidents"),
]
_NOT_RECORDED = " The answer in this run's form was not recorded."


@flow(lambda: review_name(monitor_name(), flow_run.parameters.get("version")))
def review_recalibration(monitor: MonitorOrPath, version: Version = None) -> Registry:
    """Ask a person, in a form in Prefect's UI, to approve or reject a recalibration.

    A deployed monitor starts this flow when a candidate is ready, and its alert links to the run.
    The run is suspended while it waits, so it must be started from a deployment. If the candidate
    no longer needs a decision, the run ends with a message that says why.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        version: The number of the recalibration. By default, the current candidate.

    Returns:
        All the recalibrations of the monitor, after the decision.

    Raises:
        InputError: If the recalibration does not exist, or the run has no deployment of its own.

    Examples:
        >>> review_recalibration("monitor.yml")
        Traceback (most recent call last):
        prefect_calibration.errors.InputError: A review waits for a person, so it must be ...
    """
    with open_job(monitor) as job:
        job.host.require_runnable(job.monitor)
        job.store.require_a_run()
        registry, shown = job.store.recalibrations(), forms.last_subject()
        record = registry.candidate if version is None else find_record(registry, version)
        if shown:
            # An answer is about the candidate that its form showed, even if there is a newer one.
            record = next(
                (r for r in registry.records if review_key(job.monitor, r) == shown), None
            )
        if record is None:
            return _end(registry, "not ready", "No recalibration awaits a decision.")
        if record.state != "ready":
            outcome, message = explain_ending(record)
            return _end(registry, outcome, message + (_NOT_RECORDED if shown else ""))
        if not forms.can_wait():
            raise InputError(
                "A review waits for a person, so it must be started from a deployment, and not as "
                "a subflow. From Python, call approve_recalibration or reject_recalibration."
            )
        text = _obstacle_to_approval(job, registry, record)
        text += review_text(job.monitor, record, registry.note)
        if not shown:
            page = f"# Review\n\n{OPEN_FORM}\n\n{text}\n\n{review_tables(record)}"
            create_markdown_artifact(page, key=f"calibration-{slug(job.monitor.name)}-review")
        act = partial(_record_review, job, record.number)
        return forms.ask(forms.Review, text, review_key(job.monitor, record), act)


def _obstacle_to_approval(job: Job, registry: Registry, record: RecalibrationRecord) -> str:
    """Return a paragraph that says why an approval would be refused now, or "" if it would not."""
    try:
        approve(registry, job.monitor, record.number, resolve_approver(job.monitor, None, "trial"))
    except InputError as error:
        problem = escape(forms.describe_problem(error))
        return f"**Before it can be approved, the monitor's owner must fix this.** {problem}\n\n"
    return ""


def _record_review(job: Job, number: int, answer: forms.Review) -> Registry:
    approver = resolve_approver(job.monitor, None, answer.name, answer.note)

    def decide(registry: Registry) -> Registry:
        # `approve` alone would restore a recalibration that somebody has just rolled back.
        if registry[number].state != "ready":
            raise InputError(explain_ending(registry[number])[1])
        if answer.decision == "Approve":
            return approve(registry, job.monitor, number, approver)
        return reject(registry, number, approver)

    return _decide(job, "approved" if answer.decision == "Approve" else "rejected", decide)


@flow()
def approve_recalibration(
    monitor: MonitorOrPath,
    version: Version = None,
    live_from: LiveFrom = None,
    by: By = None,
    note: Note = None,
) -> Registry:
    """Make a recalibration live, and judge the affected windows again.

    Approval only records the decision. Your own system must apply the recalibration to the scores
    that it serves.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        version: The number of a recalibration that is ready, or that was live before and has been
            retired. By default, the candidate that was announced, unless it has been superseded.
        live_from: The first day on which the corrected scores were served. By default, today.
        by: The name of the person who approves. A deployment needs it. Elsewhere, it defaults to
            your user name.
        note: The reason, for the audit trail.

    Returns:
        All the recalibrations of the monitor, after the approval.

    Raises:
        InputError: If the recalibration is not ready, `recalibration.logged` is not set, or
            `live_from` is in the future or before the end of the trial.

    Examples:
        >>> with open("monitor.yml", "a") as file:
        ...     print("recalibration: {logged: raw}", file=file)
        >>> approve_recalibration("monitor.yml", by="Model risk committee").active.number
        1
    """
    with open_job(monitor) as job:
        approver = resolve_approver(job.monitor, live_from, _checked_name(by), note)
        decide = partial(approve, monitor=job.monitor, number=version, approver=approver)
        return _decide(job, "approved", decide)


@flow()
def reject_recalibration(
    monitor: MonitorOrPath,
    version: Version = None,
    by: By = None,
    note: Note = None,
) -> Registry:
    """Turn down a candidate recalibration. Another is offered only if it does clearly better.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        version: The number of the candidate. By default, the one that was announced, unless it has
            been superseded.
        by: The name of the person who decides. A deployment needs it. Elsewhere, it defaults to
            your user name.
        note: The reason, for the audit trail.

    Returns:
        All the recalibrations of the monitor, after the rejection.

    Raises:
        InputError: If there is no such candidate.

    Examples:
        >>> reject_recalibration("monitor.yml", by="Model risk", note="We will retrain.")[1].state
        'rejected'
    """
    with open_job(monitor) as job:
        approver = resolve_approver(job.monitor, None, _checked_name(by), note)
        return _decide(job, "rejected", partial(reject, number=version, approver=approver))


@flow()
def roll_back_recalibration(
    monitor: MonitorOrPath,
    live_from: LiveFrom = None,
    by: By = None,
    note: Note = None,
) -> Registry:
    """Retire the live recalibration, and restore the previous one if there was one.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        live_from: The first day on which the restored scores were served. By default, today.
        by: The name of the person who decides. Without it, a deployment's run waits for a person
            to fill in a form. Elsewhere, it defaults to your user name.
        note: The reason, for the audit trail.

    Returns:
        All the recalibrations of the monitor, after the rollback.

    Raises:
        InputError: If no recalibration is live, or `live_from` is in the future or before the day
            on which it went live.

    Examples:
        >>> with open("monitor.yml", "a") as file:
        ...     print("recalibration: {logged: raw}", file=file)
        >>> _ = approve_recalibration("monitor.yml", by="Model risk")
        >>> roll_back_recalibration("monitor.yml", by="Model risk")[1].state
        'retired'
    """
    with open_job(monitor) as job:
        if by is None and forms.can_wait():
            return _roll_back_by_form(job, live_from)
        approver = resolve_approver(job.monitor, live_from, _checked_name(by), note)
        return _decide(
            job, "rolled back", partial(roll_back, monitor=job.monitor, approver=approver)
        )


def _roll_back_by_form(job: Job, live_from: date | None) -> Registry:
    """Show which recalibration is live, and roll back exactly that one when a person confirms."""
    job.store.require_a_run()
    registry, shown = job.store.recalibrations(), forms.last_subject()

    def describe_live(registry: Registry) -> str | None:
        live = registry.active
        return f"{live.number}-{len(live.decisions)}" if live else None

    def act(answer: forms.Rollback) -> Registry:
        approver = resolve_approver(job.monitor, live_from, answer.name, answer.note)

        def decide(latest: Registry) -> Registry:
            if describe_live(latest) != shown:
                raise InputError("The live recalibration has changed since the form was shown.")
            return roll_back(latest, job.monitor, approver)

        return _decide(job, "rolled back", decide)

    if not (live := describe_live(registry)):
        message = "No recalibration is live, so there is nothing to roll back."
        return _end(registry, "nothing to do", message + (_NOT_RECORDED if shown else ""))
    return forms.ask(forms.Rollback, rollback_text(job.monitor, registry), live, act)


@flow()
def acknowledge_incident(
    monitor: MonitorOrPath,
    incidents: IncidentIds = None,
    note: Note = None,
    by: By = None,
    until: Annotated[OptionalDay, title("Until")] = None,
) -> list[Incident]:
    """Record that someone is dealing with some open incidents.

    Args:
        monitor: The path of the monitor's file, or `calibration-monitor/NAME` for a block.
        incidents: The ids of the incidents. By default, all that are open.
        note: Why the incidents stay open, or what is being done about them.
        by: The name of the person who is dealing with them. Without a name and a note, a
            deployment's run waits for a person to fill in a form that lists the open incidents.
            Elsewhere, the name defaults to your user name.
        until: If an incident is still open after this day, it is announced again.

    Returns:
        The incidents, with their acknowledgements.

    Raises:
        InputError: If an id is not that of an open incident, or the note is missing.

    Examples:
        >>> acknowledge_incident("monitor.yml", "60c7d2dd", "A new pathway", by="Model risk")
        [<Incident 60c7d2dd: drift in all since 2025-08-04, open>]
    """
    ids = [incidents] if isinstance(incidents, str) else incidents
    with open_job(monitor) as job:
        if (by and note) or not forms.can_wait():
            return _acknowledge(job, ids, note or "", _checked_name(by), until)
        job.store.require_a_run()
        still_open = sorted(job.store.status().open_incidents, key=lambda each: each.urgency)
        if not still_open:
            return _end([], "nothing to do", "There is no open incident to acknowledge.")
        offered = [each for each in still_open if each.id in (ids or ())] or still_open
        return forms.ask(
            forms.acknowledgement_form([each.id for each in offered]),
            acknowledgement_text(job.monitor, offered, job.store.disclosure()),
            "incidents",
            lambda form: _acknowledge(
                job, form.incidents, form.note, form.name, form.until or until
            ),
        )


def _acknowledge(
    job: Job, ids: Sequence[str] | None, note: str, by: str | None, until: date | None
) -> list[Incident]:
    incidents = acknowledge_and_report(job, ids, note, by, until)
    assert incidents[0].acknowledged
    message = (
        f"{incidents[0].acknowledged.by} acknowledged {join_names([i.id for i in incidents])}."
    )
    return _end(incidents, "acknowledged", message)


def _checked_name(by: str | None) -> str | None:
    """Return `by`, but refuse to leave it out in a deployment, whose user is not a person."""
    if by is None and deployed_run():
        raise InputError("by: give the name of the person who decides.")
    return by


def _decide(job: Job, outcome: str, decide: Callable[[Registry], Registry]) -> Registry:
    registry = decide_and_report(job, decide)
    return _end(registry, outcome, registry.decisions[-1].reason)


def _end(result: R, outcome: str, message: str) -> R:
    """End the current flow with a result, and show its outcome in the list of runs."""
    get_run_logger().info(message)
    label_run(current_run(), outcome)
    return completed(result, message)
