"""Implements the `validate` command, which tries out a monitor on a temporary store.

The monitor is run only as far as the end of its reference.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time
from pathlib import Path
from tempfile import TemporaryFile

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import routes
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.series import ALL, OVERALL
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.engine.checks import (
    exclusion_warnings,
    load_suite,
    run_suite,
    unknown_exclusions_in_source,
)
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import catch_up, start_run
from prefect_calibration.engine.plan import mature_windows
from prefect_calibration.engine.source_identity import refuse_second_file, source_mismatch_message
from prefect_calibration.engine.validation_set import describe_validation_set, update_validation_set
from prefect_calibration.errors import InputError
from prefect_calibration.families import FAMILIES
from prefect_calibration.quality.checks import find_problems
from prefect_calibration.quality.suite_file import SuiteFile
from prefect_calibration.report.file import require_html
from prefect_calibration.results.store import Store
from prefect_calibration.sources.probes import is_mostly_zero, missing_index_advice
from prefect_calibration.stats.patterns import looks_like_totals, looks_reversed
from prefect_calibration.stats.sampling import RepeatEffects
from prefect_calibration.storage.database import Database
from prefect_calibration.text.calibration import (
    EXPOSURE_NOTE,
    HINDSIGHT_NOTE,
    RATE_MODEL_HINT,
    REVERSED_SCORES_NOTE,
    predicted_versus_observed,
    prefix_with_class,
)
from prefect_calibration.text.left_out import describe_left_out
from prefect_calibration.timeline.periods import MIN_REFERENCE_WINDOWS


def validate_monitor(monitor: Monitor) -> Iterator[str]:
    """Try out a monitor without storing results or sending alerts, and yield lines for the user.

    A problem that would stop the monitor's first run raises the same error here.
    """
    check_destinations(monitor)
    if report := monitor.report_path:
        require_html(report)
        if isinstance(report, Path):
            _check_writable("report", report)
        else:
            yield f"Report: {report.as_uri() or report}."
    suite, store = load_suite(monitor), Store(monitor)
    state = "found" if store.database.exists() else "will be created by the first run"
    if file := store.database.connector.file:
        _check_writable("store", file)
    yield f"Store: {store.database.connector} ({state})."

    with Job(monitor, alerts=False, database=Database.in_memory()) as job:
        extent = job.source.summarise()
        yield f"Source: {job.source.connector} has every table and column."
        if store.database.exists():
            with Job(monitor) as real_job:
                refuse_second_file(real_job)
                if refusal := source_mismatch_message(real_job, extent.first_day):
                    raise InputError(refusal)
        yield from extent.notes()
        yield from missing_index_advice(job.source)
        yield from exclusion_warnings(monitor)
        if monitor.validation_set is not None:
            yield from _check_validation_set(job, store)
        start = monitor.reference.start if monitor.reference else extent.first_day
        windows = mature_windows(monitor, start, datetime.now(UTC)) if start else []
        yield f"Windows old enough to be judged: {len(windows):,}."
        if not windows and monitor.validation_set is not None:
            yield "Until one is, the predictions are checked for shifts from the validation set."
        elif not windows:
            yield (
                "No rows could be checked. Review the settings reference, until and outcomes.delay."
            )
        elif _has_purged_windows(store, extent.first_day):
            yield (
                "The store holds rows that the source has purged, so the reference was not checked."
            )
            yield from _check_latest_window(job, suite, windows[-1])
        else:
            _run_through_reference(job, windows, extent.first_day)
            yield from _describe_results(job)
        if windows and monitor.exclude:
            with store.open() as real_store, job.reading() as trial_store:
                known_series = [
                    *real_store.windows.series.values(),
                    *trial_store.windows.series.values(),
                ]
            yield from unknown_exclusions_in_source(job.source, windows, known_series)


def _check_validation_set(job: Job, store: Store) -> Iterator[str]:
    """Read the validation set into the job's temporary store, and yield lines that describe it."""
    with store.open() as real_store:
        known = real_store.validation_sets.latest()
    start_run(job, datetime.now(UTC))
    if known:
        with job.writing() as stored:
            stored.validation_sets.save(known)
    yield from update_validation_set(job, datetime.now(UTC), None)
    with job.reading() as stored:
        sums = stored.validation_sets.latest()
    assert sums
    yield describe_validation_set(job.monitor, sums)
    if not job.monitor.family.has_classes:
        means = predicted_versus_observed(job.monitor.family, *sums.tallies[OVERALL].means)
        yield f"In it, the model {means}."


def _check_latest_window(job: Job, suite: SuiteFile | None, window: Window) -> Iterator[str]:
    """Run the quality checks and the suite on one window, and yield a line for each problem."""
    (batch,) = job.source.batches([window])
    problems_by_start = find_problems(job.monitor, {window: job.source.read(batch)[0].row_counts})
    problems = problems_by_start.get(window.start, {}).get(ALL, [])
    problems += run_suite(job.source, suite, [window])[window] if suite else []
    yield from (f"The window from {window.start}: {text}" for text in problems)


