"""Challengers against the champion."""

from collections.abc import Mapping

from prefect_calibration.core.panel import Comparison
from prefect_calibration.report import privacy
from prefect_calibration.report.page import Section, Table
from prefect_calibration.text.comparisons import HEADINGS, difference_rows, rows_compared


def challenger_sections(comparisons: Mapping[str, Comparison]) -> list[Section]:
    shown = {name: each for name, each in comparisons.items() if not privacy.is_small(each.rows)}
    first, *others = HEADINGS
    headings = [first, *(f">{each}" for each in others)]
    tables = [
        Table(name, headings, difference_rows(each), rows_compared(each))
        for name, each in shown.items()
        if each.rows
    ]
    lead = " ".join(each.sentence for each in shown.values())
    return [Section("challengers", "Challengers", lead, tables)] if shown else []
