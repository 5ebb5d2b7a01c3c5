"""Defines the store's tables, and the base class for reading and writing one monitor's rows.

Any change to a table needs a migration. In every table, the column `segment` holds the full name of
a series. The table `series` splits that name into its model, class and segment.
"""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from prefect_calibration.config import Monitor

FORMAT = "0003"
"""The store format that this release uses, which is the number of the newest migration."""
VERSION_TABLE = "calibration_version"

metadata = sa.MetaData()

# Times are in UTC, and are stored without a zone so that every database treats them alike.
_TIMESTAMP = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
_LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
# MySQL's default collation would treat the segments `a` and `A` as the same segment.
_BINARY_COLLATION: dict[str, Any] = dict.fromkeys(
    ("mysql_collate", "mariadb_collate"), "utf8mb4_bin"
)

PANELS_PER_BLOCK = 256
"""How many consecutive panel numbers each row of the table `panel_blocks` reserves."""
Condition = sa.ColumnElement[bool]


def _table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    """Define a table named `calibration_<name>`, whose primary key starts with `monitor`."""
    return sa.Table(
        f"calibration_{name}",
        metadata,
        sa.Column("monitor", sa.String(100), primary_key=True),
        *columns,
        **_BINARY_COLLATION,
    )


def _key(name: str, sql_type: Any) -> sa.Column[Any]:
    return sa.Column(name, sql_type, primary_key=True, autoincrement=False)


def _required(name: str, sql_type: Any) -> sa.Column[Any]:
    return sa.Column(name, sql_type, nullable=False)


def _revision_key() -> list[sa.Column[Any]]:
    """Return the primary key columns that identify one revision of a window."""
    return [
        _key("data_fingerprint", sa.String(16)),
        _key("window_start", sa.Date),
        _key("revision", sa.Integer),
    ]


def _panel_columns() -> list[sa.Column[Any]]:
    """Return the two columns in which a table stores a panel."""
    return [_required("panel", _BYTES), sa.Column("panel_number", sa.BigInteger)]


monitors = _table(
    "monitors",
    _required("fingerprint", sa.String(16)),
    _required("data_fingerprint", sa.String(16)),
    _required("updated_at", _TIMESTAMP),
    sa.Column("file", sa.JSON(none_as_null=True)),
    sa.Column("announced", sa.JSON),
)
"""Holds one row for each monitor, with the fingerprints and settings file of its last run.

`announced` counts the monitor's decisions that have been emitted as Prefect events.
Every write transaction locks the monitor's row.
"""

settings = _table(
    "settings",
    _key("fingerprint", sa.String(16)),
    _required("data_fingerprint", sa.String(16)),
    _required("settings", sa.JSON),
    sa.Column("reference_start", sa.Date),
    sa.Column("reference_end", sa.Date),
    sa.Column("outcome_rows", sa.BigInteger),
    sa.Column("outcome_rows_since", sa.Date),
    _required("created_at", _TIMESTAMP),
    sa.Column("judged_by", sa.String(16)),
    sa.Column("read_by", sa.String(16)),
    sa.Column("last_run_at", _TIMESTAMP),
)
"""Holds one row for each history of a monitor, with its settings and its chosen reference.

A history is the set of results that the store keeps under one fingerprint of the settings.

`fingerprint` and `data_fingerprint` are the keys under which the history's rows are stored.
`judged_by` and `read_by` are the same two fingerprints as computed from the settings. The keys can
differ from the computed values in a store that was migrated from format 0001.
"""

decisions = _table(
    "decisions",
    _key("sequence", sa.Integer),
    _required("kind", sa.String(20)),
    _required("day", sa.Date),
    _required("reason", _LONG_TEXT),
    sa.Column("actor", _LONG_TEXT),
    _required("details", sa.JSON),
    _required("recorded_at", _TIMESTAMP),
    sa.Column("incident", sa.String(16)),
)

series = _table(
    "series",
    _key("segment", sa.String(200)),
    *(sa.Column(name, _LONG_TEXT) for name in ("model", "target", "slice", "slice_column")),
    sa.Column("is_challenger", sa.Boolean),
)

