"""Finds the deployment of the current flow run, and shows a run's outcome in Prefect's UI."""

from typing import TypeVar, cast

from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.states import Completed

from prefect_calibration.server.client import api_client

TAG_PREFIX = "calibration:"
"""The start of the tag that gives a run's outcome, as in `calibration:drift`."""
R = TypeVar("R")


def current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def deployed_run() -> FlowRun | None:
    """Return the current flow run, or its nearest ancestor, that a deployment started."""
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    if run and run.parent_task_run_id and not run.deployment_id:
        with api_client() as client:
            while run.parent_task_run_id and not run.deployment_id:
                if (parent := client.read_task_run(run.parent_task_run_id).flow_run_id) is None:
                    break
                run = client.read_flow_run(parent)
    return run if run and run.deployment_id else None


def label_run(run: FlowRun, outcome: str, detail: str = "") -> None:
    """Add an outcome, such as `drift`, to a run's name and tags, in place of any earlier one."""
    tags = [each for each in run.tags if not each.startswith(TAG_PREFIX)]
    with api_client() as client:
        client.update_flow_run(
            run.id,
            name=f"{run.name.partition(' · ')[0]} · {outcome}{detail}",
            tags=[*tags, TAG_PREFIX + outcome.replace(" ", "_")],
        )


def completed(result: R, message: str) -> R:
    """Return the state with which a flow ends, to show a message. Its caller receives `result`.

    The state keeps the name `Completed`, because Prefect names a run's event after its state, and
    users' automations wait for that event.
    """
    return cast(R, Completed(message=message, data=result))
