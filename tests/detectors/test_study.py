"""A small, seeded version of benchmarks/alarms.py."""

import numpy as np
import pytest

from benchmarks import scenarios
from benchmarks.alarms import delays, false_alarms, incidents, limit, streams
from prefect_calibration.config.alarm_rule import AlarmRule
from tests.detectors.streams import judge

SEED = 7


@pytest.mark.long
def test_false_alarms_stay_within_the_budget_and_plain_rules_do_not():
    cells = [(scenario, rows) for scenario in scenarios.DRIFT_FREE for rows in (200, 100_000)]
    ours, *plain = np.mean([false_alarms(*cell, 25, SEED, plain=True) for cell in cells], axis=0)
    assert ours <= 0.05
    assert min(plain) > 0.5


@pytest.mark.long
def test_false_alarms_in_the_other_cases():
    cases = [case for case in scenarios.DRIFT_FREE_CASES if not case.segments]
    assert np.mean([false_alarms(case, 200, 20, SEED) for case in cases]) <= 0.05


@pytest.mark.long
@pytest.mark.parametrize(
    ("drift", "rows", "most"),
    [(0, 200, 21), (3, 200, 21), (2, 200, 3), (4, 2000, 3), (0, 100_000, 1)],
)
def test_delays(drift, rows, most):
    wait, closed = delays(scenarios.DRIFTS[drift], rows, 25, SEED)
    assert wait <= most
    assert closed < 0.15


def test_no_rule_beats_the_limit():
    assert 1 < limit(scenarios.DRIFTS[0], 200, 25, SEED) <= 10


def test_drift_in_one_segment_is_named_and_a_change_of_mix_is_not_drift():
    confined = next(case for case in scenarios.DRIFT_CASES if case.segments)
    mix = next(case for case in scenarios.DRIFT_FREE_CASES if case.segments)
    for scenario, named in ((confined, {"site=0"}), (mix, set())):
        for stream in streams(scenario, 20_000, 2, SEED):
            assert {incident.segment for incident in incidents(scenario, stream)} == named


def test_the_study_finds_what_a_monitor_finds():
    scenario = scenarios.DRIFTS[1]
    for stream in streams(scenario, 200, 3, SEED):
        periods = scenarios.as_periods(scenario, stream["all"])
        assert incidents(scenario, stream) == judge(periods, 12, rule=AlarmRule())[1] != []