runs = _table(
    "runs",
    _key("started_at", _TIMESTAMP),
    _key("run_id", sa.String(36)),
    _required("fingerprint", sa.String(16)),
    _required("as_of", _TIMESTAMP),
    sa.Column("finished_at", _TIMESTAMP),
    _required("state", sa.String(20)),
    sa.Column("message", _LONG_TEXT),
    _required("notes", sa.JSON),
    _required("version", sa.String(50)),
)

readings = _table(
    "readings",
    *_revision_key(),
    _required("window_end", sa.Date),
    _required("is_current", sa.Boolean),
    _required("created_at", _TIMESTAMP),
    _required("last_read_at", _TIMESTAMP),
    _required("profile", sa.JSON),
    _required("signature", sa.JSON),
    sa.Column("features", sa.JSON(none_as_null=True)),
    sa.Column("asked", sa.JSON),
)
"""Holds the row counts and feature sums of every revision of every window.

`profile` holds the row counts. `signature` holds the checksums of each series, which show whether a
later read differs. `asked` lists the segment columns, features, thresholds and additional score
columns of the last read, and is null if the window must be read again.
"""

tallies = _table(
    "tallies",
    *_revision_key(),
    _key("segment", sa.String(200)),
    _required("row_count", sa.BigInteger),
    sa.Column("events", sa.BigInteger),
    _required("missing_outcomes", sa.BigInteger),
    _required("cells", _BYTES),
    *_panel_columns(),
    sa.Column("cell_columns", sa.JSON),
    sa.Column("is_current", sa.Boolean),
)
"""Holds the tally and panel of each series that changed in a revision of a window."""

days = _table(
    "days",
    _key("data_fingerprint", sa.String(16)),
    _key("day", sa.Date),
    _required("counts", sa.JSON),
    _required("cells", _BYTES),
)
"""Holds the row counts, grouped scores and grouped events of each recent day."""

recent = _table(
    "recent",
    _key("data_fingerprint", sa.String(16)),
    _required("memory", sa.JSON),
    sa.Column("summary", sa.JSON(none_as_null=True)),
)
"""Holds the summary of the last check of recent days, and the state for the next check."""

panel_blocks = sa.Table(
    "calibration_panel_blocks",
    metadata,
    sa.Column("block", sa.Integer, sa.Identity(), primary_key=True),
    _required("monitor", sa.String(100)),
    **_BINARY_COLLATION,
)
"""Reserves blocks of panel numbers, and records the monitor that owns each block."""

metric_labels = _table(
    "metric_labels",
    _key("label", sa.Integer),
    _required("place", sa.Integer),
    _required("metric", sa.String(50)),
    sa.Column("reason", _LONG_TEXT),
)
"""Gives an integer label to each combination of a metric's position, name and reason.

The position (`place`) is the metric's index in its panel. The reason says why the metric is
undefined, and is null if the metric has a value.
"""

estimates = sa.Table(
    "calibration_estimates",
    metadata,
    _key("panel_number", sa.BigInteger),
    _key("label", sa.Integer),
    *(sa.Column(name, sa.Double) for name in ("value", "se", "ci_lower", "ci_upper")),
    sqlite_with_rowid=False,
)
"""Holds the value, standard error and confidence interval of each metric of each panel."""


def _span_key() -> list[sa.Column[Any]]:
    """Return the primary key columns that identify a span of days."""
    return [
        _key("data_fingerprint", sa.String(16)),
        _key("span_start", sa.Date),
        _key("span_end", sa.Date),
    ]


bins = _table("bins", *_span_key(), _required("bins", sa.JSON))
"""Holds the bins of each feature, as computed from the rows of a reference span."""

binned_tallies = _table(
    "binned_tallies",
    *_span_key(),
    _key("segment", sa.String(200)),
    _key("cut_by", sa.String(16)),
    _required("revisions", sa.String(16)),
    _required("cells", _BYTES),
    _required("cell_columns", sa.JSON),
)
"""Caches tallies that are grouped by feature bin, which the search for causes uses."""

validation_sets = _table(
    "validation_sets",
    _key("sequence", sa.Integer),
    _required("model_kind", sa.String(16)),
    _required("summary", sa.JSON),
    _required("cells", _BYTES),
)
"""Holds the sums of each validation set that the monitor has had as its reference.

`model_kind` is a hash of the kind of model and its classes, for which alone the sums are valid.
"""

