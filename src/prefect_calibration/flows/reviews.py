"""Starts the flow run in which a person decides on a recalibration, and ends it if it is moot."""

from datetime import UTC, datetime
from logging import INFO
from pathlib import Path
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import LogCreate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.states import Completed, Scheduled
from prefect.utilities.urls import url_for

from prefect_calibration.config import Monitor
from prefect_calibration.core.serialization import short_hash, slug
from prefect_calibration.engine.job import Job
from prefect_calibration.flows.runs import deployed_run, label_run
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.server.client import api_client

REVIEW_FLOW = "review-recalibration"
_MONITORING_FLOWS = ("monitor-calibration", "recalibrate-model")
_COPIED_TAG = "created-by-a-monitor"


def review_key(monitor: Monitor, record: RecalibrationRecord) -> str:
    """Return the key of a recalibration's review.

    It includes the time at which the recalibration was stored, so that a copy of the monitor with
    another store, as in a test environment, has other keys.
    """
    return short_hash((monitor.name, record.number, record.decisions[0].recorded_at))


def review_name(monitor: str, number: int | None) -> str:
    return f"{monitor}, recalibration {number}" if number else f"{monitor}, review"


def explain_ending(record: RecalibrationRecord) -> tuple[str, str]:
    """Return why a recalibration needs no decision, as a few words and as sentences."""
    name = f"Recalibration {record.number}"
    if record.superseded_by:
        return "superseded", f"{name} no longer needs a decision. {record.reason}"
    if record.state == "shadow":
        return "not ready", f"{name} is still on trial, so there is nothing to decide yet."
    if record.approval or record.was_declined:
        reason = (record.approval or record.decisions[-1]).reason
        return "decided elsewhere", f"{name} has already been decided. {reason}"
    return "withdrawn", f"{name} no longer needs a decision. {record.reason}"


def update_reviews(job: Job) -> None:
    """Start a review of the candidate that is ready, and end the reviews of earlier candidates.

    The link to the new review is added to the finding that announces the candidate.
    """
    registry = job.store.recalibrations()
    if not registry.records:
        return
    candidate, link = registry.candidate, None
    with api_client() as client:
        is_ready = candidate and candidate.state == "ready"
        if candidate and is_ready and job.alerts and (run := _start(client, job, candidate)):
            link = url_for("flow-run", run.id)
            job.host.log.info(f"Recalibration {candidate.number} awaits a decision: {link}")
        _end_moot_reviews(client, job.monitor, registry, link)
    if candidate and link:
        with job.writing() as stored:
            stored.outbox.link_review(candidate.topic, link)


def _start(client: SyncPrefectClient, job: Job, record: RecalibrationRecord) -> FlowRun | None:
    """Return the run that reviews a recalibration, creating it if needed.

    The result is None if no deployment can run the review, or if somebody has cancelled it.
    """
    monitor = job.monitor
    key = review_key(monitor, record)
    is_review = FlowRunFilter.model_validate({"idempotency_key": {"any_": [key]}})
    run = next(iter(client.read_flow_runs(flow_run_filter=is_review)), None)
    if run is None and monitor.file and (deployment := _review_deployment(client, monitor)):
        run = client.create_flow_run_from_deployment(
            deployment,
            parameters={"monitor": _location_for_worker(monitor.file), "version": record.number},
            name=review_name(monitor.name, record.number),
            idempotency_key=key,
        )
    if run is None or run.state is None:
        return None
    if run.state.is_cancelled():
        label_run(run, "cancelled")
        return None
    if run.state.is_final():
        # The run failed or crashed. Running it again keeps the link in the alert valid.
        client.set_flow_run_state(run.id, Scheduled(name="AwaitingRetry"))
    return run


def _location_for_worker(location: Path) -> str:
    """Return a monitor's location as a later run of a deployment can find it."""
    run = deployed_run()
    # A worker may check the files out into a new working directory for each run.
    if run and run.work_pool_name and location.is_relative_to(Path.cwd()):
        location = location.relative_to(Path.cwd())
    return location.as_posix()


def _review_deployment(client: SyncPrefectClient, monitor: Monitor) -> UUID | None:
    """Return the id of the deployment that runs a monitor's reviews, or None if there is none.

    It is named after the deployment that runs the monitor. If that one is on a work pool, a missing
    deployment is created. A run that no deployment started can use one that names the same monitor.
    """
    run = deployed_run()
    if run is None or run.deployment_id is None:
        found = _deployment_named(client, slug(monitor.name))
        is_own = found and Path(str(found.parameters.get("monitor"))) == monitor.file
        return found.id if found and is_own else None
    parent = client.read_deployment(run.deployment_id)
    flow_name = client.read_flow(parent.flow_id).name
    name = parent.name if flow_name in _MONITORING_FLOWS else f"{flow_name}-{parent.name}"
    found = _deployment_named(client, name)
    # A deployment without a work pool is left over from `serve`, and nothing would run it.
    is_users_own = found and found.work_pool_name and _COPIED_TAG not in found.tags
    if parent.work_pool_name and not is_users_own:
        return _copy_for_reviews(client, parent, name)
    return found.id if found else None


def _deployment_named(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(f"{REVIEW_FLOW}/{name}")
    except ObjectNotFound:
        return None


def _copy_for_reviews(client: SyncPrefectClient, parent: DeploymentResponse, name: str) -> UUID:
    """Create or update a deployment for reviews, which runs where and how `parent` does."""
    return client.create_deployment(
        client.create_flow_from_name(REVIEW_FLOW),
        name,
        description="Asks a person to approve or reject a recalibration. A monitor starts it.",
        tags=["calibration", _COPIED_TAG],
        entrypoint="prefect_calibration.flows.review_recalibration",
        path=parent.path,
        pull_steps=parent.pull_steps,
        storage_document_id=parent.storage_document_id,
        work_pool_name=parent.work_pool_name,
        work_queue_name=parent.work_queue_name,
        job_variables=parent.job_variables,
    )


def _end_moot_reviews(
    client: SyncPrefectClient, monitor: Monitor, registry: Registry, link: str | None
) -> None:
    """End each waiting review whose recalibration no longer needs a decision, and say why.

    A review that is scheduled or running is left alone, because it will find that out itself.

    Args:
        link: The URL of the review of the current candidate, if there is one.
    """
    moot = {review_key(monitor, each): each for each in registry.records if each.state != "ready"}
    is_waiting = {"state": {"type": {"any_": ["PAUSED"]}}, "name": {"like_": monitor.name}}
    for run in client.read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": [REVIEW_FLOW]}}),
        flow_run_filter=FlowRunFilter.model_validate(is_waiting),
    ):
        pause_key = (run.state and run.state.state_details.pause_key) or ""
        if record := moot.get(pause_key.partition("-")[0]):
            outcome, message = explain_ending(record)
            message += f" Review the current candidate instead: {link}" if link else ""
            client.set_flow_run_state(run.id, Completed(message=message))
            label_run(run, outcome)
            # A run's page opens on its log, and shows the state's message only on another tab.
            client.create_logs(
                [
                    LogCreate(
                        name="prefect.flow_runs",
                        level=INFO,
                        message=message,
                        timestamp=datetime.now(UTC),
                        flow_run_id=run.id,
                    )
                ]
            )
