"""`init`, how `validate` and `run` end, and what they load."""

import os
import subprocess
import sys

import pytest

from prefect_calibration import Monitor
from tests.site import shift, stream


def test_the_starter_is_valid_once_its_tables_exist(site, monkeypatch):
    frame = stream(6).rename(columns={"id": "encounter_id", "at": "scored_at", "died": "outcome"})
    site.write("predictions", frame.drop(columns="outcome"))
    site.write("outcomes", frame[["encounter_id", "outcome"]])
    monkeypatch.setenv("WAREHOUSE_URL", site.settings["source"])
    monkeypatch.chdir(site.folder)
    assert site.command("init").exit_code == 0
    result = site.command("validate", "monitor.yml")
    assert result.exit_code == 0
    assert "2,400 predictions with an outcome" in result.stdout
    assert not (site.folder / "calibration.db").exists()


def test_init_overwrites_nothing(site):
    mine = site.folder / "mine.yml"
    mine.write_text("mine")
    assert site.command("init", mine).exit_code == 2
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("command", ["validate", "run"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predictions": {"table": "score"}}, "Did you mean 'scores'?"),
        ({"outcomes": {"value": "dead"}}, "outcomes.value: results has no column 'dead'"),
        ({"source": "${NO_SUCH_VARIABLE}"}, "NO_SUCH_VARIABLE is not set"),
        ({"source": "sqlite:///absent.db"}, "there is no file"),
        ({"store": "sqlite:///absent/store.db"}, "there is no folder"),
        ({"reference": {"from": "2023-01-02", "before": "2023-02-06"}}, "reference"),
        ({"predictions": {"value": "id"}}, "predictions.scale"),
    ],
)
def test_bad_input_gets_one_message(site, command, settings, message):
    site.load(stream(5))
    site.set(**settings)
    result = site.command(command, "CONFIG")
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert (result.exit_code, len(errors)) == (2, 1)
    assert message in errors[0]
    assert "Traceback" not in result.output


def test_one_monitors_failure_does_not_stop_the_next(site):
    site.load(stream(5))
    result = site.command("run", site.folder / "absent.yml", "CONFIG")
    assert result.exit_code == 2
    assert len(site.statuses()) == 5


def test_an_unexpected_fault_in_reading_one_file_does_not_stop_the_next(site, monkeypatch):
    site.load(stream(5))
    read = Monitor.from_file
    monkeypatch.setattr(Monitor, "from_file", lambda p: 1 / 0 if p.stem == "odd" else read(p))
    result = site.command("run", "odd.yml", "CONFIG")
    assert result.exit_code == 1
    assert "ZeroDivisionError" in result.stderr
    assert len(site.statuses()) == 5


def test_drift_fails_a_run_only_on_request(site):
    site.load(stream(6, 800, truth=shift(-1.5, 4)))
    assert site.command("run", "CONFIG").exit_code == 0
    assert site.command("run", "CONFIG", "--fail-on-drift").exit_code == 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import prefect_calibration.cli", {"numpy", "pydantic", "rich", "prefect", "sqlalchemy"}),
        ("import prefect_calibration.results.store", {"prefect", "pandas", "scipy", "alembic"}),
        ("import prefect_calibration.flows", {"great_expectations", "matplotlib", "pandas"}),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, unwanted):
    listing = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    assert unwanted & set(loaded) == set()


def test_a_name_that_the_locale_lacks_is_still_printed(site):
    site.set(name="Zoë")
    command = [sys.executable, "-m", "prefect_calibration", "status", site.config]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"Zo\xeb")
