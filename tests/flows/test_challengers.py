"""Further score columns on the same rows."""

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.core.windows import EVERY_DAY
from tests.site import history, stream


def test_a_challenger_is_measured_and_changes_no_verdict(site):
    frame = stream()
    frame["other"] = np.where(frame["id"] % 5 == 0, np.nan, frame["risk"] / 3)
    site.load(frame)
    site.run()
    before, fingerprint = history(site.config), site.monitor.fingerprint
    site.set(predictions={"challengers": ["other"]})
    status = site.run()

    assert site.monitor.fingerprint == fingerprint
    assert not status.open_incidents
    assert [{**each, "revision": 1} for each in history(site.config)] == before
    scored = frame.dropna()
    pooled = site.store.pooled(EVERY_DAY, "challenger other / all")
    assert pooled.rows == len(scored)
    expected = measure(scored["died"], scored["other"]).metrics["oe_ratio"].value
    assert pooled.metrics["oe_ratio"].value == pytest.approx(expected)
