"""The store's tables. docs/store.md describes them; a change here needs a migration."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

FORMAT = "0001"
"""The newest migration."""
VERSION_TABLE = "calibration_version"

metadata = sa.MetaData()

# Times are UTC, stored without a zone so that every database treats them alike.
Moment = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
Bytes = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
Prose = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return sa.Table(
        f"calibration_{name}",
        metadata,
        sa.Column("monitor", sa.String(100), primary_key=True),
        *columns,
        # MySQL's default collation would take the segments `a` and `A` for one.
        mysql_collate="utf8mb4_bin",
        mariadb_collate="utf8mb4_bin",
    )


def _key(name: str, holds: Any) -> sa.Column[Any]:
    return sa.Column(name, holds, primary_key=True, autoincrement=False)


def _required(name: str, holds: Any) -> sa.Column[Any]:
    return sa.Column(name, holds, nullable=False)


def _revision_key() -> list[sa.Column[Any]]:
    return [
        _key("data_fingerprint", sa.String(16)),
        _key("window_start", sa.Date),
        _key("revision", sa.Integer),
    ]


def _estimate() -> list[sa.Column[Any]]:
    return [
        _key("segment", sa.String(200)),
        _key("metric", sa.String(50)),
        *(sa.Column(name, sa.Double) for name in ("value", "se", "ci_lower", "ci_upper")),
        sa.Column("reason", Prose),
    ]


monitors = _table(
    "monitors",
    _required("fingerprint", sa.String(16)),
    _required("data_fingerprint", sa.String(16)),
    _required("updated_at", Moment),
)

settings = _table(
    "settings",
    _key("fingerprint", sa.String(16)),
    _required("data_fingerprint", sa.String(16)),
    _required("settings", sa.JSON),
    sa.Column("reference_start", sa.Date),
    sa.Column("reference_end", sa.Date),
    sa.Column("outcome_rows", sa.BigInteger),
    sa.Column("outcome_rows_since", sa.Date),
    _required("created_at", Moment),
)

runs = _table(
    "runs",
    _key("started_at", Moment),
    _key("run_id", sa.String(36)),
    _required("fingerprint", sa.String(16)),
    _required("as_of", Moment),
    sa.Column("finished_at", Moment),
    _required("state", sa.String(20)),
    sa.Column("message", Prose),
    _required("notes", sa.JSON),
    _required("version", sa.String(50)),
)

readings = _table(
    "readings",
    *_revision_key(),
    _required("window_end", sa.Date),
    _required("is_current", sa.Boolean),
    _required("created_at", Moment),
    _required("last_read_at", Moment),
    _required("profile", sa.JSON),
    _required("signature", sa.JSON),
    sa.Column("features", sa.JSON(none_as_null=True)),
)

tallies = _table(
    "tallies",
    *_revision_key(),
    _key("segment", sa.String(200)),
    _required("row_count", sa.BigInteger),
    sa.Column("events", sa.BigInteger),
    _required("missing_outcomes", sa.BigInteger),
    _required("cells", Bytes),
    _required("panel", Bytes),
)

metrics = _table("metrics", *_revision_key(), *_estimate(), _required("is_current", sa.Boolean))

checks = _table(
    "checks",
    _key("fingerprint", sa.String(16)),
    _key("window_start", sa.Date),
    _required("revision", sa.Integer),
    _required("problems", sa.JSON),
    _required("suite", sa.JSON),
)

reference_panels = _table(
    "reference_panels",
    _key("fingerprint", sa.String(16)),
    _key("segment", sa.String(200)),
    _required("row_count", sa.BigInteger),
    sa.Column("events", sa.BigInteger),
    _required("panel", Bytes),
)

reference_metrics = _table("reference_metrics", _key("fingerprint", sa.String(16)), *_estimate())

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
    _required("panel", Bytes),
)

corrected_metrics = _table(
    "corrected_metrics",
    _key("fingerprint", sa.String(16)),
    _key("window_start", sa.Date),
    *_estimate(),
)

incidents = _table(
    "incidents",
    _key("fingerprint", sa.String(16)),
    _key("segment", sa.String(200)),
    _key("kind", sa.String(20)),
    _key("indicator", sa.String(60)),
    _key("opened", sa.Date),
    _required("since", sa.Date),
    sa.Column("closed", sa.Date),
    _required("summary", Prose),
    sa.Column("ending", Prose),
    _required("details", sa.JSON),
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
    _required("subject", Prose),
    sa.Column("incident", sa.Date),
    _required("is_forced", sa.Boolean),
)

recalibration_changes = _table(
    "recalibration_changes",
    _key("sequence", sa.Integer),
    _required("version", sa.Integer),
    _required("state", sa.String(20)),
    _required("day", sa.Date),
    _required("reason", Prose),
    sa.Column("actor", Prose),
    sa.Column("logged", sa.String(20)),
    sa.Column("evidence", sa.JSON(none_as_null=True)),
    _required("recorded_at", Moment),
)

recalibration_progress = _table(
    "recalibration_progress", sa.Column("examined", sa.Date), sa.Column("note", Prose)
)

findings = _table(
    "findings",
    _key("sequence", sa.Integer),
    _required("topic", sa.String(300)),
    _required("event", sa.String(20)),
    _required("details", sa.JSON),
    _required("found_at", Moment),
    _required("is_muted", sa.Boolean),
    sa.Column("alert_id", sa.String(36)),
)

outbox = _table(
    "outbox",
    _key("alert_id", sa.String(36)),
    _required("created_at", Moment),
    sa.Column("done_at", Moment),
)

deliveries = _table(
    "deliveries",
    _key("alert_id", sa.String(36)),
    _key("destination", sa.String(64)),
    _required("attempts", sa.Integer),
    sa.Column("sent_at", Moment),
    sa.Column("last_error", Prose),
)
