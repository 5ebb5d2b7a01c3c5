"""Versions side by side, and challengers against the champion."""

from collections.abc import Mapping
from dataclasses import replace

from prefect_calibration.assessment import privacy
from prefect_calibration.core.model_comparison import ModelComparison
from prefect_calibration.core.panel import Comparison
from prefect_calibration.families.base import Family
from prefect_calibration.report.page import Section, Table
from prefect_calibration.text.comparisons import (
    HEADINGS,
    conclusions,
    difference_rows,
    models_table,
    rows_compared,
)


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
