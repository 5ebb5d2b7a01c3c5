"""Tests reject about 5% of calibrated samples, and intervals cover about 95%.

With 1,000 samples a rate of 5% has a standard error of 0.7%; the bounds are three of those.
`pytest -s` prints the rates.
"""

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import norm

from prefect_calibration import measure
from prefect_calibration.stats.logistic import fit_logistic
from tests.stats.samples import binary_sample, regression_sample

SAMPLES = 1000
NOMINAL = pytest.approx(0.05, abs=0.021)


@pytest.fixture(scope="module")
def calibrated():
    return [measure(*binary_sample(seed, 1000)) for seed in range(SAMPLES)]


@pytest.fixture(scope="module")
def regressions():
    return [measure(*regression_sample(seed, 600), kind="regression") for seed in range(SAMPLES)]


def rate(name, happened):
    share = np.mean(happened)
    print(f"\n{name}: {share:.1%}", end=" ")
    return share


def misses(panels, name, truth):
    estimates = [panel.metrics[name] for panel in panels]
    return rate(f"{name} misses", [not each.lower <= truth <= each.upper for each in estimates])


def rejections(panels, name):
    return rate(f"{name} < 0.05", [panel.metrics[name].value < 0.05 for panel in panels])


@pytest.mark.parametrize(
    "name", ["lrt_2df_p", "spiegelhalter_p", "hl_p", "hl_large_sample_p", "hl_equal_events_p"]
)
def test_size(calibrated, name):
    assert rejections(calibrated, name) == NOMINAL


def test_the_adjusted_test_is_cautious(calibrated):
    # The cubic spends four parameters, but the method takes only two degrees of freedom off.
    assert 0.01 < rejections(calibrated, "hl_adjusted_p") < 0.05


@pytest.mark.long
def test_size_on_the_rows_that_the_model_was_fitted_on():
    rejected = []
    for seed in range(600):
        outcome, risk = binary_sample(seed, 500, mean=-1)
        refitted = expit(
            fit_logistic(np.vander(logit(risk), 2), np.ones(500), outcome).linear_predictor
        )
        rejected.append(measure(outcome, refitted, fitted=True).metrics["hl_p"].value < 0.05)
    assert rate("fitted hl_p < 0.05", rejected) == pytest.approx(0.05, abs=0.027)


def test_binary_coverage(calibrated):
    risk = expit(norm.ppf((np.arange(100_000) + 0.5) / 100_000, -2, 1.2))
    truths = {
        "citl": 0,
        "slope": 1,
        "joint_intercept": 0,
        "oe_ratio": 1,
        "mean_outcome": risk.mean(),
        "brier": np.mean(risk * (1 - risk)),
        "log_loss": -np.mean(risk * np.log(risk) + (1 - risk) * np.log(1 - risk)),
        "auc": risk @ np.cumsum(1 - risk) / risk.sum() / (1 - risk).sum(),
    }
    missed = {name: misses(calibrated, name, truth) for name, truth in truths.items()}
    assert missed == dict.fromkeys(truths, NOMINAL)


@pytest.mark.parametrize("name", ["curve", "deciles"])
def test_bands_cover_the_diagonal(calibrated, name):
    tables = [panel.tables[name] for panel in calibrated]
    predicted, lower, upper = (
        np.array([table[key] for table in tables]) for key in ("predicted", "lower", "upper")
    )
    assert rate(f"{name} misses", (predicted < lower) | (upper < predicted)) == NOMINAL


def test_regression_coverage(regressions):
    outcome, prediction = regression_sample(SAMPLES, 2_000_000)
    error = prediction - outcome
    truths = {
        "slope": 0.9,
        "joint_intercept": 5,
        "bias": 1,
        "mean_outcome": 59,
        "mae": np.abs(error).mean(),
        "rmse": np.sqrt(np.mean(error**2)),
        "r2": 1 - np.mean(error**2) / outcome.var(),
    }
    missed = {name: misses(regressions, name, truth) for name, truth in truths.items()}
    assert missed == dict.fromkeys(truths, NOMINAL)
    tables = [panel.tables["deciles"] for panel in regressions]
    line = 5 + 0.9 * np.array([table["predicted"] for table in tables])
    lower, upper = (np.array([table[key] for table in tables]) for key in ("lower", "upper"))
    assert rate("regression deciles miss", (line < lower) | (upper < line)) == NOMINAL
