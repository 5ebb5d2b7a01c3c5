"""Delivery from the outbox, to real receivers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from prefect_calibration.alerts.destinations import Channel
from prefect_calibration.config.routes import routes
from prefect_calibration.core.findings import MONITOR_TOPIC, Finding
from prefect_calibration.engine.deliver import deliver_alerts
from prefect_calibration.engine.job import Host, Job
from tests.alerts.samples import alert, finding
from tests.live.server import eventually
from tests.site import Site, created, stream


def queue(site, *findings, muted=False):
    with created(site.monitor) as job, job.writing() as stored:
        stored.outbox.add(findings, muted=muted)


def deliver(site, monitor=None):
    with Job(monitor or site.monitor) as job:
        return deliver_alerts(job)


def waiting(site):
    return site.store.status().waiting


@pytest.mark.parametrize("key", ["webhook", "url"])
@pytest.mark.parametrize("form", ["seconds", "date", "too long"])
def test_retry_after_is_honoured_up_to_a_limit(site, receiver, monkeypatch, key, form):
    slept = []
    monkeypatch.setattr("prefect_calibration.engine.deliver.time.sleep", slept.append)
    site.set(alerts=[{key: receiver.url(scheme="json" if key == "url" else "http")}])
    receiver.script["/hook"] = [429, 200]
    headers = {"seconds": "120", "date": formatdate(time.time() + 120), "too long": "3600"}
    receiver.retry_after = headers[form]
    queue(site, finding())
    is_waiting = form == "too long"
    assert (len(deliver(site)), len(receiver.tries())) == ((1, 1) if is_waiting else (0, 2))
    assert max(slept) < 1 if is_waiting else 60 < max(slept) <= 120


def test_a_failed_destination_is_retried_and_the_other_is_left_alone(any_site, receiver):
    any_site.set(alerts=[{"webhook": receiver.url("/bad")}, {"webhook": receiver.url("/good")}])
    receiver.script["/bad"] = [500]
    queue(any_site, finding(), finding(segment="site=north"))
    (left,) = deliver(any_site)
    assert (left.destination, left.attempts) == ("alerts.0.webhook", 3)
    assert left.last_error == "it answered with status 500."
    assert waiting(any_site) == [left]

    receiver.script["/bad"] = [200]
    assert deliver(any_site) == deliver(any_site) == []
    assert len(receiver.tries("/good")) == 1
    assert receiver.got("/bad") == receiver.got("/good")
    assert {r["headers"]["Idempotency-Key"] for r in receiver.requests} == {left.alert_id}
    assert any_site.stored("outbox")["done_at"].notna().all()


def test_a_transient_fault_is_overcome_within_the_run(site, receiver):
    site.set(alerts=[{"webhook": receiver.url()}])
    receiver.script["/hook"] = [503, 429, 200]
    queue(site, finding())
    assert deliver(site) == []
    assert len(receiver.got()) == 1


@pytest.mark.long
def test_a_slow_service_gets_its_alert_once(site, receiver):
    site.set(alerts=[{"url": receiver.url(scheme="json")}])
    receiver.script["/hook"] = ["slow"]
    queue(site, finding())
    assert deliver(site) == []
    assert len(receiver.requests) == 1


@pytest.mark.long
@pytest.mark.parametrize("answer", ["hang", "drip"])
@pytest.mark.parametrize(("key", "scheme"), [("webhook", "http"), ("url", "json")])
def test_a_receiver_that_never_finishes_is_cut_off(
    site, receiver, monkeypatch, answer, key, scheme
):
    site.set(alerts=[{key: receiver.url(scheme=scheme)}])
    receiver.script["/hook"] = [answer]
    queue(site, finding())
    with monkeypatch.context() as patch:
        patch.setattr("prefect_calibration.alerts.sending.SEND_TIMEOUT_SECONDS", 0.3)
        (left,) = deliver(site)
    assert left.last_error == "it did not answer in time."
    eventually(lambda: len(receiver.tries()) == 3)
    receiver.script["/hook"] = [200]
    assert deliver(site) == []
    assert len(receiver.got()) == 1


def test_a_redirect_is_not_a_delivery(site, receiver):
    site.set(alerts=[{"webhook": receiver.url()}])
    receiver.script["/hook"] = [302]
    queue(site, finding())
    assert "302" in deliver(site)[0].last_error
    assert not receiver.tries("/elsewhere")


def test_overlapping_runs_send_once(any_site, receiver):
    any_site.set(alerts=[{"webhook": receiver.url()}])
    queue(any_site, finding())
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(deliver, [any_site] * 6, [any_site.monitor] * 6)) == [[]] * 6
    assert len(receiver.tries()) == len(any_site.stored("outbox")) == 1


def test_a_run_does_not_try_what_another_has_just_tried(site, monkeypatch):
    def opened_while_another_run_tries(route):
        monkeypatch.setattr("prefect_calibration.engine.deliver.open_channel", lambda _: down)
        deliver(site)
        return down

    down = Channel(None, "the server is down.")
    monkeypatch.setattr("prefect_calibration.engine.deliver.BACK_OFF_SECONDS", ())
    monkeypatch.setattr(
        "prefect_calibration.engine.deliver.open_channel", opened_while_another_run_tries
    )
    site.set(alerts=[{"deployment": "retrain/prod"}])
    queue(site, finding())
    assert [each.attempts for each in deliver(site)] == [1]


@pytest.mark.long
def test_whatever_fails_each_destination_gets_every_alert_once_and_in_order(site, receiver):
    paths, chance = ["/a", "/b", "/c"], random.Random(1)
    site.set(alerts=[{"webhook": receiver.url(path)} for path in paths])
    for path in paths:
        receiver.script[path] = [*chance.choices([200, 500], [1, 3], k=30), 200]
    for number in range(8):
        queue(site, finding(text=str(number)))
        deliver(site)
    assert waiting(site)
    assert any(deliver(site) == [] for _ in range(30))
    for path in paths:
        assert [body["findings"][0]["text"] for body in receiver.got(path)] == list("01234567")


def test_findings_of_a_killed_run_show_as_waiting_and_go_out_with_the_next(site, receiver):
    site.set(alerts=[{"webhook": receiver.url()}])
    queue(site, finding())
    assert [(each.alert_id, each.attempts) for each in waiting(site)] == [(None, 0)]
    queue(site, finding("closed"))
    deliver(site)
    assert receiver.events() == [["opened", "closed"]]


@pytest.mark.parametrize(
    ("since", "muted", "expected"),
    [
        ([], False, ["First."]),
        ([finding("closed")], False, []),
        ([finding("closed")], True, []),
        ([finding("closed"), finding(text="Second.")], False, ["Second."]),
        ([finding("closed", segment="site=north")], False, ["First."]),
    ],
)
def test_a_late_alert_starts_a_deployment_only_while_its_incident_is_open(
    site, monkeypatch, since, muted, expected
):
    site.set(alerts=[{"deployment": "retrain/prod"}])
    started = []
    channel = Channel(None, "the server is down.")
    monkeypatch.setattr("prefect_calibration.engine.deliver.open_channel", lambda _: channel)
    queue(site, finding(text="First."))
    assert len(deliver(site)) == 1
    queue(site, *since, muted=muted)
    channel = Channel(started.append, None)
    assert deliver(site) == []
    assert [each["text"] for sent in started for each in sent.payload["findings"]] == expected
    assert site.stored("outbox")["done_at"].notna().all()


def test_an_incident_that_was_over_when_found_starts_no_deployment(site):
    site.set(alerts=[{"deployment": "retrain/prod"}])
    queue(site, finding(), finding("closed"))
    assert waiting(site) == deliver(site) == []


def test_a_repaired_address_gets_what_waits_and_reordering_repeats_nothing(site, receiver):
    good = {"webhook": receiver.url("/good")}
    site.set(alerts=[good, {"webhook": "htp://typo"}])
    queue(site, finding())
    assert "https://" in deliver(site)[0].last_error
    site.set(alerts=[{"webhook": receiver.url("/mended")}, good])
    assert deliver(site) == []
    assert len(receiver.got("/good")) == len(receiver.got("/mended")) == 1


def test_a_new_destination_gets_no_old_alert(site, receiver):
    queue(site, finding())
    deliver(site)
    site.set(alerts=[{"webhook": receiver.url()}])
    assert deliver(site) == receiver.requests == []


def test_what_waits_can_be_listed_without_the_secret(site, receiver, monkeypatch):
    site.set(alerts=[{"webhook": "${HOOK}"}])
    queue(site, finding())
    deliver(site)
    (left,) = waiting(site)
    assert "HOOK is not set" in left.last_error
    monkeypatch.setenv("HOOK", receiver.url())
    assert deliver(site) == []
    assert len(receiver.got()) == 1


@pytest.mark.parametrize(
    ("whens", "expected"),
    [
        ([[]], ["opened drift", "opened no_data", "closed drift", "closed bad_data", "failed"]),
        ([["drift"]], ["opened drift"]),
        ([["drift", "closed"]], ["opened drift", "closed drift"]),
        ([["closed"]], ["closed drift", "closed bad_data"]),
        ([["drift"], ["failed"]], ["opened drift", "failed"]),
        ([["ready"]], None),
    ],
)
def test_when_chooses_the_findings(site, receiver, whens, expected):
    site.set(alerts=[{"webhook": receiver.url(), "when": when} for when in whens])
    queue(site, finding(), finding(kind="no_data"), finding("closed", segment="site=north"))
    queue(site, finding("closed", "bad_data"), Finding(MONITOR_TOPIC, "failed", {"text": "Down."}))
    assert deliver(site) == []
    got = [
        [f"{each['event']} {each.get('kind', '')}".strip() for each in body["findings"]]
        for body in receiver.got()
    ]
    assert got == ([expected] if expected else [])


def test_an_alert_made_during_an_outage_goes_only_to_those_who_missed_it(any_site, receiver):
    any_site.set(alerts=[{"webhook": receiver.url("/told")}, {"webhook": receiver.url("/missed")}])
    queue(any_site)
    told, missed = routes(any_site.monitor)
    outage = alert(Finding(MONITOR_TOPIC, "failed", {"text": "Down."}))
    for _ in range(2):
        with Job(any_site.monitor) as job, job.writing() as stored:
            stored.outbox.import_alert(outage, {told.key: None, missed.key: "No."})
    deliver(any_site)
    assert not receiver.tries("/told")
    assert [body["id"] for body in receiver.got("/missed")] == [outage.id]


def test_a_send_holds_no_lock_that_another_monitor_needs(site, monkeypatch):
    def send(message):
        other.run()
        assert len(other.statuses()) == 5

    other = Site(site.folder, site.settings["source"], site.settings["store"])
    other.set(name="other")
    other.load(stream(5))
    site.set(alerts=[{"deployment": "retrain/prod"}])
    monkeypatch.setattr("prefect_calibration.dialects.standard.LOCK_SECONDS", 0.1)
    monkeypatch.setattr(
        "prefect_calibration.engine.deliver.open_channel", lambda _: Channel(send, None)
    )
    queue(site, finding())
    assert deliver(site) == []


def test_the_claim_of_a_killed_run_lapses(site, receiver):
    site.set(alerts=[{"webhook": receiver.url()}])
    queue(site, finding())
    with Job(site.monitor) as job, job.writing() as stored:
        claim = stored.outbox.create_alert().id, routes(site.monitor)[0].key, 0.5
        assert [stored.outbox.claim(*claim) for _ in range(2)] == [True, False]
    assert deliver(site) == []
    assert len(receiver.got()) == 1


def test_monitors_with_one_name_and_different_stores_keep_their_own_outages(site):
    monitors = []
    for store in (
        "postgresql://a:old@db/one",
        "postgresql://a:new@db/one",
        "postgresql://a@db/two",
    ):
        site.set(store=store)
        monitors.append(site.monitor)
    Host().save_outage(monitors[0], {"id": "first"})
    assert [Host().load_outage(each) for each in monitors] == [{"id": "first"}] * 2 + [None]
