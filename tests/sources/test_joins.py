"""Ids, repeated scores and repeated outcomes."""

from uuid import UUID

import pandas as pd
import pytest
import sqlalchemy as sa

from prefect_calibration.errors import InputError
from tests.site import stream
from tests.sources.reading import assert_holds, assert_reads_as, pairs, read, reasons, source_is

CLEAN = stream(2, 100)
LARGE = CLEAN.id + 2**60


def write(site, name, rows, columns, **types):
    frame = pd.DataFrame(rows, columns=columns.split())
    for column in {"at", "noted"} & set(frame) - set(types):
        frame[column] = pd.to_datetime(frame[column], format="ISO8601")
    site.write(name, frame, **types)


@pytest.mark.parametrize(
    ("scored", "observed"),
    [
        (LARGE, LARGE),
        (LARGE.astype(str), LARGE),
        (LARGE, LARGE.astype(str)),
        (CLEAN.id, CLEAN.id.map("{:06} ".format)),
        (CLEAN.id, CLEAN.id.astype(float)),
        (CLEAN.id.astype(float).astype(str), CLEAN.id),
    ],
    ids=["large", "text-integer", "integer-text", "zero-padded", "float", "float-text"],
)
def test_ids_of_different_types(db, scored, observed):
    db.write("scores", CLEAN.assign(id=scored))
    db.write("results", CLEAN.assign(id=observed)[::-1])
    assert_reads_as(db, CLEAN)


def test_uuids_beside_text(db):
    ids = [UUID(int=i * 0xABCDEF) for i in CLEAN.id]
    if source_is(db, "sqlite"):
        db.write("scores", CLEAN.assign(id=[str(i).upper() for i in ids]))
    else:
        db.write("scores", CLEAN.assign(id=ids), id=sa.UUID)
    db.write("results", CLEAN.assign(id=[str(i).upper() for i in ids]))
    assert_reads_as(db, CLEAN)


def test_large_ids_in_a_float_column_are_refused(db):
    db.write("scores", CLEAN.assign(id=LARGE))
    db.write("results", CLEAN.assign(id=LARGE.astype(float)))
    with pytest.raises(InputError, match=r"outcomes.id.*floating-point.*2\^53"):
        read(db)


@pytest.mark.parametrize("missing", ["unknown", "no_event"])
def test_ids_that_never_match_are_named(db, missing):
    frame = stream(2, 300)
    db.write("scores", frame)
    db.write("results", frame.assign(id=frame.id.map("{}-E".format)))
    db.set(outcomes={"missing": missing})
    assert "ids of both tables match" in reasons(db)


