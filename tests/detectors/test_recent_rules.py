"""The rules on simulated days, in a small version of the study."""

import numpy as np
import pytest

from benchmarks.early import ODD, REFERENCE, UNCHANGED, Scenario, first_warning, has_shift, streams
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.window_data import MAX_SCORE_CELLS, score_cells
from prefect_calibration.stats.stability import PsiTest


@pytest.mark.long
@pytest.mark.parametrize(("change", "most"), [(0.5, 18), (-0.5, 22)])
def test_half_a_logit_is_warned_of_long_before_it_matures(change, most):
    found = [first_warning(each) for each in streams(Scenario("Calm", change=change), 50, 7)]
    assert np.median([days or np.inf for days in found]) <= most


@pytest.mark.long
def test_unchanged_years_rarely_open_anything():
    years = [stream for each in UNCHANGED for stream in streams(each, 1, 7)]
    assert sum(first_warning(each) is not None or has_shift(each) for each in years) <= 2


def test_a_large_change_of_mix_is_a_shift_and_one_odd_day_is_not():
    assert all(map(has_shift, streams(Scenario("Moved", mix=0.7), 3, 7)))
    counts = streams(Scenario("Calm"), 1, 7)[0].feature()
    usual, later = PsiTest(counts[:REFERENCE], ODD), counts[REFERENCE:][:30]
    later[-1] = np.roll(later[-1], -3)
    assert usual.find_shift(later) is None
    later[-2] = np.roll(later[-2], -3)
    assert usual.find_shift(later).days == 2


@pytest.mark.parametrize("digits", [1, 6])
def test_a_days_cells_keep_its_rows_and_their_sum(digits):
    scores = np.random.default_rng(digits).beta(1, 6, 5000).round(digits)
    prediction, rows, _ = score_cells(Tally.of(scores, 0 * scores)).T
    assert len(rows) == min(MAX_SCORE_CELLS, len(np.unique(scores)))
    assert (rows.sum(), prediction @ rows) == pytest.approx((5000, scores.sum()))
