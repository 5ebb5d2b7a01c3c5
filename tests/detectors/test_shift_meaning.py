"""A shift lists every feature that moved, and estimates what the new scores will do."""

import json

import numpy as np
import pytest

from prefect_calibration import measure
from tests.engine.go_live import cases, day, go_live, score, validation
from tests.engine.test_validation_set import as_kind


def with_noise(frame, moved=(0, 0, 0, 0, 0)):
    random = np.random.default_rng(len(frame))
    return frame.assign(**{f"x{i}": random.normal(by, 1, len(frame)) for i, by in enumerate(moved)})


@pytest.mark.long
def test_every_feature_that_moved_is_listed_in_order(site):
    frame = with_noise(cases(6000, days=3), (0.35, 0, 1.5, 0.8, 0))
    go_live(site, frame, with_noise(validation(8000)), features=[f"x{i}" for i in range(5)])
    status = site.run(as_of=day(3))
    (incident,) = site.store.incidents()
    assert [each.column for each in incident.evidence.features] == ["x2", "x3", "x0"]
    assert "The features that moved, with their PSI: x2 (" in " ".join(status.assessment.reasons)


@pytest.mark.long
def test_a_shift_in_the_scores_of_a_class_lists_the_features(site):
    live = with_noise(cases(6000, days=3), (0.35, 0))
    live, settings = as_kind(live.assign(risk=live.risk**0.5), "multiclass")
    own = as_kind(with_noise(validation(8000), (0, 0)), "multiclass")[0]
    go_live(site, live, own, features=["x0", "x1"], **settings)
    site.run(as_of=day(3))
    (incident,) = site.store.incidents()
    assert [each.column for each in incident.evidence.features] == ["x0"]


@pytest.mark.long
def test_the_estimates_agree_with_the_outcomes_that_arrive_later(site):
    everyone = cases(120_000, days=7)
    frame = everyone[everyone.age > 65].assign(risk=score)
    go_live(site, frame, validation(20_000), features=["age"], decision_thresholds=[0.2])
    site.run(as_of=day(7))
    recent = json.loads(site.command("status", "CONFIG", "--json").output)["recent"]
    names = ["auc", "share_flagged_at_0.2", "sensitivity_at_0.2", "ppv_at_0.2"]
    for sample, figures, error in (
        (frame, recent["expected"], 0.02),
        (validation(20_000), recent["reference_metrics"], 0.001),
    ):
        panel = measure(sample, prediction="risk", outcome="died", thresholds=[0.2])
        truth = {name: panel.metrics[name].value for name in names}
        assert {name: figures[name] for name in names} == pytest.approx(truth, abs=error)
    assert recent["reference_metrics"]["auc"] - recent["expected"]["auc"] > 0.05
    assert "If calibration holds, expect an AUC of" in " ".join(
        site.store.status().assessment.reasons
    )
    site.command("report", "CONFIG", "-o", site.folder / "r.html")
    assert "These are estimates from the scores alone" in (site.folder / "r.html").read_text()


def test_a_regression_has_no_such_estimates(site):
    def amounts(frame):
        return frame.assign(risk=frame.age, died=frame.age + 20 * frame.lab - 20)

    frame = cases(1400, days=7)
    go_live(site, amounts(frame), amounts(validation()), kind="regression")
    assert site.run(as_of=day(7)).recent.expected == {}
