"""Two files with one name and one store do not pass for each other."""

import shutil

import pytest

from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import decide_and_report, recalibrate
from prefect_calibration.errors import InputError
from tests.engine.test_other_source import beside
from tests.site import START, history, run, shift, stream

COMMANDS = [
    "status CONFIG",
    "status CONFIG --json",
    "history CONFIG",
    "incidents CONFIG",
    "audit CONFIG",
    "report CONFIG",
    "recalibration list CONFIG",
    "recalibration export CONFIG",
    "acknowledge CONFIG 817f8bf6 --note mine",
    "validate CONFIG",
    "run CONFIG",
]


def assert_refused(second):
    # The flows come here without the commands' own look at the store.
    for decide in (recalibrate, lambda job: decide_and_report(job, lambda registry: registry)):
        with Job(second.monitor) as job, pytest.raises(InputError, match="new name"):
            decide(job)
    for command in COMMANDS:
        result = second.command(*command.split())
        assert (result.exit_code, "new name" in result.stderr) == (2, True), command
    assert 'state="unreadable"} 1.0' in second.command("status", "CONFIG", "--prometheus").stdout


@pytest.mark.long
def test_another_source_is_not_shown_the_stored_results(any_site):
    any_site.load(stream(6))
    any_site.run()
    second = beside(any_site)
    second.load(stream(6, truth=shift(-1.2, 4), seed=1))
    assert_refused(second)
    assert any_site.command("status", "CONFIG").exit_code == 0


def test_results_are_shown_for_a_copy_and_without_any_source(site, caplog):
    site.load(stream(6))
    site.run()
    copy = beside(site)
    copy.load(stream(6))
    for source in (copy.settings["source"], "${NEVER_SET}", {"block": "secret/warehouse"}):
        copy.settings["source"] = source
        assert copy.command("status", "CONFIG").stdout.startswith("mortality: ok")
    assert "another monitor's" not in caplog.text
    copy.sql("DROP TABLE scores")
    copy.settings["source"] = str(copy.engine.url)
    assert copy.command("status", "CONFIG").stdout.startswith("mortality: ok")
    assert "another monitor's" in caplog.text


@pytest.fixture
def two_files(any_site):
    """The first has found drift. The second is its copy, on another table."""
    any_site.load(stream(8, 700, truth=shift(-1.2, 5)))
    assert any_site.run().has_drift
    second = beside(any_site, any_site.settings["source"])
    second.write("other", stream(8, 600, seed=1))
    second.settings = any_site.settings.copy()
    second.set(predictions={"table": "other"}, outcomes={"table": None})
    return any_site, second


@pytest.mark.long
def test_a_second_file_on_another_table_is_refused_and_changes_nothing(two_files):
    first, second = two_files
    before = history(first.config), first.store.status()
    assert_refused(second)
    assert (history(first.config), first.store.status()) == before
    assert not second.run(since=START).has_drift
    assert not second.run().has_drift
    with pytest.raises(InputError, match="new name"):
        first.run()


def test_an_edit_is_no_second_file_though_the_file_is_renamed(site):
    site.load(stream(6))
    site.run()
    site.write("other", stream(6, 500, seed=1))
    site.set(predictions={"table": "other"}, outcomes={"table": None})
    assert site.run().latest[0].panel.rows == 500
    site.set(predictions={"table": "scores"}, outcomes={"table": "results"})
    assert run(site.config.rename(site.folder / "renamed.yml")).latest[0].panel.rows == 400


def test_a_second_file_is_found_in_a_fresh_checkout(site):
    site.load(stream(5))
    old, new = site.folder / "old", site.folder / "new"
    old.mkdir()
    run(site.config.rename(old / "first.yml"))
    shutil.move(old, new)
    site.set(predictions={"repeats": "first"})
    with pytest.raises(InputError, match=r"first\.yml"):
        run(site.config.rename(new / "second.yml"))
