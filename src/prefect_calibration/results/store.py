"""Reads a monitor's results from its store."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect_calibration.assessment.monitor import assess
from prefect_calibration.assessment.privacy import DisclosureControl
from prefect_calibration.config import Monitor
from prefect_calibration.config.monitor import effective_now, mature_before
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.display import render_html
from prefect_calibration.core.findings import Assessment, PendingDelivery
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.row_states import only_bad_rows
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.series import ALL, Series, natural_sort_key
from prefect_calibration.core.small_groups import min_group
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    Incident,
    SegmentStatus,
    WindowResult,
)
from prefect_calibration.core.window_data import QualityResult, RecentSummary
from prefect_calibration.core.windows import ALL_TIME, Window, span_json, window_of
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.registry.recalibration import Recalibration
from prefect_calibration.registry.records import Registry, recalibration_for_version
from prefect_calibration.results.audit import AuditEntry, build_audit_trail
from prefect_calibration.stats.features import Contrast, top_decile_contrasts
from prefect_calibration.stats.goodness_of_fit import as_segment_panel
from prefect_calibration.storage.database import Database, StoreTransaction
from prefect_calibration.storage.runs import Run
from prefect_calibration.text.formatting import pluralise
from prefect_calibration.timeline.windows import TallyCache, TimelineBuilder

if TYPE_CHECKING:
    import pandas as pd

_LATEST_KEYS = ("status", "reasons", "window_start", "window_end")
DateLike = date | str
Span = Window | tuple[DateLike, DateLike]
_RESULTS_AT_ONCE = 500


def results_in(
    stored: StoreTransaction, span: Window, segment: str | None = None
) -> list[WindowResult]:
    """Return the result of each window and segment in a span, sorted by window and segment."""
    window_store, verdict_store = stored.windows, stored.verdicts
    verdicts = verdict_store.verdicts(span, segment)
    windows, panels = window_store.by_start(span), window_store.panels(span, segment)
    references = verdict_store.reference_panels()
    corrected = verdict_store.load_corrected_panels(span)
    registry = stored.decisions.load_registry()
    empty = stored.monitor.family.panel(Tally.of([], []), stored.monitor.thresholds)
    empty = replace(empty, metrics=dict.fromkeys(empty.metrics, Estimate(reason="no rows")))
    results = []
    for name in verdicts:
        reference = references.get(name, empty).metrics
        series = window_store.series.get(name) or Series(name)
        for verdict in verdicts[name]:
            panel = panels[name].get(verdict.window.start, empty)
            served = corrected.get(name, {}).get(verdict.window.start)
            change = {
                metric: estimate.change_from(reference[metric])
                for metric, estimate in (served or panel).metrics.items()
                if metric in reference and verdict.status != "reference"
                if verdict.window.start >= verdict_store.reference_start
            }
            stored_window = windows[verdict.window.start]
            revision, left_out = stored_window.revision, stored_window.row_counts.left_out_of(name)
            panel = replace(
                panel, bad_rows=sum(only_bad_rows(left_out).values()), left_out=left_out
            )
            panel = panel if series.is_overall else as_segment_panel(panel)
            last_day = verdict.window.end - timedelta(days=1)
            live = registry.live_on(last_day)
            number = live.number if live and series.version in (None, live.model) else None
            is_assumed = bool(number and registry.assumed_on(last_day))
            results.append(
                WindowResult(series, verdict, panel, change, revision, served, number, is_assumed)
            )
    return sorted(
        results, key=lambda r: (r.verdict.window, r.segment != ALL, natural_sort_key(r.segment))
    )


def without_small_segments(
    stored: StoreTransaction, results: list[WindowResult]
) -> list[WindowResult]:
    """Drop the results of segments that are a small group even in all stored windows together.

    The name of so small a segment could by itself identify someone.
    """
    if all(result.segment == ALL or result.cases >= min_group() for result in results):
        return results
    cases: Counter[str] = Counter()
    for (name, _), size in stored.windows.series_sizes().items():
        cases[name] += sum(size)
    return [each for each in results if each.segment == ALL or cases[each.segment] >= min_group()]


def usable_window_starts(checks: Mapping[date, QualityResult], segment: str) -> set[date]:
    """Return the first day of each window in which a segment passed the quality checks."""
    return {k for k, check in checks.items() if check.problems.keys().isdisjoint({ALL, segment})}


@dataclass(frozen=True)
class Status:
    """The current state of a monitor, as `Store.status` and the monitoring flow return it.

    Attributes:
        latest: The result of each segment in the latest judged window, with `all` first.
        open_incidents: The incidents that are open, in any segment.
        reference: The reference period, or None if the monitor has none.
        last_run: The most recent run, or None if the monitor has never run.
        recalibrations: The monitor's recalibrations.
        waiting: The alerts that have not yet reached one of their destinations.
        assessment: The overall state, with its reasons and advice.
        recent: The summary of the recent days, or None if no run has checked them.
        validation_set: The name of the validation set, if the reference is one.

    Examples:
        >>> status = Store("monitor.yml").status()
        >>> status
        <Status: drift since 2025-08-04, 4 open incidents>
        >>> status.has_drift, status.assessment.headline
        (True, 'The model has drifted')
    """

    latest: list[WindowResult]
    open_incidents: list[Incident]
    reference: Window | None
    last_run: Run | None
    recalibrations: Registry
    waiting: list[PendingDelivery]
    assessment: Assessment
    recent: RecentSummary | None = None
    validation_set: str | None = None

    def __repr__(self) -> str:
        assessment = self.assessment
        since = f" since {assessment.since}" if assessment.since else ""
        incidents = pluralise(len(self.open_incidents), "open incident")
        return f"<Status: {assessment.state}{since}, {incidents}>"

    def _repr_html_(self) -> str:
        return render_html("status_html", self)

    @property
    def has_drift(self) -> bool:
        """Whether a `drift` or `miscalibrated` incident is open in any segment."""
        return any(incident.kind in CALIBRATION_KINDS for incident in self.open_incidents)

    @property
    def has_unacknowledged_drift(self) -> bool:
        """Whether a `drift` or `miscalibrated` incident is open and has not been acknowledged."""
        return any(
            each.kind in CALIBRATION_KINDS and not each.acknowledged for each in self.open_incidents
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the status as the dictionary that `status --json` prints.

        Examples:
            >>> Store("monitor.yml").status().to_dict()["assessment"]["state"]
            'drift'
        """
        latest = [result.to_dict() for result in self.latest]
        span, run, registry = self.reference, self.last_run, self.recalibrations
        headline = {"status": self.assessment.status, "segment": self.assessment.segment}
        return {
            **{key: latest[0][key] if latest else None for key in _LATEST_KEYS},
            "headline": headline if latest else None,
            "assessment": self.assessment.to_dict(),
            "impact": [vars(each) for each in self.assessment.impact],
            "segments": latest,
            "open_incidents": [incident.to_dict() for incident in self.open_incidents],
            "recent": self.recent and to_plain(self.recent),
            "reference": span and span_json(span),
            "validation_set": self.validation_set,
            "recalibration": {
                "active": registry.active and registry.active.to_dict(),
                "candidate": registry.candidate and registry.candidate.to_dict(),
                "note": registry.note,
            },
            "waiting_alerts": [to_plain(each) for each in self.waiting],
            "last_run": run and to_plain(run),
        }


