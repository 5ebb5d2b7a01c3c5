"""Builds the timelines of a monitor's mature windows from the store."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple, Self

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import PERFECT, ExclusionEffect, exclusion_effect
from prefect_calibration.core.evidence import EndReason
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.series import ALL, MIN_GROUP_SIZE, OVERALL, Series, group_versions
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.validation_sums import ValidationSums
from prefect_calibration.core.verdicts import Verdict
from prefect_calibration.core.window_data import QualityResult, StoredWindow, pool_scores
from prefect_calibration.core.windows import ALL_TIME, DAY, Window
from prefect_calibration.registry.records import (
    Activation,
    needs_correction,
    to_raw_scores,
    to_served_scores,
)
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.timeline.periods import (
    MIN_REFERENCE_WINDOWS,
    NO_ROWS,
    Period,
    Reference,
    SegmentTimelines,
    Timeline,
    choose_reference,
    describe_data_shortage,
    usable_tally,
)

MIN_ROWS_TO_STANDARDISE = 50
"""The number of rows needed to estimate the scores' mean and spread when there is no reference."""
MAX_CACHED_VALUES = 12_000_000
"""The number of array elements at which a `TallyCache` stops accepting tallies."""
PERFECT_REFERENCE_SPAN = Window(date.min, date.min)
"""The empty span that stands for a reference of perfect calibration, here and in the store."""
_INITIAL_SEARCH_WINDOWS = 8
ReferenceRows = Window | ValidationSums
"""Says which rows a reference consists of: those of a span of windows, or a validation set."""


class VersionUsage(NamedTuple):
    """Counts the rows that one model version scored in one window of one segment.

    Attributes:
        start: The first day of the window.
        rows: The number of rows that this version scored.
        total: The number of rows that all versions scored together.
        is_usable: Whether the window passed the quality checks. A failed window may be only partly
            loaded, so a lack of rows in it does not show that the version was replaced.
        is_replaced_overall: Whether the version has been replaced in the segment `all`. If so, it
            counts as replaced in this segment too, whatever its rows here.
    """

    start: date
    rows: int
    total: int
    is_usable: bool = True
    is_replaced_overall: bool = False


def spans_in_use(usage: Iterable[VersionUsage]) -> list[Window]:
    """Return the spans in which a model version was in use, from its row counts in each window.

    A version comes into use once it has scored ten rows, so that reports never name a version that
    applies to only a small group. It counts as replaced once it has missed `TUNING.min_missed_rows`
    rows in consecutive windows in which it scored few or none. In each such window,

        missed rows = the version's highest share so far * all rows - the version's rows

    A span that has not ended has the end `date.max`.

    >>> days = [date(2025, 1, day) for day in range(1, 7)]
    >>> version_rows, all_rows = [90, 0, 40, 1, 0, 80], [90, 0, 90, 90, 90, 90]
    >>> spans = spans_in_use(map(VersionUsage, days, version_rows, all_rows))
    >>> [(span.start.day, span.end.day) for span in spans]
    [(1, 4), (6, 31)]
    """
    spans: list[Window] = []
    peak_share = missed_rows = rows_so_far = 0.0
    for start, rows, total, is_usable, is_ruled_out in usage:
        is_open = bool(spans) and spans[-1].end == date.max
        min_rows = min(MIN_GROUP_SIZE, TUNING.straggler_share * peak_share * total)
        rows_so_far += rows
        if rows > 0 and rows >= min_rows and rows_so_far >= MIN_GROUP_SIZE and not is_ruled_out:
            if not is_open:
                spans.append(Window(start, date.max))
                peak_share = 0.0
            peak_share, missed_rows = max(peak_share, rows / total), 0.0
        elif is_open:
            missed_rows += (peak_share * total - rows) * is_usable
            if is_ruled_out or missed_rows >= TUNING.min_missed_rows:
                spans[-1] = Window(spans[-1].start, start)
    return spans


