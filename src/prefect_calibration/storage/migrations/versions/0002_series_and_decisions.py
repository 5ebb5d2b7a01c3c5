"""Series that are revised one by one, numbered metrics, decisions, and incidents with ids.

MySQL commits each change to a table, so those come first and are skipped where they are done.
The metrics move before their old tables are dropped. All other changes to rows follow, and commit
together with the new format's number.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from prefect_calibration.errors import InputError
from prefect_calibration.storage.tables import FORMAT
from prefect_calibration.storage.views import create_views

revision = "0002"
down_revision = "0001"

MOMENT = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
PROSE = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
NEW_COLUMNS: dict[str, dict[str, Any]] = {
    "monitors": {"file": sa.JSON},
    "settings": {"judged_by": sa.String(16), "read_by": sa.String(16), "last_run_at": MOMENT},
    "readings": {"asked": sa.JSON},
    "tallies": {"cell_columns": sa.JSON, "is_current": sa.Boolean, "panel_number": sa.BigInteger},
    "reference_panels": {"panel_number": sa.BigInteger},
    "corrected_panels": {"panel_number": sa.BigInteger},
    "incidents": {"id": sa.String(16), "found_at": MOMENT, "withdrawn": PROSE},
    "deliveries": {"claimed_until": MOMENT, "tried_at": MOMENT, "message": sa.JSON},
    "recalibrations": {"model": PROSE},
}
JSON_COLUMNS = ("settings", "profile", "signature", "asked", "cell_columns", "details")

# The settings of format 0001 that shape results. A fingerprint leaves out their defaults.
READ_BY = {
    "kind": "binary",
    "predictions": {"id": [], "scale": "probability"},
    "outcomes": {"id": [], "missing": "unknown"},
    "window": "week",
    "timezone": "UTC",
}
JUDGED_BY = READ_BY | {
    "reference": {},
    "quality": {"max_missing_outcomes": 0.1, "min_volume": 0.25},
    "drift": {"false_alarms_per_year": 0.05},
}
SUMS_OF_A_SEGMENT = 7
BAD_ROWS = ("no_id", "repeated", "no_score", "bad_score", "conflicting", "bad_outcome", "untimed")
PANEL_KEYS = {
    "tallies": ("data_fingerprint", "window_start", "revision"),
    "reference_panels": ("fingerprint",),
    "corrected_panels": ("fingerprint", "window_start"),
}
METRICS_OF = {
    "tallies": "calibration_metrics",
    "reference_panels": "calibration_reference_metrics",
    "corrected_panels": "calibration_corrected_metrics",
}
# An account that has a right on all of these uses the whole store, so it gets it on the new tables.
IN_USE = ("monitors", "settings", "readings", "tallies", "verdicts", "incidents", "findings")
FIGURES = ("value", "se", "ci_lower", "ci_upper")
PANELS_A_BLOCK = 256
EXACT: dict[str, Any] = dict.fromkeys(("mysql_collate", "mariadb_collate"), "utf8mb4_bin")
RIGHTS = sa.text(
    "SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC'"
    " ELSE CAST(CAST(grantee AS regrole) AS text) END, privilege_type"
    " FROM pg_class, aclexplode(COALESCE(relacl, acldefault('r', relowner)))"
    " WHERE oid = CAST(:name AS regclass)"
)
VIEWS_ON = sa.text(
    "SELECT DISTINCT CAST(CAST(ev_class AS regclass) AS text) FROM pg_rewrite"
    " JOIN pg_depend ON objid = pg_rewrite.oid WHERE refobjid = CAST(:name AS regclass)"
)
Z_95 = 1.959963984540054


def upgrade() -> None:
    try_a_view()
    present = names_in_store()
    shared = set.intersection(*(rights_on(f"calibration_{name}") for name in IN_USE))
    change_tables()
    number_metrics()
    replace_metric_tables()
    if revision == FORMAT:
        create_views(op.get_bind())
    for added in names_in_store() - present:
        grant(shared, added)
    histories = {}
    for row in rows("settings", "monitor", "fingerprint", "data_fingerprint", "settings"):
        name_history(row)
        histories[row.monitor, row.data_fingerprint] = row.settings
    series: dict[tuple[str, str], str | None] = {}
    for (monitor, data_fingerprint), settings in histories.items():
        for name in split_readings(settings, monitor=monitor, data_fingerprint=data_fingerprint):
            cut_by = [column for column in settings["segments"] if is_cut_by(name, column)]
            series[monitor, name] = max(cut_by, key=len, default=None)
    for (monitor, name), column in series.items():
        values = {"monitor": monitor, "segment": name, "slice": name, "slice_column": column}
        op.execute(table("series", *values).insert().values(values))
    identify_incidents()


def try_a_view() -> None:
    """On MySQL, a right that is found missing later would leave a store that no release can use."""
    if op.get_bind().dialect.name in ("mysql", "mariadb"):
        op.execute("CREATE OR REPLACE VIEW calibration_trial AS SELECT 1")
        op.execute("DROP VIEW calibration_trial")


def names_in_store() -> set[str]:
    inspector = sa.inspect(op.get_bind())
    names = (*inspector.get_table_names(), *inspector.get_view_names())
    return {name for name in names if name.startswith("calibration_")}


def rights_on(name: str) -> set[tuple[str, str]]:
    """Each role and right. Only PostgreSQL ties them to a table itself, and not to its name."""
    if op.get_bind().dialect.name != "postgresql":
        return set()
    return {(role, right) for role, right in op.get_bind().execute(RIGHTS, {"name": name})}


def grant(rights: set[tuple[str, str]], name: str) -> None:
    for role, right in rights - rights_on(name):
        op.execute(sa.text(f"GRANT {right} ON {name} TO {role}".replace(":", r"\:")))


def change_tables() -> None:
    create(
        "decisions",
        sa.Column("sequence", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.String(20), nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("reason", PROSE, nullable=False),
        sa.Column("actor", PROSE),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("recorded_at", MOMENT, nullable=False),
        sa.Column("incident", sa.String(16)),
    )
    create(
        "series",
        sa.Column("segment", sa.String(200), primary_key=True),
        *(sa.Column(name, PROSE) for name in ("model", "target", "slice", "slice_column")),
        sa.Column("is_challenger", sa.Boolean),
    )
    create(
        "days",
        sa.Column("data_fingerprint", sa.String(16), primary_key=True),
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("counts", sa.JSON, nullable=False),
        sa.Column(
            "cells",
            sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb"),
            nullable=False,
        ),
    )
    create(
        "recent",
        sa.Column("data_fingerprint", sa.String(16), primary_key=True),
        sa.Column("memory", sa.JSON, nullable=False),
        sa.Column("summary", sa.JSON(none_as_null=True)),
    )
    create("bins", *span_key(), sa.Column("bins", sa.JSON, nullable=False))
    create(
        "binned_tallies",
        *span_key(),
        sa.Column("segment", sa.String(200), primary_key=True),
        sa.Column("cut_by", sa.String(16), primary_key=True),
        sa.Column("revisions", sa.String(16), nullable=False),
        sa.Column(
            "cells",
            sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb"),
            nullable=False,
        ),
        sa.Column("cell_columns", sa.JSON, nullable=False),
    )
    create(
        "metric_labels",
        sa.Column("label", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("place", sa.Integer, nullable=False),
        sa.Column("metric", sa.String(50), nullable=False),
        sa.Column("reason", PROSE),
    )
    create_table(
        "panel_blocks",
        sa.Column("block", sa.Integer, sa.Identity(), primary_key=True),
        sa.Column("monitor", sa.String(100), nullable=False),
    )
    create_table(
        "estimates",
        sa.Column("panel_number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("label", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Double) for name in FIGURES),
        sqlite_with_rowid=False,
    )
    for name, columns in NEW_COLUMNS.items():
        present = sa.inspect(op.get_bind()).get_columns(f"calibration_{name}")
        for column, holds in columns.items():
            if column not in [each["name"] for each in present]:
                op.add_column(f"calibration_{name}", sa.Column(column, holds))


def span_key() -> list[sa.Column[Any]]:
    days = (sa.Column(name, sa.Date, primary_key=True) for name in ("span_start", "span_end"))
    return [sa.Column("data_fingerprint", sa.String(16), primary_key=True), *days]


def create(name: str, *columns: sa.Column[Any]) -> None:
    create_table(name, sa.Column("monitor", sa.String(100), primary_key=True), *columns)


def create_table(name: str, *columns: sa.Column[Any], **options: Any) -> None:
    if not sa.inspect(op.get_bind()).has_table(f"calibration_{name}"):
        op.create_table(f"calibration_{name}", *columns, **EXACT, **options)


def name_history(row: Any) -> None:
    """Segments, features and thresholds no longer tell one history from another."""
    settings = {**row.settings, "outcomes": {**row.settings["outcomes"], "delay": None}}
    if span := settings["reference"]:
        settings["reference"] = {"start": span["from"], "before": span["before"]}
    values = {}
    for name, defaults in (("read_by", READ_BY), ("judged_by", JUDGED_BY)):
        shaping = without_defaults({key: settings[key] for key in defaults}, defaults)
        values[name] = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:16]
    own = {"monitor": row.monitor, "fingerprint": row.fingerprint}
    last = max((run.started_at for run in rows("runs", "started_at", **own)), default=None)
    update("settings", own, **values, last_run_at=last)


def without_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    kept = {
        key: without_defaults(value, defaults.get(key, {})) if isinstance(value, dict) else value
        for key, value in given.items()
    }
    return {key: value for key, value in kept.items() if value not in (None, {}, defaults.get(key))}


def split_readings(settings: dict[str, Any], **own: str) -> set[str]:
    """Give each series its part of each window's signature. Returns the names of the series."""
    is_binary = settings["kind"] == "binary"
    thresholds = sorted(set(settings["decision_thresholds"])) if is_binary else []
    asked = {key: settings[key] for key in ("segments", "features")} | {"thresholds": thresholds}
    columns = ["day", "prediction", "rows", "total", *([] if is_binary else ["xx", "xy", "yy"])]
    update("tallies", own, cell_columns=columns, is_current=False)
    names: set[str] = set()
    wanted = ("window_start", "revision", "is_current", "profile", "signature")
    for row in rows("readings", *wanted, **own):
        missing = {name: counts[1] for name, counts in row.profile["segments"].items()}
        missing["all"] = row.profile["no_outcome"]
        sums = iter(row.signature)
        signature = {
            name: [*(next(sums) for _ in range(SUMS_OF_A_SEGMENT)), missing[name], *thresholds]
            for name in sorted(missing)
        }
        revision = {**own, "window_start": row.window_start, "revision": row.revision}
        # A label may be stray text from an outcome, so only a digest is kept.
        labels = [hashlib.sha256(each.encode()).hexdigest()[:8] for each in row.profile["labels"]]
        profile = {**row.profile, "labels": labels}
        profile["is_voided"] = len(labels) > 1 or any(profile[fault] for fault in BAD_ROWS)
        update("readings", revision, signature=signature, asked=asked, profile=profile)
        if row.is_current:
            update("tallies", revision, is_current=True)
        names |= missing.keys()
    return names


