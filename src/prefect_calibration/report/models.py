"""Builds the report's sections on recalibrations, model versions and challengers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.core.panel import Comparison
from prefect_calibration.core.small_groups import is_small
from prefect_calibration.core.verdicts import ModelComparison
from prefect_calibration.families.base import Family
from prefect_calibration.registry.records import RecalibrationRecord
from prefect_calibration.report.charts import plot_correction
from prefect_calibration.report.data import ReportData, format_metric
from prefect_calibration.report.page import Block, Chart, Section, Topic
from prefect_calibration.results.tables import (
    definition_tables,
    difference_table,
    models_table,
    threshold_crossing_tables,
    trial_table,
)
from prefect_calibration.text.formatting import (
    format_day,
    format_number,
    format_people_count,
    format_span,
)
from prefect_calibration.text.labels import (
    RECALIBRATION_STATE_LABELS,
    before_after_labels,
    lower_first,
)
from prefect_calibration.text.models import (
    comparison_conclusions,
    describe_discrimination_changes,
    describe_flags,
    describe_form,
)

MAX_TRIALS_IN_FULL = 6
"""The number of the newest recalibrations whose trials are shown with a chart and all tables.

An older recalibration gets only its table of metrics. So does a rejected one, unless it is the
newest.
"""


def recalibration_section(contents: ReportData) -> Section:
    """Return the section that lists the monitor's recalibrations and their trials, newest first."""
    registry = contents.recalibrations
    state = "" if registry.note else "None has been proposed."
    if registry.records:
        state = (
            f"Recalibration {registry.active.number} is live."
            if registry.active
            else "None is live."
        )
    preserved = contents.monitor.family.terminology.preserved_property
    if contents.monitor.recalibration.by:
        preserved += " within a group"
    lead = (
        f"A recalibration corrects the predictions without changing {preserved}. It is fitted on "
        f"one period, and then tested on a later one. {state} {registry.note or ''}"
    )
    blocks: list[Block] = []
    for age, record in enumerate(reversed(registry.records)):
        method = describe_form(record)
        label = "superseded" if record.superseded_by else RECALIBRATION_STATE_LABELS[record.state]
        title = f"Recalibration {record.number}, {method}: {label}"
        text = _history_text(record)
        if record.evidence and record.state in ("ready", "active"):
            effects = describe_flags(record.evidence.at(contents.monitor.chosen_thresholds))
            text = " ".join([text, *effects])
        blocks.append(Topic(title, text))
        if evidence := record.evidence:
            if age == 0 or (age < MAX_TRIALS_IN_FULL and record.state != "rejected"):
                blocks += [
                    *definition_tables(record),
                    _trial_chart(record, evidence),
                    trial_table(evidence),
                    *threshold_crossing_tables(evidence.at(contents.monitor.chosen_thresholds)),
                ]
            else:
                blocks.append(trial_table(evidence))
    return Section("recalibration", "Recalibration", lead, blocks)


def _history_text(record: RecalibrationRecord) -> str:
    """Return a paragraph on a recalibration's training data and the decisions made about it."""
    fit = f"Fitted on {format_people_count(record.rows)} cases, {format_span(record.fitted_on)}."
    sentences = [] if record.is_removal else [fit]
    if record.parent:
        sentences.append(f"It was tested against recalibration {record.parent}.")
    # The first decision only starts the trial, so it is omitted once there are later decisions.
    decisions = record.decisions[1:] or record.decisions
    return " ".join([*sentences, *(f"{format_day(each.day)}: {each.reason}" for each in decisions)])


def _trial_chart(record: RecalibrationRecord, trial: TrialResult) -> Chart:
    """Return a chart of the trial's calibration curves, before and after the recalibration."""
    before, after = trial.before, trial.after
    return Chart(
        f"Recalibration {record.number} on cases that it was not fitted on",
        "It has helped if the points lie nearer to the dotted diagonal than the dashed line does.",
        f"The {lower_first(before_after_labels(trial)[trial.loss])} is "
        f"{format_metric(before, trial.loss, format_number)} before and "
        f"{format_metric(after, trial.loss, format_number)} after.",
        partial(plot_correction, before, after),
    )


def challenger_sections(comparisons: Mapping[str, Comparison]) -> list[Section]:
    """Return a list with the one section that compares each challenger with the champion.

    A challenger that scored only 1 to 9 rows is left out, to protect that small group. The list is
    empty if no challenger remains.
    """
    shown = {name: each for name, each in comparisons.items() if not is_small(each.rows)}
    tables = [difference_table(name, each) for name, each in shown.items() if each.rows]
    lead = " ".join(each.sentence for each in shown.values())
    return [Section("challengers", "Challengers", lead, tables)] if shown else []


def model_sections(family: Family, comparison: ModelComparison | None) -> list[Section]:
    """Return the section on model versions and the section on challengers.

    A section is left out if the monitor has no model versions, or no challengers, to show in it.
    """
    if not comparison:
        return []
    sections = challenger_sections(
        {name: t.comparison for name, t in comparison.challengers.items()}
    )
    if None in comparison.versions or not comparison.versions:
        return sections
    versions_only = replace(comparison, challengers={})
    lead = " ".join(
        [
            "Each version of the model is judged on its own cases.",
            *comparison_conclusions(versions_only),
            *describe_discrimination_changes(family, versions_only),
        ]
    )
    return [Section("versions", "Versions", lead, [models_table(family, versions_only)]), *sections]
