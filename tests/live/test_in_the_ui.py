"""From a block to a rolled-out recalibration, by a person who has only Prefect's UI."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from prefect_calibration import Recalibration
from tests.live.browser import Person, chromium
from tests.live.server import PREFECT, background, eventually, finished
from tests.recalibration.sites import drifting, load

pytestmark = pytest.mark.slow

ROLL_OUT = Path(__file__).parents[2] / "deployments" / "roll_out.py"
BLOCK = "calibration-monitor/sepsis"


def test_a_person_creates_runs_approves_rolls_back_and_acknowledges(
    prefect_server, site, receiver, tmp_path_factory
):
    server, elsewhere = prefect_server, tmp_path_factory.mktemp("worker")
    load(site, drifting(9))
    site.set(
        name="sepsis", owner="Sepsis team", decision_thresholds=[0.1, 0.2], schedule="0 6 29 2 *"
    )
    site.set(recalibration={"logged": "raw"}, alerts=[{"webhook": receiver.url()}])
    registered = finished(
        *PREFECT, "block", "register", "-m", "prefect_calibration", env=server.env
    )
    assert "Calibration Monitor" in registered.stdout, registered.stderr

    def rolled_out(count):
        """The recalibration that the roll-out deployment has published after so many runs."""
        eventually(
            lambda: len(server.deployment_runs("roll-out", "prod", "COMPLETED")) == count, roll_out
        )
        return Recalibration.from_json((elsewhere / "recalibrations/sepsis.json").read_text())

    with (
        chromium() as browser,
        server.worker("hospital", elsewhere) as worker,
        background(
            sys.executable, ROLL_OUT, env=server.env, log=elsewhere / "out.log", cwd=elsewhere
        ) as roll_out,
    ):
        person = Person(browser, server)
        person.open("/blocks/catalog/calibration-monitor/create")
        person.types(Name="sepsis", Settings=yaml.safe_dump(site.settings, sort_keys=False))
        person.sees("Do not type a password", "block")
        person.submits("Save", "/block_documents")
        person.sees(BLOCK)
        deployed = server.command("deploy", BLOCK, "--work-pool", "hospital")
        assert deployed.returncode == 0, deployed.stderr
        eventually(lambda: "polling" in roll_out.log.read_text(), roll_out)

        deployment = server.get("deployments/name/monitor-calibration/sepsis")["id"]
        person.open(f"/deployments/deployment/{deployment}/run")
        person.sees("Read again since", "run-form")
        assert "is type" not in person.page.inner_text("main")
        person.page.get_by_role("switch", name="Send alerts", checked=True).wait_for()
        person.submits("Submit", "/create_flow_run")
        (run,) = eventually(lambda: server.runs("sepsis", "COMPLETED", "FAILED", "CRASHED"), worker)
        assert run["state_name"] == "Completed"
        assert run["name"].endswith("· drift, decision due")
        assert "calibration:drift" in run["tags"]
        assert run["state"]["message"].startswith("The model has drifted. ")

        (alert,) = receiver.got()
        link = alert["review_url"]
        assert f"Review: {link}" in alert["text"] and "owned by Sepsis team" in alert["text"]
        review = link.rpartition("/")[2]
        assert server.at_rest(review, worker)["state_name"] == "Suspended"
        person.open("/runs?hide-subflows=true")
        person.sees("drift, decision due", "runs")
        person.opens_the_form(link)
        person.sees("would stop")
        person.clicks("Select Decision")
        person.clicks("Approve", "option")
        person.types(Your_name="Safety officer", Note="Agreed at the safety meeting.")
        person.sees("only as trustworthy as access to this server", "review")
        person.submits("Resume", "/resume")
        assert rolled_out(1) == site.store.active_map() != Recalibration()
        assert server.at_rest(review)["state"]["message"].startswith("Approved by Safety officer")
        person.open("/runs?hide-subflows=true")
        person.sees("roll-out", "rolled-out")

        rollback = server.at_rest(server.start("roll-back-recalibration/sepsis"), worker)["id"]
        person.opens_the_form(f"/runs/flow-run/{rollback}")
        person.types(Your_name="Safety officer")
        person.sees("The model's own predictions would be used again", "rollback")
        person.submits("Resume", "/resume")
        assert rolled_out(2).is_identity

        waiting = server.at_rest(server.start("acknowledge-incident/sepsis"), worker)["id"]
        (incident,) = site.store.status().open_incidents
        person.opens_the_form(f"/runs/flow-run/{waiting}")
        person.types(Your_name="Model risk", Note="We are retraining.")
        person.sees(incident.id, "acknowledge")
        person.submits("Resume", "/resume")
        eventually(lambda: "incident.acknowledged" in server.events("sepsis"), worker)

    audit = json.loads(server.command("audit", BLOCK, "--json").stdout)
    by_people = [(each["by"], each["text"]) for each in audit if each["by"]]
    assert [name for name, _ in by_people] == ["Safety officer", "Safety officer", "Model risk"]
    assert "Agreed at the safety meeting." in by_people[0][1]
    assert server.events("sepsis").count("recalibration.switched") == 2
