"""The part of the user's suite that can be run on days whose outcomes have yet to come."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.evidence import QualityEvidence
from prefect_calibration.core.series import ALL, LEAST_GROUP, Series
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.dialects.standard import Typed
from prefect_calibration.engine.suite import run_queries
from prefect_calibration.quality.suite_file import SuiteFile, columns_of
from prefect_calibration.sources.days import without_outcomes
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.window_rows import prediction_columns, window_rows
from prefect_calibration.timeline.days import is_batched
from prefect_calibration.timeline.periods import Period

_MOST_SEGMENTS = 30
_ABOUT_EACH_ROW = tuple(
    f"expect_{kind}"
    for kind in ("column_value", "column_pair", "multicolumn", "compound", "select", "column_to")
)


def suite_faults(
    source: Source, file: SuiteFile, days: Sequence[Period]
) -> dict[str, QualityEvidence]:
    """By series. The last two days that have rows must each fail, and so must the last week."""
    alone, filled = without_outcomes(source), [day.start for day in days if day.predictions]
    if not filled:
        return {}
    columns = prediction_columns(alone)
    file = replace(file, expectations=_without_outcomes(source, file, columns))
    latest = filled[-1 if is_batched(filled) else -2 :]
    week = Window(min(latest[0], latest[-1] - 6 * DAY), latest[-1] + DAY)
    for span in [*(Window(day, day + DAY) for day in reversed(latest)), week]:
        query = window_rows(alone, columns, span)
        if not (file.expectations and (found := run_queries(alone, file, {ALL: query}))[ALL]):
            return {}
    if parts := _by_segment(alone, query):
        found |= run_queries(alone, file, parts)
    return {
        name: QualityEvidence(indicator="daily_quality", since=latest[0], problems=failures)
        for name, failures in found.items()
        if failures
    }


def _without_outcomes(source: Source, file: SuiteFile, columns: Sequence[str]) -> list[Any]:
    """Those about single rows, and columns that are filled when the score is made. A count of rows
    or a mean was chosen for a whole window."""
    outcomes = source.monitor.outcomes
    later = {n.lower() for n in (outcomes.value, outcomes.followed_until, *outcomes.times) if n}
    known = {name.lower() for name in columns} - (set() if source.layout.outcomes else later)

    def is_ready(settings: dict[str, Any]) -> bool:
        names = {str(name).lower() for name in columns_of(settings)}
        condition = str(settings.get("row_condition") or "").lower()
        return names <= known and not any(name in condition for name in later)

    return [
        each
        for each in file.expectations
        if each["type"].startswith(_ABOUT_EACH_ROW) and is_ready(each["kwargs"])
    ]


def _by_segment(source: Source, query: sa.Select[Any]) -> dict[str, sa.Select[Any]]:
    """The query for each segment of ten rows or more, up to `_MOST_SEGMENTS` of them."""
    parts: dict[str, sa.Select[Any]] = {}
    for name in source.monitor.segments:
        exact, holds = source.layout.predictions.columns[name]
        text = source.dialect.text(Typed(query.selected_columns[exact], holds))
        each = query.with_only_columns(text.label("segment"), maintain_column_froms=True).subquery()
        counted = sa.select(each.c.segment, sa.func.count()).group_by(each.c.segment)
        spellings: dict[Series, Counter[str | None]] = defaultdict(Counter)
        with source.connect() as connection:
            for value, rows in connection.execute(counted):
                spellings[source.names.of(name, value)][value] += rows
        common = {series: own for series, own in spellings.items() if own.total() >= LEAST_GROUP}
        if len(parts) + len(common) <= _MOST_SEGMENTS:
            for series, values in common.items():
                parts[series.name] = query.where(sa.or_(*(text == value for value in values)))
    return parts
