import numpy as np
import pytest
import statsmodels.api as sm

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import Tolerance
from prefect_calibration.core.tally import Tally
from prefect_calibration.stats.logistic import expit, logit
from tests.detectors.streams import amounts, judge, simulate, statuses, switch

REGRESSION = AlarmRule("regression")


def flatter(score):
    return 0.6 * score - 0.83


def bowed(score):
    return score + 0.3 * ((score + 1.8) ** 2 - 1.1)


def test_ok_comes_with_the_smallest_change_that_could_have_been_detected():
    verdicts, incidents = judge(simulate([0] * 28, 300))
    first, last = verdicts[0], verdicts[-1]
    assert incidents == []
    assert (first.status, last.status) == ("inconclusive", "ok")
    assert first.details["detectable"]["level"] > 2 * last.details["detectable"]["level"] >= 0.4
    assert f"about {last.details['detectable']['level']:.2f} in the intercept" in last.reasons[1]


@pytest.mark.parametrize(
    ("truth", "indicator", "words"),
    [
        (-0.6, "level", "overstates risk: it predicts 10."),
        (0.6, "level", "understates risk: it predicts 10."),
        (flatter, "slope", "predictions are too extreme"),
        (lambda score: 1.5 * score + 0.8, "slope", "not extreme enough"),
        (bowed, "shape", "at some scores"),
    ],
)
def test_drift_is_named_and_dated(truth, indicator, words):
    periods = simulate([0] * 12 + [truth] * 4, 10_000)
    verdicts, (incident,) = judge(periods)
    assert statuses(verdicts) == ["ok"] * 4 + ["drift"] * 4
    assert (incident.indicator, incident.since) == (indicator, periods[12].window.start)
    assert (
        verdicts[-1].reasons[0].startswith("In predictions made since the week of 25 March 2024,")
    )
    assert words in verdicts[-1].reasons[0]
    assert verdicts[-1].details["rows"] == 40_000


def test_the_change_is_the_difference_of_two_logistic_fits():
    def citl(periods):
        tally = Tally.sum(period.tally for period in periods)
        counts = np.column_stack([tally.total, tally.rows - tally.total])
        ones, offset = np.ones(len(tally)), logit(tally.prediction)
        fit = sm.GLM(counts, ones, sm.families.Binomial(), offset=offset).fit()
        return fit.params[0], fit.bse[0]

    periods = simulate([0] * 8 + [1.5] * 4, 10_000)
    (before, before_se), (after, after_se) = citl(periods[:8]), citl(periods[8:])
    found = judge(periods)[0][-1].details
    assert found["change"] == pytest.approx(after - before, abs=0.01)
    assert found["lower"] < 1.5 < found["upper"]
    assert 1 <= (found["upper"] - found["change"]) / (1.96 * np.hypot(before_se, after_se)) < 2


@pytest.mark.parametrize(("truth", "fell"), [(-0.6, False), (flatter, True)])
def test_a_verdict_says_when_recalibration_cannot_be_enough(truth, fell):
    last = judge(simulate([0] * 8 + [truth] * 3))[0][-1]
    assert last.details["ranking_fell"] is fell
    assert ("will not be enough" in last.reasons[-1]) is fell


def test_only_changes_beyond_the_tolerance_count():
    periods = simulate([0] * 8 + [0.14] * 6, 40_000)
    verdicts, incidents = judge(periods)
    assert (verdicts[-1].status, incidents) == ("watch", [])
    assert judge(periods, rule=AlarmRule(tolerance=Tolerance(citl=0.05)))[0][-1].status == "drift"


def test_a_bend_within_the_tolerance_for_shape_does_not_count():
    periods = simulate([0] * 8 + [bowed] * 2, 10_000)
    lax = {"citl": 1, "slope": 1}
    for shape, found in ((0.15, ["shape"]), (1, [])):
        _, incidents = judge(periods, rule=AlarmRule(tolerance=Tolerance(**lax, shape=shape)))
        assert [incident.indicator for incident in incidents] == found


def test_a_reference_that_is_surely_but_slightly_wrong_is_not_miscalibrated():
    assert judge(simulate([0.12] * 9, 20_000))[1] == []


