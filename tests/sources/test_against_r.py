"""Real data through SQL and the store, against the values that R gives."""

import json

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.windows import window_of
from tests.engine.steps import read_without_judging
from tests.real_data import real_data
from tests.stats.test_against_r import BINARY, COVID, SAME_NAME, near


def stored(site, rows):
    """The metrics and counts that reading `rows` puts in the store, by window."""
    site.write("scores", rows[["id", "predicted_at", "prediction"]])
    site.write("results", rows[["id", "outcome"]])
    site.sql("CREATE UNIQUE INDEX results_id ON results (id)")
    site.set(predictions={"time": "predicted_at", "value": "prediction"})
    site.set(outcomes={"value": "outcome"}, reference=None)
    last = pd.Timestamp(rows.predicted_at.max()).date()
    site.set(until=window_of(last, site.monitor.window).end)
    read_without_judging(site)
    metrics = site.stored("metrics").set_index(["window_start", "metric"]).sort_index()
    return metrics, site.stored("tallies").set_index("window_start")


@pytest.mark.long
@pytest.mark.parametrize(
    ("database_url", "name"),
    [
        ("sqlite", "loans_overfit"),
        ("postgresql", "house_price_regression"),
        ("mariadb", "stroke_small"),
        pytest.param("mariadb", "flights_rare_large", marks=pytest.mark.slow),
        pytest.param("postgresql", "stroke_score_ties", marks=pytest.mark.slow),
        pytest.param("sqlite", "gusto_large", marks=pytest.mark.slow),
    ],
    indirect=["database_url"],
)
def test_case(db, name):
    rows, r = (
        pd.read_csv(real_data(f"{name}.csv")),
        json.loads(real_data(f"{name}.json").read_text()),
    )
    rows["id"] = rows.index
    rows["predicted_at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.id % 7, unit="D")
    values = {name: name for name in SAME_NAME}
    values |= {name: f"spline_{name}" for name in ("ici", "e50", "e90", "emax")}
    values |= {"hl_p": "hl_p_df_groups", "joint_intercept": "slope_intercept"}
    errors = {"citl": "citl_se", "slope": "slope_se", "auc": "auc_delong_se"}
    if name not in BINARY:
        db.set(kind="regression")
        values = {name: name for name in ("r2", "rmse", "mae", "mean_prediction", "mean_outcome")}
        values |= {"slope": "ols_slope", "joint_intercept": "ols_intercept"}
        values["bias"] = "bias_prediction_minus_outcome"
        errors = {"slope": "ols_slope_se_hc3", "joint_intercept": "ols_intercept_se_hc3"}
    metrics, counts = stored(db, rows)
    metrics = metrics.droplevel(0)
    assert list(counts.row_count) == [r["n"]]
    for column, names in (("value", values), ("se", errors)):
        for ours, theirs in names.items():
            assert metrics[column][ours] == near(r[theirs]), ours


@pytest.mark.slow
@pytest.mark.parametrize(
    ("database_url", "name"),
    [
        ("sqlite", "flights"),
        ("sqlite", "cardiac"),
        ("postgresql", "bank"),
        ("postgresql", "bikes"),
        ("mariadb", "stroke"),
        ("mariadb", "covid"),
    ],
    indirect=["database_url"],
)
def test_stream(db, name):
    cadence = "week" if name == "covid" else "month"
    periods = pd.read_csv(real_data(f"{name}_stream_{cadence}ly.csv"), index_col=0)
    rows = pd.read_csv(COVID if name == "covid" else real_data(f"{name}_stream.csv.gz"))
    db.set(window=cadence, kind="binary" if "events" in periods else "regression")
    metrics, counts = stored(db, rows)
    assert counts.row_count.sum() == periods.n.sum()
    for start, r in periods[periods.n > 0].iterrows():
        found, count = metrics.loc[pd.Timestamp(start)], counts.loc[pd.Timestamp(start)]
        found = found.rename({"joint_intercept": "slope_intercept"})
        ours = {**found.value, **found.se.add_suffix("_se"), "n": count.row_count}
        ours["n_predictions"] = count.row_count + count.missing_outcomes
        ours["events"], ours["expected_events"] = count.events, ours["n"] * ours["mean_prediction"]
        for column, value in r.items():
            is_equal = np.isnan(ours[column]) if np.isnan(value) else ours[column] == near(value)
            assert is_equal, (start, column, ours[column], value)
