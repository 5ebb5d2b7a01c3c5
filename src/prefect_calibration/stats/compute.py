"""From a tally to its panel."""

from collections.abc import Sequence

import numpy as np

from prefect_calibration.stats.calibration import (
    add_mean_calibration,
    add_scores,
    add_weak_calibration,
)
from prefect_calibration.stats.curve import add_curve
from prefect_calibration.stats.decisions import add_decision_curve, add_thresholds
from prefect_calibration.stats.discrimination import add_discrimination, add_distribution
from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.hosmer_lemeshow import (
    add_deciles,
    add_equal_events,
    cubic_adjustment,
)
from prefect_calibration.stats.kinds import LOGIT_CLIP, Kind, logit
from prefect_calibration.stats.logistic import NO_ROWS, FitError
from prefect_calibration.stats.panel import Panel
from prefect_calibration.stats.regression import add_regression
from prefect_calibration.stats.tally import Tally


def compute_panel(
    tally: Tally, kind: Kind, *, thresholds: Sequence[float], fitted: bool = False
) -> Panel:
    """Measure a tally. What it cannot define is null with a reason; nothing raises or warns.

    Args:
        thresholds: the decision thresholds. Regression ignores them.
        fitted: the model was fitted on these rows, which costs Hosmer-Lemeshow two degrees
            of freedom.
    """
    if not tally.rows.all():
        tally = tally[tally.rows > 0]
    draft = Draft(events=round(tally.total.sum()) if kind.name == "binary" else None)
    # Draft turns the NaN of a degenerate sample into a null.
    with np.errstate(all="ignore"):
        if not len(tally):
            draft.unfitted = NO_ROWS
        elif kind.name == "binary":
            _add_binary(draft, tally, thresholds, fitted)
        else:
            add_regression(draft, tally)
    return Panel(
        kind=kind.name,
        rows=round(tally.rows.sum()),
        events=draft.events,
        metrics={
            name: draft.metrics.get(name) or Estimate(reason=draft.unfitted)
            for name in kind.metrics
        },
        tables=draft.tables,
        notes=tuple(draft.notes),
        auc_band=draft.auc_band,
        clipped=draft.clipped,
    )


def _add_binary(draft: Draft, tally: Tally, thresholds: Sequence[float], fitted: bool) -> None:
    cells = tally.by_prediction()
    logits = logit(cells.prediction)
    extreme = np.minimum(cells.prediction, 1 - cells.prediction) < LOGIT_CLIP
    draft.clipped = round(cells.rows[extreme].sum())
    if draft.clipped:
        draft.notes.append(
            f"Predictions of 0 or 1 ({draft.clipped:,}) were moved inwards by {LOGIT_CLIP:g} for "
            "the logit. They weigh heavily on the slope and the log loss."
        )
    add_mean_calibration(draft, cells, logits)
    add_scores(draft, cells, logits)
    add_deciles(draft, cells, fitted=fitted)
    try:
        line = add_weak_calibration(draft, cells, logits)
        add_curve(draft, cells, logits, line)
        adjusted = cubic_adjustment(cells, logits, line)
    except FitError as error:
        # Each of these fits extends the line, and fails where the one before it did.
        draft.unfitted, adjusted = str(error), None
    add_equal_events(draft, cells, adjusted, fitted=fitted)
    add_discrimination(draft, cells)
    add_distribution(draft, cells)
    add_thresholds(draft, cells, thresholds)
    add_decision_curve(draft, cells, thresholds)
