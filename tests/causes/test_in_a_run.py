"""From a broken feed in the source to the cause in the incident, the alert and the registry."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from prefect_calibration.core.verdicts import CALIBRATION_KINDS
from tests.site import START, Site, week

ROWS, ONSET = 1500, 5


def patients(fault, weeks=8, last=99, seed=0):
    """Risk rests on `lab` and `age`. From `ONSET` on, patients are older, which does no harm."""
    random, number = np.random.default_rng(seed), np.repeat(np.arange(weeks), ROWS)
    size, is_late = len(number), (number >= ONSET) & (number <= last)
    lab, age = random.lognormal(0, 0.3, size), random.normal(60 + 8 * is_late, 10).round()
    site, ward = random.choice(["north", "south", "east"], size), random.choice(list("ABCD"), size)

    def line(lab):
        return -1.8 + 2 * np.log(np.clip(lab, 0, 2.2)) + (age - 60) / 20

    truth, logged = line(lab), lab.copy()
    if fault == "units":
        logged[is_late & (random.random(size) < 0.3)] *= 88.4
    elif fault == "default":
        logged[is_late & (random.random(size) < 0.5)] = 0.72
    elif fault == "newcomers":
        is_new = is_late & (random.random(size) < 0.5)
        logged[is_new] = random.uniform(0.7, 0.76, is_new.sum())
    elif fault == "all units":
        logged[is_late] *= 88.4
    else:
        hit = {"level": True, "ward": ward == "C", "site": site == "east"}[fault]
        truth += is_late * hit * (0.7 if fault == "level" else 1.5)
    seconds = number * 7 * 86_400 + random.integers(7 * 86_400, size=size)
    columns = {"lab": logged, "age": age, "site": site, "ward": ward, "chance": expit(truth)}
    return pd.DataFrame(
        {
            "id": np.arange(size),
            "at": pd.Timestamp(START) + pd.to_timedelta(seconds, unit="s"),
            "risk": expit(line(logged)),
            "died": (random.random(size) < expit(truth)).astype(int),
            **columns,
        }
    )


def watch(site, frame, **settings):
    site.load(frame)
    site.set(**{"features": ["lab", "age", "ward"], **settings})
    return site


def alarms(site, segment="all"):
    return [
        i for i in site.store.incidents() if i.kind in CALIBRATION_KINDS and i.segment == segment
    ]


def test_wrong_units_are_named_in_the_alert_and_get_no_recalibration(any_site):
    site = any_site
    frame = patients("units")
    watch(site, frame).run()
    cause = alarms(site)[0].details["cause"]
    assert (cause["column"], cause["broken_input"], cause["rest"]) == ("lab", True, "calibrated")
    rows = frame[(frame["at"] >= cause["from"]) & (frame["at"] < cause["before"])]
    broken = rows[rows.lab > float(cause["values"].removeprefix("above "))]
    found = cause["share"], cause["predicted"], cause["observed"]
    expected = len(broken) / len(rows), broken.risk.mean(), broken.died.mean()
    assert found == pytest.approx(expected, abs=6e-4)
    assert "were 0% of the reference" in cause["text"]
    with site.store.database.reading(site.monitor) as stored:
        told = [each.details for each in stored.outbox.latest_findings().values()]
    assert cause in [each["details"].get("cause") for each in told if "details" in each]
    registry = site.store.recalibrations()
    assert not registry.records
    assert "broken input" in registry.note


def test_an_input_that_is_broken_in_every_row_is_named_too(site):
    watch(site, patients("all units")).run()
    cause = alarms(site)[0].details["cause"]
    assert (cause["column"], cause["broken_input"], cause["rest"]) == ("lab", True, None)
    assert not site.store.recalibrations().records


@pytest.mark.long
@pytest.mark.parametrize("fault", ["default", "newcomers"])
def test_a_spike_is_a_broken_input_only_if_it_is_one_value(site, fault):
    watch(site, patients(fault, weeks=11)).run()
    cause = alarms(site)[0].details["cause"]
    assert (cause["column"], cause["broken_input"]) == ("lab", fault == "default")


@pytest.mark.long
def test_a_shift_has_its_cause_before_any_outcome_is_mature(site):
    watch(site, patients("units", weeks=6), until=None, outcomes={"delay": "14 days"})
    site.run(as_of=week(6))
    (incident,) = site.store.incidents()
    cause = incident.details["cause"]
    assert (incident.kind, cause["column"], cause["broken_input"]) == ("shift", "lab", True)
    assert cause["share"] == pytest.approx(0.3, abs=0.05)


@pytest.mark.long
def test_a_change_for_everyone_has_no_cause_and_gets_a_recalibration(site):
    watch(site, patients("level"), segments=["site"]).run()
    details = alarms(site)[0].details
    assert details["cause"] is None
    assert details["no_cause"] == "No feature or segment stands out as the cause."
    assert site.store.recalibrations().records


@pytest.mark.long
@pytest.mark.parametrize(("column", "value"), [("ward", "C"), ("site", "east")])
def test_a_category_or_a_segment_is_named(site, column, value):
    watch(site, patients(column), segments=["site"]).run()
    cause = alarms(site)[0].details["cause"]
    assert (cause["column"], cause["values"], cause["broken_input"]) == (column, value, False)
    assert f"rows where {column} is {value}" in site.command("status", "CONFIG").output.replace(
        "\n", " "
    )


def test_a_segment_gets_a_cause_from_its_own_rows(site):
    frame = patients("units")
    sound = frame.site != "east"
    frame = frame[~sound | (frame.lab < 10)]
    watch(site, frame, segments=["site"]).run()
    cause = alarms(site, "site=east")[0].details["cause"]
    assert cause["column"] == "lab"
    assert cause["share"] == pytest.approx(0.3, abs=0.05)


@pytest.mark.slow
def test_one_backfill_finds_what_weekly_runs_find(site):
    watch(site, patients("units", weeks=10, last=6), segments=["site"])
    for number in (4, 6, 7, 8, 10):
        site.run(as_of=week(number))
    weekly = [(each.id, each.details["cause"]) for each in alarms(site)]
    site.set(store=f"sqlite:///{site.folder}/backfill.db")
    site.run()
    assert weekly == [(each.id, each.details["cause"]) for each in alarms(site)]
    assert weekly[0][1]["column"] == "lab"


def test_the_reference_may_leave_the_source(site):
    frame = patients("units")
    watch(site, frame).run(as_of=week(4))
    site.load(frame[frame["at"] >= pd.Timestamp(week(4))])
    site.run()
    cause = alarms(site)[0].details["cause"]
    assert (cause["column"], cause["broken_input"]) == ("lab", True)


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", ["regression", "rate", "weight", "censoring", "version", "multiclass", "perfect"]
)
def test_every_kind_of_model(site, kind):
    frame, random = patients("ward"), np.random.default_rng(5)
    size, settings, segment = len(frame), {}, "all"
    if kind == "regression":
        frame = frame.assign(risk=50 * frame.risk, died=random.normal(50 * frame.chance, 8))
        settings = {"kind": kind}
    elif kind == "rate":
        frame["years"] = random.uniform(0.2, 2, size)
        frame["died"] = random.poisson(frame.chance * frame.years)
        settings = {"kind": kind, "predictions": {"exposure": "years"}}
    elif kind == "weight":
        frame = frame[(frame.died == 1) | (random.random(size) < 0.5)]
        frame, settings = frame.assign(w=2 - frame.died), {"predictions": {"weight": "w"}}
    elif kind == "version":
        frame["model"] = np.where(frame["at"] < pd.Timestamp(week(ONSET)), "v1", "v2")
        settings, segment = {"predictions": {"version": "model"}}, "v2 / all"
    elif kind == "multiclass":
        frame = frame.assign(home=0.6 * (1 - frame.risk), care=0.4 * (1 - frame.risk))
        alive = random.choice(["home", "care"], size, p=[0.6, 0.4])
        frame["died"] = np.where(frame.died, "dead", alive)
        classes = {"dead": "risk", "home": "home", "care": "care"}
        settings = {"kind": kind, "predictions": {"value": classes}}
    elif kind == "perfect":
        settings = {"reference": "perfect"}
    watch(site, frame, **settings)
    if kind == "censoring":
        event, lost = random.uniform(0, 30, size), random.exponential(60, size)
        is_seen = (frame.died == 1) & (event < lost)
        ended = frame["at"] + pd.to_timedelta(np.where(is_seen, event, lost), unit="D")
        results = {"id": frame.id, "died": is_seen.astype(int), "seen": ended}
        site.write("results", pd.DataFrame({**results, "when": ended.where(is_seen)}))
        follow_up = {"time": "when", "followed_until": "seen"}
        site.set(outcomes={**follow_up, "within": "30 days", "delay": "30 days"})
    site.run()
    cause = alarms(site, segment)[0].details["cause"]
    assert (cause["column"], cause["values"]) == ("ward", "C")
    assert cause["rest"] in ("calibrated", "unclear")


@pytest.mark.long
def test_a_run_searches_only_so_many_segments_and_the_next_goes_on(site, monkeypatch):
    monkeypatch.setattr("prefect_calibration.engine.causes.MAX_SCANNED_SEGMENTS", 2)
    watch(site, patients("level"), segments=["site"])
    for number, count in ((7, 2), (8, 3)):
        site.run(as_of=week(number))
        searched = {i.segment for i in site.store.incidents() if "cause" in i.details}
        assert ("all" in searched, len(searched - {"all"})) == (True, count)


@pytest.mark.long
@pytest.mark.parametrize("version", [None, "model"])
def test_a_segment_is_explained_though_the_source_has_lost_the_reference(site, version):
    frame = patients("site").assign(model="v1")
    watch(site, frame, segments=["site"], predictions={"version": version}).run(as_of=week(4))
    site.load(frame[frame["at"] >= pd.Timestamp(week(4))])
    found = {each.segment: each for each in site.run().open_incidents}
    assert "cause" in found["v1 / site=east" if version else "site=east"].details


@pytest.mark.long
@pytest.mark.parametrize("fault", ["site", "ward"])
def test_a_segment_that_is_spelt_in_two_ways_keeps_its_cause(site, tmp_path_factory, fault):
    frame, folder = patients(fault), tmp_path_factory.mktemp("clean")
    clean = Site(folder, f"sqlite:///{folder}/source.db", f"sqlite:///{folder}/store.db")
    watch(clean, frame, segments=["site"]).run()
    frame["site"] = frame.site.mask(frame.id % 3 == 0, frame.site.str.upper())
    watch(site, frame, segments=["site"]).run()

    def causes(site):
        found = {(i.segment, i.kind): i.evidence.cause for i in site.store.incidents()}
        return {key: (cause.column, cause.values) for key, cause in found.items() if cause}

    assert causes(site) == causes(clean)
    assert causes(site)["all", "drift"][0] == fault
