"""A history goes on only with a source that holds its rows."""

import pytest

from prefect_calibration.engine import pipeline
from prefect_calibration.engine.source_identity import _address_hash
from prefect_calibration.errors import InputError
from prefect_calibration.sources.source import Source
from tests.conftest import new_database
from tests.engine.test_overlap import after_first_call
from tests.site import START, Site, history, shift, stream, week


def beside(site, url=None):
    """The same name and store, with another source."""
    url = url or f"sqlite:///{site.folder}/elsewhere.db"
    folder = site.folder / "other"
    folder.mkdir()
    return Site(folder, url, site.settings["store"])


def sources(site):
    return [each for each in site.store.decisions() if each.kind == "source"]


@pytest.mark.long
def test_other_rows_stop_the_run_until_since_takes_them(any_site):
    staging = any_site
    staging.load(stream(8, 900))
    staging.run()
    before = history(staging.config)
    with new_database(staging.engine.name, staging.folder) as url:
        production = beside(staging, url)
        production.load(stream(8, 600, truth=shift(-1.2, 5), seed=1))
        for command in ("run", "validate"):
            result = production.command(command, "CONFIG")
            assert result.exit_code == 2
            assert "new name" in result.stderr
            assert f"--since {START}" in result.stderr
        assert history(staging.config) == before
        assert production.run(since=START).has_drift
        assert production.run().has_drift
    assert [result.panel.rows for result in production.store.history()] == [600] * 8
    assert [(d.day, d.details["replaces"]) for d in sources(production)[1:]] == [(START, True)]
    assert production.engine.url.database not in staging.stored("decisions").to_csv()
    with pytest.raises(InputError, match="new name"):
        staging.run()


OTHERS = {
    "as many other people": lambda: stream(8, seed=1),
    "the same scores with other outcomes": lambda: stream(8, truth=shift(-1, 6)),
    "a sample": lambda: stream(8)[::2],
    "only later rows": lambda: stream(10)[8 * 400 :],
    "only earlier rows": lambda: stream(8)[: 5 * 400],
}


@pytest.mark.long
@pytest.mark.parametrize("other", OTHERS)
def test_what_counts_as_other_rows(site, other):
    site.load(stream(8))
    site.run()
    second = beside(site)
    second.load(OTHERS[other]())
    with pytest.raises(InputError, match="new name"):
        second.run()


@pytest.mark.long
@pytest.mark.parametrize("missing", ["unknown", "no_event"])
def test_a_copy_carries_on_with_late_outcomes_and_without_old_rows(any_site, missing):
    frame = stream(8, 1000)
    listed = frame if missing == "unknown" else frame.query("died == 1")
    any_site.load(frame[:7000])
    any_site.write("results", listed.query("id % 15 > 0")[["id", "died"]])
    any_site.set(outcomes={"missing": missing})
    any_site.run()
    copy = beside(any_site)
    copy.load(frame[frame["at"] > "2024-01-25"])
    copy.write("results", listed[["id", "died"]])
    copy.set(outcomes={"missing": missing})
    assert copy.run().latest[0].verdict.window.start == week(7)
    assert [each.details["replaces"] for each in sources(copy)] == [False, False]


def test_a_new_password_is_the_same_address(site):
    def address(url):
        site.set(source=url)
        return _address_hash(Source(site.monitor))

    one = address("postgresql://ann:old@127.0.0.1/live")
    assert one == address("postgresql://ann:new@127.0.0.1/live?sslpassword=key")
    assert one != address("postgresql://ann:old@127.0.0.1/live?options=-csearch_path%3Dtest")


@pytest.mark.long
def test_windows_before_since_keep_the_old_sources_rows(site):
    site.load(stream(8))
    site.run()
    second = beside(site)
    second.load(stream(9, 500, seed=1))
    second.run(since=week(6), as_of=week(7))
    second.run()
    assert [result.panel.rows for result in site.store.history()][:8] == [400] * 6 + [500] * 2
    second.run(since=START)
    assert [result.panel.rows for result in second.store.history()] == [500] * 9


def test_a_store_that_logged_no_source_refuses_other_rows(site):
    site.load(stream(6))
    site.run()
    with site.store.database.connector.engine.begin() as connection:
        connection.exec_driver_sql("DELETE FROM calibration_decisions")
    second = beside(site)
    second.load(stream(6, seed=1))
    with pytest.raises(InputError, match="new name"):
        second.run()


def test_of_two_first_runs_at_once_only_one_writes(site, monkeypatch):
    site.load(stream(5))
    second = beside(site)
    second.load(stream(5, 500, seed=1))
    after_first_call(monkeypatch, pipeline, "plan_reads", second.run)
    with pytest.raises(InputError, match="name of its own"):
        site.run()
    assert {result.panel.rows for result in site.store.history()} == {500}
