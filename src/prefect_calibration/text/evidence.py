"""Turns evidence into sentences that a non-statistician, such as a clinician, can read.

The sentences are only for people. No code parses them.
"""

from calendar import month_name
from collections.abc import Callable, Sequence
from datetime import date
from functools import singledispatch
from math import expm1, isclose
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.evidence import (
    Bound,
    CalibrationEvidence,
    DiscriminationEvidence,
    EarlyEvidence,
    Ending,
    EndReason,
    Evidence,
    LimitEvidence,
    LostOutcomeEvidence,
    NewVersionEvidence,
    NoDataEvidence,
    QualityEvidence,
    ShiftEvidence,
)
from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.verdicts import RECENT_INDICATORS, Detection, Incident, Verdict
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.families.base import Family
from prefect_calibration.text.calibration import (
    EXPOSURE_NOTE,
    HINDSIGHT_NOTE,
    REVERSED_SCORES_NOTE,
    UNSEEN_CATEGORY_LABEL,
    as_sentence,
    assumption_note,
    describe_intercept_error,
    describe_slope_error,
    predicted_versus_observed,
    prefix_with_class,
    treatment_hint,
)
from prefect_calibration.text.expected import describe_expected
from prefect_calibration.text.formatting import (
    format_comparable,
    format_effect_size,
    format_percent,
    format_span,
    in_window,
    join_names,
    outcome_formatter,
    prefix_with_label,
    window_name,
)
from prefect_calibration.text.formatting import format_day as day_name

_NO_DRIFT = "No evidence of drift"
_NOT_DRIFT = (
    "This is not drift, because the model is not clearly worse than it was in the reference."
)
_MAY_BE_A_SEASON = "The reference is shorter than a year, so a seasonal effect cannot be ruled out."
_SEASONS_UNKNOWN = "A validation set shows no seasons, so a seasonal effect cannot be ruled out."
_QUIET_STATUSES = ("ok", "inconclusive")
"""The statuses of a window in which no error was found."""
_PRECISION_LIMITS = {
    "windows": "Too few windows have been judged so far to see more, and each new one will help.",
    "reference": "The reference is too imprecise to see more, so a longer one would help.",
    "window_size": "The windows hold too little data to see more, so longer ones would help.",
}
TOO_LITTLE_DATA = "Too little data to judge yet."


class TextContext(NamedTuple):
    """Holds what is needed, apart from the evidence, to write the sentences about a period.

    Attributes:
        cadence: The length of the monitor's windows.
        day: The first day of the window that is described. If the sentences are about the recent
            days instead, it is the latest of those days.
        status: The status that the detector gave to the evidence.
    """

    family: Family
    cadence: Cadence
    day: date
    status: str = "ok"

    def period_name(self, start: date | None = None) -> str:
        """Return the name of the window that begins on `start`, which defaults to `self.day`."""
        return window_name(start or self.day, self.cadence)


@singledispatch
def describe(evidence: Evidence, context: TextContext) -> list[str]:
    """Return the sentences that describe a detector's evidence.

    Each subclass of `Evidence` registers its own implementation. In each, the first sentence must
    make sense on its own, because some outputs show only that sentence.
    """
    return [TOO_LITTLE_DATA]


@singledispatch
def describe_recovery(evidence: Evidence, context: TextContext) -> str:
    """Return the text that says that an incident's problem has gone.

    Args:
        evidence: The detector's evidence of the recovery if there is any, or else the incident's
            own evidence of the problem.
    """
    return f"The problem is no longer seen, as of {context.period_name()}."


def reasons_for(detections: Sequence[Detection], context: TextContext) -> list[str]:
    """Return the sentences that describe what all the detectors found in one window or day.

    Args:
        detections: The status and evidence from each detector, sorted with the worst status first.
    """
    reasons: list[str] = []
    for status, evidence in detections:
        if reasons and status in _QUIET_STATUSES and isinstance(evidence, CalibrationEvidence):
            reasons.append("Nothing else suggests drift.")
        elif reasons and status == "watch" and _mentions_discrimination(detections[0], evidence):
            continue
        else:
            reasons += _describe_with_classes(evidence, context._replace(status=status))
    if detections and (number := detections[0].evidence.assumed_recalibration):
        reasons.append(assumption_note(number))
    return reasons


