"""Migrates the store to format 0003, and restores the windows that release 0.2.0 damaged.

Format 0003 stores each incident's reasons as a list of sentences, and an assessment with each
alert. With each window's quality checks, it stores how many of the window's events may be missing.
It also adds a table for the sums of validation sets, counts the decisions that have been emitted as
Prefect events, and keeps any advice that goes with a note on recalibration.

Some users erase values from the source's old rows, to meet a data retention policy. Release 0.2.0
read those rows again, and replaced each window's good revision with one that lacked the values.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from prefect_calibration.storage.tables import FORMAT
from prefect_calibration.storage.views import create_views

revision = "0003"
down_revision = "0002"

NEW_COLUMNS = (
    ("incidents", "reasons", sa.JSON),
    ("outbox", "assessment", sa.JSON),
    ("checks", "reported_share", sa.Double),
    ("checks", "undated", sa.JSON),
    ("recalibration_changes", "details", sa.JSON),
    ("monitors", "announced", sa.JSON),
    ("recalibration_progress", "advice", sa.Text),
)
"""The table, name and type of each column that this migration adds."""
COLUMN_TYPES: dict[str, Any] = {
    **dict.fromkeys(("profile", "signature", "features", "details", "reasons", "memory"), sa.JSON),
    **dict.fromkeys(("created_at", "recorded_at"), sa.DateTime),
    "is_current": sa.Boolean,
}
WINDOW_KEY = ("monitor", "data_fingerprint", "window_start")
BAD_ROWS = (
    *("no_id", "repeated", "no_score", "bad_score", "conflicting", "bad_outcome", "untimed"),
    *("bad_weight", "bad_count", "bad_exposure", "over_count", "no_end", "early_end"),
    "zero_weight",
)
"""The keys of a window's stored row counts that this migration counts as bad rows."""
MISSING = "(missing)"
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")


def upgrade() -> None:
    # MySQL commits each schema change at once, so an interrupted migration can leave some behind.
    # The schema changes therefore come first, and are skipped if already made. The changes to rows
    # follow, and commit together with the new format number.
    for name, column, column_type in NEW_COLUMNS:
        existing = sa.inspect(op.get_bind()).get_columns(f"calibration_{name}")
        if column not in [each["name"] for each in existing]:
            op.add_column(f"calibration_{name}", sa.Column(column, column_type))
    create_validation_sets()
    if revision == FORMAT:
        create_shared_views()
    split_summaries()
    restore_windows()


def previous_migration() -> Any:
    return op.get_context().script.get_revision(down_revision).module  # type: ignore[union-attr]


def share(name: str) -> None:
    """Give each account the privileges on a new table or view that it has on all older tables."""
    previous = previous_migration()
    rights = (previous.rights_on(f"calibration_{table}") for table in previous.IN_USE)
    previous.grant(set.intersection(*rights), name)


