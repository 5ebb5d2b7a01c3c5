"""Searches for the cause of each incident that does not have one yet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from prefect_calibration.causes.evidence import cause_of, ungrouped_gain
from prefect_calibration.causes.search import (
    SEARCH_SCHEDULE,
    BinnedColumn,
    CandidateCause,
    ModalValue,
    SearchSettings,
    band_edges,
    find_cause,
    grade_column,
    measure_candidate,
)
from prefect_calibration.core.evidence import CalibrationEvidence, Evidence, LimitEvidence
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.series import OVERALL, SegmentNames, Series, natural_sort_key
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.validation_sums import ValidationSums
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Incident
from prefect_calibration.core.window_data import FIRST_BIN, Bins, merge_by_keys
from prefect_calibration.core.windows import Window
from prefect_calibration.detectors.look_back_sums import MAX_LOOK_BACK
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.read import feature_bins
from prefect_calibration.errors import CalibrationError
from prefect_calibration.registry.records import Activation, to_served_scores
from prefect_calibration.sources.bins import WindowRange, tally_bins
from prefect_calibration.stats.sampling import repeat_design_effect
from prefect_calibration.text.calibration import cause_text, no_cause_text
from prefect_calibration.timeline.periods import usable_tally
from prefect_calibration.timeline.windows import ReferenceRows, exclusion_in

MAX_VALUES_PER_QUERY = 20_000_000
"""The limit on the number of rows times the number of features that one query sums."""
MAX_SCANNED_SEGMENTS = 10
"""The largest number of segments whose causes one run searches for in the source.

