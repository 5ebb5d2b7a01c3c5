"""The weighted and censored cases, and R's values for them."""

import json

import numpy as np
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


def followed(size, *, seed, horizon=30, lost=0.43, competing=0.15, by_score=0.0, shift=0.0):
    """People whose `risk` is right but for `shift`, with the day and `status` of their leaving:
    0 for lost or still there, 1 for the event, 2 for a competing one. `lost` is a hazard."""
    random = np.random.default_rng(seed)
    logit = random.normal(-1.8, 1.1, size)
    chance, draw = 1 / (1 + np.exp(-logit - shift)), random.random(size)
    status = np.where(draw < chance, 1, np.where(draw > 1 - competing * (1 - chance), 2, 0))
    day = np.where(status > 0, random.integers(1, horizon + 1, size), 2 * horizon)
    hazard = lost * np.exp(by_score * (logit + 1.8) / 1.1) / horizon
    left = np.floor(random.exponential(1 / hazard))
    return pd.DataFrame(
        {
            "risk": 1 / (1 + np.exp(-logit)),
            "time": np.minimum(day, left),
            "status": np.where(day <= left, status, 0),
        }
    )
