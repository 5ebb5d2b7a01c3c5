import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from prefect_calibration import Recalibration, measure
from prefect_calibration.errors import InputError
from tests.families.test_multiclass import JOBS, R, assert_as_in_r
from tests.report.pages import report_of
from tests.site import START, history, stream, week

LABELS = ["low", "mid", "high"]
COLUMNS = [f"p_{label}" for label in LABELS]
AUTO = {"approval": "auto", "logged": "raw"}


def triage(weeks=12, rows=700, *, shifts=0.0, power=1.0, base=(1, 0.3, -0.5), last=99, seed=0):
    """A stream whose `died` holds a class. The truth changes from the seventh week to `last`."""
    random, frame = np.random.default_rng(seed), stream(weeks, rows, seed=seed)
    logs = random.normal(base, 1.0, (len(frame), 3))
    is_late = frame.id.between(6 * rows + 1, last * rows).to_numpy()[:, None]
    truth = softmax(np.where(is_late, power * logs + shifts, logs), axis=1)
    frame["died"] = np.take(LABELS, (random.random(len(frame)) > truth.cumsum(axis=1).T).sum(0))
    frame[COLUMNS] = softmax(logs, axis=1).round(5)
    return frame.drop(columns="risk")


def monitored(site, frame, labels=LABELS, **settings):
    site.load(frame)
    site.set(kind="multiclass", predictions={"value": {k: f"p_{k}" for k in labels}})
    site.set(**settings)
    return site


def test_sql_matches_r(any_site):
    frame = pd.read_csv(JOBS).rename(columns={"outcome": "died"})
    frame = frame.assign(id=frame.index, at=pd.Timestamp(START))
    monitored(any_site, frame, R["classes"], reference=None).run()
    by_class = {each["class"]: each for each in history(any_site.config)}
    assert_as_in_r(by_class[None], {label: by_class[label] for label in R["classes"]})


@pytest.mark.long
def test_a_grid_gives_the_same_as_exact_values(site):
    frame = triage(1, 51_000)
    monitored(site, frame, reference=None).run()
    exact = measure(frame.died, frame[COLUMNS], kind="multiclass", exact=True)
    in_memory = measure(frame.died, frame[COLUMNS], kind="multiclass")
    for panel in (in_memory, site.store.history("all")[0].panel):
        for name, estimate in exact.metrics.items():
            assert panel.metrics[name].value == pytest.approx(estimate.value, abs=1e-3)


@pytest.mark.long
def test_one_fault_is_one_incident_and_its_recalibration_sums_to_one(any_site):
    frame = triage(14, shifts=[0, 0, 1.0])
    site = monitored(any_site, frame, recalibration=AUTO)
    assert "For the class" in site.command("run", "CONFIG", "--verbose").stdout
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.segment, incident.details["class"]) == ("drift", "all", "high")
    assert incident.evidence.observed > incident.evidence.predicted
    assert incident.closed
    assert "drift" in site.statuses("low / all")
    assert site.statuses()[-1] == "ok"

    live = Recalibration.from_json(site.command("recalibration", "export", "CONFIG").stdout)
    mapped = live.apply(frame[COLUMNS[::-1]])
    assert mapped.sum(axis=1) == pytest.approx(1)
    order = [LABELS.index(label) for label, _ in live.classes]
    truth = softmax(np.log(frame[COLUMNS].to_numpy()) + np.array([0, 0, 1]), axis=1)
    assert np.abs(mapped - truth[:, order]).mean() < 0.02
    sql = site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    with site.engine.connect() as connection:
        found = connection.exec_driver_sql(f"SELECT {sql} FROM scores ORDER BY id").all()
    assert np.array(found) == pytest.approx(mapped, rel=1e-9)


