"""In every state that a monitor can be in, all outputs say the same."""

import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from prefect_calibration.report.artifact import summary_page
from prefect_calibration.text.labels import STATE_LABELS
from tests.alerts.receivers import http_receiver
from tests.detectors import recent_days as recent
from tests.report.pages import Report, report_of
from tests.site import shift, stream, week

ALERTED = {"drift", "miscalibrated", "bad_data", "no_data", "early", "shift", "failed"}


def with_days(site, state):
    frame = recent.patients(18, truth=shift(1.2 * (state == "early"), 14))
    if state == "shift":
        frame.loc[recent.between(frame, 0), "lab"] *= 88
    # The days are moved up to today, since a monitor that last ran long ago has stopped.
    today = recent.day(3 if state == "shift" else 21)
    frame = frame[frame["at"] < pd.Timestamp(today)]
    frame = frame.assign(died=frame.died * (frame.loaded_at < pd.Timestamp(today)))
    later = datetime.now(UTC).date() - today
    frame[["at", "died_at", "loaded_at"]] += pd.Timedelta(later)
    start = week(later.days // 7 + 1)
    reference = {"from": start, "before": start + timedelta(weeks=7)}
    recent.load(site, frame, features=["lab"], reference=reference)
    site.run()


def bring_about(site, state):
    if state in ("early", "shift"):
        return with_days(site, state)
    size = {"drift": -1.2, "watch": -0.42}.get(state, 0)
    frame = stream(8, 1000, truth=shift(size, 7 if state == "watch" else 5))
    is_late = frame.id > 6000
    if state == "miscalibrated":
        frame = stream(8, 1000, truth=shift(-1, 0))
        site.set(reference="perfect")
    elif state == "bad_data":
        frame.loc[is_late, "risk"] *= 100
    elif state == "inconclusive":
        frame = stream(5, 300)
    elif state == "too_few_events":
        frame = frame[frame.id % 100 == 0]
        site.set(reference=None)
    site.load(frame)
    if state == "no_data":
        site.set(until=week(11))
    elif state == "excluded":
        site.set(exclude=[{"from": week(7), "before": week(8), "why": "A test of the feed."}])
    elif state == "reference":
        site.set(until=week(4))
    elif state == "stopped":
        site.set(until=date(2100, 1, 4))
    if state == "new":
        site.set(outcomes={"delay": "36500 days"})
    site.run(as_of=week(8) if state == "stopped" else None)
    if state == "failed":
        site.sql("DROP TABLE results")
        assert site.command("run", "CONFIG").exit_code
    return None


def in_prometheus(site):
    text = site.command("status", "CONFIG", "--prometheus").stdout
    gauges = {each.name: each for each in text_string_to_metric_families(text)}
    return [each.labels["state"] for each in gauges["calibration_state"].samples if each.value]


def in_index(site):
    site.command("report", "CONFIG", "-o", f"{site.folder}/site/")
    return Report((site.folder / "site" / "index.html").read_text("utf-8")).text


def plain(text):
    return " ".join(text.split())


@pytest.mark.long
@pytest.mark.parametrize("state", [each for each in STATE_LABELS if each != "unreadable"])
def test_every_output_renders_the_one_assessment(site, state):
    with http_receiver() as receiver:
        site.set(alerts=[{"webhook": receiver.url()}], recalibration={"propose": "manual"})
        bring_about(site, state)
    status = site.store.status()
    assessment = status.assessment
    assert assessment.state == state

    as_json = json.loads(site.command("status", "CONFIG", "--json").stdout)
    assert as_json["assessment"] == assessment.to_dict()
    assert in_prometheus(site) == [state]
    terminal = plain(site.command("status", "CONFIG").stdout)
    report, index = report_of(site).text, in_index(site)
    artifact = summary_page(site.monitor, status, None, site.store.disclosure())
    for title in (terminal, artifact.removeprefix("# ")):
        assert title.startswith(f"mortality: {'not judged' if state == 'new' else state}")
    assert STATE_LABELS[state] in report and STATE_LABELS[state] in index
    assert assessment.headline in report
    assert assessment.reasons[0] in index
    for sentence in (*assessment.reasons, *assessment.advice):
        assert [sentence in each for each in (terminal, report, artifact)] == [True] * 3, sentence
    assert assessment.advice[0].startswith("Nothing.") == (state == "ok")

    alerts = receiver.got()
    assert bool(alerts) == (state in ALERTED)
    if alerts:
        told = alerts[-1]["assessment"]
        assert (told["state"], told["headline"]) == (state, assessment.headline)
        assert told["advice"] == list(assessment.advice)


def test_a_monitor_that_cannot_be_read_is_that_in_every_overview(site):
    (site.folder / "store.db").write_bytes(np.random.default_rng(0).bytes(4096))
    assert in_prometheus(site) == ["unreadable"]
    assert STATE_LABELS["unreadable"] in in_index(site)
