"""Assesses a chosen period of a monitor's history."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.assessment import Assessment
from prefect_calibration.core.verdicts import UNJUDGED, Incident, Result, severity
from prefect_calibration.core.windows import Window
from prefect_calibration.text.figures import counted, days
from prefect_calibration.text.headline import placed
from prefect_calibration.text.labels import STATUSES


def assess_period(
    monitor: Monitor,
    period: Window,
    history: Sequence[Result],
    incidents: Sequence[Incident],
    disclosure: privacy.Disclosure,
) -> Assessment:
    """Lead with the worst that happened.

    Args:
        history: The results of all rows in the period's windows.
        incidents: Those that were open at some time in it.
    """
    unit = monitor.window
    if not history:
        why = f"The store has no judged {unit} in this period. This is not an all-clear."
        return Assessment("new", "Nothing was judged in this period", [why])
    span = Window(history[0].verdict.window.start, history[-1].verdict.window.end)
    counts: Counter[str] = Counter(result.verdict.status for result in history)
    listed = (f"{label.lower()} in {counts[s]:,}" for s, label in STATUSES.items() if s in counts)
    reasons = [f"Of {counted(len(history), unit)}, for all cases together: {', '.join(listed)}."]
    judged = counts.keys() - {*UNJUDGED, "reference"}
    status: str = min(judged or counts, key=severity)
    headline = "No incident in this period" if judged else "Nothing could be judged in this period"
    if standing := [incident for incident in incidents if not incident.withdrawn]:
        worst = min(standing, key=lambda each: each.urgency)
        status, headline = worst.kind, f"{counted(len(standing), 'incident')} in this period"
        reasons.insert(0, placed(disclosure.finding(worst)[0], disclosure.name_of(worst.segment)))
        left = sum(each.closed is None or each.closed >= span.end for each in standing)
        reasons.append(f"Still open at its end: {left or 'none'}.")
    warnings = []
    if period.start not in (span.start, date.min) or period.end not in (span.end, date.max):
        warnings.append(f"Only part of the period that was asked for is stored: {days(span)}.")
    return Assessment(status, headline, reasons, warnings=warnings, status=status, span=span)
