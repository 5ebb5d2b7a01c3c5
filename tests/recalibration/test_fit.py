from collections import Counter

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from prefect_calibration import Recalibration
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import SCATTER_COLUMNS, Tally
from prefect_calibration.families import FAMILIES
from prefect_calibration.recalibration.guardrails import describe_harmed_group
from prefect_calibration.recalibration.selection import choose_update
from prefect_calibration.stats.logistic import MIN_SLOPE, RecalibrationStep

RISKS, AMOUNTS = FAMILIES["binary"], FAMILIES["regression"]


def sample(truth, rows=6000, seed=0, *, shocks=0.0, scores=None):
    random = np.random.default_rng(seed)
    x = random.choice(scores, rows) if scores else random.normal(-2, 1.1, rows)
    day = random.integers(14, size=rows)
    chance = expit(truth(x) + random.normal(0, shocks, 14)[day])
    return Tally.of(expit(x), random.random(rows) < chance, day=day)


def methods(truth, runs=40, **options):
    found = (choose_update(RISKS, sample(truth, 3000, seed, **options)) for seed in range(runs))
    forms = {1: "intercept", 2: "intercept_and_slope", 4: "cubic"}
    return Counter(update and forms[update.parameters] for update in found)


@pytest.mark.parametrize(
    ("truth", "method"),
    [
        (lambda x: x, None),
        (lambda x: x - 0.7, "intercept"),
        (lambda x: 0.6 * x - 0.6, "intercept_and_slope"),
        (lambda x: x + 0.25 * (x + 1.5) ** 2 - 0.3, "cubic"),
    ],
)
def test_the_smallest_update_that_suffices_is_chosen(truth, method):
    assert methods(truth)[method] >= 34


def test_day_shocks_are_not_taken_for_a_change():
    assert methods(lambda x: x, shocks=0.5)[None] >= 34


def test_a_trivial_bend_in_very_many_rows_gets_no_cubic():
    x = np.linspace(-5, 1, 200)
    rows = 1e7 * np.exp(-((x + 2) ** 2) / 2)
    tally = Tally.of(expit(x), rows * expit(x - 0.5 + 0.005 * (x + 1.5) ** 2), rows=rows)
    assert choose_update(RISKS, tally).parameters == 1


def test_the_line_is_the_logistic_regression():
    tally = sample(lambda x: 0.6 * x - 0.6)
    oracle = LogisticRegression(C=np.inf, tol=1e-10).fit(
        logit(tally.prediction)[:, None], tally.total
    )
    step = choose_update(RISKS, tally).step
    expected = [oracle.intercept_[0], oracle.coef_[0, 0]]
    assert [step.intercept, step.slope] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "truth",
    [lambda x: -x - 4, lambda x: 0 * x - 1, lambda x: (x + 2) ** 2 - 3, lambda x: np.sin(2 * x)],
)
def test_no_recalibration_changes_the_ranking(truth):
    for seed in range(3):
        tally = sample(truth, seed=seed)
        step = choose_update(RISKS, tally).step
        assert (np.diff(step(np.linspace(-28, 28, 5000))) > 0).all()
        after = RISKS.recalibrated(tally, step)
        assert after.prediction.mean() == pytest.approx(tally.total.mean(), abs=2e-3)


@pytest.mark.parametrize("scores", [[-2.0], [-3.0, -1.0], [-3.0, -2.0, -1.0], [-40.0, -2.0, 40.0]])
def test_few_distinct_scores_still_get_a_recalibration(scores):
    tally = sample(lambda x: x + 1, scores=scores)
    after = RISKS.recalibrated(tally, choose_update(RISKS, tally).step)
    assert after.prediction.mean() == pytest.approx(tally.total.mean(), abs=2e-3)


def amounts(truth):
    random = np.random.default_rng(0)
    x = random.gamma(4, 25, 4000)
    y = truth(x) + random.normal(0, 0.3 * x)
    rows = Tally.of(x, y, day=random.integers(14, size=4000), sums=SCATTER_COLUMNS)
    return x, y, FAMILIES["regression"].coarsened(rows)


def test_regression_gets_nothing_a_shift_or_the_least_squares_line():
    assert choose_update(AMOUNTS, amounts(lambda x: x)[2]) is None
    x, y, tally = amounts(lambda x: x + 20)
    shifted = RecalibrationStep(pytest.approx((y - x).mean()), lower=0.0)
    assert choose_update(AMOUNTS, tally).step == shifted
    x, y, tally = amounts(lambda x: 1.5 * x)
    step = choose_update(AMOUNTS, tally).step
    assert [step.slope, step.intercept] == pytest.approx(np.polyfit(x, y, 1))
    assert choose_update(AMOUNTS, amounts(lambda x: -x)[2]).step.slope == MIN_SLOPE


def objection(shifts, rows, seed=0):
    segments = {
        Series.of("site", str(n)): sample(lambda x, shift=shift: x + shift, size, 100 * seed + n)
        for n, (shift, size) in enumerate(zip(shifts, rows, strict=True))
    }
    update = choose_update(RISKS, Tally.sum(segments.values()))
    return describe_harmed_group(RISKS, segments, Recalibration(), Recalibration((update.step,)))


def test_drift_in_one_large_segment_does_not_move_many_small_ones():
    assert "outside site=0 (50% of the rows)" in objection([-1.2] + [0] * 30, [3000] + [100] * 30)


def test_shared_drift_meets_no_objection():
    assert not any(objection([-0.5] * 5, [600] * 5, seed) for seed in range(30))
    assert not objection([-1, -0.8], [50_000, 50_000])


def test_a_tiny_segment_does_not_hold_everyone_back():
    assert not objection([-1, 0], [30_000, 1000])
