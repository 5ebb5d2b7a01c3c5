"""What is said of one version rests on no other version's recalibration or reference."""

import numpy as np
import pytest
from scipy.special import expit, logit

from prefect_calibration.core.verdicts import CALIBRATION_KINDS
from tests.engine.test_versions import load, retrained
from tests.site import stream, week


def cause_in(site, name):
    first = next(
        i for i in site.store.incidents() if i.kind in CALIBRATION_KINDS and i.segment == name
    )
    return first.details["cause"]


@pytest.mark.long
def test_a_cause_is_not_measured_through_another_versions_recalibration(site):
    frame = retrained(15, "week >= 13 and site == 'north'", rows=1200)
    frame["ward"] = np.where(frame["id"] % 3, "A", "B")
    is_wrong = (frame["model"] == "v2") & (frame["ward"] == "B")
    frame.loc[is_wrong, "risk"] = expit(logit(frame["risk"]) - 2).round(5)
    load(site, frame, features=["ward"], recalibration={"approval": "auto", "logged": "raw"})
    site.run(as_of=week(13))
    assert site.store.active_map(version="v1").steps
    site.run()

    cause = cause_in(site, "v2 / all")
    rows = frame[is_wrong & frame["at"].between(cause["from"], cause["before"])]
    assert cause["values"] == "B"
    assert cause["predicted"] == pytest.approx(rows["risk"].mean(), rel=1e-3)


def test_the_cause_of_a_versions_drift_is_sought_against_its_own_reference(site):
    frame = stream(16, 1200)
    number, is_odd = frame.index // 1200, frame["id"] % 3 == 0
    frame["model"] = np.where(number < 4, "v1", "v2")
    frame["ward"] = np.where(is_odd & ((number >= 4) | (frame["id"] % 2 == 0)), "B", "A")
    frame["risk"] = expit(logit(frame["risk"]) - 2 * (is_odd & (number >= 13))).round(5)
    load(site, frame, features=["ward"])
    site.run()

    cause = cause_in(site, "v2 / all")
    assert (cause["values"], cause["reference_share"]) == ("B", 0.333)


def test_the_recent_psi_is_that_of_the_version_in_use(site):
    load(site, retrained(10, "week >= 8"), until=None, outcomes={"delay": "21 days"})
    assert site.run(as_of=week(8)).recent.segments[0].psi < 0.1

    recent = site.run(as_of=week(10)).recent
    assert recent.segments[0].psi is None
    assert {each.psi for each in recent.days if each.day >= week(8)} == {None}
    assert any(each.psi for each in recent.days)
