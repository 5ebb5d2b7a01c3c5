"""The outcome of each id, from however many rows the source has for it."""

from dataclasses import dataclass

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    EARLIEST_MILLISECOND,
    Dialect,
    Expression,
    Typed,
    as_double,
    double,
)
from prefect_calibration.sources import values
from prefect_calibration.sources.follow_up import DAY, UNTIMED, time_of_day
from prefect_calibration.sources.ids import all_equal, join_keys, numbered, scored_ids
from prefect_calibration.sources.layout import Layout, SourceTable, outcome_ids

Expressions = dict[str, Expression]

_EVENT_TIMES = ("event_day", "seen_day", "event_time", "event_end", "competing_time")


@dataclass(frozen=True)
class OutcomeJoin:
    """Builds these columns, all but the first only where the settings call for them.

    outcome: a number, NULL or `values.INVALID`.
    other_outcome: differs from it where an id's rows disagree.
    label: the label of a non-event.
    event_time, event_end: the first and last millisecond at which the event may have happened.
    event_day, seen_day: if it `is_timed`, the days since 1970 on which the event happened and could
        first be seen.
    followed, competing_time: the millisecond of the last contact, and of a competing event.
    """

    monitor: Monitor
    dialect: Dialect
    layout: Layout
    is_timed: bool = False

    @property
    def _adds_up(self) -> bool:
        """In a table of claims alone, each row of an id is one more."""
        return self.monitor.family.has_exposure and self.monitor.outcomes.missing == "no_event"

    @property
    def kept_apart(self) -> tuple[str, ...]:
        """The columns by which an id keeps several rows: each of its claims has its own day."""
        return ("event_day", "seen_day") if self.is_timed and self._adds_up else ()

    def joined(
        self, scores: sa.FromClause, alias: sa.FromClause, span: Window
    ) -> tuple[sa.FromClause, Expressions]:
        """`scores`, which selects from `alias` of the predictions, with their outcomes."""
        predictions, table = self.layout.predictions, self.layout.outcomes
        if table is None:
            return scores, self._of_each_row(predictions, alias)
        ids = [predictions.column(alias, name) for name in self.monitor.predictions.id]
        own_keys = join_keys(self.dialect, ids, table.holds(outcome_ids(self.monitor)))
        outcomes, keys, columns = self._of_each_id(table, span)
        columns = self._followed(predictions, alias) | columns
        return scores.outerjoin(outcomes, all_equal(own_keys, keys)), columns

    def milliseconds(self, time: Typed) -> Expression:
        """The time of a score or of an event, on a clock that they share."""
        outcomes = self.layout.outcomes or self.layout.predictions
        both = {
            *self.layout.predictions.holds([self.monitor.predictions.time]),
            *outcomes.holds([str(self.monitor.outcomes.time)]),
        }
        followed = self.monitor.outcomes.followed_until or ""
        for table in (self.layout.predictions, outcomes):
            both.update(table.holds([followed] if followed in table.columns else []))
        is_mixed = time.holds == "aware" and len(both) > 1
        return as_double(
            self.dialect.milliseconds(self.dialect.on_wall(time) if is_mixed else time)
        )

    def _of_each_id(
        self, table: SourceTable, span: Window
    ) -> tuple[sa.FromClause, list[Expression], Expressions]:
        """One row for each id and `kept_apart`: what to join, its keys, and its columns."""
        monitor, dialect, predictions = self.monitor, self.dialect, self.layout.predictions
        alias, names = table.open(), outcome_ids(monitor)
        ids = [table.column(alias, name) for name in names]
        keys = join_keys(dialect, ids, predictions.holds(monitor.predictions.id))
        observed = self._of_each_row(table, alias)
        if table.ids_are_unique and all(k is c.sql for k, c in zip(keys, ids, strict=True)):
            if not monitor.outcomes.value:
                observed["outcome"] = sa.case((keys[0].is_not(None), observed["outcome"]))
            return alias, keys, observed
        if monitor.outcomes.time and monitor.outcomes.value and not self._adds_up:
            moment = dialect.milliseconds(table.column(alias, monitor.outcomes.time))
            newest_first = [sa.func.coalesce(moment, 0).desc()]
            if monitor.outcomes.followed_until:
                newest_first.insert(0, sa.case((observed["outcome"].is_(None), 1), else_=0).asc())
            observed["age"] = sa.func.rank().over(partition_by=keys, order_by=newest_first)
        scored = scored_ids(monitor, dialect, predictions, span, table.holds(names))
        telling = [observed[k] for k in ("outcome", "followed", "competing_time") if k in observed]
        rows = (
            sa.select(*numbered(keys), *(column.label(name) for name, column in observed.items()))
            .select_from(alias.join(scored, all_equal(keys, list(scored.c))))
            .where(sa.or_(*(column.is_not(None) for column in telling)))
            .subquery()
        )
        merged, grouped = _merged(rows), list(rows.c)[: len(keys)]
        if self._adds_up:
            merged["outcome"] = merged["other_outcome"] = sa.func.sum(rows.c.outcome)
        named = (column.label(name) for name, column in merged.items())
        days = (rows.c[name] for name in self.kept_apart)
        single = sa.select(*grouped, *named).group_by(*grouped, *days).subquery()
        return single, [*single.c[: len(keys)]], {name: single.c[name] for name in merged}

    def _is_hidden(self, table: SourceTable, alias: sa.FromClause) -> Expression | None:
        """Whether a replay of the past could not yet have seen the row."""
        settings = self.monitor.outcomes
        # Such a row stands for "no event within the horizon", which was known by then.
        is_beyond = settings.within is not None and settings.missing == "unknown"
        names = settings.times[: 1 if settings.recorded else 0] if is_beyond else settings.times
        if table.before is None or not names:
            return None
        time = table.column(alias, names[0])
        is_later: Expression = self.dialect.clock(time) >= self.dialect.edge(
            table.before, time.holds
        )
        return is_later

    def _day(self, time: Typed) -> Expression:
        wall = self.dialect.on_wall(time) if time.holds == "aware" else time
        moment = as_double(self.dialect.milliseconds(wall))
        day = self.dialect.floor(moment / double(DAY)) - self.dialect.floor(double(0))
        return sa.case((moment >= EARLIEST_MILLISECOND, day))

    def _of_each_row(self, table: SourceTable, alias: sa.FromClause) -> Expressions:
        settings = self.monitor.outcomes
        observed: Expressions = {"outcome": sa.literal(1.0)}
        if settings.value:
            value = table.column(alias, settings.value)
            observed["outcome"] = values.outcome(self.dialect, self.monitor, value)
            if settings.competing:
                labels = (values.is_label(self.dialect, value, each) for each in settings.competing)
                competes, at = sa.or_(*labels), self._moment(table, alias, str(settings.time))
                observed["outcome"] = sa.case((competes, sa.null()), else_=observed["outcome"])
                observed["competing_time"] = sa.case((competes, sa.func.coalesce(at, UNTIMED)))
            if settings.event is not None:
                label = values.label(self.dialect, value)
                observed["label"] = sa.case((observed["outcome"] == 0.0, label))
        if (is_hidden := self._is_hidden(table, alias)) is not None:
            observed = {k: sa.case((is_hidden, None), else_=v) for k, v in observed.items()}
        if self.is_timed:
            days = [self._day(table.column(alias, name)) for name in settings.times]
            seen = sa.func.coalesce(*days) if len(days) > 1 else days[0]
            for name, day in (("seen_day", seen), ("event_day", days[-1])):
                observed[name] = sa.case((observed["outcome"] > 0.0, day))
        if settings.time and self.monitor.family.has_events:
            time = table.column(alias, settings.time)
            moment = self.milliseconds(time)
            is_timed_event = (observed["outcome"] == 1.0) & (moment >= EARLIEST_MILLISECOND)
            # Midnight stands for a date, and the event may be from any time of that day.
            lasts = sa.case((time_of_day(moment) == 0, DAY - 1), else_=0)
            observed["event_end"] = sa.case((is_timed_event, moment + lasts))
            if settings.within is not None:
                observed["event_time"] = sa.case((is_timed_event, moment))
        return observed | self._followed(table, alias)

    def _followed(self, table: SourceTable, alias: sa.FromClause) -> Expressions:
        name = self.monitor.outcomes.followed_until or ""
        return {"followed": self._moment(table, alias, name)} if name in table.columns else {}

    def _moment(self, table: SourceTable, alias: sa.FromClause, name: str) -> Expression:
        moment = self.milliseconds(table.column(alias, name))
        return sa.case((moment >= EARLIEST_MILLISECOND, moment))


def _merged(rows: sa.Subquery) -> Expressions:
    """An id's rows as one: its newest outcome, and the time of its first event."""

    def newest(column: Expression) -> Expression:
        return sa.case((rows.c.age == 1, column)) if "age" in rows.c else column

    merged: Expressions = {
        "outcome": sa.func.max(newest(rows.c.outcome)),
        "other_outcome": sa.func.min(newest(rows.c.outcome)),
        **{name: sa.func.min(rows.c[name]) for name in _EVENT_TIMES if name in rows.c},
    }
    if "followed" in rows.c:
        merged["followed"] = sa.func.max(rows.c.followed)
    if "label" in rows.c:
        merged["label"] = sa.func.max(newest(rows.c.label))
    return merged
