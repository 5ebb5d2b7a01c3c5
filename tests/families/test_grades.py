import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from prefect_calibration import measure
from prefect_calibration.assessment.privacy import protect
from prefect_calibration.cli import main
from prefect_calibration.core.windows import ALL_TIME
from prefect_calibration.errors import InputError
from prefect_calibration.report.grades import back_test_sections
from prefect_calibration.report.inline_charts import Axis
from prefect_calibration.report.timeline import plot_metric
from tests.real_data import real_data
from tests.report.pages import report_of
from tests.site import START, stream

LOANS = real_data("loans_grades.csv")
R = json.loads(real_data("loans_grades.json").read_text())


def assert_as_in_r(whole, grades):
    assert list(grades) == [f"grade={each['grade']}" for each in R["grades"]]
    for ours, r in zip([whole, *grades.values()], [R["portfolio"], *R["grades"]], strict=True):
        assert (ours["rows"], ours["events"]) == (r["n"], r["defaults"])
        for name in ("jeffreys_p", "binomial_p"):
            assert ours["metrics"][name]["value"] == pytest.approx(r[name], abs=1e-9)
    assert all(each["metrics"]["auc"]["value"] is None for each in grades.values())
    assert whole["metrics"]["gini"]["value"] == pytest.approx(2 * R["auc_of_grades"] - 1, abs=1e-9)


def test_measure_matches_r(tmp_path):
    words = ["measure", str(LOANS), "--segment", "grade"]
    panel = json.loads(CliRunner().invoke(main, [*words, "--json"]).stdout)
    assert_as_in_r(panel, panel["segments"])
    shown = CliRunner().invoke(main, [*words, "--report", str(tmp_path / "r.html")]).stdout
    (row,) = (line.split() for line in shown.splitlines() if "grade=C5" in line)
    assert row == ["grade=C5", "322", "36", "6.3%", "11.2%", "0.000497", "0.000696", "-"]
    assert "0.000497" in (tmp_path / "r.html").read_text()


def test_sql_matches_r(any_site):
    frame = pd.read_csv(LOANS).rename(columns={"prediction": "risk", "outcome": "died"})
    any_site.load(frame.assign(id=frame.index, at=pd.Timestamp(START)))
    any_site.set(segments="grade", reference=None)
    any_site.run()
    whole, *grades = (each.to_dict() for each in any_site.store.history())
    assert_as_in_r(whole, {each["segment"]: each for each in grades})


@pytest.mark.parametrize("values", [25, 26])
def test_a_score_with_few_values_has_a_row_for_each(values):
    frame = pd.read_csv(LOANS)
    frame = frame[frame.grade <= R["grades"][values - 1]["grade"]]
    table = measure(frame.outcome, frame.prediction).tables.get("scores", {})
    wanted = [each["jeffreys_p"] for each in R["grades"][:25]] if values == 25 else []
    assert table.get("jeffreys_p", []) == pytest.approx(wanted, abs=1e-9)


def test_near_scores_stay_apart_in_the_store_and_its_report(site):
    frame = stream(6, 600)
    site.load(
        frame.assign(risk=np.select([frame.risk < 0.1, frame.risk < 0.2], [0.1, 0.10001], 0.3))
    )
    site.set(report="r.html", segments="site", decision_thresholds=[])
    site.run()
    page = (site.folder / "r.html").read_text()
    assert all(text in page for text in ("By score", "0.10001", "By site", "Jeffreys p"))


def test_segments_come_in_natural_order_with_only_the_rows_that_are_used():
    grade = pd.Series([10, 9, None, 2, 2], name="grade")
    panel = measure([0, 1, 0, None, 1], [0.1, 0.2, 0.3, 0.4, 0.5], segment=grade)
    rows = {name: each.rows for name, each in panel.segments.items()}
    assert list(rows.items()) == [(f"grade={x}", 1) for x in (2, 9, 10, "(missing)")]


def test_too_many_segments_are_refused():
    with pytest.raises(InputError, match="more than 200 values"):
        measure([0, 1] * 150, [0.5] * 300, segment=[f"ward {i}" for i in range(300)])