def _mentions_discrimination(first: Detection, later: Evidence) -> bool:
    """Return whether `later` is about a fall in discrimination that `first` already describes."""
    is_described = isinstance(first.evidence, CalibrationEvidence) and first.evidence.ranking_fell
    return (
        first.status == "drift" and bool(is_described) and isinstance(later, DiscriminationEvidence)
    )


def _describe_with_classes(evidence: Evidence, context: TextContext) -> list[str]:
    """Return the sentences for the evidence, naming the classes involved if the model has any."""
    if evidence.unjudged_classes and not evidence.target:
        return ["Too little data to judge any class yet."]
    first, *others = describe(evidence, context)
    if not (evidence.target and isinstance(evidence, CalibrationEvidence)):
        return [first, *others]
    reasons = [prefix_with_class(evidence.target, first), *others]
    if context.status == "ok":
        means = prefix_with_class(evidence.target, _describe_means(evidence, context))
        reasons[:1] = [f"{_NO_DRIFT}: no class has clearly changed.", means]
    elif context.status == "inconclusive" and not evidence.limited_by:
        reasons = ["No change was found in the classes that could be judged."]
    if evidence.also_in:
        reasons.append(also_in_classes(evidence.also_in))
    if evidence.unjudged_classes:
        reasons.append(
            f"There is too little data to judge {_name_classes(evidence.unjudged_classes)}."
        )
    return reasons


def also_in_classes(names: Sequence[str]) -> str:
    """Return the sentence that says that a multiclass incident also covers the named classes."""
    return f"Risks sum to 1, so this incident also covers what is seen in {_name_classes(names)}."


def _name_classes(names: Sequence[str]) -> str:
    return f"the class{'es' * (len(names) > 1)} {join_names(names)}"


def reason_under_label(verdict: Verdict, family: Family, cadence: Cadence) -> str:
    """Return a verdict's main reason, for display below a label that already gives its status.

    For an `ok` verdict, the sentence leaves out the words "No evidence of drift".
    """
    evidence = verdict.evidence
    if verdict.status != "ok" or not isinstance(evidence, CalibrationEvidence):
        return verdict.reasons[0]
    reason = _describe_means(evidence, TextContext(family, cadence, verdict.window.start))
    if evidence.target:
        reason = "No class has clearly changed."
    return prefix_with_label(f"Version {evidence.version}", reason) if evidence.version else reason


# Calibration


@describe.register
def _describe_calibration(evidence: CalibrationEvidence, context: TextContext) -> list[str]:
    if context.status == "too_few_events":
        if evidence.rows:
            since = context.period_name(evidence.since)
            return [f"Too little data to judge yet: {evidence.rows:,} rows since {since}."]
        return ["Not judged, because there is no reference.", HINDSIGHT_NOTE]
    if context.status == "ok":
        reasons = [
            prefix_with_label(_NO_DRIFT, _describe_means(evidence, context)),
            _describe_detectable_change(evidence, context),
        ]
        reasons += _caveats(evidence, context)
        if evidence.improved:
            reasons.append("Calibration has moved from the reference, but not for the worse.")
        return reasons
    if context.status == "inconclusive":
        return [
            "No drift was found, but only a large change could have been seen.",
            _describe_means(evidence, context),
            _describe_detectable_change(evidence, context),
            _PRECISION_LIMITS[evidence.limited_by or "windows"],
            *_caveats(evidence, context),
        ]
    since, claim = context.period_name(evidence.since), _describe_error(evidence, context)
    if evidence.follows:
        return [
            f"In predictions made since {since}, {claim}.",
            f"The error in {join_names(evidence.follows)} explains this, so no separate incident "
            "was opened.",
        ]
    if context.status == "watch":
        return [
            f"Worth watching, but not yet an incident: in predictions made since {since}, it "
            f"seems that {claim}.",
            _describe_change(evidence, context),
            *_caveats(evidence, context),
        ]
    is_drift = context.status == "drift"
    opening = f"In predictions made since {since},"
    reasons = [f"{'From the reference on,' if evidence.from_reference else opening} {claim}."]
    reasons += [
        *likely_causes(evidence),
        *describe_score_groups(evidence, context.family),
        _describe_change(evidence, context),
    ]
    if not (is_drift or evidence.stated):
        reasons.append(_NOT_DRIFT)
    reasons += _caveats(evidence, context)
    if evidence.may_be_seasonal and not evidence.from_reference:
        reasons.append(_SEASONS_UNKNOWN if evidence.is_undated else _MAY_BE_A_SEASON)
    if is_drift and evidence.ranking_fell:
        comparison = _compare_discrimination(evidence, context)
        reasons.append(
            f"Discrimination fell too ({comparison}), so recalibration will not be enough."
        )
    elif is_drift and evidence.ranking_fell is not None:
        reasons.append(
            f"Discrimination has not clearly fallen ({_compare_discrimination(evidence, context)})."
        )
    return reasons


