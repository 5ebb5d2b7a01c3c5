import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.assessment.monitor import assess
from prefect_calibration.core.evidence import LimitEvidence
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.report import gather_report_data
from prefect_calibration.report.file import save
from prefect_calibration.report.summary import summarise
from tests.recalibration.sites import drifting, load
from tests.report.pages import NAMES, Report, report_of
from tests.site import shift, stream, week


@pytest.fixture(scope="module")
def report(eventful_site):
    return report_of(eventful_site)


def record_of(site):
    return gather_report_data(site.store, site.store.status())


@pytest.mark.long
def test_sections_come_in_order(report):
    assert [section["id"] for section in report.all("section")] == [
        *("verdict", "time", "incidents", "calibration", "ranking", "segments", "fairness"),
        *("back-test", "recalibration", "quality"),
    ]


def test_every_chart_has_a_caption_and_a_text_alternative(report):
    assert len(report.all("svg")) == len(report.all("figcaption")) == 18
    assert all(len(chart["aria-label"]) > 30 for chart in report.all("svg"))


def test_nothing_points_outside_the_file(report):
    attributes = [pair for _, given in report.elements for pair in given.items()]
    targets = {value for name, value in attributes if name.endswith(("href", "src"))}
    ids = [value for name, value in attributes if name == "id"]
    assert len(ids) == len(set(ids))
    assert targets - {f"#{name}" for name in ids} == {"data:,"}
    assert "sqlite:" not in report.html


def test_users_text_stays_text(report):
    assert not report.all("script")
    assert all(f"site={name}" in report.text for name in NAMES)
    assert ">ward = $x$ 集中 &lt;b&gt;</text>" in report.html


def test_small_groups_are_withheld(report):
    assert "rare disease" not in report.html
    assert "Not shown: 1 segment of fewer than 10 people" in report.text


def test_the_usable_share_gives_no_small_count_away(site):
    data = stream(2, 500)
    site.load(data.assign(died=data.died.mask(data.index < 3)))
    site.run()
    checks = report_of(site).table("Predictions, and what the checks found")
    assert checks[["In all", "Share"]][:2].to_numpy().tolist() == [["997", ""], ["<10", ""]]


def test_windows_that_could_not_be_judged_say_why(report):
    faults = report.table("Windows that could not be judged")
    assert "12 of 14 weeks passed the checks. 1 failed. 1 had no data." in report.text
    assert list(faults.When) == ["25 Mar to 31 Mar 2024", "29 Jan to 4 Feb 2024"]
    assert "750 of 1,500 predictions (50%) have no outcome" in faults.iloc[0, 2]


def test_a_live_recalibration_is_named_and_its_evidence_shown(report, eventful_site):
    assert "Assuming that recalibration 1 is served: " in report.text
    evidence = eventful_site.store.recalibrations()[1].evidence
    shown = report.table("Before and after").set_index("Metric").loc["Calibration-in-the-large"]
    stored = [panel.metrics["citl"].value for panel in (evidence.before, evidence.after)]
    assert list(map(float, shown)) == pytest.approx(stored, rel=0.01)
    now = report.table("Metrics").set_index("Metric").Now
    assert abs(float(now["Calibration-in-the-large"])) < 0.2 < -stored[0]


@pytest.mark.long
def test_the_advice_knows_where_recalibration_stands(site):
    load(site, drifting(10))
    site.set(recalibration={"logged": "raw"}, decision_thresholds=[0.05, 0.2])

    def advice():
        return summarise(record_of(site)).advice[-1:]

    site.run(as_of=week(7))
    site.command("recalibration", "propose", "CONFIG")
    assert advice() == ["Wait for recalibration 1, which is on trial."]
    site.run()
    status = site.store.status()
    status.recalibrations[1].evidence.thresholds[0]["net_benefit_after"] = 0
    with site.store.open() as stored:
        assessment = assess(stored, status.latest, status.open_incidents, status.recalibrations)
    assert assessment.advice[-1].endswith("lowered net benefit at a threshold of 5%.")
    site.command("recalibration", "approve", "CONFIG", "--from", "2024-03-06")
    (step,) = advice()
    assert step.startswith("Make sure that recalibration 1 is served from 6 Mar 2024.")
    assert "from before and after a change of recalibration, on 6 Mar" in report_of(site).text