def _run_through_reference(job: Job, windows: Sequence[Window], first_day: date | None) -> None:
    """Read and judge the first windows, until the reference is complete or the windows run out.

    If the settings give no reference, the minimum number of windows for a reference is read first.
    That number is then doubled until the windows hold enough data to choose a reference.
    """
    monitor, count = job.monitor, MIN_REFERENCE_WINDOWS[job.monitor.window]
    if monitor.reference:
        windows = [window for window in windows if window.end <= monitor.reference.before]
        count = len(windows)
    start_run(job, datetime.now(UTC))
    while True:
        last_window = windows[:count][-1]
        try:
            catch_up(
                job,
                datetime.combine(last_window.end, time(), monitor.zone) + monitor.outcomes.delay,
                None,
            )
        except InputError as error:
            if last_window == windows[-1]:
                is_late = first_day and first_day >= windows[0].end
                hint = f" The source's first prediction is from {first_day}." if is_late else ""
                raise InputError(f"{error}{hint}") from None
        if last_window == windows[-1] or job.store.status().reference:
            return
        needs_no_windows = monitor.reference is PERFECT or monitor.validation_set is not None
        if needs_no_windows and job.store.pooled(ALL_TIME).rows:
            return
        count *= 2


def _describe_results(job: Job) -> Iterator[str]:
    """Yield lines that summarise what `validate` found in the windows that it read.

    They cover the number of rows, the mean score and mean outcome, and any quality problems.
    """
    family, store = job.monitor.family, job.store
    reference, results = store.status().reference, store.history(ALL)
    results = [r for r in results if not reference or r.verdict.window.end <= reference.end]
    span = Window(results[0].verdict.window.start, results[-1].verdict.window.end)
    yield (
        f"The first {len(results):,}, from {span.start} before {span.end}, hold "
        f"{sum(result.panel.rows for result in results):,} predictions with an outcome."
    )
    if left_out_text := describe_left_out(
        sum((Counter(result.panel.left_out) for result in results), Counter())
    ):
        yield left_out_text
    # A wrong event, scale or column passes every check, but shows in these averages.
    pooled = store.pooled(span)
    for label, panel in pooled.classes.items():
        means = [panel.metrics[name].value or 0 for name in ("mean_prediction", "mean_outcome")]
        yield prefix_with_class(label, f"the model {predicted_versus_observed(family, *means)}.")
    if family.has_units and is_mostly_zero(job.source, span):
        yield RATE_MODEL_HINT
    if pooled.rows and not pooled.classes:
        means = [pooled.metrics[name].value or 0 for name in ("mean_prediction", "mean_outcome")]
        yield f"On average the model {predicted_versus_observed(family, *means)}."
        if family.has_events and looks_reversed(
            pooled.metrics[family.discrimination_metric], *means
        ):
            yield REVERSED_SCORES_NOTE
    with job.reading() as stored:
        tally = Tally.sum(stored.windows.tallies(span, OVERALL).values())
    if RepeatEffects.of(tally).has_selection_bias:
        yield HINDSIGHT_NOTE
    if family.has_exposure and looks_like_totals(tally):
        yield EXPOSURE_NOTE
    panels = store.reference()
    sizes = {name: FAMILIES[p.kind].panel_sample_size(p) for name, p in panels.items()}
    if job.monitor.reference is PERFECT:
        yield "There is no reference, so every window is compared with perfect calibration."
    elif not (reference or panels):
        yield "That is not enough for a reference, so nothing will be judged until more arrive."
    elif small_segments := [
        r.segment for r in store.status().latest if sizes.get(r.segment, 0) < family.min_sample_size
    ]:
        yield (
            "The reference has too few rows of these segments, so they are compared with perfect "
            f"calibration: {', '.join(small_segments)}."
        )
    with job.reading() as stored:
        checks = stored.verdicts.checks()
    for start, check in checks.items():
        problems = check.problems.get(ALL, ()) if start < span.end else ()
        yield from (f"The window from {start}: {text}" for text in problems)


def check_destinations(monitor: Monitor) -> None:
    """Raise an error if a destination is set up wrongly, or does not exist. Nothing is sent."""
    for route in routes(monitor):
        if problem := open_channel(route).open_error:
            raise InputError(f"{route.setting}: {problem}")


def _check_writable(setting: str, path: Path) -> None:
    """Raise an error that names `setting` if no file can be created in the folder of `path`.

    If that folder does not exist yet, its nearest existing parent is tried.
    """
    try:
        folder = next(folder for folder in path.resolve().parents if folder.exists())
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{setting}: cannot write {path}: {error.strerror}. Choose another folder."
        ) from None


def _has_purged_windows(store: Store, first_day: date | None) -> bool:
    """Return whether the store holds rows from before the source's first day, `first_day`.

    Only the windows that were stored under the current settings count.
    """
    with store.open() as stored:
        windows = stored.windows.by_start().values()
    return any(
        item.row_counts.predictions and item.window.end <= (first_day or date.max)
        for item in windows
    )
