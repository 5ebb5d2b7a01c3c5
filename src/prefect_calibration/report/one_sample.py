"""The report on one sample, which has no reference and no history."""

from math import erfc, sqrt

import numpy as np

from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.rule import Rule
from prefect_calibration.report import privacy
from prefect_calibration.report.blocks import Fact, Section, Summary
from prefect_calibration.report.figures import cases, value
from prefect_calibration.report.kinds import VIEWS
from prefect_calibration.report.page import Page
from prefect_calibration.report.verdict import headline_figures
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel

_CHANCE = 0.05 / 3
"""Level, slope and fit share a 5% chance of faulting a calibrated model."""

_VERDICTS = {
    "miscalibrated": (
        "Miscalibrated",
        "The predictions do not match what happened",
        "Do not take them at face value. Recalibrate the model, and check it on other cases.",
    ),
    "watch": (
        "Small misfit",
        "The predictions are somewhat off",
        "Look at the curve below, and judge whether the misfit matters where you act.",
    ),
    "too_few_events": (
        "Too little data",
        "There is too little data to judge",
        "Collect more outcomes. This is not an all-clear.",
    ),
    "ok": (
        "No misfit found",
        "There is no evidence of miscalibration",
        "Nothing for now. One sample cannot show drift, so go on checking.",
    ),
}


def sample_page(panel: Panel, name: str) -> Page:
    return Page(name, summarise(panel), sections(panel))


def sections(panel: Panel) -> list[Section]:
    lead = f"From {cases(panel)}."
    if panel.missing_outcomes:
        lead += f" Left out for want of an outcome: {privacy.count(panel.missing_outcomes)}."
    return VIEWS[panel.kind].sections(panel, None, "Calibration", lead)


def summarise(panel: Panel) -> Summary:
    status, reasons = _judge(panel)
    reasons += panel.notes if not privacy.is_small(panel.rows) else []
    label, headline, advice = _VERDICTS[status]
    facts = [Fact("Cases", privacy.count(panel.rows)), *headline_figures(panel)]
    return Summary(status, label, headline, reasons, [advice], facts)


def _judge(panel: Panel) -> tuple[str, list[str]]:
    """A departure counts if chance does not explain it, and matters if it is beyond tolerance."""
    view, family, found = VIEWS[panel.kind], FAMILIES[panel.kind], privacy.metrics(panel)
    level, slope = found[view.level], found["slope"]
    if level.value is None:
        return "too_few_events", [f"Calibration cannot be measured: {level.reason}."]
    predicted, observed = (value(panel, m, view.show) for m in ("mean_prediction", "mean_outcome"))
    versus = f"predicts {predicted} where {observed} is observed"
    tolerance, reasons, sizes = _tolerances(panel), [f"On average the model {versus}."], []
    if _departs(level, 0, tolerance["level"]):
        verb = "understates" if level.value * family.level_sign > 0 else "overstates"
        reasons = [f"The model {verb} {family.subject}: it {versus}."]
        sizes.append(abs(level.value) / tolerance["level"])
    if slope.value is not None and _departs(slope, 1, tolerance["slope"]):
        fault = "too extreme" if slope.value < 1 else "not extreme enough"
        reasons.append(f"Its high and low predictions are {fault}: the slope is {slope.value:.2f}.")
        sizes.append(abs(slope.value - 1) / tolerance["slope"])
    fit = found.get("hl_large_sample_p", Estimate()).value
    if not sizes and fit is not None and fit < _CHANCE:
        reasons.append("At some risks it is further off than chance explains (Hosmer-Lemeshow).")
        sizes.append(0)
    if sizes:
        return "miscalibrated" if max(sizes) > 1 else "watch", reasons
    events = panel.events
    if (panel.rows if events is None else min(events, panel.rows - events)) < family.least:
        return "too_few_events", [*reasons, "So small a sample can miss even a large fault."]
    if slope.value is None:
        unknown = f"The slope cannot be measured: {slope.reason}."
        return "ok", [*reasons, f"That is no further off than chance explains. {unknown}"]
    return "ok", [*reasons, "Neither that nor the slope is further off than chance explains."]


def _departs(estimate: Estimate, ideal: float, tolerance: float) -> bool:
    if estimate.value is None:
        return False
    if estimate.se is None:
        # Errors that do not vary allow no test, and that must not pass for an all-clear.
        return abs(estimate.value - ideal) > tolerance
    return erfc(abs(estimate.value - ideal) / estimate.se / sqrt(2)) < _CHANCE


def _tolerances(panel: Panel) -> dict[str, float]:
    """A monitor's defaults. A regression's rest on the spreads, here that between deciles."""
    deciles = privacy.table(panel, "deciles")
    spread = float(np.sqrt(np.cov(deciles["predicted"], aweights=deciles["rows"], ddof=0)))
    error = panel.metrics.get("rmse", Estimate()).value
    return Rule(panel.kind).tolerances(error_sd=error or 1.0, prediction_sd=spread or 1.0)
