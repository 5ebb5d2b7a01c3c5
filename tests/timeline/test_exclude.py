"""`exclude` takes a span, or a segment's part of it, out of all evidence and all fits."""

from datetime import timedelta

import numpy as np
import pytest

from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.errors import InputError
from tests.engine.steps import told
from tests.site import shift, stream, week


def span(first, before, **more):
    return {"from": week(first), "before": week(before), "why": "Wrong units", **more}


def during(frame, first, before):
    return frame["at"].between(str(week(first)), str(week(before)), inclusive="left")


def figures(panel):
    return [panel.rows, *(panel.metrics[name].value for name in ("citl", "slope", "auc", "brier"))]


@pytest.fixture
def frame():
    return stream(12, 1000).assign(sex=lambda frame: np.where(frame.id % 2, "f", "m"))


@pytest.mark.long
@pytest.mark.parametrize("fault", ["shifted", "impossible", "absent"])
def test_an_excluded_span_stays_on_view_and_opens_nothing(site, frame, fault):
    bad = during(frame, 6, 9)
    spoilt = frame.assign(risk=frame.risk.mask(bad, frame.risk / 4 + 100 * (fault != "shifted")))
    site.load(spoilt[~bad] if fault == "absent" else spoilt)
    site.set(name="plain")
    site.run()
    assert site.store.incidents()
    site.set(name="excluding", exclude=[span(6, 9)])
    site.run()
    assert site.store.incidents() == []
    assert site.store.recalibrations().records == []
    verdicts = [result.verdict for result in site.store.history()]
    assert [each.status for each in verdicts[5:10]] == ["ok", *["excluded"] * 3, "ok"]
    assert verdicts[6].reasons == ["Excluded: Wrong units."]
    assert site.store.pooled(ALL_TIME).rows == 9000


def test_a_span_takes_every_window_that_it_touches(site, frame):
    site.load(frame)
    days = {"from": week(6) + timedelta(days=6), "before": week(7) + timedelta(days=1)}
    site.set(exclude={**days, "why": "Outage"}, features=["risk"])
    site.run()
    assert [n for n, status in enumerate(site.statuses()) if status == "excluded"] == [6, 7]
    assert site.store.features(Window(week(6), week(8))) == []


@pytest.mark.long
@pytest.mark.parametrize("factor", [0.2, 100])
def test_without_a_segment_the_whole_is_as_if_those_rows_were_deleted(site, frame, factor):
    bad = (during(frame, 2, 3) | during(frame, 6, 10)) & (frame.site == "north")
    site.set(segments=["site", "sex"], name="deleted")
    site.load(frame[~bad])
    site.run()
    clean, reference = site.store.history("all"), site.store.reference()["all"]
    pooled, one = site.store.pooled(ALL_TIME), site.store.pooled(Window(week(7), week(8)))

    site.load(frame.assign(risk=frame.risk.mask(bad, frame.risk * factor)))
    north = [span(2, 3, segment="site=north"), span(6, 10, segment="site = north")]
    site.set(name="excluding", exclude=north)
    site.run()
    store = site.store
    assert store.incidents() == []
    assert figures(store.pooled(ALL_TIME)) == pytest.approx(figures(pooled))
    assert figures(store.reference()["all"]) == pytest.approx(figures(reference))
    for found, expected in list(zip(store.history("all"), clean, strict=True))[4:]:
        assert found.verdict.status == expected.verdict.status
    assert figures(store.history("all")[7].judged) == pytest.approx(figures(one))
    assert "leaves out site=north" in store.history("all")[7].verdict.reasons[-1]
    assert site.statuses("site=north")[7] == site.statuses("sex=f")[7] == "excluded"
    assert site.statuses("site=south")[7] == "ok"


def test_faults_outside_the_excluded_segment_still_fail_the_window(site, frame):
    site.load(frame.assign(risk=frame.risk.mask(during(frame, 6, 8), 7)))
    site.set(segments=["site"], exclude=[span(6, 8, segment="site=north")])
    site.run()
    assert [each.kind for each in site.store.incidents()] == ["bad_data"]


@pytest.mark.long
def test_a_recalibration_is_fitted_and_tried_without_the_excluded_windows(site):
    frame = stream(22, 1000, truth=shift(-1, 6))
    site.set(exclude=[span(7, 9)])
    recalibrations = []
    for name, died in (("as it was", frame.died), ("spoilt", frame.died | during(frame, 7, 9))):
        site.load(frame.assign(died=died.astype(int)))
        site.set(name=name)
        recalibrations.append(site.run().recalibrations.candidate.map.steps)
    assert recalibrations[0] == recalibrations[1]


