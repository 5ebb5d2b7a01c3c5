"""A trial of a monitor that stores nothing and needs no Prefect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from tempfile import TemporaryFile

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.config import Monitor
from prefect_calibration.connections import shown
from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.records import ALL, Period
from prefect_calibration.drift.reference import (
    LEAST_WINDOWS,
    choose_reference,
    reference_problem,
    shortfall,
)
from prefect_calibration.drift.rule import Rule
from prefect_calibration.errors import InputError
from prefect_calibration.quality.suite_file import SuiteFile
from prefect_calibration.readings import Profile
from prefect_calibration.routes import routes
from prefect_calibration.sources.advice import missing_indexes
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.readings import Readings
from prefect_calibration.tasks.maturity import mature_windows
from prefect_calibration.tasks.reference import why_most_failed
from prefect_calibration.tasks.suite import run_suite, suite_of
from prefect_calibration.windows import Window


def trial(monitor: Monitor) -> Iterator[str]:
    """Lines on what was found. Raises what a first run would raise."""
    _try_destinations(monitor)
    if monitor.report:
        _try_report(monitor.folder / monitor.report)
    suite = suite_of(monitor)
    database = Database(monitor)
    state = "found" if database.format() else "will be created by the first run"
    if database.engine.name == "sqlite":
        _try_writing("store", Path(str(database.url.database)))
    yield f"Store: {shown(database.url)} ({state})."
    source = Source(monitor)
    yield f"Source: {shown(source.url)} has every table and column."
    extent = source.extent()
    yield from extent.notes()
    yield from missing_indexes(source)
    start = monitor.reference.start if monitor.reference else extent.first_day
    windows = mature_windows(monitor, start, datetime.now(UTC)) if start else []
    yield f"Windows old enough to be judged: {len(windows):,}."
    if not windows:
        yield "So no rows were checked. See reference, until and outcomes.delay."
    elif _has_stored_before(database, extent.first_day):
        yield "The store holds rows that the source has purged, so the reference was not tried."
        if suite:
            failures = run_suite(source, suite, windows[-1:])[windows[-1]]
            yield from (f"The window from {windows[-1].start}: {text}" for text in failures)
    else:
        yield from _try_reference(_Sample(source, suite), windows, extent.first_day)


def _try_destinations(monitor: Monitor) -> None:
    for route in routes(monitor):
        # The others exist only on a Prefect server. `alerts test` tries them.
        if route.kind in ("url", "webhook") and (fault := open_channel(route).fault):
            raise InputError(f"{route.setting}: {fault}")


def _try_report(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"report: {path} is not a file that ends in .html. Choose one that is.")
    _try_writing("report", path)


def _try_writing(key: str, path: Path) -> None:
    try:
        folder = next(folder for folder in path.resolve().parents if folder.exists())
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{key}: cannot write {path}: {error.strerror}. Choose another folder."
        ) from None


def _has_stored_before(database: Database, first_day: date | None) -> bool:
    """Whether rows older than the source's first were stored under the present settings."""
    if not database.format():
        return False
    with database.reading() as connection:
        stored = Readings(connection, database.monitor).windows()
    return any(
        item.profile.predictions and item.window.end <= (first_day or date.max)
        for item in stored.values()
    )


class _Sample:
    """The first windows, as a run would find them."""

    def __init__(self, source: Source, suite: SuiteFile | None) -> None:
        self.source, self.suite = source, suite
        self.profiles: dict[Window, Profile] = {}
        self.segments: dict[str, dict[Window, Tally]] = {}

    def read(self, windows: Sequence[Window]) -> list[Period]:
        """Add these windows. Returns all so far, with what the gate finds."""
        from prefect_calibration.quality.gate import find_problems

        monitor = self.source.monitor
        for batch in self.source.batches(windows):
            for reading in self.source.read(batch):
                self.profiles[reading.window] = reading.profile
                for segment, tally in reading.tallies.items():
                    kept = self.segments.setdefault(segment, {})
                    kept[reading.window] = KINDS[monitor.kind].coarsened(tally)
        problems = find_problems(monitor, self.profiles)
        return [
            Period(window, tally, problems.get(window.start, {}).get(ALL, ()))
            for window, tally in self.segments[ALL].items()
        ]

    def with_suite(self, periods: Sequence[Period]) -> list[Period]:
        """The suite is slow, so it goes beyond the first window only if that one fails."""
        filled = [p.window for p in periods if self.profiles[p.window].predictions]
        failures: dict[Window, list[str]] = {}
        if self.suite and filled:
            failures = run_suite(self.source, self.suite, filled[:1])
            if failures[filled[0]]:
                failures |= run_suite(self.source, self.suite, filled[1:])
        return [replace(p, problems=[*p.problems, *failures.get(p.window, ())]) for p in periods]

    def too_small(self, rule: Rule, periods: Sequence[Period]) -> list[str]:
        """The segments of which these windows hold too little for a reference."""
        sound = [period.window for period in periods if period.is_usable]
        return [
            segment
            for segment, tallies in sorted(self.segments.items())
            if shortfall(rule, [Period(w, tallies[w]) for w in sound if w in tallies])
        ]


def _try_reference(
    sample: _Sample, windows: Sequence[Window], first_day: date | None
) -> Iterator[str]:
    monitor = sample.source.monitor
    rule = Rule.for_monitor(monitor, segments=1)
    if reference := monitor.reference:
        periods = sample.read([window for window in windows if window.end <= reference.before])
        is_whole = periods[-1].window.end == reference.before
    else:
        periods = _first_that_suffice(sample, rule, windows)
        is_whole = choose_reference(rule, periods) is not None
    periods = sample.with_suite(periods)
    problem = reference_problem(rule, periods) if reference and is_whole else None
    if problem and first_day and first_day >= periods[0].window.end:
        problem += f" The source's first prediction is from {first_day}."
    if (problem or not reference) and (reason := why_most_failed(periods) or problem):
        raise InputError(reason)
    usable = sum(sample.profiles[period.window].usable for period in periods)
    yield (
        f"The first {len(periods):,}, from {periods[0].window.start} before "
        f"{periods[-1].window.end}, hold {usable:,} predictions with an outcome."
    )
    # A wrong event, scale or column passes every check, but shows here.
    if len(pooled := Tally.sum(period.tally for period in periods if period.is_usable)):
        rows = pooled.rows.sum()
        means = FAMILIES[monitor.kind].show(
            pooled.prediction @ pooled.rows / rows, pooled.total.sum() / rows
        )
        yield "On average the model predicts {} where {} is observed.".format(*means)
    if not is_whole:
        yield "They do not complete a reference, so nothing will be judged until more arrive."
    elif monitor.segments and (small := sample.too_small(rule, periods)):
        yield f"These segments need a longer reference to be judged: {', '.join(small)}."
    for period in periods:
        yield from (f"The window from {period.window.start}: {text}" for text in period.problems)


def _first_that_suffice(sample: _Sample, rule: Rule, windows: Sequence[Window]) -> list[Period]:
    """Up to the end of the reference that a run would choose, if there is one."""
    least = LEAST_WINDOWS[rule.cadence]
    periods: list[Period] = []
    while len(periods) < len(windows):
        periods = sample.read(windows[len(periods) : max(2 * len(periods), least)])
        if chosen := choose_reference(rule, periods):
            return [period for period in periods if period.window.end <= chosen.end]
        if sum(bool(period.problems) for period in periods) >= least and why_most_failed(periods):
            break
    return periods
