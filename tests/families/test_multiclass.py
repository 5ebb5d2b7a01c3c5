import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from prefect_calibration import measure
from prefect_calibration.cli import main
from prefect_calibration.errors import InputError
from tests.real_data import real_data

JOBS = real_data("jobs_multiclass.csv")
R = json.loads(real_data("jobs_multiclass.json").read_text())


def assert_as_in_r(whole, classes):
    assert (whole["rows"], list(classes)) == (R["n"], R["classes"])
    for name in ("brier", "log_loss"):
        assert whole["metrics"][name]["value"] == pytest.approx(R[name], abs=1e-8)
        assert whole["metrics"][name]["se"] == pytest.approx(R[f"{name}_se"], rel=1e-6)
    assert whole["metrics"]["auc"]["value"] == pytest.approx(R["auc_macro"], abs=1e-8)
    theirs = {"joint_intercept": "slope_intercept"}
    for label, r in R["per_class"].items():
        assert classes[label]["events"] == r["events"]
        for name in ("oe_ratio", "citl", "slope", "joint_intercept", "auc", "brier"):
            ours, key = classes[label]["metrics"][name], theirs.get(name, name)
            assert ours["value"] == pytest.approx(r[key], abs=1e-7)
            if se := r.get(f"{key}_se") or r.get(f"{key}_delong_se"):
                assert ours["se"] == pytest.approx(se, rel=1e-5)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_measure_matches_r(tmp_path, suffix):
    getattr(pd.read_csv(JOBS), f"to_{suffix}")(file := tmp_path / f"jobs.{suffix}", index=False)
    words = ["measure", str(file), "--kind", "multiclass", "--prediction", "p_*"]
    panel = json.loads(CliRunner().invoke(main, [*words, "--json"]).stdout)
    assert_as_in_r(panel, panel["classes"])


def test_the_terminal_and_the_report_show_each_class(tmp_path):
    words = ["measure", str(JOBS), "--kind", "multiclass", "--prediction", "p_*", "--report"]
    shown = CliRunner().invoke(main, [*words, str(tmp_path / "r.html")]).stdout
    assert "L 3,031 168 6.5% 5.5% 0.85 -0.21 1.67 0.95" in " ".join(shown.split())
    page = (tmp_path / "r.html").read_text()
    assert "For the class L: " in page
    assert "Each class against the rest" in page


def test_python_takes_frames_dictionaries_and_arrays():
    frame, names = pd.read_csv(JOBS), sorted(R["classes"])
    risks = frame[[f"p_{name}" for name in names]]
    places = frame.outcome.map(names.index)
    for outcomes, given in (
        (frame.outcome, risks),
        (frame.outcome, {name: frame[f"p_{name}"] for name in names}),
        (frame.outcome, risks.to_numpy()),
        (places, risks.to_numpy().tolist()),
        (places + 9, risks.to_numpy()),
    ):
        panel = measure(outcomes, given, kind="multiclass")
        assert panel.metrics["log_loss"].value == pytest.approx(R["log_loss"])
    percent = measure(frame.outcome, 100 * risks, kind="multiclass", scale="percent")
    assert percent.metrics["brier"].value == pytest.approx(R["brier"])


def test_the_likeliest_class_is_measured_as_a_risk_of_being_right():
    frame = pd.read_csv(JOBS)
    risks = frame.filter(like="p_")
    right = risks.idxmax(axis=1) == "p_" + frame.outcome
    ours = measure(frame.outcome, risks, kind="multiclass", segment=frame.index % 2)
    plain = measure(right, risks.max(axis=1))
    for name in ("mean_prediction", "mean_outcome", "citl", "slope"):
        assert ours.metrics[name].value == pytest.approx(plain.metrics[name].value)
    assert [each.rows for each in ours.segments.values()] == [1516, 1515]


ROWS = {"a": [0.2, 0.5, 0.1], "b": [0.3, 0.3, 0.8], "c": [0.5, 0.2, 0.1]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y_pred": {**ROWS, "c": [0.5, 0.4, 0.1]}}, "sum to 1.*The first is in row 2"),
        ({"y_pred": {**ROWS, "c": [0.5, None, 0.1]}}, "lack a class's risk"),
        ({"y_true": ["a", "b", "d"]}, r"not a class that has a column of risks \(a, b, c\)"),
        ({"y_pred": [0.1, 0.2, 0.3]}, "a column of risks for each class"),
        ({"y_pred": np.eye(3)}, "predicted classes, not risks"),
        ({"y_pred": np.full((3, 4), 0.25)}, "Say which is which"),
        ({"y_pred": {i: [1 / 21] * 3 for i in range(21)}}, "2 to 20 classes, not 21"),
        ({"y_pred": {"a": [0.5] * 3, "A": [0.5] * 3}}, "a label of its own"),
        ({"y_pred": {**ROWS, "c": [0.5]}}, "must pair up"),
        ({"weight": [1, 2, 3]}, "weight does not apply to a multiclass"),
        ({"event": "a"}, "event does not apply"),
        ({"scale": "logit"}, "scale 'logit' does not apply"),
        ({"thresholds": [0.5]}, "thresholds does not apply"),
    ],
)
def test_bad_input_gets_its_cause(given, message):
    with pytest.raises(InputError, match=message):
        measure(**{"y_true": ["a", "b", "c"], "y_pred": ROWS, "kind": "multiclass", **given})


def test_a_class_that_never_came_true_gives_reasons():
    panel = measure(["a", "b", "b"], ROWS, kind="multiclass")
    assert panel.metrics["auc"].reason
    assert panel.classes["c"].events == 0
    json.dumps(panel.to_dict(), allow_nan=False)
    assert "withheld" in panel._repr_html_() or "fewer than ten" in panel._repr_html_()