class Store:
    """Reads the stored results of one monitor. It needs neither the source nor Prefect.

    Each call reads the store afresh, and returns the results for the monitor's current settings.
    Every method raises `CalibrationError` if the store's database cannot be reached.

    Args:
        monitor: The path of a monitor file, `calibration-monitor/NAME`, or a `Monitor`.
        database: An open database to read in place of the monitor's `store`. A run uses this to
            share the database that it has already opened.
        as_of: A date, or text such as "2025-08-01", to see the results as they stood on that day.
            Later incidents and decisions are then hidden, and so are windows that were not yet
            mature. The method `audit` still returns the whole trail.

    Raises:
        InputError: If the monitor file has a mistake, or the store is from a newer release.

    Examples:
        >>> Store("monitor.yml").status()
        <Status: drift since 2025-08-04, 4 open incidents>
        >>> Store("monitor.yml", as_of="2025-08-01").history("all")[-1]
        <WindowResult of 2025-06-23 in all: reference, 986 rows>
    """

    tallies: TallyCache | None = None
    """The cache of the run that opened this store, so that no tally is loaded twice."""

    def __init__(
        self,
        monitor: Monitor | str | Path,
        database: Database | None = None,
        *,
        as_of: DateLike | None = None,
    ) -> None:
        self.as_of = None if as_of is None else _as_date(as_of, "as_of")
        self.monitor = monitor if isinstance(monitor, Monitor) else Monitor.from_file(monitor)
        self.database = database or Database.for_monitor(self.monitor)
        # This raises now if the store cannot be used, and not on some later call.
        self.database.exists()

    def __repr__(self) -> str:
        as_of = f" as of {self.as_of}" if self.as_of else ""
        return f"<Store of {self.monitor.name!r}{as_of}>"

    def _repr_html_(self) -> str:
        return render_html("status_html", self.status())

    @contextmanager
    def open(self) -> Iterator[StoreTransaction]:
        """Open a read transaction. A store that has not been created yet reads as an empty one."""
        with ExitStack() as stack:
            database = self.database
            if not database.exists():
                database = stack.enter_context(closing(Database.in_memory()))
            stored = stack.enter_context(database.reading(self.monitor))
            moment = effective_now(self.monitor, self.as_of)
            stored.verdicts.window_cutoff = mature_before(self.monitor, moment)
            stored.verdicts.recent_cutoff = self.as_of or date.max
            yield stored

    def status(self) -> Status:
        """Return the monitor's current state, with its open incidents and latest results.

        Examples:
            >>> Store("monitor.yml").status().assessment.state
            'drift'
        """
        with self.open() as stored, self.monitor.privacy.applied():
            start = stored.verdicts.latest_start()
            latest = results_in(stored, window_of(start, self.monitor.window)) if start else []
            latest = without_small_segments(stored, latest)
            incidents = [each for each in stored.verdicts.incidents() if each.closed is None]
            incidents = stored.decisions.with_acknowledgements(incidents)
            registry = stored.decisions.load_registry().as_of(self.as_of)
            if (registry.last_examined or date.min) >= stored.verdicts.window_cutoff:
                registry = registry.with_note(None)
            span, validation = stored.verdicts.reference(), stored.validation_sets.latest()
            return Status(
                latest=latest,
                open_incidents=incidents,
                assessment=assess(
                    stored,
                    latest,
                    incidents,
                    registry,
                    tallies=self.tallies,
                    is_past=bool(self.as_of),
                ),
                reference=None if not span or span.is_empty else span,
                last_run=stored.runs.latest(),
                recalibrations=registry,
                waiting=stored.outbox.pending_deliveries(),
                recent=stored.days.summary(self.as_of),
                validation_set=validation.name if validation else None,
            )

    def history(self, segment: str | None = None) -> list[WindowResult]:
        """Return the result of every judged window, oldest first.

        Args:
            segment: The name of one segment, such as `all` or `hospital=East`. By default, every
                segment is returned.

        Returns:
            One result for each window and segment.

        Raises:
            InputError: If the monitor has no such segment.

        Examples:
            >>> latest = Store("monitor.yml").history("all")[-1]
            >>> latest.verdict.status, latest.metrics["citl"]
            ('drift', <Estimate: -0.4815, 95% interval -0.6889 to -0.2742>)
        """
        with self.open() as stored:
            _require_segment(segment, {name for name, *_ in stored.verdicts.statuses()})
            return results_in(stored, ALL_TIME, segment)

    def stream(self, segment: str | None = None) -> Iterator[WindowResult]:
        """Yield the same results as `history`, without holding them all in memory.

        The results are read a few hundred at a time, and no transaction stays open between reads.
        A caller that consumes them slowly therefore does not hold up the monitor's runs.

        Args:
            segment: The name of one segment. By default, every segment is returned.

        Yields:
            One result for each window and segment, oldest first.

        Raises:
            InputError: If the monitor has no such segment.

        Examples:
            >>> sum(result.panel.rows for result in Store("monitor.yml").stream("all"))
            39000
        """
        status_history = self.status_history()
        _require_segment(segment, status_history)
        windows = sorted({each.window for statuses in status_history.values() for each in statuses})
        size = max(_RESULTS_AT_ONCE // (len(status_history) or 1), 1)
        for first in range(0, len(windows), size):
            span = Window(windows[first].start, windows[first : first + size][-1].end)
            with self.open() as stored:
                results = results_in(stored, span, segment)
            yield from results

    def to_frame(self) -> "pd.DataFrame":
        """Return the history as a pandas data frame.

        Returns:
            A frame with one row for each window, segment and metric. Its columns are
                `window_start`, `window_end`, `segment`, `version`, `class`, `status`, `rows`,
                `events`, `metric`, `value`, `se`, `lower`, `upper`, `change` and `reason`.

        Examples:
            >>> frame = Store("monitor.yml").to_frame()
            >>> frame.query("segment == 'all' and metric == 'citl'").value.tail(2).round(2).tolist()
            [-0.5, -0.48]
        """
        from prefect_calibration.results.frame import history_frame

        return history_frame(self.history())

    def incidents(self) -> list[Incident]:
        """Return all incidents, oldest first, including the closed and the withdrawn ones.

        Examples:
            >>> Store("monitor.yml").incidents()[0]
            <Incident 60c7d2dd: drift in all since 2025-08-04, open>
        """
        with self.open() as stored:
            incidents = _current_incidents(stored)
            if self.as_of:
                incidents = list(filter(stored.verdicts.had_opened, incidents))
            return stored.decisions.with_acknowledgements(incidents)

    def audit(self) -> list[AuditEntry]:
        """Return the audit trail of incidents, alerts, decisions, edits and failed runs.

        Returns:
            The entries in the order in which they were recorded.

        Raises:
            InputError: If the monitor has never run with this store.

        Examples:
            >>> sorted({entry.event for entry in Store("monitor.yml").audit()})
            ['opened', 'ready', 'reference', 'settings', 'shadow', 'source']
        """
        self.require_a_run()
        with self.open() as stored:
            stored.verdicts.window_cutoff = stored.verdicts.recent_cutoff = date.max
            return build_audit_trail(stored)

    def decisions(self) -> list[Decision]:
        """Return the monitor's log of decisions.

        A decision is a recorded choice or change, such as new settings, a new reference, the
        acknowledgement of an incident or the approval of a recalibration.

        Returns:
            The decisions in the order in which they were made, by people or by runs.

        Examples:
            >>> [decision.kind for decision in Store("monitor.yml").decisions()]
            ['settings', 'source', 'reference', 'shadow', 'ready']
        """
        with self.open() as stored:
            return [each for each in stored.decisions.log() if each.day <= (self.as_of or date.max)]

    def reference(self) -> dict[str, Panel]:
        """Return the panel of the whole reference period for each segment, by name.

        Examples:
            >>> Store("monitor.yml").reference()["all"]
            <Panel (binary): 25,142 rows, 4,317 events, citl 0.0314, slope 0.98, auc 0.747>
        """
        with self.open() as stored:
            is_incomplete = self.as_of and not stored.verdicts.reference()
            return {} if is_incomplete else stored.verdicts.reference_panels()

    def recalibrations(self) -> Registry:
        """Return every recalibration of the monitor, with its state and its evidence.

        Examples:
            >>> Store("monitor.yml").recalibrations().candidate
            <RecalibrationRecord 1: intercept, ready>
        """
        with self.open() as stored:
            return stored.decisions.load_registry().as_of(self.as_of)

    def active_map(
        self, on: DateLike | None = None, *, version: str | None = None
    ) -> Recalibration:
        """Return the live recalibration, for serving code to apply.

        Args:
            on: A date, or text such as "2025-08-01", to get the recalibration that was live then.
            version: The model version whose scores you will correct. If the monitor sets
                `predictions.version`, this is required once a recalibration is live.

        Returns:
            The live recalibration. If none is live for this model version, the result is a
                recalibration that leaves scores unchanged.

        Raises:
            InputError: If `version` is required and missing, or if the monitor has never run with
                this store. Without the second check, a mistyped monitor name would look like a
                monitor that has no live recalibration.

        Examples:
            >>> Store("monitor.yml").active_map()
            <Recalibration: leaves scores unchanged>
        """
        self.require_a_run()
        day = None if on is None else _as_date(on, "on")
        return recalibration_for_version(
            self.recalibrations(), self.monitor.predictions.version, day, version
        )

    def require_a_run(self) -> None:
        """Raise an `InputError` if the monitor has never run with this store."""
        with self.open() as stored:
            if not stored.runs.latest():
                raise InputError(
                    f"The monitor {self.monitor.name!r} has never run with this store. Run it "
                    "first, or check its name and store."
                )

    def features(self, span: Span, segment: str = ALL) -> list[Contrast]:
        """Compare the features of the highest-risk tenth of the rows with those of the other rows.

        Args:
            span: Two dates, such as `("2025-01-06", "2025-04-07")`. A window is included if it
                starts on or after the first date and before the second.
            segment: The name of the segment.

        Returns:
            A standardised difference for each numeric feature and for each category of a text
                feature. The list is empty if no window of the span has 100 rows in the segment.

        Raises:
            InputError: If `span` is not two dates, or the monitor has no such segment.

        Examples:
            >>> contrasts = Store("monitor.yml").features(("2025-01-06", "2025-04-07"))
            >>> [(each.feature, round(each.difference, 1)) for each in contrasts]
            [('age', 1.5), ('creatinine', 0.9)]
        """
        with self.open() as stored:
            _require_segment(segment, stored.windows.series)
        return self.features_by_segment(_as_window(span)).get(segment, [])

    def features_by_segment(self, span: Window) -> dict[str, list[Contrast]]:
        """In each segment, compare the features of the highest-risk 10% of rows and the rest.

        Returns:
            The standardised difference of each feature, by segment name. A segment is included only
            if it has at least 100 rows in some window of `span`.
        """
        monitor, by_segment = self.monitor, {}
        with self.open() as stored:
            checks = stored.verdicts.checks()
            for name, sums in stored.windows.feature_sums_by_series(span).items():
                usable = usable_window_starts(checks, name)
                by_segment[name] = top_decile_contrasts(
                    each
                    for start, each in sums.items()
                    if start in usable
                    # Feature sums cannot be split by segment, so any exclusion drops the window.
                    if not monitor.excludes_any_of(window_of(start, monitor.window))
                )
        return by_segment

    def pooled(self, span: Span, segment: str = ALL) -> Panel:
        """Return one panel for all the usable windows of a period, with the scores as served.

        Args:
            span: Two dates, such as `("2025-01-06", "2025-04-07")`. A window is included if it
                starts on or after the first date and before the second.
            segment: The name of the segment.

        Returns:
            The metrics and tables of the pooled rows.

        Raises:
            InputError: If `span` is not two dates, or the monitor has no such segment.

        Examples:
            >>> Store("monitor.yml").pooled(("2025-08-04", "2025-10-06"), "hospital=East")
            <Panel (binary): 2,921 rows, 343 events, citl -0.426, slope 0.877, auc 0.727>
        """
        return self.pooled_by_segment(_as_window(span), [segment])[0]

    def pooled_by_segment(self, span: Window, segments: Sequence[str]) -> list[Panel]:
        """Return a panel for each of `segments`, in order, pooling the usable windows of `span`."""
        with self.open() as stored:
            known = stored.windows.series
            for segment in segments:
                _require_segment(segment, known)
            timelines = TimelineBuilder.for_judged_windows(stored, self.tallies)
            tallies = [timelines.pooled_tally(known[segment], span) for segment in segments]
        panels = self.monitor.family.panels(tallies, self.monitor.thresholds)
        return [
            panel if known[segment].is_overall else as_segment_panel(panel)
            for segment, panel in zip(segments, panels, strict=True)
        ]

    def disclosure(self) -> DisclosureControl:
        """Return the rules that keep small groups out of text that is shared."""
        with self.open() as stored:
            windows = stored.windows.by_start()
        return DisclosureControl({start: each.row_counts for start, each in windows.items()})

    def status_history(self) -> dict[str, list[SegmentStatus]]:
        """Return each segment's status and row counts in every window, oldest first.

        This is much quicker than `history`, because it loads no panels.
        """
        by_segment: dict[str, list[SegmentStatus]] = {}
        with self.open() as stored:
            sizes = stored.windows.series_sizes()
            for name, start, end, status in stored.verdicts.statuses():
                size = sizes.get((name, start), (0, 0))
                by_segment.setdefault(name, []).append(
                    SegmentStatus(Window(start, end), status, *size)
                )
        return by_segment


def _as_date(given: DateLike, name: str) -> date:
    """Convert a date, a datetime or ISO text to a date. An error message starts with `name`."""
    try:
        return date.fromisoformat(str(given)[:10])
    except ValueError:
        raise InputError(f"{name}: {given!r} is not a date such as 2025-01-31.") from None


def _as_window(given: Span) -> Window:
    if isinstance(given, Window):
        return given
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError('span: give two days, such as ("2025-01-06", "2025-04-07").')
    return Window(*(_as_date(each, "span") for each in given))


def _current_incidents(stored: StoreTransaction) -> list[Incident]:
    """Return the incidents that are stored for the monitor's current settings.

    The store keeps separate results for each set of settings. If the monitor has not run since its
    settings were edited, the incidents of its last run are returned, because the next run will
    take them over.
    """
    verdict_store = stored.verdicts
    return (
        verdict_store if stored.runs.has_settings() else verdict_store.for_last_run()
    ).incidents()


def _require_segment(segment: str | None, known: Collection[str]) -> None:
    if known and segment is not None and segment not in known:
        raise InputError(f"There is no segment {segment!r}. {suggest(segment, known)}")
