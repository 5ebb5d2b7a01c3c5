"""The latest days, in each database and for each shape of table and kind of model."""

import pandas as pd
import pytest
import sqlalchemy as sa

from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.windows import Window, each_day
from prefect_calibration.sources.days import days_of_window, read_arrivals, read_days
from prefect_calibration.sources.source import Source
from tests.detectors.recent_days import between, day, kinds, load, patients, replay
from tests.site import START, shift, stream, week
from tests.sources.reading import read


@pytest.mark.parametrize("shape", ["events", "beside", "twice"])
def test_each_event_arrives_once_on_the_day_it_was_recorded(any_site, shape):
    site, frame = any_site, patients(3, 200)
    load(site, frame, segments=["site"], timezone="Asia/Tokyo")
    events = frame[frame.died == 1]
    if shape == "beside":
        site.write("scores", frame)
        site.set(outcomes={"table": None, "value": "died", "missing": None})
    elif shape == "twice":
        times = ["died_at", "loaded_at"]
        again = events.assign(**{name: events[name] + pd.Timedelta(days=9) for name in times})
        both = pd.concat([events, again])[["id", *times]]
        if site.engine.dialect.name == "postgresql":
            both[times] = both[times].apply(lambda times: times.dt.tz_localize("Asia/Tokyo"))
        site.write("results", both, died_at=sa.DateTime(True), loaded_at=sa.DateTime(True))
    seen = Window(week(2), week(4))
    found = read_arrivals(Source(site.monitor), Window(START, week(3)), seen)
    new = events[events.loaded_at.between(pd.Timestamp(seen.start), pd.Timestamp(seen.end))]
    for series, rows in ((OVERALL, new), (Series.of("site", "north"), new[new.site == "north"])):
        days = rows[["loaded_at", "at", "died_at"]].map(pd.Timestamp.toordinal)
        assert {tuple(cell[:3]): cell[3] for cell in found[series]} == days.value_counts().to_dict()


@pytest.mark.slow
def test_an_early_warning_in_each_database(any_site):
    load(any_site, patients(16, 500, truth=shift(1.5, 14)), features=["lab"])
    assert kinds(replay(any_site, 14, 14)) == [("early", "all")]


@pytest.mark.parametrize("kind", ["regression", "rate", "multiclass", "weighted", "versions"])
@pytest.mark.slow
def test_scores_that_jump_are_a_shift_for_every_kind(site, kind):
    frame = patients(15, 500)
    frame.loc[between(frame, 0), "risk"] /= 4
    frame = frame.assign(safe=1 - frame.risk, w=1000.0 + 500 * (frame.id % 3), version="v1")
    load(site, frame, drift={"early": kind != "versions"})
    if kind == "weighted":
        site.set(predictions={"weight": "w"})
    elif kind == "versions":
        site.set(predictions={"version": "version"})
    else:
        site.write("results", frame[["id", "died"]])
        site.settings["outcomes"] = {"table": "results", "value": "died", "delay": "32 days"}
        site.set(kind=kind)
    if kind == "multiclass":
        site.set(predictions={"value": {"0": "safe", "1": "risk"}})
    (jump,) = replay(site, 4)
    assert (jump.kind, jump.since) == ("shift", day(0))


def test_a_new_version_is_judged_against_perfect_calibration(site):
    frame = patients(16, 700)
    is_new = between(frame, 0)
    frame["version"] = is_new.map({False: "v1", True: "v2"})
    frame.loc[is_new, "risk"] /= 4
    load(site, frame, predictions={"version": "version"})
    assert kinds(replay(site, 14)) == [("early", "v2 / all"), ("shift", "v2 / all")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"predictions": {"weight": "w", "version": "version", "challengers": ["safe"]}},
        {"predictions": {"count": "w"}},
        {"kind": "regression"},
        {"kind": "rate", "predictions": {"exposure": "w"}},
        {"kind": "multiclass", "predictions": {"value": {"0": "safe", "1": "risk"}}},
    ],
)
def test_the_days_of_a_window_are_those_that_a_query_finds(any_site, settings):
    frame = stream(1, 900).loc[lambda rows: rows["at"].dt.day != 3]
    frame = frame.assign(safe=1 - frame.risk, w=1 + frame.id % 3, version=frame.id % 2)
    any_site.load(frame)
    any_site.set(segments=["site"], **settings)
    source, (window,) = Source(any_site.monitor), read(any_site, 1)
    split = days_of_window(source.monitor, window)
    queried = read_days(source, each_day(window.window), {}, {})
    for mine, theirs in zip(split.values(), queried, strict=True):
        assert set(mine.series) == set(theirs.series)
        assert vars(mine.data) | {"scores": {}} == vars(theirs.data) | {"scores": {}}
        assert mine.data.scores.keys() == theirs.data.scores.keys()
        for name, cells in theirs.data.scores.items():
            assert mine.data.scores[name] == pytest.approx(cells, rel=1e-12)


def test_a_day_with_a_missing_outcome_keeps_all_its_predictions(site):
    frame = stream(6)
    site.load(frame)
    site.sql("DELETE FROM results WHERE id % 700 = 0")
    site.set(until=None)
    site.run(as_of=week(6))
    with site.store.database.reading(site.monitor) as stored:
        sizes = {day: data.size() for day, data in stored.days.all().items()}
    assert sizes == frame["at"].dt.date.value_counts().to_dict()
