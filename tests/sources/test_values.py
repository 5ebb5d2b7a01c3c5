"""Scores, outcomes and segments as teams keep them."""

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from scipy.special import logit

from prefect_calibration.core.series import OVERALL
from prefect_calibration.errors import InputError
from prefect_calibration.families import FAMILIES
from tests.site import stream
from tests.sources.reading import assert_holds, assert_reads_as, read, reasons, source_is

CLEAN = stream(2, 100)


def labelled(no, yes):
    """The outcomes, with each list of spellings used in turn."""
    return [
        (yes if died else no)[i % len(yes if died else no)] for i, died in enumerate(CLEAN.died)
    ]


def load(site, **changes):
    site.load(CLEAN.assign(**changes))


@pytest.mark.parametrize(
    ("no", "yes", "holds"),
    [
        ([0], [1], sa.SmallInteger),
        ([0.0], [1.0], sa.Double),
        ([0], [1], sa.Numeric(3, 2)),
        ([False], [True], sa.Boolean),
        (["no ", "No", "FALSE", "0", "f", "N\r", "0.00"], ["Yes", " TRUE", "1.0", "y\t"], sa.Text),
        (["N"], ["Y"], sa.CHAR(5)),
        (["no"], ["yes"], sa.Enum("no", "yes", name="answer")),
    ],
    ids=["integer", "float", "numeric", "boolean", "text", "padded", "enum"],
)
def test_outcomes_of_any_type(db, no, yes, holds):
    load(db)
    db.write("results", CLEAN[["id"]].assign(died=labelled(no, yes)), died=holds)
    assert_reads_as(db, CLEAN)


@pytest.mark.parametrize(
    ("no", "yes", "event"),
    [([1], [2], 2), ([2.0], [1.0], 1), (["alive", "Alive "], ["died", "DIED"], "Died")],
)
def test_other_labels_need_the_event(db, no, yes, event):
    load(db, died=labelled(no, yes))
    assert "set outcomes.event" in reasons(db)
    db.set(outcomes={"event": event})
    assert_reads_as(db, CLEAN)
    assert not reasons(db)


def test_a_third_label_and_a_misspelt_event_are_bad_data(db):
    db.set(outcomes={"event": "died"})
    load(db, died=[*labelled(["alive"], ["died"])[:-2], "moved", "Moved"])
    assert "2 of 100 predictions have an outcome that is not 'died' or the one" in reasons(db)
    assert not reasons(db, weeks=1)
    db.set(outcomes={"event": "dead"})
    assert "not 'dead' or the one other label. Check the spelling" in reasons(db, weeks=1)


def test_accented_capitals_do_not_make_another_label(db):
    load(db, died=labelled(["guéri", "GUÉRI\t"], ["décédé", "DÉCÉDÉ"]))
    db.set(outcomes={"event": "Décédé"})
    assert_reads_as(db, CLEAN)


@pytest.mark.parametrize("stray", ["unknown", "Unknown", " unknown"])
def test_a_third_label_in_an_ids_second_row_is_found_however_it_is_written(db, stray):
    load(db)
    results = CLEAN[["id"]].assign(died=labelled(["alive"], ["died"]))
    db.write(
        "results", pd.concat([results, results[results.died == "alive"][:3].assign(died=stray)])
    )
    db.set(outcomes={"event": "died"})
    assert read(db)[0].row_counts.bad_outcome == 3


@pytest.mark.parametrize("gap", [None, "", " ", "NaN", "NA", "#N/A", "\\N"])
def test_missing_outcomes_are_counted_and_left_out(db, gap):
    is_known = CLEAN.index % 10 > 0
    load(db, died=(CLEAN.died if gap is None else CLEAN.died.astype(str)).where(is_known, gap))
    readings = read(db)
    assert_holds(readings, CLEAN[is_known])
    assert [(r.row_counts.usable, r.row_counts.no_outcome) for r in readings] == [(90, 10)] * 2


