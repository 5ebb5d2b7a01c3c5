import re
from dataclasses import replace
from datetime import date, timedelta

import pandas as pd
import pytest
from click.testing import CliRunner

from prefect_calibration import Monitor, Store
from prefect_calibration.cli import main
from prefect_calibration.core.windows import Window
from tests.real_data import real_data
from tests.site import run

# The demo runs its monitors as flows, on a temporary server.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a demo")
    result = CliRunner().invoke(main, ["demo", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder, result.stdout


def test_covid_weeks_equal_r(demo):
    expected = pd.read_csv(real_data("covid_stream_weekly.csv"))
    results = Store(demo[0] / "covid-test.yml").history()
    assert [str(result.verdict.window.start) for result in results] == list(expected.week)
    for result, week in zip(results, expected.itertuples(), strict=True):
        citl, slope = result.panel.metrics["citl"], result.panel.metrics["slope"]
        assert (result.panel.rows, result.panel.events) == (week.n, week.events)
        assert [citl.value, citl.se, slope.value, slope.se] == pytest.approx(
            [week.citl, week.citl_se, week.slope, week.slope_se], abs=1e-6
        )


def test_covid_opens_one_incident_by_june(demo):
    (incident,) = Store(demo[0] / "covid-test.yml").incidents()
    assert (incident.kind, incident.closed) == ("drift", None)
    assert incident.opened <= date(2020, 6, 1)
    assert "overstates risk" in incident.summary


def test_covid_is_not_taken_for_treatment(demo):
    store = Store(demo[0] / "covid-test.yml")
    assert not any("overstated_above" in each.verdict.details for each in store.history())
    assert store.recalibrations().candidate


def test_covid_week_by_week_ends_in_the_same_verdicts(demo):

    at_once = Monitor.from_file(demo[0] / "covid-test.yml")
    weekly = at_once.model_copy(update={"name": "weekly", "report": None})
    for weeks in range(14):
        run(weekly, as_of=date(2020, 3, 16) + timedelta(weeks=weeks))
    verdicts = [[result.verdict for result in Store(m).history()] for m in (weekly, at_once)]
    assert verdicts[0] == verdicts[1]
    # Only runs that were made at the time see the days that were not yet mature.
    found = [
        [replace(i, id="", found_at=None) for i in Store(m).incidents() if not i.is_recent]
        for m in (weekly, at_once)
    ]
    assert found[0] == found[1]


def test_the_report_describes_features_now_and_in_the_reference(demo):
    store = Store(demo[0] / "covid-test.yml")
    before = {each.feature: each.difference for each in store.features(store.status().reference)}
    page = (demo[0] / "covid-test.html").read_text("utf-8")
    (row,) = [row for row in re.findall(r"<tr.*?</tr>", page, re.S) if ">age</td>" in row]
    assert re.sub("<.*?>", " ", row).split()[-1] == f"{before['age']:.2f}"


def test_the_report_says_that_recalibration_cannot_mend_poor_ranking(demo):
    page = (demo[0] / "covid-test.html").read_text("utf-8")
    assert "not clearly better than chance (AUC 0.53, 95% interval 0.50 to 0.57)" in page
    assert "a recalibration cannot repair that" in page


def test_the_report_says_in_which_animals_the_risks_go_wrong(demo):
    store = Store(demo[0] / "kangaroo-rat.yml")
    (incident,) = store.incidents()
    assert incident.since.year in (1996, 1997)
    for year in range(1997, 2003):
        metrics = store.pooled(Window(date(year, 1, 1), date(year + 1, 1, 1))).metrics
        assert metrics["auc"].value > 0.95
        assert metrics["oe_ratio"].value < 0.9
    cause = incident.details["cause"]
    assert (cause["column"], cause["broken_input"]) == ("weight_g", False)
    page = (demo[0] / "kangaroo-rat.html").read_text("utf-8")
    assert cause["text"] in page
    assert "By weight_g, the reference" in page


def test_its_suite_is_what_the_command_writes(demo, tmp_path):
    words = ["suite", str(demo[0] / "covid-test.yml"), "-o", str(tmp_path / "suite.json")]
    assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
    assert (tmp_path / "suite.json").read_text() == (demo[0] / "covid-test.suite.json").read_text()


def test_noisy_flights_open_no_incident(demo):
    store = Store(demo[0] / "flight-late.yml")
    assert len(store.history("all")) == 51
    assert store.reference()["all"].metrics["auc"].value == pytest.approx(0.9, abs=0.02)
    assert [incident for incident in store.incidents() if incident.segment == "all"] == []


def test_the_regression_is_judged(demo):
    latest = Store(demo[0] / "flight-minutes.yml").status().latest[0]
    assert latest.verdict.status in ("ok", "inconclusive", "watch", "drift")
    assert latest.panel.metrics["r2"].value > 0.7


def test_it_ends_with_the_way_to_ones_own_data_and_to_its_site(demo):
    index = demo[0] / "site" / "index.html"
    assert "prefect-calibration init SOURCE" in demo[1].splitlines()[-1]
    assert f": {index}\n" in demo[1]
    assert len(demo[1].splitlines()) <= 24
    assert 'href="covid-test.html"' in index.read_text("utf-8")