def is_cut_by(name: str, column: str) -> bool:
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in column.lstrip())
    return name.startswith(f"{printable}="[:189])


def identify_incidents() -> None:
    found_at: dict[tuple[str, str, str], Any] = {}
    announced: dict[tuple[str, str], str] = {}
    findings = rows("findings", "monitor", "sequence", "topic", "event", "details", "found_at")
    for row in sorted(findings, key=lambda each: each.sequence):
        if row.event == "opened":
            told = row.monitor, row.topic, row.details["opened"]
            found_at[told] = min(row.found_at, found_at.get(told, row.found_at))
            announced[row.monitor, row.topic] = incident_id(*told)
        # An ending takes its opening's id, by which a page is resolved.
        if given := announced.get((row.monitor, row.topic)):
            own = {"monitor": row.monitor, "sequence": row.sequence}
            update("findings", own, details={**row.details, "id": given})
    key = ("monitor", "fingerprint", "segment", "kind", "indicator", "opened")
    for row in rows("incidents", *key, "details"):
        topic = f"{row.indicator if row.indicator.startswith('limit:') else row.kind} {row.segment}"
        when = found_at.get((row.monitor, topic, str(row.opened)))
        update(
            "incidents",
            {name: getattr(row, name) for name in key},
            id=incident_id(row.monitor, topic, row.opened),
            found_at=when,
            # What was found and told stays as it was. An open one gets its cause with a new window.
            details={**row.details, "cause": None},
        )


