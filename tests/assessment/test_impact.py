"""The verdict says what an error costs, with one set of figures for one period."""

import json
import re

import pytest

from tests.alerts.receivers import http_receiver
from tests.report.pages import Report, report_of
from tests.site import shift, stream, week


def per_thousand(rows):
    return 1000 * rows.mean()


@pytest.mark.long
def test_the_impact_is_counted_at_the_users_threshold_in_every_output(site):
    frame = stream(9, 3000, truth=shift(0.8, 6))
    site.load(frame)
    with http_receiver() as receiver:
        site.set(decision_thresholds=[0.2], alerts=[{"webhook": receiver.url()}])
        site.set(report_url="https://models.example.org/mortality.html")
        site.run()
    assessment = site.store.status().assessment
    day = frame["at"].dt.date
    missed = (frame.risk < 0.2) & (frame.died == 1)
    now = per_thousand(missed[day >= assessment.span.start])
    before = per_thousand(missed[day < week(4)])
    assert now > 1.5 * before

    sentence = (
        f"At your 20% threshold, {now:.0f} in 1,000 cases have the event without being flagged, "
        f"against {before:.0f} in the reference."
    )
    (alert,) = receiver.got()
    terminal = " ".join(site.command("status", "CONFIG").stdout.split())
    assert [sentence in each for each in (alert["text"], terminal, report_of(site).text)] == [
        True
    ] * 3
    assert "https://models.example.org/mortality.html" in alert["text"]
    assert len(f"{alert['title']} {alert['text']}".split()) < 120
    status = json.loads(site.command("status", "CONFIG", "--json").stdout)
    (impact,) = status["assessment"]["impact"]
    assert impact["threshold"] == 0.2
    assert (impact["missed"], impact["reference_missed"]) == pytest.approx((now, before), abs=1e-3)


@pytest.mark.long
def test_without_thresholds_the_page_has_none_and_one_pair_of_figures(site):
    site.load(stream(9, 3000, truth=shift(0.8, 6)))
    site.run()
    text = report_of(site).text
    assert not re.search(
        r"your \d+% threshold|Flagged at|Alert burden|At the decision thresholds", text
    )
    assert "sensitivity_at_0.2" in site.store.history()[-1].panel.metrics
    first_screen = text.partition("What to do")[0]
    said = re.findall(r"predicts (\S+%) where (\S+%) is observed", first_screen)
    shown = re.findall(r"Predicted and observed (\S+%) and (\S+%)", text)
    assert len(said) == 1 and shown == said


def test_an_open_incident_says_when_the_latest_windows_look_calibrated(site):
    site.load(stream(9, 4000, truth=shift(-1.2, 5, 7)))
    site.run()
    assessment = site.store.status().assessment
    assert assessment.state == "drift"
    assert (
        "latest week looks calibrated" in assessment.summary and "will close" in assessment.summary
    )


@pytest.mark.long
def test_an_acknowledgement_stands_beside_the_status(site):
    site.load(stream(8, 1000, truth=shift(-1.2, 5)))
    site.run()
    (incident,) = site.store.incidents()
    site.command("acknowledge", "CONFIG", incident.id, "--by", "The risk team", "--note", "On it.")
    assert "Drift Acknowledged by The risk team" in report_of(site).text


@pytest.mark.long
def test_the_index_shows_neither_an_ended_monitor_nor_a_dead_feed_as_current(site):
    def index():
        site.run()
        site.command("report", "CONFIG", "-o", f"{site.folder}/site/")
        return Report((site.folder / "site" / "index.html").read_text("utf-8")).text

    site.load(stream(8, 1000))
    assert "mortality Ended" in index()
    site.set(until=week(12))
    text = index()
    assert "mortality No data" in text and not re.search(r"\b[Nn]ow\b", text)


@pytest.mark.long
def test_the_index_links_to_the_incident(site):
    site.load(stream(8, 1000, truth=shift(-1.2, 5)))
    site.run()
    site.command("report", "CONFIG", "-o", f"{site.folder}/site/")
    index, page = (
        Report((site.folder / "site" / name).read_text("utf-8"))
        for name in ("index.html", "mortality.html")
    )
    assert "Monitored up to 25 Feb 2024" in index.text
    (incident,) = site.store.incidents()
    anchors = [a["href"].partition("#")[2] for a in index.all("a") if incident.id in a["href"]]
    assert anchors and set(anchors) <= {row.get("id") for row in page.all("tr")}
