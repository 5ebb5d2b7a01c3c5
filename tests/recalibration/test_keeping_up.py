"""Candidates stay current, people decide on exactly what they saw, and passing drift is let go."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss

from tests.engine.steps import told
from tests.families.test_multiclass_monitor import monitored, triage
from tests.recalibration.sites import drifting, load
from tests.site import shift, stream, week

AUTO = {"approval": "auto", "logged": "raw"}


def two_steps(logit, week):
    return logit - 0.7 * (week >= 5) - 0.9 * (week >= 11)


def decide(site, verb, *options):
    return site.command("recalibration", verb, "CONFIG", "--by", "Model risk", *options)


@pytest.mark.long
def test_a_better_candidate_supersedes_the_one_that_waits_without_an_alert(site):
    load(site, drifting(17, two_steps, 3000))
    site.set(recalibration={"logged": "raw"})
    for number in (9, 11, 14, 17):
        registry = site.run(as_of=week(number)).recalibrations
    newest = registry.candidate
    assert registry[1].superseded_by == 2
    assert newest.map.steps[0].intercept == pytest.approx(-1.6, abs=0.2)
    assert told(site) == [("drift all", "opened"), ("recalibration 1", "ready")]
    assert "On the latest" in registry.note

    for options in ((), ("--version", 1)):
        refused = decide(site, "approve", *options)
        assert (refused.exit_code, "uperseded" in refused.output) == (2, True)
    assert decide(site, "approve", "--version", newest.number).exit_code == 0
    assert site.store.active_map() == newest.map


@pytest.mark.long
def test_a_rejected_candidate_returns_only_with_new_evidence(site):
    load(site, drifting(17, two_steps, 3000))
    site.run(as_of=week(8))
    assert decide(site, "reject", "--note", "We will\nretrain.").exit_code == 0
    site.run(as_of=week(11))
    (rejected,) = site.store.recalibrations().records
    assert rejected.to_dict()["changes"][-1]["note"] == "We will retrain."
    assert "We will retrain." in json.dumps(
        json.loads(site.command("audit", "CONFIG", "--json").stdout)
    )
    assert decide(site, "approve", "--version", 1).exit_code == 2
    assert site.run().recalibrations.candidate.map.steps[0].intercept < -1.2
    assert ("recalibration 2", "ready") in told(site)


def test_approvals_and_rollbacks_keep_their_notes(site):
    load(site, drifting(9))
    site.set(recalibration={"logged": "raw"})
    site.run()
    decide(site, "approve", "--note", "Minute 12")
    decide(site, "rollback", "--note", "Minute 13")
    notes = [each.note for each in site.store.recalibrations()[1].decisions]
    assert notes == [None, None, "Minute 12", "Minute 13"]


def test_a_temporary_drift_ends_with_the_raw_scores(site):
    load(site, drifting(16, shift(-1.0, 5, 10), 3000))
    site.set(recalibration=AUTO)
    assert site.run(as_of=week(10)).recalibrations.active
    registry = site.run().recalibrations
    assert [each.method for each in registry.records] == ["intercept", "removal"]
    assert registry[1].live[0][1] == week(12)
    assert site.store.active_map().is_identity
    assert all(each.closed for each in site.store.incidents())
    assert "The raw scores have done better" in site.stored("findings").details.iloc[-1]["text"]


@pytest.mark.long
def test_a_person_approves_the_return_to_the_raw_scores(site):
    load(site, drifting(16, shift(-1.0, 5, 10), 3000))
    site.set(recalibration={"logged": "raw"})
    site.run(as_of=week(9))
    decide(site, "approve", "--from", week(9))
    registry = site.run().recalibrations
    assert (registry.active.number, registry.candidate.method) == (1, "removal")
    assert decide(site, "approve").exit_code == 0
    assert site.store.active_map().is_identity


@pytest.mark.long
@pytest.mark.parametrize(
    ("direction", "before", "after", "is_corrected"),
    [
        ("understated", -0.8, -0.8, False),
        ("understated", -0.8, -0.2, False),
        ("understated", 0, -0.8, False),
        ("understated", -0.8, 0.8, True),
        ("overstated", 0, 0.8, False),
        ("overstated", 0, -0.8, True),
        (None, -0.8, -0.8, True),
    ],
)
def test_only_the_watched_direction_matters(site, direction, before, after, is_corrected):
    load(site, drifting(11, lambda x, week: x + np.where(week < 5, before, after), 3000))
    site.set(drift={"direction": direction}, segments=["site"])
    records = site.run().recalibrations.records
    assert (bool(site.store.incidents()), bool(records)) == (is_corrected, is_corrected)


def test_a_requested_fit_does_not_remove_a_margin(site):
    load(site, drifting(11, shift(-0.8, 0), 3000))
    site.set(drift={"direction": "understated"})
    site.run()
    assert "would lower many scores" in site.command("recalibration", "propose", "CONFIG").stdout


def rows_of(frame, span):
    return frame[frame["at"].between(pd.Timestamp(span.start), pd.Timestamp(span.end), "left")]


@pytest.mark.long
def test_the_evidence_for_classes_is_that_of_the_rows(site):
    frame = triage(12, 2000, shifts=[0, 0, 1.0])
    ready = monitored(site, frame).run().recalibrations.candidate
    trial = rows_of(frame, ready.evidence.span)
    labels, columns = map(list, zip(*ready.map.classes, strict=True))
    for panel, risks in (
        (ready.evidence.before, trial[columns].to_numpy()),
        (ready.evidence.after, ready.map.apply(trial[columns])),
    ):
        accuracy = accuracy_score(trial.died, np.take(labels, risks.argmax(axis=1)))
        loss = -np.log(risks[np.arange(len(trial)), trial.died.map(labels.index)]).mean()
        found = [panel.metrics[name].value for name in ("mean_outcome", "log_loss")]
        assert found == pytest.approx([accuracy, loss], abs=1e-5)


def test_the_evidence_for_risks_is_that_of_the_rows(site):
    frame = stream(9, 3000, truth=shift(-1.0, 5))
    load(site, frame)
    site.set(decision_thresholds=[0.1])
    ready = site.run().recalibrations.candidate
    trial = rows_of(frame, ready.evidence.span)
    was, now, died = trial.risk, ready.map.apply(trial.risk), trial.died
    assert ready.evidence.gain.value == pytest.approx(log_loss(died, was) - log_loss(died, now))
    expected = {
        "threshold": 0.1,
        "up": 0,
        "down": np.mean((was >= 0.1) & (now < 0.1)),
        "flagged_before": np.mean(was >= 0.1),
        "flagged_after": np.mean(now >= 0.1),
        "net_benefit_before": np.mean((was >= 0.1) * (died - (1 - died) / 9)),
        "net_benefit_after": np.mean((now >= 0.1) * (died - (1 - died) / 9)),
    }
    assert ready.evidence.thresholds == [pytest.approx(expected)]


def test_the_evidence_for_a_regression_is_that_of_the_rows(site):
    frame, random = stream(9, 2000), np.random.default_rng(0)
    risk = random.gamma(4, 25, len(frame))
    died = np.where(frame.id > 10_000, 1.5, 1) * risk + random.normal(0, 0.3 * risk)
    load(site, frame := frame.assign(risk=risk, died=died))
    site.set(kind="regression")
    ready = site.run().recalibrations.candidate
    trial = rows_of(frame, ready.evidence.span)
    before, after = trial.died - trial.risk, trial.died - ready.map.apply(trial.risk)
    found = [ready.evidence.after.metrics[name].value for name in ("rmse", "mae")]
    assert found == pytest.approx([np.sqrt(np.mean(after**2)), after.abs().mean()])
    assert ready.evidence.gain.value == pytest.approx(np.mean(before**2 - after**2))


def test_grades_are_listed_with_their_new_values(site):
    frame, grades = drifting(9, rows=3000), np.array([0.05, 0.15, 0.3])
    random, risk = np.random.default_rng(0), grades[frame.id % 3]
    chance = np.where(frame.id > 15_000, risk / 2, risk)
    load(site, frame.assign(risk=risk, died=(random.random(len(frame)) < chance).astype(int)))
    ready = site.run().recalibrations.candidate
    table = np.column_stack([grades, ready.map.apply(grades)])
    assert np.array(ready.evidence.grades) == pytest.approx(table)
    assert "30.000%" in site.command("recalibration", "list", "CONFIG").stdout
