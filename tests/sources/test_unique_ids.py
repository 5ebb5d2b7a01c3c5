"""Tables without keys are joined as if they had them, but only while no id repeats."""

import pytest

from prefect_calibration.core.windows import windows_between
from prefect_calibration.sources.source import Source
from tests.site import START, stream, week
from tests.sources.reading import assert_holds, source_is

CLEAN = stream(2, 100)


def test_only_a_table_that_repeats_no_id_counts_as_keyed(db):
    db.load(CLEAN)
    db.sql("INSERT INTO results SELECT * FROM results WHERE id = 7")
    db.sql("INSERT INTO scores (risk) VALUES (0.1), (0.2)")
    shortcut = Source(db.monitor).check_unique_ids()
    if source_is(db, "mariadb"):
        assert shortcut is None
    else:
        assert (shortcut.predictions.ids_are_unique, shortcut.outcomes.ids_are_unique) == (
            True,
            False,
        )


@pytest.mark.parametrize("table", ["scores", "results"])
def test_rows_loaded_twice_during_a_run_are_not_counted_twice(site, table):
    site.load(CLEAN)
    site.set(predictions={"repeats": "first"})
    source = Source(site.monitor)
    (batch,) = source.batches(list(windows_between(START, week(2), "week")))
    shortcut = source.check_unique_ids()
    assert shortcut
    site.sql(f"INSERT INTO {table} SELECT * FROM {table} WHERE id < 50")
    assert_holds(source.read(batch, shortcut), CLEAN)


def test_an_everyday_run_does_not_look_at_whole_tables(site, monkeypatch):
    site.load(stream(30, 100))
    looks = []
    monkeypatch.setattr(Source, "check_unique_ids", lambda source: looks.append(source))
    monkeypatch.setattr("prefect_calibration.engine.plan.COMPLETE_ROW_BUDGET", 100)
    site.set(reference={"from": START, "before": week(10)})
    site.run(as_of=week(29))
    site.run()
    assert len(looks) == 1
