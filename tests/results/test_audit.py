"""`audit`, and where else the record is shown."""

import json
import re

import pytest
from markupsafe import escape

from prefect_calibration.errors import CalibrationError
from tests.alerts.receivers import http_receiver
from tests.site import shift, stream, week

HOSTILE = "<script>$\\frac{$ [red]x"


def audit(site):
    return json.loads(site.command("audit", "CONFIG", "--json").output)


@pytest.mark.long
def test_it_lists_a_life_in_order(site, monkeypatch):
    monkeypatch.setattr("prefect_calibration.engine.deliver.BACK_OFF_SECONDS", ())
    site.load(frame := stream(16, 1000, truth=shift(-1, 6)))
    with http_receiver() as receiver:
        receiver.script["/hook"] = [500, 200]
        site.set(alerts=[{"webhook": receiver.url()}], recalibration={"logged": "raw"})
        site.run(as_of=week(5))
        with pytest.raises(CalibrationError):
            site.run(as_of=week(8))
        assert [each["event"] for each in audit(site)][-2:] == ["undelivered", "failed"]
        (incident,) = site.run().open_incidents
        site.command("acknowledge", "CONFIG", incident.id, "--note", HOSTILE, "--by", "Ada")
        for command in ("approve", "rollback"):
            assert site.command("recalibration", command, "CONFIG", "--by", "Bo").exit_code == 0
        site.sql("DROP TABLE results")
        with pytest.raises(CalibrationError):
            site.run()
        site.load(frame)
        site.set(exclude={"from": week(6), "before": week(16), "why": "Wrong units"})
        site.run()
        titles = [body["title"] for body in receiver.got()]
    entries = audit(site)
    events = [each["event"] for each in entries]
    story = ["settings", "reference", "opened", "failed", "delivered", "acknowledged", "approved"]
    story += ["rollback", "failed", "delivered", "settings", "withdrawn", "recovered", "delivered"]
    rest = iter(events)
    assert all(event in rest for event in story), events
    assert events.count("failed") == 2
    delivered = [each["text"] for each in entries if each["event"] == "delivered"]
    assert all(title in text for title, text in zip(titles, delivered, strict=True))
    about = [each["event"] for each in entries if incident.id in each["incidents"]]
    assert about == ["opened", "delivered", "acknowledged", "withdrawn", "delivered"]
    assert [each["by"] for each in entries if each["by"]] == ["Ada", "Bo", "Bo"]
    printed = " ".join(site.command("audit", "CONFIG").output.split())
    for text in (HOSTILE, "Changed: exclude from unset to", f"{incident.found_at:%b %Y}"):
        assert text in printed
    assert "seems to have begun in the week of 12 February 2024, and was found in" in printed
    assert receiver.url() not in printed
    assert "to no destination" not in printed


def test_it_says_what_nobody_was_told(site):
    site.load(stream(20, 1000, truth=lambda x, week: x - 1.2 * ((week // 2 == 3) | (week > 16))))
    site.set(recalibration={"propose": "manual"})
    site.run(alerts=False)
    past, present = (each["text"] for each in audit(site) if each["event"] == "opened")
    assert past.endswith("No alert was sent about it.")
    assert present.endswith("Alerts were off, so this was not sent.")


def test_it_shows_who_was_to_be_told_and_what_reached_nobody(site):
    site.load(stream(9, 1000, truth=shift(-1.2, 6)))
    with http_receiver() as receiver:
        site.set(alerts=[{"webhook": receiver.url()}], recalibration={"propose": "manual"})
        site.run(as_of=week(5))
        site.set(alerts=[{"webhook": receiver.url(), "when": ["failed"]}])
        site.run()
        site.set(alerts=[{"webhook": receiver.url("/other"), "when": ["failed"]}])
        site.set(drift={"tolerance": {"citl": 0.25}})
        site.run()
    entries = audit(site)
    (opened,) = (each["text"] for each in entries if each["event"] == "opened")
    assert opened.endswith("It was sent to no destination.")
    changes = [each["details"]["changed"] for each in entries if "changed" in each["details"]]
    ([first], [narrowed]), (_, [moved]) = (each["alerts"] for each in changes)
    assert narrowed == f"{first} when failed" != moved
    assert "127.0.0.1" not in json.dumps(entries)
    assert [each["event"] for each in entries].count("reference") == 1


def test_a_monitor_that_never_ran_has_no_clean_audit(site):
    done = site.command("audit", "CONFIG")
    assert (done.exit_code, "has never run" in done.output) == (2, True)


@pytest.mark.long
def test_owners_notes_and_exclusions_are_shown_as_text(site):
    site.load(stream(12, 1000, truth=shift(-1, 8)))
    site.set(name="other", recalibration={"propose": "manual"})
    site.run()
    other = site.config
    exclude = {"from": week(5), "before": week(7), "why": f"{HOSTILE} units"}
    site.set(name="owned", exclude=exclude, notes={week(8): HOSTILE, week(99): "Later"})
    (incident,) = site.run().open_incidents
    site.command("acknowledge", "CONFIG", incident.id, "--note", "Seen", "--by", "Ada <i>")
    _, first, second = site.command("status", "CONFIG", other).output.splitlines()
    assert (first.split()[0], "Ada <i>" in second) == ("other", True)
    folder = site.folder / "site"
    for period in ([], ["--from", week(4)]):
        assert site.command("report", "CONFIG", "-o", folder, *period).exit_code == 0
        assert "acknowledged by Ada &lt;i&gt;" in (folder / "index.html").read_text()
        (page,) = (path.read_text() for path in folder.glob("owned*.html"))
        assert "Acknowledged by Ada &lt;i&gt;" in page
        assert f"{escape(HOSTILE)} units" in page
        assert f"1: {escape(HOSTILE)}" in page
        assert len(re.findall(r"font-size: 7px[^>]*>1</text>", page)) >= 4
        assert "<script>" not in page
        assert "Later" not in page