@pytest.mark.parametrize("value", ["died", None])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_table_of_events_alone(db, value, is_keyed):
    load(db)
    db.write("results", CLEAN.query("died == 1")[["id", "died"]])
    if is_keyed:
        db.sql("CREATE UNIQUE INDEX results_id ON results (id)")
    assert "set missing: no_event" in reasons(db)
    db.set(outcomes={"missing": "no_event", "value": value})
    assert_reads_as(db, CLEAN)


def test_the_outcome_beside_the_prediction(db):
    db.write("scores", CLEAN)
    db.set(outcomes={"table": None}, predictions={"id": None})
    assert_reads_as(db, CLEAN)


def test_scores_on_another_scale(db):
    for scale, risk in (("percent", CLEAN.risk * 100), ("logit", logit(CLEAN.risk))):
        load(db, risk=risk)
        db.set(predictions={"scale": None})
        assert "set predictions.scale" in reasons(db)
        db.set(predictions={"scale": scale})
        assert_reads_as(db, CLEAN)


def test_the_scale_is_not_guessed_from_small_percentages(db):
    load(db)
    db.set(predictions={"scale": "percent"})
    assert_reads_as(db, CLEAN.assign(risk=CLEAN.risk / 100))


@pytest.mark.parametrize("holds", ["number", "text"])
def test_impossible_scores_are_bad_data(db, holds):
    bad = ["-1", "999", "NaN", "Infinity", "-inf", "0,5", "0.5x", "1e999"]
    if holds == "number":
        special = {"postgresql": ["'NaN'", "'Infinity'"], "sqlite": ["9e999", "'n/a'"]}
        bad = ["-1", "999", "1e300", *special.get(db.engine.name, [])]
    load(db, risk=CLEAN.risk.astype(str) if holds == "text" else CLEAN.risk)
    for i, value in enumerate([*(repr(b) if holds == "text" else b for b in bad), "NULL"], 1):
        db.sql(f"UPDATE scores SET risk = {value} WHERE id = {i}")
    readings = read(db)
    assert (readings[0].row_counts.bad_score, readings[0].row_counts.no_score) == (len(bad), 1)
    assert_holds(readings, CLEAN[len(bad) + 1 :])
    assert f"{len(bad)} of 100 predictions have a score that is not a probability" in reasons(db)


@pytest.mark.parametrize(
    "holds", [sa.Numeric(6, 5), sa.Float(24), sa.Text], ids=["numeric", "float4", "text"]
)
def test_scores_of_any_type_also_on_a_threshold(db, holds):
    frame = CLEAN.assign(risk=np.resize([0.1, 0.7, 0.35, 0.69999, 0, 1], 200))
    load(db)
    kept = frame.assign(risk=frame.risk.map(" {:e}".format)) if holds is sa.Text else frame
    db.write("scores", kept, risk=holds)
    assert_reads_as(db, frame)
    panel = FAMILIES["binary"].panel(read(db)[0].tallies[OVERALL], [0.35, 0.7])
    flagged = [(frame.risk[:100] >= threshold).sum() for threshold in (0.35, 0.7)]
    assert panel.tables["thresholds"]["flagged"] == flagged


def test_float4_keeps_all_its_digits(db):
    risk = np.random.default_rng(0).uniform(0.1, 0.2, 200).astype("float32").astype(float)
    load(db)
    db.write("scores", CLEAN.assign(risk=risk), risk=sa.Float(24))
    found = np.sort(read(db)[0].tallies[OVERALL].prediction)
    assert found == pytest.approx(np.sort(risk[:100]), rel=1e-7)


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_numbers_too_small_to_square(db, kind):
    frame = CLEAN.assign(risk=np.resize([1e-200, 0.5, -0.0], 200), dose=1e-300)
    db.load(frame)
    db.set(kind=kind, features=["dose"])
    first = read(db)[0]
    assert first.row_counts.usable == 100
    assert first.tallies[OVERALL].rows @ first.tallies[OVERALL].prediction == pytest.approx(16.5)


