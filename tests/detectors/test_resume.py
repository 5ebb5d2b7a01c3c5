"""A run a window, a backfill and any mixture of the two end in the same verdicts."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import Limit
from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.series import OVERALL
from prefect_calibration.detectors.look_back_sums import MAX_LOOK_BACK
from prefect_calibration.detectors.run import judge_timeline
from prefect_calibration.timeline.periods import Reference, Timeline
from tests.detectors.streams import amounts, in_force, judge, simulate, spoiled, switch

REFERENCE = 8
METRICS = {"slope": Estimate.wald(1, 0.1)}


def eventful(seed):
    """Years of drift, recoveries, gaps, bad data, crossed limits and recalibrations."""
    rng = np.random.default_rng(seed)
    kind, draw = ("regression", amounts) if seed % 3 == 2 else ("binary", None)
    cadence = "day" if seed % 2 else "week"
    truths = [-0.7 * (seed % 4 == 0)] * REFERENCE
    while len(truths) < 110:
        truth = [truths[0], 0, 0, -0.7, 0.6, 0.25, None][rng.integers(7)]
        truths += [truth] * rng.integers(1, 4 if truth is None else 25)
    periods = simulate(truths[:110], 400, cadence=cadence, seed=seed, draw=draw, kind=kind)
    periods = [
        replace(
            spoiled(period) if rng.random() < 0.1 else period,
            metrics={"slope": Estimate.wald(rng.normal(1, 0.1), 0.1)},
        )
        for period in periods
    ]
    days = sorted(rng.choice(range(20, 110), rng.integers(3), replace=False))
    switches = [
        switch(periods[day].window.start, () if number else periods[day - 8 : day])
        for number, day in enumerate(days)
    ]
    return AlarmRule(kind, cadence, limits={"slope": Limit(max_drop=0.15)}), periods, switches


def through_json(verdict):
    details, memory = json.loads(json.dumps([verdict.details, verdict.memory], allow_nan=False))
    return replace(verdict, evidence=Evidence.from_dict(details), memory=memory)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_resuming_equals_a_replay(seed):
    rule, periods, switches = eventful(seed)
    reference, later = Reference(periods[:REFERENCE], metrics=METRICS), periods[REFERENCE:]
    whole, incidents = judge(periods, rule=rule, metrics=METRICS, switches=switches)
    assert {"drift", "bad_data"} <= {verdict.status for verdict in whole}

    rng = np.random.default_rng(seed)
    verdicts, found = judge(periods[: REFERENCE + 1], rule=rule, metrics=METRICS)
    seen = {(incident.topic, incident.opened): incident for incident in found}
    while (done := len(verdicts)) < len(later):
        part = later[max(done - MAX_LOOK_BACK, 0) : done + rng.choice([1, 1, 2, 9])]
        known = [each for each in in_force(reference, switches) if each.start <= part[-1].start]
        timeline = Timeline(rule, OVERALL, reference, part, known)
        more, found = judge_timeline(timeline, through_json(verdicts[-1]))
        verdicts += more
        seen |= {(incident.topic, incident.opened): incident for incident in found}

    assert verdicts == whole == list(map(through_json, whole))
    assert seen == {(incident.topic, incident.opened): incident for incident in incidents}
    assert len(seen) == len(incidents)
    for verdict in whole:
        day = verdict.window.start
        standing = [i for i in incidents if i.opened <= day and (not i.closed or day < i.closed)]
        assert max(Counter(incident.topic for incident in standing).values(), default=1) == 1
        if verdict.status not in ("no_data", "bad_data"):
            assert bool(standing) == (verdict.status in ("drift", "miscalibrated"))
        assert len(json.dumps(verdict.memory)) < 200 + 1800 * len(standing)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_the_size_of_a_batch_does_not_matter(seed, monkeypatch):
    rule, periods, switches = eventful(seed)
    whole = judge(periods, rule=rule, switches=switches)
    monkeypatch.setattr("prefect_calibration.detectors.calibration.detector.BATCH_WINDOWS", 7)
    assert judge(periods, rule=rule, switches=switches) == whole


def test_the_order_of_cells_does_not_matter():
    periods = simulate([0] * 8 + [-0.8] * 3)
    rng = np.random.default_rng(0)
    shuffled = [replace(p, tally=p.tally[rng.permutation(len(p.tally))]) for p in periods]
    assert [v.reasons for v in judge(shuffled)[0]] == [v.reasons for v in judge(periods)[0]]
