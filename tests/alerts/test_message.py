"""The wording of messages, and that users' text stays text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from prefect_calibration.alerts.destinations import open_channel
from prefect_calibration.alerts.message import compose
from prefect_calibration.config.routes import routes
from prefect_calibration.core.findings import MONITOR_TOPIC, Finding
from prefect_calibration.text.formatting import neutralise_markup
from tests.alerts.samples import HOSTILE, REASONS, alert, finding


def test_a_message_says_what_moved_since_when_and_what_to_do(site):
    message = compose(site.monitor, alert(finding()))
    first, advice, footer = message.body.split("\n\n")
    assert message.title == "mortality: Calibration drift"
    assert first == f"Calibration drift. {REASONS[0]}"
    assert advice == "What to do: If the change is permanent, recalibrate the model."
    assert footer == "Monitor mortality, 2020-06-01 06:00 UTC, alert an-id"


def test_the_most_urgent_finding_leads(site):
    failed = Finding(MONITOR_TOPIC, "failed", {"text": "Down."})
    found = [finding("closed", "no_data"), finding(segment="a=1"), finding()]
    assert compose(site.monitor, alert(*found)).title.endswith("drift (and 1 more)")
    assert compose(site.monitor, alert(*found, failed)).severity == "failure"


def test_an_incident_that_came_and_went_calls_for_nothing(site):
    message = compose(site.monitor, alert(finding(), finding("closed")))
    assert (message.title, message.severity) == (
        "mortality: Calibration drift has ended",
        "success",
    )
    assert "What to do: Nothing." in message.body


@pytest.mark.parametrize(
    ("event", "state", "title", "advice"),
    [
        ("ready", "ready", "is ready", "recalibration approve"),
        ("ready", "active", "is live", "recalibration export"),
        ("closed", "rejected", "is withdrawn", "Nothing."),
    ],
)
def test_a_recalibration_is_worded_by_its_state(site, event, state, title, advice):
    found = Finding("recalibration 1", event, {"text": "Version 1.", "state": state})
    message = compose(site.monitor, alert(found))
    assert message.title == f"mortality: A recalibration {title}"
    assert advice in message.body


def test_errors_in_opposite_directions_are_two_problems(site):
    found = [finding(segment="a=1", change=0.5), finding(segment="a=2", change=-0.5)]
    assert compose(site.monitor, alert(*found)).title.endswith("in a=1 (and 1 more)")


def test_hundreds_of_segments_make_a_short_message_and_a_whole_payload(site):
    message = compose(site.monitor, alert(*(finding(segment=f"ward={n}") for n in range(300))))
    assert len(message.body.split()) < 120
    assert "in ward=0, ward=1, ward=2 and 297 more." in message.body
    assert len(message.payload["findings"]) == 300


@pytest.mark.parametrize("value", HOSTILE)
def test_a_segment_is_text_in_the_message_and_exact_in_the_payload(site, value):
    message = compose(site.monitor, alert(finding(segment=f"ward= {value}", text=value)))
    assert value not in message.title + message.body
    assert message.payload["findings"][0]["segment"] == f"ward= {value}"


@pytest.mark.parametrize("value", ["age_band=<65", "age=>=80", "R&D", "São João", "病棟=3"])
def test_ordinary_values_are_unchanged(value):
    assert neutralise_markup(value) == value


@pytest.mark.long
@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from([*HOSTILE, *"*_~`[]()<>!&#;@\n ab1"]), max_size=12).map("".join))
def test_no_text_becomes_markdown(text):
    parser = MarkdownIt().enable("strikethrough")
    (line,) = parser.parseInline(f"ward {neutralise_markup(text)}.")
    assert [token.type for token in line.children] == ["text"]


def test_an_email_gains_no_header(site, mailbox):
    site.set(name="=?utf-8?q?a=0ABcc:_x?=", alerts=[{"url": mailbox.url}])
    message = compose(site.monitor, alert(finding(segment="ward=é\r\nBcc: other@example.org")))
    assert open_channel(routes(site.monitor)[0]).send(message) is None
    (mail,) = mailbox.messages
    assert mail["Bcc"] is None
    assert mail["Subject"] == message.title


@pytest.mark.parametrize("service", ["slack", "mattermost"])
def test_chat_services_get_no_mention_and_no_outside_picture(site, receiver, monkeypatch, service):
    monkeypatch.setattr("apprise.plugins.slack.NotifySlack.webhook_url", receiver.url(""))
    urls = {"slack": "slack://T1/B2/c3", "mattermost": receiver.url("/c3", "mmost")}
    site.set(alerts=[{"url": urls[service]}])
    message = compose(site.monitor, alert(finding(segment="ward=<!channel> @channel")))
    assert open_channel(routes(site.monitor)[0]).send(message) is None
    sent = str(receiver.requests[0]["body"])
    assert "overstates risk" in sent
    assert not any(part in sent for part in ("<!channel>", "@channel", "http"))


def test_a_deployment_is_started_only_for_a_fault_of_the_model(site):
    site.set(alerts=[{"deployment": "retrain/prod"}])
    (route,) = routes(site.monitor)
    assert route.filter_alert(alert(finding("closed"), finding(kind="no_data")), {}) is None
    assert route.filter_alert(alert(finding()), {}).findings == [finding()]
    assert route.filter_alert(alert(finding(kind="miscalibrated")), {}) is not None


def test_advice_is_given_once_and_calls_for_no_recalibration_of_one_segment(site):
    alone = compose(site.monitor, alert(finding(segment="site=east"))).body
    assert "before you recalibrate for everyone" in alone and "recalibrate the model" not in alone
    both = compose(site.monitor, alert(finding(), finding(kind="miscalibrated", segment="a=1")))
    assert both.body.count("What to do") == both.body.count("recalibrate") == 1
