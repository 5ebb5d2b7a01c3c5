"""Schedules, workers, blocks and overlapping runs, on a real Prefect server."""

import shutil
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent
from uuid import uuid4

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from prefect_calibration import Store
from tests.conftest import new_database
from tests.live.browser import chromium
from tests.live.server import COMMAND, PREFECT, background, eventually, finished
from tests.site import Site, shift, stream

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "deployments"
ENDED = ("COMPLETED", "FAILED", "CRASHED")


def deployment(server, flow, name, *parameters):
    """The id of a new deployment, which nothing serves."""
    schema = {"type": "object", "properties": {each: {} for each in parameters}}
    flow_id = server.post("flows/", name=flow)["id"]
    made = server.post("deployments/", name=name, flow_id=flow_id, parameter_openapi_schema=schema)
    return made["id"]


def runs_of(server, deployment_id):
    return server.post("flow_runs/filter", deployments={"id": {"any_": [deployment_id]}})


def test_a_scheduled_run_tells_everyone_and_starts_retraining_once(
    prefect_server, drifting, receiver, mailbox, tmp_path
):
    server = prefect_server
    retrain = deployment(server, "retrain", "prod", "alert")
    sibling = deployment(server, "retrain", "staging")
    destinations = [{"url": mailbox.url}, {"webhook": receiver.url()}]
    destinations += [{"deployment": "retrain/prod"}, {"deployment": "retrain/staging"}]
    drifting.set(name="scheduled", schedule="* * * * *", timezone="Etc/GMT", alerts=destinations)
    drifting.set(recalibration={"propose": "auto"})
    log = tmp_path / "serve.log"
    with background(*COMMAND, "serve", drifting.config, env=server.env, log=log) as process:
        run, *_ = eventually(lambda: server.runs("scheduled", *ENDED), process)
    assert run["state_type"] == "COMPLETED", log.read_text()
    assert run["auto_scheduled"]
    (schedule,) = server.get("deployments/name/monitor-calibration/scheduled")["schedules"]
    assert (schedule["active"], schedule["schedule"]["timezone"]) == (True, "Etc/GMT")
    assert server.get("deployments/name/recalibrate-model/scheduled")["schedules"] == []

    # As if the run had been killed after it started the job, and before it could note that.
    with drifting.store.database.connector.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE calibration_outbox SET done_at = NULL")
        connection.exec_driver_sql("DELETE FROM calibration_deliveries WHERE destination LIKE 'd%'")
    again = server.command("run", drifting.config, "--verbose")
    assert "Sent to alerts.2.deployment" in again.stderr

    (body,), (mail,), (job,) = receiver.got(), mailbox.messages, runs_of(server, retrain)
    assert mail["Subject"] == body["title"] == "scheduled: Calibration drift"
    assert job["parameters"] == {"alert": body}
    assert [each["parameters"] for each in runs_of(server, sibling)] == [{}]
    eventually(lambda: server.events("scheduled").count("monitor.checked") > 1)
    assert server.events("scheduled").count("incident.opened") == 1


def test_six_runs_started_together_give_one_set_of_results_and_one_alert(
    prefect_server, drifting, receiver
):
    drifting.set(name="six", alerts=[{"webhook": receiver.url()}])
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(prefect_server.command, ["run"] * 6, [drifting.config] * 6))
    assert [result.returncode for result in results] == [0] * 6, [r.stderr for r in results]
    assert len(prefect_server.runs("six", "COMPLETED")) == 6
    assert list(drifting.stored("readings")["revision"]) == [1] * 8
    assert len(drifting.stored("incidents")) == len(receiver.requests) == 1


def test_receivers_that_fail_or_hang_get_the_alert_once_they_recover(
    prefect_server, drifting, receiver
):
    paths = ["/fails", "/hangs", "/works"]
    drifting.set(name="patient", alerts=[{"webhook": receiver.url(path)} for path in paths])
    receiver.script = {"/fails": [500], "/hangs": ["hang", 500]}
    first = prefect_server.command("run", drifting.config)
    assert first.returncode == 1
    assert "did not answer in time" in first.stderr
    assert "Traceback" not in first.stderr
    (run,) = prefect_server.runs("patient", "FAILED")
    assert "waiting for alerts.0.webhook" in run["state"]["message"]
    assert "waiting for alerts.1.webhook" in drifting.command("status", "CONFIG").stdout

    receiver.script = {}
    assert prefect_server.command("run", drifting.config).returncode == 0
    assert [len(receiver.got(path)) for path in paths] == [1, 1, 1]
    eventually(lambda: "alert.undelivered" in prefect_server.events("patient"))


