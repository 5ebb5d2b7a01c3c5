import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from prefect_calibration import measure
from prefect_calibration.cli.measure import measure as command
from prefect_calibration.report.one_sample import sample_page, summarise
from tests.real_data import real_data
from tests.report.pages import Report


@pytest.mark.parametrize(
    ("name", "kind", "charts", "finding"),
    [
        ("loans_overfit", "binary", 6, "are too extreme: the slope is 0.64"),
        ("house_price_regression", "regression", 2, "Actual against predicted"),
    ],
)
def test_the_command_writes_a_report_beside_its_json(tmp_path, name, kind, charts, finding):
    path = tmp_path / "a.html"
    words = [real_data(f"{name}.csv"), "--kind", kind, "--json", "--report", path]
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    report = Report(path.read_text(encoding="utf-8"))
    slope = report.table("Metrics").set_index("Metric").Value["Calibration slope"]
    assert slope == f"{json.loads(result.stdout)['metrics']['slope']['value']:#.3g}"
    assert len(report.all("svg")) == charts
    assert finding in report.text


@pytest.mark.parametrize(
    ("rows", "shift", "status", "words"),
    [
        (20_000, -0.5, "miscalibrated", "overstates risk"),
        (200_000, 0.08, "watch", "understates risk"),
        (100, 0, "too_few_events", "On average"),
    ],
)
def test_the_verdict(rows, shift, status, words):
    random = np.random.default_rng(0)
    logit = random.normal(-2, 1, rows)
    summary = summarise(measure(random.logistic(size=rows) < logit + shift, 1 / (1 + np.e**-logit)))
    assert summary.status == status
    assert words in summary.reasons[0]


@pytest.mark.parametrize(
    ("shift", "slope", "status", "words"),
    [
        (2, 1, "miscalibrated", "understates the outcome"),
        (149.5, 0, "miscalibrated", "too extreme: the slope is 0.00"),
        (0, 1, "ok", "Neither"),
    ],
)
def test_a_fault_without_any_scatter_is_still_a_fault(shift, slope, status, words):
    predictions = np.arange(300.0)
    summary = summarise(measure(shift + slope * predictions, predictions, kind="regression"))
    assert summary.status == status
    assert words in " ".join(summary.reasons)


def test_a_slope_that_is_undefined_is_not_vouched_for():
    summary = summarise(measure([0, 1] * 150, [0.5] * 300))
    assert summary.reasons[1].startswith("That is no further off than chance explains. The slope c")


def test_a_calibrated_model_is_seldom_faulted():
    random = np.random.default_rng(0)
    risks = random.beta(2, 6, (200, 600))
    statuses = [summarise(measure(random.random(600) < risk, risk)).status for risk in risks]
    # 5% is 10 of 200, and chance takes that to 17 about once in a hundred seeds.
    assert statuses.count("ok") + statuses.count("inconclusive") >= 183
    assert statuses.count("ok") > statuses.count("inconclusive")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("outcomes", "predictions", "kind"),
    [
        ([0, 1], [0.2, 0.6], "binary"),
        ([0] * 30, np.linspace(0, 0.3, 30), "binary"),
        ([0, 1] * 15, [0.5] * 30, "binary"),
        ([0] * 15 + [1] * 15, [0] * 15 + [0.99] * 15, "binary"),
        ([1, 2, 3], [1, 2, 4], "regression"),
        ([7] * 600, [7] * 600, "regression"),
    ],
)
def test_degenerate_samples_still_get_a_report(outcomes, predictions, kind):
    text = Report(sample_page(measure(outcomes, predictions, kind=kind), "a").html()).text
    assert not {"nan", "nan%", "inf", "None"} & set(text.split())
    assert "undefined" in text or "withheld, because" in text


@pytest.mark.long
def test_a_notebook_loads_matplotlib_only_to_display():
    code = """
import sys
from prefect_calibration import measure
panel = measure([0, 0, 1, 0, 1] * 20, [0.1, 0.3, 0.4, 0.5, 0.7] * 20)
assert "matplotlib" not in sys.modules
sys.stdout.buffer.write(panel._repr_html_().encode())
assert not {"prefect", "sqlalchemy", "great_expectations", "matplotlib.pyplot"} & set(sys.modules)
"""
    shown = Report(subprocess.check_output([sys.executable, "-c", code]).decode())
    assert (len(shown.all("svg")), shown.all("style")) == (2, [])
    assert shown.table("Metrics").set_index("Metric").Value["AUC"] == "0.833"


def test_a_large_bias_matters_however_large_the_errors_are():
    random = np.random.default_rng(0)
    predicted = random.gamma(2, 100, 40_000)
    claims = np.where(random.random(40_000) < 0.05, predicted * 20 * 1.5, 0)
    assert summarise(measure(claims, predicted, kind="regression")).status == "miscalibrated"
