"""Defines the forms in which people decide in Prefect's UI, and waits for their answers."""

from collections.abc import Callable, Sequence
from datetime import date
from typing import Annotated, Any, Literal, TypeVar

from prefect import get_run_logger, suspend_flow_run
from prefect.input import RunInput
from pydantic import Field, ValidationError, WithJsonSchema, create_model

from prefect_calibration.errors import InputError
from prefect_calibration.flows.runs import current_run, label_run
from prefect_calibration.recalibration.approval import MAX_NAME_LENGTH, MAX_NOTE_LENGTH
from prefect_calibration.report.markdown import escape
from prefect_calibration.text.advice import OPEN_FORM

F = TypeVar("F", bound=RunInput)
R = TypeVar("R")

Name = Annotated[
    str,
    Field(
        title="Your name",
        description="It goes into the audit trail as you type it. Prefect does not verify it, so "
        "it is only as trustworthy as access to this server.",
        min_length=1,
        max_length=MAX_NAME_LENGTH,
    ),
]
Note = Annotated[
    str,
    Field(
        title="Note", description="Your reason, for the audit trail.", max_length=MAX_NOTE_LENGTH
    ),
]


class Review(RunInput):
    decision: Literal["Approve", "Reject"] = Field(
        title="Decision", description="Whether the recalibration goes live."
    )
    name: Name
    note: Note = ""


class Rollback(RunInput):
    name: Name
    note: Note = ""


class Acknowledgement(RunInput):
    incidents: list[str]
    name: Name
    note: str = Field(
        title="Note",
        description="Why the incidents stay open, or what is being done about them.",
        min_length=1,
        max_length=MAX_NOTE_LENGTH,
    )
    until: Annotated[date | None, WithJsonSchema({"type": "string", "format": "date"})] = Field(
        # The form would send a plain default of None, which the schema does not allow.
        default_factory=lambda: None,
        title="Until",
        description="If an incident is still open after this day, it is announced again.",
    )


def acknowledgement_form(incident_ids: Sequence[str]) -> type[Acknowledgement]:
    """Return the form that offers a choice among some incidents, with all of them selected."""
    choices = {"type": "array", "items": {"type": "string", "enum": [*incident_ids]}, "minItems": 1}
    field: Any = Annotated[
        list[str],
        WithJsonSchema(choices),
        Field(title="Incidents", description="The incidents that you are dealing with."),
    ]
    return create_model(
        "Acknowledgement", __base__=Acknowledgement, incidents=(field, incident_ids)
    )


def can_wait() -> bool:
    """Return whether the current run can be suspended, which needs a deployment of its own."""
    run = current_run()
    return bool(run.deployment_id and not run.parent_task_run_id)


def last_subject() -> str | None:
    """Return the subject of the last form that this run has shown, or None if it has shown none."""
    keys = _pause_keys()
    return keys[-1].rpartition("-")[0] if keys else None


def ask(form: type[F], text: str, subject: str, act: Callable[[F], R]) -> R:
    """Suspend the run until a person has filled in a form, and then act on the answer.

    The process ends while the run waits. Prefect then starts the flow again from its top, and this
    call finds the answer. If `act` raises an `InputError`, the form is shown again with the error.

    Args:
        text: The Markdown to show above the form.
        subject: A key for what the form is about, which `last_subject` returns after the wait.
    """
    keys = _pause_keys()
    if keys:
        try:
            # Only the latest answer counts. An earlier one was refused, and must stay refused.
            return act(suspend_flow_run(wait_for_input=form, key=keys[-1]))
        except (InputError, ValidationError) as error:
            problem = describe_problem(error)
            get_run_logger().warning(f"The answer was not recorded. {problem}")
            text = f"**Your last answer was not recorded.** {escape(problem)}\n\n{text}"
    get_run_logger().info(f"This run is waiting for a person. {OPEN_FORM}")
    label_run(current_run(), "waiting")
    # Prefect's dialog gives no sign that it goes on below the text.
    form = form.with_initial_data(description=f"*The form is below this text.*\n\n{text}")
    suspend_flow_run(wait_for_input=form, key=f"{subject}-{len(keys)}")
    raise AssertionError("Prefect did not suspend the run.")


def describe_problem(error: Exception) -> str:
    """Return an error's message for a form, without the name of a command's option."""
    if isinstance(error, ValidationError):
        return "The form was incomplete."
    option, _, rest = str(error).partition(": ")
    return rest[0].upper() + rest[1:] if option.startswith("--") else str(error)


def _pause_keys() -> list[str]:
    """Return the keys under which the current run has been suspended, oldest first."""
    keys = current_run().empirical_policy.pause_keys or ()
    return sorted(keys, key=lambda key: int(key.rpartition("-")[2]))
