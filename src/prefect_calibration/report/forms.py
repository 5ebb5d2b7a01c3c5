"""Writes the Markdown above Prefect's forms, for people who decide without using a terminal."""

from collections.abc import Sequence

from prefect_calibration.assessment.privacy import DisclosureControl
from prefect_calibration.config import Monitor
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.report.markdown import escape, markdown_table
from prefect_calibration.results.tables import definition_tables, describe_case_counts, trial_table
from prefect_calibration.text.formatting import format_day, format_span
from prefect_calibration.text.labels import STATUS_LABELS
from prefect_calibration.text.models import (
    describe_flags,
    describe_means,
    net_benefit_warning,
    recalibration_title,
)
from prefect_calibration.text.status import describe_acknowledgement


def review_text(monitor: Monitor, record: RecalibrationRecord, latest: str | None) -> str:
    """Return what a recalibration would change, and how it did in its trial, in plain words.

    Args:
        latest: The sentence on how well it fits the latest windows, if there is one.
    """
    evidence = record.evidence
    assert evidence
    evidence, title = evidence.at(monitor.chosen_thresholds), recalibration_title(record)
    purpose = (
        "would stop correcting the model's predictions"
        if record.is_removal
        else "would correct the model's predictions, without retraining the model"
    )
    trial = (
        f"It was tried on {describe_case_counts(evidence.after)}, from "
        f"{format_span(evidence.span)}, which it was not fitted on. There it was more accurate "
        "than the predictions that are in use."
    )
    parts = [
        f"**{escape(monitor.name)}.** {escape(f'{title} {purpose}.')}",
        escape(" ".join([trial, *describe_means(evidence), latest or ""])),
    ]
    if effects := [f"- {escape(each)}" for each in describe_flags(evidence)]:
        parts += ["**Effect on decisions**", "\n".join(effects)]
    elif monitor.thresholds:
        parts.append("The monitor has no `decision_thresholds`, so it cannot say who is affected.")
    if warning := net_benefit_warning(evidence):
        parts.append(
            f"**Take care.** {warning} That is, on those cases it led to worse decisions there."
        )
    parts.append(
        "If you approve, it is live from today, and can be rolled back later. If you reject it, "
        "nothing changes, and another is offered only if it does clearly better."
    )
    return "\n\n".join([*parts, *_report_link(monitor)])


def review_tables(record: RecalibrationRecord) -> str:
    """Return the tables of a recalibration's trial and of its offsets or grades."""
    assert record.evidence
    tables = [trial_table(record.evidence), *definition_tables(record)]
    return "\n\n".join(map(markdown_table, tables))


def rollback_text(monitor: Monitor, registry: Registry) -> str:
    """Return which recalibration a rollback would retire, and what would be served instead."""
    live = registry.active
    assert live
    restored = (
        f"{recalibration_title(registry[live.parent])} would be live again"
        if live.parent
        else "The model's own predictions would be used again"
    )
    sentences = [
        f"{recalibration_title(live)} has been live since {format_day(live.decisions[-1].day)}.",
        f"Rolling it back takes it out of use. {restored}.",
    ]
    paragraph = f"**{escape(monitor.name)}.** {escape(' '.join(sentences))}"
    return "\n\n".join([paragraph, *_report_link(monitor)])


def acknowledgement_text(
    monitor: Monitor, incidents: Sequence[Incident], disclosure: DisclosureControl
) -> str:
    """Return a list of open incidents, and what it means to acknowledge them."""
    lines = []
    for incident in incidents:
        where = disclosure.name_in_sentence(incident.segment)
        sentences = [f"{STATUS_LABELS[incident.kind]} in {where}."]
        sentences += disclosure.describe_incident(incident)[:1]
        if incident.acknowledged:
            sentences.append(describe_acknowledgement(incident.acknowledged))
        lines.append(f"- **{incident.id}** {escape(' '.join(sentences))}")
    lead = (
        f"**{escape(monitor.name)}.** Acknowledging an incident records that someone is dealing "
        "with it. It stays open, and is announced again if it gets worse."
    )
    return "\n\n".join([lead, "\n".join(lines), *_report_link(monitor)])


def _report_link(monitor: Monitor) -> list[str]:
    return [f"[Open the full report](<{monitor.report_url}>)"] if monitor.report_url else []
