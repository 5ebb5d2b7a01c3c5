"""Weights, counts and censoring, as each database reads them."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.weights import followed
from prefect_calibration import measure
from prefect_calibration.core.series import OVERALL
from prefect_calibration.errors import InputError
from prefect_calibration.sources import survey
from tests.site import START, stream
from tests.sources.reading import read, reasons
from tests.stats.weighted_cases import (
    CENSORED,
    assert_censored_as_r,
    assert_weighted_as_r,
    case,
)

MONDAY = pd.Timestamp(START)
CENSORING = {"followed_until": "ended", "within": "30 days", "delay": "30 days"}


def panel(site):
    (reading,) = read(site, weeks=1)
    return site.monitor.family.panel(reading.tallies[OVERALL], site.monitor.thresholds)


def load(site, frame, **outcomes):
    """`died`, and any other column that the settings name, goes in the table of outcomes."""
    frame = frame.assign(id=np.arange(len(frame)))
    if "at" not in frame:
        frame["at"] = MONDAY + pd.to_timedelta(frame.id * 97 % 160, "h")
    site.write("scores", frame.drop(columns=["died", "ended"], errors="ignore"))
    site.write("results", frame.filter(["id", "died", "ended"]))
    site.set(outcomes=outcomes)


def days_later(days):
    return MONDAY + pd.to_timedelta(days, "D")


def assert_alike(found, expected, rel=1e-9):
    assert (found.rows, found.events) == (expected.rows, expected.events)
    for part in ("value", "se"):
        numbers = [
            {k: np.float64(getattr(m, part)) for k, m in p.metrics.items()}
            for p in (found, expected)
        ]
        assert numbers[0] == pytest.approx(numbers[1], rel=rel, abs=1e-12, nan_ok=True)


def test_sampling_weights_match_r(db):
    frame, r = case("diabetes_weighted")
    load(db, frame.rename(columns={"prediction": "risk", "outcome": "died"}))
    db.set(predictions={"weight": "weight"})
    assert_weighted_as_r(panel(db), r)


@pytest.mark.parametrize("name", CENSORED)
def test_censoring_matches_r_with_scores_at_any_hour_and_ends_as_dates(db, name):
    frame, r = case(name)
    at = MONDAY + pd.to_timedelta(frame.index * 97 % 160, "h")
    ended = (at.normalize() + pd.to_timedelta(frame.time.to_numpy(), "D")).date
    frame = pd.DataFrame({"risk": frame.prediction, "died": frame.event, "at": at, "ended": ended})
    horizon = f"{r['horizon_days']} days"
    load(db, frame, **{**CENSORING, "within": horizon}, competing=[2])
    assert_censored_as_r(panel(db), r)


def test_counts_give_the_same_as_their_rows(db):
    rows = stream(1, 3000).assign(risk=lambda f: f.risk.round(2).clip(0.01), at=MONDAY)
    summed = rows.groupby(["at", "risk", "site"]).died.agg(shown="size", died="sum").reset_index()
    load(db, summed)
    db.set(predictions={"count": "shown"}, segments=["site"])
    assert_alike(panel(db), measure(rows.died, rows.risk))
    (reading,) = read(db, weeks=1)
    assert reading.row_counts.usable == 3000
    assert reading.row_counts.segments["site=north"] == [(rows.site == "north").sum(), 0]


def test_weighted_amounts_are_as_in_memory(db):
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"risk": random.integers(9, size=400), "w": random.lognormal(size=400)})
    frame["died"] = frame.risk + random.integers(-3, 4, size=400)
    load(db, frame)
    db.set(kind="regression", predictions={"weight": "w"})
    # HC3 takes a row's leverage from the mean weight of its cell.
    assert_alike(
        panel(db), measure(frame.died, frame.risk, kind="regression", weight=frame.w), 1e-3
    )


def test_each_bad_size_has_its_cause_and_zeros_are_only_counted(db):
    w = ["2", "0", "-1", "inf", None, "heavy", "1", "1", "1", "1", "1", "1e-40"]
    n = [5, 5, 5, 5, 5, 5, 2.5, -2, 3, 4, 0, 5]
    died = [2, 1, 1, 1, 1, 1, 1, 1, 4, 0.5, 0, 1]
    load(db, pd.DataFrame({"risk": 0.2, "w": w, "n": n, "died": died}))
    db.set(predictions={"weight": "w", "count": "n"})
    (reading,) = read(db, weeks=1)
    expected = {"bad_weight": 20, "bad_count": 2, "over_count": 4, "bad_outcome": 4}
    assert reading.row_counts.left_out_of("all") == expected | {"zero_weight": 11}
    tally = reading.tallies[OVERALL]
    sums = tally.rows, tally.weight, tally.squared_weight, tally.total, tally.events
    assert [each.sum() for each in sums] == [5, 10, 20, 4, 2]
    said = reasons(db, weeks=1)
    for words in ("predictions.weight: 20 of", "not a whole number", "below the number of events"):
        assert words in said


def test_events_alone_with_the_last_contact_beside_the_scores(db):
    frame = followed(1500, seed=2)
    scores = frame[["risk"]].assign(id=frame.index, at=MONDAY, seen=days_later(frame.time))
    events = scores[frame.status > 0].assign(what=frame.status.map({1: "stroke", 2: "Death"}))
    # A death after a stroke does not undo it.
    later = events[events.what == "stroke"].assign(what="death", seen=days_later(29.5))
    db.write("scores", scores)
    db.write(
        "results",
        pd.concat([events, later[events.seen[later.index] < later.seen]])[
            ["id", "what", "seen"]
        ].rename(columns={"seen": "happened"}),
    )
    db.set(outcomes={**CENSORING, "followed_until": "seen", "time": "happened", "value": "what"})
    db.set(outcomes={"event": "stroke", "competing": "death", "missing": "no_event"})
    expected = measure(frame.status, frame.risk, follow_up=frame.time, horizon=30, competing=2)
    assert_alike(panel(db), expected)


def test_the_lost_need_no_outcome_and_may_have_many_visits(db):
    frame = followed(800, seed=3, competing=0)
    died = frame.status.where((frame.status == 1) | (frame.time >= 30))
    load(db, frame[["risk"]].assign(died=died, at=MONDAY, ended=days_later(frame.time)))
    said = reasons(db, weeks=1)
    assert "censoring" in said
    assert "outcomes.followed_until" in said
    last = pd.DataFrame({"id": frame.index, "died": died, "ended": days_later(frame.time)})
    db.write("results", pd.concat([last, last.assign(died=np.nan, ended=MONDAY)]))
    db.set(outcomes=CENSORING)
    assert not reasons(db, weeks=1)
    assert_alike(panel(db), measure(frame.status, frame.risk, follow_up=frame.time, horizon=30))


def test_bad_follow_up_has_its_cause(db):
    ended = days_later([-1, None, 0, *range(1, 18)])
    load(db, pd.DataFrame({"risk": 0.2, "died": 0, "ended": ended}).assign(at=days_later(0.6)))
    db.set(outcomes=CENSORING)
    (reading,) = read(db, weeks=1)
    assert reading.row_counts.left_out_of("all") == {"no_end": 1, "early_end": 1}
    assert not len(reading.tallies[OVERALL])
    said = reasons(db, weeks=1)
    for words in ("before the prediction", "missing or unreadable", "18 are censored, and nobody"):
        assert words in said


def test_a_large_window_has_its_follow_up_in_steps(db, monkeypatch):
    frame = followed(6000, seed=4, horizon=365)
    load(db, frame[["risk"]].assign(died=frame.status, at=MONDAY, ended=days_later(frame.time)))
    db.set(outcomes={**CENSORING, "within": "365 days", "delay": "365 days", "competing": 2})
    exact = panel(db)
    monkeypatch.setattr(survey, "EXACT_LIMIT", 100)
    stepped = panel(db)
    assert stepped.metrics["mean_outcome"] != exact.metrics["mean_outcome"]
    for name in ("mean_outcome", "citl", "slope", "auc"):
        own = exact.metrics[name]
        assert stepped.metrics[name].value == pytest.approx(own.value, abs=own.se / 20)


def test_people_who_repeat_widen_weighted_and_censored_intervals(db):
    once = followed(600, seed=5).assign(w=lambda f: 1 + f.index % 3, who=lambda f: f.index)
    frame = pd.concat([once, once], ignore_index=True)
    load(db, frame.assign(died=frame.status, at=MONDAY, ended=days_later(frame.time)))
    db.set(predictions={"weight": "w", "person": "who"}, outcomes={**CENSORING, "competing": 2})
    alone = measure(
        once.status, once.risk, weight=once.w, follow_up=once.time, horizon=30, competing=2
    )
    found, wanted = panel(db).metrics["citl"], alone.metrics["citl"]
    assert (found.value, found.se) == pytest.approx((wanted.value, wanted.se), rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("count", [0, 3, None])
def test_a_summed_row_with_a_bad_count_weighs_as_its_events(db, count):
    frame = pd.DataFrame({"risk": 0.05, "n": [count] * 3 + [5000] * 7, "died": 250})
    load(db, frame)
    db.set(predictions={"count": "n"})
    assert "predictions.count: 750 of 35,750" in reasons(db, weeks=1)
    with pytest.raises(InputError, match=r"count: 3 of 10 .* 2\.1% of all"):
        measure(frame.died, frame.risk, count=frame.n)


def test_a_window_whose_weights_are_all_0_is_bad_data(site):
    load(site, pd.DataFrame({"risk": 0.2, "w": 0.0, "died": [0, 1] * 20}))
    site.set(predictions={"weight": "w"})
    assert "predictions.weight: it is 0 for 40 predictions" in reasons(site, weeks=1)


def test_a_summed_table_without_its_count_is_told_of_it(site):
    frame = pd.DataFrame({"risk": 0.2, "died": range(40)})
    load(site, frame)
    assert "set predictions.count" in reasons(site, weeks=1)
    with pytest.raises(InputError, match="sum of cases, set count"):
        measure(frame.died, frame.risk)
