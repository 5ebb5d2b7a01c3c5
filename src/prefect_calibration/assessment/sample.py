"""The verdict on one sample, which has no reference and no history."""

from math import erfc, inf, sqrt

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.verdicts import WindowStatus
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.text.calibration import (
    about_class,
    level_claim,
    sentence,
    slope_claim,
    versus,
)
from prefect_calibration.text.labels import STATUSES

_CHANCE = 0.05 / 3
"""Level, slope and fit share a 5% chance of faulting a calibrated model."""


def judge_sample(panel: Panel, chance: float = _CHANCE) -> tuple[WindowStatus, list[str]]:
    """A departure counts if chance does not explain it, and matters if it is beyond tolerance."""
    if panel.classes:
        return _by_class(panel)
    family, found = FAMILIES[panel.kind], panel.metrics
    level, slope = found[family.level], found["slope"]
    if level.value is None:
        return "too_few_events", [f"Calibration cannot be measured: {level.reason}."]
    means = found["mean_prediction"].value or 0.0, found["mean_outcome"].value or 0.0
    reasons = [f"On average the model {versus(family, *means)}."]
    tolerance, sizes = _tolerances(family, panel), []
    if _departs(level, 0, tolerance["level"], chance):
        reasons = [sentence(level_claim(family, *means))]
        sizes.append(abs(level.value) / tolerance["level"])
    if slope.value is not None and _departs(slope, 1, tolerance["slope"], chance):
        reasons.append(sentence(f"{slope_claim(slope.value > 1)}: the slope is {slope.value:.2f}"))
        sizes.append(abs(slope.value - 1) / tolerance["slope"])
    fit = found.get("hl_large_sample_p", Estimate()).value
    if not sizes and fit is not None and fit < chance:
        reasons.append("At some risks it is further off than chance explains (Hosmer-Lemeshow).")
        sizes.append(0)
    if sizes:
        return "miscalibrated" if max(sizes) > 1 else "watch", reasons
    if family.size_in(panel) < family.least:
        return "too_few_events", [*reasons, "So small a sample can miss even a large fault."]
    if slope.value is None:
        unknown = f"The slope cannot be measured: {slope.reason}."
        return "ok", [*reasons, f"That is no further off than chance explains. {unknown}"]
    return "ok", [*reasons, "Neither that nor the slope is further off than chance explains."]


def _by_class(panel: Panel) -> tuple[WindowStatus, list[str]]:
    chance = _CHANCE / len(panel.classes)
    found = {name: judge_sample(each, chance) for name, each in panel.classes.items()}
    worst = min((status for status, _ in found.values()), key=list(STATUSES).index)
    if worst == "ok":
        return worst, ["No class's level or slope is further off than chance explains."]
    return worst, [
        about_class(name, " ".join(reasons))
        for name, (status, reasons) in found.items()
        if status == worst
    ]


def _departs(estimate: Estimate, ideal: float, tolerance: float, chance: float) -> bool:
    if estimate.value is None:
        return False
    if estimate.se is None:
        # Errors that do not vary allow no test, and that must not pass for an all-clear.
        return abs(estimate.value - ideal) > tolerance
    return erfc(abs(estimate.value - ideal) / estimate.se / sqrt(2)) < chance


def _tolerances(family: Family, panel: Panel) -> dict[str, float]:
    """A monitor's defaults, with the predictions' spread taken between deciles."""
    deciles = {key: np.array(column, float) for key, column in panel.tables["deciles"].items()}
    spread = sqrt(np.cov(deciles["predicted"], aweights=deciles["rows"], ddof=0))
    rmse, bias = (panel.metrics.get(name, Estimate()).value or 0.0 for name in ("rmse", "bias"))
    mean = panel.metrics["mean_prediction"].value or 0.0
    size = mean if deciles["lowest"][0] >= 0 and mean > 0 else inf
    # Errors that do not vary must not make a misfit of rounding.
    error = max(sqrt(max(rmse**2 - bias**2, 0)), 1e-6 * (spread or 1.0))
    return family.tolerances(error, spread or 1.0, size)
