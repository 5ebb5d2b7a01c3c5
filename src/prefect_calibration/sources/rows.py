"""Builds the SQL that joins predictions to their outcomes and applies the row rules.

Other queries aggregate this SQL, so a monitor's individual rows never leave the database.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.row_states import PASSED_OVER, ROW_STATES
from prefect_calibration.core.series import SegmentNames
from prefect_calibration.core.window_data import Bins
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects.standard import (
    EARLIEST_VALID_DAY,
    EARLIEST_VALID_MILLISECOND,
    ColumnType,
    Dialect,
    Expression,
    TypedColumn,
    as_double,
)
from prefect_calibration.families.scales import MAX_AMOUNT
from prefect_calibration.sources import classes, values, weights
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.outcomes import (
    UNDATED,
    OutcomeJoin,
    all_equal,
    end_of_follow_up,
    is_scored_in,
    join_keys,
    scored_ids,
)


class NonEvent(NamedTuple):
    """Records which outcome label means "no event" in one window, when `outcomes.event` is set.

    Attributes:
        label: The window's most common outcome label, not counting the label of an event. It is
            None if fewer than ten rows have it, because it is then withheld for privacy.
        has_other_labels: Whether the window also has a third label, which is neither the label of
            an event nor this one.
    """

    label: str | None = None
    has_other_labels: bool = False


@dataclass(frozen=True)
class RowQuery:
    """Builds the query that joins predictions to outcomes and applies the row rules.

    Both monitors and the one-off command `measure` read their rows through this class.

    Attributes:
        non_events: The outcome label that means "no event" in each window to be read, keyed by the
            window's first day. `with_non_event_labels` fills in this mapping.
        has_event_days: Whether to add the columns `event_day` and `seen_day`, which say when each
            event happened and when it first appeared in the source.
        has_labels: Whether to add the column `label`, which tells a third outcome label from the
            one that means "no event".
        names: The lookup from a segment column's values to their series.
        group_bins: The bins of each feature in `recalibration.by`.
    """

    monitor: Monitor
    dialect: Dialect
    layout: Layout
    non_events: Mapping[date, NonEvent] = field(default_factory=dict)
    has_event_days: bool = False
    has_labels: bool = False
    names: SegmentNames = field(default_factory=SegmentNames)
    group_bins: Mapping[str, Bins] = field(default_factory=dict)

    @property
    def needs_ids(self) -> bool:
        """Whether every row needs an id, either to join its outcome or to detect repeats."""
        may_repeat = self.monitor.predictions.repeats == "all"
        return bool(self.monitor.predictions.id and (self.layout.outcomes or not may_repeat))

    @property
    def has_one_score_per_id(self) -> bool:
        """Whether the settings allow only one score of each id to be used."""
        return bool(self.monitor.predictions.id) and self.monitor.predictions.repeats != "all"

    @property
    def must_rank_scores(self) -> bool:
        """Whether the query must rank the scores of each id, in order to keep only one of them."""
        return self.has_one_score_per_id and not self.layout.predictions.ids_are_unique

    def time(self, rows: sa.FromClause) -> TypedColumn:
        """Return the prediction time column of `rows`, a subquery that `rows_in` built."""
        return TypedColumn(rows.c.time, "naive" if self._time_type == "text" else self._time_type)

    def source_column(self, rows: sa.FromClause, name: str) -> TypedColumn:
        """Return a column of the predictions table from `rows`, a subquery that `rows_in` built.

        Args:
            name: The column's name in the monitor's settings. It must be a segment column, a
                feature, or a column that identifies the person, marks a row as treated, names the
                model version or holds a challenger's score.
        """
        column_type = self.layout.predictions.columns[name].column_type
        return TypedColumn(rows.c[f"carried_{self._carried_names.index(name)}"], column_type)

    def sums(self, rows: sa.FromClause) -> dict[str, Expression]:
        """Return SQL for the amounts that each row adds to a tally, by the tally's column name.

        The result always has `total`, which is the row's weighted outcome. The columns `rows`,
        `weight` and `squared_weight` are omitted if every row would add exactly 1 to them.

        Args:
            rows: The subquery that `rows_in` built, or a query that selects its column `outcome`
                and all its columns whose names start with `size_`.
        """
        sizes = {name: rows.c[f"size_{name}"] for name in self.monitor.predictions.size_columns}
        return weights.row_sums(self.monitor.family, rows.c.outcome, sizes, self.dialect.maths)

    def rows_in(self, span: Window) -> sa.Subquery:
        """Return a subquery of the predictions in `span`, each with its outcome and its state.

        The subquery always has the columns `time`, `prediction`, `outcome` and `state`. The state
        is an index into `ROW_STATES`, and says that the row is usable or why it is left out.
        Depending on the settings, the subquery also has these columns:

        - `label` is the outcome's text, such as "survived", if the outcome is not an event.
        - `size_weight`, `size_count` and `size_exposure` are the row's sampling weight, number of
          cases and exposure.
        - `carried_0`, `carried_1` and so on are copies of source columns, such as segment columns
          and features. `source_column` finds them by name.
        - `ended` is the length of follow-up in milliseconds, and `censored` is 1 for a censored
          row. Both need `outcomes.followed_until`. A censored row's outcome is 0.
        """
        rows = self._join_outcomes(span)
        conditions: list[Expression] = []
        reasons: dict[str, Expression] = {}
        if "is_after_event" in rows.c:
            reasons["after_event"] = rows.c.is_after_event == 1
        prediction: Expression = rows.c.prediction
        if self.must_rank_scores or self._time_type == "text":
            conditions.append(is_scored_in(self.dialect, self.time(rows), span))
        if self.must_rank_scores:
            reasons[PASSED_OVER if self.monitor.predictions.repeats else "repeated"] = (
                rows.c.place > 1
            )
            # Drop the scores of repeated rows, so that these rows share one cell per day.
            prediction = as_double(sa.case((rows.c.place == 1, prediction)))
        reasons["no_score"] = rows.c.prediction.is_(None) & (rows.c.has_score == 0)
        reasons["bad_score"] = rows.c.prediction.is_(None)
        if treated := self.monitor.predictions.treated:
            reasons["treated"] = values.is_flag_set(self.dialect, self.source_column(rows, treated))
        if "other_outcome" in rows.c:
            reasons["conflicting"] = rows.c.outcome != rows.c.other_outcome
        reasons["bad_outcome"] = rows.c.outcome > MAX_AMOUNT
        if any(non_event.has_other_labels for non_event in self.non_events.values()):
            reasons["bad_outcome"] |= rows.c.label.is_not(None) & self._is_unexpected_label(rows)
        outcome: Expression = sa.case((rows.c.outcome <= MAX_AMOUNT, rows.c.outcome))
        if self.monitor.predictions.classes:
            reasons["bad_score"] = classes.has_invalid_risks(rows)
            reasons["no_score"] = rows.c.has_score == 0
            outcome = classes.one_vs_rest_outcome(self.monitor, outcome)
        sizes = {name: rows.c[name] for name in self.monitor.predictions.size_columns}
        reasons |= weights.bad_size_conditions(sizes, rows.c.outcome)
        if "is_untimed" in rows.c:
            reasons["untimed"] = rows.c.is_untimed == 1
        if (within := self.monitor.outcomes.within) is not None and "event_time" in rows.c:
            time_to_event = rows.c.event_time - rows.c.moment
            reasons["untimed"] = (rows.c.outcome == 1.0) & time_to_event.is_(None)
            outcome = sa.case((time_to_event > within.total_seconds() * 1000, 0.0), else_=outcome)
        if self.monitor.outcomes.missing == "no_event":
            outcome = sa.func.coalesce(outcome, 0.0)
        follow_up_columns = []
        if within and "followed" in rows.c:
            outcome, ended, censored, follow_up_reasons = end_of_follow_up(
                self.dialect, rows, outcome, within
            )
            follow_up_columns = [ended.label("ended"), censored.label("censored")]
            reasons |= follow_up_reasons
        if self.monitor.outcomes.missing != "no_event":
            reasons["no_outcome"] = (outcome if follow_up_columns else rows.c.outcome).is_(None)
        state = sa.case(
            *((test, ROW_STATES.index(name)) for name, test in reasons.items()), else_=0
        )
        columns: list[Expression] = [
            c
            for c in rows.c
            if c.name in ("time", "event_day", "seen_day", "label") or c.name.startswith("carried")
        ]
        columns += classes.shared_columns(self.monitor, rows)
        for name, size in sizes.items():
            # A row with an invalid weight, count or exposure counts as one row. If it has more
            # events than its count, it counts as that many rows.
            event_count_case = (
                [((outcome > size) & (outcome > 0), outcome)] if name == "count" else []
            )
            effective_size = sa.case(*event_count_case, (size > 0, size), else_=1.0)
            columns.append(as_double(effective_size).label(f"size_{name}"))
        return self.dialect.nestable_subquery(
            sa.select(*columns, prediction.label("prediction"), as_double(outcome).label("outcome"))
            .add_columns(state.label("state"), *follow_up_columns)
            .where(*conditions)
        )

    @property
    def _time_type(self) -> ColumnType:
        return self.layout.predictions.columns[self.monitor.predictions.time].column_type

    @property
    def _carried_names(self) -> list[str]:
        """The names of the source columns that the query passes through unchanged, in order."""
        monitor, settings = self.monitor, self.monitor.predictions
        names = (
            *monitor.segments,
            *monitor.features,
            *settings.person_columns,
            settings.treated,
            settings.version,
            *settings.challengers,
        )
        return list(dict.fromkeys(filter(None, names)))

    def _is_unexpected_label(self, rows: sa.Subquery) -> Expression:
        """Return SQL that is true if a row's outcome label is not its window's "no event" label.

        The condition applies only to rows that are not events. It catches a third label, such as
        "unknown" in a column that otherwise holds "died" and "survived".
        """
        no, yes = (sa.literal_column(digit, sa.Integer) for digit in "01")
        choices: list[tuple[date, Expression]] = []
        for start, (label, has_rivals) in self.non_events.items():
            if has_rivals and label is not None:
                is_non_event = values.is_label(
                    self.dialect, TypedColumn(rows.c.label, "text"), label
                )
                choices.append((start, sa.case((is_non_event, no), else_=yes)))
            else:
                choices.append((start, yes if has_rivals else no))
        is_unexpected: Expression = self.dialect.choose_by_day(self.time(rows), choices) == 1
        return is_unexpected

    def _join_outcomes(self, span: Window) -> sa.Subquery:
        """Return a subquery that joins the predictions of `span` to their outcomes.

        If only one of an id's several scores may be used, the subquery ranks them in a column
        `place`, where 1 marks the score to use. To rank them correctly, it also includes that id's
        scores from outside `span`.
        """
        table, settings = self.layout.predictions, self.monitor.predictions
        alias = table.new_alias()
        time, value = table.column(alias, settings.time), table.column(alias, settings.value)
        ids = [table.column(alias, name) for name in settings.id]
        prediction = values.score(self.dialect, self.monitor, value)
        class_columns = [table.column(alias, column) for _, column in settings.classes]
        risks = [values.score(self.dialect, self.monitor, each) for each in class_columns]
        lacks_score = sa.or_(*(each.sql.is_(None) for each in class_columns or [value]))
        carried = [table.column(alias, name).sql for name in self._carried_names]
        source: sa.FromClause = alias
        conditions: list[Expression] = [column.sql.is_not(None) for column in ids if self.needs_ids]
        id_types = table.column_types(settings.id)
        keys = join_keys(self.dialect, ids, id_types)
        if self.must_rank_scores:
            ids_in_span = scored_ids(self.monitor, self.dialect, table, span, id_types)
            source = source.join(ids_in_span, all_equal(keys, list(ids_in_span.c)))
            if table.before:
                clock = self.dialect.comparable_time(time)
                edge = self.dialect.day_start(table.before, time.column_type)
                conditions.append((clock < edge) | clock.is_(None))
        elif span == UNDATED:
            conditions.append(is_scored_in(self.dialect, time, span))
        else:
            conditions.append(self.dialect.roughly_during(time, span.start, span.end))
        outcomes = OutcomeJoin(
            self.monitor, self.dialect, self.layout, self.has_event_days, self.has_labels
        )
        source, outcome_columns = outcomes.join_to(source, alias, span)
        columns = {
            "time": self.dialect.parse_time(time).sql,
            "prediction": prediction,
            "has_score": sa.case((lacks_score, 0), else_=1),
            **{f"{classes.RISK_PREFIX}{i}": risk for i, risk in enumerate(risks)},
            **{f"carried_{i}": column for i, column in enumerate(carried)},
            **outcome_columns,
            **{
                key: values.size(self.dialect, table.column(alias, name), is_count=key == "count")
                for key, name in settings.size_columns.items()
            },
        }
        # Each class may be read separately, and every read must keep the same row of an id, so the
        # order does not depend on the class.
        order = [
            *self._repeat_order(time, risks[0] if risks else prediction),
            *risks[1:],
            *carried[: len(self.monitor.segments)],
        ]
        order += [table.column(alias, name).sql for name in filter(None, [settings.version])]
        if "event_time" in columns:
            columns["moment"] = outcomes.milliseconds(time)
        if (event_end := columns.pop("event_end", None)) is not None:
            is_after_event = (columns["outcome"] == 1.0) & (outcomes.milliseconds(time) > event_end)
            columns["is_after_event"] = sa.case((is_after_event, 1), else_=0)
            order.insert(0, columns["is_after_event"])
        if self.must_rank_scores:
            # BigQuery cannot partition by a floating-point number.
            days = (sa.cast(outcome_columns[n], sa.Integer) for n in outcomes.extra_group_columns)
            partition = [*keys, *days]
            columns["place"] = sa.func.row_number().over(partition_by=partition, order_by=order)
        labelled = (column.label(name) for name, column in columns.items())
        return self.dialect.materialized_subquery(
            sa.select(*labelled).select_from(source).where(*conditions)
        )

    def _repeat_order(self, time: TypedColumn, prediction: Expression) -> list[Expression]:
        """Return ORDER BY keys that sort the scores of one id, with the score to use first.

        The setting `predictions.repeats` says whether that is the first, the last or the highest
        score. Ties are broken in the same way on every run.
        """
        scored_at, earliest = time.sql, self.dialect.day_start(EARLIEST_VALID_DAY, time.column_type)
        if time.column_type == "text":
            scored_at, earliest = self.dialect.epoch_milliseconds(time), EARLIEST_VALID_MILLISECOND
        undated_last = sa.case((scored_at >= earliest, 0), else_=1)
        highest = sa.func.coalesce(prediction, values.INVALID_OUTCOME).desc()
        orders: dict[str | None, list[Expression]] = {
            "last": [undated_last, scored_at.desc(), highest],
            "highest": [undated_last, highest, scored_at],
        }
        return orders.get(self.monitor.predictions.repeats, [undated_last, scored_at, highest])
