"""Each quality check, on the counts that the database makes."""

from datetime import timedelta

import pytest

from prefect_calibration.core.window_data import RowCounts
from prefect_calibration.core.windows import windows_between
from prefect_calibration.quality.checks import find_problems
from tests.site import START, stream, week

SOUND = RowCounts(usable=1000)


def problems(site, row_counts):
    """Reasons by the window's number and by segment."""
    monitor = site.monitor
    windows = list(windows_between(START, week(100), monitor.window))
    found = find_problems(monitor, dict(zip(windows, row_counts, strict=False)))
    return {i: found[window.start] for i, window in enumerate(windows) if window.start in found}


def test_over_one_bad_row_in_a_hundred_fails_its_window_alone(site):
    keys = {
        "no_id": "predictions.id",
        "repeated": "predictions.repeats",
        "no_score": "predictions.value",
        "bad_score": "predictions.value",
        "conflicting": "outcomes.time",
        "bad_outcome": "outcomes.value",
        "untimed": "outcomes.time",
    }
    found = problems(
        site, [*(RowCounts(usable=1000 - n, **{key: n}) for n in (11, 10) for key in keys), SOUND]
    )
    assert list(found) == list(range(len(keys)))
    for key, window in zip(keys.values(), found.values(), strict=True):
        (reason,) = window["all"]
        assert reason.startswith(f"{key}: 11 of 1,000 predictions ")


def test_no_windows_and_empty_ones_pass(site):
    assert problems(site, []) == problems(site, [RowCounts()]) == {}


def test_the_share_of_missing_outcomes(site):
    row_counts = [RowCounts(usable=100 - n, no_outcome=n) for n in (10, 11, 29)]
    found = problems(site, row_counts)
    assert list(found) == [1, 2]
    assert "11 of 100 predictions (11%) have no outcome" in found[1]["all"][0]
    site.set(quality={"max_missing_outcomes": "29%"})
    assert problems(site, row_counts) == {}


def test_a_segment_without_outcomes_fails_alone(site):
    segments = {"site=a": [930, 0], "site=b": [60, 60], "site=c": [10, 2]}
    found = problems(site, [RowCounts(usable=938, no_outcome=62, segments=segments)])
    assert list(found[0]) == ["site=b"]


def test_a_renamed_label(site):
    site.set(outcomes={"event": "died"})
    labels = [["alive"]] * 3 + [[], ["living"], ["alive", "moved"]]
    assert list(problems(site, [RowCounts(usable=100, labels=seen) for seen in labels])) == [4, 5]


@pytest.mark.parametrize(
    ("volumes", "failing"),
    [
        ([1000] * 5 + [249, 250, 1000, 5000], [5]),
        ([1000] * 5 + [100] * 6, [5, 6, 7]),
        ([1000] * 4 + [9000] * 5 + [1000], []),
        ([20] * 5 + [1], []),
        ([50] + [1000] * 5, []),
    ],
    ids=["one week", "a lasting drop", "back to the reference", "too few to tell", "a part week"],
)
def test_volume(site, volumes, failing):
    found = problems(site, [RowCounts(usable=count) for count in volumes])
    assert list(found) == failing
    assert all("quality.min_volume" in window["all"][0] for window in found.values())


def test_the_least_volume_is_a_setting(site):
    site.set(quality={"min_volume": "80%"})
    assert list(problems(site, [RowCounts(usable=n) for n in [1000] * 5 + [800, 799]])) == [6]


def test_quiet_weekends_are_no_drop_in_volume(site):
    site.set(window="day")
    volumes = [1000] * 5 + [100] * 2
    volumes = volumes * 5 + [100] + volumes[1:]
    assert list(problems(site, [RowCounts(usable=count) for count in volumes])) == [35]


def test_a_reference_week_without_labels_is_left_out(site):
    frame = stream(6)
    site.load(frame.assign(died=frame.died.where((frame.index // 400 != 1) & (frame.id % 10 > 0))))
    site.run(as_of=week(6) + timedelta(days=1))
    assert site.statuses() == ["reference", "bad_data", *["reference"] * 2, *["inconclusive"] * 2]
    assert site.store.reference()["all"].rows == 3 * 360
    history = [result.to_dict() for result in site.store.history()]
    assert "400 of 400 predictions (100%) have no outcome" in " ".join(history[1]["reasons"])
    assert (history[5]["rows"], history[5]["missing_share"]) == (360, 0.1)


@pytest.mark.parametrize(("rows", "most"), [(1, 0), (5, 2), (12, 4), (65, 10), (200, 20)])
def test_a_small_window_may_lack_outcomes_by_chance(site, rows, most):
    row_counts = [RowCounts(usable=rows - n, no_outcome=n) for n in (most, most + 1)]
    assert list(problems(site, row_counts)) == [1]
