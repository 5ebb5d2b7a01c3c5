"""The store's tables, on each supported database."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from prefect_calibration import Store
from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.window_data import RowCounts, WindowData
from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.errors import InputError
from prefect_calibration.families import FAMILIES
from prefect_calibration.storage import tables
from prefect_calibration.storage.database import Database
from tests.site import START, stream, week


def created(site):
    database = Database.for_monitor(site.monitor)
    database.register_monitor(site.monitor)
    return database


def contents(database):
    found = sa.MetaData()
    with database.connector.connect() as connection:
        found.reflect(connection)
        return {name: connection.execute(t.select()).all() for name, t in found.tables.items()}


def test_the_migration_makes_the_declared_tables_beside_the_users_own(any_site):
    database = Database.for_monitor(any_site.monitor)
    theirs = ["alembic_version", "metrics", "runs"]
    with database.connector.engine.begin() as connection:
        for name in theirs:
            connection.exec_driver_sql(f"CREATE TABLE {name} (version_num VARCHAR(32))")
            connection.exec_driver_sql(f"INSERT INTO {name} VALUES ('theirs')")
    database.register_monitor(any_site.monitor)
    with database.connector.connect() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        changes = compare_metadata(
            MigrationContext.configure(connection, opts=options), tables.metadata
        )
        for table in tables.metadata.sorted_tables:
            key = sa.inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()
    assert sorted((change, table.name) for change, table in changes) == [
        ("remove_table", name) for name in theirs
    ]
    others = {k: rows for k, rows in contents(database).items() if not k.startswith("calibration_")}
    assert others == {name: [("theirs",)] for name in theirs}

    with database.connector.engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {tables.VERSION_TABLE} SET version_num = '0999'")
    before = contents(database)
    for attempt in (any_site.run, lambda: Store(any_site.monitor)):
        with pytest.raises(InputError, match=r"format 0999, which is newer.*Upgrade"):
            attempt()
    assert contents(database) == before


def test_a_file_that_is_no_database_is_refused_untouched(site):
    (site.folder / "store.db").write_text("notes " * 200)
    with pytest.raises(InputError, match=r"store: .*not a database"):
        created(site)
    assert (site.folder / "store.db").read_text() == "notes " * 200


def test_a_missing_folder_is_named(site):
    site.set(store="sqlite:///nowhere/store.db")
    with pytest.raises(InputError, match="store: there is no folder"):
        Store(site.monitor)


SEGMENTS = ["all", "site=a", "site=A", "site=ä", "site=🏥 '%s", "site=" + "é" * 195]
SERIES = [OVERALL, *(Series(name, "site") for name in SEGMENTS[1:])]


def reading(events):
    tally = Tally.of([1 / 3, 0.7], [events, 3e9], rows=[9, 4e9], day=START.toordinal())
    counts = RowCounts(usable=4 * 10**9 + 9, segments={name: [9, 0] for name in SEGMENTS[1:]})
    return WindowData(Window(START, week(1)), counts, dict.fromkeys(SERIES, tally))


def change(readings, item):
    return readings.find_changes([item], date.max).get(item.window)


def add(site, item):
    monitor, tally = site.monitor, item.tallies[OVERALL]
    panel = FAMILIES["binary"].panel(tally, [0.5])
    with created(site).writing(monitor) as stored:
        stored.windows.add_revisions(
            [(change(stored.windows, item), dict.fromkeys(SERIES, (tally, panel)))]
        )
    return panel


def test_revisions_come_back_as_they_were_stored(any_site):
    any_site.set(segments=["site"])
    monitor, database = any_site.monitor, created(any_site)
    add(any_site, reading(2))
    panel = add(any_site, reading(3))
    with pytest.raises(ZeroDivisionError), database.writing(monitor) as stored:
        assert stored.windows.add_revisions([(change(stored.windows, reading(4)), {})])
        raise ZeroDivisionError
    any_site.set(name="MORTALITY")
    add(any_site, reading(5))

    with database.reading(monitor) as transaction:
        stored = transaction.windows
        revised, same = (change(stored, reading(events)) for events in (2, 3))
        assert (revised.revision, revised.series, same) == (2, SERIES, None)
        assert {k: w.revision for k, w in stored.by_start().items()} == {date(2024, 1, 1): 2}
        panels = stored.panels(ALL_TIME)
        assert sorted(panels) == sorted(SEGMENTS)
        assert panels["site=A"][START].to_dict() == panel.to_dict()
        tally = stored.tallies(ALL_TIME, Series.of("site", "ä"))[START]
    assert np.array_equal([tally.prediction, tally.total], [[1 / 3, 0.7], [3, 3e9]])
    citl = any_site.stored("metrics").query("metric == 'citl' and monitor == 'mortality'")
    assert len(citl) == 2 * len(SEGMENTS)
    assert set(citl[citl.is_current == 1].value) == {panel.metrics["citl"].value}


def test_a_tally_keeps_its_further_columns_by_name(site):
    item = reading(2)
    sums = {"waiting": np.array([4.0, 1.0]), "people": np.array([3.0, 5.0])}
    tally = replace(item.tallies[OVERALL], sums=sums)
    add(site, replace(item, tallies=dict.fromkeys(SERIES, tally)))
    with site.store.open() as stored:
        found = stored.windows.tallies(ALL_TIME, OVERALL)[START]
    whole = Tally.sum([found, Tally.of([0.5], [1], rows=2, day=START.toordinal())]).merged()
    assert (whole.column("waiting"), whole.people, whole.rows) == (5, 10, 4e9 + 11)


def test_windows_are_unbroken_only_up_to_the_first_gap(site):
    for number in (0, 1, 3):
        add(site, replace(reading(2), window=Window(week(number), week(number + 1))))
    with site.store.open() as stored:
        found = stored.windows.consecutive(Window(START, week(99)))
    assert [item.window.start for item in found] == [week(0), week(1)]


def test_a_reader_sees_the_store_as_it_stood_at_one_moment(any_site):
    with ThreadPoolExecutor() as pool, created(any_site).reading(any_site.monitor) as stored:
        assert not stored.windows.by_start()
        writer = pool.submit(add, any_site, reading(2))
        # SQLite may make the writer wait for the reader.
        wait([writer], 0.5)
        assert not stored.windows.by_start()
    writer.result()


def test_a_store_made_before_the_first_run_sees_it(any_site):
    any_site.load(stream(5))
    store = any_site.store
    assert (store.history(), store.status().last_run) == ([], None)
    any_site.run()
    assert (len(store.history()), store.status().last_run.state) == (5, "completed")
