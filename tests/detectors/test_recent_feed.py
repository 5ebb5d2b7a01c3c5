"""Predictions that stop or go bad are reported within days, whatever the outcome's delay."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.detectors.recent_days import between, day, kinds, load, patients, replay, told


@pytest.mark.long
@pytest.mark.parametrize(("delay", "window"), [("32 days", "week"), ("12 months", "quarter")])
def test_a_stop_is_reported_within_three_days(site, delay, window):
    frame = patients(16, 350)
    load(site, frame[~between(frame, 0, 6)], window=window, reference=None)
    site.set(outcomes={"delay": delay})
    assert replay(site, -1, 1) == []
    (stop,) = replay(site, 2)
    assert (stop.kind, stop.since, stop.closed) == ("no_data", day(0), None)
    assert site.store.status().recent.last_prediction == day(-1)
    assert replay(site, 7)[0].closed == day(6)
    assert told(site) == [("no_data", "opened"), ("no_data", "closed")]


@pytest.mark.slow
def test_a_fault_is_not_told_again_when_its_windows_mature(site):
    frame = patients(23, 350)
    frame.loc[between(frame, 0, 21), "risk"] = np.nan
    load(site, frame)
    (bad,) = replay(site, -1, 2)
    assert (bad.kind, bad.since) == ("bad_data", day(0))
    assert "have no score" in bad.summary
    assert kinds(replay(site, 29, 47, 62)) == [("bad_data", "all")]
    assert site.statuses().count("bad_data") == 3
    assert told(site) == [("bad_data", "opened"), ("bad_data", "closed")]


@pytest.mark.long
def test_a_faulty_segment_is_named_and_leaves_the_others_watched(site):
    frame = patients(16)
    frame.loc[between(frame, 0) & (frame.site == "north"), "risk"] = 7
    frame.loc[between(frame, 3) & (frame.site == "south"), "risk"] /= 4
    load(site, frame, segments=["site"])
    assert kinds(replay(site, -1, 2, 7)) == [("bad_data", "site=north"), ("shift", "site=south")]


@pytest.mark.long
def test_a_segment_that_stops_is_named(site):
    frame = patients(15, 700)
    load(site, frame[~between(frame, 0) | (frame.site == "south")], segments=["site"])
    assert kinds(replay(site, -1, 3)) == [("no_data", "site=north")]


@pytest.mark.long
def test_repeated_ids_and_thin_days_are_bad_data(site):
    frame = patients(16, 700)
    thin = between(frame, 8) & (frame.id % 10 > 0)
    load(site, pd.concat([frame[~thin], frame[between(frame, 0, 2)]]))
    twice, few = replay(site, -1, 2, 6, 12)
    assert "predictions.repeats" in twice.summary
    assert twice.closed
    assert "quality.min_volume" in few.summary


@pytest.mark.long
def test_missing_ids_are_bad_data_although_ids_may_repeat(site):
    frame = patients(16, 700)
    frame["id"] = frame.id.mask(between(frame, 0) & (frame.id % 2 == 0) & (frame.died == 0))
    load(site, frame, predictions={"repeats": "all"})
    assert replay(site, -1) == []
    (incident,) = replay(site, 3)
    assert (incident.kind, incident.since) == ("bad_data", day(0))
    assert "have no id" in incident.summary


@pytest.mark.long
def test_weekends_and_a_holiday_are_no_stop(site):
    frame = patients(16, 350)
    load(site, frame[(frame["at"].dt.day_of_week < 5) & ~between(frame, 4, 8)])
    assert replay(site, -1, 5, 7, 8, 9) == []


@pytest.mark.parametrize(("late", "every"), [(32, 1), (6, 1), (3, 7), (32, 14)])
@pytest.mark.slow
def test_a_table_that_is_filled_late_is_reported_only_until_its_delay_is_known(site, late, every):
    frame = patients(19, 350)
    for number in (0, 1, 4, 6, 8, 14, 17, 20, 27, 29):
        load(site, frame[~between(frame, number // every * every - late)])
        (first_run,) = replay(site, number)
    assert first_run.evidence.may_be_late and first_run.closed
    assert site.store.status().recent.delay_days >= late


@pytest.mark.slow
def test_a_late_table_that_stops_is_still_reported(site):
    frame = patients(16, 350)
    for number in (0, 1, 2, 3, 4, 7):
        load(site, frame[~between(frame, min(number, 4) - 5)])
        found = replay(site, number)
    assert kinds(each for each in found if not each.closed) == [("no_data", "all")]
    assert found[-1].since == day(-1)


@pytest.mark.long
def test_a_stop_just_before_the_first_run_is_reported_at_once(site):
    frame = patients(15, 350)
    load(site, frame[~between(frame, 0)])
    (stop,) = replay(site, 4, 13)
    assert stop.opened <= day(4)
    assert (stop.kind, stop.since, stop.closed) == ("no_data", day(0), None)
    assert stop.evidence.may_be_late
    load(site, patients(17, 350).pipe(lambda later: later[~between(later, 0, 13)]))
    assert replay(site, 15)[0].details["ended"] == "recovered"


def test_a_stated_delay_needs_no_earlier_run(site):
    frame = patients(15, 350)
    load(site, frame[~between(frame, 0)], predictions={"delay": "2 days"})
    assert replay(site, 3) == []
    assert kinds(replay(site, 4)) == [("no_data", "all")]


@pytest.mark.long
def test_exclude_silences_and_withdraws(site):
    frame = patients(16, 350)
    frame.loc[between(frame, 0), "risk"] = np.nan
    load(site, frame)
    replay(site, -1, 2)
    site.set(exclude=[{"from": day(0), "before": day(30), "why": "Migration"}])
    (bad,) = replay(site, 3, 8)
    assert "Migration" in bad.withdrawn
    assert told(site) == [("bad_data", "opened"), ("bad_data", "closed")]


@pytest.mark.slow
def test_the_suite_runs_on_days_without_outcomes(site):
    frame = patients(15, 350)
    frame.loc[between(frame, 0) & (frame.site == "north"), "lab"] *= 88
    rules = {
        "expect_column_values_to_be_between": {"column": "lab", "max_value": 5},
        "expect_table_row_count_to_be_between": {"min_value": 300},
    }
    suite = {"expectations": [{"type": name, "kwargs": given} for name, given in rules.items()]}
    (site.folder / "suite.json").write_text(json.dumps(suite))
    load(site, frame, quality={"suite": "suite.json"}, segments=["site"])
    site.set(outcomes={"delay": "12 months"})
    assert replay(site, -1) == []
    (bad,) = replay(site, 2)
    assert (bad.kind, bad.segment) == ("bad_data", "site=north")
    assert "to_be_between on lab" in bad.summary


@pytest.mark.long
def test_it_is_no_stop_when_rows_no_longer_lack_their_segment(site):
    frame = patients(22, 700)
    frame.loc[~between(frame, 0) & (frame.id % 2 == 0), "site"] = None
    load(site, frame, segments=["site"])
    assert replay(site, -1, 3, 55) == []
    assert site.statuses("site=(missing)")[-1] == "no_data"


def test_a_feed_that_died_weeks_before_the_first_run_is_no_data(site):
    frame = patients(15, 350)
    load(site, frame[~between(frame, 0)])
    (stop,) = replay(site, 23)
    assert (stop.kind, stop.since) == ("no_data", day(0))
    assert site.store.status().assessment.status == "no_data"


@pytest.mark.long
@pytest.mark.parametrize(("window", "months"), [("month", 1), ("quarter", 3)])
def test_a_model_that_is_scored_in_batches_has_stopped_once_it_misses_two(site, window, months):
    starts = pd.date_range("2024-01-01", periods=5, freq=f"{months}MS")
    frame = patients(5, 300).assign(at=starts.repeat(300))
    load(site, frame, window=window, reference=None, outcomes={"delay": "12 months"})
    for last, number in ((starts[0], 0), (starts[-1], 0), (starts[-1], 1)):
        site.run(as_of=(last + pd.DateOffset(months=months * (1 + number), days=-3)).date())
    assert site.store.incidents() == []
    site.run(as_of=(starts[-1] + pd.DateOffset(months=2 * months, days=6)).date())
    assert kinds(site.store.incidents()) == [("no_data", "all")]
