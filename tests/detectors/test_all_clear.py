"""The status `ok` must be earned: by enough data, and by the absence of signs of an error."""

from dataclasses import replace

import numpy as np
import pytest

from prefect_calibration.stats.logistic import expit
from tests.detectors.streams import judge, simulate, statuses
from tests.site import shift, stream, week


def test_ok_needs_three_tolerances_to_be_detectable():
    verdicts, _ = judge(simulate([0] * 30, 300))
    quiet = [each for each in verdicts if each.status in ("ok", "inconclusive")]
    assert {*statuses(quiet)} == {"ok", "inconclusive"}
    for each in quiet:
        is_precise = each.evidence.detectable["level"] <= 3 * each.evidence.tolerance["level"]
        assert (each.status == "ok") == is_precise


def test_an_inconclusive_verdict_says_what_would_help():
    first = judge(simulate([0] * 9, 300))[0][0]
    assert (first.status, first.evidence.limited_by) == ("inconclusive", "windows")
    rng = np.random.default_rng(1)

    def stormy(rng_, rows, truth):
        score = rng_.normal(-1.2, 1, rows)
        return expit(score), rng_.random(rows) < expit(score + rng.normal(0, 0.7))

    last = judge(simulate([0] * 40, 2000, draw=stormy), 4)[0][-1]
    assert (last.status, last.evidence.limited_by) == ("inconclusive", "reference")
    assert "a longer one would help" in " ".join(last.reasons)


def test_inconclusive_alerts_nobody(site):
    site.load(stream(5, 300))
    site.run()
    assessment = site.store.status().assessment
    assert assessment.state == "inconclusive"
    assert "not an all-clear" in assessment.advice[0]
    assert site.store.incidents() == [] and site.stored("findings").empty


def test_a_small_segment_that_was_always_off_is_not_ok(site):
    frame, off = stream(10, 1500), stream(10, 1500, truth=shift(0.65, 0))
    is_small = frame.id % 25 == 0
    site.load(
        frame.assign(
            site=np.where(is_small, "isle", "main"), died=off.died.where(is_small, frame.died)
        )
    )
    site.set(segments=["site"])
    site.run()
    assert site.statuses("site=isle")[-1] in ("watch", "miscalibrated")
    assert "site=isle" in site.store.status().assessment.summary


def test_a_fall_in_the_auc_is_watched_though_calibration_holds():
    def narrower(rng, rows, truth):
        score = rng.normal(-2.3, 1.2 - truth, rows)
        return expit(score), rng.random(rows) < expit(score)

    verdicts, incidents = judge(simulate([0] * 10 + [0.35] * 4, 6000, draw=narrower))
    assert incidents == []
    assert statuses(verdicts[:2]) == ["ok", "ok"]
    assert (verdicts[-1].status, verdicts[-1].evidence.indicator) == ("watch", "ranking")
    assert verdicts[-1].evidence.change < -0.05


def losing(frame, is_event, share, column="died"):
    """From the sixth week, a share of the events or of the non-events lose a column's value."""
    is_lost = (frame.died == is_event) & (np.random.default_rng(5).random(len(frame)) < share)
    return frame.assign(**{column: frame[column].mask(is_lost & (frame["at"] >= str(week(5))))})


def test_missing_outcomes_that_hide_a_rise_are_not_ok(site):
    frame = stream(9, 2000, truth=shift(0.4, 5))
    site.load(losing(frame, 1, 1 - np.exp(-0.4)))
    site.run()
    assert site.statuses()[4] == "ok"
    assert {*site.statuses()[6:]} == {"inconclusive"}
    assert "outcomes have gone missing" in site.store.status().assessment.reasons[0]


@pytest.mark.long
@pytest.mark.parametrize("column", ["died", "at"])
def test_lost_events_are_bad_data_and_get_no_recalibration(any_site, column):
    site = any_site
    site.load(losing(stream(11, 2000), 1, 0.4, column))
    site.set(recalibration={"approval": "auto", "logged": "raw"})
    site.run()
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.indicator) == ("bad_data", "lost_outcomes")
    assert site.store.recalibrations().records == []
    assert "Do not recalibrate" in site.store.status().assessment.advice[0]
    site.load(stream(11, 2000))
    site.run(since=week(0))
    assert site.store.status().assessment.state == "ok"


def test_outcomes_that_were_always_missing_change_nothing():
    periods = simulate([0] * 10 + [0.6] * 4)
    with_missing = [replace(each, missing_outcomes=270) for each in periods]
    assert statuses(judge(with_missing)[0]) == statuses(judge(periods)[0])


def test_drift_that_the_missing_outcomes_cannot_explain_is_still_drift():
    periods = simulate([0] * 10 + [1.2] * 4)
    periods[10:] = [replace(each, missing_outcomes=45) for each in periods[10:]]
    assert [each.kind for each in judge(periods)[1]] == ["drift"]
