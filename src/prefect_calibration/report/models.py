"""The sections on recalibrations, model versions and challengers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.core.panel import Comparison, Estimate
from prefect_calibration.core.verdicts import ModelComparison
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.maps.register import Version
from prefect_calibration.report.charts import plot_correction
from prefect_calibration.report.contents import Contents, cases, value
from prefect_calibration.report.page import Block, Chart, Section, Table, Topic
from prefect_calibration.text.figures import days, interval, number, people, percent
from prefect_calibration.text.labels import MAP_STATES, compared, in_sentence, method_label
from prefect_calibration.text.models import (
    HEADINGS,
    conclusions,
    difference_rows,
    models_table,
    rows_compared,
)

MOST_IN_FULL = 6
"""Older versions, and rejected ones but the newest, show only their measures."""


def recalibration(contents: Contents) -> Section:
    register = contents.recalibrations
    state = "None has been proposed."
    if register.versions:
        state = f"Version {register.active.number} is live." if register.active else "None is live."
    keeps = contents.monitor.family.words.kept
    lead = (
        f"A recalibration corrects the predictions without changing {keeps}. It is fitted on "
        f"one span and must prove itself on a later one. {state} {register.note or ''}"
    )
    blocks: list[Block] = []
    for age, version in enumerate(reversed(register.versions)):
        method = method_label(version.method, version.map.scale)
        title = f"Version {version.number}, {method}: {MAP_STATES[version.state]}"
        blocks.append(Topic(title, _story(version)))
        if evidence := version.evidence:
            if age == 0 or (age < MOST_IN_FULL and version.state != "rejected"):
                blocks += [_chart(version, evidence), _measures(evidence), *_crossings(evidence)]
            else:
                blocks.append(_measures(evidence))
    return Section("recalibration", "Recalibration", lead, blocks)


def _story(version: Version) -> str:
    said = [f"Fitted on {people(version.rows)} cases, {days(version.fitted_on)}."]
    if version.parent:
        said.append(f"It builds on version {version.parent}.")
    # The reason for being on trial is of no interest once the trial is over.
    return " ".join([*said, *(c.reason for c in version.decisions[1:] or version.decisions)])


def _chart(version: Version, evidence: TrialResult) -> Chart:
    before, after = evidence.before, evidence.after
    return Chart(
        f"Version {version.number} on cases it had not seen",
        "It has helped if the points lie nearer to the dotted diagonal than the dashed line does.",
        f"The {in_sentence(compared(evidence)[evidence.loss])} is "
        f"{value(before, evidence.loss, number)} before and "
        f"{value(after, evidence.loss, number)} after.",
        partial(plot_correction, before, after),
    )


def _measures(evidence: TrialResult) -> Table:
    rows = [
        [label, *(value(each, name, number) for each in (evidence.before, evidence.after))]
        for name, label in compared(evidence).items()
    ]
    caption = f"From {cases(evidence.after)}, {days(evidence.span)}."
    gain = evidence.gain
    if gain.value and gain.lower is not None and not privacy.is_small(evidence.after.rows):
        loss = FAMILIES[evidence.after.kind].words.loss
        change = Estimate(-gain.value, gain.se, -(gain.upper or 0), -gain.lower)
        caption += (
            f" The {loss} changes by {number(change.value)} (95% interval {interval(change)}); "
            "lower is better."
        )
    return Table("Before and after", ["Measure", ">Before", ">After"], rows, caption)


def _crossings(evidence: TrialResult) -> list[Table]:
    rows = []
    for row in evidence.thresholds:
        shares = [row[key] for key in ("flagged_before", "flagged_after", "up", "down")]
        figures = [*map(percent, shares), *(_benefit(row, when) for when in ("before", "after"))]
        # Any one of these figures would give a small group away, by subtraction from the others.
        sizes = [round(part * evidence.after.rows) for part in shares]
        if any(privacy.is_small(min(size, evidence.after.rows - size)) for size in sizes):
            figures = ["-"] * len(figures)
        rows.append([percent(row["threshold"]), *figures])
    headings = [">Threshold", ">Flagged before", ">After", ">Cross up", ">Cross down"]
    headings += [">Benefit before", ">After"]
    caption = (
        "Those who cross a threshold would be treated differently. Benefit is net, per 1,000 "
        f"cases. A row that sets apart {privacy.TOO_FEW} is withheld."
    )
    table = Table("Who is affected", headings, rows, caption, is_wide=True)
    return [table] if rows else []


def _benefit(row: dict[str, float], when: str) -> str:
    return f"{row[f'net_benefit_{when}'] * 1000:z,.1f}"


def challenger_sections(comparisons: Mapping[str, Comparison]) -> list[Section]:
    shown = {name: each for name, each in comparisons.items() if not privacy.is_small(each.rows)}
    tables = [
        Table(name, HEADINGS, difference_rows(each), rows_compared(each))
        for name, each in shown.items()
        if each.rows
    ]
    lead = " ".join(each.sentence for each in shown.values())
    return [Section("challengers", "Challengers", lead, tables)] if shown else []


def model_sections(family: Family, field: ModelComparison | None) -> list[Section]:
    if not field:
        return []
    sections = challenger_sections({name: t.comparison for name, t in field.challengers.items()})
    if None in field.versions or not field.versions:
        return sections
    own = replace(field, challengers={})
    lead = " ".join(["Each version of the model is judged on its own cases.", *conclusions(own)])
    table = Table("Versions", *models_table(family, own), is_wide=True)
    return [Section("versions", "Versions", lead, [table]), *sections]
