"""One page for an incident, resolved when it ends; and messages that a service would cut."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.alerts.message import MessageText, compose
from prefect_calibration.config.routes import routes
from prefect_calibration.core.findings import MONITOR_TOPIC, Finding
from tests.alerts.pagers import KEY, SERVICES, paging_service
from tests.alerts.samples import SUMMARY, alert, finding
from tests.alerts.test_outbox import deliver, queue
from tests.site import shift, stream, week

LINK = "https://example.org/_models/~team/mortality.html"


@pytest.fixture
def pager(monkeypatch):
    with paging_service(monkeypatch) as server:
        yield server


def incident(name, *words, **options):
    found = finding(*words, **options)
    return replace(found, details={**found.details, "id": name})


def tell(site, *findings):
    queue(site, *findings)
    assert deliver(site) == []


@pytest.mark.long
@pytest.mark.parametrize("service", SERVICES)
def test_an_incident_is_one_page_that_a_retry_does_not_double_and_its_ending_resolves(
    site, pager, service
):
    site.set(alerts=[{"url": pager.url(service)}])
    pager.answers = ["lost"]
    tell(site, incident("aaaa0001", text=SUMMARY * 30), incident("aaaa0002", "opened", "no_data"))
    assert pager.woken == list(pager.open) == ["aaaa0001", "aaaa0002"]
    for part in ("Calibration drift", "What to do: If the change", "incident aaaa0001"):
        assert part in pager.open["aaaa0001"]
    pager.answers = [500]
    tell(site, incident("aaaa0001", "closed"))
    assert (list(pager.open), len(pager.woken)) == (["aaaa0002"], 2)


@pytest.mark.long
@pytest.mark.parametrize("service", ["pagerduty", "opsgenie", "jira"])
def test_a_test_a_failure_and_a_recalibration_each_open_a_page_and_end_it(site, pager, service):
    site.set(alerts=[{"url": pager.url(service)}])
    assert site.command("alerts", "test", "CONFIG").stdout == "alerts.0.url: sent.\n"
    assert (len(pager.woken), pager.open) == (1, {})
    said = {"text": "Something."}
    tell(site, Finding(MONITOR_TOPIC, "failed", said), Finding("recalibration 1", "ready", said))
    assert len(pager.open) == 2
    tell(
        site, Finding(MONITOR_TOPIC, "recovered", said), Finding("recalibration 1", "closed", said)
    )
    assert (len(pager.woken), pager.open) == (3, {})
    pager.answers = [None, 401]
    assert "failed: it answered with status 401" in site.command("alerts", "test", "CONFIG").stdout


@pytest.mark.long
def test_runs_page_by_the_incidents_id_and_resolve_though_when_leaves_closed_out(
    any_site, pager, monkeypatch
):
    monkeypatch.setenv("PAGER", pager.url("pagerduty"))
    any_site.load(stream(16, 1000, truth=shift(-1.2, 6, 8)))
    any_site.set(alerts=[{"url": "${PAGER}", "when": ["drift"]}], report_url=LINK)
    any_site.set(recalibration={"propose": "manual"})
    (found,) = any_site.run(as_of=week(9)).open_incidents
    assert list(pager.open) == [found.id]
    assert pager.requests[0]["links"] == [{"href": LINK}]
    any_site.run()
    assert (pager.woken, pager.open) == ([found.id], {})


def test_a_rate_limit_does_not_send_the_first_pages_over_and_over(site, pager):
    site.set(alerts=[{"url": pager.url("pagerduty")}])
    pager.answers = [None, None, 429] * 2
    tell(site, *(incident(f"id{n}", segment=f"ward={n}") for n in range(6)))
    assert (len(pager.open), len(pager.requests)) == (6, 8)


def test_what_came_and_went_wakes_nobody(site, pager):
    site.set(alerts=[{"url": pager.url("opsgenie")}])
    tell(site, incident("first"), incident("first", "closed"), incident("second"))
    assert pager.woken == ["second"]


def test_a_page_ends_though_another_incident_has_taken_its_place(site, pager):
    site.set(alerts=[{"url": pager.url("pagerduty")}])
    tell(site, incident("told"))
    tell(site, incident("rejudged", "closed"))
    assert (pager.woken, pager.open) == (["told"], {})


@pytest.mark.long
@pytest.mark.parametrize("kind", ["pager-duty-webhook", "opsgenie-webhook"])
def test_prefects_blocks_page_and_resolve_too(site, pager, monkeypatch, kind):
    from contextlib import nullcontext

    from prefect.blocks.notifications import OpsgenieWebhook, PagerDutyWebHook

    block = {
        "pager-duty-webhook": PagerDutyWebHook(api_key=KEY, integration_key=KEY, group="ml"),
        "opsgenie-webhook": OpsgenieWebhook(apikey=KEY, target_team=["ml"], target_user=["ann"]),
    }[kind]
    monkeypatch.setattr("prefect_calibration.alerts.destinations.api_client", nullcontext)
    monkeypatch.setattr("prefect.blocks.core.Block.load", lambda name: block)
    site.set(alerts=[{"block": f"{kind}/on-call", "when": ["drift"]}])
    tell(site, incident("aaaa0001"))
    (request,) = pager.requests
    assert len(request.get("responders", ())) == 2 or request["payload"]["group"] == "ml"
    tell(site, incident("aaaa0001", "closed"))
    assert (pager.woken, pager.open) == (["aaaa0001"], {})


def test_teams_gets_the_whole_message_and_a_link_without_backslashes(site, monkeypatch):
    sent = []
    monkeypatch.setattr(
        "apprise.plugins.workflows.NotifyWorkflows.send",
        lambda self, body, **_: sent.append(body) or True,
    )
    url = "https://a.logic.azure.com/workflows/b1/triggers/manual/paths/invoke?sig=c2"
    site.set(alerts=[{"url": url}], report_url=LINK)
    message = compose(site.monitor, alert(finding(text=SUMMARY * 8)))
    assert open_channel(routes(site.monitor)[0]).send(message) is None
    assert len(message.body) > 1000
    assert (
        sent[0].splitlines()
        == message.body.replace(f"Report: {LINK}", f"[Report]({LINK})").splitlines()
    )


def test_an_ending_found_without_alerts_resolves_its_page_and_tells_nobody_else(
    site, pager, receiver
):
    site.set(alerts=[{"url": pager.url("pagerduty")}, {"webhook": receiver.url()}])
    tell(site, incident("aaaa0001"))
    queue(site, incident("aaaa0002", "opened", "no_data"), muted=True)
    queue(
        site, incident("aaaa0001", "closed"), incident("aaaa0002", "closed", "no_data"), muted=True
    )
    assert list(pager.open) == ["aaaa0001"]
    assert deliver(site) == []
    assert (pager.open, pager.woken, receiver.events()) == ({}, ["aaaa0001"], [["opened"]])


def test_a_retired_teams_connector_is_refused_with_the_cure(site):
    site.set(alerts=[{"url": "msteams://team/a/b/c"}])
    assert "Workflows" in open_channel(routes(site.monitor)[0]).open_error


@settings(derandomize=True, deadline=None)
@given(
    st.integers(20, 3000),
    st.integers(1, 15),
)
def test_a_shortened_message_fits_and_keeps_its_ids(limit, findings):
    wording = MessageText([SUMMARY] * findings, "Act.", LINK, "Monitor m", "alert an-id")
    text = wording.shortened_to_fit(lambda body: len(body) <= limit)
    assert len(text) <= limit
    assert text.endswith("alert an-id")
    assert ("What to do: Act." in text) or limit < 29
    assert (SUMMARY in text and LINK in text) or limit < 320
