"""Stores what was read from the source: windows, recent days, and tallies by feature bin."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from math import isclose, sqrt
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.serialization import from_plain, to_plain
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.window_data import (
    Bins,
    DayData,
    ExtraColumns,
    FeatureSums,
    RecentSummary,
    RowCounts,
    StoredWindow,
    WindowData,
)
from prefect_calibration.core.windows import ALL_TIME, Window, utc_now
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.classes import combine_classes, to_risk_ratios
from prefect_calibration.stats.sampling import RepeatEffects
from prefect_calibration.storage import tables
from prefect_calibration.storage.panels import PanelRepository, pack_tally, unpack_tally
from prefect_calibration.storage.tables import (
    Condition,
    Repository,
    binned_tallies,
    bins,
    days,
    readings,
    recent,
    settings,
    tallies,
)

DATA_CHECKSUM_COUNT = 7
"""The number of leading values of `series_checksums` that do not depend on the settings."""

NO_FEATURES = FeatureSums(sums=[], too_varied=[])
MeasuredSeries = Mapping[Series, tuple[Tally, Panel]]
"""Holds the tally and the panel to store for each series of one window.

The tally has been coarsened to its stored size. The panel was computed before the coarsening.
"""
_NO_SPAN = Window(date(1970, 1, 1), date(1970, 1, 1))
"""The key of bins that belong to no reference."""
_DAY_ARRAY_WIDTHS = {"scores": 3, "arrivals": 5}
"""The number of columns in the arrays of each `DayData` field that is stored as bytes."""


def series_checksums(
    window_data: WindowData, series: Series, thresholds: Sequence[float]
) -> list[float]:
    """Return checksums that show whether a series of a window has changed between two reads.

    The first `DATA_CHECKSUM_COUNT` values are sums that change if any score, outcome or day does.
    The rest are the number of missing outcomes, any design effects, a sum of the group codes of
    each column in `recalibration.by`, and the decision thresholds.
    """
    tally, sums = window_data.tallies[series], []
    day = tally.day - window_data.window.start.toordinal() + 1
    for weight in (tally.weight, tally.total):
        sums += [weight.sum(), weight @ day, weight @ tally.prediction]
    sums += [tally.weight @ tally.prediction**2, window_data.row_counts.missing_outcomes_in(series)]
    sums += filter(None, RepeatEffects.of(tally))
    sums += (tally.rows @ np.sin(codes.clip(-1e100)) for codes in tally.groups.values())
    return [*map(float, sums), *thresholds]


def comparable_row_counts(stored_counts: Mapping[str, Any]) -> RowCounts:
    """Rebuild a window's `RowCounts` from their stored JSON, in a form that `==` can compare.

    Floating-point sums are dropped, because their last digits vary from one read to the next.
    """
    # A real change in the dropped sums is still noticed, through `series_checksums`.
    pairs: dict[str, Any] = {name: {} for name in stored_counts.get("pairs", ())}
    reports = dict.fromkeys(stored_counts.get("reports", ()), 0.0)
    return RowCounts(**{**stored_counts, "days": (), "pairs": pairs, "reports": reports})


def filter_features(features: FeatureSums | None, is_wanted: Callable[[str], bool]) -> FeatureSums:
    """Return a window's sums of feature values, for the features whose names satisfy `is_wanted`.

    Any breakdown by segment is dropped. If `features` is None, the result is empty.
    """
    features = features or NO_FEATURES
    return FeatureSums(
        sums=[item for item in features["sums"] if is_wanted(item["feature"])],
        too_varied=[name for name in features["too_varied"] if is_wanted(name)],
    )


def feature_sums_match(stored: FeatureSums, read: FeatureSums | None) -> bool:
    """Return whether the stored and the newly read feature sums are equal apart from rounding."""
    read = read or NO_FEATURES
    before, after = (
        {
            (item["feature"], item["level"]): _comparable_sums(*item["top"])
            + _comparable_sums(*item["rest"])
            for item in features["sums"]
        }
        for features in (stored, read)
    )
    if before.keys() != after.keys() or set(stored["too_varied"]) != set(read["too_varied"]):
        return False
    return all(sums_match(before[key], sums) for key, sums in after.items())


def _comparable_sums(count: float, total: float, squares: float) -> list[float]:
    """Return a feature's count, sum and sum of squares, with the sum moved away from 0.

    Two reads are compared by the relative difference of these figures. For a sum near 0, rounding
    error alone would make that difference large.
    """
    # The offset cannot cancel the sum, because |total| <= sqrt(count * squares).
    return [count, total + 2 * sqrt(count * squares), squares]


def sums_match(stored: Sequence[float] | None, read: Sequence[float]) -> bool:
    """Return whether two lists of sums are equal, allowing a relative difference of 1e-10.

    Rounding errors vary, because a database may add rows in a different order on each read.
    """
    if stored is None or len(stored) != len(read):
        return False
    return all(isclose(a, b, rel_tol=1e-10) for a, b in zip(stored, read, strict=True))


class WindowChange(NamedTuple):
    """Describes how a newly read window differs from its stored revision.

    Attributes:
        window_data: The window data that was just read.
        revision: The number of the stored revision, or 0 if the window is not stored.
        series: The series that have changed.
        checksums: The checksums of every series that was read, changed or not, by series name.
    """

    window_data: WindowData
    revision: int
    series: list[Series]
    checksums: dict[str, list[float]]


class WindowRepository(PanelRepository):
    """Reads and writes a monitor's windows, with their revisions, tallies and panels.

    If the user removes a segment column or a challenger from the settings, its series stay in the
    store. They are no longer listed in `series`, or in a loaded window's row counts by series.
    """

    @cached_property
    def series(self) -> dict[str, Series]:
        """The stored series that the monitor's current settings still include, by name."""
        stored = (
            Series(row.slice, row.slice_column, row.model, row.target, bool(row.is_challenger))
            for row in self.connection.execute(self._select(tables.series))
        )
        overall_series = {OVERALL, *self.monitor.additional_scores}
        columns = {None, *self.monitor.segments}
        has_versions = bool(self.monitor.predictions.version)
        listed = (
            series
            for series in stored
            if (series.served if has_versions else series).overall in overall_series
            and series.column in columns
        )
        return {series.name: series for series in (OVERALL, *listed)}

    def versions_of(self, series: Series) -> list[Series]:
        """Return each model version's series with the same segment and class as `series`.

        `series` itself must cover all versions. For example, `all` gives `v1 / all` and `v2 / all`.
        """
        return [each for each in self.series.values() if each.served == series and each != series]

    def by_start(self, span: Window = ALL_TIME) -> dict[date, StoredWindow]:
        """Return the current revision of each window that starts in `span`.

        The result is keyed by each window's first day, in date order.
        """
        c, windows = readings.c, {}
        columns = c.window_start, c.window_end, c.revision, c.last_read_at, c.profile, c.asked
        for row in self.connection.execute(self._select_current(readings, span, *columns)).all():
            segments = {k: v for k, v in row.profile["segments"].items() if k in self.series}
            windows[row.window_start] = StoredWindow(
                Window(row.window_start, row.window_end),
                row.revision,
                RowCounts(**{**row.profile, "segments": segments}),
                row.last_read_at,
                row.asked and from_plain(ExtraColumns, row.asked),
            )
        return windows

    def consecutive(self, span: Window) -> list[StoredWindow]:
        """Return the stored windows from the start of `span`, stopping at the first missing one."""
        stored, start, consecutive = self.by_start(span), span.start, []
        while start in stored:
            consecutive.append(stored[start])
            start = stored[start].window.end
        return consecutive

    def tallies(self, span: Window, series: Series) -> dict[date, Tally]:
        """Return the current tally of a series in each window of `span`, by window start."""
        c = tallies.c
        query = self._select_current(tallies, span, c.window_start, c.cells, c.cell_columns)
        rows = self.connection.execute(query.where(c.segment == series.name))
        by_start = {start: unpack_tally(cells, names) for start, cells, names in rows}
        if not all(by_start.values()):
            by_class = [self.tallies(span, each) for each in self._class_series(series).values()]
            for start, tally in by_start.items():
                if not tally and (parts := [each[start] for each in by_class if start in each]):
                    by_start[start] = combine_classes(parts)
        return by_start

    def _class_series(self, series: Series) -> dict[str, Series]:
        """Return the series of each class that `series` pools, by the label of the class."""
        classes = () if series.target else self.monitor.predictions.classes
        return {label: replace(series, target=label) for label, _ in classes}

    def panels(self, span: Window, name: str | None = None) -> dict[str, dict[date, Panel]]:
        """Return the current panels of the windows in `span`, by series name and window start.

        Args:
            name: The name of the only series to load, or None to load all series.
        """
        query = self._select_current(tallies, span)
        wanted = [each for each in self.series.values() if name in (None, each.name)]
        if name:
            names = (each.name for series in wanted for each in self._class_series(series).values())
            query = query.where(tallies.c.segment.in_([name, *names]))
        panels: dict[str, dict[date, Panel]] = defaultdict(dict)
        for row, panel in self._load_panels(query):
            panels[row.segment][row.window_start] = panel
        for series in wanted:
            class_series = self._class_series(series).items()
            for start, panel in panels.get(series.name, {}).items():
                if class_series and panel.rows and not panel.classes:
                    classes = {
                        label: replace(panels[each.name][start], missing_outcomes=0)
                        for label, each in class_series
                    }
                    panels[series.name][start] = replace(panel, classes=classes)
        return defaultdict(dict, {key: panels[key] for key in panels if name in (None, key)})

    def series_sizes(self) -> dict[tuple[str, date], tuple[int, int]]:
        """Return the number of rows in each series of each stored window.

        Returns:
            A mapping from (series name, window start) to (rows with an outcome, rows without one).
        """
        c = tallies.c
        columns = c.segment, c.window_start, c.row_count, c.missing_outcomes
        result = self.connection.execute(self._select_current(tallies, ALL_TIME, *columns))
        return {(name, start): (rows, missing) for name, start, rows, missing in result}

    def feature_sums(self, span: Window) -> dict[date, FeatureSums]:
        """Return the stored sums of feature values of each window in `span`, by window start.

        The sums show how each feature differs between the highest-risk rows and the rest. Features
        that are no longer in the monitor's settings are left out.
        """
        query = self._select_current(readings, span, readings.c.window_start, readings.c.features)
        is_listed, by_start = self.monitor.features.__contains__, {}
        for start, sums in self.connection.execute(query):
            if sums:
                by_start[start] = filter_features(sums, is_listed)
                if segments := sums.get("segments"):
                    by_start[start]["segments"] = {
                        name: filter_features(segment_sums, is_listed)
                        for name, segment_sums in segments.items()
                    }
        return by_start

    def feature_sums_by_series(self, span: Window) -> dict[str, dict[date, FeatureSums]]:
        """Return the sums of feature values in the windows of `span`, by series name and start."""
        by_series: dict[str, dict[date, FeatureSums]] = defaultdict(dict)
        for start, sums in self.feature_sums(span).items():
            for name, series_sums in {ALL: sums, **sums.get("segments", {})}.items():
                if name in self.series:
                    by_series[name][start] = series_sums
        return by_series

    def find_changes(
        self, read_windows: Sequence[WindowData], recheck_after: date
    ) -> dict[Window, WindowChange]:
        """Compare newly read windows with the store, and return the changes by window.

        A window that matches its current revision apart from rounding is left out.

        Args:
            recheck_after: Release 0.1.0 of this package rejected any window with a bad row. If such
                a window ends after this day, it counts as changed, so that it is checked again.
        """
        rows, thresholds, changes = self._current_rows(read_windows), self.monitor.thresholds, {}
        for window_data in read_windows:
            signature = {
                each.name: series_checksums(window_data, each, thresholds)
                for each in window_data.tallies
            }
            change = WindowChange(window_data, 0, list(window_data.tallies), signature)
            if stored := rows.get(window_data.window.start):
                changed = [
                    series
                    for series in window_data.tallies
                    if not sums_match(stored.signature.get(series.name), signature[series.name])
                ]
                change = change._replace(revision=stored.revision, series=changed)
                if not changed and self._has_same_counts_and_features(
                    change, stored, recheck_after
                ):
                    continue
            changes[window_data.window] = change
        return changes

    def add_revisions(
        self, revisions: Sequence[tuple[WindowChange, MeasuredSeries]]
    ) -> list[tuple[WindowChange, MeasuredSeries]]:
        """Store a new revision of each changed window, and return the pairs that were stored.

        A window is skipped if another run has revised it since this run compared it with the store.

        Args:
            revisions: One pair for each window. The first item describes the change, and the second
                holds the tally and panel of each series that changed.
        """
        rows = self._current_rows([change.window_data for change, _ in revisions])
        times = dict.fromkeys(("created_at", "last_read_at"), utc_now())
        added, window_rows, tally_rows = [], [], []
        for change, measured in revisions:
            start, end = change.window_data.window.start, change.window_data.window.end
            stored = rows.get(start)
            if (stored.revision if stored else 0) != change.revision:
                continue
            row = self._merge_with_stored(change, stored)
            if stored:
                removed_names = stored.signature.keys() - row["signature"].keys()
                is_outdated = tallies.c.segment.in_(
                    [*removed_names, *(series.name for series in measured)]
                )
                self._update(readings, readings.c.window_start == start, is_current=False)
                self._update(
                    tallies, tallies.c.window_start == start, is_outdated, is_current=False
                )
            key = {"window_start": start, "revision": change.revision + 1, "is_current": True}
            added.append((change, measured))
            window_rows.append({**key, **row, **times, "window_end": end})
            tally_rows += [key | _tally_row(series, *pair) for series, pair in measured.items()]
        self._insert(readings, window_rows)
        self._register_series({series for _, measured in added for series in measured})
        packed = self._store_panels(
            [replace(panel, classes={}) for _, measured in added for _, panel in measured.values()]
        )
        self._insert(tallies, (row | panel for row, panel in zip(tally_rows, packed, strict=True)))
        return added

    def mark_read(self, starts: Sequence[date]) -> None:
        """Record that the windows with these starts were just read under the current settings."""
        is_read = readings.c.window_start.in_(starts), readings.c.is_current
        self._update(
            readings, *is_read, last_read_at=utc_now(), asked=to_plain(self.monitor.extra_columns)
        )

    def mark_for_rereading(self, read_before: datetime) -> None:
        """Mark every window that was last read before `read_before` as needing to be read again."""
        self._update(
            readings, readings.c.is_current, readings.c.last_read_at < read_before, asked=None
        )

    def record_outcome_count(self, outcome_rows: int, today: date) -> date:
        """Record the source's number of outcome rows, and return the day on which it last changed.

        That day shows how recently outcomes were loaded. It is `today` if the count differs from
        the one recorded before.
        """
        has_changed: Condition = settings.c.outcome_rows.is_distinct_from(outcome_rows)
        has_changed |= settings.c.outcome_rows_since > today
        self._update(settings, has_changed, outcome_rows=outcome_rows, outcome_rows_since=today)
        since: date = self.connection.scalar(self._select(settings, settings.c.outcome_rows_since))
        return since

    def _select_current(
        self, table: sa.Table, span: Window, *columns: Any
    ) -> "sa.Select[*tuple[Any, ...]]":
        """Return a query for a table's current revisions of the windows in `span`, in order."""
        start = table.c.window_start
        query = self._select(table, *columns).where(table.c.is_current)
        return query.where(start >= span.start, start < span.end).order_by(start)

    def _current_rows(self, read_windows: Sequence[WindowData]) -> dict[date, Any]:
        """Return the current database row of each given window that is stored, by window start."""
        is_read = readings.c.window_start.in_([each.window.start for each in read_windows])
        rows = self.connection.execute(self._select_current(readings, ALL_TIME).where(is_read))
        return {row.window_start: row for row in rows}

    def _has_same_counts_and_features(
        self, change: WindowChange, stored: Any, recheck_after: date
    ) -> bool:
        """Return whether a newly read window has the stored row counts and sums of feature values.

        Args:
            stored: The store's record of the window's current revision.
            recheck_after: Release 0.1.0 of this package rejected any window with a bad row. If such
                a window ends after this day, the result is false, so that it is checked again.
        """
        before = comparable_row_counts(stored.profile)
        after = comparable_row_counts(self._merge_with_stored(change, stored)["profile"])
        # A new read never has the mark `is_voided`, so copy it to the windows that are too old to
        # be checked again.
        if before.is_voided and change.window_data.window.end <= recheck_after:
            after = replace(after, segment_faults={}, at_stake={}, is_voided=True)
        sums = filter_features(stored.features, self.monitor.features.__contains__)
        return before == after and feature_sums_match(sums, change.window_data.features)

    def _merge_with_stored(self, change: WindowChange, stored: Any) -> dict[str, Any]:
        """Return the column values for a window's new revision in the table `readings`.

        The values come from the new read. If the window's source rows are unchanged, the revision
        also keeps the stored figures of series and features that are no longer in the settings.

        Args:
            stored: The store's record of the window's current revision, or None if there is none.
        """
        window_data, signature = change.window_data, change.checksums
        row_counts = {**vars(window_data.row_counts), "labels": list(window_data.row_counts.labels)}
        features = window_data.features
        if stored:
            # Values that were not read again are valid only if the window's rows are unchanged.
            has_same_rows = sums_match(
                stored.signature[ALL][:DATA_CHECKSUM_COUNT], signature[ALL][:DATA_CHECKSUM_COUNT]
            )
            unlisted = stored.signature.keys() - self.series.keys() if has_same_rows else set()
            signature = {name: stored.signature[name] for name in unlisted} | signature
            unlisted_counts = {name: stored.profile["segments"][name] for name in unlisted}
            row_counts["segments"] = unlisted_counts | row_counts["segments"]
            if stored.features and has_same_rows:
                unlisted_features = filter_features(
                    stored.features, lambda name: name not in self.monitor.features
                )
                read_features = features or NO_FEATURES
                features = FeatureSums(
                    sums=read_features["sums"] + unlisted_features["sums"],
                    too_varied=read_features["too_varied"] + unlisted_features["too_varied"],
                    segments=read_features.get("segments", {}),
                )
        extra_columns = to_plain(self.monitor.extra_columns)
        return {
            "profile": row_counts,
            "signature": signature,
            "features": features,
            "asked": extra_columns,
        }

    def _register_series(self, new_series: Iterable[Series]) -> None:
        """Add any unknown series to the table `series`, and clear the cached `series` property."""
        registered = set(
            self.connection.scalars(self._select(tables.series, tables.series.c.segment))
        )
        self._insert(
            tables.series,
            (
                {
                    "segment": series.name,
                    "model": series.model,
                    "target": series.target,
                    "slice": series.segment,
                    "slice_column": series.column,
                    "is_challenger": series.is_challenger,
                }
                for series in sorted(new_series, key=lambda series: series.name)
                if series.name not in registered
            ),
        )
        vars(self).pop("series", None)


