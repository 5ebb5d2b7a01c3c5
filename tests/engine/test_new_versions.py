"""A new model version is watched from its first day, and is named as the one that is served."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from tests.engine.go_live import cases, day, found, go_live, score, validation

SWITCH = 56


def two_versions(site, rescore, *, with_set, days=3, **settings):
    """v1 scores until `SWITCH`, and then v2 does, with the risks `rescore(frame)`."""
    later = cases(200 * days, first=SWITCH, days=days)
    frame = pd.concat(
        [cases(200 * SWITCH, days=SWITCH).assign(v="v1"), later.assign(v="v2", risk=rescore(later))]
    )
    go_live(site, frame, validation() if with_set else None, predictions={"version": "v"})
    if not with_set:
        site.set(reference={"from": day(0), "before": day(28)})
    site.set(**settings)
    site.run(as_of=day(SWITCH))


BROKEN = {
    "all near zero": lambda f: 0.001,
    "all high": lambda f: expit(logit(f.risk) + 4.5),
    "constant at the event rate": lambda f: 0.14,
}


@pytest.mark.long
@pytest.mark.parametrize("with_set", [False, True])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_version_opens_a_shift_within_three_days(site, fault, with_set):
    two_versions(site, BROKEN[fault], with_set=with_set)
    status = site.run(as_of=day(SWITCH + 3))
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.since) == ("shift", day(SWITCH))
    assert (incident.evidence.version, status.assessment.state) == ("v2", "shift")
    assert status.recent.expected == {}


@pytest.mark.long
@pytest.mark.parametrize("with_set", [False, True])
def test_a_calibrated_version_with_another_spread_opens_nothing(site, with_set):
    def from_age_alone(frame):
        return expit(-2.08 + 0.038 * (frame.age - 55))

    two_versions(site, from_age_alone, with_set=with_set, days=35)
    for number in (1, 3, 10, 17, 35):
        site.run(as_of=day(SWITCH + number))
    assert found(site) == []


@pytest.mark.long
def test_a_version_that_breaks_later_is_compared_with_its_own_first_days(site):
    def rescore(frame):
        return np.where(frame["at"] < str(day(SWITCH + 20)), frame.risk, score(frame.assign(lab=2)))

    two_versions(site, rescore, with_set=False, days=23)
    site.run(as_of=day(SWITCH + 20))
    assert found(site) == []
    site.run(as_of=day(SWITCH + 23))
    assert [(i.kind, i.since) for i in site.store.incidents()] == [("shift", day(SWITCH + 20))]


@pytest.mark.long
@pytest.mark.parametrize(
    ("label", "ending"), [("v2", "scores_plausible"), ("v1", "version_replaced")]
)
def test_the_shift_closes_when_the_version_is_repaired_or_rolled_back(site, label, ending):
    two_versions(site, BROKEN["all near zero"], with_set=False)
    site.run(as_of=day(SWITCH + 3))
    later = cases(1000, first=SWITCH + 3, days=5).assign(v=label)
    later.drop(columns="died").to_sql("scores", site.engine, if_exists="append", index=False)
    site.run(as_of=day(SWITCH + 8))
    assert [each.evidence.ended for each in site.store.incidents()] == [ending]


@pytest.mark.long
def test_every_output_names_the_version_that_is_served(site):
    two_versions(site, lambda f: f.risk, with_set=False)
    status = site.run(as_of=day(SWITCH + 3))
    sentence = "Version v2 is being served, but its outcomes are not mature yet"
    assert status.assessment.state == "ok"
    assert any(sentence in reason for reason in status.assessment.reasons)
    assert sentence in " ".join(site.command("status", "CONFIG").output.split())
    plain = json.loads(site.command("status", "CONFIG", "--json").output)
    assert plain["assessment"]["versions"] == ["v2"]
    site.command("report", "CONFIG", "-o", site.folder / "r.html")
    assert sentence in (site.folder / "r.html").read_text()
