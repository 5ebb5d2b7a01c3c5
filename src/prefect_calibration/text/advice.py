"""Holds the headline for each state of a monitor, and the advice on what to do about it."""

from collections.abc import Sequence

from prefect_calibration.core.evidence import (
    CalibrationEvidence,
    Cause,
    DiscriminationEvidence,
    Evidence,
    LostOutcomeEvidence,
)
from prefect_calibration.core.verdicts import CALIBRATION_KINDS

HEADLINES = {
    "unreadable": "The monitor cannot be read",
    "failed": "The monitor's last run failed",
    "stopped": "The monitor has stopped",
    "drift": "The model has drifted",
    "miscalibrated": "The model's predictions do not match what happens",
    "bad_data": "The latest data cannot be trusted",
    "no_data": "There are no new predictions to judge",
    "early": "The outcomes so far disagree with the predictions",
    "shift": "The model's scores or inputs have shifted",
    "watch": "There are early signs of drift",
    "too_few_events": "There is too little data to judge yet",
    "inconclusive": "The data cannot rule out drift",
    "excluded": "The latest data are excluded",
    "ok": "There is no evidence of drift",
    "new": "Nothing has been judged yet",
    "reference": "Nothing has been judged yet",
}

WARN_USERS = (
    "Tell those who act on the predictions, and review any decision threshold that depends on them."
)
RECALIBRATE = "If the change is permanent, recalibrate the model."
ASK_WHAT_CHANGED = (
    "Ask what changed at that time: the population, the inputs, practice, or how outcomes are "
    "recorded."
)
WAIT_FOR_RECOVERY = "Wait for the next windows before you recalibrate, as the error may have gone."
RETRAIN = (
    "Plan to retrain the model. Its discrimination has fallen, and a recalibration cannot restore "
    "that."
)
INVESTIGATE_SEGMENT = (
    "Look for the cause in the affected segments, before you recalibrate for everyone."
)
OPEN_FORM = "To open the form, choose Resume in the ⋮ menu at the top right of the run's page."
_SUFFICIENT_GAIN = 0.9
_CHECK_SCORING = "Check that the scores are the model's own, and not a default or a fallback."
_NO_ALL_CLEAR = "This is not an all-clear: the model has not been checked"
ADVICE: dict[str, list[str]] = {
    "failed": [
        "The model is not being monitored until this is fixed.",
        "You will not be alerted to further failures. The first run that succeeds catches up by "
        "itself.",
    ],
    "new": ["Run the monitor, or wait for its next run. This is not an all-clear."],
    "drift": [WARN_USERS, ASK_WHAT_CHANGED],
    "miscalibrated": [WARN_USERS],
    "bad_data": [
        "Have the data corrected in the source. Later runs will read and judge them again. Until "
        "then, nothing is known about the model in those windows."
    ],
    "no_data": ["Check that the model is still scoring, and that its predictions are being saved."],
    "early": [
        "Ask what changed at that time, and whether events are recorded as before. Do not "
        "recalibrate yet."
    ],
    "shift": [
        "Check that the inputs arrive as before: their units, codes and missing values. If the "
        "population has changed instead, mature outcomes will show whether calibration holds."
    ],
    "watch": [
        "Nothing yet. Look again after the next window, because such signs often fade by "
        "themselves."
    ],
    "too_few_events": [f"Wait for more outcomes. {_NO_ALL_CLEAR}."],
    "inconclusive": ["Wait for more outcomes. This is not an all-clear."],
    "reference": [f"Wait for the first window after the reference. {_NO_ALL_CLEAR} for drift."],
    "excluded": [f"Wait for the first window after the excluded period. {_NO_ALL_CLEAR}."],
    "ok": [],
    "ready": [
        "Review it with 'prefect-calibration recalibration list', and decide with 'recalibration "
        "approve' or 'recalibration reject'."
    ],
    "review": ["Open the review, and choose Resume in its ⋮ menu to see the evidence and decide."],
    "challenger": [
        "Review it with 'prefect-calibration compare'. Check that it was not trained on the rows "
        "that it scored, and decide whether to serve it."
    ],
    "version": ["'prefect-calibration compare' shows the model versions side by side."],
    "retired": [
        "Stop applying any copy of the recalibration, such as its exported JSON. Serve the "
        "model's own scores."
    ],
    "active": [
        "Serve the new recalibration. 'prefect-calibration recalibration export' prints it, and "
        "'prefect-calibration recalibration rollback' undoes it."
    ],
}
"""The steps to recommend, keyed by a monitor's state or by the type of a finding."""
_MORE_PRECISION = {
    "reference": "Lengthen the reference, if you can trust a longer period.",
    "window_size": "Set a longer `window`, or use fewer and larger segments.",
}
"""The step that would make a verdict conclusive, for each limit that waiting will not remove."""
SAMPLE_VERDICTS = {
    "miscalibrated": (
        "Miscalibrated",
        "The predictions do not match what happened",
        "Do not take the predictions at face value. Recalibrate the model, and check it on other "
        "cases.",
    ),
    "inconclusive": (
        "Inconclusive",
        "The sample does not show whether the predictions are right",
        "Measure a larger sample before you rely on the predictions.",
    ),
    "watch": (
        "Small misfit",
        "The predictions are somewhat off",
        "Look at the curve below, and judge whether the misfit matters at your decision "
        "thresholds.",
    ),
    "too_few_events": (
        "Too little data",
        "There is too little data to judge",
        "Collect more outcomes. This is not an all-clear.",
    ),
    "ok": (
        "No misfit found",
        "There is no evidence of miscalibration",
        "Nothing for now. One sample cannot show drift, so go on checking.",
    ),
}
"""The label, headline and advice for each status of a single sample, which has no reference."""


