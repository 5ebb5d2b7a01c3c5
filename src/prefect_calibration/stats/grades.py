"""The back-test of a rating: one-sided tests of each grade's risk."""

from dataclasses import replace

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.grid import MOST_GRADES

_RANKINGS = ("auc", "gini", "average_precision")
_WEIGHTED = "the Jeffreys and binomial tests count events, and these rows are weighted"


def grade_tests(risk: Floats, rows: Floats, events: Floats) -> dict[str, Floats]:
    """Both are small where the risk is understated.

    Jeffreys' is the distribution function of Beta(events + 1/2, non-events + 1/2) at the risk.
    The binomial one is the chance of that many events or more.

    >>> found = grade_tests(np.array([0.1]), np.array([2.0]), np.array([1.0]))
    >>> found["binomial_p"].round(9)
    array([0.19])
    """
    from scipy.special import betainc

    others = np.maximum(rows - events, 0)
    at_least = betainc(np.where(events > 0, events, 1), others + 1, risk)
    return {
        "jeffreys_p": betainc(events + 0.5, others + 0.5, risk),
        "binomial_p": np.where(events > 0, at_least, 1.0),
    }


def add_grades(draft: Draft, cells: Tally) -> None:
    """The tests of all rows, and of each score if there are few. Follows `add_discrimination`."""
    rows, events = cells.weight.sum(keepdims=True), cells.total.sum(keepdims=True)
    risk = np.clip(cells.expected.sum() / rows, cells.prediction[0], cells.prediction[-1])
    is_weighted = bool(cells.sums) and not np.allclose(cells.squared_weight, cells.rows)
    for name, p in grade_tests(risk, rows, events).items():
        draft.metric(name, Estimate(reason=_WEIGHTED) if is_weighted else p[0])
    auc = draft.metrics["auc"]
    value, lower, upper = (x if x is None else 2 * x - 1 for x in (auc.value, auc.lower, auc.upper))
    draft.metric("gini", Estimate(value, auc.se and 2 * auc.se, lower, upper, auc.reason))
    if len(cells) <= MOST_GRADES:
        draft.table(
            "scores",
            10,
            predicted=cells.prediction,
            rows=cells.rows,
            events=cells.events,
            observed=cells.outcome,
            **({} if is_weighted else grade_tests(cells.prediction, cells.weight, cells.total)),
        )


def as_segment(panel: Panel) -> Panel:
    """Within one grade the score ranks nobody, and an AUC of 0.5 would read as a fault."""
    if len(panel.tables.get("scores", {}).get("rows", ())) != 1:
        return panel
    unranked = dict.fromkeys(_RANKINGS, Estimate(reason="the score does not vary"))
    notes = tuple(note for note in panel.notes if not note.startswith("The ranking"))
    return replace(panel, metrics=panel.metrics | unranked, auc_band=None, notes=notes)
