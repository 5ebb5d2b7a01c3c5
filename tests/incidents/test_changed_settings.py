"""A change of settings forgets nothing, and a new reference applies from its own start."""

import pytest

from prefect_calibration.core.windows import ALL_TIME
from prefect_calibration.errors import InputError
from tests.engine.steps import told
from tests.site import shift, stream, week

LENIENT = {"tolerance": {"citl": 5, "slope": 5, "shape": 5}}


def reference(first, before):
    return {"from": week(first), "before": week(before)}


def verdicts(site):
    return [(r.segment, r.verdict.window, r.verdict.reasons) for r in site.store.history()]


def record(site):
    incidents = [(i.kind, i.since, i.opened, i.closed, i.ending) for i in site.store.incidents()]
    return verdicts(site), incidents


def drifting(site):
    site.load(stream(18, 800, truth=shift(-1.2, 6)))
    site.set(recalibration={"propose": "manual"})
    return site


@pytest.mark.long
def test_a_new_reference_keeps_the_verdicts_and_incidents_before_it(any_site):
    site = drifting(any_site)
    (first,) = site.run().open_incidents
    before = verdicts(site)
    site.set(reference=reference(10, 14))
    site.run()
    assert verdicts(site)[:10] == before[:10]
    assert site.statuses()[10:14] == ["reference"] * 4
    old, new = site.store.incidents()
    assert (old.id, old.closed, old.withdrawn) == (first.id, week(10), None)
    assert "A new reference applies from 11 March 2024" in old.ending
    assert (new.kind, new.closed) == ("miscalibrated", None)
    assert told(site)[:2] == [("drift all", "opened"), ("drift all", "closed")]
    assert site.store.pooled(ALL_TIME).rows == 18 * 800
    assert site.store.history()[8].change == {}

    kept = record(site)
    site.set(drift={"false_alarms_per_year": 0.04})
    site.run()
    assert (verdicts(site)[:10], record(site)[1]) == (kept[0][:10], kept[1])
    assert len(told(site)) == 3


@pytest.mark.parametrize("first", [reference(0, 4), None, "perfect"])
@pytest.mark.slow
def test_the_earlier_reference_holds_until_the_new_one_begins(site, first):
    site.load(stream(18, 800, truth=shift(-1.2, 10)))
    site.set(recalibration={"propose": "manual"})
    records = []
    for name, weeks in (("in steps", (11, 13, 15, 18)), ("at once", (18,)), ("late", (18,))):
        site.set(name=name, reference=first)
        site.run(as_of=week(18 if name == "late" else 9))
        site.set(reference=reference(14, 17))
        for number in weeks:
            status = site.run(as_of=week(number))
            if number == 13:
                assert status.has_drift
        records.append(record(site))
    assert records[0] == records[1] == records[2]
    assert [window.start for _, window, _ in records[0][0]] == [week(n) for n in range(18)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"drift": LENIENT}, "a change to the settings: drift.tolerance.citl"),
        ({"reference": reference(6, 30)}, "a change to the settings: reference.from"),
        ({"exclude": {**reference(6, 30), "why": "Wrong units"}}, "now excluded: Wrong units"),
    ],
)
def test_an_incident_that_an_edit_undoes_is_withdrawn_with_the_reason(site, edit, reason):
    (first,) = drifting(site).run().open_incidents
    settings = dict(site.settings)
    site.set(**edit)
    assert site.store.incidents() == [first]
    assert not site.run().has_drift
    (kept,) = site.store.incidents()
    assert (kept.id, kept.summary) == (first.id, first.summary)
    assert reason in kept.withdrawn
    assert site.stored("findings").details.iloc[-1]["text"] == kept.withdrawn
    site.settings = settings
    site.run()
    assert site.store.incidents() == [first]


@pytest.mark.long
def test_a_mistaken_reference_leaves_no_trace(site):
    drifting(site).run()
    before = verdicts(site)
    site.set(reference=reference(8, 9), exclude={**reference(8, 9), "why": "Outage"})
    with pytest.raises(InputError):
        site.run()
    assert site.store.status().has_drift
    site.set(reference=reference(12, 16), exclude=None)
    site.run()
    assert verdicts(site)[:12] == before[:12]


def test_incidents_outlive_a_change_to_what_is_read(site):
    (first,) = drifting(site).run().open_incidents
    site.set(reference=reference(10, 14), predictions={"repeats": "first"})
    site.run()
    assert (site.store.incidents()[0].id, len(site.statuses())) == (first.id, 8)


@pytest.mark.long
def test_a_replay_under_new_settings_withdraws_nothing_that_it_has_not_reached(site):
    (first,) = drifting(site).run().open_incidents
    site.set(drift={"tolerance": {"citl": 0.21}})
    site.run(as_of=week(5))
    site.run()
    assert [(each.id, each.closed) for each in site.store.incidents()] == [(first.id, None)]
    assert told(site) == [("drift all", "opened")]
    assert "withdrawn" not in [each.kind for each in site.store.decisions()]