def _tally_row(series: Series, tally: Tally, panel: Panel) -> dict[str, Any]:
    tally = to_risk_ratios(tally)
    return {
        "segment": series.name,
        "row_count": panel.rows,
        "events": _event_count(panel),
        "missing_outcomes": panel.missing_outcomes,
        "cells": pack_tally(tally),
        "cell_columns": list(tally.columns),
    }


def _event_count(panel: Panel) -> int | None:
    """Return the number of events that the SQL views use to recognise a small group.

    For a rate model, an event is a row with a non-zero outcome. For a multiclass model, it is a row
    outside the commonest class. A regression has no events, and gets None.
    """
    family = FAMILIES[panel.kind]
    if panel.events is None and family.sample_size_noun != "rows":
        return round(family.panel_sample_size(panel))
    return panel.events


class BinRepository(Repository):
    """Stores the bins of each feature, and tallies whose cells are grouped by those bins.

    The tallies are used to search for the cause of an incident.
    """

    def bins(self, span: Window) -> dict[str, Bins]:
        """Return the stored bins that were computed from the rows of `span`, by feature name."""
        is_span = bins.c.span_start == span.start, bins.c.span_end == span.end
        stored = self.connection.scalar(self._select(bins, bins.c.bins).where(*is_span))
        return {name: from_plain(Bins, plain) for name, plain in (stored or {}).items()}

    def group_bins(self) -> dict[str, Bins]:
        """Return the bins of the features in `recalibration.by`, which never change once stored."""
        by = self.monitor.recalibration.by
        return {
            name: each for name, each in (self.bins(_NO_SPAN) if by else {}).items() if name in by
        }

    def add_group_bins(self, new_bins: Mapping[str, Bins]) -> None:
        self.add_bins(_NO_SPAN, new_bins)

    def add_bins(self, span: Window, new_bins: Mapping[str, Bins]) -> dict[str, Bins]:
        """Store the bins of more features for `span`, and return all of its bins by feature name.

        A feature that already has stored bins keeps them.
        """
        all_bins = {**new_bins, **self.bins(span)}
        self._delete(bins, bins.c.span_start == span.start, bins.c.span_end == span.end)
        plain = {name: to_plain(feature_bins) for name, feature_bins in all_bins.items()}
        self._insert(bins, [{"span_start": span.start, "span_end": span.end, "bins": plain}])
        return all_bins

    def has_tally(self, span: Window, series: Series) -> bool:
        """Return whether any tally by feature bin is stored for this span and series."""
        query = self._select(binned_tallies, binned_tallies.c.cut_by).where(
            *_matches_span_and_series(span, series)
        )
        return self.connection.execute(query).first() is not None

    def tally(self, span: Window, series: Series, bins_hash: str) -> tuple[str, Tally] | None:
        """Return the stored tally of a span and series, grouped by feature bin, or else None.

        Args:
            bins_hash: A hash of the bins by which the tally is grouped.

        Returns:
            The pair (revisions hash, tally). The hash identifies the revisions that the span's
                windows had when the tally was read from the source. If the windows have been
                revised since, the tally is out of date.
        """
        c = binned_tallies.c
        query = self._select(binned_tallies).where(
            *_matches_span_and_series(span, series), c.cut_by == bins_hash
        )
        row = self.connection.execute(query).first()
        return (row.revisions, unpack_tally(row.cells, row.cell_columns)) if row else None

    def save_tally(
        self, span: Window, series: Series, bins_hash: str, revisions_hash: str, tally: Tally
    ) -> None:
        """Store a tally grouped by feature bin, replacing any for this span, series and bins.

        Args:
            bins_hash: A hash of the bins by which the tally is grouped.
            revisions_hash: A hash of the revisions that the span's windows had when the tally was
                read from the source. It later shows whether the tally is out of date.
        """
        self._delete(
            binned_tallies,
            *_matches_span_and_series(span, series),
            binned_tallies.c.cut_by == bins_hash,
        )
        key = {"span_start": span.start, "span_end": span.end, "segment": series.name}
        cells = {"cells": pack_tally(tally), "cell_columns": list(tally.columns)}
        self._insert(
            binned_tallies, [{**key, **cells, "cut_by": bins_hash, "revisions": revisions_hash}]
        )