def test_an_incident_closes_when_the_drift_ends_and_a_relapse_opens_another():
    periods = simulate([0] * 8 + [-0.7] * 4 + [0] * 6 + [-0.7] * 2, 10_000)
    verdicts, (first, second) = judge(periods)
    assert statuses(verdicts) == ["drift"] * 5 + ["ok"] * 5 + ["drift"] * 2
    assert first.closed == periods[13].window.start
    assert "no longer seen: in predictions made since the week of 25 March 2024" in first.ending
    assert (second.since, second.closed) == (periods[18].window.start, None)


def test_one_fault_giving_way_to_another_is_one_incident():
    verdicts, (incident,) = judge(simulate([0] * 8 + [-0.7] * 3 + [0.7] * 4, 10_000))
    assert incident.closed is None
    assert verdicts[-1].evidence.observed > verdicts[-1].evidence.predicted


def test_drift_outlasts_the_longest_look_back():
    verdicts, (incident,) = judge(simulate([0] * 8 + [-0.8] * 70, 1000))
    assert (incident.closed, verdicts[-1].status) == (None, "drift")
    assert "over the latest 64,000 rows" in verdicts[-1].reasons[1]


def test_wrong_from_the_start_is_one_incident():
    periods = simulate([-1.05] * 30, 1000)
    verdicts, (incident,) = judge(periods)
    assert set(statuses(verdicts)) == {"miscalibrated"}
    assert (incident.kind, incident.since) == ("miscalibrated", periods[0].window.start)
    assert incident.opened == periods[8].window.start
    assert incident.evidence.observed < incident.evidence.predicted


def test_a_fault_that_the_reference_is_too_small_to_show_is_found_later():
    small, large = simulate([0.3] * 8, 130, seed=2), simulate([0.3] * 60, 500)
    verdicts, incidents = judge(small + large[8:])
    assert (verdicts[0].status, verdicts[-1].status) == ("inconclusive", "miscalibrated")
    assert [(found.kind, found.since) for found in incidents] == [
        ("miscalibrated", large[8].window.start)
    ]


@pytest.mark.parametrize("start", [-1.0, 2.0, flatter])
def test_a_move_to_perfect_calibration_ends_the_incident_and_opens_none(start):
    verdicts, (incident,) = judge(simulate([start] * 10 + [0] * 8, 20_000))
    assert incident.kind == "miscalibrated"
    assert incident.closed is not None
    assert verdicts[-1].status == "ok"
    assert "not for the worse" in verdicts[-1].reasons[-1]


@pytest.mark.parametrize(
    ("later", "kinds"),
    [
        ([1.0] * 6, ["miscalibrated"]),
        ([2.6] * 6, ["miscalibrated", "drift"]),
        ([-0.6] * 6, ["miscalibrated", "drift"]),
        ([0] * 4 + [2.15] * 2, ["miscalibrated", "miscalibrated"]),
    ],
)
def test_a_wrong_model_drifts_only_by_getting_worse(later, kinds):
    verdicts, incidents = judge(simulate([2.0] * 10 + later, 20_000))
    assert [incident.kind for incident in incidents] == kinds
    assert verdicts[-1].status == kinds[-1]


@pytest.mark.parametrize("scores", [[0.1], [0.05, 0.3], [0.02, 0.1, 0.3]])
def test_point_scores(scores):
    def draw(rng, rows, shift):
        prediction = rng.choice(scores, rows)
        return prediction, rng.random(rows) < expit(logit(prediction) + shift)

    verdicts, (incident,) = judge(simulate([0] * 12 + [0.6] * 2, draw=draw))
    assert statuses(verdicts) == ["ok"] * 4 + ["drift"] * 2
    assert incident.indicator == "level"
    measured = [size is not None for size in verdicts[0].details["detectable"].values()]
    assert sum(measured) == len(scores)