@pytest.mark.long
def test_overconfidence_gets_a_power_and_the_report_shows_it(site):
    frame = triage(14, 1500, power=0.55)
    monitored(site, frame, recalibration=AUTO, report="r.html", segments="site").run()
    assert [each.indicator for each in site.store.incidents() if each.segment == "all"] == ["slope"]
    live = site.store.active_map()
    assert live.steps[0].slope == pytest.approx(0.55, abs=0.06)
    last, rows = site.store.history("all")[-1], frame[-1500:]
    served = dict(zip(dict(live.classes), live.apply(rows).T, strict=True))
    exact = measure(rows.died, served, kind="multiclass")
    for label, panel in last.corrected.classes.items():
        own = exact.classes[label].metrics["citl"].value
        assert panel.metrics["citl"].value == pytest.approx(own, abs=0.02)
    # The flatter truth has lowered the AUC, which no recalibration restores.
    assert (last.verdict.status, last.verdict.evidence.indicator) == ("watch", "ranking")
    assert "The share of high" in (site.folder / "r.html").read_text()
    for words in ("status",), ("history", "--csv"), ("recalibration", "list"), ("validate",):
        assert site.command(*words, "CONFIG").exit_code == 0


@pytest.mark.long
def test_several_runs_end_as_one_run_does(site):
    frame = triage(14, shifts=[1.0, 0, 0], last=9)
    monitored(site, frame, recalibration={"propose": "manual"}).run()
    at_once = history(site.config), site.store.incidents()
    site.set(name="weekly")
    for number in (6, 8, 11, 14):
        site.run(as_of=week(number))
    assert json.dumps(history(site.config)) == json.dumps(at_once[0])
    (mine,), (theirs,) = site.store.incidents(), at_once[1]
    assert (mine.opened, mine.closed, mine.ending) == (theirs.opened, theirs.closed, theirs.ending)
    assert mine.closed


def test_a_class_too_rare_for_a_reference_is_still_judged(site):
    monitored(site, triage(base=(1, 1, -3.5), shifts=[0, 0, 1.8])).run()
    assert site.store.reference()["high / all"].events < 100
    (incident,) = site.store.incidents()
    assert incident.details["class"] == "high"


def test_bad_rows_get_their_cause_and_leave_every_class_the_same_rows(any_site):
    frame = triage(5, 500)
    frame.loc[[1, 2], "p_high"] = np.nan, 7
    frame.loc[3, COLUMNS] = 1e-300, 0, 1
    frame.loc[[4, 5], "died"] = " HIGH ", None
    frame.loc[500:539, "p_mid"] += 0.1
    frame.loc[1000:1039, "died"] = "critical"
    monitored(any_site, frame, reference=None).run()
    first, second, third, *_ = any_site.store.history("all")
    assert first.panel.left_out == {"no_score": 1, "bad_score": 1}
    assert {each.panel.rows for each in any_site.store.history()[:4]} == {497}
    assert "sum to 1" in second.verdict.reasons[0]
    assert "40 of 500 predictions have an outcome that is not a class" in third.verdict.reasons[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "binary"}, "set kind: multiclass"),
        ({"predictions": {"value": "p_low"}}, "give each class's column"),
        ({"predictions": {"value": {"a": "p"}}}, "from 2 to 20 classes"),
        ({"predictions": {"value": {"a": "p", "b": "P"}}}, "the same column"),
        ({"predictions": {"value": {"low": "p_low", "b": "p_hi"}}}, "no column 'p_hi'"),
        ({"predictions": {"weight": "w"}}, "predictions.weight does not apply"),
        ({"predictions": {"version": "v"}}, "predictions.version does not apply"),
        ({"predictions": {"scale": "logit"}}, "predictions.scale does not apply"),
        ({"outcomes": {"event": "low"}}, "outcomes.event does not apply"),
        ({"outcomes": {"missing": "no_event"}}, "outcomes.missing does not apply"),
        ({"decision_thresholds": [0.5]}, "decision_thresholds does not apply"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(site, settings, message):
    with pytest.raises(InputError, match=message):
        monitored(site, triage(1, 20), **settings).run()


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, {"recalibration": AUTO}])
def test_the_cause_is_looked_for_in_the_affected_class(site, settings):
    frame = triage(11, 1500).assign(ward=lambda f: np.where(f.id % 4, "old", "new"))
    frame["died"] = frame.died.where(frame.ward == "old", triage(11, 1500, shifts=[0, 2, 0]).died)
    monitored(site, frame.assign(age=frame.id % 77), features=["ward", "age"], **settings).run()
    details = site.store.incidents()[0].details
    assert (details["class"], details["cause"]["column"]) == ("mid", "ward")


