"""A table of events that stops being filled is bad data, not drift."""

from datetime import datetime, timedelta
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.window_data import RowCounts
from prefect_calibration.core.windows import windows_between
from prefect_calibration.quality.checks import stalled_windows, unmatched_windows
from tests.site import START, shift, stream, week


def load(site, frame, *, delay, stall=None, time=None):
    """Events are recorded up to `delay` days after their score, and not from `stall` on."""
    site.load(frame)
    lag = np.random.default_rng(0).uniform(0, delay, len(frame))
    events = frame.assign(noted=frame["at"] + pd.to_timedelta(lag, unit="D")).query("died == 1")
    if stall:
        events = events[events.noted < str(stall)]
    site.write("results", events[["id", "noted"]])
    site.set(outcomes={"value": None, "missing": "no_event", "time": time})
    site.set(outcomes={"delay": f"{delay} days"})


def kinds(site):
    return {incident.kind for incident in site.store.incidents()}


@pytest.mark.long
@pytest.mark.parametrize(("delay", "time"), [(0, "noted"), (21, None)])
def test_a_stalled_feed_and_its_repair(site, delay, time):
    frame = stream(12, 1000)
    load(site, frame, delay=delay, stall=week(9) + timedelta(days=3), time=time)
    site.run()
    statuses = site.statuses()
    assert statuses[4:6] + statuses[9:] == ["ok"] * 2 + ["bad_data"] * 3
    assert kinds(site) == {"bad_data"}
    assert "seems to be no longer loaded" in " ".join(site.store.history()[-1].verdict.reasons)
    load(site, frame, delay=delay, time=time)
    site.run()
    assert site.statuses()[4:] == ["ok"] * 8


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "time"), [(0, None), (21, "noted")])
def test_week_by_week_no_run_calls_it_drift(site, delay, time):
    frame, stall = stream(12, 1000), week(8) + timedelta(days=3)
    for number in range(8, 13):
        load(site, frame, delay=delay, stall=min(stall, week(number)), time=time)
        assert not site.run(as_of=week(number)).has_drift
    assert site.statuses()[-1] == "bad_data"
    assert not any(topic.startswith("drift") for topic in site.stored("findings").topic)


@pytest.mark.long
def test_without_their_times_a_table_that_stops_growing_is_not_drift(site):
    frame = stream(12, 1000)
    for number in (8, 9, 11, 12, 13):
        load(site, frame, delay=28, stall=min(week(9), week(number)))
        with patch("prefect_calibration.engine.plan.datetime") as clock:
            clock.now.return_value = datetime.combine(week(number), datetime.min.time())
            assert not site.run(as_of=week(number)).has_drift
    assert site.statuses()[-2:] == ["bad_data"] * 2


def test_without_their_times_a_replay_still_finds_drift(site):
    load(site, stream(9, 1000, truth=shift(-1.5, 6)), delay=14)
    site.set(recalibration={"propose": "manual"})
    site.run(as_of=week(7))
    assert site.run(as_of=week(11)).has_drift


@pytest.mark.slow
def test_a_stall_from_before_the_first_run_looks_like_drift_until_the_silence_shows(site):
    load(site, stream(12, 2000), delay=28, stall=week(9))
    assert site.run(as_of=week(12)).has_drift
    status = site.run(as_of=week(14))
    assert not status.has_drift
    assert status.recalibrations.active is None
    assert site.statuses()[-3:] == ["bad_data"] * 3


def test_a_real_fall_in_events_is_drift(site):
    load(site, stream(9, 1000, truth=shift(-1.5, 6)), delay=14, time="noted")
    site.set(recalibration={"propose": "manual"})
    site.run()
    assert site.statuses()[6:] == ["drift"] * 3


def counts_by_window(events, expected):
    days = [(START.toordinal() + i, count, expected) for i, count in enumerate(events)]
    windows = windows_between(START, START + timedelta(days=len(days)), "week")
    return {w: RowCounts(usable=100, days=days[7 * i : 7 * i + 7]) for i, w in enumerate(windows)}


@pytest.mark.parametrize("per_day", [0.1, 1, 30])
def test_chance_seldom_looks_like_a_stall(site, per_day):
    random, monitor = np.random.default_rng(0), site.monitor
    alarms = 0
    for _ in range(100):
        year = counts_by_window(random.poisson(per_day, 364), per_day)
        alarms += bool([*stalled_windows(monitor, year, None), *unmatched_windows(year)])
    assert alarms <= 2


@pytest.mark.parametrize(("since", "stalled"), [([], [week(10)]), ([2] * 7, [])])
def test_a_silence_that_goes_on_needs_fewer_due_events_than_one_that_ended(site, since, stalled):
    found = stalled_windows(site.monitor, counts_by_window([2] * 70 + [0] * 7 + since, 2), None)
    assert [window.start for window, _ in found] == stalled


def test_a_gap_that_was_never_filled_stays_bad(site):
    events = [10] * 38 + [0] * 14 + [10] * 25
    found = stalled_windows(site.monitor, counts_by_window(events, 10), None)
    assert [window.start for window, _ in found] == [week(5), week(6), week(7)]
