"""Which windows a run reads, how many at once, and when it tries again."""

from datetime import UTC, date, datetime, timedelta
from unittest.mock import Mock

import pytest
from prefect.states import Failed

from prefect_calibration.core.threads import results_in_order
from prefect_calibration.engine.job import Host
from prefect_calibration.engine.plan import mature_windows
from prefect_calibration.engine.read import read_windows
from prefect_calibration.errors import InputError, TransientError
from prefect_calibration.tasks.steps import as_task
from tests.engine.steps import read_without_judging
from tests.site import START, stream, week


def revised(site):
    """The starts of the windows that have been stored more than once."""
    return sorted(site.stored("readings").query("revision > 1").window_start.dt.date)


@pytest.mark.parametrize(("zone", "hours"), [("Asia/Tokyo", 9), ("America/New_York", -5)])
def test_a_window_ends_at_midnight_in_the_monitors_zone(site, zone, hours):
    site.set(timezone=zone)
    midnight = datetime(2024, 1, 8, tzinfo=UTC) - timedelta(hours=hours)
    assert mature_windows(site.monitor, START, midnight - timedelta(seconds=1)) == []
    assert len(mature_windows(site.monitor, START, midnight)) == 1


def test_a_day_in_the_future_does_not_make_a_window_mature(site):
    site.load(stream(1))
    site.set(until=None, reference=None, window="quarter")
    site.run(as_of=date.today() + timedelta(days=400))
    assert site.store.history("all")[-1].verdict.window.end <= datetime.now(UTC).date()


def test_the_latest_windows_are_always_read_again_and_older_ones_in_turn(site, monkeypatch):
    site.load(stream(7))
    site.run()
    # Each run has room for one of the three older windows. Only the last of them changes.
    monkeypatch.setattr("prefect_calibration.engine.plan.COMPLETE_ROW_BUDGET", 400)
    site.sql(f"UPDATE scores SET risk = risk / 2 WHERE at >= '{week(2)}'")
    for first in (3, 3, 2):
        read_without_judging(site)
        assert revised(site) == [week(number) for number in range(first, 7)]


def test_a_score_that_moves_to_another_day_of_its_window_makes_a_revision(site):
    site.load(stream(2))
    site.sql("UPDATE scores SET at = '2024-01-02 12:00:00' WHERE id = 1")
    read_without_judging(site)
    site.sql("UPDATE scores SET at = '2024-01-03 12:00:00' WHERE id = 1")
    read_without_judging(site)
    assert revised(site) == [START]


def test_a_failed_read_starts_no_more():
    failing, running, unstarted = Mock(), Mock(), Mock()
    failing.result.side_effect = InputError("No.")
    futures = iter([failing, running, unstarted])
    with pytest.raises(InputError):
        list(results_in_order(futures, at_once=2))
    assert list(futures) == [unstarted]


@pytest.mark.parametrize(
    ("error", "is_retried"), [(TransientError, True), (InputError, False), (KeyError, False)]
)
def test_only_a_transient_fault_is_tried_again(error, is_retried, monkeypatch):
    task = as_task(read_windows)
    assert task.retry_condition_fn(None, None, Failed(data=error("No."))) == is_retried
    monkeypatch.setattr("prefect_calibration.engine.job.RETRY_SECONDS", [0, 0])
    step = Mock(side_effect=error("No."))
    with pytest.raises(error):
        Host().step(step)()
    assert step.call_count == (3 if is_retried else 1)
