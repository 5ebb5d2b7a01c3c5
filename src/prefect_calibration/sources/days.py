"""Reads the recent days: their predictions without outcomes, and their newly arrived events."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import Outcomes
from prefect_calibration.core.row_states import only_bad_rows
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.window_data import Bins, DayData, RowCounts, WindowData, score_cells
from prefect_calibration.core.windows import DAY, Window, each_day
from prefect_calibration.dialects.standard import Expression, double_literal
from prefect_calibration.sources.aggregate import JoinedRows
from prefect_calibration.sources.bins import BinCounts, count_bins
from prefect_calibration.sources.layout import Layout, SourceTable, outcome_ids
from prefect_calibration.sources.outcomes import EPOCH_ORDINAL, all_equal, join_keys, label_keys
from prefect_calibration.sources.rows import RowQuery
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import WindowSize


class DayRead(NamedTuple):
    """Holds the predictions of one day, and the series that occur in that day's rows."""

    data: DayData
    series: list[Series]


def without_outcomes(source: Source) -> Source:
    """Return a view of the source that reads only the predictions, in windows of one day.

    The view joins no outcomes, so no row is left out for a missing outcome. It also ignores the
    settings `features`, `predictions.challengers` and `predictions.person`.
    """
    monitor, table = source.monitor, (source.checked_layout or source.layout).predictions
    predictions = monitor.predictions.model_copy(update={"challengers": (), "person": ()})
    if predictions.repeats == "all":
        # Every score is used, so the ids need not be compared with each other. They are read only
        # to find the rows that lack the id by which their outcome would be joined.
        ids = predictions.id if source.row_query.needs_ids else ()
        predictions = predictions.model_copy(update={"repeats": None, "id": ids})
        table = replace(table, ids_are_unique=True, ids_are_verified=True)
    changes = {
        "window": "day",
        "predictions": predictions,
        "outcomes": Outcomes.model_construct(delay=timedelta()),
        "features": (),
    }
    predictions_only = Source(monitor.model_copy(update=changes))
    predictions_only.connector, predictions_only.names = source.connector, source.names
    predictions_only.layout = Layout(table, None)
    return predictions_only


def read_days(
    source: Source, days: Sequence[date], bins: Mapping[str, Bins], known: Mapping[date, DayRead]
) -> list[DayRead]:
    """Read the predictions of each day, without their outcomes.

    Args:
        bins: The bins in which to count each feature's values.
        known: The days whose scores this run has already read, from `days_of_window`.
    """
    predictions_only, reads = without_outcomes(source), dict(known)
    unknown = [Window(day, day + DAY) for day in days if day not in known]
    batches = predictions_only.batches(unknown, is_rough=True)
    for batch in predictions_only.map_concurrently(predictions_only.read, batches):
        reads |= {each.window.start: _summarise_day(source.monitor, each) for each in batch}
    in_order = [reads[day] for day in days]
    if not bins:
        return in_order
    counts = _count_bins_by_day(predictions_only, [each.data for each in in_order], bins)
    return [
        DayRead(replace(data, features=counts.get(data.day, {})), series)
        for data, series in in_order
    ]


def days_of_window(monitor: Monitor, window_data: WindowData) -> dict[date, DayRead]:
    """Split a window that has just been read into days, so that they need no query of their own.

    The result is empty if the window's tallies differ from what `read_days` would find. That is so
    if they leave out any prediction, or if outcomes can decide a row's weight or selection.
    """
    counts = window_data.row_counts
    has_selection = monitor.predictions.repeats not in (None, "all")
    if counts.usable < counts.predictions or has_selection or monitor.outcomes.followed_until:
        return {}
    scores = {
        series: Tally(each.day, each.prediction, each.rows, each.total, {"weight": each.weight})
        for series, each in window_data.tallies.items()
        if not series.is_challenger
    }
    reads = {}
    for day in each_day(window_data.window):
        parts = {series: each[each.day == day.toordinal()] for series, each in scores.items()}
        tallies = {series: each for series, each in parts.items() if len(each) or series == OVERALL}
        sizes = {series.name: [round(each.rows.sum()), 0] for series, each in tallies.items()}
        row_counts = RowCounts(usable=sizes.pop(ALL)[0], segments=sizes)
        reads[day] = _summarise_day(
            monitor, WindowData(Window(day, day + DAY), row_counts, tallies)
        )
    return reads


def _summarise_day(monitor: Monitor, day: WindowData) -> DayRead:
    """Reduce a window of one day to its row counts and the distribution of its scores."""
    counts = day.row_counts
    rows = {each.name: counts.predictions_in(each) for each in day.tallies}
    data = DayData(
        day.window.start,
        {name: count for name, count in rows.items() if count},
        {name: bad for name in rows if (bad := only_bad_rows(counts.left_out_of(name)))},
        {
            each.name: score_cells(tally, monitor.thresholds)
            for each, tally in day.tallies.items()
            if len(tally)
        },
    )
    return DayRead(data, list(day.tallies))


def _count_bins_by_day(
    predictions_only: Source, days: Sequence[DayData], bins: Mapping[str, Bins]
) -> dict[date, dict[str, dict[str, list[float]]]]:
    """Count the rows in each bin of each feature, by day, then series name, then feature name."""
    monitor = predictions_only.monitor.model_copy(update={"features": tuple(bins)})
    rows = replace(predictions_only.row_query, monitor=monitor)

    def count(batch: Sequence[WindowSize]) -> BinCounts:
        with predictions_only.connect() as connection:
            return count_bins(connection, rows, bins, [size.window for size in batch])

    sizes = [WindowSize(Window(each.day, each.day + DAY), each.size()) for each in days]
    batches = [each for each in predictions_only.group(sizes) if any(size.rows for size in each)]
    return {
        size.window.start: {
            series.name: {name: table[index].tolist() for name, table in features.items()}
            for series, features in counts.items()
            if any(table[index].any() for table in features.values())
        }
        for batch, counts in zip(
            batches, predictions_only.map_concurrently(count, batches), strict=True
        )
        for index, size in enumerate(batch)
    }


