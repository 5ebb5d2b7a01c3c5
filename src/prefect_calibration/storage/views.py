"""Views of the present results. docs/store.md describes them.

They follow the tables and the families, so only the newest migration creates them.
"""

from typing import Any

import sqlalchemy as sa

from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.stability import PSI
from prefect_calibration.storage import tables


def create_views(connection: sa.Connection) -> None:
    present = sa.inspect(connection).get_view_names()
    for name, query in {"results": _results(), "open_incidents": _open_incidents()}.items():
        if f"calibration_{name}" not in present:
            sql = query.compile(connection, compile_kwargs={"literal_binds": True})
            connection.exec_driver_sql(f"CREATE VIEW calibration_{name} AS {sql}")


def _results() -> "sa.Select[*tuple[Any, ...]]":
    monitor, verdict, tally = tables.monitors.c, tables.verdicts.c, tables.tallies.c
    label, estimate = tables.metric_labels.c, tables.estimates.c
    corrected, series = tables.corrected_panels.c, tables.series.c
    names = dict.fromkeys(name for family in FAMILIES.values() for name in family.headline_metrics)
    is_corrected = corrected.panel_number.is_not(None)
    is_shown = (tally.row_count >= LEAST_GROUP) & ~_has_few_events()
    figures = [
        sa.func.max(sa.case(((label.metric == name) & is_shown, estimate[part]))).label(
            name + suffix
        )
        for name in names
        for suffix, part in (("", "value"), ("_lower", "ci_lower"), ("_upper", "ci_upper"))
    ]
    keys = [verdict.monitor, verdict.window_start, verdict.window_end, verdict.segment]
    keys += [series.model, series.target, series.slice_column, verdict.status]
    counts = [
        sa.func.max(sa.case((is_small, sa.null()), else_=count)).label(count.name)
        for count, is_small in (
            (tally.row_count, _is_small(tally.row_count)),
            (tally.events, _is_small(tally.row_count) | _has_few_events()),
            (tally.missing_outcomes, _is_small(tally.missing_outcomes)),
        )
    ]
    flag = sa.func.max(sa.case((is_corrected, 1), else_=0)).label("is_corrected")
    # It rests on the reference, so it is kept with the verdict. It needs no outcomes.
    figures.append(sa.func.max(verdict.details[PSI].as_numeric(16, 12)).label(PSI))
    window = verdict.window_start
    is_own = _same(corrected, verdict, "monitor", "fingerprint", "window_start", "segment")
    is_headline = _same(label, verdict, "monitor") & label.metric.in_(list(names))
    is_judged = estimate.panel_number == sa.func.coalesce(
        corrected.panel_number, tally.panel_number
    )
    return (
        sa.select(*(key.label(key.name) for key in keys), *counts, flag, *figures)
        .join_from(tables.monitors, tables.verdicts, _same(monitor, verdict, *_HISTORY))
        .outerjoin(tables.series, _same(series, verdict, "monitor", "segment"))
        .outerjoin(tables.tallies, _current(tally, verdict, window))
        .outerjoin(tables.corrected_panels, is_own)
        .outerjoin(tables.metric_labels, is_headline & label.reason.is_(None))
        .outerjoin(tables.estimates, is_judged & _same(label, estimate, "label"))
        .group_by(*keys)
    )


def _open_incidents() -> "sa.Select[*tuple[Any, ...]]":
    incident, tally = tables.incidents.c, tables.tallies.c
    names = ("monitor", "id", "segment", "kind", "indicator", "opened", "since", "found_at")
    is_small = _is_small(tally.row_count + tally.missing_outcomes)
    decision, later = tables.decisions.c, tables.decisions.alias("later").c
    is_superseded = sa.exists().where(
        _same(later, decision, "monitor", "incident"),
        later.sequence > decision.sequence,
        later.kind.in_(["acknowledged", "raised"]),
    )
    is_owned = sa.and_(
        decision.monitor == incident.monitor,
        decision.incident == incident.id,
        decision.kind == "acknowledged",
        ~is_superseded.correlate(tables.decisions),
    )
    return (
        sa.select(
            *(incident[name].label(name) for name in names),
            sa.case((is_small, sa.null()), else_=incident.summary).label("summary"),
            decision.actor.label("acknowledged_by"),
            decision.recorded_at.label("acknowledged_at"),
            decision.reason.label("acknowledged_note"),
        )
        .join_from(tables.monitors, tables.incidents, _same(tables.monitors.c, incident, *_HISTORY))
        .outerjoin(tables.tallies, _current(tally, incident, incident.opened))
        .outerjoin(tables.decisions, is_owned)
        .where(incident.closed.is_(None))
    )


_HISTORY = ("monitor", "fingerprint")


def _same(one: Any, other: Any, *names: str) -> sa.ColumnElement[bool]:
    return sa.and_(*(one[name] == other[name] for name in names))


def _current(read: Any, judged: Any, start: Any) -> sa.ColumnElement[bool]:
    """The latest revision of what was judged."""
    return sa.and_(
        _same(read, tables.monitors.c, "monitor", "data_fingerprint"),
        read.window_start == start,
        read.segment == judged.segment,
        read.is_current,
    )


def _is_small(count: Any) -> Any:
    return count.between(1, LEAST_GROUP - 1)


def _has_few_events() -> Any:
    tally = tables.tallies.c
    is_few = _is_small(tally.events) | _is_small(tally.row_count - tally.events)
    return tally.events.is_not(None) & is_few
