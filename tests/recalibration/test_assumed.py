"""Under `logged: raw`, no output claims that an approved recalibration is being served."""

import json

import pytest

from prefect_calibration.report.artifact import summary_page
from tests.alerts.receivers import http_receiver
from tests.recalibration.sites import drifting, load
from tests.report.pages import report_of
from tests.site import week


def approved(site, logged):
    """Returns the alert that follows the approval."""
    with http_receiver() as receiver:
        load(site, drifting(14))
        site.set(recalibration={"logged": logged}, alerts=[{"webhook": receiver.url()}])
        site.run(as_of=week(11))
        site.command("recalibration", "approve", "CONFIG", "--from", week(11), "--by", "Kim")
        site.run(as_of=week(12))
    return receiver.got()[-1]


@pytest.mark.long
def test_the_alert_asks_for_deployment_and_every_output_states_the_assumption(site):
    alert = approved(site, "raw")
    assert alert["title"] == "mortality: Calibration drift ends once the recalibration is deployed"
    assert "What to do: Deploy recalibration 1" in alert["text"]
    site.set(alerts=None)
    site.run()
    status = site.store.status()
    assert status.assessment.state == "ok"
    assert status.assessment.reasons[0].startswith("Assuming that recalibration 1 is served")
    assert status.assessment.advice[0].startswith("Deploy recalibration 1")
    site.command("report", "CONFIG", "-o", f"{site.folder}/site/")
    outputs = [
        *(site.command(command, "CONFIG").stdout for command in ("status", "history")),
        report_of(site).text,
        (site.folder / "site" / "index.html").read_text("utf-8"),
        summary_page(site.monitor, status, None, site.store.disclosure()),
        status._repr_html_(),
        " ".join(status.latest[0].verdict.reasons),
    ]
    for text in outputs:
        assert "that recalibration 1 is served" in " ".join(text.split())
    as_json = json.loads(site.command("status", "CONFIG", "--json").stdout)
    assert as_json["assessment"]["assumed_recalibration"] == 1
    gauges = site.command("status", "CONFIG", "--prometheus").stdout
    assert 'calibration_recalibration_assumed{monitor="mortality"} 1.0' in gauges


@pytest.mark.long
def test_nothing_is_assumed_if_the_source_holds_the_served_scores(site):
    alert = approved(site, "corrected")
    assert "assum" not in alert["text"].lower()
    assert site.store.status().assessment.assumed_recalibration is None
