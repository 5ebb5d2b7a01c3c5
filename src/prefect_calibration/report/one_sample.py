"""Builds the report on one sample, which has no reference and no history."""

from dataclasses import replace

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.gate import describe_changes
from prefect_calibration.assessment.grades import is_graded
from prefect_calibration.assessment.sample import judge_sample
from prefect_calibration.core.panel import Panel
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.grades import back_test_sections, class_sections
from prefect_calibration.report.models import challenger_sections
from prefect_calibration.report.page import Fact, Page, Section, Summary
from prefect_calibration.report.sample import panel_sections
from prefect_calibration.report.summary import headline_facts, light_facts
from prefect_calibration.results.tables import describe_case_counts
from prefect_calibration.stats.discrimination import DEFAULT_THRESHOLDS
from prefect_calibration.text.advice import SAMPLE_VERDICTS
from prefect_calibration.text.formatting import format_people_count
from prefect_calibration.text.left_out import describe_left_out


def sample_page(panel: Panel, name: str) -> Page:
    parts = sections(panel)
    if is_graded(panel):
        parts.sort(key=lambda section: section.anchor != "back-test")
    return Page(name, FAMILIES[panel.kind], summarise(panel), parts)


def sections(panel: Panel) -> list[Section]:
    """Return the sections of a sample's report, starting with its calibration.

    The charts of a multiclass model show the class that is furthest from being calibrated.
    """
    target = _worst_class(panel)
    panel = privacy.protect(panel, target)
    lead = f"From {describe_case_counts(panel)}."
    if panel.missing_outcomes:
        lead += (
            " Left out because the outcome is missing: "
            f"{format_people_count(panel.missing_outcomes)}."
        )
    lead = f"{lead} {describe_left_out(panel.left_out, format_people_count)}".strip()
    shown, reference, title = panel, panel.reference, "Calibration"
    if target is not None:
        shown, title = panel.classes[target], f"Calibration of the class {target}"
        reference = reference and reference.classes.get(target)
    # `measure` cannot tell the default thresholds from a user's choice of the same four.
    thresholds = panel.tables.get("thresholds", {}).get("threshold", ())
    chosen = [] if tuple(thresholds) == DEFAULT_THRESHOLDS else [each or 0 for each in thresholds]
    return [
        *panel_sections(shown, reference, title, lead, chosen),
        *class_sections(panel),
        *back_test_sections(panel),
        *challenger_sections({} if privacy.must_suppress(panel) else panel.challengers),
    ]


def summarise(panel: Panel) -> Summary:
    """Return the top of a sample's report: its verdict, advice and main metrics."""
    status, reasons = judge_sample(_with_suppression(panel))
    reasons += panel.notes if not privacy.must_suppress(panel) else []
    if panel.verdict and not privacy.must_suppress(panel):
        reasons += panel.verdict.broken_limits
        if panel.reference and not privacy.must_suppress(panel.reference):
            reasons += describe_changes(panel)
    label, headline, advice = SAMPLE_VERDICTS[status]
    target, scope = _worst_class(panel), ""
    shown, reference = panel, panel.reference
    if target is not None:
        shown, scope = panel.classes[target], f"The class {target} against the rest."
        reference = reference and reference.classes.get(target)
    facts = [*light_facts(panel), *headline_facts(shown, reference, with_gini=is_graded(panel))]
    facts.insert(0, Fact("Cases", format_people_count(panel.rows)))
    return Summary(status, label, headline, reasons, [advice], facts, scope=scope)


def _worst_class(panel: Panel) -> str | None:
    """Return the class whose intercept or slope is the most standard errors from ideal, if any."""

    def largest_error(name: str) -> float:
        metrics = privacy.safe_metrics(panel.classes[name])
        estimates = (metrics["citl"], 0), (metrics["slope"], 1)
        return max(abs((e.value or 0) - ideal) / e.se if e.se else 0 for e, ideal in estimates)

    return max(panel.classes, key=largest_error, default=None)


def _with_suppression(panel: Panel) -> Panel:
    """Return a copy of the panel in which the metrics of small groups are undefined."""
    classes = {name: _with_suppression(each) for name, each in panel.classes.items()}
    return replace(panel, metrics=privacy.safe_metrics(panel), classes=classes)