def test_composite_ids_with_other_names(db):
    # Joined as one text, (1, 11) and (11, 1) would be the same.
    frame = CLEAN.assign(a=CLEAN.id // 15, b=CLEAN.id % 15)
    db.write("scores", frame)
    db.write("results", pd.DataFrame({"x": frame.a.astype(str), "y": frame.b, "died": frame.died}))
    db.set(predictions={"id": ["a", "b"]}, outcomes={"id": ["x", "y"]})
    assert_reads_as(db, CLEAN)


def test_the_day_as_part_of_the_id(db):
    frame = CLEAN.assign(at=CLEAN["at"].dt.date)
    frame["id"] = frame.groupby("at").cumcount()
    db.write("scores", frame, at=sa.Date)
    db.write("results", frame.assign(at=frame["at"].astype(str)))
    db.set(predictions={"id": ["id", "at"]})
    assert_reads_as(db, CLEAN)


def test_rows_without_an_id_are_bad_data(db):
    db.load(CLEAN.assign(id=CLEAN.id.where(CLEAN.id > 2).astype("Int64")))
    first = read(db)[0].row_counts
    assert (first.usable, first.no_id, first.repeated) == (98, 2, 0)
    assert "predictions.id: 2 of 100" in reasons(db)


def test_outcome_rows_that_agree_count_once(db):
    db.load(CLEAN)
    db.write("results", pd.concat([CLEAN, CLEAN, CLEAN.assign(died=None)]), died=sa.Integer)
    assert_reads_as(db, CLEAN)


def test_outcome_rows_that_disagree(db):
    write(db, "scores", [(i, "2024-01-02", i / 10) for i in (1, 2, 3, 4)], "id at risk")
    rows = [
        *[(1, 1, "2024-01-03"), (1, 0, "2024-01-04")],
        *[(2, 1, "2024-01-04"), (2, 0, "2024-01-03"), (2, 0, None)],
        *[(3, 1, "2024-01-03"), (3, 0, "2024-01-03")],
        *[(4, 1, "2024-01-03"), (4, None, "2024-01-09")],
    ]
    write(db, "results", rows, "id died noted")
    assert pairs(read(db)) == [(0.4, 1)]
    assert "3 of 4 predictions have outcome rows that disagree" in reasons(db)
    db.set(outcomes={"time": "noted"})
    assert pairs(read(db)) == [(0.1, 0), (0.2, 1), (0.4, 1)]
    assert "1 of 4 predictions have outcome rows that disagree, with the same time" in reasons(db)


ENCOUNTER = [
    (1, "2024-01-06 08:00", 0.2),
    (1, "2024-01-07 08:00", 0.4),
    (1, "2024-01-08 08:00", 0.9),
    (1, "2024-01-09 08:00", 0.3),
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("repeats", "within", "expected"),
    [
        ("first", None, [(0.2, 1)]),
        ("last", None, [(0.4, 1)]),
        ("highest", None, [(0.4, 1)]),
        ("all", None, [(0.2, 1), (0.4, 1)]),
        ("highest", "1 day", [(0.4, 1)]),
        ("all", "1 day", [(0.2, 0), (0.4, 1)]),
        ("all", "28 hours", [(0.2, 1), (0.4, 1)]),
    ],
)
def test_four_scores_with_the_event_after_the_second(db, repeats, within, expected):
    write(db, "scores", ENCOUNTER, "id at risk")
    write(db, "results", [(1, 1, "2024-01-07 12:00")], "id died noted")
    db.set(predictions={"repeats": repeats})
    db.set(outcomes={"time": "noted", "within": within, "delay": "2 days"})
    # Each window is read alone, and must still know of the scores in the other.
    second = read(db, start=pd.Timestamp("2024-01-08").date())
    assert pairs(read(db, weeks=1) + second) == expected


def test_a_score_at_the_moment_of_the_event_counts_and_a_later_one_does_not(db):
    scores = [(1, "2024-01-02 08:00:00", 0.2), (1, "2024-01-02 08:00:01", 0.9)]
    write(db, "scores", scores, "id at risk")
    write(db, "results", [(1, 1, "2024-01-02 08:00:00")], "id died noted")
    db.set(predictions={"repeats": "all"})
    db.set(outcomes={"time": "noted", "within": "1 day", "delay": "1 day"})
    assert pairs(read(db)) == [(0.2, 1)]


def test_repeated_scores_are_bad_data_until_repeats_is_set(db):
    write(db, "scores", ENCOUNTER, "id at risk")
    write(db, "results", [(1, 1)], "id died")
    assert [reading.row_counts.repeated for reading in read(db)] == [1, 2]
    assert "set repeats to first, last, highest or all" in reasons(db)


@pytest.mark.parametrize("holds", [sa.Date, sa.Text])
def test_an_event_known_by_its_date_counts_for_that_days_scores(db, holds):
    write(db, "scores", ENCOUNTER, "id at risk")
    day = pd.Timestamp("2024-01-07").date()
    write(db, "results", [(1, day if holds is sa.Date else str(day))], "id noted", noted=holds)
    db.set(predictions={"repeats": "all"}, outcomes={"missing": "no_event", "value": None})
    db.set(outcomes={"time": "noted", "within": "1 day", "delay": "1 day"})
    assert pairs(read(db)) == [(0.2, 1), (0.4, 1)]


def test_placeholder_times_neither_come_first_nor_hide_an_event(db):
    scores = [(1, "1900-01-01", 0.5), (1, None, 0.6), (1, "2024-01-02", 0.1)]
    write(db, "scores", [*scores, (2, "2024-01-02", 0.2), (3, "2024-01-02", 0.3)], "id at risk")
    write(db, "results", [(1, 0, None), (2, 1, "1900-01-01"), (3, 1, None)], "id died noted")
    db.set(predictions={"repeats": "first"})
    db.set(outcomes={"time": "noted", "within": "1 day", "delay": "1 day"})
    assert pairs(read(db)) == [(0.1, 0)]
    assert "2 of 3 predictions have an event without a readable time" in reasons(db)


@pytest.mark.parametrize("repeats", ["first", "last", "highest", "all"])
def test_random_encounters_equal_pandas(db, repeats):
    scores = stream(2, 150, seed=3).assign(id=lambda frame: frame.id * 7919 % 90)
    events = stream(2, 30, seed=4).assign(id=lambda frame: frame.id % 45 * 2)
    events = events[["id", "at"]].rename(columns={"at": "noted"})
    db.write("scores", scores)
    db.write("results", events)
    db.set(predictions={"repeats": repeats}, outcomes={"missing": "no_event", "value": None})
    db.set(outcomes={"time": "noted", "within": "3 days", "delay": "3 days"}, segments=["site"])
    db.set(outcomes={"recurrent": False})
    waited = scores.id.map(events.groupby("id").noted.min()) - scores["at"]
    kept = scores.assign(died=waited <= pd.Timedelta(days=3))[~(waited < pd.Timedelta(0))]
    if repeats != "all":
        kept = kept.sort_values("risk" if repeats == "highest" else "at")
        kept = kept.drop_duplicates("id", keep="first" if repeats == "first" else "last")
    readings = read(db)
    assert_holds(readings, kept)
    late = (waited < pd.Timedelta(0)).sum()
    assert sum(each.row_counts.after_event for each in readings) == late
    assert sum(each.row_counts.predictions for each in readings) == len(kept) + late