The limit exists because each segment needs separate scans.
"""
_EMPTY_TALLY = Tally.of([], [])


class _PostponedError(Exception):
    """Signals that the search for a cause must wait for a later run.

    Searching a segment needs its own scan of the source, and a run scans only a few segments.
    """


@dataclass(frozen=True)
class SeriesSample:
    """Holds the stored data of one series over a span, for use in the search for a cause.

    Attributes:
        tally: The served scores and outcomes of the usable windows.
        segments: The same rows, split into one tally for each segment. It is empty if the series is
            itself a segment other than `all`.
        query_ranges: The usable windows, in groups. Each group can be read from the source with one
            query.
        revision_hash: A hash that changes whenever one of the usable windows changes.
        activations: Each time that a recalibration of the series went live or was rolled back.
        binned: For a validation set, which cannot be read again, its tally by feature bin.
        bins: For a validation set, the bins of that tally.
    """

    series: Series
    span: Window
    tally: Tally
    segments: Mapping[Series, Tally]
    query_ranges: Sequence[WindowRange]
    revision_hash: str
    activations: Sequence[Activation]
    binned: Tally | None = None
    bins: Mapping[str, Bins] | None = None


def is_explanation_due(job: Job) -> bool:
    """Return whether the step that searches for the causes of incidents has any work to do.

    The result is true if an incident's cause has not been searched for yet. It is also true if the
    store lacks the reference's tally by feature, with which later searches will compare.
    """
    with job.reading() as stored:
        reference, incidents = stored.verdicts.reference(), stored.verdicts.incidents()
        # The reference is summed by feature at once, because the source may purge it before an
        # incident needs it.
        if job.monitor.features:
            for series in _overall_series(job):
                if (
                    reference
                    and not reference.is_empty
                    and not stored.feature_bins.has_tally(reference, series)
                ):
                    return True
    return any(map(_lacks_cause, incidents))


def explain_incidents(job: Job) -> None:
    """Search for the cause of each unexplained incident, and store it in the incident's evidence.

    The cause is also added to any finding about the incident that is still waiting to be put in an
    alert. If reading the source or the store fails, the error is logged instead of raised, and the
    next run tries again.
    """
    with job.reading() as stored:
        job.source.names = SegmentNames(stored.windows.series.values())
        job.source.group_bins = stored.feature_bins.group_bins()
        reference = stored.verdicts.reference()
        unexplained = list(filter(_lacks_cause, stored.verdicts.incidents()))
    if reference is None:
        return
    try:
        if job.monitor.features:
            for series in _overall_series(job):
                if sample := _load_sample(job, series, reference):
                    _feature_tally(
                        job, sample, feature_bins(job, reference), band_edges(sample.tally)
                    )
        for incident in sorted(unexplained, key=lambda each: bool(each.closed)):
            try:
                evidence = _evidence_with_cause(job, incident, reference)
            except _PostponedError:
                continue
            explained = replace(incident, evidence=evidence)
            with job.writing() as stored:
                if incident in stored.verdicts.incidents():
                    stored.verdicts.save_incidents([explained])
                    stored.outbox.refresh_incident_details(explained)
    except CalibrationError as error:
        # The run continues, because an alert without a cause is better than no alert.
        job.host.log.warning(f"The search for causes failed. The next run will try again. {error}")


def _overall_series(job: Job) -> list[Series]:
    """Return the series of the segment `all`, of which a multiclass model has one per class."""
    return [each for each in job.monitor.additional_scores if each.target] or [OVERALL]


def _lacks_cause(incident: Incident) -> bool:
    return (
        incident.kind in CALIBRATION_KINDS
        and not incident.withdrawn
        and not incident.evidence.was_cause_searched
    )


def _evidence_with_cause(job: Job, incident: Incident, reference: Window) -> Evidence:
    """Search for an incident's cause, and return its evidence with the result added.

    The first search covers the windows that led up to the incident. If it finds no cause, it is
    repeated with more and more of the windows since the incident opened. The evidence gains either
    a cause or a sentence saying that none was found.

    There is no search if the monitor has neither features nor segments, or if the incident opened
    because a metric passed a limit in the setting `drift.limits`.
    """
    monitor, evidence = job.monitor, incident.evidence.updated(cause=None)
    if not (monitor.features or monitor.segments) or isinstance(evidence, LimitEvidence):
        return evidence
    with job.reading() as stored:
        series = stored.windows.series.get(incident.segment)
        windows = [item.window for item in stored.windows.by_start().values()]
        latest = stored.verdicts.latest_start() or date.min
    if series is None:
        return evidence
    series = replace(series, target=evidence.target or series.target)
    lead_up = [each for each in windows if incident.since <= each.start <= incident.opened][
        -MAX_LOOK_BACK:
    ]
    open_windows = [each for each in windows if incident.opened <= each.start <= latest]
    open_windows = [each for each in open_windows if each.start < (incident.closed or date.max)]
    in_force = _reference_in_force(job, series, reference, incident.opened)
    if isinstance(in_force, ValidationSums):
        baseline, in_force = _validation_sample(job, series, in_force, reference), reference
    else:
        # A new model version has no reference of its own yet, so its features are compared with
        # the reference rows of all versions.
        baseline = _load_sample(job, series, in_force)
        baseline = baseline or _load_sample(job, series.served, reference)
    columns: list[BinnedColumn] = []
    for last in (open_windows[offset] for offset in SEARCH_SCHEDULE if offset < len(open_windows)):
        if not (sample := _load_sample(job, series, Window(lead_up[0].start, last.end))):
            continue
        columns = list(_binned_columns(job, sample, baseline, reference))
        settings = _search_settings(job, incident, sample, in_force)
        if candidate := (
            find_cause(settings, columns)
            or _cause_from_named_segments(settings, columns, evidence, sample)
            or _cause_among_grades(job, settings, sample, baseline)
        ):
            cause = cause_of(settings, candidate).updated(
                start=sample.span.start, before=sample.span.end
            )
            could_be_listed = not (monitor.family.has_classes or candidate.column.is_score)
            if could_be_listed and cause.column not in monitor.recalibration.by:
                cause = cause.updated(ungrouped_gain=ungrouped_gain(monitor.family, candidate))
            text = cause_text(monitor.family, cause)
            return evidence.updated(cause=cause.updated(text=text))
    if not columns:
        return evidence
    kinds = {column.is_segment for column in columns}
    message = no_cause_text(has_features=False in kinds, has_segments=True in kinds)
    return evidence.updated(no_cause=message)


def _reference_in_force(job: Job, series: Series, reference: Window, day: date) -> ReferenceRows:
    """Return the reference that applied to a series on `day`.

    This is the monitor's `reference`, unless a validation set applied, or the series belongs to a
    model version that had been given a reference of its own by that day.
    """
    with job.reading() as stored:
        timelines = job.timeline_builder(stored)
        is_judged = series.overall in timelines.first_seen
        spans = timelines.reference_spans(series.overall, reference) if is_judged else {}
    in_force = next((rows for applies_to, rows in spans.items() if day in applies_to), reference)
    return reference if isinstance(in_force, Window) and in_force.is_empty else in_force


def _validation_sample(
    job: Job, series: Series, sums: ValidationSums, span: Window
) -> SeriesSample | None:
    """Return the rows of a validation set that describe a series, or None if there are none."""
    with job.reading() as stored:
        timelines = job.timeline_builder(stored)
        first_versions, segments = timelines.first_versions, timelines.segments_of(series)
    if (own := sums.find(series, first_versions)) is None:
        return None
    tallies = {each: sums.tally(each, first_versions) for each in segments}
    bins = {name: each for name, each in sums.bins.items() if name in job.monitor.features}
    binned = sums.binned_tally(own, sorted(bins))
    tallies = {each: tally for each, tally in tallies.items() if len(tally)}
    return SeriesSample(series, span, sums.tallies[own], tallies, [], "", [], binned, bins)


def _search_settings(
    job: Job, incident: Incident, sample: SeriesSample, reference: Window
) -> SearchSettings:
    """Build the settings for the search for an incident's cause."""
    family, evidence = job.monitor.family, incident.evidence
    if not (tolerance := evidence.tolerance.get("level")):
        # An incident about discrimination has no intercept tolerance, so the default is used.
        tally = sample.tally
        error_sd = float(np.sqrt(family.variance(tally).sum() / tally.weight.sum()))
        tolerance = family.default_tolerances(error_sd, 1.0, np.inf)["level"]
    activations = [
        each for each in sample.activations if reference.end <= each.day < sample.span.end
    ]
    is_against_perfect = isinstance(evidence, CalibrationEvidence) and evidence.against == "perfect"
    return SearchSettings(
        family,
        is_change=incident.kind == "drift" and not is_against_perfect,
        tolerance=tolerance,
        design_effect=repeat_design_effect(sample.tally),
        is_recalibrated=bool(activations and activations[-1].recalibration),
    )