def _matches_span_and_series(span: Window, series: Series) -> list[Condition]:
    """Return the SQL conditions that select one span and series in the table `binned_tallies`."""
    c = binned_tallies.c
    return [c.span_start == span.start, c.span_end == span.end, c.segment == series.name]


class DayRepository(Repository):
    """Stores the data of each recent day, and the result of the last check of those days."""

    def all(self) -> dict[date, DayData]:
        """Return the data of every stored day, in date order."""
        rows = self.connection.execute(self._select(days).order_by(days.c.day))
        return {row.day: _unpack_day(row) for row in rows}

    def save(self, changed: Iterable[DayData], dropped: Collection[date] = ()) -> None:
        """Insert or replace the days in `changed`, and delete the days in `dropped`."""
        rows = [_pack_day(day) for day in changed]
        days_to_delete = [*dropped, *(row["day"] for row in rows)]
        for first in range(0, len(days_to_delete), 500):
            self._delete(days, days.c.day.in_(days_to_delete[first : first + 500]))
        self._insert(days, rows)

    def saved_state(self) -> dict[str, Any]:
        """Return the JSON state that the last check of recent days saved for the next check."""
        return self.connection.scalar(self._select(recent, recent.c.memory)) or {}

    def summary(self, as_of: date | None = None) -> RecentSummary | None:
        """Return the stored summary of the recent days, or None if there is none.

        If `as_of` is given, a summary that was made for a later day is ignored.
        """
        plain = self.connection.scalar(self._select(recent, recent.c.summary))
        summary = from_plain(RecentSummary, plain) if plain else None
        return summary if summary and summary.as_of <= (as_of or date.max) else None

    def save_check(self, memory: Mapping[str, Any], summary: RecentSummary | None) -> None:
        """Store the result of a check of recent days, replacing that of the previous check.

        Args:
            memory: The JSON state from which the next check resumes.
        """
        self._delete(recent)
        self._insert(recent, [{"memory": dict(memory), "summary": summary and to_plain(summary)}])


