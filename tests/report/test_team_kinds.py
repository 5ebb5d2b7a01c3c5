"""The team's views of classes, rates, versions, owners and days that are not yet mature."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from prefect_calibration import measure
from tests.families.test_multiclass_monitor import COLUMNS, LABELS, monitored, triage
from tests.families.test_rate import policies
from tests.report.pages import Report
from tests.report.test_team import command
from tests.site import shift, stream, week
from tests.storage.test_views import select


def statuses(*configs):
    return json.loads(command("status", *configs, "absent.yml", "--json").stdout)[1:]


def page(folder, name):
    return Report((folder / name).read_text("utf-8"))


@pytest.mark.long
def test_segments_are_compared_in_each_class(site, tmp_path):
    parts = {name: triage(9, 500, seed=seed) for seed, name in enumerate("ab")}
    parts["odd"] = triage(9, 500, shifts=np.array([0, 0, 1.2]), seed=2)
    data = pd.concat([part.assign(site=name) for name, part in parts.items()])
    monitored(site, data.assign(id=np.arange(len(data))), segments=["site"]).run()
    command("report", site.config, "--from", week(6), "-o", tmp_path / "out")
    report, rare = page(tmp_path / "out", "mortality.html"), LABELS[2]
    assert f"large of the class {rare} differs beyond chance in site=odd." in report.text
    own = parts["odd"][3000:]
    level = measure(own.died == rare, own[COLUMNS[2]]).metrics["citl"]
    row = report.table(f"The class {rare}, against the rest").iloc[3]
    assert abs(float(row.iloc[1].split()[0]) - level.value) < 0.02
    assert f"class {rare}" in page(tmp_path / "out", "index.html").text


@pytest.mark.long
def test_a_monitor_is_acknowledged_only_when_all_its_incidents_are(site, tmp_path):
    site.load(stream(7, 1500, truth=shift(-1.2, 4)))
    site.set(segments=["site"])
    files = []
    for name in "ab":
        site.set(name=name)
        site.run()
        files.append(tmp_path / f"{name}.yml")
        files[-1].write_text(site.config.read_text())
    *some, last = statuses(files[0])[0]["open_incidents"]
    assert some
    for incidents, order in ((some, ["a", "b"]), ([last], ["b", "a"])):
        for each in incidents:
            assert command("acknowledge", files[0], each["id"], "--note", "Seen").exit_code == 0
        assert [row["monitor"] for row in statuses(*files)] == order


def test_a_version_s_drift_is_dated_from_its_beginning(site):
    site.load(stream(14, 900, truth=shift(-0.4, 5)).assign(model="v1"))
    site.set(predictions={"version": "model"})
    site.run()
    (row,) = statuses(site.config)
    (incident,) = row["open_incidents"]
    assert row["since"] == incident["since"] < incident["opened"]
    assert row["cause"].startswith("Version v1: In predictions made since")
    assert row["cause"] == row["segments"][0]["reasons"][0]
    assert row["cause"].removeprefix("Version v1: ") not in incident["summary"]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["rate", "regression"])
def test_nothing_speaks_of_risks_or_events_where_there_are_none(site, tmp_path, kind):
    data = policies(6, 1500).assign(site=lambda d: np.where(d.id % 2, "a", "b"))
    site.load(data.assign(risk=data.risk * 2))
    site.sql("ALTER TABLE scores RENAME risk TO quoted")
    site.set(kind=kind, predictions={"value": "quoted"}, segments=["site"], reference="perfect")
    if kind == "rate":
        site.set(predictions={"exposure": "years"}, outcomes={"missing": "no_event"})
    assert site.run().open_incidents
    command("report", site.config, "-o", tmp_path / "out")
    said = [page(tmp_path / "out", name).text for name in ("index.html", "mortality.html")]
    said += [command(each, site.config).output for each in ("validate", "status", "audit")]
    assert re.findall(r"(?i).{0,30}\b(?:risk|event|AUC)s?\b", " ".join(said)) == []


def test_a_stopped_monitor_s_page_does_not_advise_nothing(site, tmp_path):
    site.load(stream(6, 700))
    site.set(until=None)
    site.run(as_of=week(6))
    command("report", site.config, "-o", tmp_path / "out")
    text = page(tmp_path / "out", "mortality.html").text
    assert (
        "The monitor has stopped" in text
        and "Check that the monitor is running" in text
        and "Nothing." not in text
    )


def test_the_view_withholds_a_rate_that_rests_on_a_few_claims(site):
    data = policies(2, 600).assign(site=lambda d: np.where(d.id % 40, "large", "few"))
    site.load(data)
    site.set(kind="rate", predictions={"exposure": "years"}, segments=["site"], reference="perfect")
    site.run()
    rows = select(site.store, f"SELECT * FROM calibration_results WHERE window_start = '{week(0)}'")
    found = {row["segment"]: (row["row_count"], row["events"], row["mean_outcome"]) for row in rows}
    first = data[:600]
    assert 0 < (first.died[first.site == "few"] > 0).sum() < 10
    assert found["site=few"] == (15, None, None)
    assert found["all"][:2] == (600, (first.died > 0).sum()) and found["all"][2] > 0
