"""Whole runs on populations that are not independent rows with a fixed list of segments."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.text.advice import advice_for
from tests.engine.go_live import found
from tests.report.pages import report_of
from tests.site import START, history, stream, week


def redrawn(frame, shift, seed=1):
    """The same rows, with outcomes whose logit is off by `shift`."""
    logit = np.log(frame.risk / (1 - frame.risk)) + shift
    chance = np.random.default_rng(seed).random(len(frame))
    return frame.assign(died=(chance < 1 / (1 + np.exp(-logit))).astype(int))


def since(frame, number):
    return frame["at"] >= pd.Timestamp(week(number))


@pytest.mark.long
def test_a_hospital_that_joins_later_is_judged_against_perfect_calibration(site):
    frame = stream(10, 900)
    is_new = since(frame, 6) & (frame.id % 8 == 0)
    site.load(redrawn(frame.assign(site=frame.site.mask(is_new, "east")), 1.0 * is_new))
    site.set(segments=["site"])
    for number in (6, 7, 8):
        site.run(as_of=week(number))
    site.run()
    assert found(site) == [("miscalibrated", "site=east")]
    assert "compared with perfect calibration" in site.store.incidents()[0].summary
    assert site.command("status", "CONFIG").output.startswith(
        "mortality: miscalibrated in site=east"
    )
    assert site.store.status().to_dict()["headline"]["segment"] == "site=east"
    latest = site.store.history("site=east")[-1].verdict.reasons[0]
    assert f"In site=east: i{latest[1:]}" in report_of(site).text
    in_steps = history(site.config)
    site.set(name="at-once")
    site.run()
    assert history(site.config) == in_steps


@pytest.mark.long
def test_a_small_portfolio_is_judged_by_the_year_without_a_reference(site):
    frame = stream(1, 6000).assign(risk=0.02)
    frame["at"] = pd.to_datetime([f"{2018 + i // 1500}-03-31" for i in range(6000)])
    site.load(redrawn(frame, 1.0 * (frame["at"].dt.year == 2021)))
    site.set(reference="perfect", window="year", until=None, outcomes={"delay": "12 months"})
    assert "perfect calibration" in site.command("validate", "CONFIG").output
    site.run(as_of=date(2022, 12, 31))
    assert site.statuses() == ["inconclusive", "ok", "ok"]
    site.run(as_of=date(2023, 1, 1))
    assert site.statuses() == ["inconclusive", "ok", "ok", "miscalibrated"]
    assert site.store.incidents()[0].summary.startswith(
        "In predictions made since 2021, the model under"
    )
    assert site.command("report", "CONFIG", "-o", site.folder / "report.html").exit_code == 0


def test_silence_is_found_without_a_reference(site):
    site.load(stream(9, 100))
    site.set(reference="perfect", until=week(11))
    site.run()
    assert found(site) == [("no_data", "all")]


def test_a_constant_score_is_drift_in_ranking_and_gets_no_recalibration(site):
    frame = stream(14, 1000)
    site.load(frame.assign(risk=frame.risk.mask(since(frame, 6) & ~since(frame, 11), 0.18)))
    status = site.run(as_of=week(11))
    # A constant is also a shift of the scores, which has an incident of its own.
    (incident,) = (each for each in status.open_incidents if each.kind != "shift")
    assert (incident.kind, incident.indicator, incident.opened) == ("drift", "ranking", week(6))
    assert not status.recalibrations.records
    assert "a recalibration cannot repair" in status.recalibrations.note
    assert "not a default" in " ".join(advice_for(incident.kind, incident.evidence))
    site.run()
    (incident,) = (each for each in site.store.incidents() if each.kind != "shift")
    assert "rank the outcomes again since the week of 18 March 2024: AUC 0.7" in incident.ending
    assert site.statuses()[-1] == "ok"


@pytest.mark.long
def test_the_risk_of_the_other_class_is_named_and_gets_no_recalibration(site):
    frame = stream(10, 1000)
    site.load(frame.assign(risk=1 - frame.risk))
    assert "other class, 1 - p" in site.command("validate", "CONFIG").output
    status = site.run()
    assert "other class, 1 - p" in status.open_incidents[0].summary
    assert "other class, 1 - p" in status.recalibrations.note
    assert "a recalibration cannot repair" not in report_of(site).text
    assert not status.recalibrations.records


def test_what_looks_like_treatment_gets_a_recalibration_only_by_force(site):
    frame = stream(10, 3000)
    site.load(redrawn(frame, np.log(0.5) * (since(frame, 5) & (frame.risk >= 0.2))))
    status = site.run()
    assert "only from about 20." in " ".join(status.latest[0].verdict.reasons)
    (incident,) = status.open_incidents
    assert "being treated" in advice_for(incident.kind, incident.evidence)[-1]
    assert "are treated" in status.recalibrations.note
    assert not status.recalibrations.records
    site.command("recalibration", "propose", "CONFIG", "--force")
    assert site.store.recalibrations().candidate


@pytest.mark.long
@pytest.mark.parametrize("second", [False, True])
def test_one_hospitals_fault_opens_no_incident_for_sex_or_race(site, second):
    frame, random = stream(10, 5000), np.random.default_rng(2)
    frame["site"] = random.choice(["east", "north", "south"], len(frame))
    frame["sex"] = random.choice(["f", "m"], len(frame))
    is_east = frame.site == "east"
    frame["race"] = np.where(random.random(len(frame)) < 0.15 + 0.4 * is_east, "a", "b")
    shift = 1.0 * is_east * since(frame, 5) + second * (frame.race == "a") * since(frame, 6)
    site.load(redrawn(frame, shift))
    site.set(segments=["race", "sex", "site"], recalibration={"propose": "manual"})
    site.run()
    segments = [segment for _, segment in found(site)]
    assert segments == ["all", "site=east"] + ["race=a"] * second
    whole, east, *_ = site.store.incidents()
    assert whole.evidence.confined_to == ["site=east"]
    assert "in the affected segments" in advice_for(whole.kind, whole.evidence)[-2]
    assert "race=a" in east.details["followers"]
    assert site.store.history("sex=f")[-1].verdict.status == "watch"


def test_a_reference_is_a_span_or_the_word_perfect(site):
    site.set(reference="ideal")
    assert "or the word perfect" in site.command("status", "CONFIG").output
    site.set(reference={"from": START})
    assert "reference.before" in site.command("status", "CONFIG").output


def test_a_quiet_summer_that_the_reference_showed_is_not_bad_data(site):
    frame = stream(92, 60)
    number = (frame["at"] - pd.Timestamp(START)).dt.days // 7
    is_quiet = (number % 52).between(28, 33) | (number >= 91)
    site.load(frame[~is_quiet | (frame.id % 10 == 0)])
    site.set(reference={"from": START, "before": week(52)})
    site.run()
    assert [status == "bad_data" for status in site.statuses()[52:]] == [False] * 39 + [True]


def test_treatment_that_spoils_the_ranking_is_named(site):
    frame = stream(7, 3000)
    site.load(redrawn(frame, np.log(0.2) * (since(frame, 5) & (frame.risk >= 0.2))))
    (incident,) = site.run().open_incidents
    assert incident.indicator == "ranking"
    assert incident.evidence.overstated_above


def test_a_report_without_a_reference_does_not_wait_for_one(site):
    site.load(stream(6, 400))
    site.set(reference="perfect")
    site.run()
    assert "reference is not complete" not in report_of(site).text
