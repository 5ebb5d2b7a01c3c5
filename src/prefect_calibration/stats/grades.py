"""The back-test of a rating: one-sided tests of each grade's risk."""

from dataclasses import replace

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.stats.discrimination import RANKINGS
from prefect_calibration.stats.draft import Drafts
from prefect_calibration.stats.grid import MOST_GRADES
from prefect_calibration.stats.stack import sample, total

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


def add_grades(drafts: Drafts, cells: Tally) -> None:
    """The tests of all rows, and of each score if there are few."""
    rows = total(cells.weight)
    risk = np.clip(total(cells.expected) / rows, cells.prediction[0], cells.prediction[-1])
    is_weighted = total(~np.isclose(cells.squared_weight, cells.rows)) > 0
    for name, p in grade_tests(risk, rows, total(cells.total)).items():
        drafts.metric(name, p)
        drafts.where(is_weighted).undefined([name], _WEIGHTED)
    for draft in drafts.where(cells.prediction[0] == cells.prediction[-1]):
        draft.has_one_score = True
    for place, draft in drafts.drawn():
        if len(own := sample(cells, place)) <= MOST_GRADES:
            draft.table(
                "scores",
                10,
                predicted=own.prediction,
                rows=own.rows,
                events=own.events,
                observed=own.outcome,
                **{} if is_weighted[place] else grade_tests(own.prediction, own.weight, own.total),
            )


def as_segment(panel: Panel) -> Panel:
    """Within one grade the score ranks nobody, and an AUC of 0.5 would read as a fault."""
    if not panel.has_one_score:
        return panel
    unranked = dict.fromkeys(RANKINGS, Estimate(reason="the score does not vary"))
    notes = tuple(note for note in panel.notes if not note.startswith("The ranking"))
    return replace(panel, metrics=panel.metrics | unranked, auc_band=None, notes=notes)
