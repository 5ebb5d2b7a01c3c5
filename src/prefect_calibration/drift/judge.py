"""Verdicts and incidents, as a pure function of a segment's stored tallies."""

from collections.abc import Iterator, Mapping, Sequence

from prefect_calibration.drift.calibration import CalibrationCheck
from prefect_calibration.drift.ledger import Ledger
from prefect_calibration.drift.limits import check_limits
from prefect_calibration.drift.records import ALL, Incident, Period, Rebase, Status, Verdict
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.drift.rule import Rule
from prefect_calibration.drift.silence import Silence
from prefect_calibration.drift.spans import HISTORY
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.windows import window_name

__all__ = ["HISTORY", "judge_segment", "replay"]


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
    verdicts += replay(rule, reference, periods, ledger, reference_metrics, rebases, first)
    return verdicts, ledger.incidents


def replay(
    rule: Rule,
    reference: Sequence[Period],
    periods: Sequence[Period],
    ledger: Ledger,
    reference_metrics: Mapping[str, Estimate],
    rebases: Sequence[Rebase] = (),
    first: int = 0,
) -> Iterator[Verdict]:
    """Judge `periods[first:]` one at a time, keeping `ledger` up to date."""
    silence = Silence(rule, reference, ledger)
    calibration = CalibrationCheck(rule, reference, periods, rebases, ledger)
    status: Status
    for now, period in enumerate(periods[first:], first):
        reasons = silence.check(period)
        if not period.is_usable:
            status = "bad_data" if period.problems else "no_data"
            reasons += _still_open(rule, ledger)
            yield Verdict(period.window, status, reasons, {}, ledger.memory())
            continue
        status, reasons, details = calibration.judge(now)
        # The metrics of a tiny segment would cross any limit every other window.
        if ledger.segment == ALL or calibration.has_baseline or not shortfall(rule, [period]):
            findings, unchecked, crossed = check_limits(rule, period, reference_metrics, ledger)
            if findings and status != "drift":
                kept = reasons if status != "ok" else ["The alarm rule itself sees no drift."]
                status, reasons = "drift", findings + kept
                details = {"tolerance": details.get("tolerance"), **(crossed[0] if crossed else {})}
            else:
                reasons += findings
            reasons += unchecked
            details |= {"limits": crossed} if crossed else {}
        yield Verdict(period.window, status, reasons, details, ledger.memory())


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
