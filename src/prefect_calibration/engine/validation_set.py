"""Reads the monitor's validation set, and stores its sums if they are new or have changed."""

import re
from dataclasses import replace
from datetime import date, datetime

from prefect_calibration.assessment.sample import judge_sample
from prefect_calibration.causes.search import band_edges
from prefect_calibration.config import Monitor
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import ValidationSet
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.series import ALL, OVERALL
from prefect_calibration.core.validation_sums import ValidationSums
from prefect_calibration.core.window_data import score_cells, score_tally
from prefect_calibration.core.windows import window_of
from prefect_calibration.engine.job import Job
from prefect_calibration.errors import InputError
from prefect_calibration.quality.checks import find_problems
from prefect_calibration.sources.bins import WindowRange, choose_bins, count_bins, tally_bins
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.validation_set import open_validation_set
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.formatting import format_day, join_names, pluralise
from prefect_calibration.timeline.periods import Period, describe_data_shortage

_SETTING_NAMES = {
    "source": "reference.file",
    "predictions.table": "reference.table",
    "predictions.query": "reference.query",
    "predictions.value": "reference.prediction",
    "predictions.scale": "reference.scale",
    "outcomes.value": "reference.outcome",
    "outcomes.event": "reference.event",
}
"""Maps the settings that the readers' messages name to the validation set's own settings."""


def update_validation_set(job: Job, as_of: datetime, since: date | None) -> list[str]:
    """Store the validation set's sums if they are new or changed, and return notes for the user.

    A set that has gone, or has become unusable, leaves the stored sums in force. A changed set
    applies from the current window, so that earlier predictions keep the set of their own model.

    Args:
        since: The day from which the user asked for stored results to be replaced. The latest set
            then applies from that day at the latest.

    Raises:
        InputError: If the set cannot be used, and the store has no earlier one of its name.
    """
    monitor, settings = job.monitor, job.monitor.validation_set
    assert settings is not None
    with job.reading() as stored:
        sums = known = stored.validation_sets.latest()
        versions = {series.version for series in stored.windows.series.values()} - {None}
    if known and known.name != settings.name:
        # The user has named another set, so an error in it must not be passed over.
        sums = None
    read_with, notes = _read_with(monitor, settings), []
    if not (sums and settings.file and read_with in (None, sums.read_with)):
        fallback = sums
        try:
            sums = replace(read_validation_set(job.source, settings), read_with=read_with or "")
            if not (known and known.has_same_rows(sums)):
                _require_versions(monitor, sums, len(versions))
                notes += _miscalibration_notes(monitor, sums)
        except InputError as error:
            if fallback is None:
                raise
            sums, notes = fallback, [f"The stored validation set is still used. {error}"]
    assert sums
    with job.writing() as stored:
        _store(stored, sums, as_of.astimezone(monitor.zone).date(), since)
    if unwatched := [name for name in monitor.features if name not in sums.bins]:
        notes.append(
            f"The stored validation set has no {join_names(unwatched, 3)}. Restore the set, so "
            "that every feature can be checked for shifts."
        )
    return notes


def _read_with(monitor: Monitor, settings: ValidationSet) -> str | None:
    """Return a hash that changes with a set's file and settings, or None if the file is gone."""
    stamps = []
    if settings.file:
        path = monitor.folder_of("reference.file") / settings.file
        files = sorted(path.rglob("*")) if path.is_dir() else [path] if path.exists() else []
        if not (stamps := [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]):
            return None
    columns = monitor.segments, monitor.features, monitor.thresholds
    return short_hash((stamps, settings, monitor.data_fingerprint, columns))


def _require_versions(monitor: Monitor, sums: ValidationSums, version_count: int) -> None:
    """Raise an error if it is unclear which of several model versions a set describes."""
    if version_count > 1 and not sums.has_versions:
        raise InputError(
            f"reference: the source has {version_count} model versions, and the validation set "
            f"does not say which one it describes. Add the column {monitor.predictions.version!r}."
        )


def _miscalibration_notes(monitor: Monitor, sums: ValidationSums) -> list[str]:
    """Return a note if the model is miscalibrated in the validation set itself."""
    status, reasons = judge_sample(monitor.family.panel(sums.tallies[OVERALL], ()))
    if status != "miscalibrated":
        return []
    return [
        f"The model is miscalibrated in its validation set. {' '.join(reasons)} Check that the "
        "set's scores and outcomes are read correctly. If production has the same error, it will "
        "be reported as miscalibrated and not as drift."
    ]