@describe_recovery.register
def _describe_calibration_recovery(evidence: CalibrationEvidence, context: TextContext) -> str:
    opening = prefix_with_label("The error is no longer seen", _describe_means(evidence, context))
    return f"{opening} {_describe_change(evidence, context)}"


def _describe_means(evidence: CalibrationEvidence, context: TextContext) -> str:
    """Return the sentence that compares the mean prediction with the mean outcome."""
    comparison = predicted_versus_observed(context.family, evidence.predicted, evidence.observed)
    return (
        f"In predictions made since {context.period_name(evidence.since)}, the model {comparison}."
    )


def _describe_error(evidence: CalibrationEvidence, context: TextContext) -> str:
    """Return a clause that says in everyday words how the intercept, slope or shape is wrong.

    A direction of error is named only for the bands of scores in which it is significant.
    """
    if evidence.indicator == "level":
        is_later = evidence.measured_from and evidence.measured_from > evidence.since
        when = f"from {context.period_name(evidence.measured_from)} on, " if is_later else ""
        return describe_intercept_error(context.family, evidence.predicted, evidence.observed, when)
    subject, directions = context.family.terminology.subject, {g.direction for g in evidence.groups}
    verbs = [f"{each.removesuffix('d')}s" for each in directions if each]
    if len(verbs) == len(directions) == 1:
        return f"the model {verbs[0]} {subject} at low and high scores, but not equally"
    if evidence.indicator == "slope":
        # A slope without a finite estimate is steep if discrimination is perfect.
        return describe_slope_error(
            is_steep=evidence.change > 0 if evidence.change else evidence.ranking == 1
        )
    if len(verbs) == 2:
        return f"the model overstates {subject} at some scores and understates it at others"
    if verbs:
        return f"the model {verbs[0]} {subject} at some scores"
    return "the model's error differs from one score to another"


def likely_causes(evidence: CalibrationEvidence) -> list[str]:
    """Return a sentence for each clue in the evidence to why the model is miscalibrated.

    For example, the scores may be reversed, or the error may lie mainly in one segment.
    """
    causes = [REVERSED_SCORES_NOTE] if evidence.reversed else []
    if evidence.includes_exposure:
        causes.append(EXPOSURE_NOTE)
    if evidence.confined_to:
        causes.append(f"The error is concentrated in {join_names(evidence.confined_to)}.")
    if evidence.followers:
        causes.append(f"It also explains the error in {join_names(evidence.followers)}.")
    if evidence.overstated_above is not None:
        causes.append(treatment_hint(evidence.overstated_above))
    return causes


def describe_score_groups(evidence: CalibrationEvidence, family: Family) -> list[str]:
    """Return a sentence that compares predictions with outcomes at low and at high scores.

    If the incident is about the shape, the sentence also covers the middle scores. The list is
    empty if the incident is about the intercept, or if the evidence has fewer than two bands of
    scores.
    """
    if evidence.indicator == "level" or len(evidence.groups) < 2:
        return []
    named = [("at the low end", evidence.groups[0]), ("at the high end", evidence.groups[-1])]
    if evidence.indicator == "shape" and len(evidence.groups) == 3:
        named.insert(1, ("in the middle", evidence.groups[1]))
    parts = (
        f"{name} it {predicted_versus_observed(family, g.predicted, g.observed)}"
        for name, g in named
    )
    return [as_sentence("; ".join(parts))]


