"""Censored, weighted and counted streams, from drift to a live recalibration and a report."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.weights import followed
from tests.site import START, shift, stream, week
from tests.sources.test_export import in_database

WEEKS = 12


def censored(change):
    number = np.repeat(np.arange(WEEKS), 2000)
    frame = followed(len(number), seed=0, shift=change * (number >= 5))
    at = pd.Timestamp(START) + pd.to_timedelta(7 * number + frame.index % 7, "D")
    ended = at + pd.to_timedelta(frame.time, "D")
    outcomes = {"followed_until": "ended", "competing": 2, "within": "30 days", "delay": "30 days"}
    return frame[["risk"]].assign(at=at, died=frame.status, ended=ended), {"outcomes": outcomes}


def sampled(change):
    frame = stream(WEEKS, 6000, truth=shift(change, 5))
    frame = frame[(frame.died == 1) | (frame.id % 10 == 0)]
    # Only the weights' ratios may matter.
    return frame.assign(w=np.where(frame.died, 1e-6, 1e-5)), {"predictions": {"weight": "w"}}


def counted(change):
    frame = stream(WEEKS, 3000, truth=shift(change, 5))
    keys = [frame["at"].dt.normalize(), frame.risk.round(2).clip(0.01)]
    summed = frame.groupby(keys).died.agg(n="size", died="sum").reset_index()
    return summed, {"predictions": {"count": "n"}}


def run(site, frame, settings):
    site.write("scores", frame.assign(id=np.arange(len(frame))))
    site.set(outcomes={"table": None}, until=week(WEEKS))
    site.set(**settings, recalibration={"approval": "auto", "logged": "raw"})
    site.run()


@pytest.mark.long
@pytest.mark.parametrize("make", [censored, sampled, counted])
def test_drift_is_fixed_by_a_recalibration_whose_sql_agrees_with_python(site, make, tmp_path):
    frame, settings = make(-1.0)
    run(site, frame, settings)
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.indicator, incident.opened) == ("drift", "level", week(5))
    live = site.store.active_map()
    (step,) = live.steps
    assert (step.intercept, step.slope) == (pytest.approx(-1, abs=0.15), 1)
    sql = site.command("recalibration", "export", "CONFIG", "--format", "sql").output
    np.testing.assert_allclose(in_database(site, sql), live.apply(frame.risk), atol=1e-9, rtol=0)
    assert site.command("report", "CONFIG", "-o", tmp_path / "page.html").exit_code == 0
    note = {censored: "were censored before the horizon", sampled: "Estimates are weighted"}
    assert note.get(make, "Calibration") in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.long
@pytest.mark.parametrize("make", [censored, sampled])
@pytest.mark.parametrize("reference", [{"from": START, "before": week(4)}, "perfect"])
def test_an_exact_model_is_left_alone(site, make, reference):
    site.set(reference=reference)
    run(site, *make(0))
    assert not site.store.incidents()
    assert site.statuses()[-1] == "ok"


@pytest.mark.long
@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_verdicts_do_not_depend_on_the_unit_of_the_weights(site, kind):
    frame = stream(7, 1200, truth=shift(1, 6))
    weight = np.random.default_rng(0).lognormal(0, 0.5, len(frame))
    site.load(frame.assign(tiny=weight * 1e-15, huge=weight * 1e9))
    found = []
    for name in ("tiny", "huge"):
        site.set(name=name, kind=kind, predictions={"weight": name})
        site.run()
        found.append([(r.verdict.status, r.verdict.reasons) for r in site.store.history()])
    assert found[0] == found[1]
    assert [status for status, _ in found[0][5:]] == ["ok", "drift"]
