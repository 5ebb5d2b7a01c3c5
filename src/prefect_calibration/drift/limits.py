"""Plain limits on a window's metrics, for teams whose policy prescribes them."""

from collections.abc import Mapping
from typing import Any

from prefect_calibration.config.sections import Limit
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.drift.case import Period, Rule
from prefect_calibration.drift.detector import Detector, Judgement, Memory
from prefect_calibration.drift.reference import shortfall
from prefect_calibration.text.figures import window_name


class Limits(Detector):
    """A limit that is crossed makes the window `drift`."""

    def step(self, now: int, so_far: Judgement) -> Judgement:
        case, period = self.case, self.case.periods[now]
        if not (self.rule.limits and period.is_usable):
            return so_far
        # The metrics of a tiny segment would cross any limit every other window.
        has_reference = so_far.details and not so_far.details.get("stated")
        if not (case.series.is_whole or has_reference) and shortfall(self.rule, [period]):
            return so_far
        status, reasons, details = so_far
        findings, unchecked, crossed = _check(
            self.rule, period, case.reference_metrics, self.memory
        )
        if not findings or status == "drift":
            reasons = reasons + findings
        else:
            reasons = findings + (reasons if status != "ok" else ["Nothing else suggests drift."])
            status = "drift"
            details = {key: details[key] for key in ("tolerance", "detectable") if key in details}
            details |= crossed[0] if crossed else {}
        return Judgement(
            status, reasons + unchecked, details | ({"limits": crossed} if crossed else {})
        )


def _check(
    rule: Rule, period: Period, reference: Mapping[str, Estimate], memory: Memory
) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """Open and close the limits' incidents.

    Returns:
        A sentence for each limit whose incident is open; one for each that could not be
        checked; and the figures of those that this window crosses.
    """
    findings, unchecked, crossed = [], [], []
    day = period.window.start
    for metric, limit in sorted(rule.limits.items()):
        key, when = f"limit:{metric}", window_name(day, rule.cadence)
        now, before = (
            metrics.get(metric, Estimate(reason="it was not measured"))
            for metrics in (period.metrics, reference)
        )
        change = now.change_from(before)
        is_checked = now.value is not None
        if not is_checked or (change.value is None and (limit.max_drop or limit.max_rise)):
            unchecked.append(f"The limit on {metric} could not be checked: {change.reason}.")
            is_checked = False
        if now.value is not None and (breach := breach_of(limit, now.value, before.value)):
            sentence = f"For {when}, {metric} is {now.value:.4g}, {breach}."
            figures = {"indicator": key, "value": now.value, "reference": before.value}
            figures |= {"change": change.value, "lower": change.lower, "upper": change.upper}
            figures |= {
                "since": (memory.open[key].since if key in memory.open else day).isoformat()
            }
            incident = Incident("drift", memory.segment, key, day, day, sentence, details=figures)
            memory.open.setdefault(key, incident)
            findings.append(sentence)
            crossed.append(figures)
        elif is_checked:
            memory.close(
                key, day, f"For {when}, {metric} is {now.value:.4g}, within its limit again."
            )
        elif key in memory.open:
            findings.append(f"When it was last checked, {metric} was beyond its limit.")
    return findings, unchecked, crossed


def breach_of(limit: Limit, value: float, reference: float | None) -> str | None:
    if limit.min is not None and value < limit.min:
        return f"below its limit of {limit.min:g}"
    if limit.max is not None and value > limit.max:
        return f"above its limit of {limit.max:g}"
    if reference is None:
        return None
    for moved, most, side in (
        (reference - value, limit.max_drop, "below"),
        (value - reference, limit.max_rise, "above"),
    ):
        if most is not None and moved > most * (1 + 1e-12):
            return f"more than the limit of {most:g} {side} the reference's {reference:.4g}"
    return None
