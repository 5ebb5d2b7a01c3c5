"""Joins each prediction to its outcome by id, and works out when and why its follow-up ended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from math import ceil
from typing import NamedTuple

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.dialects.standard import (
    EARLIEST_VALID_DAY,
    EARLIEST_VALID_MILLISECOND,
    NUMERIC_TYPES,
    TIME_ZONE_MARGIN,
    Arrays,
    ColumnType,
    Dialect,
    Expression,
    Query,
    QueryRunner,
    TypedColumn,
    as_double,
    double_literal,
)
from prefect_calibration.sources import values
from prefect_calibration.sources.layout import Layout, SourceTable, outcome_ids
from prefect_calibration.stats.censoring import Flags

MILLISECONDS_PER_DAY = 86_400_000
"""The number of milliseconds in a day."""
EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
"""The date ordinal of the day from which SQL counts days and milliseconds."""
UNDATED = Window(date.min, date.min)
"""The empty span, which selects the predictions that have no valid time."""
MAX_TIME_AHEAD = timedelta(days=366)
"""The furthest into the future that a time can be and still count as valid."""
UNKNOWN_TIME = 1e18
"""The placeholder time for a competing event whose real time is missing."""
MAX_FOLLOW_UP_INTERVALS = 32
"""The maximum number of intervals that follow-up is cut into when a window is read on a grid."""
Expressions = dict[str, Expression]
_EVENT_TIME_COLUMNS = ("event_day", "seen_day", "event_time", "event_end", "competing_time")


def join_keys(
    dialect: Dialect, ids: Sequence[TypedColumn], other_types: Sequence[ColumnType]
) -> list[Expression]:
    """Return SQL for the id columns, converted so that they can be joined to another table's ids.

    `other_types` holds the types of the other table's id columns, in the same order as `ids`.
    """
    keys = []
    for column, other_type in zip(ids, other_types, strict=True):
        types = {column.column_type, other_type}
        if column.column_type == "mixed" or (
            column.column_type == "text" and other_type in {*NUMERIC_TYPES, "mixed"}
        ):
            keys.append(dialect.as_exact_integer(column))
        elif len(types) == 2 and "text" in types and not types & {*NUMERIC_TYPES, "mixed"}:
            keys.append(values.label(dialect, column))
        else:
            keys.append(column.sql)
    return keys


def is_scored_in(dialect: Dialect, time: TypedColumn, span: Window) -> Expression:
    """Return SQL that is true for a prediction whose time is in `span`, which may be `UNDATED`."""
    if span != UNDATED:
        return dialect.during(time, span.start, span.end)
    is_dated = dialect.during(time, EARLIEST_VALID_DAY, date.today() + MAX_TIME_AHEAD)
    return sa.case((is_dated, 0), else_=1) == 1


def may_be_within(
    dialect: Dialect, time: TypedColumn, start: date, end: date | None = None
) -> Expression:
    """Return SQL that leaves out only the rows whose valid time is well outside a range of days.

    It lets a warehouse skip partitions. Times that are stored as text are all kept.
    """
    if time.column_type == "text":
        return sa.true()
    is_near: Expression = time.sql >= dialect.day_start(start - TIME_ZONE_MARGIN, time.column_type)
    if end:
        is_near &= time.sql < dialect.day_start(end + TIME_ZONE_MARGIN, time.column_type)
    earliest = dialect.day_start(EARLIEST_VALID_DAY + TIME_ZONE_MARGIN, time.column_type)
    return sa.or_(is_near, time.sql.is_(None), time.sql < earliest)


def scored_ids(
    monitor: Monitor,
    dialect: Dialect,
    predictions: SourceTable,
    span: Window,
    other_types: Sequence[ColumnType],
) -> sa.Subquery:
    """Return a subquery of the distinct ids that have a prediction in `span`.

    The ids are converted so that they can be joined to id columns of the types `other_types`.
    """
    alias, settings = predictions.new_alias(), monitor.predictions
    keys = join_keys(
        dialect, [predictions.column(alias, name) for name in settings.id], other_types
    )
    is_in_span = is_scored_in(dialect, predictions.column(alias, settings.time), span)
    return sa.select(*label_keys(keys)).where(is_in_span).distinct().subquery()


def label_keys(keys: Sequence[Expression]) -> list[sa.Label[object]]:
    """Label the join keys `key_0`, `key_1` and so on."""
    return [key.label(f"key_{i}") for i, key in enumerate(keys)]


def all_equal(keys: Sequence[Expression], others: Sequence[Expression]) -> Expression:
    """Return SQL that is true if each key equals the corresponding expression in `others`."""
    return sa.and_(*(key == other for key, other in zip(keys, others, strict=True)))


def with_unique_ids_checked(
    run_queries: QueryRunner,
    monitor: Monitor,
    dialect: Dialect,
    layout: Layout,
    has_one_score_per_id: bool,
) -> Layout:
    """Scan whole tables for repeated ids, and return `layout` with the results recorded.

    If a table's ids are known to be unique, later reads can skip the work of removing repeats. A
    table is skipped if its scan would not make those reads faster. The result can become out of
    date as soon as rows are added.

    Args:
        has_one_score_per_id: Whether the settings allow only one score of each id to be used. If
            not, repeats do not matter, and the predictions table is not scanned.
    """
    predictions, outcomes, queries = layout.predictions, layout.outcomes, {}
    needs_check = has_one_score_per_id and not predictions.ids_are_verified
    if needs_check and (predictions.ids_are_unique or dialect.joins_without_index):
        queries["predictions"] = _repeated_id_query(dialect, predictions, monitor.predictions.id)
    if outcomes and not outcomes.ids_are_unique and dialect.joins_without_index:
        queries["outcomes"] = _repeated_id_query(dialect, outcomes, outcome_ids(monitor))
    results = zip(queries, run_queries([*queries.values()]), strict=True)
    return replace(
        layout,
        **{
            section: _mark_checked(getattr(layout, section), repeats)
            for section, repeats in results
        },
    )


def with_key_checked(
    connection: sa.Connection, monitor: Monitor, dialect: Dialect, layout: Layout, span: Window
) -> Layout:
    """Check the ids scored in `span` for repeats, if the predictions table claims unique ids.

    A declared unique key may not hold, for example if its index is corrupt. No query is run if the
    key has already been verified.

    Returns:
        The layout, with `ids_are_unique` set to False for the predictions table if an id repeats.
    """
    table, names = layout.predictions, monitor.predictions.id
    if table.ids_are_verified or not table.ids_are_unique:
        return layout
    ids_in_span = scored_ids(monitor, dialect, table, span, table.column_types(names))
    repeats = connection.execute(_repeated_id_query(dialect, table, names, ids_in_span)).all()
    return replace(layout, predictions=_mark_checked(table, repeats))


def _mark_checked(table: SourceTable, repeats: Sequence[object]) -> SourceTable:
    """Return a copy of `table` that records the result of a search for repeated ids.

    `repeats` holds the rows that the search returned. If there are none, the ids are unique.
    """
    return replace(table, ids_are_unique=not repeats, ids_are_verified=True)


def _repeated_id_query(
    dialect: Dialect, table: SourceTable, names: Sequence[str], among: sa.Subquery | None = None
) -> Query:
    """Build a query that returns a row if any id occurs more than once in the table.

    Args:
        names: The names of the id columns.
        among: The ids to check. The default is all ids.
    """
    alias = table.new_alias()
    keys = join_keys(
        dialect, [table.column(alias, name) for name in names], table.column_types(names)
    )
    id_query = sa.select(*label_keys(keys)).where(*(key.is_not(None) for key in keys))
    if among is not None:
        id_query = id_query.where(sa.tuple_(*keys).in_(sa.select(among)))
    ids, count = id_query.subquery(), sa.func.count()
    if table.column_types(names) == ["integer"]:
        # For integers, COUNT(DISTINCT) sorts the ids, which is several times faster than grouping
        # them.
        extra = sa.select((count - sa.func.count(ids.c[0].distinct())).label("extra")).subquery()
        return sa.select(extra).where(extra.c.extra > 0)
    return sa.select(count).select_from(ids).group_by(*ids.c).having(count > 1).limit(1)


class EndOfFollowUp(NamedTuple):
    """Holds the SQL expressions that say how and when each row's follow-up ended.

    Attributes:
        outcome: The outcome at the horizon, which is 0 after censoring or a competing event.
        ended: The milliseconds from the prediction to the end of follow-up, capped at the horizon.
        censored: The flag that is 1 if the row was censored before the horizon, and otherwise 0.
        bad_row_conditions: The conditions under which the row is bad, by the name of the reason.
    """

    outcome: Expression
    ended: Expression
    censored: Expression
    bad_row_conditions: dict[str, Expression]


def time_of_day(milliseconds: Expression) -> Expression:
    """Return SQL for the milliseconds since midnight, given a time in milliseconds since 1970."""
    return sa.cast(milliseconds, sa.BigInteger) % MILLISECONDS_PER_DAY


def end_of_date(milliseconds: Expression) -> Expression:
    """Return SQL for the latest moment that a recorded time can stand for.

    A time of exactly midnight is taken to be a date, so it stands for any time on that day.
    """
    is_date = time_of_day(milliseconds) == 0
    return milliseconds + sa.case((is_date, MILLISECONDS_PER_DAY - 1), else_=0)


def end_of_follow_up(
    dialect: Dialect, rows: sa.Subquery, outcome: Expression, within: timedelta
) -> EndOfFollowUp:
    """Return SQL for when each row's follow-up ended, and whether the row was censored.

    Follow-up ends at the event or at a competing event, whichever comes first. If there is neither,
    it ends at the last contact, which is the time in the column that `outcomes.followed_until`
    names.

    Args:
        outcome: The outcome at the horizon, ignoring censoring and competing events.
        within: The horizon, which is how long after a prediction an event still counts.
    """
    c, horizon = rows.c, within / timedelta(milliseconds=1)
    ends: list[tuple[Expression, Expression]] = [(c.outcome == 1.0, c.event_time)]
    if "competing_time" in c:
        time = sa.case((c.competing_time < UNKNOWN_TIME, c.competing_time), else_=c.followed)
        event_came_first = (c.outcome == 1.0) & (
            c.event_time <= sa.func.coalesce(time, UNKNOWN_TIME)
        )
        ended_by_competing = c.competing_time.is_not(None) & (
            sa.case((event_came_first, 1), else_=0) == 0
        )
        ends.insert(0, (ended_by_competing, time))
        outcome = sa.case((ended_by_competing, 0.0), else_=outcome)
    end = sa.case(*ends, else_=c.followed)
    # An end at exactly midnight is taken to be a date without a time, so its follow-up is counted
    # in whole days.
    duration = end - c.moment + sa.case((time_of_day(end) == 0, time_of_day(c.moment)), else_=0)
    censored = sa.case(*((test, 0) for test, _ in ends), (duration < horizon, 1), else_=0)
    outcome = sa.case((censored == 1, 0.0), else_=outcome)
    reasons = {"no_end": end.is_(None) & outcome.is_not(None), "early_end": duration < 0}
    return EndOfFollowUp(
        outcome, as_double(dialect.clip(duration, 0.0, horizon)), censored, reasons
    )


def rounded_follow_up(dialect: Dialect, rows: sa.FromClause, within: timedelta) -> Expression:
    """Return SQL that rounds each row's follow-up time, so that rows can be grouped by that time.

    The horizon `within` is divided into at most `MAX_FOLLOW_UP_INTERVALS` intervals, as in a life
    table. The time of censoring is rounded to the nearest boundary between intervals. The time of
    an event is rounded up to the end of its interval. The result is in milliseconds.
    """
    days, horizon = within / timedelta(days=1), within / timedelta(milliseconds=1)
    # If the horizon is several whole days, an interval lasts an odd number of days, so that no date
    # lies halfway between two boundaries. One-day intervals leave dates unchanged.
    step = double_literal(
        (ceil(days / MAX_FOLLOW_UP_INTERVALS) | 1) * MILLISECONDS_PER_DAY
        if days > 1 and not days % 1
        else horizon / MAX_FOLLOW_UP_INTERVALS
    )
    position = sa.case(
        (rows.c.censored == 1, rows.c.ended / step + 0.5), else_=(rows.c.ended - 1) / step + 1
    )
    edge = (dialect.floor(position) - dialect.floor(double_literal(0))) * step
    # An event in the last interval stays just short of the horizon, so that it does not count as a
    # row that reached the horizon.
    last_edge = sa.case(
        (rows.c.censored == 1, double_literal(horizon)), else_=double_literal(horizon - 1)
    )
    return as_double(
        sa.case(
            (rows.c.ended >= horizon, double_literal(horizon)),
            (edge >= horizon, last_edge),
            else_=edge,
        )
    )


def follow_up_of_cells(cells: Arrays, within: timedelta) -> tuple[Floats, Flags]:
    """Return each cell's follow-up time and whether its rows were censored, as two arrays.

    The follow-up time is a fraction of the horizon `within`.
    """
    ended = cells["ended"] / (within / timedelta(milliseconds=1))
    # A censored row that was rounded up to the horizon counts as having reached it.
    return ended, (cells["censored"] == 1) & (ended < 1)


@dataclass(frozen=True)
class OutcomeJoin:
    """Builds the SQL that attaches outcome columns to each prediction.

    The column `outcome` is always attached, and the others only if the settings need them. Times
    are in milliseconds since 1970, and days are in days since 1970.

    - `outcome` is the outcome as a number. It is NULL if the outcome is missing, and
      `values.INVALID_OUTCOME` if it cannot be read.
    - `other_outcome` reveals conflicts. It equals `outcome` unless the id has several outcome rows
      that disagree.
    - `label` is the outcome's text, such as "survived", if the outcome is not an event.
    - `event_time` is the recorded time of the event.
    - `event_end` is the latest time at which the event can have happened. It is the end of the day
      if only a date was recorded, and otherwise equals `event_time`.
    - `event_day` is the day on which the event happened.
    - `seen_day` is the day on which the event first appeared in the source.
    - `followed` is the time until which the person was followed up.
    - `is_untimed` is 1 if one of a policy's claims has no time, so that its term is unknown.
    - `competing_time` is the time of a competing event.

    Attributes:
        has_event_days: Whether to attach `event_day` and `seen_day`.
        has_labels: Whether to attach `label`.
    """

    monitor: Monitor
    dialect: Dialect
    layout: Layout
    has_event_days: bool = False
    has_labels: bool = False

    @property
    def extra_group_columns(self) -> tuple[str, ...]:
        """The columns, besides the id, by which outcome rows are grouped before they are merged.

        There are usually none. The exception is a rate model that adds up several outcome rows for
        each id, such as insurance claims. If `has_event_days` is set, the claims must keep their
        own dates, so they are also grouped by `event_day` and `seen_day`.
        """
        return (
            ("event_day", "seen_day") if self.has_event_days and self.monitor.sums_outcomes else ()
        )

    def join_to(
        self, scores: sa.FromClause, alias: sa.FromClause, span: Window
    ) -> tuple[sa.FromClause, Expressions]:
        """Join the outcomes to the predictions, and return the join and its outcome columns.

        Args:
            scores: The FROM clause that supplies the predictions.
            alias: The alias of the predictions table inside `scores`.
        """
        predictions, table = self.layout.predictions, self.layout.outcomes
        if table is None:
            return scores, self.outcome_columns(predictions, alias)
        ids = [predictions.column(alias, name) for name in self.monitor.predictions.id]
        prediction_keys = join_keys(
            self.dialect, ids, table.column_types(outcome_ids(self.monitor))
        )
        settings = self.monitor.outcomes
        if settings.time and (settings.recurrent or self.monitor.sums_outcomes) and span != UNDATED:
            outcomes, keys, columns = self._outcomes_per_score(table, span)
            time = predictions.column(alias, self.monitor.predictions.time)
            prediction_keys.append(self.milliseconds(time))
        else:
            outcomes, keys, columns = self._outcomes_per_id(table, span)
        columns = self._follow_up_column(predictions, alias) | columns
        return scores.outerjoin(outcomes, all_equal(prediction_keys, keys)), columns

    def milliseconds(self, time: TypedColumn) -> Expression:
        """Return SQL for the time of a prediction or an outcome, in milliseconds since 1970.

        If the monitor's time columns differ in type, a timestamp with a time zone is first
        converted to local time, so that all the times can be compared.
        """
        outcomes = self.layout.outcomes or self.layout.predictions
        time_types = {
            *self.layout.predictions.column_types([self.monitor.predictions.time]),
            *outcomes.column_types([str(self.monitor.outcomes.time)]),
        }
        follow_up_name = self.monitor.outcomes.followed_until or ""
        for table in (self.layout.predictions, outcomes):
            time_types.update(
                table.column_types([follow_up_name] if follow_up_name in table.columns else [])
            )
        is_mixed = time.column_type == "aware" and len(time_types) > 1
        return as_double(
            self.dialect.epoch_milliseconds(self.dialect.to_local_time(time) if is_mixed else time)
        )

    def _outcomes_per_id(
        self, table: SourceTable, span: Window
    ) -> tuple[sa.FromClause, list[Expression], Expressions]:
        """Build a FROM clause with one outcome row for each id that was scored in `span`.

        Merging an id's rows stops the join from duplicating its prediction. An id keeps several
        rows only if they differ in one of the `extra_group_columns`.

        Returns:
            The FROM clause, its join keys, and its outcome columns by name.
        """
        monitor, dialect, predictions = self.monitor, self.dialect, self.layout.predictions
        alias, names = table.new_alias(), outcome_ids(monitor)
        ids = [table.column(alias, name) for name in names]
        keys = self.outcome_keys(table, alias)
        columns = self.outcome_columns(table, alias)
        # There is nothing to merge if the ids are unique and need no conversion for the join.
        if table.ids_are_unique and all(k is c.sql for k, c in zip(keys, ids, strict=True)):
            if not monitor.outcomes.value:
                columns["outcome"] = sa.case((keys[0].is_not(None), columns["outcome"]))
            return alias, keys, columns
        if monitor.outcomes.time and monitor.outcomes.value and not self.monitor.sums_outcomes:
            outcome_time = dialect.epoch_milliseconds(table.column(alias, monitor.outcomes.time))
            newest_first = [sa.func.coalesce(outcome_time, 0).desc()]
            if monitor.outcomes.followed_until:
                newest_first.insert(0, sa.case((columns["outcome"].is_(None), 1), else_=0).asc())
            columns["age"] = sa.func.rank().over(partition_by=keys, order_by=newest_first)
        ids_in_span = scored_ids(monitor, dialect, predictions, span, table.column_types(names))
        informative = [
            columns[k] for k in ("outcome", "followed", "competing_time") if k in columns
        ]
        rows = (
            sa.select(*label_keys(keys), *(column.label(name) for name, column in columns.items()))
            .select_from(alias.join(ids_in_span, all_equal(keys, list(ids_in_span.c))))
            .where(sa.or_(*(column.is_not(None) for column in informative)))
            .subquery()
        )
        return self._merge_by_keys(rows, len(keys))

    def _outcomes_per_score(
        self, table: SourceTable, span: Window
    ) -> tuple[sa.FromClause, list[Expression], Expressions]:
        """Build a FROM clause in which each score gets only the outcome rows that follow it.

        This is needed if an id can have events that belong to different scores, such as the claims
        of a policy that is renewed. The result is that of `_outcomes_per_id`, except that the last
        join key is the time of the score.
        """
        alias, scores = table.new_alias(), self._score_times(table, span)
        keys = self.outcome_keys(table, alias)
        score_keys = list(scores.c)[: len(keys)]
        columns = self.outcome_columns(table, alias)
        if self.monitor.sums_outcomes:
            columns = self._claims_in_term(columns, self.event_time(table, alias), scores)
        else:
            is_past = columns.pop("event_end") < scores.c.scored_at
            for name in columns.keys() & {"outcome", "event_time", "event_day", "seen_day"}:
                replacement = 0.0 if name == "outcome" else None
                columns[name] = sa.case((is_past, replacement), else_=columns[name])
        rows = (
            sa.select(*label_keys([*score_keys, scores.c.scored_at]))
            .add_columns(*(column.label(name) for name, column in columns.items()))
            .select_from(alias.join(scores, all_equal(keys, score_keys)))
            .where(self._may_concern(table, alias, span))
            .subquery()
        )
        outcomes, join_columns, merged = self._merge_by_keys(rows, len(keys) + 1)
        # An id's outcome rows describe different occasions, so they cannot contradict each other.
        del merged["other_outcome"]
        return outcomes, join_columns, merged

    def _may_concern(self, table: SourceTable, alias: sa.FromClause, span: Window) -> Expression:
        """Return SQL that leaves out the events and claims that no score in `span` can be given.

        Other kinds of outcome row are all kept, as even an old one says something about its id.
        """
        settings = self.monitor.outcomes
        is_only_an_event = not (settings.value or settings.followed_until)
        if not (
            self.monitor.sums_outcomes or (is_only_an_event and settings.missing == "no_event")
        ):
            return sa.true()
        end = span.end + settings.within + DAY if settings.within else None
        return may_be_within(self.dialect, table.column(alias, str(settings.time)), span.start, end)

    def _score_times(self, table: SourceTable, span: Window) -> sa.Subquery:
        """Return a subquery of the distinct times at which each id of `span` was scored.

        Its columns are the keys that join to `table`, and then the time `scored_at`. A claim's term
        depends on the id's other scores, so a rate model also gets the scores from outside `span`,
        and the id's `previous_at` and `next_at` times, which are NULL if there is no such score.
        """
        monitor, dialect, predictions = self.monitor, self.dialect, self.layout.predictions
        alias, types = predictions.new_alias(), table.column_types(outcome_ids(monitor))
        ids = [predictions.column(alias, name) for name in monitor.predictions.id]
        keys = join_keys(dialect, ids, types)
        scored = predictions.column(alias, monitor.predictions.time)
        scored_at = self.milliseconds(scored)
        query = sa.select(*label_keys(keys), scored_at.label("scored_at")).distinct()
        query = query.where(scored_at >= EARLIEST_VALID_MILLISECOND)
        if not monitor.sums_outcomes:
            return query.where(dialect.roughly_during(scored, span.start, span.end)).subquery()
        ids_in_span = scored_ids(monitor, dialect, predictions, span, types)
        times = query.join_from(alias, ids_in_span, all_equal(keys, list(ids_in_span.c))).subquery()
        *time_keys, time = times.c
        neighbours = {"previous_at": sa.func.lag(time), "next_at": sa.func.lead(time)}
        return sa.select(
            times,
            *(
                each.over(partition_by=time_keys, order_by=time).label(name)
                for name, each in neighbours.items()
            ),
        ).subquery()

    def _claims_in_term(
        self, columns: Expressions, claimed_at: Expression, scores: sa.Subquery
    ) -> Expressions:
        """Return a claim's columns, with NULL in each unless the claim is in the score's term.

        A term starts with its score, and lasts for `outcomes.within` if that is set. If every score
        is judged, the term ends at the id's next score at the latest. The additional column
        `is_untimed` is 1 if the claim has no time and the id has several terms.
        """
        latest, c = end_of_date(claimed_at), scores.c
        conditions, is_only_term = [latest >= c.scored_at], sa.literal(1) == 1
        if within := self.monitor.outcomes.within:
            conditions.append(claimed_at - c.scored_at <= within / timedelta(milliseconds=1))
        if self.monitor.predictions.repeats == "all":
            conditions.append(c.next_at.is_(None) | (latest < c.next_at))
            is_only_term = c.previous_at.is_(None) & c.next_at.is_(None)
        is_in_term = claimed_at.is_(None) | sa.and_(*conditions)
        is_untimed = claimed_at.is_(None) & (columns["outcome"] > 0.0) & ~is_only_term
        return {
            **{name: sa.case((is_in_term, column)) for name, column in columns.items()},
            "is_untimed": sa.case((is_untimed, 1), else_=0),
        }

    def outcome_keys(self, table: SourceTable, alias: sa.FromClause) -> list[Expression]:
        """Return SQL for an outcome row's ids, converted so that they join to the predictions."""
        ids = [table.column(alias, name) for name in outcome_ids(self.monitor)]
        types = self.layout.predictions.column_types(self.monitor.predictions.id)
        return join_keys(self.dialect, ids, types)

    def event_time(self, table: SourceTable, alias: sa.FromClause) -> Expression:
        """Return SQL for the column `outcomes.time` in milliseconds, or NULL if it is invalid."""
        return self._valid_milliseconds(table, alias, str(self.monitor.outcomes.time))

    def _merge_by_keys(
        self, rows: sa.Subquery, key_count: int
    ) -> tuple[sa.FromClause, list[Expression], Expressions]:
        """Merge the outcome rows that have the same values in their first `key_count` columns.

        Returns:
            The FROM clause, its join keys, and its outcome columns by name.
        """
        merged, key_columns = _merge_outcome_rows(self.dialect, rows), list(rows.c)[:key_count]
        if self.monitor.sums_outcomes:
            merged["outcome"] = merged["other_outcome"] = sa.func.sum(rows.c.outcome)
        labelled = (column.label(name) for name, column in merged.items())
        days = (rows.c[name] for name in self.extra_group_columns)
        per_id = sa.select(*key_columns, *labelled).group_by(*key_columns, *days).subquery()
        return per_id, [*per_id.c[:key_count]], {name: per_id.c[name] for name in merged}

    def _is_hidden(self, table: SourceTable, alias: sa.FromClause) -> Expression | None:
        """Return SQL that is true for an outcome row that arrived on or after `table.before`.

        A run that simulates a past date must not see such rows. The result is None if
        `table.before` is not set, or if no column says when a row arrived.
        """
        settings = self.monitor.outcomes
        # With these settings, a later event's row also records that there was no event within the
        # horizon. That was already known, so only `outcomes.recorded` can hide the row.
        keeps_later_events = settings.within is not None and settings.missing == "unknown"
        names = (
            settings.time_columns[: 1 if settings.recorded else 0]
            if keeps_later_events
            else settings.time_columns
        )
        if table.before is None or not names:
            return None
        time = table.column(alias, names[0])
        is_later: Expression = self.dialect.comparable_time(time) >= self.dialect.day_start(
            table.before, time.column_type
        )
        return is_later

    def _epoch_day(self, time: TypedColumn) -> Expression:
        """Return SQL for a time's local date, in days since 1970.

        A time before `EARLIEST_VALID_DAY`, such as Unix time 0, is treated as missing and gives
        NULL.
        """
        local_time = self.dialect.to_local_time(time) if time.column_type == "aware" else time
        milliseconds = as_double(self.dialect.epoch_milliseconds(local_time))
        day = self.dialect.floor(
            milliseconds / double_literal(MILLISECONDS_PER_DAY)
        ) - self.dialect.floor(double_literal(0))
        return sa.case((milliseconds >= EARLIEST_VALID_MILLISECOND, day))

    def outcome_columns(self, table: SourceTable, alias: sa.FromClause) -> Expressions:
        """Return SQL that reads the outcome, and its label and times, from a row of `table`.

        The result is keyed by column name, such as `outcome` or `event_time`. It describes one row
        as stored, before any rows with the same id are merged.
        """
        settings = self.monitor.outcomes
        columns: Expressions = {"outcome": sa.literal(1.0)}
        if settings.value:
            value = table.column(alias, settings.value)
            columns["outcome"] = values.outcome(self.dialect, self.monitor, value)
            if settings.competing:
                labels = (values.is_label(self.dialect, value, each) for each in settings.competing)
                is_competing = sa.or_(*labels)
                ended_at = self.event_time(table, alias)
                columns["outcome"] = sa.case((is_competing, sa.null()), else_=columns["outcome"])
                columns["competing_time"] = sa.case(
                    (is_competing, sa.func.coalesce(ended_at, UNKNOWN_TIME))
                )
            if self.has_labels:
                columns["label"] = sa.case((columns["outcome"] == 0.0, self.dialect.as_text(value)))
        if (is_hidden := self._is_hidden(table, alias)) is not None:
            columns = {k: sa.case((is_hidden, None), else_=v) for k, v in columns.items()}
        if self.has_event_days:
            days = [self._epoch_day(table.column(alias, name)) for name in settings.time_columns]
            seen = sa.func.coalesce(*days) if len(days) > 1 else days[0]
            for name, day in (("seen_day", seen), ("event_day", days[-1])):
                columns[name] = sa.case((columns["outcome"] > 0.0, day))
        if settings.time and self.monitor.family.has_events:
            time = table.column(alias, settings.time)
            event_time = self.milliseconds(time)
            is_timed_event = (columns["outcome"] == 1.0) & (
                event_time >= EARLIEST_VALID_MILLISECOND
            )
            columns["event_end"] = sa.case((is_timed_event, end_of_date(event_time)))
            if settings.within is not None:
                columns["event_time"] = sa.case((is_timed_event, event_time))
        return columns | self._follow_up_column(table, alias)

    def _follow_up_column(self, table: SourceTable, alias: sa.FromClause) -> Expressions:
        """Return `{"followed": SQL}`, with SQL for the time until which a row was followed up.

        The result is empty unless `table` has the column that `outcomes.followed_until` names.
        """
        name = self.monitor.outcomes.followed_until or ""
        return (
            {"followed": self._valid_milliseconds(table, alias, name)}
            if name in table.columns
            else {}
        )

    def _valid_milliseconds(
        self, table: SourceTable, alias: sa.FromClause, name: str
    ) -> Expression:
        """Return SQL for the time in the column `name`, in milliseconds since 1970.

        A time before `EARLIEST_VALID_DAY`, such as Unix time 0, is treated as missing and gives
        NULL.
        """
        milliseconds = self.milliseconds(table.column(alias, name))
        return sa.case((milliseconds >= EARLIEST_VALID_MILLISECOND, milliseconds))


def _merge_outcome_rows(dialect: Dialect, rows: sa.Subquery) -> Expressions:
    """Return the SQL aggregates that merge the outcome rows of one id into a single row.

    The merged row has the most recent outcome, the earliest event time, and the latest time until
    which the person was followed up.
    """

    def newest(column: Expression) -> Expression:
        return sa.case((rows.c.age == 1, column)) if "age" in rows.c else column

    merged: Expressions = {
        "outcome": sa.func.max(newest(rows.c.outcome)),
        "other_outcome": sa.func.min(newest(rows.c.outcome)),
        **{name: sa.func.min(rows.c[name]) for name in _EVENT_TIME_COLUMNS if name in rows.c},
    }
    merged |= {
        name: sa.func.max(rows.c[name]) for name in ("followed", "is_untimed") if name in rows.c
    }
    if "label" in rows.c:
        # Case and padding must not decide which of an id's labels is kept.
        label = values.label(dialect, TypedColumn(rows.c.label, "text"))
        merged["label"] = sa.func.max(newest(label))
    return merged
