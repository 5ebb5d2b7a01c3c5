"""When an incident ends, and when it must not."""

from prefect_calibration.config.alarm_rule import AlarmRule
from tests.detectors.streams import judge, simulate


def test_a_fault_that_settles_inside_the_tolerance_is_gone_after_four_windows():
    periods = simulate([0] * 8 + [-1] * 3 + [-0.14] * 5, 100_000)
    _, (incident,) = judge(periods)
    assert incident.closed == periods[14].window.start


def test_a_few_good_days_end_nothing():
    periods = simulate([0] * 28 + [-1] * 5 + [0] * 12, cadence="day")
    _, (incident,) = judge(periods, 28, rule=AlarmRule(cadence="day"))
    assert incident.closed == periods[33 + 7].window.start
