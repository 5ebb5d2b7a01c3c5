"""Order, weights and the adding of tallies change nothing, and no tally breaks the panel."""

import json
from dataclasses import replace

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.core.tally import Tally
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.stack import quantiles
from tests.stats.samples import assert_same_metrics, binary_sample, regression_sample

pytestmark = pytest.mark.filterwarnings("error")
each_kind = pytest.mark.parametrize("kind", [k for k, f in FAMILIES.items() if not f.has_classes])


def tied_sample(kind, seed, rows=400):
    if kind == "binary":
        outcome, risk = binary_sample(seed, rows)
        return outcome, risk.round(1 + seed % 3)
    return [column.round(seed % 3 - 1) for column in regression_sample(seed, rows)]


def panel_of(tally, kind):
    return FAMILIES[kind].panel(tally, (0.1, 0.2))


@each_kind
def test_row_order_changes_nothing(kind):
    for seed in range(15):
        outcome, prediction = tied_sample(kind, seed)
        order = np.random.default_rng(seed).permutation(len(outcome))
        shuffled = measure(outcome[order], prediction[order], kind=kind)
        panel = measure(outcome, prediction, kind=kind)
        assert_same_metrics(shuffled, panel)
        # A rate sums logarithms, whose last digit depends on their order.
        assert shuffled == panel or kind == "rate"


def test_the_order_of_rows_and_of_classes_changes_nothing():
    random = np.random.default_rng(0)
    risks, order = random.dirichlet([2, 3, 4], 400), random.permutation(400)
    labels = np.array(list("abc"))[(random.random((400, 1)) > risks.cumsum(axis=1)).sum(axis=1)]
    columns = dict(zip("abc", risks.T, strict=True))
    shuffled = {name: columns[name][order] for name in "cab"}
    assert_same_metrics(
        measure(labels[order], shuffled, kind="multiclass"),
        measure(labels, columns, kind="multiclass"),
    )


@each_kind
def test_row_order_changes_nothing_on_the_grid(kind):
    outcome, prediction = (binary_sample if kind == "binary" else regression_sample)(0, 60_000)
    backwards = measure(outcome[::-1], prediction[::-1], kind=kind)
    assert_same_metrics(backwards, measure(outcome, prediction, kind=kind))


@each_kind
def test_a_weight_is_a_repeated_row(kind):
    sums = FAMILIES[kind].scatter_columns
    for seed in range(15):
        outcome, prediction = tied_sample(kind, seed)
        rows = np.random.default_rng(seed).integers(0, 5, len(outcome))
        weighted = Tally.of(prediction, outcome * rows, rows=rows, sums=sums)
        repeated = Tally.of(prediction.repeat(rows), outcome.repeat(rows), sums=sums)
        assert_same_metrics(panel_of(weighted, kind), panel_of(repeated, kind))


@each_kind
def test_tallies_of_days_add_up_to_the_whole(kind):
    for seed in range(15):
        outcome, prediction = tied_sample(kind, seed)
        whole = Tally.of(prediction, outcome, sums=FAMILIES[kind].scatter_columns)
        dated = replace(whole, day=np.random.default_rng(seed).integers(1, 8, len(whole)))
        days = [dated[dated.day == day] for day in (3, 1, 7, 9, 2, 6, 5, 4)]
        summed = Tally.sum(day.merged(day.prediction, day.total) for day in days)
        assert_same_metrics(panel_of(summed, kind), panel_of(whole, kind))


def test_weighted_quantiles_are_those_of_the_repeated_values():
    random = np.random.default_rng(0)
    for size in range(1, 40):
        values, rows = np.sort(random.normal(size=size)), random.integers(1, 6, size)
        levels = [0, *random.random(5), 1]
        expected = np.quantile(values.repeat(rows), levels)
        assert quantiles(values, rows * 1.0, levels) == pytest.approx(expected)


@pytest.mark.long
@each_kind
def test_degenerate_tallies_give_values_or_reasons(kind):
    random = np.random.default_rng(0)
    values = [0, 1, 0.5, 1e-300, 1e-13, 1 - 1e-16, 0.1, np.nextafter(0.1, 1), 0.2, 0.3, 0.7, 0.99]
    values += {"regression": [-5, 1e60, -1e60], "rate": [5, 1e60]}.get(kind, [])
    for _ in range(300):
        size = random.integers(0, 9)
        prediction = random.choice(values, size)
        rows = random.choice([1, 1, 1, 2, 50, 10**9], size)
        outcome = random.choice([0, 0.5, 1] if kind == "binary" else values, size)
        total = np.floor(outcome * rows) if kind == "binary" else outcome * rows
        panel = panel_of(
            Tally.of(prediction, total, rows=rows, sums=FAMILIES[kind].scatter_columns), kind
        )
        json.dumps(panel.to_dict(), allow_nan=False)
        assert list(panel.metrics) == FAMILIES[kind].metric_names((0.1, 0.2))
        for name, each in panel.metrics.items():
            assert (each.value is None) == bool(each.reason), name
            if each.lower is not None:
                assert each.lower <= each.value <= each.upper, name
            if name.endswith("_p") and each.value is not None:
                assert 0 <= each.value <= 1, name