def test_a_store_out_of_reach_is_told_once_and_so_is_its_return(prefect_server, drifting, receiver):
    disk = drifting.folder / "disk"
    drifting.set(name="outage", store=f"sqlite:///{disk}/store.db", until=None, reference=None)
    drifting.set(alerts=[{"webhook": receiver.url(path)} for path in ("/up", "/down")])
    script = f"""
        from prefect_calibration.flows import monitor_calibration
        for _ in range({{}}):
            state = monitor_calibration({str(drifting.config)!r}, "2024-01-01", return_state=True)
            print(state.name)
    """
    receiver.script["/down"] = [500]
    assert prefect_server.python(script.format(2)).split() == ["Failed"] * 2
    assert (len(receiver.tries("/up")), len(receiver.tries("/down"))) == (1, 2)

    disk.mkdir()
    receiver.script = {}
    assert prefect_server.python(script.format(2)).split() == ["Completed"] * 2
    assert [body["findings"][0]["event"] for body in receiver.got("/up")] == ["failed", "recovered"]
    assert receiver.got("/down") == receiver.got("/up")
    assert not prefect_server.post("variables/filter")


def test_a_work_pool_runs_the_example_and_refuses_the_default_store(
    prefect_server, drifting, tmp_path
):
    server, project = prefect_server, shutil.copytree(EXAMPLES, tmp_path / "project")
    drifting.set(name="pooled")
    shutil.copy(drifting.config, project / "monitors/readmission.yml")
    kept = drifting.monitor
    drifting.set(name="forgetful", store=None)
    (project / "own.py").write_text(
        "from prefect import flow\n"
        "from prefect_calibration.flows import monitor_calibration\n"
        f"@flow\ndef own():\n    monitor_calibration({str(drifting.config)!r})\n"
    )
    env = server.env | {"PWD": str(project)}
    for words in (("work-pool", "create", "calibration", "--type", "process"), ("deploy", "--all")):
        result = finished(*PREFECT, "--no-prompt", *words, env=env, cwd=project)
        assert result.returncode == 0, result.stdout + result.stderr
    assert server.get("deployments/name/recalibrate-model/readmission")["work_pool_name"]
    example = server.get("deployments/name/monitor-calibration/readmission")["id"]
    own = server.post(
        "deployments/",
        name="own",
        flow_id=server.post("flows/", name="own")["id"],
        entrypoint="own.py:own",
        path=str(project),
        work_pool_name="calibration",
    )["id"]
    for started in (example, own):
        server.post(f"deployments/{started}/create_flow_run", state={"type": "SCHEDULED"})

    worker = (*PREFECT, "worker", "start", "--pool", "calibration")
    with background(*worker, env=server.env, log=tmp_path / "worker.log") as process:
        pooled, *_ = eventually(lambda: server.runs("pooled", *ENDED), process)
        (forgetful,) = eventually(lambda: server.runs("forgetful", *ENDED), process)
    assert pooled["state_type"] == "COMPLETED", process.log.read_text()
    assert len(Store(kept).incidents()) == 1
    assert "store: a run on the work pool 'calibration'" in forgetful["state"]["message"]
    assert not (tmp_path / "calibration.db").exists()


@pytest.fixture
def guarded_site(tmp_path):
    """A site in PostgreSQL, and the password that its account has."""
    with new_database("postgresql", tmp_path) as url:
        # Servers for tests trust every account. The driver is handed the password all the same.
        url = sa.make_url(url)
        url = url.set(password=url.password or f"planted{uuid4().hex}")
        text = url.render_as_string(hide_password=False)
        yield Site(tmp_path, text, f"sqlite:///{tmp_path}/store.db"), url


