"""What whole runs tell people."""

import json
import logging

import pytest

from prefect_calibration.errors import CalibrationError, InputError
from tests.alerts.receivers import free_port
from tests.site import shift, stream, week


@pytest.fixture
def drifting(site, receiver):
    """Drift from week 6 to the end, in week 9."""
    site.load(stream(10, 1000, truth=shift(-1.2, 6)))
    site.set(alerts=[{"webhook": receiver.url()}], recalibration={"propose": "manual"})
    return site


def test_segments_make_one_message_and_a_second_run_makes_none(drifting, receiver, mailbox):
    drifting.set(segments=["site"], alerts=[{"webhook": receiver.url()}, {"url": mailbox.url}])
    drifting.run()
    drifting.run()
    (body,), (mail,) = receiver.got(), mailbox.messages
    assert [each["segment"] for each in body["findings"]] == ["all", "site=north", "site=south"]
    assert mail["Subject"] == body["title"] == "mortality: Calibration drift"
    assert mail.get_content_type() == "text/plain"
    text = mail.get_content()
    assert text.splitlines() == body["text"].splitlines()
    for part in ("made since the week of 12 February 2024", "overstates risk", "What to do"):
        assert text.count(part) == 1
    assert "It shows in site=north and site=south." in text
    assert all(each["id"] in text for each in body["findings"])
    assert len(f"{body['title']} {text}".split()) < 120


@pytest.mark.long
def test_an_opening_and_an_ending_are_each_told_once(drifting, receiver):
    drifting.load(stream(16, 1000, truth=shift(-1.2, 6, 8)))
    for number in (5, 8, 9, 16, 16):
        drifting.run(as_of=week(number))
    assert receiver.events() == [["opened"], ["closed"]]
    assert receiver.got()[1]["title"] == "mortality: Calibration drift has ended"


def test_no_alerts_leaves_nothing_for_later(drifting, receiver):
    assert drifting.command("run", "CONFIG", "--no-alerts").exit_code == 0
    assert drifting.run().has_drift
    assert not receiver.requests


@pytest.mark.long
def test_a_ready_recalibration_is_told_once(drifting, receiver):
    drifting.load(stream(14, 2000, truth=shift(-1.0, 6)))
    drifting.set(recalibration={"propose": "auto"})
    for number in (8, 10, 12, 14, 14):
        drifting.run(as_of=week(number))
    assert receiver.events() == [["opened"], ["ready"]]
    assert "recalibration approve" in receiver.got()[1]["text"]


@pytest.mark.long
def test_an_undelivered_alert_fails_the_run_and_keeps_the_results(drifting, receiver):
    receiver.script["/hook"] = [500]
    result = drifting.command("run", "CONFIG")
    assert result.exit_code == 1
    assert "mortality: failed" in result.stdout and "Its last status: drift." in result.stdout
    assert "waiting for alerts.0.webhook: it answered with status 500" in result.stderr
    status = json.loads(drifting.command("status", "CONFIG", "--json").stdout)
    assert (status["status"], status["last_run"]["state"]) == ("drift", "failed")
    assert [each["attempts"] for each in status["waiting_alerts"]] == [3]

    receiver.script["/hook"] = [200]
    assert drifting.command("run", "CONFIG", "--no-alerts").exit_code == 0
    assert not receiver.got()
    assert drifting.command("run", "CONFIG").exit_code == 0
    assert receiver.events() == [["opened"]]


@pytest.mark.long
def test_status_says_what_waits_and_why_until_it_has_arrived(drifting, receiver):
    receiver.script["/hook"] = [500]
    drifting.command("run", "CONFIG")
    made = receiver.requests[0]["body"]["created_at"][:16].replace("T", " ")
    assert (
        f"The alert of {made} UTC is waiting for alerts.0.webhook: it answered with status 500. "
        "Attempts: 3."
    ) in drifting.command("status", "CONFIG").stdout.splitlines()
    receiver.script["/hook"] = [200]
    drifting.run()
    assert "is waiting for" not in drifting.command("status", "CONFIG").stdout