def _describe_change(evidence: CalibrationEvidence, context: TextContext) -> str:
    """Return the sentence that says how far the intercept, slope or shape has moved.

    The sentence gives the difference from the reference or from perfect calibration, its 95%
    interval, and the tolerance.
    """
    name = {
        "level": f"The {context.family.terminology.intercept}",
        "slope": "The calibration slope",
        "shape": "The shape of the calibration curve",
    }[evidence.indicator]
    against = "the reference" if evidence.against == "reference" else "perfect calibration"
    if evidence.change is None:
        return f"{name} differs from {against} by too much to estimate: {evidence.reason}."
    show = _change_formatter(evidence.indicator, context.family)
    change = show(evidence.change, signed=evidence.indicator != "shape")
    if evidence.lower is not None and evidence.upper is not None:
        lower, upper = show(evidence.lower), show(evidence.upper)
        change += f" (95% interval {lower} to {upper})"
    rows = f"{evidence.rows:,} rows"
    if evidence.measured_from != evidence.since:
        rows = f"the latest {rows}"
    tolerance = evidence.tolerance[evidence.indicator]
    limit = f"; the tolerance is {show(tolerance)}" if tolerance else ""
    return f"{name} differs from {against} by {change} over {rows}{limit}."


def _change_formatter(indicator: str, family: Family) -> Callable[..., str]:
    """Return the function that formats a change. A rate's intercept becomes a percentage."""
    if indicator == "level" and family.level_metric != family.intercept_metric:
        return lambda change, signed=False: f"{expm1(change):{'+' * signed}.1%}"
    return format_effect_size


def _caveats(evidence: CalibrationEvidence, context: TextContext) -> list[str]:
    """Return the sentences that warn the reader about how the model was judged.

    For example, they say that there is no reference, or that seasonal variation was allowed for.
    """
    sentences = [HINDSIGHT_NOTE] if evidence.chosen else []
    if evidence.unreported:
        sentences.append(
            f"About {evidence.unreported:.0%} of the latest window's outcomes are still to be "
            "recorded, going by older windows. The figures allow for them."
        )
    if evidence.stated:
        sentences.append(
            "It has no reference of its own, so it is compared with perfect calibration."
        )
    if seasons := evidence.seasons:
        sentences.append(
            f"The reference shows a seasonal swing of {format_effect_size(seasons.swing)} in the "
            f"intercept, with outcomes highest in {month_name[seasons.highest]} and lowest in "
            f"{month_name[seasons.lowest]}. The monitor allows for that."
        )
    return sentences


def _describe_detectable_change(evidence: CalibrationEvidence, context: TextContext) -> str:
    """Return the sentence that gives the smallest change that could have been detected."""
    link, intercept = context.family.link, evidence.detectable["level"] or 0.0
    shifted = link.inverse(link.forward(np.array([evidence.predicted])) + intercept)
    start, end = format_comparable(context.family, evidence.predicted, shifted[0])
    level = _change_formatter("level", context.family)(intercept)
    noun = "rate" if context.family.has_exposure else "intercept"
    parts = [f"{level} in the {noun} (such as from {start} to {end})"]
    for name in ("slope", "shape"):
        if size := evidence.detectable[name]:
            parts.append(f"{format_effect_size(size)} in {name}")
    sizes = join_names(parts, conjunction="or")
    return f"The smallest lasting change that could have been detected is about {sizes}."


# Discrimination


@describe.register
def _describe_discrimination(evidence: DiscriminationEvidence, context: TextContext) -> list[str]:
    if context.status == "watch":
        return [
            "Worth watching, but not yet an incident: the predictions made since "
            f"{context.period_name(evidence.since)} rank the outcomes less well: "
            f"{_compare_discrimination(evidence, context)}.",
            "A narrower mix of cases can also cause that.",
        ]
    means = evidence.predicted, evidence.observed
    average = f"the model {predicted_versus_observed(context.family, *means)}"
    if max(means) > 1.5 * min(means):
        average = describe_intercept_error(context.family, *means)
    return [
        f"The predictions made since {context.period_name(evidence.since)} have lost over a third "
        "of their power to rank the outcomes.",
        as_sentence(_compare_discrimination(evidence, context)),
        *(likely_causes(evidence) or ["A recalibration cannot repair that."]),
        f"On average {average}.",
    ]


