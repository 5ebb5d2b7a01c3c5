"""What `serve` would deploy, and the examples in deployments/."""

import shutil
from pathlib import Path

import pytest
import yaml

from prefect_calibration import Monitor
from prefect_calibration.errors import InputError
from prefect_calibration.flows.serve import monitor_deployments, serve_monitors

EXAMPLES = Path(__file__).parents[2] / "deployments"


def test_each_example_monitor_gets_a_schedule_and_a_recalibration_deployment():
    found = monitor_deployments(sorted(EXAMPLES.glob("monitors/*.yml")))
    assert {each.full_name: [s.schedule.cron for s in each.schedules or ()] for each in found} == {
        "monitor-calibration/length-of-stay": ["30 6 * * *"],
        "recalibrate-model/length-of-stay": [],
        "monitor-calibration/readmission": ["0 6 * * *"],
        "recalibrate-model/readmission": [],
    }
    for each in found:
        assert each._parameter_openapi_schema.properties["monitor"]["type"] == "string"


def test_the_work_pool_example_agrees_with_its_monitor():
    scheduled = yaml.safe_load((EXAMPLES / "prefect.yaml").read_text())["deployments"][0]
    monitor = Monitor.from_file(EXAMPLES / scheduled["parameters"]["monitor"])
    assert scheduled["schedules"] == [{"cron": monitor.schedule, "timezone": monitor.timezone}]
    assert monitor.store


def test_two_monitors_of_one_name_are_refused(site):
    with pytest.raises(InputError, match="are both 'mortality'"):
        monitor_deployments([site.config, shutil.copy(site.config, site.folder / "copy.yml")])


def test_serve_finds_an_unset_variable_before_it_starts(site, monkeypatch):
    monkeypatch.setattr("prefect_calibration.flows.serve.configured_url", lambda: "set")
    monkeypatch.setattr("prefect_calibration.server.connect", lambda: None)
    site.set(alerts=[{"url": "${NEVER_SET}"}])
    with pytest.raises(InputError, match=r"mortality: alerts\.0\.url: .* NEVER_SET is not set"):
        serve_monitors([site.config])
