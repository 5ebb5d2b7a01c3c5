"""The weighted and censored cases, and R's values for them."""

import json

import pandas as pd
import pytest

from tests.real_data import real_data

CENSORED = ["aircraft_survival", "aircraft_competing"]
R_NAMES = {"citl": "citl", "slope": "slope", "joint_intercept": "slope_intercept"}


def case(name):
    reference = json.loads(real_data(f"{name}.json").read_text())
    return pd.read_csv(real_data(f"{name}.csv")), reference


def assert_matches(panel, values, errors):
    assert {name: panel.metrics[name].value for name in values} == pytest.approx(values, rel=1e-6)
    assert {name: panel.metrics[name].se for name in errors} == pytest.approx(errors, rel=0.02)


def assert_weighted_as_r(panel, r):
    names = {**R_NAMES, "oe_ratio": "oe_ratio", "brier": "brier", "auc": "auc"}
    values = {name: r[theirs] for name, theirs in names.items()}
    values |= {name: r[name] for name in ("mean_prediction", "mean_outcome", "log_loss")}
    assert_matches(panel, values, {name: r[f"{theirs}_se"] for name, theirs in names.items()})
    assert (panel.rows, panel.events) == (r["n"], r["events"])


def assert_censored_as_r(panel, r):
    weighted, names = r["ipcw_horizon_inclusive"], {**R_NAMES, "brier": "brier", "auc": "auc"}
    values = {name: weighted[theirs] for name, theirs in names.items()}
    values |= {name: r[name] for name in ("mean_prediction", "oe_ratio")}
    errors = {name: weighted[f"{theirs}_se"] for name, theirs in names.items()}
    errors |= {"mean_outcome": r["observed_risk_se"], "oe_ratio": r["log_oe_se"] * r["oe_ratio"]}
    assert_matches(panel, values | {"mean_outcome": r["observed_risk"]}, errors)
    assert (panel.rows, panel.events) == (r["n"], r["events_by_horizon"])
    deciles = panel.tables["deciles"]
    assert deciles["rows"] == r["decile_n"]
    assert deciles["observed"] == pytest.approx(r["decile_observed_risk"], rel=1e-6)
    assert deciles["predicted"] == pytest.approx(r["decile_mean_prediction"], rel=1e-6)
