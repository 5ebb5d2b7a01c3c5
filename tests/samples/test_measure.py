"""What users pass to `measure`: the same result in any container, or a message with the cure."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import logit

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from tests.stats.samples import assert_same_metrics, binary_sample

pytestmark = pytest.mark.filterwarnings("error")

OUTCOME, RISK = binary_sample(0, 300)
CLEAN = measure(OUTCOME[10:], RISK[10:])


def labelled(event, other, missing=None):
    return [missing] * 10 + [event if value else other for value in OUTCOME[10:]]


def undefined(panel):
    return {name: each.reason for name, each in panel.metrics.items() if each.value is None}


@pytest.mark.parametrize(
    "outcome",
    [
        labelled(1, 0),
        labelled(True, False, np.nan),
        labelled("Yes", "no ", ""),
        labelled("t", "f"),
        labelled("Y", "N"),
        labelled("TRUE", "0.0", "NA"),
        labelled(Decimal(1), Decimal(0)),
        np.ma.masked_equal(labelled(1, 0, -9), -9),
        np.array(labelled(1, 0, np.nan))[:, None],
        pd.Series(labelled(1, 0), dtype="Int64"),
        pd.Series(labelled(True, False), dtype="boolean"),
        pd.Series(labelled("yes", "no"), dtype="category"),
        pd.Series(labelled("yes", "no"), dtype="string"),
        pa.chunked_array([pa.array(labelled("yes", "no")).dictionary_encode()]),
        pl.Series(labelled("yes", "no"), dtype=pl.Categorical),
        pl.Series(labelled(1, 0)),
        pl.Series(labelled(True, False)),
        pl.Series(labelled("yes", "no")),
    ],
)
def test_missing_outcomes_are_counted_and_left_out(outcome):
    panel = measure(outcome, RISK)
    assert (panel.rows, panel.missing_outcomes) == (290, 10)
    assert panel.metrics == CLEAN.metrics


@pytest.mark.parametrize("container", [list, tuple, pd.Series, pl.Series, lambda x: x.astype(str)])
def test_predictions_in_any_container(container):
    assert measure(OUTCOME[10:], container(RISK[10:])) == CLEAN


@pytest.mark.parametrize(("event", "other"), [("Died", "alive"), (2, 1), (1, 2), (1, -1)])
def test_other_labels_need_the_event(event, other):
    with pytest.raises(InputError, match="Set event"):
        measure(labelled(event, other), RISK)
    assert measure(labelled(event, other), RISK, event=str(event).lower()).metrics == CLEAN.metrics


def test_every_spelling_of_yes_or_no_is_one_label():
    risks = [0.1, 0.2, 0.3, 0.4]
    expected = measure([1, 0, 0, 1], risks)
    assert measure(["died", "no", "N", "Died"], risks, event="died") == expected
    assert measure(["y", "other", "other", "t"], risks, event=True) == expected


def test_zero_can_be_the_event():
    assert measure(labelled(0, 1), RISK, event=0).metrics == CLEAN.metrics


@pytest.mark.parametrize(("scale", "scores"), [("percent", RISK * 100), ("logit", logit(RISK))])
def test_other_scales_must_be_named(scale, scores):
    with pytest.raises(InputError, match=f"set scale to {scale}"):
        measure(OUTCOME, scores)
    assert_same_metrics(measure(OUTCOME[10:], scores[10:], scale=scale), CLEAN)


@pytest.mark.parametrize(
    ("outcome", "risk", "options", "message"),
    [
        ([0, 1], [0.1], {}, "2 values and y_pred has 1"),
        ([], [], {}, "no row has an outcome"),
        ([None], [0.1], {}, "no row has an outcome"),
        ([0, 1], [0.1, None], {}, "1 of 2 values are missing"),
        ([0, 1], [0.1, np.inf], {}, "infinite"),
        ([0, np.inf], [1, 2], {"kind": "regression"}, "y_true: 1 of 2"),
        ([0, 1], [0.1, "high"], {}, "1 of 2 values are not numbers.*first is in row 2"),
        ([0, 1], [-1, 999], {}, "from -1 to 999"),
        ([0, 1], [[0.9, 0.1], [0.2, 0.8]], {}, r"pass \[:, 1\]"),
        ([0, 1], pd.Series([[0.9, 0.1], [0.2, 0.8]]), {}, "nested"),
        ([0, 1, 9], [0.1, 0.2, 0.3], {}, "there are 3"),
        ([0.1, 0.2, 0.3], [0, 1, 0], {}, "swap"),
        (["died", "alive"], [0.1, 0.2], {"event": "dead"}, "not among"),
        ([0, 1], [0.1, 0.2], {"kind": "regresion"}, "Did you mean 'regression'"),
        ([0, 1], [0.1, 0.2], {"kind": "regression", "event": 1}, "does not apply"),
        ([0, 1], [0.1, 0.2], {"thresholds": [20]}, "Write 20% as 0.2"),
        (pd.Series([0, 1], index=[1, 0]), pd.Series([0.1, 0.2]), {}, "different orders"),
    ],
)
def test_refusals(outcome, risk, options, message):
    with pytest.raises(InputError, match=message):
        measure(outcome, risk, **options)


def test_zero_and_one_are_clipped_for_the_logit_only():
    outcome, risk = np.append(OUTCOME, [0, 1, 1]), np.append(RISK, [0, 1, 0])
    panel = measure(outcome, risk)
    assert (panel.clipped, undefined(panel)) == (3, {})
    assert panel.metrics["brier"].value == pytest.approx(np.mean((outcome - risk) ** 2), rel=1e-14)
    assert panel.tables["deciles"]["lowest"][0] == 0


@pytest.mark.parametrize(("scale", "score"), [("probability", 0.7), ("percent", 70.1)])
def test_single_precision_scores_on_a_threshold_are_flagged(scale, score):
    threshold = score if scale == "probability" else score / 100
    panel = measure([0, 1], np.float32([0.1, score]), thresholds=[threshold], scale=scale)
    assert panel.tables["thresholds"]["flagged"] == [1]


def test_one_class():
    panel = measure(np.zeros(300), RISK)
    reasons = undefined(panel)
    assert {"citl", "slope", "ici", "auc", "average_precision"} <= set(reasons)
    assert set(reasons.values()) == {"there are no events"}
    assert panel.metrics["brier"].value == pytest.approx(np.mean(RISK**2))
    assert panel.metrics["oe_ratio"].value == 0
    assert panel.metrics["oe_ratio"].upper == pytest.approx(3.68888 / RISK.sum(), rel=1e-5)
    assert panel.metrics["hl_p"].value < 1e-6


def test_perfect_separation():
    panel = measure(RISK > 0.3, RISK)
    assert "separate" in undefined(panel)["slope"]
    assert "separate" in undefined(panel)["ici"]
    assert "citl" not in undefined(panel)
    assert (panel.metrics["auc"].value, panel.metrics["auc"].lower) == (1, None)


def test_constant_prediction():
    panel = measure(OUTCOME, np.full(300, 0.1))
    assert undefined(panel)["slope"] == "the prediction is constant"
    assert panel.metrics["citl"].value == pytest.approx(logit(OUTCOME.mean()) - logit(0.1))
    assert (panel.metrics["auc"].value, panel.auc_band) == (0.5, "no better than chance")


@pytest.mark.parametrize(("values", "shape"), [(2, "straight line"), (3, "3 knots")])
def test_few_distinct_scores_get_a_simpler_curve_through_their_event_rates(values, shape):
    risk = np.resize([0.1, 0.25, 0.4][:values], 300)
    panel = measure(OUTCOME, risk)
    assert shape in " ".join(panel.notes)
    errors = [abs(OUTCOME[risk == value].mean() - value) for value in np.unique(risk)]
    assert panel.metrics["ici"].value == pytest.approx(np.mean(errors))


def test_constant_regression_columns():
    varied, constant = np.arange(50.0), np.full(50, 0.1)
    assert set(undefined(measure(varied, constant, kind="regression"))) == {
        "slope",
        "joint_intercept",
    }
    assert set(undefined(measure(constant, varied, kind="regression"))) == {"r2"}
    assert measure(varied, varied, kind="regression").metrics["r2"].value == 1


def test_nothing_heavy_is_loaded():
    script = """
import sys
import prefect_calibration.core.panel
assert not {"scipy", "pandas"} & set(sys.modules)
import prefect_calibration.sources.files
from prefect_calibration import measure
measure([0, 1, 0], [0.2, 0.3, 0.4])
heavy = {"prefect", "great_expectations", "sqlalchemy", "pandas", "scipy.stats"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
