"""The block, the tasks, stored reports and `monitor_many`, on the temporary server."""

import json
import pickle
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
import yaml
from prefect import flow
from prefect.blocks.system import Secret
from prefect.filesystems import LocalFileSystem, RemoteFileSystem

from prefect_calibration import CalibrationMonitor, Monitor, Store
from prefect_calibration.errors import CalibrationError, GateError, InputError
from prefect_calibration.flows import monitor_calibration, monitor_many
from prefect_calibration.server.client import api_client, ensure_server
from prefect_calibration.tasks import (
    apply_recalibration,
    check_calibration,
    get_status,
    measure_calibration,
)
from tests.recalibration.sites import drifting, load
from tests.site import stream


def saved(block):
    name = uuid4().hex
    with ensure_server():
        block.save(name)
    return f"{block.get_block_type_slug()}/{name}"


def artifact(key):
    with api_client() as client:
        return next(each.data for each in client.read_latest_artifacts() if each.key == key)


@pytest.mark.parametrize(
    "line",
    [
        "source: postgresql://ana:hunter2@db/x",
        "source: postgresql://ana@x.org:hunter2@db/x",
        "source: postgresql://${USER}:hunter2@db/x",
        "source: postgresql://ana:hun/ter2hunter2@db/x",
        "source: bigquery://project?credentials_base64=hunter2",
        "alerts: ['slack://T000/B000/hunter2/${CHANNEL}']",
        "predictions: {query: \"SELECT * FROM dblink('host=db password=hunter2', 'q')\"}",
        "# was: mysql://ana:hunter2@db/x",
        "store: postgresql://db/x?password=hunter2",
        "source: mssql+pyodbc:///?odbc_connect=UID%3Dana%3BPWD%3Dhunter2",
        "source: databricks://token:hunter2@host",
        "report_url: https://x.org/r.html?sig=hunter2",
        "alerts: {url: 'slack://T1JJ3T3L2/A1BRTD4JD/hunter2hunter2hunter2'}",
        "alerts: [{webhook: 'https://hooks.slack.com/services/T1JJ3T3L2/A1BRTD4JD/hunter2hunter2'}]",
        "alerts: [{url: 'pagerduty://hunter2@hunter2'}]",
    ],
)
def test_the_block_refuses_a_literal_secret_without_repeating_it(line):
    with pytest.raises(ValueError, match=r"holds a .*token") as caught:
        CalibrationMonitor(settings=f"name: x\n{line}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "source: postgresql://ana:${PASSWORD}@db:5432/x",
        "source: postgresql://ana@db:5432/x?password=${PASSWORD}",
        "alerts: [{url: 'pagerduty://${KEY}@${API}'}, {webhook: 'http://127.0.0.1:80/a@b'}]",
        "predictions: {query: 'SELECT * FROM a JOIN b ON a.key=b.key'}",
        "predictions: {query: 'SELECT * FROM a WHERE a.patient_token=b.token AND has_password=1'}",
        "alerts: [{url: 'mailto://smtp.example.org:25?from=a@example.org&to=b@example.org'}]",
    ],
)
def test_the_block_takes_what_is_no_secret(line):
    assert CalibrationMonitor(settings=line).settings == line


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake", [{"windw": "week"}, {"kind": "binry"}, {"outcomes": {"delay": 3}}]
)
def test_a_mistake_in_a_block_gets_the_message_of_a_file(site, mistake):
    site.set(**mistake)
    location = saved(CalibrationMonitor(settings=site.config.read_text()))
    from_file, from_block = (site.command("validate", each) for each in ("CONFIG", location))
    assert from_file.exit_code == from_block.exit_code == 2
    assert from_block.stderr == from_file.stderr.replace(str(site.config), location)