checks = _table(
    "checks",
    _key("fingerprint", sa.String(16)),
    _key("window_start", sa.Date),
    _required("revision", sa.Integer),
    _required("problems", sa.JSON),
    _required("suite", sa.JSON),
    sa.Column("reported_share", sa.Double),
    sa.Column("undated", sa.JSON),
)
"""Holds the result of each window's quality checks, with the revision that was checked."""

reference_panels = _table(
    "reference_panels",
    _key("fingerprint", sa.String(16)),
    _key("segment", sa.String(200)),
    _required("row_count", sa.BigInteger),
    sa.Column("events", sa.BigInteger),
    *_panel_columns(),
)

verdicts = _table(
    "verdicts",
    _key("fingerprint", sa.String(16)),
    _key("window_start", sa.Date),
    _key("segment", sa.String(200)),
    _required("window_end", sa.Date),
    _required("status", sa.String(20)),
    _required("reasons", sa.JSON),
    _required("details", sa.JSON),
    _required("memory", sa.JSON),
)

corrected_panels = _table(
    "corrected_panels",
    _key("fingerprint", sa.String(16)),
    _key("window_start", sa.Date),
    _key("segment", sa.String(200)),
    *_panel_columns(),
)
"""Holds a window's panel after recalibration, or without the rows of an excluded segment."""

incidents = _table(
    "incidents",
    _key("fingerprint", sa.String(16)),
    _key("segment", sa.String(200)),
    _key("kind", sa.String(20)),
    _key("indicator", sa.String(60)),
    _key("opened", sa.Date),
    _required("since", sa.Date),
    sa.Column("closed", sa.Date),
    _required("summary", _LONG_TEXT),
    sa.Column("ending", _LONG_TEXT),
    _required("details", sa.JSON),
    sa.Column("id", sa.String(16)),
    sa.Column("found_at", _TIMESTAMP),
    sa.Column("withdrawn", _LONG_TEXT),
    sa.Column("reasons", sa.JSON),
)

recalibrations = _table(
    "recalibrations",
    _key("version", sa.Integer),
    _required("method", sa.String(30)),
    _required("steps", sa.JSON),
    _required("fitted_step", sa.JSON),
    sa.Column("parent", sa.Integer),
    _required("fit_start", sa.Date),
    _required("fit_end", sa.Date),
    _required("row_count", sa.BigInteger),
    sa.Column("events", sa.BigInteger),
    _required("subject", _LONG_TEXT),
    sa.Column("incident", sa.Date),
    _required("is_forced", sa.Boolean),
    sa.Column("model", _LONG_TEXT),
)

recalibration_changes = _table(
    "recalibration_changes",
    _key("sequence", sa.Integer),
    _required("version", sa.Integer),
    _required("state", sa.String(20)),
    _required("day", sa.Date),
    _required("reason", _LONG_TEXT),
    sa.Column("actor", _LONG_TEXT),
    sa.Column("logged", sa.String(20)),
    sa.Column("evidence", sa.JSON(none_as_null=True)),
    _required("recorded_at", _TIMESTAMP),
    sa.Column("details", sa.JSON),
)
"""Logs each change in the state of a recalibration, such as its approval."""

recalibration_progress = _table(
    "recalibration_progress",
    sa.Column("examined", sa.Date),
    sa.Column("note", _LONG_TEXT),
    sa.Column("advice", sa.Text),
)
"""Holds the last window examined for recalibration, and a note on why nothing was proposed."""

findings = _table(
    "findings",
    _key("sequence", sa.Integer),
    _required("topic", sa.String(300)),
    _required("event", sa.String(20)),
    _required("details", sa.JSON),
    _required("found_at", _TIMESTAMP),
    _required("is_muted", sa.Boolean),
    sa.Column("alert_id", sa.String(36)),
)

outbox = _table(
    "outbox",
    _key("alert_id", sa.String(36)),
    _required("created_at", _TIMESTAMP),
    sa.Column("done_at", _TIMESTAMP),
    sa.Column("assessment", sa.JSON),
)

deliveries = _table(
    "deliveries",
    _key("alert_id", sa.String(36)),
    _key("destination", sa.String(64)),
    _required("attempts", sa.Integer),
    sa.Column("sent_at", _TIMESTAMP),
    sa.Column("last_error", _LONG_TEXT),
    sa.Column("claimed_until", _TIMESTAMP),
    sa.Column("tried_at", _TIMESTAMP),
    sa.Column("message", sa.JSON),
)
"""Records the attempts to send each alert to each destination."""