def _store(stored: StoreTransaction, sums: ValidationSums, today: date, since: date | None) -> None:
    """Store a set's sums if they have changed, and mark the windows to be judged again."""
    known = stored.validation_sets.latest()
    start = window_of(min(today, since or today), stored.monitor.window).start
    if not stored.verdicts.latest_start():
        start = date.min
    if known and known.has_same_rows(sums):
        start = min(start, known.start) if since else known.start
        sums = replace(sums, number=known.number, start=start)
        if (sums.name, sums.start, sums.read_with) == (known.name, known.start, known.read_with):
            return
    else:
        number = stored.validation_sets.next_number()
        sums = replace(sums, number=number, start=start if known else date.min)
    stored.validation_sets.save(sums)
    stored.verdicts.invalidate_all()
    if not known or (sums.number, sums.start) != (known.number, known.start):
        details = {"validation_set": sums.name, "number": sums.number}
        reason = describe_validation_set(stored.monitor, sums)
        stored.decisions.add(Decision("reference", today, reason, details=details))


def describe_validation_set(monitor: Monitor, sums: ValidationSums) -> str:
    """Return the sentences with which the audit trail records a new validation set."""
    rows = round(monitor.family.split_by_class(sums.tallies[OVERALL])[0].rows.sum())
    when = f" from {format_day(sums.start)} on" if sums.start > date.min else ""
    text = (
        f"The reference is validation set {sums.number}{when}: {sums.name}, with "
        f"{pluralise(rows, 'row')}."
    )
    if sums.absent_columns:
        text += f" It has no column {join_names(list(sums.absent_columns), 5)}."
    return text


def read_validation_set(source: Source, settings: ValidationSet) -> ValidationSums:
    """Read a validation set and return its sums.

    Raises:
        InputError: If the set cannot be read, fails the quality checks or is too small.
    """
    try:
        return _read(source, settings)
    except InputError as error:
        pattern = rf"(?<![\w./])({'|'.join(map(re.escape, _SETTING_NAMES))})(?!\w)"
        names = _SETTING_NAMES | ({"predictions.table": "reference.file"} if settings.file else {})
        message = re.sub(
            pattern,
            lambda match: match[0] if match[0] == "source" and match.start() else names[match[0]],
            str(error),
        )
        is_named = message.startswith("reference")
        raise InputError(
            message if is_named else f"reference: in the validation set, {message}"
        ) from None


def _read(monitor_source: Source, settings: ValidationSet) -> ValidationSums:
    source, span, absent = open_validation_set(monitor_source, settings)
    monitor = source.monitor
    (batch,) = source.batches([span])
    (data,) = source.read(batch)
    if problems := find_problems(monitor, {span: data.row_counts}).get(span.start, {}).get(ALL):
        raise InputError(" ".join(problems))
    tallies = {
        series: monitor.family.coarsened(tally.without_days(), monitor.thresholds)
        for series, tally in data.tallies.items()
        if len(tally)
    }
    periods = [Period(span, tallies[OVERALL])] if tallies else []
    if shortage := describe_data_shortage(AlarmRule.for_monitor(monitor), periods):
        raise InputError(f"reference: the validation set has {shortage}.")
    scores = {
        series: score_tally([date.min], [score_cells(data.tallies[series], monitor.thresholds)])
        for series in tallies
    }
    sums = ValidationSums(settings.name, tallies, scores, absent_columns=absent)
    if not monitor.features:
        return sums
    with source.connect() as connection:
        bins = choose_bins(connection, source.row_query, span, sorted(monitor.features))
        counts = count_bins(connection, source.row_query, bins, [span])
    return replace(
        sums,
        bins=bins,
        bin_counts={
            series.name: {name: each[0].tolist() for name, each in by_feature.items()}
            for series, by_feature in counts.items()
        },
        binned_tallies={
            series: tally_bins(source, WindowRange([span], [series]), bins, band_edges(tally))
            for series, tally in tallies.items()
            if series.is_overall and bool(series.target) == monitor.family.has_classes
        },
    )