def incident_id(monitor: str, topic: str, opened: object) -> str:
    return hashlib.sha256(f"{monitor} {topic} {opened} 0".encode()).hexdigest()[:8]


def number_metrics() -> None:
    """Give each panel a number, and store its metrics under that, with those at its thresholds."""
    labels: dict[str, dict[tuple[Any, ...], int]] = {}
    # After a migration that was cut short, the old release may have stored more panels.
    columns = ("monitor", "label", "place", "metric", "reason")
    earlier = {tuple(row) for row in rows("metric_labels", *columns)}
    for monitor, label, *meaning in earlier:
        labels.setdefault(monitor, {})[tuple(meaning)] = label
    for panels, key in PANEL_KEYS.items():
        places = rows(panels, "monitor", *key, panel_number=None)
        for place in dict.fromkeys(places):
            own, numbers = place._asdict(), panel_numbers(place.monitor)
            known, estimates = labels.setdefault(place.monitor, {}), []
            for row, number in zip(rows(panels, "segment", "panel", **own), numbers, strict=False):
                panel = json.loads(zlib.decompress(row.panel))
                parts = ("value", "se", "lower", "upper", "reason")
                metrics = {k: tuple(map(each.get, parts)) for k, each in panel["metrics"].items()}
                metrics.update(threshold_metrics(panel))
                for order, (name, (*figures, reason)) in enumerate(metrics.items()):
                    label = known.setdefault((order, name, reason), len(known))
                    estimates.append((number, label, *figures))
                update(panels, {**own, "segment": row.segment}, panel_number=number)
            insert("estimates", ("panel_number", "label", *FIGURES), estimates)
    for monitor, known in labels.items():
        named = [(monitor, label, *meaning) for meaning, label in known.items()]
        insert("metric_labels", columns, [each for each in named if each not in earlier])