@pytest.mark.slow
def test_commands_take_a_block_that_extends_another_and_reports_to_a_third(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    load(site, drifting(9))
    site.settings["source"] = {"block": saved(Secret(value=site.settings["source"]))}
    base = saved(CalibrationMonitor(settings=yaml.safe_dump(site.settings)))
    bucket = saved(RemoteFileSystem(basepath="memory://bucket/reports"))
    location = saved(CalibrationMonitor(settings=f"extends: {base}\nname: own\nreport: {bucket}"))
    assert monitor_calibration(location).has_drift
    with ensure_server():
        page = RemoteFileSystem.load(bucket.partition("/")[2]).read_path("own.html")
    assert b"The model has drifted" in page
    assert "(memory://bucket/reports/own.html)" in artifact("calibration-own-report")
    for words in (
        "validate",
        "run",
        "status",
        "history",
        "incidents",
        "audit",
        "report",
        "recalibration list",
        "suite",
    ):
        assert site.command(*words.split(), location).exit_code == 0, words
    assert site.command("acknowledge", location, "--all", "--note", "Known").exit_code == 0
    assert not Store(location).status().has_unacknowledged_drift


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ({"alerts": [{"deployment": "retrain/never"}]}, "no deployment of this name"),
        ({"alerts": [{"block": "slack-webhook/never"}]}, "no usable block"),
        ({"report": "local-file-system/never"}, "no usable block"),
    ],
)
def test_validate_finds_what_the_server_lacks(site, setting, problem):
    site.load(stream(5))
    site.set(**setting)
    result = site.command("validate", "CONFIG")
    assert (result.exit_code, problem in result.stderr) == (2, True)


@pytest.mark.slow
def test_monitor_many_goes_on_after_a_failure_and_writes_the_site_to_a_block(site, tmp_path):
    load(site, drifting(9))
    (folder := tmp_path / "monitors").mkdir()
    (folder / "shared.yml").write_text(
        yaml.safe_dump(site.settings | {"name": None, "owner": "Risk"})
    )
    (folder / "a.yml").write_text("extends: shared.yml\nname: a\npredictions: {value: nope}")
    (folder / "b.yml").write_text("extends: shared.yml\nname: b")
    bucket = saved(LocalFileSystem(basepath=str(tmp_path / "bucket")))
    with pytest.raises(CalibrationError, match=r"1 of 2 monitors failed: .*a\.yml"):
        monitor_many(folder, site="site", site_block=bucket)
    index = (tmp_path / "bucket/site/index.html").read_text()
    assert "Run failed" in index and "b.html" in index and "Owner: <bdi>Risk" in index
    assert (tmp_path / "bucket/site/index.html").as_uri() in artifact("calibration-site")


@pytest.mark.slow
def test_tasks_compose_and_leave_no_rows_behind(site, tmp_path):
    load(site, drifting(9))
    site.set(recalibration={"logged": "raw", "approval": "auto"})
    site.run()
    monitor, sample = Monitor.from_file(site.config), stream(1, 20_000)
    random = np.random.default_rng(0)
    prices = pd.DataFrame({"prediction": random.normal(size=200)})
    prices["outcome"] = prices.prediction + random.normal(size=200)

    @flow(persist_result=True, result_storage=saved(LocalFileSystem(basepath=str(tmp_path / "r"))))
    def own():
        columns = {"prediction": "risk", "outcome": "died"}
        assert check_calibration(sample, name="good", limits="auc>=0.7", **columns).verdict.passed
        panel = measure_calibration(prices, kind="regression", name="prices")
        assert str(round(prices.outcome[0], 3)) not in json.dumps(panel.to_dict())
        assert "points" not in pickle.loads(pickle.dumps(panel)).tables
        assert get_status(monitor).recalibrations.active
        corrected = apply_recalibration(monitor, sample)
        np.testing.assert_array_equal(corrected, site.store.active_map().apply(sample.risk))
        check_calibration(sample.assign(risk=corrected), name="bad", **columns)

    with ensure_server(), pytest.raises(GateError, match=r"bad did not pass the gate.*understates"):
        own()
    assert "do not match" in artifact("calibration-sample-bad")
    assert all(each.stat().st_size < 5000 for each in (tmp_path / "r").glob("*"))
    with pytest.raises(InputError, match="never run"):
        get_status(monitor.model_copy(update={"name": "mistyped"}))
