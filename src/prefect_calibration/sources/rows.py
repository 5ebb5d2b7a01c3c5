"""The rows of a span of days, each joined to its outcome. They never leave the database."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.readings import FAULTS
from prefect_calibration.sources import values
from prefect_calibration.sources.dialects.standard import (
    NUMBERS,
    Dialect,
    Expression,
    Typed,
    as_double,
)
from prefect_calibration.sources.layout import Layout, Table, outcome_ids
from prefect_calibration.windows import Window

STATES = ("usable", *FAULTS)
_DAY = 86_400_000
_EVENT_TIMES = ("event_time", "event_end")


@dataclass(frozen=True)
class Rows:
    """Builds the query that the tally and the feature sums both group."""

    monitor: Monitor
    dialect: Dialect
    layout: Layout

    @property
    def needs_ids(self) -> bool:
        may_repeat = self.monitor.predictions.repeats == "all"
        return bool(self.monitor.predictions.id and (self.layout.outcomes or not may_repeat))

    def time(self, rows: sa.FromClause) -> Typed:
        """The time column of what `during` returns."""
        return Typed(rows.c.time, self.layout.predictions.columns[self.monitor.predictions.time][1])

    def carried(self, rows: sa.FromClause, name: str) -> Typed:
        """A segment or feature column of what `during` returns."""
        holds = self.layout.predictions.columns[name][1]
        return Typed(rows.c[f"carried_{self._carried_names.index(name)}"], holds)

    def during(self, span: Window) -> sa.Subquery:
        """Columns: time, state (a place in `STATES`), prediction, outcome, label, and carried."""
        rows = self._joined(span)
        conditions: list[Expression] = []
        faults: dict[str, Expression] = {
            "no_score": rows.c.prediction.is_(None) & (rows.c.has_score == 0),
            "bad_score": rows.c.prediction.is_(None),
        }
        if self._is_ranked:
            conditions.append(self.dialect.during(self.time(rows), span.start, span.end))
            if self.monitor.predictions.repeats:
                conditions.append(rows.c.place == 1)
            else:
                faults = {"repeated": rows.c.place > 1, **faults}
        if "other_outcome" in rows.c:
            faults["conflicting"] = rows.c.outcome != rows.c.other_outcome
        faults["bad_outcome"] = rows.c.outcome > values.LARGEST
        outcome: Expression = sa.case((rows.c.outcome <= values.LARGEST, rows.c.outcome))
        if (within := self.monitor.outcomes.within) is not None:
            waited = rows.c.event_time - rows.c.moment
            faults["untimed"] = (rows.c.outcome == 1.0) & waited.is_(None)
            outcome = sa.case((waited > within.total_seconds() * 1000, 0.0), else_=outcome)
        if self.monitor.outcomes.missing == "no_event":
            outcome = sa.func.coalesce(outcome, 0.0)
        else:
            faults["no_outcome"] = rows.c.outcome.is_(None)
        state = sa.case(*((test, STATES.index(name)) for name, test in faults.items()), else_=0)
        kept = [c for c in rows.c if c.name in ("time", "label") or c.name.startswith("carried")]
        return (
            sa.select(*kept, rows.c.prediction, as_double(outcome).label("outcome"))
            .add_columns(state.label("state"))
            .where(*conditions)
            .subquery()
        )

    @property
    def _carried_names(self) -> list[str]:
        return list(dict.fromkeys(self.monitor.segments + self.monitor.features))

    @property
    def _is_ranked(self) -> bool:
        predictions = self.monitor.predictions
        may_repeat = predictions.repeats == "all" or self.layout.predictions.ids_are_unique
        return bool(predictions.id) and not may_repeat

    def _joined(self, span: Window) -> sa.Subquery:
        """Scores beside their outcomes. Where ids may repeat, also each id's other scores."""
        table, settings = self.layout.predictions, self.monitor.predictions
        alias = table.open()
        time, value = table.column(alias, settings.time), table.column(alias, settings.value)
        ids = [table.column(alias, name) for name in settings.id]
        prediction = values.score(self.dialect, self.monitor, value)
        carried = [table.column(alias, name).sql for name in self._carried_names]
        source: sa.FromClause = alias
        conditions: list[Expression] = [column.sql.is_not(None) for column in ids if self.needs_ids]
        if self._is_ranked:
            scored = self._ids_during(span, [None] * len(ids))
            source = source.join(scored, _equal([column.sql for column in ids], scored))
        else:
            conditions.append(self.dialect.during(time, span.start, span.end))
        if self.layout.outcomes is None:
            observed = self._observed(table, alias)
        else:
            joined, keys, observed = self._outcomes(self.layout.outcomes, span)
            own = self._keys(ids, self._partners(self.layout.outcomes, outcome_ids(self.monitor)))
            source = source.outerjoin(joined, sa.and_(*map(lambda a, b: a == b, own, keys)))
        columns = {
            "time": time.sql,
            "prediction": prediction,
            "has_score": sa.case((value.sql.is_(None), 0), else_=1),
            **{f"carried_{i}": column for i, column in enumerate(carried)},
            **observed,
        }
        if self.monitor.outcomes.within is not None:
            columns["moment"] = moment = self._milliseconds(time)
            is_late = (observed["outcome"] == 1.0) & (moment > observed["event_end"])
            conditions.append(sa.case((is_late, 1), else_=0) == 0)
        if self._is_ranked:
            columns["place"] = sa.func.row_number().over(
                partition_by=[column.sql for column in ids],
                order_by=[*self._order(time, prediction), *carried[: len(self.monitor.segments)]],
            )
        named = (column.label(name) for name, column in columns.items())
        return self.dialect.once(sa.select(*named).select_from(source).where(*conditions))

    def _order(self, time: Typed, prediction: Expression) -> list[Expression]:
        """Puts first the score that `repeats` keeps. Ties go the same way on every run."""
        moment = self.dialect.milliseconds(time) if time.holds == "text" else time.sql
        undated_last = sa.case((moment.is_(None), 1), else_=0)
        highest = sa.func.coalesce(prediction, values.INVALID).desc()
        orders: dict[str | None, list[Expression]] = {
            "last": [undated_last, moment.desc(), highest],
            "highest": [undated_last, highest, moment],
        }
        return orders.get(self.monitor.predictions.repeats, [undated_last, moment, highest])

    def _ids_during(self, span: Window, partners: Sequence[Any]) -> sa.Subquery:
        table, settings = self.layout.predictions, self.monitor.predictions
        alias = table.open()
        keys = self._keys([table.column(alias, name) for name in settings.id], partners)
        during = self.dialect.during(table.column(alias, settings.time), span.start, span.end)
        return sa.select(*_numbered(keys)).where(during).distinct().subquery()

    def _partners(self, table: Table, names: Sequence[str]) -> list[str]:
        return [table.columns[name][1] for name in names]

    def _keys(self, ids: Sequence[Typed], partners: Sequence[Any]) -> list[Expression]:
        """Ids in a form that equals the other table's, where those hold something else."""
        keys = []
        for column, partner in zip(ids, partners, strict=True):
            if column.holds == "text" and partner in NUMBERS:
                keys.append(self.dialect.whole_number(column))
            elif {column.holds, partner} == {"text", "other"}:
                keys.append(values.label(self.dialect, column))
            else:
                keys.append(column.sql)
        return keys

    def _outcomes(
        self, table: Table, span: Window
    ) -> tuple[sa.FromClause, list[Expression], dict[str, Expression]]:
        """At most one row for each id: what to join, its keys, and its columns."""
        alias = table.open()
        names = outcome_ids(self.monitor)
        ids = [table.column(alias, name) for name in names]
        keys = self._keys(ids, self._partners(self.layout.predictions, self.monitor.predictions.id))
        observed = self._observed(table, alias)
        if table.ids_are_unique and all(k is c.sql for k, c in zip(keys, ids, strict=True)):
            if not self.monitor.outcomes.value:
                observed["outcome"] = sa.case((keys[0].is_not(None), observed["outcome"]))
            return alias, keys, observed
        if self.monitor.outcomes.time and self.monitor.outcomes.value:
            moment = self.dialect.milliseconds(table.column(alias, self.monitor.outcomes.time))
            newest_first = [sa.case((moment.is_(None), 1), else_=0), moment.desc()]
            observed["age"] = sa.func.rank().over(partition_by=keys, order_by=newest_first)
        scored = self._ids_during(span, self._partners(table, names))
        rows = (
            sa.select(*_numbered(keys), *(column.label(name) for name, column in observed.items()))
            .select_from(alias.join(scored, _equal(keys, scored)))
            .where(observed["outcome"].is_not(None))
            .subquery()
        )

        def newest(column: Expression) -> Expression:
            return sa.case((rows.c.age == 1, column)) if "age" in rows.c else column

        merged = {
            "outcome": sa.func.max(newest(rows.c.outcome)),
            "other_outcome": sa.func.min(newest(rows.c.outcome)),
            **{name: sa.func.min(rows.c[name]) for name in _EVENT_TIMES if name in rows.c},
            **({"label": sa.func.max(newest(rows.c.label))} if "label" in rows.c else {}),
        }
        grouped = list(rows.c)[: len(keys)]
        named = (column.label(name) for name, column in merged.items())
        single = sa.select(*grouped, *named).group_by(*grouped).subquery()
        return single, [*single.c[: len(keys)]], {name: single.c[name] for name in merged}

    def _observed(self, table: Table, alias: sa.FromClause) -> dict[str, Expression]:
        """The outcome of each row, and what else the settings need to know about it."""
        settings = self.monitor.outcomes
        observed: dict[str, Expression] = {"outcome": sa.literal(1.0)}
        if settings.value:
            value = table.column(alias, settings.value)
            observed["outcome"] = values.outcome(self.dialect, self.monitor, value)
            if settings.event is not None:
                label = values.label(self.dialect, value)
                observed["label"] = sa.case((observed["outcome"] == 0.0, label))
        if settings.time and settings.within is not None:
            time = table.column(alias, settings.time)
            moment = sa.case((observed["outcome"] == 1.0, self._milliseconds(time)))
            observed["event_time"] = moment
            # An event known only by its date may have happened at any time of that day.
            lasts: Any = _DAY - 1 if time.holds == "date" else 0
            if time.holds == "text":
                lasts = sa.case((sa.func.trim(time.sql).like("____-__-__"), _DAY - 1), else_=0)
            observed["event_end"] = moment + lasts
        return observed

    def _milliseconds(self, time: Typed) -> Expression:
        """The time of a score or of an event, on a clock that they share."""
        outcomes = self.layout.outcomes or self.layout.predictions
        both = {
            self.layout.predictions.columns[self.monitor.predictions.time][1],
            outcomes.columns[str(self.monitor.outcomes.time)][1],
        }
        is_mixed = time.holds == "aware" and len(both) > 1
        return as_double(
            self.dialect.milliseconds(self.dialect.on_wall(time) if is_mixed else time)
        )


def _numbered(keys: Sequence[Expression]) -> list[sa.Label[Any]]:
    return [key.label(f"key_{i}") for i, key in enumerate(keys)]


def _equal(keys: Sequence[Expression], rows: sa.Subquery) -> Expression:
    return sa.and_(*(key == column for key, column in zip(keys, rows.c, strict=True)))
