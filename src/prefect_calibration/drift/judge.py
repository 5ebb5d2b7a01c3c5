"""Verdicts and incidents, as a pure function of a segment's stored tallies."""

from collections.abc import Mapping, Sequence

from prefect_calibration.drift.calibration import CalibrationCheck
from prefect_calibration.drift.ledger import Judgement, Ledger
from prefect_calibration.drift.limits import apply_limits
from prefect_calibration.drift.records import ALL, Incident, Period, Rebase, Verdict
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.drift.rule import Rule
from prefect_calibration.drift.silence import Silence
from prefect_calibration.drift.spans import HISTORY
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.windows import window_name

__all__ = ["HISTORY", "judge_segment"]


def judge_segment(
    rule: Rule,
    segment: str,
    reference: Sequence[Period],
    periods: Sequence[Period],
    *,
    reference_metrics: Mapping[str, Estimate],
    resume: Verdict | None = None,
    rebases: Sequence[Rebase] = (),
) -> tuple[list[Verdict], list[Incident]]:
    """Judge a segment. No verdict depends on a later window, and resuming changes nothing.

    Args:
        reference: the reference's windows. Empty ones, and those with problems, are left out.
        periods: consecutive windows after the reference. With `resume` they need to start only
            `HISTORY` windows before the first one to judge.
        reference_metrics: of the whole reference, for limits on a metric's change.
        resume: the verdict of an earlier call on a window after the reference.
        rebases: every recalibration that went live or was withdrawn.

    Returns:
        The verdicts of the reference and of `periods`, or only those after `resume`; and the
        incidents that were open at that point or opened later, oldest first.
    """
    ledger = Ledger.recall(segment, resume.memory if resume else {})
    first = sum(period.window <= resume.window for period in periods) if resume else 0
    verdicts = [] if resume else [_reference_verdict(period) for period in reference]
    silence = Silence(rule, reference, ledger)
    calibration = CalibrationCheck(rule, reference, periods, rebases, ledger)
    for now, period in enumerate(periods[first:], first):
        unjudged = silence.check(period)
        if period.is_usable:
            calibration.advance(now)
            judgement = calibration.describe(now)
            # The metrics of a tiny segment would cross any limit every other window.
            if segment == ALL or calibration.has_baseline or not shortfall(rule, [period]):
                judgement = apply_limits(rule, period, reference_metrics, ledger, judgement)
        else:
            reasons = unjudged + _still_open(rule, ledger)
            judgement = Judgement("bad_data" if period.problems else "no_data", reasons, {})
        verdicts.append(Verdict(period.window, *judgement, ledger.memory()))
    return verdicts, ledger.incidents


def _reference_verdict(period: Period) -> Verdict:
    if period.problems:
        reason = "Left out of the reference, because the data failed the quality checks."
        return Verdict(period.window, "bad_data", [reason, *period.problems])
    if not len(period.tally):
        reason = "Left out of the reference, because there are no predictions."
        return Verdict(period.window, "no_data", [reason])
    return Verdict(period.window, "reference", ["Part of the reference."])


def _still_open(rule: Rule, ledger: Ledger) -> list[str]:
    return [
        f"The incident about {incident.indicator.replace(':', ' on ')}, opened for "
        f"{window_name(incident.opened, rule.cadence)}, is still open."
        for _, incident in sorted(ledger.open.items())
        if incident.kind in ("drift", "miscalibrated")
    ]
