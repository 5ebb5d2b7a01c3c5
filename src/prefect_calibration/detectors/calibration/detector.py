"""Opens and closes the two kinds of calibration incident, `drift` and `miscalibrated`.

`drift` is a change from the reference. `miscalibrated` is a deviation from perfect calibration that
is not clearly such a change.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from math import copysign
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.core.evidence import (
    DISCRIMINATION_INDICATOR,
    LOST_OUTCOMES_INDICATOR,
    CalibrationEvidence,
    Ending,
    Evidence,
    LostOutcomeEvidence,
)
from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, CalibrationKind, Detection
from prefect_calibration.core.windows import DAY
from prefect_calibration.detectors.base import LOOK_BACK_START_KEY, Detector
from prefect_calibration.detectors.calibration.look_backs import Flags, WindowSpans
from prefect_calibration.detectors.calibration.lost_outcomes import LostOutcomes
from prefect_calibration.detectors.calibration.reference_fit import ReferenceFit, ReferenceFits
from prefect_calibration.detectors.calibration.segment_attribution import (
    Attribution,
    DeviationSpan,
    SegmentAttribution,
)
from prefect_calibration.detectors.look_back_sums import LOOK_BACKS, MAX_LOOK_BACK
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.timeline.periods import Period, Timeline

BATCH_WINDOWS = 4 * MAX_LOOK_BACK
"""The number of windows whose tests are computed together.

When an incident closes, the tests of the batch's remaining windows must be computed again.
"""

_REFERENCE_START_KEY = "rebase"
"""The key in `Detector.state` for the start of the reference that the last window was judged by."""
_WINDOWS_WAITED_KEY = "creeping"
"""The key in `Detector.state` for how many windows a `miscalibrated` incident has been deferred.