@describe_recovery.register
def _describe_discrimination_recovery(
    evidence: DiscriminationEvidence, context: TextContext
) -> str:
    since = context.period_name(evidence.since)
    return (
        f"The scores rank the outcomes again since {since}: "
        f"{_compare_discrimination(evidence, context)}."
    )


def _compare_discrimination(evidence: CalibrationEvidence, context: TextContext) -> str:
    """Return a phrase that compares the model's discrimination with that in the reference.

    The measure depends on the kind of model. For a binary model, it is the AUC.
    """
    name = context.family.terminology.discrimination
    return (
        f"{name} {evidence.ranking:.2f}, against {evidence.reference_ranking:.2f} in the reference"
    )


# Limits


@describe.register
def _describe_limit(evidence: LimitEvidence, context: TextContext) -> list[str]:
    if evidence.bound and evidence.limit is not None:
        crossing = describe_crossed_limit(evidence.bound, evidence.limit, evidence.reference)
        return [
            f"For {context.period_name()}, {evidence.metric} is {evidence.value:.4g}, {crossing}."
        ]
    if evidence.reason:
        return [f"The limit on {evidence.metric} could not be checked: {evidence.reason}."]
    return [f"When it was last checked, {evidence.metric} was beyond its limit."]


@describe_recovery.register
def _describe_limit_recovery(evidence: LimitEvidence, context: TextContext) -> str:
    return (
        f"For {context.period_name()}, {evidence.metric} is {evidence.value:.4g}, "
        "within its limit again."
    )


def describe_crossed_limit(bound: Bound, limit: float, reference: float | None) -> str:
    """Return a phrase that says how a metric crosses a bound, such as "below its limit of 0.7"."""
    side = "below" if bound in ("min", "max_drop") else "above"
    if bound in ("min", "max"):
        return f"{side} its limit of {limit:g}"
    return f"more than the limit of {limit:g} {side} the reference's {reference:.4g}"


# Missing predictions and bad data


@describe.register
def _describe_no_data(evidence: NoDataEvidence, context: TextContext) -> list[str]:
    if not evidence.expected_rows:
        reasons = [f"There are no predictions for {context.period_name()}."]
        if evidence.usually_empty == "season":
            reasons.append("The reference had none at this time of year either.")
        elif evidence.usually_empty == "weekday":
            reasons.append("The reference had none on this day of the week either.")
        return reasons
    format_date, source = _date_formatter(evidence, context), "reference suggests"
    if evidence.indicator in RECENT_INDICATORS:
        source = "weeks before suggest"
    reasons = [
        f"Predictions have stopped: there are none from {format_date(evidence.since)} on, "
        f"where the {source} about {evidence.expected_rows:,.0f} by the end of "
        f"{format_date(context.day)}."
    ]
    if evidence.may_be_late:
        reasons.append("If they are only loaded late, set predictions.delay.")
    return reasons


@describe_recovery.register
def _describe_no_data_recovery(evidence: NoDataEvidence, context: TextContext) -> str:
    return (
        f"Predictions are arriving again, as of {_date_formatter(evidence, context)(context.day)}."
    )


@describe.register
def _describe_quality(evidence: QualityEvidence, context: TextContext) -> list[str]:
    first = f"The data for {context.period_name()} failed the quality checks, so it is not judged."
    if evidence.indicator in RECENT_INDICATORS:
        first = f"Since {day_name(evidence.since)} the predictions have failed the quality checks."
    elif evidence.since > date.min:
        first = (
            f"Since {context.period_name(evidence.since)} the data has failed the quality checks, "
            "so calibration is not being judged."
        )
    return [first, *evidence.problems]


@describe_recovery.register
def _describe_quality_recovery(evidence: QualityEvidence, context: TextContext) -> str:
    return (
        "The data passes the quality checks again, as of "
        f"{_date_formatter(evidence, context)(context.day)}."
    )