def is_in_use(spans: Iterable[Window], day: date) -> bool:
    return any(day in span for span in spans)


def version_arrivals(verdicts: Sequence[Verdict]) -> list[tuple[date, str]]:
    """Find the windows in which a model version came into use, or came back into use.

    Args:
        verdicts: The verdicts on the segment `all` with its versions pooled, oldest first.

    Returns:
        Pairs of the window's first day and the version's name.
    """
    versions_by_day = [
        (verdict.window.start, verdict.evidence.versions)
        for verdict in verdicts
        if verdict.evidence.versions
    ]
    return [
        (day, name)
        for (_, previous), (day, current) in pairwise(versions_by_day)
        for name in current
        if name not in previous
    ]


class TallyCache:
    """Caches the tallies that a run has stored or loaded, by series, window and revision.

    A revision never changes, so an entry cannot go stale.
    """

    def __init__(self) -> None:
        self._tallies_by_revision: dict[tuple[Series, date, int], Tally] = {}
        self._cached_values = 0

    def put(
        self, series: Series, start: date, revision: int, tally: Tally, *, is_required: bool = False
    ) -> None:
        """Cache the tally of the window that begins on `start`, if it fits or `is_required`."""
        if is_required or self._cached_values < MAX_CACHED_VALUES:
            self._tallies_by_revision[series, start, revision] = tally
            self._cached_values += len(tally) * len(tally.columns)

    def get(
        self, stored: StoreTransaction, series: Series, windows: Sequence[StoredWindow]
    ) -> list[Tally]:
        """Return the series' tally for each window, loading uncached ones from the store."""
        tallies = {
            stored_window.window: self._tallies_by_revision.get(
                (series, stored_window.window.start, stored_window.revision)
            )
            for stored_window in windows
        }
        if uncached := [
            stored_window for stored_window in windows if tallies[stored_window.window] is None
        ]:
            span = Window(uncached[0].window.start, uncached[-1].window.end)
            loaded = stored.windows.tallies(span, series)
            for stored_window in uncached:
                tally = tallies[stored_window.window] = loaded.get(
                    stored_window.window.start, NO_ROWS
                )
                self.put(series, stored_window.window.start, stored_window.revision, tally)
        return [tally or NO_ROWS for tally in tallies.values()]


def windows_to_judge(stored: StoreTransaction, span: Window) -> list[StoredWindow]:
    """Return the stored windows of `span`, and any later windows that have already been judged.

    The later windows are included because their verdicts depend on the windows of `span`. If a
    window is missing from the store, the list stops at that gap.
    """
    judged_before = (stored.verdicts.latest_start() or date.min) + DAY
    return stored.windows.consecutive(Window(span.start, max(span.end, judged_before)))


def exclusion_in(
    stored: StoreTransaction, series: Series, stored_window: StoredWindow
) -> ExclusionEffect | None:
    """Return how exclusions affect a series in a window, or None if no row is excluded."""
    if not stored.monitor.excludes_any_of(stored_window.window):
        return None
    present = [stored.windows.series[name] for name in stored_window.row_counts.segments]
    return exclusion_effect(stored.monitor.exclude, series, stored_window.window, present)


