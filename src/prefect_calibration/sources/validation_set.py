"""Opens a validation set as a source of its own, to which the usual row rules apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Outcomes, RecalibrationPolicy, ValidationSet
from prefect_calibration.core.series import printable_text
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.sources.files.tables import DATA_FILE
from prefect_calibration.sources.layout import (
    Layout,
    SourceColumn,
    SourceTable,
    column_names,
    find_layout,
    open_source,
)
from prefect_calibration.sources.source import Source

_TIME_COLUMN = "calibration_scored_at"
_DAY = date(2000, 1, 3)
"""The day on which every row of an undated set is taken to have been scored."""


class OpenedSet(NamedTuple):
    """Holds a validation set that is ready to be read as a single window.

    Attributes:
        source: A source whose monitor describes the set's columns.
        span: The window that holds all the rows.
        absent_columns: The optional columns that the monitor names and the set lacks.
    """

    source: Source
    span: Window
    absent_columns: list[str]


@dataclass(frozen=True)
class _UndatedTable(SourceTable):
    """Describes a table that is given a constant time, because the row rules need one."""

    def new_alias(self, names: Sequence[str] = ()) -> sa.FromClause:
        own = [name for name, _ in self.columns.values() if name != _TIME_COLUMN]
        time: Any = sa.literal_column(f"'{_DAY} 12:00:00'", sa.String).label(_TIME_COLUMN)
        return sa.select(super().new_alias(own), time).subquery()


def open_validation_set(source: Source, settings: ValidationSet) -> OpenedSet:
    """Look up a validation set's columns, and return a source that reads it.

    Args:
        source: The monitor's source, in which a table or query is looked up.

    Raises:
        InputError: If the set is missing, or lacks a column that it needs.
    """
    monitor, connector = _with_required_columns(source.monitor, settings), source.connector
    if settings.file:
        path = monitor.folder_of("reference.file") / settings.file
        if not path.exists():
            raise InputError(f"reference.file: there is no file {path}.")
        if not (path.is_dir() or DATA_FILE.search(path.name)):
            raise InputError(f"reference.file: save {path.name} as a CSV or Parquet file.")
        connector = open_source(str(path), monitor.folder, monitor.zone)
    known = [
        ("reference.prediction", monitor.predictions.value),
        ("reference.outcome", str(monitor.outcomes.value)),
    ]
    opened = Source(monitor)
    opened.connector, opened.names = connector, source.names
    with opened.connect() as connection:
        names = column_names(connection, connector, monitor, known)
        opened.monitor, absent = _with_optional_columns(monitor, source.monitor, names)
        is_dated = opened.monitor.predictions.time != _TIME_COLUMN
        table = find_layout(connection, connector, opened.monitor, is_dated=is_dated).predictions
    if not is_dated:
        columns = {**table.columns, _TIME_COLUMN: SourceColumn(_TIME_COLUMN, "text")}
        table = _UndatedTable(columns, table.name, table.schema, table.query)
    opened.layout, span = Layout(table, None), Window(_DAY, _DAY + DAY)
    if is_dated and (extent := opened.summarise()).first_day and extent.last_day:
        span = Window(extent.first_day, extent.last_day + DAY)
    return OpenedSet(opened, span, absent)


def _with_required_columns(monitor: Monitor, settings: ValidationSet) -> Monitor:
    """Return a copy of the monitor that reads a validation set's scores, outcomes and features."""
    given, scores = settings.prediction, monitor.predictions
    classes, value = scores.classes, given if isinstance(given, str) else scores.value
    if isinstance(given, dict):
        by_label = {printable_text(label): column for label, column in given.items()}
        classes = tuple((label, by_label[label]) for label, _ in classes)
        value = classes[0][1]
    predictions = type(scores).model_construct(
        table=settings.table,
        query=settings.query,
        time=_TIME_COLUMN,
        value=value,
        classes=classes,
        scale=settings.scale or scores.scale,
        exposure=scores.exposure,
    )
    outcomes = Outcomes.model_construct(
        value=settings.outcome or monitor.outcomes.value,
        event=settings.event or monitor.outcomes.event,
        missing=monitor.outcomes.missing,
        delay=timedelta(),
    )
    quality = monitor.quality.model_copy(update={"suite": None})
    sections = {"predictions": predictions, "outcomes": outcomes, "quality": quality}
    sections["recalibration"] = RecalibrationPolicy()
    return monitor.model_copy(update={**sections, "exclude": (), "segments": ()})


def _with_optional_columns(
    reader: Monitor, monitor: Monitor, names: Sequence[str]
) -> tuple[Monitor, list[str]]:
    """Add to the settings that read a set those of the monitor's optional columns that it has.

    Args:
        reader: The result of `_with_required_columns`.
        names: The names of the set's columns.

    Returns:
        The extended settings, and the names of the optional columns that the set lacks.
    """
    present, absent = {name.lower() for name in names}, []

    def has(*columns: str | None) -> bool:
        lacking = [name for name in columns if name and name.lower() not in present]
        absent.extend(lacking)
        return not lacking

    for name in monitor.features:
        if name.lower() not in present:
            raise InputError(
                f"features: there is no column {name!r}, so it could not be checked for shifts. "
                f"Add it to the set, or remove it from features. {suggest(name, names)}"
            )
    own, own_outcomes = monitor.predictions, monitor.outcomes
    optional = {key: getattr(own, key) for key in ("version", "weight", "count", "treated")}
    predictions = {key: name for key, name in optional.items() if has(name)}
    predictions["person"] = own.person_columns if has(*own.person_columns) else ()
    outcomes = {}
    # If the set has the time of each event or last contact, the horizon is still to be applied.
    ends = own_outcomes.followed_until or own_outcomes.time
    if own_outcomes.within and monitor.family.has_events and has(ends):
        if not has(own.time):
            raise InputError(
                f"predictions.time: there is a column {ends!r} but no column {own.time!r}, so the "
                "horizon cannot be applied. Add it, or keep only outcomes that are complete."
            )
        predictions |= {"time": own.time}
        keys = ("time", "within", "followed_until", "competing")
        outcomes = {key: getattr(own_outcomes, key) for key in keys}
    changes = {
        "predictions": reader.predictions.model_copy(update=predictions),
        "outcomes": reader.outcomes.model_copy(update=outcomes),
        "segments": tuple(filter(has, monitor.segments)),
    }
    return reader.model_copy(update=changes), absent