@describe.register
def _describe_lost_outcomes(evidence: LostOutcomeEvidence, context: TextContext) -> list[str]:
    since = context.period_name(evidence.since)
    first = "No drift was found, but outcomes have gone missing, and they could be hiding it."
    if context.status == "bad_data":
        first = (
            f"Since {since} outcomes have gone missing, and they could account for what looks like "
            "an error in the model."
        )
    reasons = [first]
    if evidence.undated:
        direction = "more" if evidence.undated > 0 else "less"
        reasons.append(
            "predictions.time: some predictions have no valid time, and their outcomes come to far "
            f"{direction} than their scores predict. Correct their times, or leave them out in a "
            "query if they do not belong."
        )
    if evidence.missing > evidence.reference_missing or not evidence.undated:
        reasons.append(
            f"outcomes.missing: since {since}, {format_percent(evidence.missing)} of the "
            f"predictions have no outcome, against {format_percent(evidence.reference_missing)} "
            "before. Fill in those outcomes, or lengthen outcomes.delay if they are only late."
        )
    if evidence.bias:
        reasons.append(
            f"They could move the {context.family.terminology.intercept} by up to "
            f"{_change_formatter('level', context.family)(evidence.bias)}."
        )
    return reasons


@describe_recovery.register
def _describe_lost_outcomes_recovery(evidence: LostOutcomeEvidence, context: TextContext) -> str:
    return f"Too few outcomes are missing to matter, as of {context.period_name()}."


def _date_formatter(evidence: Evidence, context: TextContext) -> Callable[[date], str]:
    """Return the function that turns a date in the evidence into words.

    If the evidence is about the recent days, the function names the day, as in "4 May 2020".
    Otherwise it names the window, as in "the week of 4 May 2020".
    """
    return day_name if evidence.indicator in RECENT_INDICATORS else context.period_name


# Shifts and early warnings


@describe.register
def _describe_shift(evidence: ShiftEvidence, context: TextContext) -> list[str]:
    psi_note = f"(PSI {evidence.psi:.2f}, more than in any stretch of the reference)"
    if evidence.is_undated:
        psi_note = f"(PSI {evidence.psi:.2f} against the validation set)"
    if evidence.column is None:
        now, before = format_comparable(context.family, evidence.mean, evidence.reference_mean)
        change = f"the scores have shifted {psi_note}: their mean is {now}, and was {before}"
    elif evidence.invalid_values is None:
        change = f"the values of {evidence.column} have shifted {psi_note}"
    else:
        problem = (
            "has a new value"
            if evidence.invalid_values == UNSEEN_CATEGORY_LABEL
            else f"is {evidence.invalid_values}"
        )
        change = (
            f"{evidence.column} {problem} in {format_percent(evidence.share)} of the rows, against "
            f"{evidence.reference_share:.0%} in the reference"
        )
    reasons = [f"Since {day_name(evidence.since)}, {change}."]
    if any(each.column != evidence.column for each in evidence.features):
        listed = ", ".join(f"{each.column} ({each.psi:.2f})" for each in evidence.features)
        reasons.append(f"The features that moved, with their PSI: {listed}.")
    if evidence.column and evidence.score_psi is not None:
        reasons.append(f"The scores have shifted too (PSI {evidence.score_psi:.2f}).")
    if evidence.expected and not evidence.has_broken_scores:
        reasons.append(describe_expected(evidence.expected, evidence.reference_metrics))
    if evidence.may_be_replaced:
        reasons.append(
            f"The model may have been replaced, and recalibration {evidence.recalibration} was "
            "made for the old one. If so, roll it back, and set predictions.version."
        )
    reasons.append(
        "This was found without outcomes, so it does not show whether calibration has changed."
    )
    return reasons


@describe.register
def _describe_new_version(evidence: NewVersionEvidence, context: TextContext) -> list[str]:
    format_mean = outcome_formatter(context.family)
    since, mean = day_name(evidence.since), format_mean(evidence.mean)
    known = []
    if evidence.earlier_mean is not None:
        known.append(f"the model predicted {format_mean(evidence.earlier_mean)} before it")
    if evidence.mean_outcome is not None:
        known.append(f"{format_mean(evidence.mean_outcome)} has been observed")
    problem = f"predicts {mean} on average, although {' and '.join(known)}"
    if evidence.is_constant:
        problem = f"predicts nearly the same, about {mean}, for every case"
    return [
        f"Since {since}, the new version {problem}.",
        "This was found without its outcomes. Check how it was deployed.",
    ]