def deployment_advice(number: int | None = None) -> str:
    """Return the step to take for a recalibration that the monitor can only assume to be served."""
    name = f"recalibration {number}" if number else "the recalibration"
    return (
        f"Deploy {name} if that has not been done, because the monitor cannot see whether it is "
        "served. 'prefect-calibration recalibration export' prints it."
    )


def advice_for(subject: str, evidence: Evidence | None, *, is_segment: bool = False) -> list[str]:
    """Return the steps to recommend for a status or a finding, adapted to the evidence.

    Args:
        subject: The monitor's state or the type of finding, such as `drift` or `ready`. It must be
            a key of `ADVICE`.
        is_segment: Whether the problem is in one segment, as opposed to the segment `all`.
    """
    if isinstance(evidence, LostOutcomeEvidence):
        return ["Have the missing outcomes or times restored in the source. Do not recalibrate."]
    if not isinstance(evidence, CalibrationEvidence):
        return list(ADVICE[subject])
    if subject == "inconclusive" and (step := _MORE_PRECISION.get(evidence.limited_by or "")):
        return [f"{step} This is not an all-clear."]
    if subject == "ok" and evidence.chosen:
        return ["To have the scores themselves judged, set predictions.repeats to first or all."]
    if subject not in CALIBRATION_KINDS:
        return list(ADVICE[subject])
    if evidence.cause and evidence.cause.broken_input:
        return [WARN_USERS, f"Check the feed of {evidence.cause.column}. Do not recalibrate."]
    return [*ADVICE[subject], *_remedy(evidence, is_segment)]


def next_step(steps: Sequence[str]) -> str:
    """Return the one step to give where there is no room for more: the first that is specific."""
    return next((each for each in steps if each not in (WARN_USERS, ASK_WHAT_CHANGED)), steps[0])


def _remedy(evidence: CalibrationEvidence, is_segment: bool) -> list[str]:
    """Return the steps that fix a calibration incident, given the likely cause in its evidence."""
    if evidence.reversed:
        return ["Correct the column or the event's label. Do not recalibrate."]
    if evidence.includes_exposure:
        return ["Correct the prediction column or the exposure. Do not recalibrate."]
    if evidence.overstated_above is not None:
        return ["Before you recalibrate, find out whether those at high risk are being treated."]
    if evidence.may_be_treated:
        return [
            "Find out whether those at high risk are being treated, which would also explain why "
            "discrimination has fallen. If they are not, plan to retrain the model."
        ]
    if evidence.ranking_fell:
        return (
            [_CHECK_SCORING, RETRAIN] if isinstance(evidence, DiscriminationEvidence) else [RETRAIN]
        )
    if evidence.confined_to or evidence.followers:
        return [INVESTIGATE_SEGMENT, *grouping_advice(evidence.cause)]
    if evidence.chosen:
        return ["Set predictions.repeats to first or all, before you recalibrate."]
    return [INVESTIGATE_SEGMENT if is_segment else RECALIBRATE, *grouping_advice(evidence.cause)]


def grouping_advice(cause: Cause | None) -> list[str]:
    """Return what listing a cause's column in `recalibration.by` would gain, if that is much."""
    if not cause or cause.ungrouped_gain is None or cause.ungrouped_gain > _SUFFICIENT_GAIN:
        return []
    return [
        f"One recalibration for all rows would fix only about {cause.ungrouped_gain:.0%} of this. "
        f"To correct these rows separately, list {cause.column} in recalibration.by."
    ]
