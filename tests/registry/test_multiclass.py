import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax

from prefect_calibration import Recalibration
from prefect_calibration.core.tally import Tally
from prefect_calibration.errors import InputError
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats import classes
from prefect_calibration.stats.logistic import RecalibrationStep

FAMILY = FAMILIES["multiclass"]
RECALIBRATION = Recalibration(
    (RecalibrationStep(slope=0.5, shifts=(0.0, np.log(2))),),
    "class_probability",
    1,
    (("a", "pa"), ("b", "pb")),
)


def stored(risks):
    """As the store holds the rows, with each outcome at its chance."""
    names, parts = [str(i) for i in range(risks.shape[1])], []
    for own, risk in enumerate(risks.T):
        sums = classes.class_sums(own, risk, list(risks.T), np.sqrt, np.where)
        part = Tally(np.zeros(len(risk), int), risk, np.ones(len(risk)), risk, sums)
        parts.append(classes.with_class_names(part, own, names))
    return classes.combine_classes([FAMILY.stored_form(part, ()) for part in parts])


def worst_gap(count, shift, powers):
    """In log odds, between a class's mean risk from stored cells and from the rows themselves."""
    risks = softmax(np.random.default_rng(count).normal(0, 1.5, (5000, count)), axis=1)
    tally = stored(risks)
    for power in powers:
        step = RecalibrationStep(slope=power, shifts=(shift, *[0.0] * (count - 1)))
        tally, risks = FAMILY.recalibrated(tally, step), softmax(step(np.log(risks)), axis=1)
    means = [part.expected.sum() / part.rows.sum() for part in FAMILY.split_by_class(tally)]
    return np.abs(logit(means) - logit(risks.mean(axis=0))).max()


@pytest.mark.parametrize("count", [3, 8, 20])
@pytest.mark.parametrize(
    ("shift", "powers"), [(2, [1]), (0, [0.5]), (0, [1.5]), (-1, [0.7]), (0.5, [0.7, 1.2])]
)
def test_a_recalibration_of_stored_cells_is_near_that_of_the_rows(count, shift, powers):
    assert worst_gap(count, shift, powers) < 0.05


def test_a_recalibration_takes_rows_by_place_label_or_column():
    wanted = pytest.approx(np.array([[0.2, 0.8]]))
    assert RECALIBRATION.apply([[0.2, 0.8]]) == wanted
    assert RECALIBRATION.apply({"b": [0.8], "a": [0.2]}) == wanted
    again = Recalibration.from_json(RECALIBRATION.to_json())
    assert again.apply(pd.DataFrame({"id": [7], "pb": [0.8], "pa": [0.2]})) == wanted
    assert RECALIBRATION.apply([0.5, 0.5]) == pytest.approx([1 / 3, 2 / 3])
    assert np.isnan(RECALIBRATION.apply([[0.5, None]])).all()


def test_two_recalibrations_make_one():
    (step,) = RECALIBRATION.steps
    assert RECALIBRATION.then(step).apply([0.3, 0.7]) == pytest.approx(
        RECALIBRATION.apply(RECALIBRATION.apply([0.3, 0.7]))
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [([0.5, 0.6], "must sum to 1"), ([0.2, 0.3, 0.5], "a risk of a, b"), ({"a": [1]}, "pa, pb")],
)
def test_a_recalibration_refuses_what_is_no_row_of_risks(given, message):
    with pytest.raises(InputError, match=message):
        RECALIBRATION.apply(given)
