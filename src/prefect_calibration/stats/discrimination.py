"""How well the risks rank events above non-events."""

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft
from prefect_calibration.stats.logistic import one_class
from prefect_calibration.stats.sampling import is_weighted, variance
from prefect_calibration.stats.thresholds import people_above
from prefect_calibration.stats.weighted import quantiles

AUC_BANDS = ((0.9, "outstanding"), (0.8, "excellent"), (0.7, "acceptable"), (0.0, "poor"))
LEAKAGE_AUC = 0.98
POINTS = 36
BINS = 20


def auc(cells: Tally) -> Estimate:
    """With DeLong's interval. The cells have distinct predictions, in ascending order."""
    if reason := one_class(cells.weight, cells.total):
        return Estimate(reason=reason)
    events, others = cells.total[::-1], (cells.weight - cells.total)[::-1]
    # The share of the other class that each row outranks, with ties as halves.
    event_places = 1 - np.cumsum(others) / others.sum() + others / others.sum() / 2
    other_places = np.cumsum(events) / events.sum() - events / events.sum() / 2
    area = min(float(events @ event_places / events.sum()), 1.0)
    of_event, of_other = event_places - area, other_places - area
    if is_weighted(cells):
        se = np.sqrt(variance(cells[::-1], of_event / events.sum(), of_other / others.sum()))
    else:
        se = np.sqrt(_variance(of_event, events) + _variance(of_other, others))
    se = se if se > 1e-14 else 0.0
    return Estimate(area, se, max(area - Z_95 * se, 0), min(area + Z_95 * se, 1)).finite()


def add_discrimination(draft: Draft, cells: Tally) -> None:
    """The AUC, average precision, and the points of the ROC and precision-recall curves."""
    area = draft.metrics["auc"] = auc(cells)
    if area.value is None:
        draft.metric("average_precision", area)
        return
    _describe_auc(draft, area.value, area)
    risk, rows, events = cells.prediction[::-1], cells.weight[::-1], cells.total[::-1]
    flagged, caught = np.cumsum(rows), np.cumsum(events)
    sensitivity = caught / caught[-1]
    false_alarms = (flagged - caught) / (flagged[-1] - caught[-1])
    ppv = caught / np.maximum(flagged, 1e-300)
    draft.metric("average_precision", events @ ppv / caught[-1])

    # Even steps along the ROC curve keep its corner sharp, however rare the events are.
    path = sensitivity + false_alarms
    shown = np.unique(np.searchsorted(path, np.linspace(0, path[-1], POINTS + 1)[1:]))
    draft.table(
        "ranking",
        DRAWN_DIGITS,
        threshold=risk[shown],
        **people_above(cells, len(cells) - 1 - shown),
        sensitivity=sensitivity[shown],
        specificity=1 - false_alarms[shown],
        ppv=ppv[shown],
    )


def add_distribution(draft: Draft, cells: Tally) -> None:
    """Events and non-events in bins of equal width. The last bin also takes the top 0.5%."""
    low, high = quantiles(cells.prediction, cells.weight, [0, 0.995])
    high = high if high > low else cells.prediction[-1]
    edges = np.linspace(low, high, BINS + 1 if high > low else 2)
    bins = np.searchsorted(edges[1:-1], cells.prediction + 1e-9 * (high - low), "right")
    draft.table(
        "distribution",
        DRAWN_DIGITS,
        lowest=edges[:-1],
        highest=edges[1:],
        events=np.bincount(bins, cells.events, len(edges) - 1),
        non_events=np.bincount(
            bins, cells.rows - cells.events - cells.column("censored"), len(edges) - 1
        ),
    )


def _variance(deviations: Floats, rows: Floats) -> float:
    return float(rows @ deviations**2 / (rows.sum() - 1) / rows.sum())


def _describe_auc(draft: Draft, area: float, interval: Estimate) -> None:
    draft.auc_band = next(name for least, name in AUC_BANDS if round(area, 9) >= least)
    if interval.upper is not None and interval.upper < 0.5:
        draft.auc_band = "worse than chance"
        draft.notes.append(
            "The ranking is worse than chance. Check that the predictions are risks of the "
            "event, not of its absence."
        )
    elif (area if interval.lower is None else interval.lower) <= 0.5:
        draft.auc_band = "no better than chance"
        draft.notes.append("The ranking is no better than chance: an AUC of 0.5 fits this sample.")
    elif area >= LEAKAGE_AUC:
        draft.notes.append(
            "The AUC is so near 1 that leakage is likely, unless the sample is tiny. Check that "
            "no input to the model is recorded after the outcome."
        )