def _pack_day(day: DayData) -> dict[str, Any]:
    """Convert one recent day's data to a row of the table `days`.

    The day's NumPy arrays are concatenated and compressed into the column `cells`. The JSON column
    `counts` holds the other fields, and each array's series name and length for unpacking.
    """
    plain = {key: value for key, value in vars(day).items() if key != "day"}
    flat = [np.empty(0)]
    for key in _DAY_ARRAY_WIDTHS:
        if (arrays := plain[key]) is not None:
            plain[key] = [[name, len(cells)] for name, cells in arrays.items()]
            flat += [cells.ravel() for cells in arrays.values()]
    cells = zlib.compress(np.concatenate(flat).astype("<f8").tobytes(), 3)
    return {"day": day.day, "counts": plain, "cells": cells}


def _unpack_day(row: "sa.Row[*tuple[Any, ...]]") -> DayData:
    """Rebuild one recent day's data from its row in the table `days`."""
    flat, plain, start = np.frombuffer(zlib.decompress(row.cells), "<f8"), dict(row.counts), 0
    for key, width in _DAY_ARRAY_WIDTHS.items():
        if (lengths := plain[key]) is not None:
            plain[key] = {}
            for name, length in lengths:
                plain[key][name] = flat[start : start + length * width].reshape(length, width)
                start += length * width
    return DayData(row.day, **plain)
