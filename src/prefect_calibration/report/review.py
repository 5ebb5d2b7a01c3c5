"""The report on a chosen period: how it went, and what was found and decided in it."""

from collections import Counter
from dataclasses import astuple
from datetime import date, timedelta

from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.verdicts import UNJUDGED
from prefect_calibration.core.windows import Window
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.figures import cases
from prefect_calibration.report.glance import placed
from prefect_calibration.report.incidents import incident_table
from prefect_calibration.report.page import Block, Fact, Section, Summary, Table
from prefect_calibration.report.verdict import headline_figures
from prefect_calibration.text.figures import counted, day, days, first_sentence
from prefect_calibration.text.headline import rank
from prefect_calibration.text.labels import MAP_STATES, STATUSES


def period_name(period: Window) -> str:
    """
    >>> period_name(Window(date.min, date(2024, 4, 1)))
    'up to 31 Mar 2024'
    """
    if period.start == date.min:
        return f"up to {day(period.end - timedelta(days=1))}"
    return f"from {day(period.start)}" if period.end == date.max else f"of {days(period)}"


def summarise_period(contents: Contents) -> Summary:
    """The worst that happened in the period leads."""
    history, unit = contents.history, contents.monitor.window
    if not history:
        why = f"The store has no judged {unit} in this period. This is not an all-clear."
        return Summary("reference", "Not judged", "Nothing was judged in this period", [why], [])
    span = Window(history[0].verdict.window.start, history[-1].verdict.window.end)
    counts: Counter[str] = Counter(result.verdict.status for result in history)
    listed = (f"{label.lower()} in {counts[s]:,}" for s, label in STATUSES.items() if s in counts)
    reasons = [f"Of {counted(len(history), unit)}, for all cases together: {', '.join(listed)}."]
    standing = [incident for incident in contents.incidents if not incident.withdrawn]
    judged = counts.keys() - {*UNJUDGED, "reference"}
    status: str = min(judged or counts, key=list(STATUSES).index)
    headline = "No incident in this period" if judged else "Nothing could be judged in this period"
    if standing:
        worst = min(standing, key=rank)
        status, headline = worst.kind, f"{counted(len(standing), 'incident')} in this period"
        finding = first_sentence(contents.finding(worst))
        reasons.insert(0, placed(finding, contents.name_of(worst.segment)))
        left = sum(each.closed is None or each.closed >= span.end for each in standing)
        reasons.append(f"Still open at its end: {left or 'none'}.")
    facts = [Fact("Period", days(span), cases(contents.now.panel) if contents.now else "")]
    if contents.now:
        facts += headline_figures(contents.now.panel, contents.reference_panel)
    warnings = []
    if contents.period and not {*astuple(contents.period)} <= {*astuple(span), date.min, date.max}:
        warnings.append(f"Only part of the period that was asked for is stored: {days(span)}.")
    return Summary(status, STATUSES[status], headline, reasons, [], facts, warnings)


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