def test_regression_values_as_text(db):
    frame = CLEAN.assign(risk=CLEAN.risk * 900 - 50, died=CLEAN.id * 1.5 - 20)
    db.load(frame.assign(died=["high", "", *frame.died.astype(str)[2:]]))
    db.set(kind="regression")
    readings = read(db)
    assert_holds(readings, frame[2:])
    assert (readings[0].row_counts.bad_outcome, readings[0].row_counts.no_outcome) == (1, 1)


def test_sqlite_columns_of_mixed_types(site):
    site.sql("CREATE TABLE scores (id, at, risk, age)")
    site.sql("CREATE TABLE results (id PRIMARY KEY, died)")
    frame = stream(2, 700)
    with site.engine.begin() as connection:
        for i, at, risk, died, _ in frame.itertuples(index=False):
            age = "" if i % 7 == 0 else i % 90
            scored = (str(i) if i > 1100 else i, str(at), [risk, str(risk)][i % 2], age)
            connection.exec_driver_sql("INSERT INTO scores VALUES (?, ?, ?, ?)", scored)
            outcome = [died, float(died), ["no", "yes"][died]][i % 3]
            observed = (str(i) if i > 1200 else i, outcome)
            connection.exec_driver_sql("INSERT INTO results VALUES (?, ?)", observed)
    site.set(features=["age"])
    assert_reads_as(site, frame)
    (age,) = read(site)[0].features["sums"]
    assert (age["level"], age["top"][0] + age["rest"][0]) == (None, 600)


def test_segments_that_are_null_all_or_alike(db):
    values = [None, "all", "a", "b", "ä", "it's 100%"]
    frame = CLEAN.assign(site=np.resize(np.array(values, dtype=object), 200))
    db.load(frame.assign(site=frame.site.mask((frame.site == "a") & (frame.id % 30 == 2), "A")))
    db.set(segments=["site"])
    readings = read(db)
    assert len(readings[0].tallies) == len(values) + 1
    assert_holds(readings, frame)
    assert_holds(readings, frame[frame.site.isna()], "site=(missing)")
    for value in values[1:]:
        assert_holds(readings, frame[frame.site == value], f"site={value}")


def test_several_segment_columns_each_on_its_own(db):
    frame = CLEAN.assign(ward=CLEAN.id % 3, band=np.where(CLEAN.risk > 0.2, "high", "low"))
    db.load(frame.assign(died=frame.died.where(frame.id != 3)))
    db.set(segments=["site", "ward", "band"], features=["ward"])
    readings, known = read(db), frame[frame.id != 3]
    assert_holds(readings, known)
    for column in ("site", "ward", "band"):
        for value, rows in known.groupby(column):
            assert_holds(readings, rows, f"{column}={value}")
    assert readings[0].row_counts.segments["ward=0"] == [33, 1]


def test_whole_numbers_name_the_same_segment_in_any_type(db):
    ward = pd.Series(np.resize([1, 20, None], 200), dtype=float)
    db.set(segments=["ward"])
    for holds in (sa.Integer, sa.Double):
        load(db)
        db.write("scores", CLEAN.assign(ward=ward), ward=holds)
        names = {series.name for series in read(db)[0].tallies}
        assert names == {"all", "ward=1", "ward=20", "ward=(missing)"}


def test_a_segment_with_50_000_values_is_refused(db):
    db.load(stream(1, 224))
    text = "a.id * 1000 + b.id" if source_is(db, "sqlite") else "concat(a.id, '-', b.id)"
    query = f"SELECT a.id, a.at, a.risk, {text} AS code FROM scores a CROSS JOIN scores b"
    db.set(predictions={"table": None, "query": query}, segments=["code"])
    with pytest.raises(InputError, match=r"segments: 'code' has more than 200 values"):
        read(db)
