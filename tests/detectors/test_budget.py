"""How the false alarms are shared out, as the smallest detectable change shows it."""

import pytest

from prefect_calibration.config.alarm_rule import AlarmRule
from tests.detectors.streams import judge, simulate, switch


def detectable(periods, **options):
    return judge(periods, **options)[0][-1].details["detectable"]["level"]


@pytest.mark.parametrize(("segment", "share"), [("all", 0.025), ("ward=3", 0.0025)])
def test_all_keeps_half_and_the_segments_share_the_rest(segment, share):
    periods = simulate([0] * 10, 300)
    alone = detectable(periods, rule=AlarmRule(false_alarms_per_year=share))
    assert detectable(periods, rule=AlarmRule(segments=11), segment=segment) == pytest.approx(alone)
    assert alone > detectable(periods)


def test_the_budget_is_halved_while_a_recalibrations_windows_are_the_reference():
    periods = simulate([0] * 10, 300)
    switches = [switch(periods[8].window.start, periods[:8])]
    halved = detectable(periods, rule=AlarmRule(false_alarms_per_year=0.025))
    assert detectable(periods, switches=switches) == pytest.approx(halved)


def test_fewer_checks_a_year_may_each_spend_more():
    periods = simulate([0] * 9, 300, cadence="month")
    monthly = detectable(periods, rule=AlarmRule(cadence="month"))
    as_generous = AlarmRule(cadence="week", false_alarms_per_year=0.05 * 52 / 12)
    assert monthly == pytest.approx(detectable(periods, rule=as_generous))