def history_keys(connection: sa.Connection, monitor: Monitor) -> dict[str, str]:
    """Return the keys under which the results of the monitor's current settings are stored.

    Returns:
        The values of the key columns `monitor`, `fingerprint` and `data_fingerprint`. The last is a
            hash of only those settings that decide how rows become tallies.
    """
    # Existing results keep their keys, which in a migrated store can differ from the fingerprints
    # that the settings give now.
    query = sa.select(settings).where(settings.c.monitor == monitor.name)
    fingerprint, data_fingerprint = monitor.fingerprint, monitor.data_fingerprint
    same_data_rows = connection.execute(query.where(settings.c.read_by == data_fingerprint)).all()

    def recency(row: Any) -> tuple[bool, datetime]:
        return row.judged_by == fingerprint, row.last_run_at or row.created_at

    best = max(same_data_rows, key=recency, default=None)
    # Format 0001 began a separate history for each list of segments, features or thresholds, so
    # several histories can match. The most recently run one is continued. The exception is a
    # history with exactly the current lists that still has an earlier reference, which the most
    # recent one has lost.
    for row in same_data_rows:
        is_exact_match = row.judged_by == fingerprint and has_same_segments_features_thresholds(
            row.settings, monitor
        )
        if (
            best
            and is_exact_match
            and (row.reference_start or date.max) < (best.reference_start or date.max)
        ):
            best = row
    return {
        "monitor": monitor.name,
        "fingerprint": best.fingerprint if best and best.judged_by == fingerprint else fingerprint,
        "data_fingerprint": best.data_fingerprint if best else data_fingerprint,
    }


def has_same_segments_features_thresholds(stored: Mapping[str, Any], monitor: Monitor) -> bool:
    """Return whether stored settings have the monitor's segments, features and decision thresholds.

    Each of the three lists must have exactly the same members as the monitor's, in any order.
    """
    keys = ("segments", "features", "decision_thresholds")
    return all(set(stored[key]) == set(getattr(monitor, key)) for key in keys)


@lru_cache(maxsize=200)
def _key_conditions(table: sa.Table, **keys: str) -> tuple[Condition, ...]:
    """Return SQL conditions that match a table's primary key columns to the given values.

    A value is ignored if the table has no primary key column of that name.
    """
    return tuple(column == keys[column.name] for column in table.primary_key if column.name in keys)


class Repository:
    """The base class for reading and writing one monitor's rows within one transaction.

    Its query helpers restrict every statement to the monitor's rows. If a table's primary key
    includes `fingerprint` or `data_fingerprint`, they also restrict it to the value in `keys`.

    Args:
        keys: The values of the key columns `monitor`, `fingerprint` and `data_fingerprint`. The
            last is a hash of only those settings that decide how rows become tallies.
    """

    def __init__(
        self, connection: sa.Connection, monitor: Monitor, keys: Mapping[str, str]
    ) -> None:
        self.connection, self.monitor, self._keys = connection, monitor, keys

    def _key_filter(self, table: sa.Table) -> tuple[Condition, ...]:
        """Return the SQL conditions that restrict a table to this monitor and its fingerprints."""
        return _key_conditions(table, **self._keys)

    def _select(self, table: sa.Table, *columns: Any) -> "sa.Select[*tuple[Any, ...]]":
        """Return a query for this repository's rows of a table, with all columns by default."""
        return sa.select(*columns or [table]).where(*self._key_filter(table))

    def _insert(self, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
        """Insert rows into a table, filling in the monitor's name and fingerprints."""
        keys = {name: value for name, value in self._keys.items() if name in table.c}
        if keyed_rows := [{**keys, **row} for row in rows]:
            self.connection.execute(table.insert(), keyed_rows)

    def _update(self, table: sa.Table, *where: Condition, **values: Any) -> None:
        self.connection.execute(
            table.update().where(*self._key_filter(table), *where).values(values)
        )

    def _next_sequence(self, sequence: sa.Column[int]) -> int:
        """Return the monitor's next unused number in a sequence column, starting from 1."""
        return (
            int(self.connection.scalar(self._select(sequence.table, sa.func.max(sequence))) or 0)
            + 1
        )

    def _delete(self, table: sa.Table, *where: Condition) -> None:
        self.connection.execute(table.delete().where(*self._key_filter(table), *where))
