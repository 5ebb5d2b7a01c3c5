"""Incidents as lists of sentences, assessments in alerts, and the restoration of damaged windows.

Release 0.2.0 overwrote stored windows after a retention job had blanked columns in the source.

MySQL commits each change to a table, so those come first and are skipped where they are done.
Changes to rows follow, and commit together with the new format's number.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

from prefect_calibration.storage.tables import FORMAT
from prefect_calibration.storage.views import create_views

revision = "0003"
down_revision = "0002"

NEW_COLUMNS = {"incidents": "reasons", "outbox": "assessment"}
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
MISSING = "(missing)"


def upgrade() -> None:
    for name, column in NEW_COLUMNS.items():
        present = sa.inspect(op.get_bind()).get_columns(f"calibration_{name}")
        if column not in [each["name"] for each in present]:
            op.add_column(f"calibration_{name}", sa.Column(column, sa.JSON))
    if revision == FORMAT:
        create_shared_views()
    split_summaries()
    restore_windows()


def create_shared_views() -> None:
    """Create the views that an upgrade from format 0001 lacks, with the rights of the tables."""
    connection = op.get_bind()
    present = set(sa.inspect(connection).get_view_names())
    create_views(connection)
    earlier = op.get_context().script.get_revision(down_revision).module  # type: ignore[union-attr]
    rights = set.intersection(*(earlier.rights_on(f"calibration_{x}") for x in earlier.IN_USE))
    for name in set(sa.inspect(connection).get_view_names()) - present:
        earlier.grant(rights, name)


def split_summaries() -> None:
    """Add `reasons` to each incident, wherever it is kept."""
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
                still_open = {name: with_reasons(each) for name, each in still_open.items()}
                where = {name: getattr(row, name) for name in columns}
                update("verdicts", where, memory={**row.memory, "open": still_open})


def with_reasons(incident: Mapping[str, Any]) -> dict[str, Any]:
    """Split an incident's summary into sentences, but not within a name such as St. Louis."""
    if "reasons" in incident:
        return dict(incident)
    details, summary = incident.get("details", {}), incident["summary"]
    names = [details.get("class"), *details.get("moved", ())]
    names += [name for key in ("confined_to", "followers") for name in details.get(key, ())]
    masked = summary
    for name in filter(None, names):
        masked = masked.replace(name, "x" * len(name))
    # The two sentences about treatment are one reason.
    ends = [found.end() for found in re.finditer(r"\. (?!Treatment of those)", masked)]
    parts = zip([0, *ends], [*(end - 1 for end in ends), len(summary)], strict=True)
    return {**incident, "reasons": [summary[start:end] for start, end in parts]}


def restore_windows() -> None:
    """Give each damaged window a new revision, which is a copy of its last good one."""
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
        # Rows from before another source took over were replaced on purpose.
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
    """Return whether the rows of a good revision are still there, but have lost values."""
    before, after = good.profile, later.profile
    if rows_in(after) < rows_in(before):
        return False
    if after["usable"] < before["usable"] and bad_rows_in(after) > bad_rows_in(before):
        return True
    had, has = ({k: v[0] for k, v in each["segments"].items()} for each in (before, after))
    by_column: dict[tuple[str | None, bool], list[str]] = defaultdict(list)
    for each in series:
        by_column[each.slice_column, each.model is not None].append(each.segment)
        if unscored(after, each.segment) - unscored(before, each.segment) >= 10:
            return True
    for names in by_column.values():
        grown = [name for name in names if has.get(name, 0) > had.get(name, 0)]
        shrunk = [name for name in names if has.get(name, 0) < had.get(name, 0)]
        if shrunk and any(MISSING in name for name in grown):
            return True
        # A job that overwrites a column with one text, such as REDACTED, shrinks all its segments.
        is_replaced = len(grown) == 1 and grown[0] not in had
        if is_replaced and len(shrunk) == sum(name in had for name in names) > 1:
            return True
    then, now = feature_values(good.features), feature_values(later.features)
    is_whole = after["usable"] >= before["usable"]
    return is_whole and any(now[name] < then[name] for name in now)


def rows_in(profile: Mapping[str, Any]) -> int:
    others = ("usable", "no_outcome", "after_event", "treated")
    return bad_rows_in(profile) + sum(int(profile.get(name, 0)) for name in others)


def bad_rows_in(profile: Mapping[str, Any]) -> int:
    return sum(int(profile.get(name, 0)) for name in BAD_ROWS)


def unscored(profile: Mapping[str, Any], series: str) -> int:
    return int(profile.get("segment_faults", {}).get(series, {}).get("no_score", 0))


def feature_values(features: Mapping[str, Any] | None) -> Counter[str]:
    """Count the rows in which each feature has a value."""
    counts: Counter[str] = Counter()
    for each in features["sums"] if features else ():
        rows = round(each["top"][0] + each["rest"][0])
        counts[each["feature"]] += 0 if each["level"] == MISSING else rows
    return counts


def restore(window: Mapping[str, Any], good: Any, number: int) -> None:
    copied = (
        *WINDOW_KEY,
        "window_end",
        "last_read_at",
        "profile",
        "signature",
        "features",
        "asked",
    )
    new = {
        "revision": number,
        "is_current": True,
        "created_at": datetime.now(UTC).replace(tzinfo=None),
    }
    readings = table("readings", *copied, *new)
    values = (sa.literal(value, COLUMN_TYPES.get(name)) for name, value in new.items())
    copy = sa.select(*(readings.c[name] for name in copied), *values).where(
        *matching(readings, {**window, "revision": good.revision})
    )
    update("readings", window, is_current=False)
    op.execute(readings.insert().from_select([*copied, *new], copy))
    # A revision stores tallies only for the series that it changed.
    latest = {
        row.segment: row.revision
        for row in select("tallies", "revision", "segment", **window)
        if row.revision <= good.revision and row.segment in good.signature
    }
    update("tallies", window, is_current=False)
    for segment, at in latest.items():
        update("tallies", {**window, "segment": segment, "revision": at}, is_current=True)


def table(name: str, *columns: str) -> sa.TableClause:
    typed = (sa.column(each, COLUMN_TYPES.get(each)) for each in dict.fromkeys(columns))
    return sa.table(f"calibration_{name}", *typed)


def matching(source: sa.TableClause, where: Mapping[str, Any]) -> list[Any]:
    return [source.c[name] == value for name, value in where.items()]


def select(name: str, *columns: str, **where: Any) -> list[Any]:
    """Fetch the matching rows, in the order of their revision or sequence number."""
    source = table(name, *columns, *where)
    chosen = [source.c[each] for each in columns]
    keys = (column for column in chosen if column.name in ("revision", "sequence"))
    query = sa.select(*chosen).where(*matching(source, where)).order_by(*keys)
    return list(op.get_bind().execute(query))


def update(name: str, where: Mapping[str, Any], **values: Any) -> None:
    target = table(name, *where, *values)
    op.execute(target.update().where(*matching(target, where)).values(values))