def create_validation_sets() -> None:
    previous_migration().create(
        "validation_sets",
        sa.Column("sequence", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("model_kind", sa.String(16), nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("cells", BYTES, nullable=False),
    )
    share("calibration_validation_sets")


def create_shared_views() -> None:
    """Create any missing views, as when the store is being upgraded from format 0001."""
    connection = op.get_bind()
    existing = set(sa.inspect(connection).get_view_names())
    create_views(connection)
    for name in set(sa.inspect(connection).get_view_names()) - existing:
        share(name)


def split_summaries() -> None:
    """Add a list of `reasons` to every stored incident, by splitting its summary into sentences.

    Incidents are stored in three places, and all are updated: the table `incidents`, the details of
    findings, and the column `memory` of verdicts, which lists the incidents that were open.
    """
    key = ("monitor", "fingerprint", "segment", "kind", "indicator", "opened")
    for row in select("incidents", *key, "summary", "details"):
        where = {name: getattr(row, name) for name in key}
        update("incidents", where, reasons=with_reasons(row._asdict())["reasons"])
    for row in select("findings", "monitor", "sequence", "details"):
        if "summary" in row.details:
            where = {"monitor": row.monitor, "sequence": row.sequence}
            update("findings", where, details=with_reasons(row.details))
    columns = ("monitor", "fingerprint", "window_start", "segment")
    for history in select("settings", "monitor", "fingerprint"):
        for row in select("verdicts", *columns, "memory", **history._asdict()):
            if still_open := row.memory.get("open"):
                still_open = {name: with_reasons(incident) for name, incident in still_open.items()}
                where = {name: getattr(row, name) for name in columns}
                update("verdicts", where, memory={**row.memory, "open": still_open})


def with_reasons(incident: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an incident's JSON with `reasons`, the list of its summary's sentences.

    The summary is not split inside the name of a class, segment or feature, such as St. Louis.
    """
    if "reasons" in incident:
        return dict(incident)
    details, summary = incident.get("details", {}), incident["summary"]
    names = [details.get("class"), *details.get("moved", ())]
    names += [name for key in ("confined_to", "followers") for name in details.get(key, ())]
    masked = summary
    for name in filter(None, names):
        masked = masked.replace(name, "x" * len(name))
    # The two sentences about treatment form a single reason, so they are not split.
    ends = [match.end() for match in re.finditer(r"\. (?!Treatment of those)", masked)]
    parts = zip([0, *ends], [*(end - 1 for end in ends), len(summary)], strict=True)
    return {**incident, "reasons": [summary[start:end] for start, end in parts]}


def restore_windows() -> None:
    """Restore each window that was read again after values had been erased from its source rows.

    Such a window gets a new revision, which is a copy of its last revision from before the erasure.
    """
    series: dict[str, list[Any]] = defaultdict(list)
    for row in select("series", "monitor", "segment", "slice_column", "model"):
        series[row.monitor].append(row)
    takeovers = {
        (row.monitor, row.details["history"]): row.recorded_at
        for row in select(
            "decisions", "monitor", "sequence", "details", "recorded_at", kind="source"
        )
        if row.details["replaces"]
    }
    for window in select("readings", *WINDOW_KEY, revision=2):
        key = window._asdict()
        columns = "revision", "created_at", "profile", "signature", "features"
        # Revisions from before the monitor switched to another source were replaced on purpose.
        start = takeovers.get((window.monitor, window.data_fingerprint), datetime.min)
        revisions = [row for row in select("readings", *columns, **key) if row.created_at >= start]
        if not revisions:
            continue
        good = revisions[0]
        for later in revisions[1:]:
            if not is_damaged(good, later, series[window.monitor]):
                good = later
        if good is not revisions[-1]:
            restore(key, good, revisions[-1].revision + 1)


def is_damaged(good: Any, later: Any, series: Sequence[Any]) -> bool:
    """Return whether a window's later revision seems to have been read after values were erased.

    A data retention job may keep old predictions in the source, but erase some of their values. The
    later revision then has at least as many predictions as the good one, and one of these signs:

    - Usable predictions have become bad rows, or a series has lost at least ten scores.
    - Predictions have moved to the segment `(missing)`, or to one new segment such as `REDACTED`.
    - Fewer predictions have a value for some feature.

    Args:
        good: The store's record of the window's last undamaged revision.
        later: The store's record of the revision to test.
        series: The store's records of the monitor's series.
    """
    before, after = good.profile, later.profile
    if rows_in(after) < rows_in(before):
        return False
    if after["usable"] < before["usable"] and bad_rows_in(after) > bad_rows_in(before):
        return True
    rows_before, rows_after = (
        {k: v[0] for k, v in each["segments"].items()} for each in (before, after)
    )
    by_column: dict[tuple[str | None, bool], list[str]] = defaultdict(list)
    for row in series:
        by_column[row.slice_column, row.model is not None].append(row.segment)
        if unscored(after, row.segment) - unscored(before, row.segment) >= 10:
            return True
    for names in by_column.values():
        grown = [name for name in names if rows_after.get(name, 0) > rows_before.get(name, 0)]
        shrunk = [name for name in names if rows_after.get(name, 0) < rows_before.get(name, 0)]
        if shrunk and any(MISSING in name for name in grown):
            return True
        # A job that overwrites a column with a placeholder, such as REDACTED, creates one new
        # segment and shrinks all the others.
        is_replaced = len(grown) == 1 and grown[0] not in rows_before
        if is_replaced and len(shrunk) == sum(name in rows_before for name in names) > 1:
            return True
    values_before, values_after = feature_values(good.features), feature_values(later.features)
    has_all_usable_rows = after["usable"] >= before["usable"]
    return has_all_usable_rows and any(
        values_after[name] < values_before[name] for name in values_after
    )


def rows_in(row_counts: Mapping[str, Any]) -> int:
    """Return the total number of rows, usable or not, in a window's stored row counts."""
    others = ("usable", "no_outcome", "after_event", "treated")
    return bad_rows_in(row_counts) + sum(int(row_counts.get(name, 0)) for name in others)


def bad_rows_in(row_counts: Mapping[str, Any]) -> int:
    return sum(int(row_counts.get(name, 0)) for name in BAD_ROWS)


def unscored(row_counts: Mapping[str, Any], series: str) -> int:
    """Return how many rows of a series have no score, according to a window's stored row counts."""
    return int(row_counts.get("segment_faults", {}).get(series, {}).get("no_score", 0))


def feature_values(features: Mapping[str, Any] | None) -> Counter[str]:
    """Count the rows in which each feature has a value, from a window's stored feature sums."""
    counts: Counter[str] = Counter()
    for sums in features["sums"] if features else ():
        rows = round(sums["top"][0] + sums["rest"][0])
        counts[sums["feature"]] += 0 if sums["level"] == MISSING else rows
    return counts


def restore(window: Mapping[str, Any], good: Any, new_revision: int) -> None:
    """Copy an earlier revision of a window to a new revision, which becomes the current one.

    The earlier revision's tallies become current again too.

    Args:
        window: The values of the key columns that identify the window.
        good: The store's record of the revision to copy.
    """
    copied_columns = (
        *WINDOW_KEY,
        "window_end",
        "last_read_at",
        "profile",
        "signature",
        "features",
        "asked",
    )
    new_values = {
        "revision": new_revision,
        "is_current": True,
        "created_at": datetime.now(UTC).replace(tzinfo=None),
    }
    readings = table("readings", *copied_columns, *new_values)
    values = (sa.literal(value, COLUMN_TYPES.get(name)) for name, value in new_values.items())
    copy = sa.select(*(readings.c[name] for name in copied_columns), *values).where(
        *matching(readings, {**window, "revision": good.revision})
    )
    update("readings", window, is_current=False)
    op.execute(readings.insert().from_select([*copied_columns, *new_values], copy))
    # A revision stores tallies only for the series that it changed.
    latest = {
        row.segment: row.revision
        for row in select("tallies", "revision", "segment", **window)
        if row.revision <= good.revision and row.segment in good.signature
    }
    update("tallies", window, is_current=False)
    for segment, tally_revision in latest.items():
        update(
            "tallies", {**window, "segment": segment, "revision": tally_revision}, is_current=True
        )


def table(name: str, *columns: str) -> sa.TableClause:
    """Return a minimal SQLAlchemy table for `calibration_<name>`, with only the given columns."""
    typed = (sa.column(each, COLUMN_TYPES.get(each)) for each in dict.fromkeys(columns))
    return sa.table(f"calibration_{name}", *typed)


def matching(source: sa.TableClause, where: Mapping[str, Any]) -> list[Any]:
    """Return SQL conditions that each column named in `where` equals its value."""
    return [source.c[name] == value for name, value in where.items()]


def select(name: str, *columns: str, **where: Any) -> list[Any]:
    """Fetch the rows of `calibration_<name>` whose columns equal the values in `where`.

    The rows are ordered by `revision` or `sequence`, if either is among the selected columns.
    """
    source = table(name, *columns, *where)
    chosen = [source.c[each] for each in columns]
    keys = (column for column in chosen if column.name in ("revision", "sequence"))
    query = sa.select(*chosen).where(*matching(source, where)).order_by(*keys)
    return list(op.get_bind().execute(query))


def update(name: str, where: Mapping[str, Any], **values: Any) -> None:
    """Set `values` in the rows of `calibration_<name>` whose columns equal those in `where`."""
    target = table(name, *where, *values)
    op.execute(target.update().where(*matching(target, where)).values(values))