def test_an_open_incident_waits_through_an_excluded_span(site):
    site.load(stream(12, 1000, truth=shift(-1, 6)))
    site.set(exclude=[span(10, 20)])
    assert site.run().has_drift
    assert told(site)[0] == ("drift all", "opened")
    assert "is still open" in site.store.history()[-1].verdict.reasons[-1]


@pytest.mark.parametrize("reference", [{"from": week(0), "before": week(4)}, None])
def test_an_exclusion_that_leaves_no_reference_is_refused(site, frame, reference):
    site.load(frame)
    site.set(reference=reference, exclude=[span(0, 6)])
    with pytest.raises(InputError, match="Shorten what is excluded"):
        site.run()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": [span(3, 3)]}, "must be earlier"),
        ({"exclude": [span(3, 4, why=" ")]}, "exclude.0.why"),
        ({"exclude": [{"from": week(3), "before": week(4)}]}, "exclude.0.why"),
        ({"exclude": [span(3, 4, segment="ward=3")]}, "exclude.0.segment"),
        ({"notes": {"soon": "New analyser"}}, "notes"),
        ({"notes": {week(1): "x" * 1001}}, "1,000 characters"),
    ],
)
def test_bad_settings_name_their_key(site, settings, message):
    site.settings |= settings
    with pytest.raises(InputError, match=message):
        _ = site.monitor


def test_a_misspelt_segment_is_pointed_out(site, frame):
    site.load(frame[:5000])
    site.set(segments=["site"], exclude=[span(4, 5, segment="site=nroth")])
    (note,) = site.run().last_run.notes
    assert "excludes nothing" in note
    assert "site=north" in note


@pytest.mark.slow
def test_weekly_runs_and_a_backfill_agree_across_versions(site):
    frame = stream(14, 800, truth=shift(-1.2, 11))
    bad = during(frame, 7, 10) & (frame.site == "north")
    version = np.where(during(frame, 0, 6), "v1", "v2")
    site.load(frame.assign(risk=frame.risk.mask(bad, frame.risk * 100), version=version))
    site.set(segments=["site"], exclude=[span(7, 10, segment="site=north")])
    site.set(predictions={"version": "version"}, recalibration={"propose": "manual"})
    records = []
    for name, weeks in (("weekly", range(7, 15)), ("backfill", [14])):
        site.set(name=name)
        for number in weeks:
            site.run(as_of=week(number))
        incidents = [(i.kind, i.segment, i.opened, i.summary) for i in site.store.incidents()]
        records.append(([r.verdict for r in site.store.history()], incidents))
    assert records[0] == records[1]
    assert min(opened for _, _, opened, _ in incidents) == week(11)
    assert site.statuses()[7:10] == ["ok"] * 3


@pytest.mark.long
def test_a_withdrawal_gives_the_exclusions_reason_and_blames_no_note(site):
    frame = stream(9, 1000, truth=shift(-1.5, 6))
    site.load(frame.assign(sex=np.where(frame.id % 2, "f", "m")))
    site.set(segments=["site", "sex"], recalibration={"propose": "manual"})
    site.run()
    site.set(exclude=[span(6, 9, segment="site=north")], notes={week(1): "A note"})
    site.run()
    why = {each.segment: each.withdrawn for each in site.store.incidents() if each.withdrawn}
    assert why.keys() == {"site=north", "sex=f", "sex=m"}
    assert all(text.endswith("now excluded: Wrong units") for text in why.values())
    site.set(drift={"tolerance": {"citl": 3, "slope": 3, "shape": 3}}, notes={week(2): "Another"})
    site.run()
    (whole,) = (each for each in site.store.incidents() if each.segment == "all")
    assert "drift.tolerance" in whole.withdrawn
    assert "notes" not in whole.withdrawn


def test_validate_says_where_an_exclusion_takes_more_than_it_names(site, frame):
    site.load(frame[:5000])
    part = {"from": "2024-03-06", "before": "2024-03-12", "segment": "site=north", "why": "Units"}
    site.set(segments=["site", "sex"], exclude=[span(7, 8), part])
    lines = site.command("validate", "CONFIG").stdout.splitlines()
    assert [line for line in lines if line.startswith("exclude")] == [
        "exclude.1 excludes whole weeks: 4 Mar to 17 Mar 2024.",
        "exclude.1 also excludes the segments of sex in those windows.",
    ]


def test_validate_finds_a_misspelt_segment_but_not_one_that_starts_late(site, frame):
    frame = frame.assign(site=frame["site"].mask(during(frame, 6, 8), "east"))
    site.load(frame)
    parts = [span(6, 7, segment=f"site={name}") for name in ("east", "nrth")]
    site.set(segments=["site"], exclude=parts)
    (line,) = (x for x in site.command("validate", "CONFIG").stdout.splitlines() if "exclude" in x)
    assert line.startswith("exclude.1.segment: there is no segment 'site=nrth'")
    assert line.endswith("Did you mean 'site=north'?")