def test_the_report_withholds_small_grades_and_few_defaults():
    frame = pd.read_csv(LOANS)
    panel = measure(frame.outcome, frame.prediction, segment=frame.grade)
    (section,) = back_test_sections(protect(panel))
    rows = {row[0]: list(row[1:]) for row in section.blocks[0].rows}
    assert rows["grade=A1"] == ["Green", "480", "-", "1.2%", "-", "-", "-"]
    assert list(rows) == [f"grade={each['grade']}" for each in R["grades"] if each["n"] >= 10]


def test_the_worst_grade_is_not_the_one_withheld_to_hide_the_best():
    grades = {"A": (1600, 7, 0.003), "B": (2400, 20, 0.008), "C": (600, 67, 0.12)}
    rows = [(k < events, pd, g) for g, (n, events, pd) in grades.items() for k in range(n)]
    outcome, prediction, grade = map(list, zip(*rows, strict=True))
    (section,) = back_test_sections(protect(measure(outcome, prediction, segment=grade)))
    for table in section.blocks:
        assert [row[3] for row in table.rows] == ["-", "-", "67"]


def test_a_report_on_grades_without_a_reference(site):
    frame = stream(6, 1200)
    is_good = frame.site == "north"
    risk = np.where(is_good, 0.06, 0.15)
    died = np.random.default_rng(0).random(len(frame)) < risk
    site.load(frame.assign(risk=risk, died=died.astype(int)))
    site.set(segments="site", reference="perfect", decision_thresholds=[0.1, 0.2, 0.3])
    site.run()
    text = report_of(site).text
    assert "Flagged at a risk of 10% or more" in text
    assert "Flagged at a risk of 20%" not in text
    assert "Nobody is flagged at a risk of 20% or more." in text
    auc = site.store.pooled(ALL_TIME, "site=north").metrics["auc"]
    assert (auc.value, auc.reason) == (None, "the score does not vary")
    ax = plot_metric(site.store.history("all"), "citl", ax=Figure().add_subplot())
    (band,) = (each.get_data() for each in ax.patches if each.get_label() == "Tolerance")
    assert (set(band.baseline), set(band.values)) == ({-0.2}, {0.2})


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_an_axis_for_equal_shares_is_readable(share):
    assert [label for _, label in Axis.covering([share] * 3, True).ticks] == ["0%", "50%", "100%"]


def test_a_grade_has_one_p_value_by_segment_and_by_score_when_accounts_repeat(site):
    random = np.random.default_rng(0)
    accounts = pd.DataFrame({"person": np.arange(900), "risk": np.resize([0.05, 0.1, 0.2], 900)})
    accounts["died"] = (random.random(900) < 1.25 * accounts.risk).astype(int)
    days = [accounts.assign(at=pd.Timestamp(START) + pd.Timedelta(days=day)) for day in range(7)]
    frame = pd.concat(days, ignore_index=True)
    site.load(frame.assign(id=frame.index, grade=frame.risk.astype(str)))
    site.set(predictions={"person": "person"}, segments=["grade"], reference="perfect")
    site.run()
    overall, *grades = site.store.status().latest
    by_score = site.store.pooled(ALL_TIME).tables["scores"]["jeffreys_p"]
    assert by_score == pytest.approx([g.panel.metrics["jeffreys_p"].value for g in grades], rel=0.1)
    once = measure(accounts.died, accounts.risk).tables["scores"]["jeffreys_p"]
    assert by_score == pytest.approx(once, abs=0.02)
    assert overall.panel.rows == 6300


@pytest.mark.long
def test_a_fault_in_one_grade_is_named(site):
    frame, random = stream(8, 3000), np.random.default_rng(1)
    frame["risk"] = random.choice([0.02, 0.05, 0.1, 0.2, 0.4], len(frame))
    is_faulty = (frame.risk == 0.1) & (frame.id > 15_000)
    frame["died"] = (random.random(len(frame)) < np.where(is_faulty, 0.35, frame.risk)).astype(int)
    site.load(frame)
    site.set(segments=["site"], recalibration={"propose": "manual"})
    site.run()
    cause = next(each for each in site.store.incidents() if each.segment == "all").evidence.cause
    assert (cause.column, cause.values, cause.broken_input) == ("risk", "0.1", False)
    assert "rows where risk is 0.1" in report_of(site).text