class TimelineBuilder:
    """Builds the timeline of any series from the stored windows, with the scores as served.

    The builder reads the store inside one transaction, and writes nothing.

    Attributes:
        windows: The windows that have been through the quality checks, oldest first.
        checks: The result of the quality checks of each window, by the window's first day.
        are_checks_current: Whether the results in `checks` are all up to date. It is False if
            another run has revised a window since the checks were made.
    """

    def __init__(
        self,
        stored: StoreTransaction,
        windows: Sequence[StoredWindow],
        checks: Mapping[date, QualityResult],
        cache: TallyCache | None = None,
    ) -> None:
        self.stored, self.monitor, self.family = stored, stored.monitor, stored.monitor.family
        self.windows, self.checks, self.are_checks_current = windows, checks, True
        self.registry = stored.decisions.load_registry()
        self._tally_cache = cache or TallyCache()
        self._spans_in_use: dict[Series, list[Window]] = {}
        self._segment_columns: dict[Window, set[str | None]] = {}
        self._convert_scores = to_served_scores

    def with_raw_scores(self, cache: TallyCache | None = None) -> Self:
        """Return a builder whose periods hold the model's raw scores, and not the served ones.

        Args:
            cache: Tallies to use in place of the stored ones.
        """
        raw = copy(self)
        raw._convert_scores, raw._tally_cache = to_raw_scores, cache or self._tally_cache
        return raw

    @classmethod
    def for_current_reference(
        cls,
        stored: StoreTransaction,
        cache: TallyCache,
        checks: Mapping[date, QualityResult] | None = None,
    ) -> Self:
        """Create a builder over the consecutive windows to which the current reference applies.

        If a window has been revised since its quality checks were run, that window and all later
        ones are left out.

        Args:
            checks: New results of the quality checks. By default, the stored results are used.
        """
        checks = stored.verdicts.checks() if checks is None else checks
        checks = {
            day: check for day, check in checks.items() if day >= stored.verdicts.reference_start
        }
        windows = windows_to_judge(stored, Window(min(checks), max(checks) + DAY)) if checks else []
        revisions = {day: check.revision for day, check in checks.items()}
        checked = list(takewhile(lambda w: revisions.get(w.window.start) == w.revision, windows))
        builder = cls(stored, checked, checks, cache)
        builder.are_checks_current = len(checked) == len(windows) == len(checks)
        return builder

    @classmethod
    def for_judged_windows(cls, stored: StoreTransaction, cache: TallyCache | None = None) -> Self:
        """Create a builder over all judged windows, even those before the current reference."""
        checks = stored.verdicts.checks()
        windows = [
            stored_window
            for day, stored_window in stored.windows.by_start().items()
            if day in checks
        ]
        return cls(stored, windows, checks, cache)

    @property
    def span(self) -> Window:
        """The span that the builder's windows cover. The builder must have at least one window."""
        return Window(self.windows[0].window.start, self.windows[-1].window.end)

    @cached_property
    def first_seen(self) -> dict[Series, date]:
        """Maps each series, except challengers, to the start of its first window."""
        first_days: dict[str, date] = {}
        series_by_name = self.stored.windows.series
        for stored_window in self.windows:
            for name in (ALL, *stored_window.row_counts.segments):
                first_days.setdefault(name, stored_window.window.start)
        return {
            series_by_name[name]: day
            for name, day in first_days.items()
            if not series_by_name[name].is_challenger
        }

    def segments_of(self, overall: Series) -> list[Series]:
        """Return the series of each segment into which `overall` is divided.

        `overall` is the series of the segment `all` for one model and class, and is not included.
        """
        return [each for each in self.first_seen if each.overall == overall and not each.is_overall]

    def windows_in(self, span: Window) -> list[StoredWindow]:
        """Return the stored windows that start in `span`."""
        return [
            stored_window for stored_window in self.windows if stored_window.window.start in span
        ]

    # The rows, with their served scores

    def periods(self, series: Series, span: Window) -> list[Period]:
        """Return a series' period for each window that starts in `span`.

        The periods' tallies hold served scores, and omit excluded rows. Metrics are not filled in.
        """
        stored_windows = self.windows_in(span)
        pairs = zip(stored_windows, self._served_tallies(series, stored_windows), strict=True)
        return [self.period(series, stored_window, tally) for stored_window, tally in pairs]

    def pooled_tally(self, series: Series, span: Window) -> Tally:
        """Pool a series' rows from the usable windows that start in `span`."""
        return usable_tally(self.periods(series, span))

    def period(self, series: Series, stored_window: StoredWindow, tally: Tally = NO_ROWS) -> Period:
        """Build a series' period from one window's row counts, quality checks and exclusions.

        This method loads no tally: the period holds the one that is passed in.
        """
        check = self.checks[stored_window.window.start]
        problems_by_series, row_counts = check.problems, stored_window.row_counts
        problems = (
            problems_by_series.get(ALL)
            or problems_by_series.get(series.overall.name)
            or problems_by_series.get(series.name, ())
        )
        exclusion = exclusion_in(self.stored, series, stored_window)
        if exclusion and not exclusion.remaining_segments:
            problems = [exclusion.reason]
        parts = exclusion.remaining_segments if exclusion else [series]
        return Period(
            stored_window.window,
            tally,
            list(problems),
            predictions=row_counts.predictions_in(series),
            left_out=row_counts.left_out_of(series.name),
            missing_outcomes=sum(map(row_counts.missing_outcomes_in, parts)),
            undated=check.undated.get(series.name, 0.0),
            reported_share=check.reported_share,
            assumed_recalibration=self.assumed_recalibration(series, stored_window.window),
            others_have_rows=series.column in self._segment_columns_in(stored_window),
            exclusion=exclusion.reason if exclusion else None,
            is_excluded=bool(exclusion and not exclusion.remaining_segments),
        )

    def assumed_recalibration(self, series: Series, window: Window) -> int | None:
        """Return the number of the recalibration that the monitor itself applies in a window."""
        if not self.registry.records or series.is_challenger:
            return None
        record = self.registry.assumed_on(window.end - DAY)
        return record.number if record and series.version in (None, record.model) else None

    def activations_for(self, series: Series) -> list[Activation]:
        """Return each time that a recalibration of the series went live or was rolled back."""
        if series.is_challenger:
            return []
        if series.version or not self.monitor.predictions.version:
            return self.registry.activations_for(series.version)
        return self.registry.activations

    def with_metrics(
        self, series: Series, periods: Sequence[Period], after: date
    ) -> tuple[list[Period], dict[date, Panel]]:
        """Fill in the metrics of the periods that start after the day `after`.

        The metrics normally come from each window's stored panel. If a recalibration, an exclusion
        or an allowance for unreported events has changed the period's tally, a new panel is
        computed instead.

        Returns:
            All the periods, and the newly computed panels by the first day of their window. If
            there are no new panels and no `drift.limits` to check, the periods are unchanged.
        """
        monitor, activations = self.monitor, self.activations_for(series)
        to_measure = {
            period.start: period.tally
            for period in periods
            if period.start > after and not period.is_excluded
            if period.exclusion
            or period.reported_share < 1
            or needs_correction(activations, period.tally)
        }
        if not (monitor.drift.limits or to_measure):
            return list(periods), {}
        stored_panels = self.stored.windows.panels(Window(after, date.max), series.name)[
            series.name
        ]
        panels = {start: panel for start, panel in stored_panels.items() if start > after}
        to_measure = {start: tally for start, tally in to_measure.items() if start in panels}
        new_panels = self.family.panels(list(to_measure.values()), monitor.thresholds)
        corrected = {
            start: replace(panel, missing_outcomes=panels[start].missing_outcomes)
            for start, panel in zip(to_measure, new_panels, strict=True)
        }
        panels |= corrected
        measured = [
            replace(period, metrics=panels[period.start].metrics)
            if period.start in panels
            else period
            for period in periods
        ]
        return measured, corrected

    def _served_tallies(
        self, series: Series, stored_windows: Sequence[StoredWindow]
    ) -> list[Tally]:
        """Return a series' tally for each window, with served scores and without excluded rows.

        The tallies allow for events that are still to be reported. A recalibration corrects only
        the rows of the model version that it was fitted for.
        """
        if self.registry.records and (versions := self.versions_of(series)):
            parts = [self._served_tallies(version, stored_windows) for version in versions]
            return [Tally.sum(tallies) for tallies in zip(*parts, strict=True)]
        tallies = self._tally_cache.get(self.stored, series, stored_windows)
        activations = self.activations_for(series)
        for index, stored_window in enumerate(stored_windows):
            if exclusion := exclusion_in(self.stored, series, stored_window):
                remaining = (
                    self._tally_cache.get(self.stored, segment, [stored_window])[0]
                    for segment in exclusion.remaining_segments
                )
                tallies[index] = Tally.sum(remaining)
        shares = (self.checks[each.window.start].reported_share for each in stored_windows)
        served = (self._convert_scores(self.family, activations, tally) for tally in tallies)
        return [
            self.family.with_unreported(tally, share) if 0 < share < 1 else tally
            for tally, share in zip(served, shares, strict=True)
        ]

    def _segment_columns_in(self, stored_window: StoredWindow) -> set[str | None]:
        """Return the segment columns that were read from the source for a window.

        They tell a segment that really had no rows from one whose column was simply not read.
        """
        if stored_window.window not in self._segment_columns:
            series_by_name = self.stored.windows.series
            self._segment_columns[stored_window.window] = {
                series_by_name[name].column for name in stored_window.row_counts.segments
            }
        return self._segment_columns[stored_window.window]

    # Model versions

    def versions_of(self, series: Series) -> list[Series]:
        """Return the series of each model version whose rows are pooled in `series`."""
        return self._series_by_version.get(series, [])

    @cached_property
    def _series_by_version(self) -> dict[Series, list[Series]]:
        return group_versions(self.first_seen)

    def judged_spans(self, series: Series) -> list[Window]:
        """Return the spans in which a series is judged.

        A model version's series is judged while that version is in use. Any other series is judged
        from its first window onwards.
        """
        lifetime = Window(self.first_seen[series], date.max)
        if not series.version:
            return [lifetime]
        if series not in self._spans_in_use:
            overall_spans = [ALL_TIME] if series.is_overall else self.judged_spans(series.overall)
            self._spans_in_use[series] = spans_in_use(
                VersionUsage(
                    stored_window.window.start,
                    stored_window.row_counts.predictions_in(series),
                    stored_window.row_counts.predictions_in(series.served),
                    is_usable=not self.checks[stored_window.window.start].problems.get(ALL),
                    is_replaced_overall=not is_in_use(overall_spans, stored_window.window.start),
                )
                for stored_window in self.windows_in(lifetime)
            )
        return self._spans_in_use[series]

    def versions_in_use(self, day: date, segment: Series = OVERALL) -> list[str]:
        """Name the model versions in use in the window that starts on `day`, most rows first."""
        versions = [
            each for each in self.versions_of(segment) if is_in_use(self.judged_spans(each), day)
        ]
        if versions and (stored_windows := self.windows_in(Window(day, day + DAY))):
            versions.sort(
                key=lambda each: (-stored_windows[0].row_counts.predictions_in(each), each.name)
            )
        return [str(each.version) for each in versions]

    # The reference in force

    def timeline(
        self,
        rule: AlarmRule,
        series: Series,
        reference: ReferenceRows,
        span: Window,
        group: SegmentTimelines | None = None,
    ) -> Timeline:
        """Build a series' timeline over `span`.

        Args:
            reference: The rows of the series' reference. An empty span means perfect calibration.
            group: The timelines of all segments of the same model and class.
        """
        if isinstance(reference, ValidationSums):
            initial = self._validation_reference(series, reference)
        elif reference.is_empty:
            scale = self._scale_periods(series.overall)
            stand_in = [] if series.version else self._stand_in_periods(series)
            initial = Reference(kind="stated", scaling_periods=scale, stand_in_periods=stand_in)
        else:
            periods = self.periods(series, reference)
            initial = Reference(periods, metrics=self._reference_metrics(series, periods))
        # A reference that ends after a recalibration went live replaces the reference that the
        # recalibration would have brought.
        end = reference.end if isinstance(reference, Window) else date.min
        activations = [
            each for each in self.registry.activations_for(series.version) if each.day >= end
        ]
        in_force = max(sum(activation.day <= span.start for activation in activations) - 1, 0)
        later_references = [
            self._reference_after(series, initial, activation)
            for activation in activations[in_force:]
        ]
        return Timeline(rule, series, initial, self.periods(series, span), later_references, group)

    def reference_spans(self, overall: Series, reference: Window) -> Mapping[Window, ReferenceRows]:
        """Return which reference applies to a model during each part of its lifetime.

        A model version uses the monitor's reference if it has enough rows in that reference.
        Otherwise the version is judged against perfect calibration at first. Once its first windows
        hold enough data, they become its own reference.

        Args:
            overall: The series of the segment `all` for the model or model version.
            reference: The span of the monitor's reference.

        Returns:
            A mapping from each span that is judged to the rows of its reference. An empty span of
            reference means perfect calibration.
        """
        if by_span := self._validation_spans(overall):
            return by_span
        rule = AlarmRule.for_monitor(self.monitor)
        start = max(reference.end, self.first_seen[overall])
        if not overall.version:
            return {Window(reference.end, date.max): reference}
        is_perfect = self.monitor.reference is PERFECT
        if not (is_perfect or describe_data_shortage(rule, self.periods(overall, reference))):
            return {Window(start, date.max): reference}
        if is_perfect or not (
            version_reference := self._choose_version_reference(
                rule, overall, self.first_seen[overall]
            )
        ):
            return {Window(start, date.max): PERFECT_REFERENCE_SPAN}
        end = max(start, version_reference.end)
        return {
            Window(start, end): PERFECT_REFERENCE_SPAN,
            Window(end, date.max): version_reference,
        }

    @cached_property
    def validation_sets(self) -> list[ValidationSums]:
        """The monitor's validation sets, oldest first."""
        return self.stored.validation_sets.all()

    @cached_property
    def first_versions(self) -> set[str]:
        """The model versions that scored the first window."""
        starts = {each.version: day for each, day in self.first_seen.items() if each.is_overall}
        return {name for name, day in starts.items() if name and day == starts[None]}

    def _validation_spans(self, overall: Series) -> dict[Window, ValidationSums]:
        """Return which validation set applies to a model during each part of its lifetime.

        A set that has too few rows of a model version does not apply to that version.
        """
        rule, start = AlarmRule.for_monitor(self.monitor), self.first_seen[overall]
        sets = [
            each
            for each in self.validation_sets
            if not overall.version
            or not describe_data_shortage(rule, [self._validation_period(overall, each)])
        ]
        spans, end = [], date.max
        for each in reversed(sets):
            span = Window(start if each is sets[0] else max(each.start, start), end)
            if not span.is_empty:
                spans.append((span, each))
                end = span.start
        return dict(reversed(spans))

    def _validation_period(self, series: Series, sums: ValidationSums) -> Period:
        """Return a series' rows in a validation set, dated to the day before they apply."""
        start = max(sums.start, self.first_seen[series.overall])
        tally = sums.tally(series, self.first_versions)
        return Period(Window(start - DAY, start), tally, predictions=round(tally.rows.sum()))

    def _validation_reference(self, series: Series, sums: ValidationSums) -> Reference:
        period = self._validation_period(series, sums)
        metrics = {}
        if self.monitor.drift.limits and period.is_usable:
            metrics = self.family.panel(period.tally, self.monitor.thresholds).metrics
        stand_in = self._stand_in_periods(series)
        return Reference([period], metrics=metrics, stand_in_periods=stand_in, is_undated=True)

    def _choose_version_reference(
        self, rule: AlarmRule, overall: Series, start: date
    ) -> Window | None:
        """Choose a model version's reference from its first windows on or after `start`.

        Return None if the version does not yet have enough data.
        """
        stored_windows = self.windows_in(Window(start, date.max))
        count = _INITIAL_SEARCH_WINDOWS
        reference = None
        # A reference is usually far shorter than the version's history, so load a few windows
        # first, and double their number until they are enough.
        while (
            stored_windows
            and not reference
            and count < 2 * len(stored_windows) + _INITIAL_SEARCH_WINDOWS
        ):
            span = Window(start, stored_windows[:count][-1].window.end)
            reference, count = choose_reference(rule, self.periods(overall, span)), 2 * count
        # Scores from before and after a change of recalibration must not share a reference.
        for activation in self.activations_for(overall):
            if reference and reference.start < activation.day < reference.end:
                return self._choose_version_reference(rule, overall, activation.day)
        return reference

    def _reference_after(
        self, series: Series, initial: Reference, activation: Activation
    ) -> Reference:
        """Return the reference that applies after a recalibration goes live or is rolled back.

        While a recalibration is live, the reference consists of the windows on which it was fitted
        and tested, with their corrected scores. A return to raw scores restores the `initial`
        reference. If `initial` is perfect calibration, it stays in force in both cases.
        """
        if activation.recalibration is None:
            return replace(initial, start=activation.day, set_by="map_withdrawn")
        set_by: EndReason = "awaits_deployment" if activation.logged == "raw" else "map_live"
        reference = replace(initial, start=activation.day, set_by=set_by)
        if initial.kind == "stated":
            return reference
        record = activation.recalibration
        periods = [
            replace(period, tally=record.map.applied_to(self.family, period.tally))
            for period in self.with_raw_scores().periods(series, record.own_span)
        ]
        return replace(reference, periods=periods, kind="map") if periods else reference

    def _reference_metrics(self, series: Series, periods: Sequence[Period]) -> dict[str, Estimate]:
        """Return the metrics of a series' reference, or {} if `drift.limits` is not set."""
        if not self.monitor.drift.limits:
            return {}
        if not series.version:
            panel = self.reference_panels.get(series.name)
            return panel.metrics if panel else {}
        rows = usable_tally(periods)
        return self.family.panel(rows, self.monitor.thresholds).metrics if len(rows) else {}

    @cached_property
    def reference_panels(self) -> dict[str, Panel]:
        """The stored panel of each series over the monitor's reference, by the series' name."""
        return self.stored.verdicts.reference_panels()

    def _stand_in_periods(self, series: Series) -> list[Period]:
        """Return the first periods of a series whose reference has no windows.

        They show what is usual for the series, such as its number of rows. As many are returned as
        the shortest reference would have.
        """
        stored_windows = self.windows_in(Window(self.first_seen[series], date.max))
        last = stored_windows[: MIN_REFERENCE_WINDOWS[self.monitor.window]][-1]
        return self.periods(series, Window(stored_windows[0].window.start, last.window.end))

    def _scale_periods(self, overall: Series) -> list[Period]:
        """Return just enough of the first periods to estimate the mean and spread of the scores.

        The list is empty until the series has `MIN_ROWS_TO_STANDARDISE` usable rows.
        """
        periods, rows = [], 0.0
        for stored_window in self.windows_in(Window(self.first_seen[overall], date.max)):
            periods += self.periods(overall, stored_window.window)
            rows += periods[-1].tally.rows.sum() if periods[-1].is_usable else 0
            if rows >= MIN_ROWS_TO_STANDARDISE:
                return periods
        return []


def unjudged_scores(timelines: TimelineBuilder, series: Series) -> Tally:
    """Pool a series' raw scores from the fully loaded days after the last mature window."""
    monitor, stored = timelines.monitor, timelines.stored
    if (recent := stored.days.summary()) is None:
        return Tally.sum([])
    days = [
        day_data
        for day, day_data in stored.days.all().items()
        if day in Window(timelines.span.end, recent.before)
        if not monitor.excludes_any_of(Window(day, day + DAY))
    ]
    activations = timelines.registry.activations_for(series.version)
    return to_raw_scores(monitor.family, activations, pool_scores(days, series.name))
