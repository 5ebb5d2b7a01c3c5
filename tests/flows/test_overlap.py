"""A second run gets in between two steps of the first."""

from prefect_calibration.flows import catch_up
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.recalibrations import empty_register
from prefect_calibration.tasks import read
from prefect_calibration.tasks.past import StoredPast
from tests.flows.steps import read_without_judging
from tests.site import stream, week

SPOIL_WEEK_5 = "UPDATE scores SET risk = 999 WHERE id = 2001"


def after_first_call(monkeypatch, module, name, interruption):
    original = getattr(module, name)

    def interrupted(*args):
        monkeypatch.setattr(module, name, original)
        result = original(*args)
        interruption()
        return result

    monkeypatch.setattr(module, name, interrupted)


def test_a_window_that_both_have_read_is_stored_once(site, monkeypatch):
    site.load(stream(2))
    Database(site.monitor).bring_up_to_date()
    after_first_call(monkeypatch, read, "_panels", lambda: read_without_judging(site))
    read_without_judging(site)
    assert list(site.stored("readings").revision) == [1, 1]


def test_a_window_that_changes_after_its_check_is_checked_again(site, monkeypatch):
    def other_run():
        site.sql(SPOIL_WEEK_5)
        read_without_judging(site)

    site.load(stream(6))
    after_first_call(monkeypatch, catch_up, "check_quality", other_run)
    site.run()
    assert site.statuses()[4:] == ["ok", "bad_data"]


def test_recalibration_stops_before_a_window_that_has_yet_to_be_checked(site):
    site.load(stream(7))
    site.run()
    site.sql(SPOIL_WEEK_5)
    read_without_judging(site)
    monitor = site.monitor
    with Database(monitor).reading() as connection:
        past = StoredPast(connection, monitor, empty_register(monitor), muted=True)
        assert [window.start for window in past.windows] == [week(4)]
