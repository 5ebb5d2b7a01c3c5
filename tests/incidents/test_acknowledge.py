"""An acknowledged incident stays open and quiet, until it worsens or its time runs out."""

import json

import pandas as pd
import pytest

from tests.engine.steps import told
from tests.families.test_multiclass_monitor import monitored, triage
from tests.site import shift, stream, week

NOTE = "<b>Vendor</b> [red]$x^2$ is on it"


def opened(site, truth=None, **settings):
    site.load(stream(14, 1000, truth=truth or shift(-0.8, 5)))
    site.set(recalibration={"propose": "manual"}, **settings)
    return site.run(as_of=week(9)).open_incidents[0]


def acknowledge(site, incident, *more):
    done = site.command("acknowledge", "CONFIG", incident.id, "--note", NOTE, "--by", "Ada", *more)
    assert done.exit_code == 0, done.output


def exit_code(site, number):
    return site.command("run", "CONFIG", "--fail-on-drift", "--as-of", week(number)).exit_code


def owners_in_view(site):
    with site.store.database.connector.engine.connect() as connection:
        rows = pd.read_sql_query("SELECT * FROM calibration_open_incidents", connection)
    return [name if isinstance(name, str) else None for name in rows.acknowledged_by]


@pytest.mark.long
def test_it_stays_open_and_no_longer_fails_the_run(site):
    incident = opened(site)
    assert exit_code(site, 9) == 3
    acknowledge(site, incident)
    assert exit_code(site, 14) == 0
    (listed,) = json.loads(site.command("incidents", "CONFIG", "--json").output)
    assert (listed["id"], listed["closed"]) == (incident.id, None)
    assert (listed["acknowledged"]["by"], listed["acknowledged"]["note"]) == ("Ada", NOTE)
    assert NOTE in site.command("status", "CONFIG").output
    assert told(site) == [("drift all", "opened")]
    site.set(drift={"tolerance": {"citl": 0.21}})
    assert exit_code(site, 14) == 0


@pytest.mark.long
def test_it_is_raised_once_when_its_day_has_passed(any_site):
    site = any_site
    incident = opened(site)
    assert owners_in_view(site) == [None]
    acknowledge(site, incident, "--until", week(9))
    acknowledge(site, incident, "--until", week(10))
    assert (exit_code(site, 10), owners_in_view(site)) == (0, ["Ada"])
    assert (exit_code(site, 11), exit_code(site, 12), owners_in_view(site)) == (3, 3, [None])
    assert told(site) == [("drift all", "opened")] * 2
    assert "only until 11 Mar 2024" in site.store.decisions()[-1].reason


@pytest.mark.long
@pytest.mark.parametrize("weeks", [(14,), (10, 11, 12, 13, 14)], ids=["at once", "weekly"])
def test_it_is_raised_when_it_clearly_worsens(site, weeks):
    def truth(logit, number):
        return logit + 0.7 * (number >= 5) + 0.9 * (number >= 11)

    incident = opened(site, truth)
    acknowledge(site, incident)
    assert [exit_code(site, number) for number in weeks] == [3 * (number > 11) for number in weeks]
    (raised,) = (each for each in site.store.decisions() if each.kind == "raised")
    assert "the error in the intercept" in raised.reason
    assert "in the week of 18 March 2024" in raised.reason
    acknowledge(site, incident)
    assert exit_code(site, 14) == 0


@pytest.mark.long
def test_a_crossed_limit_can_worsen_too(site):
    def truth(logit, number):
        return -1.8 + (logit + 1.8) * (1 - 1.5 * (number >= 11))

    lenient = dict.fromkeys(("citl", "slope", "shape"), 9)
    incident = opened(site, truth, drift={"limits": {"auc": {"min": 0.95}}, "tolerance": lenient})
    acknowledge(site, incident)
    assert exit_code(site, 11) == 0
    site.run()
    (raised,) = (each for each in site.store.decisions() if each.kind == "raised")
    assert (raised.incident, "auc was 0.7" in raised.reason) == (incident.id, True)


def test_bad_input_is_refused_with_the_cure(site):
    incident = opened(site)
    for words, message in (
        (["nope", "--note", "x"], f"Open incidents: {incident.id} (drift in all)"),
        ([incident.id, "--note", " "], "--note"),
        ([incident.id, "--note", "x", "--by", "a\nb"], "--by"),
        ([incident.id, "--note", "x", "--until", week(1)], "has passed"),
    ):
        done = site.command("acknowledge", "CONFIG", *words)
        assert (done.exit_code, message in done.output) == (2, True), done.output
    site.set(drift={"tolerance": {"citl": 5, "slope": 5, "shape": 5}})
    site.run()
    assert (
        "was withdrawn" in site.command("acknowledge", "CONFIG", incident.id, "--note", "x").output
    )
    assert "acknowledged" not in [each.kind for each in site.store.decisions()]


@pytest.mark.long
def test_a_fault_in_one_of_several_classes_can_worsen(site):
    mild, severe = (triage(12, shifts=[0, 0, size]) for size in (0.8, 2))
    frame = mild.where(mild["at"] < str(week(10)), severe)
    monitored(site, frame, recalibration={"propose": "manual"})
    acknowledge(site, site.run(as_of=week(9)).open_incidents[0])
    assert (exit_code(site, 10), exit_code(site, 12)) == (0, 3)
    assert "for the class" in site.store.decisions()[-1].reason


def test_several_incidents_are_acknowledged_together_or_not_at_all(site, monkeypatch):
    site.load(stream(8, 2000, truth=shift(-1.2, 5)))
    site.set(segments=["site"])
    first, second, _ = (each.id for each in site.run().open_incidents)

    def acknowledged(*words):
        code = site.command("acknowledge", "CONFIG", "--note", "Known", *words).exit_code
        return code, sum(bool(each.acknowledged) for each in site.store.incidents())

    assert acknowledged() == acknowledged(first, "--all") == acknowledged(first, "nope") == (2, 0)
    assert acknowledged(first, second, first) == (0, 2)
    monkeypatch.setenv("LOGNAME", "root")
    assert acknowledged("--all") == (2, 2)
    assert acknowledged("--all", "--by", "Safety officer") == (0, 3)
