"""How well the risks rank events above non-events."""

import numpy as np

from prefect_calibration.stats.estimate import Z_95, Estimate
from prefect_calibration.stats.findings import DRAWN, Findings
from prefect_calibration.stats.logistic import one_class
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.stats.weighted import quantiles

AUC_BANDS = ((0.9, "outstanding"), (0.8, "excellent"), (0.7, "acceptable"), (0.0, "poor"))
LEAKAGE_AUC = 0.98
POINTS = 36
BINS = 20


def add_discrimination(found: Findings, cells: Tally) -> None:
    """The AUC, average precision, and the points of the ROC and precision-recall curves."""
    if reason := one_class(cells.rows, cells.total):
        found.undefined(["auc", "average_precision"], reason)
        return
    risk, rows, events = cells.prediction[::-1], cells.rows[::-1], cells.total[::-1]
    others = rows - events
    flagged, caught = np.cumsum(rows), np.cumsum(events)
    sensitivity = caught / caught[-1]
    false_alarms = (flagged - caught) / (flagged[-1] - caught[-1])
    ppv = caught / flagged
    found.metric("average_precision", events @ ppv / caught[-1])

    # DeLong: the share of the other class that each row outranks, with ties as halves.
    event_places = 1 - false_alarms + others / others.sum() / 2
    other_places = sensitivity - events / caught[-1] / 2
    auc = min(float(events @ event_places / caught[-1]), 1.0)
    se = np.sqrt(_variance(event_places - auc, events) + _variance(other_places - auc, others))
    se = se if se > 1e-14 else 0.0
    found.metric("auc", Estimate(auc, se, max(auc - Z_95 * se, 0), min(auc + Z_95 * se, 1)))
    _describe_auc(found, auc, found.metrics["auc"])

    # Even steps along the ROC curve keep its corner sharp, however rare the events are.
    path = sensitivity + false_alarms
    shown = np.unique(np.searchsorted(path, np.linspace(0, path[-1], POINTS + 1)[1:]))
    found.table(
        "ranking",
        DRAWN,
        threshold=risk[shown],
        flagged=flagged[shown],
        sensitivity=sensitivity[shown],
        specificity=1 - false_alarms[shown],
        ppv=ppv[shown],
    )


def add_distribution(found: Findings, cells: Tally) -> None:
    """Events and non-events in bins of equal width. The last bin also takes the top 0.5%."""
    low, high = quantiles(cells.prediction, cells.rows, [0, 0.995])
    high = high if high > low else cells.prediction[-1]
    edges = np.linspace(low, high, BINS + 1 if high > low else 2)
    bins = np.searchsorted(edges[1:-1], cells.prediction + 1e-9 * (high - low), "right")
    found.table(
        "distribution",
        DRAWN,
        lowest=edges[:-1],
        highest=edges[1:],
        events=np.bincount(bins, cells.total, len(edges) - 1),
        non_events=np.bincount(bins, cells.rows - cells.total, len(edges) - 1),
    )


def _variance(deviations: Floats, rows: Floats) -> float:
    return float(rows @ deviations**2 / (rows.sum() - 1) / rows.sum())


def _describe_auc(found: Findings, auc: float, interval: Estimate) -> None:
    found.auc_band = next(name for least, name in AUC_BANDS if round(auc, 9) >= least)
    if interval.upper is not None and interval.upper < 0.5:
        found.auc_band = "worse than chance"
        found.notes.append(
            "The ranking is worse than chance. Check that the predictions are risks of the "
            "event, not of its absence."
        )
    elif (auc if interval.lower is None else interval.lower) <= 0.5:
        found.auc_band = "no better than chance"
        found.notes.append("The ranking is no better than chance: an AUC of 0.5 fits this sample.")
    elif auc >= LEAKAGE_AUC:
        found.notes.append(
            "The AUC is so near 1 that leakage is likely, unless the sample is tiny. Check that "
            "no input to the model is recorded after the outcome."
        )