@describe.register
def _describe_early_warning(evidence: EarlyEvidence, context: TextContext) -> list[str]:
    since = day_name(evidence.since)
    verb = "understate" if evidence.direction == "understated" else "overstate"
    subject = (
        f"the risk of {evidence.target}" if evidence.target else context.family.terminology.subject
    )
    return [
        f"Provisional: the predictions made since {since} seem to {verb} {subject}.",
        f"So far they have had {_compare_events(evidence, context)}.",
        "Their outcomes are not yet mature, so this will be confirmed or withdrawn.",
    ]


def _compare_events(evidence: EarlyEvidence, context: TextContext) -> str:
    """Return a phrase that compares the events seen so far with the number expected by now."""
    if evidence.events is None:
        return f"<{MIN_GROUP_SIZE} events, where about {evidence.events_due:,.0f} were expected"
    if evidence.ratio is None or isclose(
        evidence.ratio * evidence.events_due, evidence.events, rel_tol=1e-6
    ):
        return f"{evidence.events:,} events, where about {evidence.events_due:,.0f} were expected"
    total = "total" if context.family.has_exposure else "weight"
    return (
        f"{evidence.events:,} events, whose {total} is {evidence.ratio:.2f} times what was expected"
    )


# Endings

_JUDGED_AFRESH = "on {day}, so calibration is judged afresh from then on."
_ENDINGS: dict[EndReason, str] = {
    "loaded_late": "The predictions were only loaded late.",
    "data_returned": (
        "The data are back to normal. As of {short_day}, they look like those of the reference "
        "again."
    ),
    "scores_plausible": "As of {short_day}, the new version's scores are plausible.",
    "calibration_held": (
        "Calibration held: the mature outcomes of {held} show no drift, so the shift is a change "
        "of case mix."
    ),
    "confirmed": "Confirmed: mature outcomes show it too, and it continues as incident {subject}.",
    "matured": (
        "Every day before `until` is now mature, so the verdicts on those days replace this "
        "incident."
    ),
    "map_live": f"A recalibration went live {_JUDGED_AFRESH}",
    "awaits_deployment": (
        "A recalibration was approved from {day}. The source holds raw scores, so the figures from "
        "then on assume that it is served. The error remains until it is."
    ),
    "map_withdrawn": f"The recalibration was withdrawn {_JUDGED_AFRESH}",
    "reference_changed": f"The reference changed {_JUDGED_AFRESH}",
    "reference_replaced": (
        "A new reference applies from {day}, so the model is judged afresh from then on. This "
        "does not mean that the problem is gone."
    ),
    "shift_reference_changed": "Withdrawn: the reference has changed.",
    "early_reference_changed": (
        "Withdrawn: it was found under a reference, a recalibration or settings that no longer "
        "apply."
    ),
    "features_unlisted": "Withdrawn: the features that had shifted are no longer listed.",
    "labels_complete": "Every new row has a value in this column, so nothing is wrong.",
    "segment_unlisted": "Withdrawn: its segment is no longer listed.",
    "after_until": "Withdrawn: its days are after `until`.",
    "excluded": "Withdrawn. {subject}",
}


def describe_ending(incident: Incident, ending: Ending, context: TextContext) -> str:
    """Return the text that says why an incident has ended.

    Call this only after recording the details of the ending in `incident.evidence`, because the
    text quotes them. For example, `replaced_by` names the model version that took over.
    """
    context, evidence = context._replace(day=ending.day or context.day), incident.evidence
    if ending.reason == "recovered":
        return describe_recovery(ending.evidence or evidence, context)
    if ending.reason == "version_replaced":
        successor = f" by {evidence.replaced_by}" if evidence.replaced_by else ""
        where = f" in {ending.subject}" if ending.subject else ""
        cadence = "day" if incident.is_recent else context.cadence
        return (
            f"Version {evidence.version} has been replaced{successor}{where}: it was no longer "
            f"in use {in_window(context.day, cadence)}."
        )
    if isinstance(ending.evidence, EarlyEvidence):
        return (
            "Withdrawn: later outcomes do not confirm it. The predictions made since "
            f"{day_name(incident.since)} have now had {_compare_events(ending.evidence, context)}."
        )
    return _ENDINGS[ending.reason].format(
        day=window_name(context.day, "day"),
        short_day=day_name(context.day),
        held=evidence.held and format_span(Window(*evidence.held)),
        subject=ending.subject,
    )
