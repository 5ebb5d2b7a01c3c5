"""Weights, counts and censoring in `measure`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from click.testing import CliRunner

from benchmarks.weights import SCENARIOS, first_alarm, followed, truth
from prefect_calibration import measure
from prefect_calibration.assessment import privacy
from prefect_calibration.cli import main
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.serialization import from_plain
from prefect_calibration.core.window_data import RowCounts
from prefect_calibration.engine.source_identity import are_same_rows
from prefect_calibration.errors import InputError
from prefect_calibration.stats.sampling import with_normalised_weights
from tests.real_data import real_data
from tests.stats.weighted_cases import CENSORED, assert_censored_as_r, assert_weighted_as_r, case


def command(name, *options):
    result = CliRunner().invoke(
        main, ["measure", str(real_data(f"{name}.csv")), *options, "--json"]
    )
    assert result.exit_code == 0, result.output
    return from_plain(Panel, json.loads(result.output))


def numbers(panel):
    return np.array([[m.value, m.se, m.lower] for m in panel.metrics.values()], dtype=float)


def measure_followed(frame, **options):
    return measure(
        frame.status, frame.risk, follow_up=frame.time, horizon=30, competing=2, **options
    )


def test_sampling_weights_match_r():
    assert_weighted_as_r(
        command("diabetes_weighted", "--weight", "weight"), case("diabetes_weighted")[1]
    )


@pytest.mark.parametrize("name", CENSORED)
def test_censoring_matches_r(name):
    r = case(name)[1]
    options = f"--outcome event --follow-up time --horizon {r['horizon_days']} --competing 2"
    assert_censored_as_r(command(name, *options.split()), r)


@pytest.mark.parametrize("kind", ["binary", "regression"])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_unit_of_the_weights_changes_nothing(kind, unit):
    frame, _ = case("diabetes_weighted")
    given, scaled = (
        measure(frame.outcome, frame.prediction, kind=kind, weight=frame.weight * each)
        for each in (1, unit)
    )
    np.testing.assert_allclose(numbers(scaled), numbers(given), rtol=1e-6)


def test_a_weighted_line_has_the_errors_of_statsmodels():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=300), rng.lognormal(size=300)
    y = x + rng.normal(size=300) * np.exp(x / 2)
    fit = sm.WLS(y, sm.add_constant(x), weights=weight).fit(cov_type="HC3")
    slope = measure(y, x, kind="regression", weight=weight).metrics["slope"]
    assert (slope.value, slope.se) == pytest.approx((fit.params[1], fit.bse[1]), rel=1e-9)


def test_counts_give_the_same_as_their_rows_also_with_weights():
    rng = np.random.default_rng(1)
    risk, count, weight = (
        rng.uniform(0.02, 0.6, 60),
        rng.integers(0, 90, 60),
        rng.lognormal(size=60),
    )
    events = rng.binomial(count, risk)
    rows = np.concatenate([np.arange(n) < k for n, k in zip(count, events, strict=True)])
    for summed_weight, row_weight in ((None, None), (weight, np.repeat(weight, count))):
        summed = measure(events, risk, count=count, weight=summed_weight)
        single = measure(rows, np.repeat(risk, count), weight=row_weight)
        np.testing.assert_allclose(numbers(summed), numbers(single), rtol=1e-7)
        assert (summed.rows, summed.events) == (single.rows, single.events)


def test_losses_that_depend_on_the_score_are_allowed_for():
    frame = followed(200_000, seed=1, by_score=0.7)
    panel = measure_followed(frame)
    assert "each band of scores has its own weights" in panel.notes[0]
    for name, true in truth().items():
        assert panel.metrics[name].value == pytest.approx(true, abs=3 * panel.metrics[name].se)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_grid_changes_next_to_nothing(weighted):
    frame = followed(60_000, seed=2)
    weight = np.random.default_rng(0).lognormal(size=len(frame)) if weighted else None
    gridded, exact = (measure_followed(frame, weight=weight, exact=x) for x in (False, True))
    for name in truth():
        found, wanted = gridded.metrics[name], exact.metrics[name]
        assert (found.value, found.se) == pytest.approx((wanted.value, wanted.se), abs=1e-4)


def test_a_segment_has_its_own_censoring():
    frame = followed(900, seed=3)
    short = np.where((frame.time < 9) & (frame.status == 0), "short", "other")
    panel = measure_followed(frame, segment={"stay": short})
    own = measure_followed(frame[short == "other"])
    np.testing.assert_allclose(numbers(panel.segments["stay=other"]), numbers(own))
    assert panel.segments["stay=short"].metrics["mean_outcome"].value is None


def test_heavy_weights_do_not_make_a_few_people_look_like_many():
    frame = followed(300, seed=4, lost=1e-9)
    panel = measure(frame.status == 1, frame.risk, weight=np.where(frame.status == 1, 500, 1))
    deciles = privacy.safe_table(panel, "deciles")
    assert deciles["events"].sum() == panel.events == (frame.status == 1).sum()
    assert min(deciles["events"].min(), (deciles["rows"] - deciles["events"]).min()) >= 10
    caught = privacy.safe_table(panel, "ranking")["true_positives"]
    assert not any(map(privacy.is_small, np.diff([0, *caught, panel.events])))


@pytest.mark.long
def test_no_tiny_sample_raises_or_warns():
    rng, measured = np.random.default_rng(5), 0
    for run in range(120):
        frame = followed(int(rng.integers(1, 60)), seed=rng, lost=rng.choice([0.1, 2.0]))
        frame["risk"] = frame.risk.round(rng.choice([1, 6]))
        frame.loc[0, "time"] = 30
        weight = rng.lognormal(0, 4, len(frame)) if run % 2 else None
        panel = measure_followed(frame, weight=weight)
        json.dumps(panel.to_dict(), allow_nan=False)
        risk = panel.metrics["mean_outcome"]
        assert 0 <= (risk.lower or 0) <= risk.value <= (risk.upper or 1) <= 1 + 1e-12
        measured += panel.metrics["slope"].value is not None
    assert measured > 40


def test_zero_weights_are_counted_and_left_out():
    panel = measure([1, 0, 1, 0], [0.4, 0.2, 0.9, 0.3], weight=[1, 3, 0, 0])
    assert (panel.rows, panel.left_out, panel.bad_rows) == (2, {"zero_weight": 2}, 0)
    assert panel.metrics["mean_outcome"].value == 0.25


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"weight": [1, -1, 1]}, "weight: 1 of 3 values are missing, negative.*row 2"),
        ({"weight": [1, 1, np.inf]}, "weight: 1 of 3 values are .*infinite"),
        ({"weight": [0, 0, 0]}, "weight: 3 of 3 values are 0.*No row is left"),
        ({"weight": [1, 1]}, "weight has 2"),
        ({"count": [1, 1.5, 1]}, "not a whole number. For fractions, use weight"),
        ({"count": [0, 1, 1]}, "count: 1 of 3 values are below the number of events"),
        ({"count": [1, 1, 1], "kind": "regression"}, "count does not apply"),
        ({"count": [1, 1, 1], "follow_up": [1, 1, 1], "horizon": 1}, "count cannot be combined"),
        ({"exposure": [1, 1, 1]}, "exposure does not apply to a binary model"),
        ({"exposure": [1, -1, 1], "kind": "rate"}, "exposure: 1 of 3 .*Net off"),
        ({"follow_up": [1, -2, 3], "horizon": 2}, "follow_up: 1 of 3 .*before the prediction"),
        ({"follow_up": [1, None, 3], "horizon": 2}, "follow_up: 1 of 3 .*missing"),
        ({"follow_up": [1, 2, 3], "horizon": 365}, "longest follow-up is 3: nobody was followed"),
        ({"follow_up": [1, 2, 3], "horizon": -1}, "horizon: give a number above 0"),
        ({"follow_up": [1, 2, 3], "horizon": 2, "competing": 1}, "which is the event"),
        ({"follow_up": [1, 2, 3]}, "need both"),
        ({"competing": 2}, "need both"),
    ],
)
def test_bad_input_gets_its_cause(options, said):
    with pytest.raises(InputError, match=said):
        measure([1, 0, 0], [0.3, 0.2, 0.1], **options)


def test_a_change_of_sampling_is_no_drift_and_a_shift_is():
    draw, rng = SCENARIOS["A tenth, and then a fiftieth"], np.random.default_rng(6)
    assert all(first_alarm(draw, rng, 0, 26) == np.inf for _ in range(4))
    assert 4 < first_alarm(draw, rng, 0.7, 12) <= 7


def test_a_source_is_recognised_whatever_its_weights_unit():
    rng, counts = np.random.default_rng(7), RowCounts(usable=2000)
    ours, theirs = (
        replace(SCENARIOS["Lognormal weights, sigma 1"](rng, 0, 0), day=np.arange(2000) % 28)
        for _ in range(2)
    )
    corrected = replace(ours, total=np.append(ours.total[:-10], np.zeros(10)))
    for scaled in (lambda tally: tally, with_normalised_weights):
        stored = counts, scaled(ours)
        assert are_same_rows([(stored, (counts, scaled(corrected)))])
        assert not are_same_rows([(stored, (counts, scaled(theirs)))])