def _cause_from_named_segments(
    settings: SearchSettings,
    columns: Sequence[BinnedColumn],
    evidence: Evidence,
    sample: SeriesSample,
) -> CandidateCause | None:
    """Return a possible cause that consists of the segments named in an incident's evidence.

    The evidence names segments if the detector found that only those segments are affected. Return
    None if it names none.
    """
    confined_to = evidence.confined_to if isinstance(evidence, CalibrationEvidence) else []
    named_segments = [each for each in sample.segments if each.name in confined_to]
    for column in columns:
        if values := [
            each.value
            for each in named_segments
            if column.is_segment and each.column == column.name
        ]:
            bin_indexes = [
                i for i, value in enumerate(column.bins.levels or (), FIRST_BIN) if value in values
            ]
            return measure_candidate(settings, column, bin_indexes)
    return None


def _cause_among_grades(
    job: Job, settings: SearchSettings, sample: SeriesSample, baseline: SeriesSample | None
) -> CandidateCause | None:
    """Return the grades that account for an incident, if the scores are grades and some do."""
    monitor = job.monitor.additional_scores.get(sample.series.overall, job.monitor)
    reference = baseline.tally if baseline else _EMPTY_TALLY
    column = grade_column(monitor.predictions.value, sample.tally, reference)
    return find_cause(settings, [column]) if column else None


def _binned_columns(
    job: Job, sample: SeriesSample, baseline: SeriesSample | None, reference: Window
) -> Iterator[BinnedColumn]:
    """Yield the columns in which to search for a cause: each segment column and each feature.

    Each column comes with its rows grouped into bins, both for the incident and for the reference.
    A feature that is also a segment column is yielded only once.

    Args:
        sample: The rows of the incident.
        baseline: The rows of the reference, or None if there are none.
    """
    bands = band_edges((baseline or sample).tally)
    for name in dict.fromkeys(str(each.column) for each in sample.segments):
        all_segments = (*sample.segments, *(baseline.segments if baseline else ()))
        values = sorted(
            {each.value for each in all_segments if each.column == name},
            key=natural_sort_key,
        )
        later, earlier = (
            _segment_tally(each, name, values, bands) if each else _EMPTY_TALLY
            for each in (sample, baseline)
        )
        yield BinnedColumn(name, Bins(levels=tuple(values)), later, earlier, is_segment=True)
    if not job.monitor.features:
        return
    if baseline and baseline.bins is not None:
        bins = baseline.bins
    else:
        bins = feature_bins(job, sample.span if reference.is_empty else reference)
    if not bins:
        return
    sums = [
        _feature_tally(job, each, bins, bands) if each else _EMPTY_TALLY
        for each in (sample, baseline)
    ]
    segment_columns = {sample.series.column, *(each.column for each in sample.segments)}
    for index, name in enumerate(sorted(bins)):
        if name in segment_columns or not len(sums[0]):
            continue
        later, earlier = (each[each.column("feature") == index] for each in sums)
        column = BinnedColumn(name, bins[name], later, earlier)
        if column.has_spike and (modal := feature_bins(job, sample.span)[name].commonest):
            value, people = modal
            column = replace(column, mode=ModalValue(value, people / column.current.rows.sum()))
        yield column


