"""A regression's corrected values stay within the range that its scores and outcomes keep to."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_calibration import Recalibration
from prefect_calibration.stats.logistic import RecalibrationStep
from tests.site import stream


def fitted(site, outcome_of, scale):
    frame, random = stream(12, 800), np.random.default_rng(0)
    risk = random.beta(1.5, 1.5, len(frame))
    mean = np.where(frame.id > 4000, outcome_of(risk), risk).clip(0.01, 0.99)
    site.load(frame.assign(risk=scale * risk, died=scale * random.beta(6 * mean, 6 * (1 - mean))))
    site.set(kind="regression", recalibration={"approval": "auto", "logged": "raw"})
    site.run()
    return site.store.active_map()


def test_a_fraction_stays_a_fraction_in_python_and_in_sql(any_site):
    live = fitted(any_site, lambda x: x + 0.25, 1)
    assert live.apply([0.4, 1]) == pytest.approx([0.65, 1], abs=0.04)
    sql = any_site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    with any_site.engine.connect() as connection:
        raw, corrected = np.array(
            connection.exec_driver_sql(f"SELECT risk, {sql} FROM scores").all()
        ).T
    assert corrected == pytest.approx(live.apply(raw), rel=1e-9)
    assert corrected.max() == 1
    assert Recalibration.from_json(live.to_json()) == live
    assert abs(any_site.store.history("all")[-1].judged.metrics["bias"].value) < 0.015


def test_an_amount_stays_non_negative_and_has_no_ceiling(site):
    live = fitted(site, lambda x: x - 0.25, 1000)
    assert live.apply(0) == 0 and live.apply(5000) > 3000


steps = st.builds(
    lambda intercept, slope, bounds: RecalibrationStep(
        intercept, slope, lower=bounds[0], upper=bounds[1]
    ),
    st.floats(-2, 2),
    st.floats(0.1, 3),
    st.sampled_from([(None, None), (0.0, None), (0.0, 1.0)]),
)


@pytest.mark.long
@settings(max_examples=200, derandomize=True, deadline=None)
@given(steps, steps)
def test_merged_steps_equal_one_after_the_other(first, second):
    x = np.linspace(-3, 3, 25)
    merged = Recalibration((first,), "amount").then(second)
    assert merged.apply(x) == pytest.approx(second(first(x)), abs=1e-12)
