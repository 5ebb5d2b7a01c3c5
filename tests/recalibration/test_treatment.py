"""Telling treatment above a threshold from other faults, on the counts that each truth expects."""

from datetime import date

import numpy as np
import pytest

from prefect_calibration.core.tally import Tally
from prefect_calibration.families import FAMILIES
from prefect_calibration.recalibration.guardrails import alternative_explanation, may_be_treatment
from prefect_calibration.recalibration.lifecycle import advance_lifecycle
from prefect_calibration.registry.records import Registry
from prefect_calibration.stats.logistic import expit
from tests.recalibration.test_lifecycle import Weeks
from tests.site import week

X = np.linspace(-5, 0.5, 56)
RISK = expit(X)
SHARE = np.exp(-((X + 2.4) ** 2) / 2.6)
CARE = X - 0.7 * (RISK >= 0.1)
SLOPE = 0.7 * X - 1.2


def expected(truth, rows, day=0):
    people = rows * SHARE / SHARE.sum()
    return Tally.of(RISK, people * expit(truth), rows=people, day=day)


@pytest.mark.parametrize(
    ("truth", "is_treatment"),
    [
        (CARE, True),
        (X - (RISK >= 0.1) * (0.9 - 0.15 * (X + 2.2)), True),
        (X - (RISK >= 0.1) * (0.5 + 0.2 * (X + 2.2)), True),
        (X - 1.0 * ((RISK >= 0.1) & (RISK < 0.3)), False),
        (SLOPE, False),
        (X - 0.5, False),
        (X + 0.5 * (X + 2) - 0.22 * (X + 2) ** 3, False),
    ],
    ids=["care", "a little weaker at the top", "stronger", "a dip", "slope", "level", "an S"],
)
def test_only_a_step_that_holds_is_treatment(truth, is_treatment):
    asked = FAMILIES["binary"], expected(truth, 100_000), (0.1,)
    assert bool(alternative_explanation(*asked)) == may_be_treatment(*asked) == is_treatment


class Expected(Weeks):
    def tally(self, ward, n):
        return expected(ward[n], 1000, week(n).toordinal())


@pytest.mark.parametrize(("then", "is_offered"), [(CARE, False), (SLOPE, True)])
def test_no_recalibration_is_offered_until_a_step_can_be_told_from_a_slope(site, then, is_offered):
    def after(truths):
        return advance_lifecycle(Registry(), site.monitor, Expected([truths]), date.max)

    either = [0.6 * CARE + 0.4 * SLOPE] * 6
    registry = after(either)
    assert not registry.records
    assert "cannot be ruled out yet" in registry.note
    assert bool(after(either + [then] * 6).records) == is_offered
