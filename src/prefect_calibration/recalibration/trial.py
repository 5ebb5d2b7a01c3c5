"""Starts the trial of a candidate that a person asks for, and tests any candidate on later data."""

from datetime import date

from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.approval import describe_scores
from prefect_calibration.recalibration.fitting import (
    MIN_FIT_SIZE,
    fit_recalibration,
)
from prefect_calibration.recalibration.history import (
    SampleSize,
    WindowTallies,
    span_of,
)
from prefect_calibration.recalibration.objections import (
    explanation_other_than_model,
    find_objection,
    lasting_objection,
)
from prefect_calibration.recalibration.review import (
    MIN_TRIAL_SIZE,
    WindowReview,
    outcome_overlap,
)
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.text.models import describe_latest_windows

PASS_STANDARD_ERRORS = 1.0
"""The number of standard errors by which a requested candidate must reduce the loss in its trial.

After a brief disturbance, a candidate that was fitted partly on normal windows is only slightly
worse than no recalibration. Without a margin, it would too often pass by chance.
"""
CLEAR_STANDARD_ERRORS = 2.0
"""The number of standard errors from which one set of scores has a clearly lower loss."""
MAX_TRIAL_SIZE = SampleSize(size=400, windows=4, days=56)
"""The amount of later data after which a requested candidate that is not better is rejected."""


def propose(review: WindowReview, since: date, *, force: bool) -> Registry:
    """Fit a candidate on all the windows from `since` on, and start its trial on later ones.

    If none can be fitted, the registry's note says why.

    Args:
        force: Whether to skip the safety checks that could decline the fit.
    """
    family = review.monitor.family
    samples = review.latest_ample_windows(since)
    start, raw = min(samples).start if samples else since, Tally.sum(samples.values())
    if not force and (objection := explanation_other_than_model(review, since)):
        return review.registry.with_note(objection.note, objection.advice)
    if shortfall := SampleSize.of(family, samples).describe_shortfall(MIN_FIT_SIZE, family):
        return review.registry.with_note(
            f"Waiting for enough data to fit a recalibration: there are {shortfall} since {start}."
        )
    if not (fit := fit_recalibration(review.monitor, raw, review.live, review.history.categories)):
        return review.registry.with_note(
            "No update is needed: no recalibration clearly improves the fit to the data since "
            f"{start}."
        )
    if not force and (objection := lasting_objection(review, fit.map, span_of(samples))):
        return review.registry.with_note(objection.note, objection.advice)
    return retest_candidate(review.with_record(fit, samples, {}, is_forced=force))


def retest_candidate(review: WindowReview) -> Registry:
    """Test the candidate on the windows after those that it has seen, and record the result.

    A candidate on trial becomes ready or is rejected once there are enough data. One that is
    ready is rejected if it has lately done clearly worse than the served scores. Either is
    rejected if the incident that prompted it has closed.
    """
    if (candidate := review.registry.candidate) is None:
        return review.registry.with_note(None)
    withdrawal = None
    if candidate.subject != describe_scores(review.monitor):
        withdrawal = "Withdrawn: the monitor now reads other scores."
    elif not set(candidate.map.columns) <= set(review.monitor.recalibration.by):
        withdrawal = "Withdrawn: it uses a column that recalibration.by no longer lists."
    elif candidate.incident and not (review.incident or candidate.parent or candidate.is_forced):
        withdrawal = "Withdrawn: the incident closed before it was approved."
    elif candidate.state == "shadow":
        return _continue_trial(review, candidate)
    elif latest := next(review.trials(review.windows_since(candidate.own_span.end)), None):
        if not review.is_better(latest, candidate.map, review.live, CLEAR_STANDARD_ERRORS):
            return review.registry.with_note(_describe_latest(review, candidate, latest))
        withdrawal = (
            f"Withdrawn: since {min(latest).start} it has done worse than the scores that it "
            "would replace."
        )
    rejections = [review.decision("rejected", candidate.number, withdrawal)] if withdrawal else []
    return review.registry.with_decisions(*rejections).with_note(None)


def _describe_latest(
    review: WindowReview, candidate: RecalibrationRecord, latest: WindowTallies
) -> str | None:
    """Say how well a waiting candidate's scores are calibrated in the latest windows."""
    if review.window != review.history.windows[-1]:
        return None
    family = review.monitor.family
    corrected = candidate.map.applied_to(family, Tally.sum(latest.values()))
    return describe_latest_windows(candidate, span_of(latest), family.panel(corrected, ()))


def _continue_trial(review: WindowReview, candidate: RecalibrationRecord) -> Registry:
    family, name = review.monitor.family, f"recalibration {candidate.number}"
    overlap = outcome_overlap(review.history.window_tallies(candidate.fitted_on))
    start = candidate.fitted_on.end + overlap
    trial = review.history.window_tallies(Window(start, review.window.end))
    size = SampleSize.of(family, trial)
    if shortfall := size.describe_shortfall(MIN_TRIAL_SIZE, family):
        why = " Earlier rows share outcomes with those that it was fitted on." if overlap else ""
        return review.registry.with_note(
            f"Waiting for later data to test {name} on: there are {shortfall} since {start}.{why}"
        )
    if not review.is_better(trial, review.live, candidate.map, 0):
        return review.conclude_trial("rejected", "It did no better on later data.", trial)
    if review.is_better(trial, review.live, candidate.map, PASS_STANDARD_ERRORS):
        objection = (
            None
            if candidate.is_forced
            else find_objection(review, candidate.map, candidate.fitted_on)
        )
        if objection is None:
            return review.conclude_trial("ready", "It did better on later data.", trial)
        if objection.is_temporary:
            return review.registry.with_note(objection.text, objection.advice)
        return review.conclude_trial("rejected", objection.text, trial)
    if size.reaches(MAX_TRIAL_SIZE):
        return review.conclude_trial(
            "rejected", "It did not do clearly better on later data.", trial
        )
    return review.registry.with_note(
        f"Waiting for more later data: so far {name} does better, but by no more than chance "
        "explains."
    )