def _segment_tally(
    sample: SeriesSample, column: str, values: list[str], bands: Sequence[float]
) -> Tally:
    """Return a sample's rows as a tally grouped by the value of one segment column and by score.

    Each cell's `bin` identifies the segment, and its `band` identifies the range of scores.

    Args:
        values: The values of the segment column, in the order in which their bins are numbered.
        bands: The edges that divide the scores into bands.
    """
    parts = []
    for series in (each for each in sample.segments if each.column == column):
        cells = sample.segments[series].without_days()
        index = FIRST_BIN + values.index(series.value)
        band = np.searchsorted(bands, cells.prediction)
        parts.append(merge_by_keys(cells, bin=np.full(len(cells), index), band=band))
    return Tally.sum(parts)


def _load_sample(job: Job, series: Series, span: Window) -> SeriesSample | None:
    """Load a series' usable windows in `span` from the store, or return None if there are none."""
    with job.reading() as stored:
        timelines = job.timeline_builder(stored)
        periods, activations = timelines.periods(series, span), timelines.activations_for(series)
        usable_windows = {period.window for period in periods if period.is_usable}
        if not usable_windows:
            return None
        pieces: list[WindowRange] = []
        previous_key, query_size, revisions = None, 0, []
        for stored_window in timelines.windows_in(span):
            if stored_window.window not in usable_windows:
                previous_key = previous_key if not stored_window.row_counts.usable else None
                continue
            exclusion = exclusion_in(stored, series, stored_window)
            members = list(exclusion.remaining_segments) if exclusion else [series]
            key = (
                members,
                sum(activation.day < stored_window.window.end for activation in activations),
            )
            query_size += stored_window.row_counts.usable * len(job.monitor.features)
            if key != previous_key or query_size > MAX_VALUES_PER_QUERY:
                pieces.append(WindowRange([], members))
                query_size = stored_window.row_counts.usable * len(job.monitor.features)
            pieces[-1] = WindowRange([*pieces[-1].windows, stored_window.window], members)
            previous_key = key
            revisions.append((stored_window.window, stored_window.revision, key))
        segments = {
            each: Tally.sum(
                p.tally for p in timelines.periods(each, span) if p.window in usable_windows
            )
            for each in timelines.segments_of(series)
        }
    tally = usable_tally(periods)
    return SeriesSample(series, span, tally, segments, pieces, short_hash(revisions), activations)


def _feature_tally(
    job: Job, sample: SeriesSample, bins: Mapping[str, Bins], bands: Sequence[float]
) -> Tally:
    """Return a sample's served scores and outcomes, grouped by feature, feature bin and score band.

    The tally is cached in the store, and is read from the source again when the sample's windows
    change. If that read finds under 90% of the sample's rows, as after a purge, it is discarded.
    The result is then the cached tally, or an empty tally if none was cached.

    Raises:
        _PostponedError: This run has already scanned the source for `MAX_SCANNED_SEGMENTS` other
            segments.
    """
    if sample.binned is not None:
        return sample.binned
    bins = dict(sorted(bins.items()))
    key = sample.span, sample.series, short_hash(bins)
    revisions = short_hash((sample.revision_hash, bands))
    with job.reading() as stored:
        cached_revisions, tally = stored.feature_bins.tally(*key) or (None, _EMPTY_TALLY)
    if cached_revisions != revisions:
        if not sample.series.is_overall:
            if len(job.scanned_segments | {sample.series}) > MAX_SCANNED_SEGMENTS:
                raise _PostponedError
            job.scanned_segments.add(sample.series)
        source_tally = Tally.sum(
            tally_bins(job.source, piece, bins, bands) for piece in sample.query_ranges
        )
        if source_tally.rows.sum() >= 0.9 * len(bins) * sample.tally.rows.sum():
            tally = source_tally
        with job.writing() as stored:
            stored.feature_bins.save_tally(*key, revisions, tally)
    monitor = job.monitor.additional_scores.get(sample.series.overall, job.monitor)
    served = to_served_scores(monitor.family, sample.activations, tally)
    if not served.groups:
        return served
    # The groups were kept apart only so that each could be given its offset.
    keys = {name: served.column(name) for name in ("feature", "bin", "band")}
    return merge_by_keys(replace(served, groups={}).without_days(), **keys)
