"""Runs the safety checks on a candidate, with the data that were known when a window matured."""

from datetime import date
from typing import NamedTuple

from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.guardrails import (
    alternative_explanation,
    describe_harmed_group,
    describe_logging_mismatch,
    describe_wrong_direction,
    may_be_treatment,
    newest_scores,
    scores_have_shifted,
)
from prefect_calibration.recalibration.history import latest_sufficient_windows
from prefect_calibration.recalibration.review import MIN_TRIAL_SIZE, WindowReview
from prefect_calibration.registry.recalibration import Recalibration


class Objection(NamedTuple):
    """A reason not to offer a candidate, although it reduces the loss.

    Attributes:
        is_temporary: Whether more data could remove the objection.
        advice: What the user must do instead of following the usual advice, if anything.
    """

    text: str
    is_temporary: bool = False
    advice: str | None = None

    @property
    def note(self) -> str:
        return self.text if self.is_temporary else f"No new recalibration is proposed. {self.text}"


def explanation_other_than_model(review: WindowReview, since: date) -> Objection | None:
    """Return an objection if the served scores' error since a day is not the model's fault."""
    if not (samples := review.latest_ample_windows(since)):
        return None
    served = review.live.applied_to(review.monitor.family, Tally.sum(samples.values()))
    text = alternative_explanation(review.monitor.family, served, review.monitor.thresholds)
    return Objection(text) if text else None


def lasting_objection(review: WindowReview, new: Recalibration, span: Window) -> Objection | None:
    """Return why `new` would do harm or only hide a fault, if the rows of `span` show that."""
    family, raw = review.monitor.family, review.pooled(span)
    if live := review.registry.active:
        approval = live.decisions[-1]
        since_live = review.pooled(Window(max(span.start, approval.day), span.end))
        original = review.pooled(live.own_span)
        text = describe_logging_mismatch(family, live, approval.logged, original, since_live, new)
        if text:
            return Objection(text, advice=text)
    # The raw scores are the model as it was built, so returning to them needs no other check.
    if new.is_identity:
        return None
    text = describe_wrong_direction(review.monitor, raw, review.live, new, review.tolerance(raw))
    text = text or describe_harmed_group(
        family, review.history.segment_tallies(span), review.live, new
    )
    return Objection(text) if text else None


def find_objection(review: WindowReview, new: Recalibration, fitted_on: Window) -> Objection | None:
    """Run the safety checks on a candidate that reduced the loss, and return any objection."""
    family, span = review.monitor.family, Window(fitted_on.start, review.window.end)
    if new.is_identity:
        return lasting_objection(review, new, span)
    if objection := explanation_other_than_model(review, span.start):
        return objection
    if objection := lasting_objection(review, new, span):
        return objection
    served = review.live.applied_to(family, review.pooled(span))
    if may_be_treatment(family, served, review.monitor.thresholds):
        return Objection(
            "Waiting for more data: a recalibration does better, but treatment of those above "
            "a threshold cannot be ruled out yet.",
            is_temporary=True,
        )
    # A live recalibration is older still, so a change in the scores is no reason to keep it.
    if review.registry.active:
        return None
    recent = latest_sufficient_windows(family, review.history.window_tallies(span), MIN_TRIAL_SIZE)
    reference = review.pooled(Window(date.min, review.history.windows[0].start))
    newest = newest_scores(review.monitor, review.history, review.window)
    if not scores_have_shifted(newest, Tally.sum(recent.values()), reference):
        return None
    return Objection(
        "Waiting for the newest outcomes: the newest scores no longer look like those that a "
        "recalibration was tested on.",
        is_temporary=True,
    )
