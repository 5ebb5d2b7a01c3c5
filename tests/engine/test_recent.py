"""What a replay may see, what a run reads, and what else rests on the latest days."""

import json

import pandas as pd
import pytest

from prefect_calibration.engine import recent_reads
from tests.detectors.recent_days import between, day, kinds, load, patients, replay
from tests.site import shift, week


@pytest.mark.long
def test_a_replay_sees_neither_later_outcomes_nor_later_scores(site):
    frame = patients(15, 200)
    frame.loc[frame.id % 2 == 0, "loaded_at"] = pd.Timestamp(day(3))
    again = frame[frame["at"] < pd.Timestamp(week(1))].assign(at=pd.Timestamp(day(2)))
    load(site, frame, predictions={"repeats": "last"}, reference=None)
    site.write("scores", pd.concat([frame, again])[["id", "at", "risk"]])
    site.run(as_of=day(0))
    first = site.store.history("all")[0].panel
    assert (first.rows, first.events) == (200, again.died[again.id % 2 == 1].sum())
    site.run(as_of=day(4), since=week(0))
    seen = site.store.history("all")
    # Only those who died before their second score keep their first.
    assert seen[0].panel.rows == again.died.sum()
    assert seen[1].panel.events == frame.died[200:400].sum()
    site.run(as_of=day(0), since=week(0))
    assert site.store.history("all")[1].panel.events == seen[1].panel.events


@pytest.mark.long
def test_a_daily_run_reads_a_few_days_and_agrees_with_one_run(site, monkeypatch):
    frame = patients(15, 350)
    load(site, frame, segments=["site"], features=["lab"])
    site.run(as_of=day(1))
    read, read_days = [], recent_reads.read_days
    monkeypatch.setattr(recent_reads, "read_days", lambda *a: read.extend(a[1]) or read_days(*a))
    recent = site.run(as_of=day(2)).recent
    assert 0 < len(read) <= 8
    late = frame[(frame["at"] >= pd.Timestamp(recent.start)) & ~between(frame, 2)]
    seen = late[(late.died == 1) & (late.loaded_at < pd.Timestamp(day(2)))]
    assert {each.segment: (each.rows, each.events) for each in recent.segments} == {
        "all": (len(late), len(seen)),
        **{f"site={k}": (n, sum(seen.site == k)) for k, n in late.site.value_counts().items()},
    }
    assert recent.segments[0].events_due == pytest.approx(len(seen), rel=0.25)
    assert json.loads(site.command("status", "CONFIG", "--json").output)["recent"]["days"]


def test_psi_is_stored_and_can_have_a_limit(site):
    frame = patients(16, 700)
    load(site, frame[~between(frame, 0) | (frame.risk > 0.12)], until=week(16))
    site.set(drift={"limits": {"psi": {"max": 0.25}}})
    site.run()
    indices = [each.to_dict()["metrics"]["psi"]["value"] for each in site.store.history()]
    assert max(indices[:14]) < 0.1 < 1 < min(indices[14:])
    assert site.store.to_frame().query("metric == 'psi'").value.tolist() == indices
    assert [(i.indicator, i.opened) for i in site.store.incidents()] == [("limit:psi", week(14))]


@pytest.mark.parametrize("is_repaired", [False, True])
@pytest.mark.slow
def test_no_recalibration_becomes_ready_for_a_feed_that_has_been_repaired(site, is_repaired):
    frame = patients(24)
    broken = between(frame, 0, 35 if is_repaired else 99)
    frame.loc[broken, "risk"] = 1 / (1 + (1 / frame.risk - 1) / 2)
    load(site, frame, drift={"early": False})
    registry = site.run(as_of=day(61)).recalibrations
    assert bool(registry.candidate) != is_repaired
    assert ("newest scores no longer look like" in (registry.note or "")) == is_repaired


@pytest.mark.slow
def test_the_report_leads_with_what_is_open_on_the_latest_days(site):
    load(site, patients(17, truth=shift(0.8, 14)), segments=["site"], report="report.html")
    assert kinds(replay(site, 18)) == [("early", "all")]
    page = (site.folder / "report.html").read_text()
    assert "The outcomes so far disagree with the predictions" in page
    assert page.index("Events so far") < page.index("calibration-in-the-large")
    shown = site.command("status", "CONFIG").output
    assert "stopped since" in shown and "Its last status: early warning." in shown