def test_a_failure_is_told_once_and_so_is_the_recovery(drifting, receiver):
    drifting.sql("ALTER TABLE scores RENAME TO moved")
    for alerts in (False, True, True):
        with pytest.raises(InputError):
            drifting.run(alerts=alerts)
    assert receiver.events() == [["failed"]]
    assert "scores" in receiver.got()[0]["text"]
    drifting.sql("ALTER TABLE moved RENAME TO scores")
    drifting.run()
    drifting.run()
    assert receiver.events() == [["failed"], ["opened", "recovered"]]


def test_a_store_out_of_reach_is_told_without_it(drifting, receiver):
    drifting.set(store=f"postgresql://user:hunter2@127.0.0.1:{free_port()}/results")
    with pytest.raises(CalibrationError, match="store"):
        drifting.run()
    assert receiver.events() == [["failed"]]
    assert "hunter2" not in str(receiver.got())


def test_findings_go_out_when_a_later_step_breaks(drifting, receiver, monkeypatch):
    def broken(*args, **kwargs):
        raise KeyError("hunter2")

    monkeypatch.setattr("prefect_calibration.engine.pipeline.is_recalibration_due", broken)
    with pytest.raises(KeyError):
        drifting.run()
    assert receiver.events() == [["opened", "failed"]]
    assert "hunter2" not in str(receiver.got())


@pytest.mark.long
def test_a_report_that_cannot_be_written_does_not_stop_the_alert(drifting, receiver):
    drifting.set(report="source.db/report.html")
    with pytest.raises(CalibrationError, match=r"report\.html"):
        drifting.run()
    assert receiver.events() == [["opened"]]


@pytest.mark.long
def test_no_address_reaches_a_log_the_output_or_the_store(drifting, receiver, caplog):
    token, closed = "planted-token", f"127.0.0.1:{free_port()}"
    receiver.script[f"/{token}"] = [500]
    drifting.set(
        alerts=[
            {"webhook": receiver.url(f"/{token}")},
            {"url": receiver.url(f"/{token}", "json")},
            {"webhook": f"http://user:{token}@{closed}/{token}"},
            {"webhook": f"http://127.0.0.1:{token}/"},
            {"url": f"json://user:{token}@{closed}/{token}"},
            {"url": f"mailto://user:{token}@{closed}?from=a@example.org&mode=insecure"},
            {"url": f"nothing://{token}"},
        ]
    )
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "httpx"):
        results = [drifting.command(*words, "CONFIG") for words in (["run"], ["alerts", "test"])]
    assert [result.exit_code for result in results] == [1, 1]
    assert results[1].stdout.count("status 500") == 2
    assert results[1].stdout.count("the connection failed") == 3
    assert len(drifting.stored("deliveries")) == 7
    assert token not in caplog.text + "".join(result.output for result in results)
    assert token.encode() not in (drifting.folder / "store.db").read_bytes()


def test_alerts_test_tries_each_destination_and_stores_nothing(site, receiver, mailbox):
    assert site.command("alerts", "test", "CONFIG").exit_code == 2
    two = f"{receiver.url('/a', 'json')}, {receiver.url('/b', 'json')}"
    site.set(
        alerts=[{"url": two}, {"url": mailbox.url}, {"webhook": receiver.url(), "when": "ready"}]
    )
    result = site.command("alerts", "test", "CONFIG")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "alerts.0.url: failed: this holds several URLs. Give each its own entry under alerts.",
        "alerts.1.url: sent.",
        "alerts.2.webhook: sent.",
    ]
    assert receiver.got()[0]["test"] is True
    assert mailbox.messages[0]["Subject"] == "mortality: Test message"
    assert not (site.folder / "store.db").exists()
