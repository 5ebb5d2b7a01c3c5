"""Stops a run if the settings do not say which of an id's scores its outcomes belong to."""

from collections.abc import Sequence
from datetime import date

import sqlalchemy as sa

from prefect_calibration.core.series import OVERALL
from prefect_calibration.core.window_data import WindowData
from prefect_calibration.core.windows import Window
from prefect_calibration.errors import InputError
from prefect_calibration.sources.aggregate import Aggregate, numbered_columns
from prefect_calibration.sources.layout import SourceTable, outcome_ids
from prefect_calibration.sources.outcomes import (
    MILLISECONDS_PER_DAY,
    OutcomeJoin,
    all_equal,
    join_keys,
    may_be_within,
    scored_ids,
)
from prefect_calibration.sources.rows import RowQuery

_MIN_CASES, _MIN_SHARE = 3, 0.01
"""The number and the share of ambiguous cases from which a run stops. Fewer cannot bias it much."""
_MIN_RESCORED_SHARE = 0.25
"""The share of long-lived ids above which they are not just a few long hospital stays."""
_SHORTEST_TERM_DAYS = 28
"""The time between two scores of a policy from which the second may be for a renewal."""


def require_unambiguous_outcomes(
    connection: sa.Connection, rows: RowQuery, batch: Sequence[WindowData]
) -> None:
    """Raise an `InputError` if ids in these consecutive windows have outcomes of unclear ownership.

    That is so if policies are renewed but their events cannot be given to one term, or if events
    recur but `outcomes.recurrent` is not set.
    """
    monitor, table = rows.monitor, rows.layout.outcomes
    span = Window(batch[0].window.start, batch[-1].window.end)
    has_unique_ids = rows.layout.predictions.ids_are_unique
    if table is None or monitor.family.has_classes or (monitor.sums_outcomes and has_unique_ids):
        return
    if not any(data.row_counts.usable or data.row_counts.after_event for data in batch):
        return
    if monitor.sums_outcomes:
        _require_terms(connection, rows, span)
    elif monitor.outcomes.recurrent is None and not monitor.outcomes.time:
        _require_one_occasion(connection, rows, span)
    elif monitor.outcomes.recurrent is None and any(data.row_counts.after_event for data in batch):
        recurring = _count_scores_between_events(connection, rows, table, span)
        if _is_material(recurring, sum(data.tallies[OVERALL].events.sum() for data in batch)):
            raise InputError(
                f"outcomes.recurrent: {recurring:,} predictions from {span.start} on were made "
                "between two events of the same id. Set it to true if the event can happen again, "
                "as after an account recovers from a default. Set it to false to leave out every "
                "score that follows an id's first event."
            )


def _is_material(cases: float, total: float) -> bool:
    return cases >= max(_MIN_CASES, _MIN_SHARE * total)


def _require_terms(connection: sa.Connection, rows: RowQuery, span: Window) -> None:
    """Raise an error if a rate model's ids repeat, and their claims cannot be given to a term."""
    monitor = rows.monitor
    ids, repeated, simultaneous, spread = _count_repeated_ids(connection, rows, span)
    if monitor.predictions.repeats != "all":
        if _is_material(spread, ids) and not monitor.outcomes.within:
            raise InputError(
                f"predictions.repeats: {spread:,} of {ids:,} ids are scored again after "
                f"{_SHORTEST_TERM_DAYS} days or more, and one score would be charged with the "
                "outcomes of them all. If these are renewals, set repeats to all and set "
                "outcomes.time. If one term is scored several times, set outcomes.time, and set "
                "outcomes.within to the length of a term."
            )
    elif _is_material(repeated, ids) and not monitor.outcomes.time:
        raise InputError(
            f"outcomes.time: {repeated:,} of {ids:,} ids are scored more than once, as a policy is "
            "at each renewal, and every score would be charged with all of the id's outcomes. Name "
            "the column that dates each outcome, or add the term's column to the id."
        )
    elif _is_material(simultaneous, ids):
        raise InputError(
            f"predictions.id: {simultaneous:,} of {ids:,} ids have several scores at the same "
            "time, and each would be charged with the same outcomes. Add the column that tells "
            "them apart to the id, or add them up in a query."
        )


def _require_one_occasion(connection: sa.Connection, rows: RowQuery, span: Window) -> None:
    """Raise an error if many ids are scored for months, and their events have no time."""
    monitor = rows.monitor
    if monitor.predictions.repeats != "all" or monitor.outcomes.missing != "no_event":
        return
    ids, _, _, spread = _count_repeated_ids(connection, rows, span)
    if spread >= max(_MIN_CASES, _MIN_RESCORED_SHARE * ids):
        raise InputError(
            f"outcomes.time: {spread:,} of {ids:,} ids are scored again after "
            f"{_SHORTEST_TERM_DAYS} days or more, and an id's event would count for all of its "
            "scores. If each score is for its own period, set outcomes.time and outcomes.within. "
            "If all of an id's scores predict the same event, set outcomes.recurrent to false."
        )