def test_a_jump_in_the_scores_of_all_classes_is_one_shift(site):
    frame = triage(9, 1000)
    late = (frame.id > 8000) & (frame.site == "north")
    frame.loc[late, COLUMNS] = frame.loc[late, COLUMNS[::-1]].to_numpy()
    monitored(site, frame, until=None, segments="site", outcomes={"delay": "21 days"})
    site.run(as_of=week(9))
    assert [(each.kind, each.segment[-10:]) for each in site.store.incidents()] == [
        ("shift", "site=north")
    ]


@pytest.mark.long
def test_serving_a_recalibration_and_logging_its_scores_opens_nothing(site):
    frame = triage(15, shifts=[0, 0, 1.2])
    monitored(site, frame, until=None, recalibration={"logged": "corrected"}).run(as_of=week(12))
    site.command("recalibration", "approve", "CONFIG", "--from", week(12))
    live, late = site.store.active_map(), frame.id > 12 * 700
    frame.loc[late, [column for _, column in live.classes]] = live.apply(frame[late])
    site.write("scores", frame.drop(columns="died"))
    site.run(as_of=week(15))
    (incident,) = site.store.incidents()
    assert (incident.closed, site.statuses()[-1]) == (week(12), "ok")


@pytest.mark.long
def test_a_full_stop_in_the_name_of_a_class_splits_no_sentence(site):
    names = dict(zip(LABELS, ["Chicago", "Ft. Wayne", "St. Louis"], strict=True))
    frame = triage(10, shifts=[0, 0, 1.0]).replace({"died": names})
    site.load(frame)
    site.set(kind="multiclass", features=["site"], recalibration={"propose": "manual"})
    site.set(predictions={"value": {names[label]: f"p_{label}" for label in LABELS}})
    shown = " ".join(site.command("run", "CONFIG").stdout.split())
    (incident,) = site.store.incidents()
    assert incident.evidence.target == "St. Louis"
    assert incident.evidence.was_cause_searched
    for text in (shown, report_of(site).text, *site.store.status().assessment.reasons):
        assert text.count("St.") == text.count("St. Louis")
    assert "For the class St. Louis: in predictions made since" in shown


def test_the_stored_cells_grow_in_proportion_to_the_classes(site):
    sizes = []
    for count in (5, 20):
        random, frame = np.random.default_rng(count), stream(1, 2000)
        risks, labels = random.dirichlet([3] * count, len(frame)), [*map(str, range(count))]
        frame["died"] = (random.random(len(frame)) > risks.cumsum(axis=1).T).sum(0).astype(str)
        frame[[f"p_{label}" for label in labels]] = risks
        site.set(name=f"classes-{count}", predictions={"value": None})
        monitored(site, frame, labels, reference=None).run()
        sizes.append(site.stored("tallies").cells.map(len).sum() - sum(sizes))
    assert sizes[1] < 1.25 * 4 * sizes[0]


@pytest.mark.parametrize("rows", [100, 3000])
def test_the_series_of_all_classes_is_rebuilt_from_those_of_each_class(any_site, rows):
    frame = triage(1, rows)
    monitored(any_site, frame, reference=None, segments="site").run()
    north = frame[frame.site == "north"]
    for name, sample in (("all", frame), ("site=north", north)):
        exact = measure(sample.died, sample[COLUMNS], kind="multiclass", exact=True)
        (result,) = any_site.store.history(name)
        assert result.panel.tables["deciles"] == exact.tables["deciles"]
        assert result.panel.classes.keys() == exact.classes.keys()
        for label, panel in result.panel.classes.items():
            assert panel.tables["deciles"] == exact.classes[label].tables["deciles"]
        pooled = any_site.store.pooled((START, week(1)), name)
        assert pooled.rows == len(sample)
        assert pooled.metrics["brier"].value == pytest.approx(exact.metrics["brier"].value, 1e-3)
