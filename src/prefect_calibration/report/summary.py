"""Builds the summary at the top of a monitor's report: the assessment and the headline metrics."""

from collections import Counter
from dataclasses import replace

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.grades import grade_lights, is_graded
from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Panel
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.data import ReportData, format_means, format_metric
from prefect_calibration.report.page import Fact, Summary
from prefect_calibration.results.tables import describe_case_counts
from prefect_calibration.text.calibration import rate_totals
from prefect_calibration.text.formatting import (
    format_count,
    format_day,
    format_interval,
    format_number,
    format_ratio,
    format_span,
    join_names,
)
from prefect_calibration.text.labels import STATE_LABELS


def summarise(contents: ReportData) -> Summary:
    """Return the top of a report: the assessment, and one set of figures with its period."""
    assessment, lead, facts, scope = contents.assessment, contents.lead, [], ""
    if lead:
        series = lead.series
        names = [
            contents.disclosure.safe_name(series.segment) if series.column else "All cases",
            series.version and f"version {series.version}",
            series.target and f"the class {series.target} against the rest",
        ]
        scope = (
            f"{', '.join(filter(None, names))}: predictions made from {format_span(lead.span)}, "
            f"{describe_case_counts(lead.panel)}."
        )
        is_graded_model = bool(contents.current and is_graded(contents.current.panel))
        facts = headline_facts(lead.panel, lead.reference, with_gini=is_graded_model)
        if contents.current:
            facts = [*light_facts(contents.current.panel), *facts]
        if FAMILIES[lead.panel.kind].has_exposure and not privacy.must_suppress(lead.panel):
            facts[0] = replace(facts[0], detail=_describe_total(contents.monitor))
            facts[1] = replace(facts[1], detail=_describe_exposure(contents.monitor))
    if assessment.due and not contents.period:
        scope += f" The next {contents.monitor.window} is due on {format_day(assessment.due)}."
    tags = [
        assessment.acknowledged_by and f"Acknowledged by {assessment.acknowledged_by}",
        f"Monitored up to {format_day(assessment.ended)}" if assessment.ended else None,
        contents.monitor.owner and f"Owner: {contents.monitor.owner}",
    ]
    return Summary(
        assessment.state,
        STATE_LABELS[assessment.state],
        assessment.headline,
        [assessment.summary, *assessment.reasons[1:]],
        assessment.advice,
        facts,
        assessment.warnings,
        scope.strip(),
        [*filter(None, tags)],
    )


def light_facts(panel: Panel) -> list[Fact]:
    """Return a list with the count of each colour among the grades' lights, if there are grades."""
    lights = grade_lights(panel)
    counts = Counter(light.split()[0].lower() for light in lights.values())
    listed = ", ".join(
        f"{counts[each]} {each}" for each in ("red", "amber", "green") if counts[each]
    )
    red = [name for name, light in lights.items() if light == "Red"]
    detail = f"Red: {join_names(red, 3)}. " if red else ""
    detail += "Each light is a single test, and does not decide the status."
    return [Fact("Grades", listed, detail)] if listed else []


def _describe_total(monitor: Monitor) -> str:
    """Return the unit of a rate model's totals, such as "Sum of amount" or "Rows in claims"."""
    outcomes = monitor.outcomes
    return (
        f"Sum of {outcomes.value}" if outcomes.value else f"Rows in {outcomes.table or 'the query'}"
    )


def _describe_exposure(monitor: Monitor) -> str:
    exposure = monitor.predictions.exposure
    return f"Sum of {exposure}" if exposure else "One unit for each case"


def _rate_facts(panel: Panel, reference: Panel | None) -> list[Fact]:
    """Return a rate model's actual and expected totals, its exposure, and its A/E ratio."""
    totals = " and ".join(map(format_count, rate_totals(panel)))
    interval = format_interval(privacy.safe_metrics(panel)["oe_ratio"], format_ratio)
    details = [
        interval and f"95% interval {interval}",
        f"{format_metric(reference, 'oe_ratio')} in the reference" if reference else "",
    ]
    return [
        Fact("Actual and expected", totals),
        Fact("Exposure", format_metric(panel, "exposure", format_number)),
        Fact("A/E", format_metric(panel, "oe_ratio"), "; ".join(filter(None, details))),
    ]


def headline_facts(
    panel: Panel, reference: Panel | None = None, *, with_gini: bool = False
) -> list[Fact]:
    """Return a panel's headline metrics, each with its value in the reference if there is one.

    They are the mean prediction and mean outcome, the slope, and the measure of discrimination. A
    rate model has its totals in place of the first two.

    Args:
        with_gini: Whether to give the Gini index in place of the AUC, as is usual for grades.
    """
    if privacy.must_suppress(panel):
        return []
    family = FAMILIES[panel.kind]
    reference_text = (
        "{} and {} in the reference".format(*format_means(reference)) if reference else ""
    )
    facts = [Fact(family.terminology.both_means, " and ".join(format_means(panel)), reference_text)]
    names = ["slope", "gini" if with_gini else family.discrimination_metric]
    if family.has_exposure:
        facts, names = _rate_facts(panel, reference), names[1:]
    for name in names:
        reference_text = (
            f"{format_metric(reference, name, format_ratio)} in the reference" if reference else ""
        )
        facts.append(
            Fact(
                family.metric_displays[name].label,
                format_metric(panel, name, format_ratio),
                reference_text,
            )
        )
    return facts