def test_a_model_that_cannot_rank_is_not_told_to_recalibrate(site):
    data = stream(7, 1500, truth=shift(-1, 5))
    data["died"] = data.groupby(data.id // 1500).died.transform(
        np.random.default_rng(0).permutation
    )
    site.load(data)
    site.set(recalibration={"propose": "manual"})
    site.run()
    summary = summarise(record_of(site))
    assert summary.status == "drift"
    assert not any("recalibrate" in step for step in summary.advice)
    assert "not clearly better than chance (AUC 0." in summary.advice[-1]


def test_an_incident_about_few_people_is_withheld(site):
    frame = stream(6)
    site.load(frame.assign(site=frame.site.where(frame.id < len(frame) - 2, "tiny")))
    site.set(segments=["site"])
    site.run()
    evidence = LimitEvidence(indicator="limit:auc")
    reasons = ["2 of 3 died."]
    incident = Incident(
        "drift", "site=tiny", "limit:auc", week(5), week(5), reasons, evidence, id="a"
    )
    with Job(site.monitor) as job, job.writing() as stored:
        stored.verdicts.save_incidents([incident])
    summary = summarise(record_of(site))
    assert "fewer than 10 people" in summary.reasons[0]
    assert "died" not in str(summary) and "tiny" not in str(summary)


@pytest.mark.long
def test_drift_in_one_segment_leads_and_comes_first_in_the_grid(site):
    large, small = stream(5, 6000), stream(5, 400, truth=shift(1.3, 4), seed=1)
    site.load(pd.concat([large.assign(site="a"), small.assign(site="z", id=-small.id)]))
    site.set(segments=["site"])
    site.run()
    report = report_of(site)
    assert site.statuses()[-1] != "drift"
    assert "The model has drifted in 1 segment In site=z: in predictions made since" in report.text
    strips = [each["aria-label"] for each in report.all("div") if each.get("class") == "strip"]
    assert [label.split(":")[0] for label in strips] == ["All cases", "site=z", "site=a"]


def test_before_anything_is_judged_there_is_no_all_clear(site):
    assert "Nothing has been judged yet" in report_of(site).text
    assert not (site.folder / "store.db").exists()
    site.load(stream(2, 6))
    site.set(until=None)
    site.run(as_of=week(2))
    text = report_of(site).text
    assert "This is not an all-clear" in text
    assert "Not drawn: 2 weeks of fewer than 10 people" in text
    assert "A run was due on 22 Jan 2024, and nothing has been judged since" in text


@pytest.mark.long
def test_a_run_redraws_only_what_is_out_of_date(site):
    site.load(stream(7, 600, truth=shift(-1.5, 5)))
    site.set(report="pages/report.html")
    path = site.folder / "pages/report.html"
    site.run(as_of=week(6))
    first = path.stat().st_ino, path.read_bytes()
    site.run(as_of=week(6))
    assert (path.stat().st_ino, path.read_bytes()) == first
    site.run()
    text = Report(path.read_text(encoding="utf-8")).text
    assert "The model has drifted" in text
    assert "predictions made from 5 Feb to 18 Feb 2024" in text
    code = f"""
import sys, pathlib
from prefect_calibration import Store
from prefect_calibration.engine.report import save_report
store = Store({str(site.config)!r})
assert not save_report(store, pathlib.Path({str(path)!r}), unless_current=True)
assert not {{"matplotlib", "prefect"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    site.sql("DROP TABLE results")
    assert site.command("report", "CONFIG").stdout == f"{path}\n"
    with pytest.raises(ValueError, match="results"):
        site.run()
    assert "last run failed" in path.read_text(encoding="utf-8")


def test_a_failed_write_leaves_the_old_report(tmp_path):
    path = tmp_path / "report.html"
    save("old", path)
    path.chmod(0o600)
    full = OSError(28, "No space left on device")
    with patch("os.fsync", side_effect=full), pytest.raises(ValueError, match="No space left"):
        save("new", path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    save("new", path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_another_kind_of_file_is_never_overwritten(site):
    result = site.command("report", "CONFIG", "-o", "CONFIG")
    assert result.exit_code == 2
    assert "is not a file that ends in .html" in result.stderr
    assert (site.folder / "mortality.yml").read_text().startswith("name:")
