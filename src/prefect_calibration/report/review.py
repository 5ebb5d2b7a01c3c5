"""The report on a chosen period: how it went, and what was found and decided in it."""

from datetime import date, timedelta

from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.windows import Window
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.incidents import incident_table
from prefect_calibration.report.page import Block, Section, Table
from prefect_calibration.text.figures import day, days
from prefect_calibration.text.labels import MAP_STATES


def period_name(period: Window) -> str:
    """
    >>> period_name(Window(date.min, date(2024, 4, 1)))
    'up to 31 Mar 2024'
    """
    if period.start == date.min:
        return f"up to {day(period.end - timedelta(days=1))}"
    return f"from {day(period.start)}" if period.end == date.max else f"of {days(period)}"


def record(contents: Contents) -> Section:
    lead = (
        f"Incidents open at some time in the period: {len(contents.incidents) or 'none'}. "
        f"Decisions that took effect in it: {len(contents.decisions) or 'none'}."
    )
    blocks: list[Block] = [*incident_table(contents, len(contents.incidents))]
    if rows := [_row(decision) for decision in contents.decisions]:
        blocks.append(Table("Decisions", ["From", "By", "Decision", "Why"], rows, is_wide=True))
    return Section("record", "Incidents and decisions", lead, blocks)


def _row(decision: Decision) -> list[str]:
    what = decision.kind.replace("_", " ").capitalize()
    if decision.incident:
        what = f"Incident {decision.incident}: {decision.kind.replace('raised', 'raised again')}"
    elif decision.kind in MAP_STATES:
        what = f"Recalibration {decision.version}: {MAP_STATES[decision.kind]}"
    return [day(decision.day), decision.person or "The monitor", what, decision.reason]
