"""A model that is replaced: each version is judged on its own rows."""

import numpy as np
from scipy.special import expit, logit

from tests.site import shift, stream, week

FAULT = 1.0


def retrained(weeks, arrives, *, rows=400, mends=FAULT, drifts=5, seed=0):
    """Outcomes become likelier in the week `drifts`. v2 scores the rows where `arrives` holds."""
    frame = stream(weeks, rows, truth=shift(FAULT, drifts), seed=seed)
    frame["week"] = np.repeat(np.arange(weeks), rows)
    is_new = frame.eval(arrives)
    frame["model"] = np.where(is_new, "v2", "v1")
    frame["risk"] = expit(logit(frame["risk"]) + mends * is_new).round(5)
    return frame


def load(site, frame, **settings):
    site.load(frame)
    site.set(
        predictions={"version": "model"}, **{"recalibration": {"propose": "manual"}} | settings
    )


def test_a_new_version_ends_the_incident_and_is_judged_on_its_own_rows(any_site):
    site = any_site
    load(site, retrained(22, "week >= 10"))
    status = site.run()

    (incident,) = site.store.incidents()
    assert (incident.kind, incident.segment, incident.closed) == ("drift", "v1 / all", week(10))
    assert "Version v1 has been replaced by v2" in incident.ending
    assert not status.open_incidents
    assert len(site.statuses("v1 / all")) == 10
    assert site.statuses() == site.statuses("v1 / all") + site.statuses("v2 / all")
    own = site.store.history("v2 / all")
    assert [bool(each.verdict.details.get("stated")) for each in own] == [True] * 8 + [False] * 4
    assert {(each.to_dict()["segment"], each.to_dict()["version"]) for each in own} == {
        ("all", "v2")
    }


def test_a_version_that_is_wrong_from_its_start_keeps_one_incident(site):
    load(site, retrained(22, "week >= 10", mends=0))
    (incident,) = site.run().open_incidents
    assert (incident.kind, incident.segment) == ("miscalibrated", "v2 / all")
    assert incident.opened <= week(11)
    assert len(site.store.incidents()) == 2
    assert set(site.statuses()[-10:]) == {"miscalibrated"}
