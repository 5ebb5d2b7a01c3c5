"""A small cut of the study, on the life cycle alone."""

import numpy as np
import pytest

from benchmarks.recalibration import LASTING, PASSING, blip, simulate
from benchmarks.scenarios import GRID, Scenario


def outcomes(scenario, rows, runs):
    random = np.random.default_rng(1)
    return [simulate(scenario, rows, random) for _ in range(runs)]


def test_a_two_week_blip_promotes_no_recalibration():
    found = outcomes(PASSING[1], 2000, 15)
    assert all(outcome.incidents for outcome in found)
    assert not any(outcome.worse for outcome in found)


def test_nor_does_it_with_daily_windows():
    daily = Scenario("daily", blip(GRID + 1, 14), cadence="day", reference=56)
    (outcome,) = outcomes(daily, 2000, 1)
    assert outcome.incidents and not outcome.worse


@pytest.mark.long
@pytest.mark.parametrize("scenario", LASTING, ids=lambda scenario: scenario.name)
def test_lasting_drift_is_fixed(scenario):
    for outcome in outcomes(scenario, 20_000, 2):
        assert outcome.removed > 0.8 * outcome.excess
