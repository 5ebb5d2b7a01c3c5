"""The life of a review on a work pool, with `monitor_many` as the only deployment."""

import pytest

from tests.live.server import eventually
from tests.recalibration.sites import drifting, load
from tests.recalibration.test_keeping_up import two_steps
from tests.site import week

pytestmark = pytest.mark.slow


def test_a_review_survives_a_restart_and_says_why_it_is_over(
    prefect_server, site, receiver, tmp_path_factory
):
    server, elsewhere = prefect_server, tmp_path_factory.mktemp("worker")
    load(site, drifting(17, two_steps, 3000))
    site.set(name="ward", alerts=[{"webhook": receiver.url()}])

    def run_until(number):
        run = server.at_rest(server.start("monitor-many/fleet", as_of=str(week(number))), worker)
        assert run["state_name"] == "Completed", worker.log.read_text()
        return run

    with server.worker("fleet", elsewhere) as worker:
        server.post(
            "deployments/",
            name="fleet",
            flow_id=server.post("flows/", name="monitor-many")["id"],
            entrypoint="prefect_calibration.flows.monitor_many",
            parameters={"monitors": [str(site.config.parent)], "site": str(elsewhere / "site")},
            work_pool_name="fleet",
        )
        assert run_until(9)["state"]["message"] == "Ran 1 monitor: ward (drift)."
        assert "ward.html" in (elsewhere / "site/index.html").read_text()
        first = receiver.got()[0]["review_url"].rpartition("/")[2]
        assert "recalibration.logged: set this" in server.at_rest(first, worker)["form"]

    with server.worker("fleet", elsewhere) as worker:
        server.answer(first, decision="Approve", name="Safety officer")
        assert "Your last answer was not recorded" in server.at_rest(first, worker)["form"]

        site.set(recalibration={"logged": "raw"})
        assert site.monitor.recalibration.logged
        run_until(17)
        ended = server.at_rest(first)
        assert (ended["state_name"], "calibration:superseded" in ended["tags"]) == (
            "Completed",
            True,
        )
        second = ended["state"]["message"].rpartition("/")[2]
        newest = site.store.recalibrations().candidate.number
        assert f"Recalibration {newest} " in server.at_rest(second, worker)["form"]
        assert "recalibration.superseded" in server.events("ward")

        # Somebody decides in a terminal that knows of no server, while the form is open.
        assert (
            site.command(
                "recalibration", "reject", "CONFIG", "--version", newest, "--by", "Model risk"
            ).exit_code
            == 0
        )
        server.answer(second, decision="Approve", name="Safety officer")
        message = server.at_rest(second, worker)["state"]["message"]
        assert "Rejected by Model risk" in message and "was not recorded" in message
        assert site.store.recalibrations().active is None

        run_until(17)
        eventually(lambda: "recalibration.rejected" in server.events("ward"), worker)
    assert (
        len(
            server.deployment_runs(
                "review-recalibration", "monitor-many-fleet", "COMPLETED", "PAUSED", "SCHEDULED"
            )
        )
        == 2
    )
