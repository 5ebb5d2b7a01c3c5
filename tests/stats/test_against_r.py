"""Real predictions and outcomes, against the values that R gives."""

import json
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from prefect_calibration import measure
from tests.real_data import real_data

BINARY = ["flights_rare_large", "loans_overfit", "stroke_score_ties", "stroke_small", "gusto_large"]
COVID = files("prefect_calibration") / "demo" / "data" / "covid_stream.csv.gz"
STREAMS = ["covid", "bank", "cardiac", "flights", "stroke", "bikes"]
SAME_NAME = [
    *("mean_prediction", "mean_outcome", "oe_ratio", "citl", "slope", "hl_statistic", "brier"),
    *("lrt_2df_statistic", "lrt_2df_p", "log_loss", "spiegelhalter_z", "spiegelhalter_p"),
    *("auc", "average_precision"),
]


def near(expected, absolute=0.0):
    return pytest.approx(expected, rel=1e-6, abs=absolute)


def load(name):
    rows = pd.read_csv(real_data(f"{name}.csv"))
    return rows, json.loads(real_data(f"{name}.json").read_text())


@pytest.mark.parametrize("name", BINARY)
def test_binary_case(name):
    rows, r = load(name)
    panel = measure(rows.outcome, rows.prediction, thresholds=r["net_benefit_thresholds"])
    metrics = panel.metrics
    assert (panel.rows, panel.events) == (r["n"], r["events"])
    keys = {name: name for name in SAME_NAME}
    keys |= {name: f"spline_{name}" for name in ("ici", "e50", "e90", "emax")}
    keys |= {"hl_p": "hl_p_df_groups", "joint_intercept": "slope_intercept"}
    for ours, theirs in keys.items():
        assert metrics[ours].value == near(r[theirs]), ours
    assert metrics["hl_large_sample_p"].value == near(r["hl_large_sample_p"], 1e-13)
    assert metrics["citl"].se == near(r["citl_se"])
    assert metrics["slope"].se == near(r["slope_se"])
    assert metrics["joint_intercept"].se == near(r["slope_intercept_se"])
    assert metrics["auc"].se == near(r["auc_delong_se"])
    deciles, thresholds = panel.tables["deciles"], panel.tables["thresholds"]
    assert (deciles["rows"], deciles["events"]) == (r["hl_group_n"], r["hl_observed"])
    assert deciles["expected"] == near(r["hl_expected"])
    assert thresholds["net_benefit"] == near(r["net_benefit_model"])
    assert thresholds["treat_all"] == near(r["net_benefit_treat_all"])

    fitted = measure(rows.outcome, rows.prediction, fitted=True)
    assert fitted.metrics["hl_p"].value == near(r["hl_p_df_groups_minus_2"])


@pytest.mark.parametrize("name", BINARY)
def test_adjusted_risks_are_those_of_rs_cubic(name):
    rows, r = load(name)
    table = measure(rows.outcome, rows.prediction).tables["equal_events"]
    risks = expit(np.polyval(r["cubic_coefficients"][::-1], logit(np.sort(rows.prediction))))
    groups = np.split(risks, np.cumsum(table["rows"])[:-1])
    assert table["adjusted"] == near([group.sum() for group in groups])


def test_regression_case():
    rows, r = load("house_price_regression")
    panel = measure(rows.outcome, rows.prediction, kind="regression")
    assert (panel.rows, panel.events) == (r["n"], None)
    for name in ("r2", "rmse", "mae", "mean_prediction", "mean_outcome"):
        assert panel.metrics[name].value == near(r[name])
    assert panel.metrics["bias"].value == near(r["bias_prediction_minus_outcome"])
    for ours, theirs in (("slope", "ols_slope"), ("joint_intercept", "ols_intercept")):
        assert panel.metrics[ours].value == near(r[theirs])
        assert panel.metrics[ours].se == near(r[f"{theirs}_se_hc3"])
    deciles = panel.tables["deciles"]
    assert deciles["rows"] == r["decile_n"]
    assert deciles["predicted"] == near(r["decile_mean_prediction"])
    assert deciles["observed"] == near(r["decile_mean_outcome"])


@pytest.mark.long
@pytest.mark.parametrize("name", STREAMS)
def test_stream_periods(name):
    cadence = "weekly" if name == "covid" else "monthly"
    periods = pd.read_csv(real_data(f"{name}_stream_{cadence}.csv"), index_col=0)
    path = COVID if name == "covid" else real_data(f"{name}_stream.csv.gz")
    rows = pd.read_csv(path, usecols=["predicted_at", "prediction", "outcome"])
    if cadence == "weekly":
        period = pd.to_datetime(rows.predicted_at).dt.to_period("W").dt.start_time.astype(str)
    else:
        period = rows.predicted_at.str[:7]
    samples = dict(list(rows.groupby(period)))
    assert set(samples) == set(periods.index[periods.n > 0])
    for key, sample in samples.items():
        r = periods.loc[key]
        kind = "binary" if "events" in r else "regression"
        panel = measure(sample.outcome, sample.prediction, kind=kind)
        ours = {"n": panel.rows, "n_predictions": panel.rows + panel.missing_outcomes}
        ours["events"] = panel.events
        ours["expected_events"] = panel.rows * panel.metrics["mean_prediction"].value
        for metric, estimate in panel.metrics.items():
            column = metric.replace("joint_", "slope_")
            ours |= {column: estimate.value, f"{column}_se": estimate.se}
        for column, value in r.items():
            assert ours[column] == (None if np.isnan(value) else near(value)), (key, column)
