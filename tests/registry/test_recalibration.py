import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from prefect_calibration import Recalibration
from prefect_calibration.errors import InputError
from prefect_calibration.stats.logistic import RecalibrationStep

LINE = RecalibrationStep(-0.9, 0.7)
CUBIC = RecalibrationStep(-0.2, 0.9, 0.11, 0.013, -1.9, 1.2)


def test_a_line_is_linear_in_the_logit_on_every_scale():
    risk = np.array([0.01, 0.2, 0.9])
    right = -0.9 + 0.7 * logit(risk)
    assert Recalibration((LINE,)).apply(risk) == pytest.approx(expit(right))
    assert Recalibration((LINE,), "percent").apply(100 * risk) == pytest.approx(100 * expit(right))
    assert Recalibration((LINE,), "logit").apply(logit(risk)) == pytest.approx(right)
    assert Recalibration((LINE,), "amount").apply([1000, -10]) == pytest.approx([699.1, -7.9])


def test_takes_numbers_lists_and_series_with_gaps():
    line = Recalibration((LINE,))
    assert isinstance(line.apply(0.5), float)
    assert np.isnan(line.apply(None))
    for given in ([0.5, None], pd.Series([0.5, None], dtype="Float64")):
        np.testing.assert_allclose(line.apply(given), [expit(-0.9), np.nan])
    assert 0 < line.apply(0) < line.apply(1) < 1


def test_without_steps_nothing_changes():
    assert Recalibration().apply([0, 0.3, 1]).tolist() == [0, 0.3, 1]


def test_a_score_on_another_scale_is_refused():
    with pytest.raises(InputError, match=r"12 is outside 0 to 1.*'probability'"):
        Recalibration((LINE,)).apply([0.1, 12])


@pytest.mark.parametrize("first", [LINE, CUBIC])
@pytest.mark.parametrize("second", [LINE, CUBIC])
def test_composing_equals_applying_in_turn(first, second):
    risk = np.linspace(1e-5, 1 - 1e-5, 500)
    both = Recalibration((first,)).then(second)
    in_turn = Recalibration((second,)).apply(Recalibration((first,)).apply(risk))
    np.testing.assert_allclose(both.apply(risk), in_turn, rtol=1e-10)
    assert len(both.steps) == (2 if first is second is CUBIC else 1)


def test_least_slope_is_that_of_the_curve():
    random, x = np.random.default_rng(0), np.linspace(-8, 8, 20_001)
    for _ in range(100):
        step = RecalibrationStep(0, 1, *random.normal(0, [0.2, 0.05, 1]), random.uniform(0.5, 2))
        wide = step.centre + x * step.spread
        slopes = np.diff(step(wide)) / np.diff(wide)
        assert step.min_slope == pytest.approx(slopes.min(), abs=5e-3)


def test_json_gives_the_same_recalibration_back():
    both = Recalibration((CUBIC, CUBIC), "percent", 3)
    assert Recalibration.from_json(both.to_json()) == both


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("CASE WHEN", "not the JSON"),
        ('{"steps": []}', "not the JSON"),
        ('{"version": 1, "scale": "odds", "steps": []}', "scale: 'odds'"),
        ('{"version": 1, "scale": "logit", "steps": [{"slope": -1}]}', "not increasing"),
        ('{"version": 1, "scale": "logit", "steps": [{"slope": NaN}]}', "finite"),
    ],
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Recalibration.from_json(text)


def test_serving_needs_only_numpy():
    code = """
import sys, numpy
before = set(sys.modules)
from prefect_calibration import Recalibration
Recalibration.from_json('{"version": 1, "scale": "probability", "steps": [{}]}').apply(0.5)
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) - {"numpy"} == {"prefect_calibration"}