def test_a_planted_password_and_token_appear_nowhere(prefect_server, guarded_site, receiver):
    server, (site, url), token = prefect_server, guarded_site, f"token{uuid4().hex}"
    site.load(stream(8, 1000, truth=shift(-1.2, 6)))
    parts = {**url.translate_connect_args(), "driver": url.drivername}
    server.python(f"""
        from prefect.blocks.notifications import CustomWebhookNotificationBlock, MattermostWebhook
        from prefect.blocks.system import Secret
        from prefect_sqlalchemy import SqlAlchemyConnector

        SqlAlchemyConnector(connection_info={parts!r}).save("warehouse")
        Secret(value={site.settings["store"]!r}).save("store")
        Secret(value={receiver.url(f"/a/{token}", "json")!r}).save("apprise")
        CustomWebhookNotificationBlock(
            name="hook",
            url={receiver.url("/b/{{ token }}")!r},
            json_data={{"text": "{{{{ body }}}}"}},
            secrets={{"token": {token!r}}},
        ).save("hook")
        chat = MattermostWebhook(hostname="127.0.0.1", port={receiver.server_port}, token={token!r})
        chat.save("chat")
    """)
    paths = [f"/{start}/{token}" for start in ("a", "b", "hooks", "c")]
    receiver.script = {path: [500] for path in paths}
    destinations = [
        {"url": {"block": "secret/apprise"}},
        {"block": "custom-webhook/hook"},
        {"block": "mattermost-webhook/chat"},
        {"webhook": receiver.url(paths[3])},
    ]
    plain = site.settings["source"]
    site.set(name="planted", alerts=destinations, report="report.html")
    site.settings |= {"source": {"block": "sqlalchemy-connector/warehouse"}}
    site.settings |= {"store": {"block": "secret/store"}}
    failed = server.command("run", site.config, PREFECT_LOGGING_LEVEL="DEBUG")
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].count("status 500") == 4, failed.stderr

    # From Python, as a subflow, with the password in the Monitor itself and in its query.
    receiver.script = {}
    site.settings["source"] = plain.replace(url.database, "missing")
    site.set(predictions={"table": None, "query": f"SELECT * FROM scores -- {url.password}"})
    script = f"""
        from prefect import flow
        from prefect_calibration import Monitor
        from prefect_calibration.flows import monitor_calibration

        @flow
        def own():
            print(monitor_calibration(Monitor.from_file({str(site.config)!r}), return_state=True))
        own()
    """
    nested = finished(sys.executable, "-c", dedent(script), env=server.env)
    assert 'database "missing" does not exist' in nested.stdout, nested.stderr
    assert [len(receiver.got(path)) for path in paths] == [2] * 4
    assert any(run["parent_task_run_id"] for run in server.runs("planted"))
    status = server.command("status", site.config, "--json")
    eventually(lambda: "monitor.failed" in server.events("planted"))

    files = [*server.home.glob("prefect.db*"), server.home / "server.log"]
    files += [site.folder / "store.db", site.folder / "report.html"]
    everything = b"".join(file.read_bytes() for file in files).decode("latin-1")
    assert "waiting for alerts.3.webhook" in everything
    everything += "".join(each.stdout + each.stderr for each in (failed, nested, status))
    everything += str([request["body"] for request in receiver.requests])
    assert [secret for secret in (token, url.password) if secret in everything] == []


def test_the_example_automations_report_a_silent_monitor(prefect_server, site, receiver):
    site.load(stream(1))
    site.set(name="silent", reference=None)
    prefect_server.python(
        f"""
        from datetime import timedelta
        from prefect.blocks.notifications import CustomWebhookNotificationBlock
        from prefect_calibration.flows import monitor_calibration
        from automations import create_automations

        CustomWebhookNotificationBlock(
            name="hook", url={receiver.url()!r}, json_data={{"text": "{{{{ body }}}}"}}
        ).save("automation")
        create_automations("custom-webhook/automation", timedelta(seconds=10))
        monitor_calibration({str(site.config)!r}, "2024-01-01")
        """,
        cwd=EXAMPLES,
    )
    eventually(receiver.got)
    for automation in prefect_server.post("automations/filter"):
        prefect_server.delete(f"automations/{automation['id']}")
    assert "monitor.silent has not completed a run" in receiver.got()[0]["text"]


def test_the_artifact_reads_well_in_a_browser(prefect_server, drifting):
    frame = stream(8, 1000, truth=shift(-1.2, 6))
    drifting.load(
        frame.replace({"site": {"south": "<b>*south*</b> | [a](b)", "north": "<65 & O'Neil >8"}})
    )
    drifting.set(name="Shown in ICU", segments=["site"])
    assert prefect_server.command("run", drifting.config).returncode == 0
    (run,) = prefect_server.runs("Shown in ICU", "COMPLETED")
    (artifact,) = prefect_server.post("artifacts/filter", flow_runs={"id": {"any_": [run["id"]]}})
    with chromium() as browser:
        for prefix in ("", "/v2"):
            page = browser.new_page(viewport={"width": 1300, "height": 1700})
            page.set_default_timeout(120_000)
            page.route(lambda url: not url.startswith(prefect_server.ui), lambda r: r.abort())
            page.goto(f"{prefect_server.ui}{prefix}/artifacts/artifact/{artifact['id']}")
            page.get_by_role("cell", name="Calibration slope").wait_for()
            curve = page.get_by_alt_text("Calibration curve")
            expect(curve).to_have_js_property("naturalWidth", 442, timeout=30_000)
            text = unicodedata.normalize("NFKC", page.inner_text("body"))
            assert "Shown in ICU: drift in the week of 19 February 2024" in text
            assert "site=<b>*south*</b> | [a](b)" in text
            assert "site=<65 & O'Neil >8" in text
