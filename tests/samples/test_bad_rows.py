"""`measure` leaves out a few bad rows and counts them, and refuses many."""

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from tests.site import stream

FRAME = stream(1, 2000)


def columns():
    return FRAME.died.to_numpy(object, copy=True), FRAME.risk.to_numpy(object, copy=True)


@pytest.mark.parametrize("event", [None, "died"])
def test_the_other_rows_are_measured(event):
    outcome, risk = columns()
    if event:
        outcome = np.where(outcome == 1, "died", "alive").astype(object)
    risk[:4], outcome[4:7] = [None, "failed", -1, np.inf], [0.5, "see notes", None]
    panel = measure(outcome, risk, event=event)
    assert panel.left_out == {"no_score": 1, "bad_score": 3, "bad_outcome": 2}
    assert (panel.rows, panel.bad_rows, panel.missing_outcomes) == (1993, 6, 1)
    assert panel.metrics == measure(FRAME.died[7:], FRAME.risk[7:]).metrics


def test_a_refusal_has_the_count_and_the_first_line_and_no_stray_text():
    outcome, risk = columns()
    outcome[100:121] = "Mrs Example was moved"
    with pytest.raises(InputError, match=r"21 of 2,000 values.*first is on line 102") as refusal:
        measure(outcome, risk, lines=range(2, 2002))
    assert "example" not in str(refusal.value).lower()
    assert measure(outcome, risk, max_bad_rows=0.02).bad_rows == 21


@pytest.mark.parametrize("event", [0, 1])
def test_few_bad_rows_that_hold_many_of_one_outcome_are_refused(event):
    outcome, risk = columns()
    outcome[np.flatnonzero(outcome)[100:]] = 0
    risk[np.flatnonzero(outcome)[:15]] = None
    with pytest.raises(InputError, match=f"enough of the {'' if event else 'non-'}events"):
        measure(outcome, risk, event=event)