def panel_numbers(monitor: str) -> Iterator[int]:
    """No other process writes during a migration, so the highest block is the new one."""
    blocks = table("panel_blocks", "block", "monitor")
    while True:
        insert("panel_blocks", ("monitor",), [(monitor,)])
        first = op.get_bind().scalar(sa.select(sa.func.max(blocks.c.block))) * PANELS_A_BLOCK
        yield from range(first, first + PANELS_A_BLOCK)


def replace_metric_tables() -> None:
    """By views with the same names and columns."""
    connection = op.get_bind()
    inspector = sa.inspect(connection)
    present, views = inspector.get_table_names(), inspector.get_view_names()
    for panels, name in METRICS_OF.items():
        rights = rights_on(name)
        if name in present:
            if connection.dialect.name == "postgresql":
                refuse_users_views(name)
            op.drop_table(name)
        if name not in views:
            op.execute(f"CREATE VIEW {name} AS {metrics_of(panels)}")
        grant(rights, name)


def metrics_of(panels: str) -> str:
    """A row for each metric of each panel."""
    columns = [f"p.{name}" for name in ("monitor", *PANEL_KEYS[panels], "segment")]
    columns += ["l.metric", *(["p.is_current"] if panels == "tallies" else [])]
    columns += [*(f"e.{name}" for name in FIGURES), "l.reason"]
    return (
        f"SELECT {', '.join(f'{column} AS {column[2:]}' for column in columns)}"
        f" FROM calibration_{panels} p"
        " JOIN calibration_estimates e ON e.panel_number = p.panel_number"
        " JOIN calibration_metric_labels l ON l.monitor = p.monitor AND l.label = e.label"
    )


def refuse_users_views(name: str) -> None:
    if views := op.get_bind().scalars(VIEWS_ON, {"name": name}).all():
        raise InputError(
            f"store: this release turns the table {name} into a view with the same columns, and "
            f"these views depend on it: {', '.join(views)}. Nothing was changed. Drop them, run "
            "this command again, and then create them as they were."
        )


def threshold_metrics(panel: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    counts, size, events = panel["tables"].get("thresholds", {}), panel["rows"], panel["events"]
    columns = (counts.get(key, ()) for key in ("threshold", "flagged", "true_positives"))
    for threshold, flagged, hits in zip(*columns, strict=True):
        at, odds = f"_at_{np.format_float_positional(threshold, 12)}", threshold / (1 - threshold)
        wrong = flagged - hits
        yield f"share_flagged{at}", share(flagged, size, "there are no rows")
        yield f"sensitivity{at}", share(hits, events, "there are no events")
        yield (
            f"specificity{at}",
            share(size - events - wrong, size - events, "there are only events"),
        )
        yield f"ppv{at}", share(hits, flagged, "nobody is flagged")
        gain = (hits - wrong * odds) / size
        se = sqrt(max((hits + wrong * odds**2) / size - gain**2, 0) / size)
        spread = (se, gain - Z_95 * se, gain + Z_95 * se) if se else (None, None, None)
        yield f"net_benefit{at}", (gain, *spread, None)


def share(part: float, whole: float, if_none: str) -> tuple[Any, ...]:
    """With Wilson's interval."""
    if not whole:
        return None, None, None, None, if_none
    variance = part * (whole - part) / whole
    centre, half = part + Z_95**2 / 2, Z_95 * sqrt(variance + Z_95**2 / 4)
    lower, upper = ((centre + side * half) / (whole + Z_95**2) for side in (-1, 1))
    return part / whole, sqrt(variance) / whole or None, max(lower, 0), min(upper, 1), None


def table(name: str, *columns: str) -> sa.TableClause:
    typed = (sa.column(each, sa.JSON if each in JSON_COLUMNS else None) for each in columns)
    return sa.table(f"calibration_{name}", *typed)


def rows(name: str, *columns: str, **where: Any) -> list[Any]:
    source = table(name, *{*columns, *where})
    query = sa.select(*(source.c[each] for each in columns))
    return list(op.get_bind().execute(query.where(*(source.c[k] == v for k, v in where.items()))))


def insert(name: str, columns: Sequence[str], values: Sequence[Sequence[Any]]) -> None:
    if named := [dict(zip(columns, row, strict=True)) for row in values]:
        op.get_bind().execute(table(name, *columns).insert(), named)


def update(name: str, where: dict[str, Any], **values: Any) -> None:
    target = table(name, *where, *values)
    op.execute(target.update().where(*(target.c[k] == v for k, v in where.items())).values(values))
