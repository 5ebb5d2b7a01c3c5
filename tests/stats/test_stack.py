"""Samples that are measured together."""

from dataclasses import replace

import numpy as np
import pytest

from prefect_calibration.core.tally import Tally
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.censoring import with_censoring_weights
from prefect_calibration.stats.logistic import expit
from prefect_calibration.stats.sampling import RepeatEffects

BINARY, THRESHOLDS = FAMILIES["binary"], (0.1, 0.3)


@pytest.fixture(scope="module")
def tallies():
    """Many of a size, so that they share a stack: empty, rounded, constant, separated and sound."""
    random, found = np.random.default_rng(1), []
    for number in range(96):
        rows = random.choice([0, 1, 9, 10, 11, 60, 61])
        risk = expit(random.normal(-1, random.choice([0, 1, 1, 4]), rows))
        risk = risk.round(1) if number % 5 == 0 else risk
        outcome = random.random(rows) < risk
        tally = Tally.of(risk, outcome)
        if rows and number % 3 == 1:
            is_lost = ~outcome & (random.random(rows) < 0.2)
            tally = with_censoring_weights(
                tally, np.where(is_lost | outcome, random.random(rows), 1), is_lost
            )
        found.append(RepeatEffects(0.5, 0.3).added_to(tally) if number % 7 == 2 else tally)
    return found


def test_each_panel_is_the_same_to_the_last_digit_as_when_it_is_measured_alone(tallies):
    together = BINARY.panels(tallies, THRESHOLDS)
    assert together == [BINARY.panel(tally, THRESHOLDS) for tally in tallies]
    assert len({panel.metrics["ici"].reason for panel in together}) >= 5


def test_leaving_out_the_tables_changes_nothing_else(tallies):
    drawn = [place % 2 == 0 for place in range(len(tallies))]
    every = BINARY.panels(tallies, THRESHOLDS)
    wanted = [
        p if is_drawn else replace(p, tables={}) for p, is_drawn in zip(every, drawn, strict=True)
    ]
    assert BINARY.panels(tallies, THRESHOLDS, with_tables=drawn) == wanted
