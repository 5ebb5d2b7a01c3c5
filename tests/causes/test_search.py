"""Naming a cause, below the engine."""

import numpy as np
import pytest

from benchmarks import causes
from prefect_calibration.causes.evidence import _merge_small_bins, cause_of, shift_cause
from prefect_calibration.causes.search import BinnedColumn, SearchSettings, find_cause
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.window_data import (
    ABOVE_BIN,
    BELOW_BIN,
    FIRST_BIN,
    MISSING_BIN,
    Bins,
    merge_by_keys,
)
from prefect_calibration.families import FAMILIES

SETTINGS = SearchSettings(FAMILIES["binary"], is_change=True, tolerance=0.2)
BINS = Bins((0, 1, 2, 3, 4))
EVEN = [0, 0, 0, 2000, 2000, 2000, 2000]


def cells(rows, rates, risk=0.2):
    at = np.flatnonzero(rows)
    rows = np.array(rows, float)[at]
    tally = Tally.of(np.full(len(at), risk), (rows * np.array(rates)[at]).round(), rows=rows)
    return merge_by_keys(tally, bin=at, band=0 * at)


def cause_in(now, reference, bins=BINS):
    return find_cause(SETTINGS, [BinnedColumn("x", bins, now, reference)])


@pytest.mark.long
@pytest.mark.parametrize("scenario", [*causes.OWN, "level", "slope"])
def test_a_few_runs_of_the_study(scenario):
    counts = causes.study(scenario, 3, seed=0)
    assert counts["incidents"] >= 2
    assert counts["right"] == (counts["incidents"] if scenario in causes.OWN else 0)
    assert not counts["wrong"]


def test_rows_that_were_always_off_are_a_cause_only_once_there_are_more_of_them():
    rates = np.array([0.2] * 6 + [0.4])
    assert cause_in(cells(EVEN, 1.25 * rates), cells(EVEN, rates)) is None
    more = cause_in(cells([*EVEN[:-1], 9000], rates), cells([*EVEN[:-1], 500], rates))
    assert more.bin_indexes == [FIRST_BIN + 3]


def test_a_column_that_leaves_its_range_without_moving_the_scores_is_not_blamed():
    reference, rows = cells(EVEN, [0.2] * 7), [0, 0, 8000, 0, 0, 0, 0]
    assert cause_in(cells(rows, [0.3] * 7), reference) is None
    assert cause_in(cells(rows, [0.2] * 7, risk=0.4), reference).bin_indexes == [ABOVE_BIN]


@pytest.mark.parametrize("seed", range(40))
def test_no_figure_rests_on_fewer_than_ten_people_or_leaves_them_over(seed):
    random = np.random.default_rng(seed)
    bins = Bins(levels=tuple("abcdefgh")) if seed % 2 else Bins(tuple(range(9)))
    rows = random.choice([0, 3, 12, 40, 900], len(bins))
    rows[BELOW_BIN] *= BELOW_BIN in bins.display_order
    rates = np.full(len(bins), 0.2)
    rows[[FIRST_BIN, -1]], rates[-1] = 900, 0.6
    cause = cause_in(cells(rows, rates), cells([500] * len(bins), [0.2] * len(bins)), bins)
    groups = _merge_small_bins(SETTINGS.family, cause.column, cause.bin_indexes)
    shown = [each for each in cause_of(SETTINGS, cause).to_dict()["bins"] if each["now"]]
    events = [(rows * rates).round()[group].sum() for group in groups if rows[group].any()]
    assert len(shown) == len(events)
    assert min(events) >= 10
    assert sum(rows[group].sum() for group in groups) == rows.sum()


def test_a_shift_says_where_the_rows_went():
    then = np.array(EVEN, float)
    moved = shift_cause("age", BINS, then, np.array([0, 0, 0, 50, 150, 350, 450.0]))
    assert (moved.values, moved.share, moved.broken_input) == ("2 to 4", 0.8, False)
    lost = then.copy()
    lost[MISSING_BIN] = 4000
    broken = shift_cause("age", BINS, then, lost)
    assert (broken.values, broken.broken_input) == ("missing", True)
