"""A validation set as the reference: where it comes from, what it finds, and when it changes."""

import json

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from scipy.special import expit, logit

from prefect_calibration import backtest, measure
from prefect_calibration.errors import CalibrationError
from tests.engine.go_live import cases, day, found, go_live, score, validation


def wrong_units(frame):
    frame = frame.assign(lab=frame.lab * 3)
    return frame.assign(risk=score(frame))


def status(site):
    return json.loads(site.command("status", "CONFIG", "--json").output)


def test_wrong_units_are_found_on_the_third_day_while_no_outcome_is_known(any_site):
    site = any_site
    go_live(site, wrong_units(cases(600, days=3)), validation(), features=["age", "lab"])
    site.sql("DELETE FROM results")
    site.run(as_of=day(2))
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.since, incident.evidence.column) == ("shift", day(0), "lab")
    assert [each.column for each in incident.evidence.features] == ["lab"]
    assert site.store.status().assessment.state == "shift"


@pytest.mark.long
def test_a_calibrated_model_opens_nothing_and_its_first_mature_window_is_judged(any_site):
    site = any_site
    go_live(site, cases(7000, days=35), validation(), features=["age", "lab"], segments=["site"])
    for number in (1, 3, 10, 21):
        site.run(as_of=day(number))
    assert site.statuses() == ["inconclusive"]
    site.run(as_of=day(35))
    assert (site.statuses(), found(site)) == (["inconclusive", "ok", "ok"], [])


def test_the_time_before_go_live_is_no_outage(any_site):
    site = any_site
    go_live(site, cases(100), validation())
    site.sql("DELETE FROM scores")
    site.sql("DELETE FROM results")
    for number in (-40, -10):
        assert site.run(as_of=day(number)).assessment.state == "new"
    go_live(site, cases(600, days=3), validation())
    assert (site.run(as_of=day(3)).assessment.state, found(site)) == ("new", [])


def test_drift_from_the_validation_set_opens_in_the_first_window(site):
    go_live(site, cases(21_000, days=21, offset=1.0), validation(8000))
    site.run(as_of=day(21))
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.opened) == ("drift", day(0))
    assert "A validation set shows no seasons" in " ".join(site.store.status().assessment.reasons)


def test_an_error_that_the_validation_set_already_had_is_not_drift(site):
    go_live(site, cases(20_000, days=28, offset=0.7), validation(8000, offset=0.7))
    site.run(as_of=day(28))
    assert found(site) == [("miscalibrated", "all")]