@pytest.mark.parametrize(
    ("breakage", "words"),
    [
        (lambda p, y: (p, 0 * y), "too much to estimate: there are no events"),
        (lambda p, y: (1 - p, y), "overstates risk"),
        (lambda p, y: (0 * p, y), "understates risk"),
        (lambda p, y: (p[::-1], y), "lost over a third"),
    ],
)
def test_a_broken_pipeline_is_seen_at_once(breakage, words):
    def draw(rng, rows, is_broken):
        prediction = expit(rng.normal(-2, 1, rows))
        pair = prediction, rng.random(rows) < prediction
        return breakage(*pair) if is_broken else pair

    (verdict,), _ = judge(simulate([0] * 8 + [1], 1000, draw=draw))
    assert verdict.status == "drift"
    assert words in " ".join(verdict.reasons)


def test_labels_logged_as_risks_are_miscalibrated():
    def draw(rng, rows, _):
        flagged = rng.random(rows) < 0.2
        return flagged * 1.0, rng.random(rows) < np.where(flagged, 0.7, 0.05)

    verdicts, (incident,) = judge(simulate([0] * 20, 1000, draw=draw))
    assert set(statuses(verdicts)) == {"miscalibrated"}
    assert "at the high end it predicts 100.0% where" in incident.summary


def test_regression_drift_is_given_as_bias():
    periods = simulate([0] * 12 + [0.2] * 2, 1000, draw=amounts, kind="regression", seed=1)
    verdicts, (incident,) = judge(periods, rule=REGRESSION)
    found = verdicts[-1].details
    assert statuses(verdicts) == ["ok"] * 4 + ["drift"] * 2
    assert incident.evidence.observed > incident.evidence.predicted
    assert found["lower"] < -0.2 * found["predicted"] < found["upper"]
    assert found["tolerance"]["level"] == pytest.approx(5.8, abs=0.3)
    lax = AlarmRule("regression", tolerance=Tolerance(bias=40, slope=0.5))
    assert judge(periods, rule=lax)[1] == []


def test_a_recalibration_closes_the_incident_and_its_withdrawal_brings_it_back():
    raw, mapped = simulate([0] * 8 + [-0.8] * 14), simulate([0] * 22, seed=1)
    periods = raw[:13] + mapped[13:19] + raw[19:]
    live, withdrawn = periods[13].window.start, periods[19].window.start
    switches = [switch(live, mapped[8:13]), switch(withdrawn, ())]
    verdicts, (first, second) = judge(periods, switches=switches)
    assert statuses(verdicts) == ["drift"] * 5 + ["ok"] * 6 + ["drift"] * 3
    assert (first.closed, second.opened, second.since) == (live, withdrawn, withdrawn)
    assert "A recalibration went live on 1 April 2024" in first.ending
    assert verdicts[6].details["since"] == live.isoformat()


def test_a_recalibration_keeps_its_own_error():
    periods = simulate([0] * 30, 1000)
    reach = [
        judge(periods, switches=[switch(periods[16].window.start, periods[first:16])])[0][-1]
        .details["detectable"]["level"]
        for first in (8, 14)
    ]  # fmt: skip
    assert reach[0] < reach[1]


@pytest.mark.parametrize("in_the_fit", [-1, None])
def test_a_segment_with_few_rows_in_a_recalibration_is_still_judged(in_the_fit):
    periods = simulate([0] * 8 + [-1] * 4 + [in_the_fit] * 2 + [0] * 6 + [-1] * 4, 500)
    live = periods[14].window.start
    switches = [switch(live, periods[12:14])]
    verdicts, (first, second) = judge(periods, segment="site=A", switches=switches)
    assert {*statuses(verdicts[6:12])} == {"inconclusive", "ok"}
    assert (first.closed, second.since, second.closed) == (live, periods[20].window.start, None)
    assert verdicts[6].details["against"] == second.details["against"] == "perfect"
    assert second.evidence.against == "perfect"


@pytest.mark.parametrize("level", [-1.05, 1.5])
def test_a_wrong_intercept_does_not_hide_a_change_of_slope(level):
    later = [lambda score: 0.72 * (score + 1.8) - 1.8 + level] * 3
    verdicts, incidents = judge(simulate([level] * 10 + later, 30_000))
    assert statuses(verdicts)[1:] == ["miscalibrated", *["drift"] * 3]
    assert [found.indicator for found in incidents] == ["level", "slope"]