The incident is deferred while the deviation may still prove to be drift.
"""


class TrackedDeviation(NamedTuple):
    """Describes the calibration error that an open incident is tracking.

    The fields are plain JSON values, because they are stored between runs.

    Attributes:
        term: The index of the term that deviates, from 0 (intercept) to 3 (cubic).
        sign: The direction of the deviation, 1 or -1.
        since: The ISO date on which the deviation appears to have begun.
        peak: The size of the deviation when its evidence was strongest.
        peak_se: The standard error of `peak`.
        peak_at: An ISO date within the window in which the evidence was strongest.
        with_reference: Whether the reference itself showed the deviation.
    """

    term: int
    sign: float
    since: str
    peak: float
    peak_se: float
    peak_at: str
    with_reference: bool = False


def adapt_state_to_new_reference(memory: Mapping[str, Any]) -> dict[str, Any]:
    """Adapt a series' saved detector state when the series first gets a reference of its own.

    Until then, the series was judged against perfect calibration. If it has had no calibration
    incident, the adapted state makes the detector test the new reference for miscalibration.
    Otherwise that test is skipped, and any open incident stays open.

    Args:
        memory: The open incidents and detector state that were saved with the last verdict.

    Returns:
        An adapted copy of `memory`.
    """
    state, start = dict(memory.get("notes", {})), date.min.isoformat()
    is_unchanged = state.pop(_REFERENCE_START_KEY, start) == state.get(LOOK_BACK_START_KEY, start)
    if not (is_unchanged and memory.get("open", {}).keys().isdisjoint(CALIBRATION_KINDS)):
        state[_REFERENCE_START_KEY] = start
    return {**memory, "notes": state}


class CalibrationDetector(Detector[Timeline]):
    """Tests the intercept, slope and shape of each usable window against the reference in force."""

    def __init__(self, timeline: Timeline, ledger: Ledger, state: dict[str, Any] | None = None):
        super().__init__(timeline, ledger, state)
        self._attribution = timeline.segments.compute_once(SegmentAttribution)
        overall_fits = self._attribution.overall_fits
        self._reference_fits = (
            overall_fits if self.series.is_overall else ReferenceFits(timeline, overall_fits)
        )
        self._reference_fit: ReferenceFit | None = None
        self._spans: WindowSpans | None = None
        self._batch = range(0)  # These are the indexes of the periods in `_spans`.
        # This holds a significant deviation that opens no incident, because a deviation in another
        # segment explains it.
        self._explained: tuple[CalibrationKind, TrackedDeviation] | None = None

    def check(self, now: int) -> list[Detection]:
        if not self.timeline.periods[now].is_usable:
            return []
        self.advance(now)
        detection = self._detection(now)
        if (share := self.timeline.periods[now].reported_share) < 1 and detection.evidence.rows:
            detection = detection._replace(
                evidence=detection.evidence.updated(unreported=1 - share)
            )
        # A loss of discrimination is more serious, so add to it only a calibration incident.
        is_minor = detection.status not in CALIBRATION_KINDS
        detections = [] if is_minor and self.incident(DISCRIMINATION_INDICATOR) else [detection]
        if incident := self.incident(LOST_OUTCOMES_INDICATOR):
            lost = Detection("bad_data", self._lost_outcomes_since(now, incident.since))
            return [lost] if is_minor else [*detections, lost]
        return detections

    def advance(self, now: int) -> None:
        """Open and close calibration incidents at the usable window with index `now`.

        If a new reference has come into force, the open calibration incidents are closed first.
        While an incident about discrimination is open, no calibration incident opens, except one
        about the reference itself.
        """
        day = self.timeline.start_of(now)
        reference, reference_fit = self.timeline.reference_on(day), self._reference_fits.on(day)
        if reference_fit is not self._reference_fit:
            self._spans = None
        self._reference_fit, self._explained = reference_fit, None
        is_new_reference = self.state.get(_REFERENCE_START_KEY) != reference.start.isoformat()
        if is_new_reference:
            for kind in (*CALIBRATION_KINDS, LOST_OUTCOMES_INDICATOR):
                self._close_and_forget(now, kind, Ending(reference.set_by, day=reference.start))
            self.state[_REFERENCE_START_KEY] = self.state[LOOK_BACK_START_KEY] = (
                reference.start.isoformat()
            )
        if reference_fit is None or (
            reference_fit.is_exactly_perfect and reference_fit.has_selection_bias
        ):
            return
        # An error in a validation set is an incident only once production shows it too.
        if is_new_reference and reference.kind == "period" and not reference.is_undated:
            self._test_reference(now)
        self._track_lost_outcomes(now)
        for kind in CALIBRATION_KINDS:
            if self.incident(kind):
                self._update_incident(now, kind)
        if self.incident(DISCRIMINATION_INDICATOR):
            return
        # One calibration error is reported once, so `miscalibrated` opens only if `drift` is not
        # open.
        for kind in CALIBRATION_KINDS:
            if not self.incident(kind) and (deviation := self._significant_deviation(now, kind)):
                self._open_unless_explained(now, kind, deviation)
                self._explained = None if self.incident(kind) else (kind, deviation)
            if self._explained or self.incident(kind):
                break

    def _track_lost_outcomes(self, now: int) -> None:
        """Keep a `bad_data` incident open while lost outcomes could account for an error.

        It closes when two or more later windows have lost too few outcomes to matter. Look-backs
        then leave out the windows before those.
        """
        spans, position = self._spans_at(now)
        if incident := self.incident(LOST_OUTCOMES_INDICATOR):
            later = bisect_right(
                LOOK_BACKS, spans.count_windows_from(incident.opened + DAY, position)
            )
            if len(clean := np.flatnonzero(spans.lost.is_negligible(position)[1:later])):
                since = spans.first_non_empty_start(position, LOOK_BACKS[clean[0] + 1])
                self.close(now, LOST_OUTCOMES_INDICATOR, Ending(day=since))
                self.state[LOOK_BACK_START_KEY] = since.isoformat()
            return
        is_suspect = spans.tests.may_be_artefact[position].any(axis=-1)
        for kind in filter(self.incident, CALIBRATION_KINDS):
            bias = spans.lost.dated_bias.against(TrackedDeviation(*self.state[kind]).sign)
            is_suspect = is_suspect | (bias[position] > spans.reference_fit.tolerance[0])
        if is_suspect.any():
            self.open(now, "bad_data", _lost_outcome_evidence(spans, position, is_suspect))

    def _lost_outcomes_since(self, now: int, since: date) -> LostOutcomeEvidence:
        """Build the evidence on lost outcomes from the longest look-back that follows `since`."""
        spans, position = self._spans_at(now)
        look_back = max(bisect_right(LOOK_BACKS, spans.count_windows_from(since, position)) - 1, 0)
        return spans.with_detection_limits(
            spans.lost.evidence(position, look_back, since), position
        )

    def _test_reference(self, now: int) -> None:
        """Open a `miscalibrated` incident if the reference itself is clearly miscalibrated."""
        spans, position = self._spans_at(now)
        if result := spans.reference_miscalibration(position):
            term, estimate, se = result
            since = spans.reference_fit.periods[0].start.isoformat()
            previous_day = (spans.starts[position] - DAY).isoformat()
            deviation = TrackedDeviation(
                term, copysign(1, estimate), since, abs(estimate), se, previous_day, True
            )
            self._open_unless_explained(now, "miscalibrated", deviation)

    def _significant_deviation(self, now: int, kind: CalibrationKind) -> TrackedDeviation | None:
        """Return the strongest deviation that justifies an incident of this kind, or else None.

        If a deviation may be the start of drift, a `miscalibrated` incident waits for a few
        windows, so that a `drift` incident can open instead. The number of windows waited is
        updated in `self.state`.
        """
        spans, position = self._spans_at(now)
        significant = _opening_flags(spans, position, kind)
        if kind == "miscalibrated":
            waited = self.state.pop(_WINDOWS_WAITED_KEY, 0)
            beyond_tolerance = spans.tests.beyond_tolerance[position]
            if not significant.any() and beyond_tolerance.any():
                self.state[_WINDOWS_WAITED_KEY] = min(
                    waited + 1, TUNING.miscalibration_wait_windows
                )
                significant = beyond_tolerance & (waited >= TUNING.miscalibration_wait_windows)
        return (
            _strongest_deviation(spans, position, kind, significant) if significant.any() else None
        )

    def _open_unless_explained(
        self, now: int, kind: CalibrationKind, deviation: TrackedDeviation
    ) -> None:
        """Open an incident for a deviation, unless a deviation in other segments explains it."""
        if self.series.name not in self._attribute_deviation(now, kind, deviation).explained_by:
            self.state[kind] = list(deviation)
            self.open(now, kind, self._evidence(now, kind, deviation))

    def _update_incident(self, now: int, kind: CalibrationKind) -> None:
        """Close the open incident of this kind if its deviation has gone and no other has appeared.

        After it closes, look-backs leave out the windows from before the recovery.
        """
        deviation, (spans, position) = TrackedDeviation(*self.state[kind]), self._spans_at(now)
        size, se = _deviation_sizes(spans, position, kind, deviation)
        # Lost outcomes could be hiding the error.
        hidden = spans.lost.dated_bias.against(-deviation.sign)[position] * (deviation.term == 0)
        look_back = _recovered_look_back(spans, position, deviation, size + hidden, se)
        if look_back is None:
            windows = spans.count_windows_from(date.fromisoformat(deviation.since), position)
            best = int((size / se)[: bisect_right(LOOK_BACKS, windows)].argmax())
            # A recovery is later measured against the peak, where the evidence was strongest.
            if size[best] / se[best] > deviation.peak / deviation.peak_se:
                deviation = deviation._replace(peak=float(size[best]), peak_se=float(se[best]))
                self.state[kind] = list(
                    deviation._replace(peak_at=spans.starts[position].isoformat())
                )
            return
        tests, recent = spans.tests, np.arange(len(LOOK_BACKS))[:, None] <= look_back
        if (significant := _opening_flags(spans, position, kind) & recent).any():
            # Another deviation has replaced the first, so the incident stays open and tracks it.
            self.state[kind] = list(_strongest_deviation(spans, position, kind, significant))
        if (
            (tests.may_drift if kind == "drift" else tests.may_be_miscalibrated)[position] & recent
        ).any():
            return
        recovered_from = spans.first_non_empty_start(position, LOOK_BACKS[look_back])
        # Drift ends by a return to either the reference or perfect calibration. Report the
        # comparison with whichever is nearer.
        index = np.s_[position, look_back, deviation.term]
        is_change = kind == "drift" and abs(tests.change.value[index]) <= abs(
            tests.from_perfect.value[index]
        )
        evidence = spans.evidence(
            position, recovered_from, deviation.term, is_change=bool(is_change)
        )
        self._close_and_forget(now, kind, Ending(evidence=evidence))
        self.state[LOOK_BACK_START_KEY] = recovered_from.isoformat()

    def _close_and_forget(self, now: int, kind: str, ending: Ending) -> None:
        self.state.pop(kind, None)
        self.close(now, kind, ending)

    def _detection(self, now: int) -> Detection:
        """Return the status and evidence of window `now`. Call `advance` for that window first."""
        if self._reference_fit is None:
            return Detection("too_few_events", Evidence())
        if self._reference_fit.is_exactly_perfect and self._reference_fit.has_selection_bias:
            return Detection("too_few_events", CalibrationEvidence(chosen=True))
        spans, position = self._spans_at(now)
        for kind in CALIBRATION_KINDS:
            if self.incident(kind):
                evidence = self._evidence(now, kind, TrackedDeviation(*self.state[kind]))
                return Detection(kind, spans.with_detection_limits(evidence, position))
        if self._explained:
            return Detection(
                "watch",
                spans.with_detection_limits(self._evidence(now, *self._explained), position),
            )
        return _detection_without_incident(spans, position)

    def _evidence(
        self, now: int, kind: CalibrationKind, deviation: TrackedDeviation
    ) -> CalibrationEvidence:
        """Build the evidence for a deviation up to window `now`, naming the related segments.

        Segments share rows, so an error in `site=East` also shows in `all` and in `sex=F`. The
        evidence for `all` and `sex=F` then names `site=East` as the origin. The evidence for
        `site=East` names `sex=F` as also affected.
        """
        spans, position = self._spans_at(now)
        evidence = spans.evidence(
            position,
            date.fromisoformat(deviation.since),
            deviation.term,
            is_change=kind == "drift",
            with_reference=deviation.with_reference,
        )
        if deviation.with_reference:
            evidence = evidence.updated(from_reference=True)
        name, attribution = self.series.name, self._attribute_deviation(now, kind, deviation)
        if kind not in self.state and name in attribution.explained_by:
            return evidence.updated(follows=attribution.explained_by[name])
        is_overall = self._attribution.series[0] == self.series
        if is_overall and attribution.sources:
            evidence = evidence.updated(confined_to=attribution.sources)
        responsible = set(attribution.sources if is_overall else [name])
        followers = [
            follower
            for follower, sources in attribution.explained_by.items()
            if responsible & {*sources}
        ]
        return evidence.updated(followers=followers) if followers else evidence

    def _attribute_deviation(
        self, now: int, kind: CalibrationKind, deviation: TrackedDeviation
    ) -> Attribution:
        """Find the segments that a deviation comes from, and those that it only spills into."""
        (spans, position), since = self._spans_at(now), date.fromisoformat(deviation.since)
        if spans.count_windows_from(since, position) > MAX_LOOK_BACK:
            since = spans.starts[position + 1 - MAX_LOOK_BACK]
        tolerance = spans.reference_fit.tolerance[deviation.term]
        attribution = self._attribution.attribute(
            DeviationSpan(
                since,
                spans.starts[position],
                deviation.term,
                deviation.sign,
                kind == "drift",
                tolerance,
            )
        )
        if spans.reference_fit.is_exactly_perfect and self.series.name in attribution.shared:
            # Without this, a model that is miscalibrated overall would open an incident in every
            # small segment.
            attribution.explained_by.setdefault(
                self.series.name, [self._attribution.series[0].name]
            )
        return attribution

    def _spans_at(self, now: int) -> tuple[WindowSpans, int]:
        """Return the calibration tests of a range of windows, and the index of `now` in that range.

        The range includes every look-back that ends at window `now`. For speed, it also includes
        many later windows, and the result is cached.
        """
        start = date.fromisoformat(self.state[LOOK_BACK_START_KEY])
        if self._spans is None or self._spans.start != start or now not in self._batch:
            assert self._reference_fit
            self._batch = range(max(now - MAX_LOOK_BACK, 0), now + BATCH_WINDOWS)
            periods = self.timeline.periods[self._batch.start : self._batch.stop]
            budgets = np.array([self.rule.budget(self.series, each.start) for each in periods])
            if self.timeline.reference_on(self.timeline.start_of(now)).kind == "map":
                # A recalibration's windows were selected for being unusual, so as a reference they
                # cause more false alarms.
                budgets /= 2
            elif self._reference_fit.may_have_seasons:
                budgets *= TUNING.seasonal_reference_share
            lost = LostOutcomes(self._reference_fit, self._usual_periods(now), periods, start)
            self._spans = WindowSpans(self.rule, self._reference_fit, periods, lost, start, budgets)
        return self._spans, now - self._batch.start

    def _usual_periods(self, now: int) -> Sequence[Period]:
        """Return the windows that show the usual share of missing outcomes.

        A segment that has no rows in its own reference uses the reference of the segment `all`.
        """
        day = self.timeline.start_of(now)
        for timeline in (self.timeline, self._attribution.overall_fits.timeline):
            reference = timeline.reference_on(day)
            periods = reference.periods or reference.scaling_periods
            if reference.is_undated:
                periods = reference.stand_in_periods[:1]
            if any(period.is_usable for period in periods):
                break
        return periods


def _detection_without_incident(spans: WindowSpans, now: int) -> Detection:
    """Return the detection for a window whose series has no open calibration incident.

    The status is the first of these that applies:

    - `watch`, if there are signs of an error.
    - `too_few_events`, if there is too little data to judge.
    - `inconclusive`, if lost outcomes could hide drift, or only a large change could be detected.
    - `ok`.
    """
    tests, reference_fit = spans.tests, spans.reference_fit
    if signs := _signs_of_error(spans, now):
        return Detection("watch", spans.with_detection_limits(signs, now))
    evidence = spans.means(now)
    if evidence.rows < MIN_GROUP_SIZE:
        return Detection("too_few_events", Evidence())
    # A rate's information grows with the unit of the outcome, and so does its dispersion.
    information_per_event = (
        reference_fit.weight_design_effect
        if reference_fit.curve.family.has_units
        else reference_fit.dispersion[0]
    )
    is_undetectable = tests.detectable[now, 0] == np.inf
    if is_undetectable or tests.information[now] < TUNING.min_information * information_per_event:
        return Detection("too_few_events", evidence)
    if tests.may_hide_drift[now].any():
        lost = _lost_outcome_evidence(spans, now, tests.may_hide_drift[now])
        return Detection("inconclusive", spans.with_detection_limits(lost, now))
    change, se = tests.change.value[now, -1, 0], tests.change_se[now, -1, 0]
    evidence = spans.evidence_builder.with_change(evidence, 0, float(change), float(se))
    evidence = evidence.updated(against=reference_fit.against, ranking_fell=None)
    evidence = spans.with_detection_limits(evidence, now)
    if tests.improved[now].any():
        evidence = evidence.updated(improved=True)
    if tests.detectable[now, 0] > TUNING.inconclusive_tolerances * reference_fit.tolerance[0]:
        return Detection("inconclusive", evidence.updated(limited_by=spans.precision_limit(now)))
    return Detection("ok", evidence)


def _signs_of_error(spans: WindowSpans, now: int) -> CalibrationEvidence | None:
    """Return evidence of an error that is worth watching but opens no incident, or else None.

    That is a change that is nearly significant, or a deviation from perfect calibration whose
    confidence interval lies outside the tolerance.
    """
    tests = spans.tests
    from_perfect_z = np.abs(tests.from_perfect.value[now]) / tests.from_perfect.se[now]
    for is_change, strength, flags in (
        (True, tests.change_z[now], tests.watch[now]),
        (False, from_perfect_z, tests.outside_tolerance[now]),
    ):
        if flags.any():
            look_back, term = _strongest(strength, flags)
            since = spans.first_non_empty_start(now, LOOK_BACKS[look_back])
            return spans.evidence(now, since, term, is_change=is_change)
    if spans.reference_fit.is_undated or (pooled_term := spans.pooled_error(now)) is None:
        return None
    since = spans.reference_fit.periods[0].start
    return spans.evidence(now, since, pooled_term, is_change=False, with_reference=True)


def _lost_outcome_evidence(spans: WindowSpans, now: int, candidates: Flags) -> LostOutcomeEvidence:
    """Build the evidence on lost outcomes from one of the look-backs flagged in `candidates`.

    The look-back is the one whose possible bias is the most standard errors.
    """
    strength = np.maximum(*spans.lost.bias)[now] / spans.tests.change.se[now, :, 0]
    look_back = int(np.where(candidates, strength, -np.inf).argmax())
    since = spans.first_non_empty_start(now, LOOK_BACKS[look_back])
    return spans.lost.evidence(now, look_back, since)


def _opening_flags(spans: WindowSpans, now: int, kind: CalibrationKind) -> Flags:
    """Return where the evidence at window `now` is enough to open an incident of this kind.

    The result is a Boolean array with the axes look-back and term.
    """
    flags: Flags = (spans.tests.drift if kind == "drift" else spans.tests.miscalibrated)[now]
    return flags


def _strongest(strength: Floats, candidates: Flags) -> tuple[int, int]:
    """Return the indexes of the look-back and the term with the greatest `strength`.

    Both arrays have the axes look-back and term. Only the entries at which `candidates` is true are
    considered.
    """
    return divmod(int(np.where(candidates, strength, -np.inf).argmax()), int(candidates.shape[1]))


def _strongest_deviation(
    spans: WindowSpans, now: int, kind: CalibrationKind, candidates: Flags
) -> TrackedDeviation:
    """Return the deviation with the largest z-score at window `now`.

    Args:
        candidates: A Boolean array, with the axes look-back and term, that says which deviations to
            consider.
    """
    tests = spans.tests
    from_perfect = tests.from_perfect.value[now]
    strength = (
        tests.change_z[now]
        if kind == "drift"
        else np.abs(from_perfect) / tests.from_perfect.se[now]
    )
    look_back, term = _strongest(strength, candidates)
    since, window_start = spans.first_non_empty_start(now, LOOK_BACKS[look_back]), spans.starts[now]
    sign = copysign(1, from_perfect[look_back, term])
    deviation = TrackedDeviation(term, sign, since.isoformat(), 0, 0, window_start.isoformat())
    size, se = _deviation_sizes(spans, now, kind, deviation)
    return deviation._replace(peak=float(size[look_back]), peak_se=float(se[look_back]))


def _deviation_sizes(
    spans: WindowSpans, now: int, kind: CalibrationKind, deviation: TrackedDeviation
) -> tuple[Floats, Floats]:
    """Return an incident's deviation as measured in each look-back, and the standard errors.

    Each size is multiplied by `deviation.sign`, so it is positive while the error keeps its
    original direction. What is measured depends on the kind of incident:

    - For `miscalibrated`, it is the seasonally adjusted distance from perfect calibration.
    - For `drift`, it is the distance from the reference or from perfect calibration, whichever is
      smaller. A return to either one ends the drift.
    """
    tests, index = spans.tests, np.s_[now, :, deviation.term]
    if kind != "drift":
        return deviation.sign * tests.deseasonalised[index], tests.from_perfect.se[index]
    # Drift ends at the reference or at perfect calibration, but not when a season hides it.
    from_perfect = np.maximum(
        deviation.sign * tests.from_perfect.value[index],
        deviation.sign * tests.deseasonalised[index],
    )
    return np.minimum(from_perfect, deviation.sign * tests.change.value[index]), tests.change.se[
        index
    ]


def _recovered_look_back(
    spans: WindowSpans, now: int, deviation: TrackedDeviation, size: Floats, se: Floats
) -> int | None:
    """Return the index of the shortest look-back in which a deviation has gone, or else None.

    The look-back must begin after the deviation's peak, which is the window where its evidence was
    strongest. Its first and last windows must start at least a week apart. The deviation has gone
    if either of these holds:

    - Over two or more windows, it is under half the tolerance and far smaller than at its peak.
    - Over four or more windows, it is significantly smaller than the tolerance.

    Args:
        size: The size of the deviation in each look-back.
        se: The standard error of each size.
    """
    after_peak = date.fromisoformat(deviation.peak_at) + DAY
    look_back_count = bisect_right(LOOK_BACKS, spans.count_windows_from(after_peak, now))
    tolerance = spans.reference_fit.tolerance[deviation.term]
    below_peak = deviation.peak - TUNING.recovery_fall_z * np.hypot(se, deviation.peak_se)
    has_fallen = size < np.minimum(tolerance / 2, below_peak)
    is_within_tolerance = size + TUNING.recovery_margin_z * se < tolerance
    if (size < 2 * se).all():
        # With few rows neither condition can ever be met. So also accept a deviation that is small
        # and no longer significant, if it is measured as precisely as the peak was.
        is_within_tolerance |= (size < tolerance / 2) & (se <= deviation.peak_se)
    for look_back in np.flatnonzero((has_fallen | is_within_tolerance)[:look_back_count]).tolist():
        windows = spans.non_empty_windows(now, LOOK_BACKS[look_back])
        duration = spans.starts[now] - spans.starts[windows[0]]
        if len(windows) >= (2 if has_fallen[look_back] else 4) and duration >= timedelta(days=7):
            return int(look_back)
    return None
