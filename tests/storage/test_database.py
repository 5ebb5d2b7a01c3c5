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
from prefect_calibration.errors import InputError
from prefect_calibration.readings import Profile, Reading
from prefect_calibration.stats.compute import compute_panel
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage import tables
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.readings import EVERY_DAY, Readings
from prefect_calibration.windows import Window
from tests.site import START, week


def created(site):
    database = Database(site.monitor)
    database.bring_up_to_date()
    return database


def contents(database):
    found = sa.MetaData()
    with database.reading() as connection:
        found.reflect(connection)
        return {name: connection.execute(t.select()).all() for name, t in found.tables.items()}


def test_the_migration_makes_the_declared_tables_beside_the_users_own(any_site):
    database = Database(any_site.monitor)
    theirs = ["alembic_version", "metrics", "runs"]
    with database.engine.begin() as connection:
        for name in theirs:
            connection.exec_driver_sql(f"CREATE TABLE {name} (version_num VARCHAR(32))")
            connection.exec_driver_sql(f"INSERT INTO {name} VALUES ('theirs')")
    database.bring_up_to_date()
    with database.reading() as connection:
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

    with database.writing() as connection:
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


def reading(events):
    tally = Tally.of([1 / 3, 0.7], [events, 3e9], rows=[9, 4e9], day=START.toordinal())
    profile = Profile(usable=4 * 10**9 + 9, segments={name: [9, 0] for name in SEGMENTS[1:]})
    return Reading(Window(START, week(1)), profile, dict.fromkeys(SEGMENTS, tally))


def add(database, item):
    panel = compute_panel(item.tallies["all"], KINDS["binary"], thresholds=[0.5])
    with database.writing() as connection:
        Readings(connection, database.monitor).add(item, dict.fromkeys(SEGMENTS, panel))
    return panel


def test_revisions_come_back_as_they_were_stored(any_site):
    database = created(any_site)
    add(database, reading(2))
    panel = add(database, reading(3))
    with pytest.raises(ZeroDivisionError), database.writing() as connection:
        Readings(connection, database.monitor).add(reading(4), {})
        raise ZeroDivisionError
    any_site.set(name="MORTALITY")
    add(created(any_site), reading(5))

    with database.reading() as connection:
        stored = Readings(connection, database.monitor)
        assert [stored.holds(reading(events)) for events in (2, 3)] == [False, True]
        assert {k: w.revision for k, w in stored.windows().items()} == {date(2024, 1, 1): 2}
        panels = stored.panels(EVERY_DAY)
        assert sorted(panels) == sorted(SEGMENTS)
        assert panels["site=A"][START].to_dict() == panel.to_dict()
        tally = stored.tallies(EVERY_DAY, "site=ä")[START]
    assert np.array_equal([tally.prediction, tally.total], [[1 / 3, 0.7], [3, 3e9]])
    citl = any_site.stored("metrics").query("metric == 'citl' and monitor == 'mortality'")
    assert len(citl) == 2 * len(SEGMENTS)
    assert set(citl[citl.is_current == 1].value) == {panel.metrics["citl"].value}


def test_windows_are_unbroken_only_up_to_the_first_gap(site):
    database = created(site)
    for number in (0, 1, 3):
        add(database, replace(reading(2), window=Window(week(number), week(number + 1))))
    with database.reading() as connection:
        found = Readings(connection, database.monitor).unbroken(START)
    assert [item.window.start for item in found] == [week(0), week(1)]


def test_a_reader_sees_the_store_as_it_stood_at_one_moment(any_site):
    database = created(any_site)
    with ThreadPoolExecutor() as pool, database.reading() as connection:
        stored = Readings(connection, database.monitor)
        assert not stored.windows()
        writer = pool.submit(add, database, reading(2))
        # SQLite may make the writer wait for the reader.
        wait([writer], 0.5)
        assert not stored.windows()
    writer.result()
