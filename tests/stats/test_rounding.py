"""Risks that were rounded before they were stored, and scores that are not risks."""

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from prefect_calibration.stats.logistic import expit
from tests.site import stream


def sample(mean, sd, rows=20_000, seed=7):
    random = np.random.default_rng(seed)
    risk = expit(random.normal(mean, sd, rows))
    return random.random(rows) < risk, risk


def slope(*columns, **options):
    return measure(*columns, **options).metrics["slope"].value


@pytest.mark.parametrize(("mean", "sd"), [(-3, 1), (-4, 1.5), (-5, 1.5), (-6, 2), (0, 4)])
@pytest.mark.parametrize("rows", [20_000, 80_000])
def test_two_decimals_give_the_slope_of_the_exact_risks(mean, sd, rows):
    outcome, risk = sample(mean, sd, rows)
    exact = pytest.approx(slope(outcome, risk), abs=0.05)
    assert slope(outcome, risk.round(2)) == exact
    assert slope(outcome, risk.round(2).astype(np.float32)) == exact
    assert slope(~outcome, (1 - risk).round(2)) == exact
    assert slope(outcome, (100 * risk).round(), scale="percent") == exact


def test_only_the_logit_is_unrounded():
    outcome, risk = sample(-4, 1.5)
    panel = measure(outcome, risk.round(2))
    assert panel.metrics["brier"].value == pytest.approx(np.mean((outcome - risk.round(2)) ** 2))
    assert "look rounded" in " ".join(panel.notes)


@pytest.mark.long
@pytest.mark.parametrize("decimals", [2, 12])
@pytest.mark.parametrize("fails", [False, True])
def test_a_monitor_tells_a_job_that_writes_zero_from_rounding(any_site, decimals, fails):
    site, frame = any_site, stream(8, 3000)
    outcome, risk = sample(-2.8, 1.5, len(frame))
    has_failed = fails & (frame.index >= 15_000) & (frame.id % 20 == 0)
    site.load(frame.assign(died=outcome * 1, risk=np.where(has_failed, 0, risk.round(decimals))))
    assert site.run().has_drift == fails
    exact = pytest.approx(slope(outcome[:12_000], risk[:12_000]), abs=0.05)
    assert site.store.reference()["all"].metrics["slope"].value == exact


def test_a_score_off_its_range_by_rounding_error_is_in_range():
    outcome = [0, 1, 0, 1]
    assert measure(outcome, [-1e-17, 0.4, 0.6, 1 + 2e-16]) == measure(outcome, [0, 0.4, 0.6, 1])
    with pytest.raises(InputError, match="1 of 4 values do not lie between 0 and 1"):
        measure(outcome, [0.1, 0.4, 0.6, 1.001])


def test_at_a_threshold_of_zero_everyone_is_flagged():
    table = measure([0, 1, 0, 0], [0, 0.4, 0.6, 0.8], thresholds=[0]).tables["thresholds"]
    assert (table["share_flagged"], table["net_benefit"]) == ([1], [0.25])


def test_predicted_classes_are_refused():
    outcome, risk = sample(0, 1, 100)
    with pytest.raises(InputError, match="predicted classes, not risks"):
        measure(outcome, risk > 0.5)
