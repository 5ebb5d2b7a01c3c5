"""Phrases with which every output introduces a monitor's assessment."""

from datetime import date

from prefect_calibration.core.assessment import Assessment
from prefect_calibration.core.series import ALL
from prefect_calibration.core.windows import Cadence
from prefect_calibration.text.figures import in_window, labelled
from prefect_calibration.text.labels import STATES


def in_segment(segment: str) -> str:
    """Return the words that follow a status which is about this segment."""
    return "" if segment == ALL else f" in {segment}"


def placed(finding: str, segment: str) -> str:
    return finding if segment == ALL else labelled(f"In {segment}", finding)


def title_of(name: str, assessment: Assessment, cadence: Cadence) -> str:
    """Return a line with the monitor's name, its state, and where and when that holds."""
    state, since = assessment.state, f" since {assessment.since}" if assessment.since else ""
    if state == "new":
        return f"{name}: not judged yet"
    if state != assessment.status:
        return f"{name}: {state}{since}"
    when = since
    if assessment.window and not assessment.is_recent:
        when = f" {in_window(assessment.window.start, cadence)}"
    return f"{name}: {state}{in_segment(assessment.segment)}{when}"


def urgency(assessment: Assessment) -> tuple[int, bool, bool, date]:
    """Sort the worst first, then those that nobody owns, then the one that has waited longest."""
    rank = list(STATES).index(assessment.state)
    return rank, assessment.is_acknowledged, not assessment.ready, assessment.since or date.max
