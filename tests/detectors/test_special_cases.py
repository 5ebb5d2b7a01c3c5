"""Seasons, repeated people, few events and creeping faults."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks import scenarios
from benchmarks.alarms import delays, false_alarms
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.sampling import RepeatEffects
from prefect_calibration.timeline.periods import (
    Reference,
    SegmentTimelines,
    Timeline,
    choose_reference,
)
from tests.detectors.streams import RULE, judge, judge_all, simulate, statuses

YEAR = [0.4] * 9 + [0] * 39 + [0.4] * 4


def test_a_winter_that_the_reference_showed_is_not_drift_and_a_change_in_summer_is():
    periods = simulate(YEAR + YEAR + YEAR[:26] + [0.4] * 2, 5000)
    verdicts, (incident,) = judge(periods, 52)
    assert set(statuses(verdicts[:78])) <= {"ok", "watch"}
    assert incident.since == periods[130].window.start
    assert incident.details["change"] == pytest.approx(0.4, abs=0.1)
    assert incident.details["seasons"]["swing"] == pytest.approx(0.4, abs=0.1)
    assert not incident.evidence.may_be_seasonal


def test_a_winter_that_stays_away_is_no_fault():
    assert judge(simulate(YEAR + [0] * 12, 5000), 52)[1] == []


def test_with_a_short_reference_a_season_cannot_be_ruled_out():
    _, (incident,) = judge(simulate([0] * 8 + [0.5] * 2, 5000))
    assert incident.evidence.may_be_seasonal


def test_an_off_season_is_no_silence_and_hides_none():
    school_year = [0] * 28 + [None] * 8 + [0] * 16
    periods = simulate(school_year * 2 + [0, None], 200)
    verdicts, (incident,) = judge(periods, 52)
    assert (incident.kind, incident.opened) == ("no_data", periods[-1].window.start)
    assert "none at this time of year" in verdicts[30].reasons[1]


def test_a_little_off_and_then_a_little_more_is_miscalibrated():
    verdicts, (incident,) = judge(simulate([0.14] * 8 + [0.29] * 8, 30_000))
    assert (incident.kind, verdicts[-1].status) == ("miscalibrated", "miscalibrated")


def test_an_ending_quotes_the_indicator_that_was_wrong():
    periods = simulate([0] * 8 + [lambda x: 1.5 * x + 0.8] * 3 + [0] * 4, 10_000)
    _, (incident,) = judge(periods)
    assert incident.indicator == "slope"
    assert "The calibration slope differs from" in incident.ending


def beside_everyone(cells):
    """A grade with one score and the given rows and events in each window, among many others."""
    others, grade = simulate([0] * len(cells), 2000), Series.of("grade", "A")
    own = [
        replace(p, tally=Tally.of([0.01], [events], rows=rows, day=p.window.start.toordinal()))
        for p, (rows, events) in zip(others, cells, strict=True)
    ]
    rule = AlarmRule(segments=2)
    every = {OVERALL: others, grade: own}
    timelines = {s: Timeline(rule, s, Reference(p[:8]), p[8:]) for s, p in every.items()}
    return judge_all(
        replace(timelines[grade], group=SegmentTimelines(timelines, timelines.__getitem__))
    )


@pytest.mark.parametrize(
    ("cells", "kinds"),
    [
        ([(250, 10)] * 7 + [(250, 13), (250, 2)], ["miscalibrated"]),
        ([(100, 1)] * 8 + [(100, 4)] * 20, ["miscalibrated"]),
        ([(100, 1)] * 28, []),
        ([(12, 0)] * 8 + [(12, 2)], []),
        ([(1, 0)] * 8 + [(6, 6)], []),
    ],
    ids=["83 for 20", "later", "right", "two by chance", "too few people to describe"],
)
def test_a_grade_with_few_events_is_judged_against_perfect_calibration(cells, kinds):
    assert [each.kind for each in beside_everyone(cells)[1]] == kinds


def test_the_tails_are_the_binomials():
    rows, expected, total = np.array([[2000.0, 500], [20, 10], [83, 2]])
    tails = [stats.binom.sf(82, 2000, 0.01), stats.binom.cdf(2, 500, 0.02)]
    assert FAMILIES["binary"].exact_z_score(rows, expected, total) == pytest.approx(
        stats.norm.isf(tails)
    )


def test_the_lead_in_ranking_is_the_auc_less_a_half():
    (period,), family = simulate([0]), FAMILIES["binary"]
    auc = family.discrimination(period.tally.by_prediction()).value
    assert family.auc_above_chance(period.tally)[0] == pytest.approx(auc - 0.5)


def test_a_newcomer_shares_the_budget_from_its_first_window_on():
    day = simulate([0] * 2)[1].window.start
    rule, ward = AlarmRule(segments=3, new_segment_days=[day]), Series.of("ward", "3")
    assert rule.budget(ward, day.replace(day=1)) == pytest.approx(0.0125)
    assert rule.budget(ward, day) == pytest.approx(0.025 / 3)


def test_accounts_that_are_scored_monthly():
    (calm, _), (doubled, _) = scenarios.POPULATIONS[0], scenarios.POPULATION_DRIFTS[0]
    assert false_alarms(calm, 1000, 40, 7)[0] <= 0.05
    assert delays(doubled, 4000, 10, 7)[0] <= 15


def test_a_chosen_reference_counts_each_event_once():
    periods = simulate([0] * 40, 200)
    repeated = RepeatEffects(lasting_repeats=3, gap=7)
    again = [replace(period, tally=repeated.added_to(period.tally)) for period in periods]
    weeks = [
        (s.end - s.start).days / 7 for p in (periods, again) if (s := choose_reference(RULE, p))
    ]
    assert weeks[0] == 8
    assert 16 <= weeks[1] <= 24
