"""What `serve` would deploy, and the examples in deployments/."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml
from prefect.utilities.callables import parameter_schema
from prefect.utilities.schema_tools import validate

from prefect_calibration import Monitor, flows
from prefect_calibration.errors import InputError
from prefect_calibration.flows import forms
from prefect_calibration.flows.host import FlowHost
from prefect_calibration.flows.serve import monitor_deployments, serve_monitors

EXAMPLES = Path(__file__).parents[2] / "deployments"
ON_DEMAND = [
    "recalibrate-model",
    "review-recalibration",
    "roll-back-recalibration",
    "acknowledge-incident",
]


@pytest.mark.parametrize("name", flows.__all__)
def test_every_field_of_a_flows_form_has_a_title_a_description_and_an_input(name):
    schema = parameter_schema(getattr(flows, name))
    assert "deliver" not in schema.properties
    for key, field in schema.properties.items():
        assert field["title"][0].isupper() and "_" not in field["title"], key
        assert field["description"].endswith("."), key
        assert "null" not in str(field), key
    # The form sends each default back, even if it is null.
    given = {key: field.get("default", "monitor.yml") for key, field in schema.properties.items()}
    assert validate(given, schema.model_dump_for_openapi()) == []


@pytest.mark.parametrize("form", [forms.Review, forms.Rollback, forms.acknowledgement_form(["a"])])
def test_every_field_of_a_persons_form_has_a_title_a_description_and_one_type(form):
    schema = form.model_json_schema()
    assert "name" in schema["required"]
    for field in schema["properties"].values():
        assert field["title"] and field["description"] and isinstance(field["type"], str)


def test_each_example_monitor_gets_a_schedule_and_a_recalibration_deployment():
    found = monitor_deployments(sorted(EXAMPLES.glob("monitors/*.yml")))
    assert {each.full_name: [s.schedule.cron for s in each.schedules or ()] for each in found} == {
        "monitor-calibration/length-of-stay": ["30 6 * * *"],
        "monitor-calibration/readmission": ["0 6 * * *"],
        **{
            f"{flow}/{name}": [] for flow in ON_DEMAND for name in ("length-of-stay", "readmission")
        },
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


@pytest.mark.parametrize(
    ("url", "fault"), [("${NEVER_SET}", ".* NEVER_SET is not set"), ("slak://A/B/C", "not a URL")]
)
def test_serve_finds_a_useless_destination_before_it_starts(site, monkeypatch, url, fault):
    monkeypatch.setattr("prefect_calibration.flows.serve.configured_url", lambda: "set")
    monkeypatch.setattr("prefect_calibration.flows.serve.checked_server", nullcontext)
    monkeypatch.setattr("prefect_calibration.engine.deliver.BACK_OFF_SECONDS", (0.01, 0.02))
    site.set(alerts=[{"url": url}])
    with pytest.raises(InputError, match=rf"mortality: alerts\.0\.url: {fault}"):
        serve_monitors([site.config])


def test_serving_nothing_is_refused():
    with pytest.raises(InputError, match="no monitor file"):
        serve_monitors([])


@pytest.mark.parametrize("store", [None, "sqlite:///kept.db", "sqlite:///../kept.db", "${STORE}"])
def test_a_work_pool_refuses_a_store_in_the_workers_folders(site, monkeypatch, store):
    monkeypatch.setenv("STORE", "sqlite:///kept.db")
    site.set(store=store)
    FlowHost(None).require_runnable(site.monitor)
    monkeypatch.setattr("prefect_calibration.flows.host._work_pool", lambda: "pool")
    with pytest.raises(InputError, match="absolute path"):
        FlowHost(None).require_runnable(site.monitor)


@pytest.mark.parametrize("store", ["sqlite:////data/kept.db", "postgresql://127.0.0.1/results"])
def test_a_work_pool_takes_a_server_or_an_absolute_path(site, monkeypatch, store):
    monkeypatch.setattr("prefect_calibration.flows.host._work_pool", lambda: "pool")
    site.set(store=store)
    assert FlowHost(None).require_runnable(site.monitor) is None
