"""How well the risks rank events above non-events."""

from typing import Any

import numpy as np

from prefect_calibration.core.panel import Z_95, Estimate
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.draft import DRAWN_DIGITS, Draft, Drafts
from prefect_calibration.stats.logistic import one_class
from prefect_calibration.stats.sampling import is_weighted, variance
from prefect_calibration.stats.stack import dot, sample, total
from prefect_calibration.stats.thresholds import people_above
from prefect_calibration.stats.weighted import Figures, quantiles

AUC_BANDS = ((0.9, "outstanding"), (0.8, "excellent"), (0.7, "acceptable"), (0.0, "poor"))
RANKINGS = ("auc", "gini", "average_precision")
LEAKAGE_AUC = 0.98
POINTS = 36
BINS = 20


def auc(cells: Tally) -> Estimate:
    """With DeLong's interval. The cells have distinct predictions, in ascending order."""
    if reason := one_class(cells.weight, cells.total):
        return Estimate(reason=reason)
    return Estimate(*_area(cells)).finite()


def _area(cells: Tally) -> Figures:
    events, others = cells.total, cells.weight - cells.total
    all_events, all_others = total(events), total(others)
    # The share of the other class that each row outranks, with ties as halves.
    event_places = (others.cumsum(axis=0) - others / 2) / all_others
    other_places = 1 - (events.cumsum(axis=0) - events / 2) / all_events
    area = np.minimum(dot(events, event_places) / all_events, 1.0)
    of_event, of_other = event_places - area, other_places - area
    if is_weighted(cells):
        se = np.sqrt(variance(cells, of_event / all_events, of_other / all_others))
    else:
        se = np.sqrt(_variance(of_event, events) + _variance(of_other, others))
    se = np.where(se > 1e-14, se, 0.0)
    return area, se, np.maximum(area - Z_95 * se, 0), np.minimum(area + Z_95 * se, 1)


def add_discrimination(drafts: Drafts, cells: Tally) -> None:
    """The AUC and average precision, and the tables of the ranking and of the scores."""
    area, se, lower, upper = _area(cells)
    drafts.metric("auc", area, se, lower, upper)
    drafts.metric("gini", 2 * area - 1, 2 * se, 2 * lower - 1, 2 * upper - 1)
    _, caught, ppv = _from_the_top(cells)
    drafts.metric("average_precision", dot(cells.total[::-1], ppv) / caught[-1])
    drafts.failed(RANKINGS, one_class(cells.weight, cells.total))
    for place, draft in enumerate(drafts):
        if (found := draft.metrics["auc"]).value is not None:
            _describe_auc(draft, found.value, found)
        if draft.is_drawn:
            if found.value is not None:
                _draw_ranking(draft, sample(cells, place))
            _draw_distribution(draft, sample(cells, place))


def _from_the_top(cells: Tally) -> tuple[Floats, Floats, Floats]:
    """The rows down to each cell, their events, and the share that those are."""
    flagged, caught = cells.weight[::-1].cumsum(axis=0), cells.total[::-1].cumsum(axis=0)
    return flagged, caught, caught / np.maximum(flagged, 1e-300)


def _draw_ranking(draft: Draft, cells: Tally) -> None:
    """The points of the ROC and precision-recall curves."""
    flagged, caught, ppv = _from_the_top(cells)
    sensitivity = caught / caught[-1]
    false_alarms = (flagged - caught) / (flagged[-1] - caught[-1])
    # Even steps along the ROC curve keep its corner sharp, however rare the events are.
    path = sensitivity + false_alarms
    shown = np.unique(np.searchsorted(path, np.linspace(0, path[-1], POINTS + 1)[1:]))
    draft.table(
        "ranking",
        DRAWN_DIGITS,
        threshold=cells.prediction[::-1][shown],
        **{k: v[::-1] for k, v in people_above(cells, len(cells) - 1 - shown[::-1]).items()},
        sensitivity=sensitivity[shown],
        specificity=1 - false_alarms[shown],
        ppv=ppv[shown],
    )


def _draw_distribution(draft: Draft, cells: Tally) -> None:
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


def _variance(deviations: Floats, rows: Floats) -> Any:
    """NaN for a single row."""
    count = total(rows)
    return dot(rows, deviations**2) / np.where(abs(count - 1) > 1e-9, count - 1, np.nan) / count


def _describe_auc(draft: Draft, area: float, interval: Estimate) -> None:
    draft.auc_band = next(name for least, name in AUC_BANDS if round(area, 9) >= least)
    if interval.upper is not None and interval.upper < 0.5:
        draft.auc_band = "worse than chance"
        draft.notes.append(
            "The ranking is worse than chance. Check that the predictions are risks of the "
            "event, not of its absence."
        )
    elif fits_chance(Estimate(area, lower=interval.lower)):
        draft.auc_band = "no better than chance"
        draft.notes.append("The ranking is no better than chance: an AUC of 0.5 fits this sample.")
    elif area >= LEAKAGE_AUC:
        draft.notes.append(
            "The AUC is so near 1 that leakage is likely, unless the sample is tiny. Check that "
            "no input to the model is recorded after the outcome."
        )


def fits_chance(auc: Estimate) -> bool:
    """Return whether an AUC is not clearly above 0.5."""
    return auc.value is not None and (auc.value if auc.lower is None else auc.lower) <= 0.5