@pytest.mark.long
def test_a_file_a_table_and_a_query_give_the_same_results(any_site):
    site, frame, results = any_site, cases(4000, days=28, offset=0.3), []
    renamed = validation().rename(columns={"risk": "p", "died": "y"})
    site.write("holdout", renamed.assign(p=renamed.p * 100, y=renamed.y.map({0: "ok", 1: "bad"})))
    validation().to_parquet(site.folder / "validation.parquet")
    names = {"prediction": "p", "outcome": "y", "event": "bad", "scale": "percent"}
    for number, reference in enumerate(
        [
            {"file": "validation.csv"},
            {"file": "validation.parquet"},
            {"table": "holdout", **names},
            {"query": "SELECT * FROM holdout", **names},
        ]
    ):
        go_live(site, frame, validation(), reference=reference, name=f"m{number}")
        site.set(segments=["site"], features=["lab"])
        site.run(as_of=day(28))
        results.append([each.change["citl"].value for each in site.store.history()])
    assert np.allclose(results, results[0], atol=1e-4)
    expected = measure(frame[frame["at"] < str(day(7))], prediction="risk", outcome="died")
    own = measure(validation(), prediction="risk", outcome="died")
    change = expected.metrics["citl"].value - own.metrics["citl"].value
    assert results[0][0] == pytest.approx(change, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("file", ["validation.csv", "validation.parquet"])
def test_a_column_may_have_another_type_in_the_set(any_site, file):
    def typed(frame):
        flag, grade = frame.age > 60, frame.age // 20
        return frame.assign(
            flag=flag,
            digit=flag.astype(int),
            word=flag.astype(str),
            grade=grade,
            code=grade.astype(str),
            share=(grade * 10).astype(str) + "%",
        )

    site, own = any_site, typed(validation())
    own = own.assign(flag2=own.digit, digit2=own.flag, word2=own.digit, code2=own.grade)
    live = typed(cases(1500, days=3)).assign(grade=lambda f: f.grade.astype(float))
    live = live.assign(flag2=live.flag, digit2=live.digit, word2=live.word, code2=live.code)
    features = ["flag", "digit", "word", "grade", "code", "share", "flag2", "digit2", "word2"]
    go_live(site, live, own, reference={"file": file}, features=[*features, "code2"])
    own.to_parquet(site.folder / "validation.parquet")
    site.write("scores", live.drop(columns="died"), flag=sa.Boolean, flag2=sa.Boolean)
    site.run(as_of=day(3))
    assert [each.reasons for each in site.store.incidents()] == []


@pytest.mark.long
def test_the_file_may_disappear(site):
    frame = pd.concat([cases(5600, days=28), wrong_units(cases(600, first=28, days=3))])
    go_live(site, frame, validation(), features=["age", "lab"], segments=["site"])
    site.run(as_of=day(2))
    (site.folder / "validation.csv").unlink()
    site.set(decision_thresholds=[0.15], outcomes={"delay": "7 days"})
    site.run(as_of=day(31))
    assert (site.statuses()[1:], found(site)) == (["ok", "ok"], [("shift", "all")])
    assert site.command("validate", "CONFIG").exit_code == 0
    assert site.command("report", "CONFIG", "-o", site.folder / "r.html").exit_code == 0
    assert "validation.csv" in (site.folder / "r.html").read_text()


@pytest.mark.long
def test_a_changed_set_is_a_new_reference_in_the_audit_trail(site):
    go_live(site, cases(14_000, days=70), validation())
    site.run(as_of=day(35))
    before = [each.verdict for each in site.store.history()]
    validation().sample(frac=1, random_state=0).to_csv(site.folder / "validation.csv", index=False)
    site.run(as_of=day(35))
    assert status(site)["validation_set"] == "validation.csv"
    assert len(site.stored("validation_sets")) == 1
    validation(5000).to_csv(site.folder / "validation.csv", index=False)
    site.run(as_of=day(35))
    assert [each.verdict for each in site.store.history()] == before
    site.run(as_of=day(70))
    trail = site.command("audit", "CONFIG").output
    assert "validation set 1: validation.csv, with 4,000 rows" in " ".join(trail.split())
    assert "validation set 2 from 5 Feb 2024 on" in " ".join(trail.split())
    assert found(site) == []


def test_a_set_that_has_become_unusable_leaves_the_stored_one_in_force(site, caplog):
    go_live(site, cases(4200, days=21), validation())
    site.run(as_of=day(2))
    validation(40).to_csv(site.folder / "validation.csv", index=False)
    assert site.run(as_of=day(21)).validation_set == "validation.csv"
    assert len(site.statuses()) == 1
    assert "The stored validation set is still used" in caplog.text


@pytest.mark.long
def test_each_version_has_its_own_rows(site):
    def version_two(frame):
        return frame.assign(v="v2", risk=expit(logit(frame.risk) - 0.7).round(5))

    frame = pd.concat([cases(14_000, days=14), version_two(cases(14_000, first=14, days=14))])
    own = pd.concat([validation(8000).assign(v="v1"), version_two(validation(8001))])
    go_live(site, frame.fillna({"v": "v1"}), own, predictions={"version": "v"})
    site.run(as_of=day(17))
    assert found(site) == []
    site.set(until=day(28))
    site.run(as_of=day(42))
    assert [kind for kind, _ in found(site)] == ["miscalibrated"]


def test_a_set_without_versions_is_refused_if_the_source_has_several(site):
    frame = cases(2800, days=28).assign(v=lambda f: np.where(f.index < 1400, "v1", "v2"))
    go_live(site, frame, validation(), predictions={"version": "v"})
    with pytest.raises(CalibrationError, match="does not say which one it describes"):
        site.run(as_of=day(42))


def as_kind(frame, kind):
    """The same patients as a model of another kind, with the settings that it needs."""
    random = np.random.default_rng(len(frame))
    if kind == "regression":
        return frame.assign(died=100 * frame.risk + random.normal(0, 9, len(frame))).assign(
            risk=100 * frame.risk
        ), {"kind": kind}
    if kind == "rate":
        years = random.uniform(0.5, 4, len(frame)).round(2)
        frame = frame.assign(years=years, died=random.poisson(frame.risk * years))
        return frame, {"kind": kind, "predictions": {"exposure": "years"}}
    if kind == "weighted":
        kept = frame[(frame.died == 1) | (random.random(len(frame)) < 0.5)]
        return kept.assign(w=2 - kept.died), {"predictions": {"weight": "w"}}
    labels = np.where(frame.died == 1, "c", np.where(random.random(len(frame)) < 0.6, "a", "b"))
    frame = frame.assign(a=0.6 * (1 - frame.risk), b=0.4 * (1 - frame.risk), died=labels)
    classes = {"a": "a", "b": "b", "c": "risk"}
    return frame, {"kind": "multiclass", "predictions": {"value": classes}}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["regression", "rate", "weighted", "multiclass"])