def read_arrivals(source: Source, scored: Window, seen: Window | None) -> dict[Series, Floats]:
    """Count the events of the predictions made during `scored`, by their day of arrival.

    An event arrives when it first appears in the source. Early warnings use these counts to learn
    how long that takes.

    Args:
        seen: The span in which an event must have arrived to be counted. None counts all events.

    Returns:
        An array for each series. Each row describes the events that share three dates:

        - Columns 0 to 2 are the dates of arrival, of the prediction and of the event, as ordinals.
        - Columns 3 and 4 are the sum of the events' sampling weights and the sum of their squares.
        - Column 5 is the number of events.
    """
    monitor = source.monitor
    targets = monitor.additional_scores if monitor.family.has_classes else {OVERALL: monitor}
    arrivals = {}
    for overall, class_monitor in targets.items():
        rows = replace(source.row_query, monitor=class_monitor, has_event_days=True)
        for series, cells in _read_event_cells(source, rows, scored, seen).items():
            arrivals[series.with_model_of(overall)] = cells
    return arrivals


def _read_event_cells(
    source: Source, rows: RowQuery, scored: Window, seen: Window | None
) -> dict[Series, Floats]:
    """Count the events of the predictions made during `scored`, by their day of arrival.

    This does the work of `read_arrivals` for the one score column that `rows` reads. A multiclass
    model needs a call for each class. The other arguments and the result are as in `read_arrivals`.
    """
    if seen:
        rows = replace(
            rows,
            layout=replace(rows.layout, predictions=_predictions_with_new_outcomes(rows, seen)),
        )
    monitor, joined = rows.monitor, JoinedRows(rows, [scored])
    keys = {
        "seen_day": joined.c.seen_day,
        "scored_day": joined.day(),
        "event_day": joined.c.event_day,
    }
    keys |= joined.labels()
    sums = rows.sums(joined.table)
    row_sums = {
        "total": sums["total"],
        "squared_total": sums.get("squared_total", sums["total"]),
        "events": joined.c.outcome if monitor.family.has_events else double_literal(1),
    }
    is_event = (joined.c.outcome > 0) & joined.c.event_day.is_not(None)
    per_row = joined.select(keys | row_sums, joined.is_usable, is_event)
    query = per_row.group([*keys], {name: sa.func.sum(per_row.c[name]) for name in row_sums})
    cells_by_series: dict[Series, dict[tuple[int, ...], Any]] = defaultdict(dict)
    with source.connect() as connection:
        for seen_day, scored_day, event_day, *rest in query.fetch_rows(connection):
            *labels, weight, squared_weight, count = rest
            first_seen = int(seen_day) + EPOCH_ORDINAL
            key = first_seen, int(scored_day), int(event_day) + EPOCH_ORDINAL
            if not seen or seen.start.toordinal() <= first_seen < seen.end.toordinal():
                cell = np.array([weight, squared_weight, count], dtype=float)
                for series in joined.series_containing(labels):
                    cells_by_series[series][key] = cells_by_series[series].get(key, 0.0) + cell
    return {
        series: np.array([(*key, *cell) for key, cell in sorted(cells.items())])
        for series, cells in cells_by_series.items()
    }


@dataclass(frozen=True)
class _FilteredTable(SourceTable):
    """Describes a source table whose rows are filtered whenever a query selects from it.

    Attributes:
        narrow: The function that builds the filtered query from an alias of the whole table.
    """

    narrow: Callable[[sa.FromClause], "sa.Select[*tuple[Any, ...]]"] = sa.select

    def new_alias(self, names: Sequence[str] = ()) -> sa.FromClause:
        return self.narrow(super().new_alias(names)).subquery()


def _predictions_with_new_outcomes(rows: RowQuery, seen: Window) -> SourceTable:
    """Return the predictions table, filtered to ids with an outcome that arrived during `seen`.

    The filter makes it cheap to read only the new events. If the outcomes' arrival time has an
    index, the database can find the few new outcomes first, and look up only their predictions.
    """
    monitor, dialect, predictions = rows.monitor, rows.dialect, rows.layout.predictions
    table, ids = rows.layout.outcomes or predictions, monitor.predictions.id
    outcome_id_names = outcome_ids(monitor) if rows.layout.outcomes else ids

    def is_new(alias: sa.FromClause) -> Expression:
        first, *fallbacks = (table.column(alias, name) for name in monitor.outcomes.time_columns)
        return sa.or_(
            dialect.during(first, seen.start, seen.end),
            *(
                first.sql.is_(None) & dialect.during(each, seen.start, seen.end)
                for each in fallbacks
            ),
        )

    def narrow(alias: sa.FromClause) -> "sa.Select[*tuple[Any, ...]]":
        if table is predictions and not rows.must_rank_scores:
            return sa.select(alias).where(is_new(alias))
        outcomes = table.new_alias()
        outcome_columns = [table.column(outcomes, name) for name in outcome_id_names]
        prediction_columns = [predictions.column(alias, name) for name in ids]
        keys = label_keys(join_keys(dialect, outcome_columns, predictions.column_types(ids)))
        new_ids = sa.select(*keys).where(is_new(outcomes)).distinct().subquery()
        ids_match = all_equal(
            join_keys(dialect, prediction_columns, table.column_types(outcome_id_names)),
            list(new_ids.c),
        )
        return sa.select(alias).join_from(new_ids, alias, ids_match)

    return _FilteredTable(**vars(predictions), narrow=narrow)