def require_event_ids(connection: sa.Connection, rows: RowQuery, since: date | None) -> None:
    """Raise an `InputError` if a table of events has rows without an id.

    Such events match no prediction, so their predictions would count as having had no event.

    Args:
        since: The day before which an earlier run has checked the events, if any.
    """
    monitor, table = rows.monitor, rows.layout.outcomes
    if table is None or monitor.outcomes.missing != "no_event":
        return
    alias = table.new_alias()
    has_no_id = sa.or_(*(table.column(alias, name).sql.is_(None) for name in outcome_ids(monitor)))
    query = sa.select(sa.func.count(sa.case((has_no_id, 1))), sa.func.count()).select_from(alias)
    if since and monitor.outcomes.time:
        time = table.column(alias, monitor.outcomes.time)
        query = query.where(may_be_within(rows.dialect, time, since))
    without_id, total = connection.execute(query).one()
    if _is_material(without_id, total):
        raise InputError(
            f"outcomes.id: {without_id:,} of {total:,} outcome rows have no id, so their "
            "predictions would count as having had no event. Fill in the ids. If these rows belong "
            "to no prediction, leave them out in outcomes.query."
        )


def _count_repeated_ids(connection: sa.Connection, rows: RowQuery, span: Window) -> list[int]:
    """Count the ids scored in `span`, and three kinds of repeated id among them.

    The three kinds are the ids with several scores, those with several at the same time, and those
    whose scores are at least `_SHORTEST_TERM_DAYS` apart.
    """
    monitor, dialect, table = rows.monitor, rows.dialect, rows.layout.predictions
    alias, types = table.new_alias(), table.column_types(monitor.predictions.id)
    keys = join_keys(dialect, [table.column(alias, n) for n in monitor.predictions.id], types)
    ids_in_span = scored_ids(monitor, dialect, table, span, types)
    time = dialect.epoch_milliseconds(table.column(alias, monitor.predictions.time))
    id_columns = numbered_columns("key", keys)
    scores = Aggregate(dialect, alias.join(ids_in_span, all_equal(keys, list(ids_in_span.c))))
    scores = scores.select({**id_columns, "scored_at": time}, time.is_not(None))
    at = scores.c.scored_at
    sums = {
        "scores": sa.func.count(),
        "times": sa.func.count(at.distinct()),
        "spread": sa.func.max(at) - sa.func.min(at),
    }
    per_id = scores.group([], sums, by=[*id_columns])
    c, shortest_term = per_id.c, float(_SHORTEST_TERM_DAYS * MILLISECONDS_PER_DAY)
    conditions = c.scores > 0, c.scores > 1, c.scores > c.times, c.spread >= shortest_term
    counts = (sa.func.count(sa.case((condition, 1))) for condition in conditions)
    (row,) = per_id.group([], numbered_columns("count", counts)).fetch_rows(connection)
    return [int(count) for count in row]


def _count_scores_between_events(
    connection: sa.Connection, rows: RowQuery, table: SourceTable, span: Window
) -> int:
    """Count the predictions in `span` that come after one event of their id and before another."""
    monitor, dialect, predictions = rows.monitor, rows.dialect, rows.layout.predictions
    join, alias = OutcomeJoin(monitor, dialect, rows.layout), table.new_alias()
    id_columns = numbered_columns("key", join.outcome_keys(table, alias))
    happened = join.outcome_columns(table, alias)["event_end"]
    events = Aggregate(dialect, alias).select({**id_columns, "happened": happened})
    ends = {"earliest": sa.func.min(events.c.happened), "latest": sa.func.max(events.c.happened)}
    per_id = events.group([*id_columns], ends)
    scores = predictions.new_alias()
    ids = [predictions.column(scores, name) for name in monitor.predictions.id]
    keys = join_keys(dialect, ids, table.column_types(outcome_ids(monitor)))
    time = predictions.column(scores, monitor.predictions.time)
    query = (
        sa.select(sa.func.count())
        .select_from(scores.join(per_id.table, all_equal(keys, [per_id.c[k] for k in id_columns])))
        .where(per_id.c.earliest < per_id.c.latest, dialect.during(time, span.start, span.end))
        .where(join.milliseconds(time).between(per_id.c.earliest + 1, per_id.c.latest))
    )
    return int(connection.scalar(query) or 0)