def test_every_kind_of_model(site, kind):
    frame = pd.concat([cases(14_000, days=28), wrong_units(cases(1500, first=28, days=3))])
    frame, settings = as_kind(frame, kind)
    go_live(site, frame, as_kind(validation(8000), kind)[0], **settings)
    site.set(features=["age", "lab"], segments=["site"])
    site.run(as_of=day(28))
    assert (len(site.statuses()), found(site)) == (2, [])
    assert set(site.statuses()) <= {"ok", "inconclusive"}
    site.run(as_of=day(31))
    assert [(i.kind, i.evidence.column) for i in site.store.incidents()] == [("shift", "lab")]
    assert site.command("report", "CONFIG", "-o", site.folder / "r.html").exit_code == 0


@pytest.mark.long
def test_the_cause_of_drift_is_found_against_the_validation_set(site):
    frame = cases(28_000, days=28)
    extra = (frame.age > 75) & (np.random.default_rng(1).random(len(frame)) < 0.35)
    go_live(site, frame.assign(died=frame.died | extra), validation(12_000))
    site.set(features=["age", "lab"], until=day(28))
    site.run(as_of=day(42))
    assert site.store.incidents()[0].evidence.cause.column == "age"


def test_a_backtest_takes_a_data_frame():
    frame = cases(9000, days=21, offset=1.0)
    result = backtest(frame, time="at", prediction="risk", outcome="died", reference=validation())
    assert [(each.kind, each.opened) for each in result.incidents()] == [("drift", day(0))]


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="risk"), "reference.prediction: .*no column 'risk'"),
        (lambda f: f.drop(columns="died"), "reference.outcome: .*no column 'died'"),
        (lambda f: f.drop(columns="lab"), "reference: .*no column 'lab'"),
        (lambda f: f.assign(risk=f.risk * 100), "reference.scale"),
        (lambda f: f.assign(died=f.died.map({0: "alive", 1: "dead"})), "reference.event"),
        (lambda f: f[:60], "reference: the validation set has"),
        (lambda f: f[:0], "reference"),
    ],
)
def test_an_unusable_set_is_refused_with_its_own_settings_named(site, change, message):
    go_live(site, cases(600, days=3), change(validation()), features=["lab"])
    with pytest.raises(CalibrationError, match=message):
        site.run(as_of=day(3))
    assert site.command("validate", "CONFIG").exit_code != 0


def test_an_extreme_value_of_a_feature_does_not_reach_the_store(site):
    own = validation()
    own.loc[7, "lab"] = 123.456
    go_live(site, cases(600, days=3), own, features=["lab"], segments=["site"])
    site.run(as_of=day(3))
    stored = json.dumps(site.stored("validation_sets").summary.tolist())
    assert "north" in stored
    assert "123.4" not in stored


@pytest.mark.long
def test_a_miscalibrated_set_is_named_and_is_no_incident_of_a_calibrated_model(site):
    go_live(site, cases(8000, days=28), validation().assign(died=lambda f: 1 - f.died))
    assert "miscalibrated in its validation set" in site.command("validate", "CONFIG").output
    site.run(as_of=day(28))
    assert (len(site.statuses()), found(site)) == (2, [])


def test_a_new_name_that_is_mistyped_stops_the_run(site):
    go_live(site, cases(600, days=3), validation())
    site.run(as_of=day(2))
    site.set(reference={"file": "typo.csv"})
    with pytest.raises(CalibrationError, match=r"reference\.file: there is no file"):
        site.run(as_of=day(3))


@pytest.mark.long
@pytest.mark.parametrize("lasts", [False, True])
def test_a_shift_on_the_first_weekend_waits_for_monday(site, lasts):
    frame = cases(3000, first=5, days=3)
    is_changed = lasts | (frame["at"] < str(day(7)))
    frame.loc[is_changed, "age"] = 70 + frame.age // 5
    go_live(site, frame, validation(), features=["age"])
    site.run(as_of=day(7))
    assert found(site) == []
    site.run(as_of=day(8))
    assert found(site) == [("shift", "all")] * lasts
