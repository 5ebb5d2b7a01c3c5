"""A user's site in miniature: tables, a monitor on them, and runs of the engine."""

import os
import zlib
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
import yaml

from prefect_calibration import Monitor, Store
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import run_monitor
from prefect_calibration.storage.tables import metadata

START = date(2024, 1, 1)
REFERENCE_WEEKS = 4


def needs(thing, reason):
    """Skip without a server or program, except in CI, where that is a failure."""
    if not thing:
        (pytest.fail if os.environ.get("CALIBRATION_TEST_NO_SKIPS") else pytest.skip)(reason)


def week(number):
    """The Monday of a week, counted from 0."""
    return START + timedelta(weeks=number)


def stream(weeks=8, rows=400, *, truth=lambda logit, week: logit, seed=0):
    """`rows` patients a week, with columns id, at, risk, died and site."""
    random = np.random.default_rng(seed)
    size = weeks * rows
    number = np.repeat(np.arange(weeks), rows)
    risk = np.round(1 / (1 + np.exp(-random.normal(-1.8, 1.1, size))), 5)
    chance = 1 / (1 + np.exp(-truth(np.log(risk / (1 - risk)), number)))
    seconds = (number * 7 * 86_400) + random.integers(7 * 86_400, size=size)
    return pd.DataFrame(
        {
            "id": np.arange(size) + 1,
            "at": pd.Timestamp(START) + pd.to_timedelta(seconds, unit="s"),
            "risk": risk,
            "died": (random.random(size) < chance).astype(int),
            "site": random.choice(["north", "south"], size),
        }
    )


def shift(size, first, last=10_000):
    """A `truth` for `stream`: the logit moves by `size` in the weeks `first` to `last`."""
    return lambda logit, week: logit + size * ((week >= first) & (week <= last))


def history(config):
    """Every stored result of a monitor, in a form that can be compared."""
    return [result.to_dict(tables=True) for result in Store(config).history()]


def run(monitor, as_of=None, since=None, alerts=True):
    """A whole run, as the command makes it with no Prefect server."""
    monitor = monitor if isinstance(monitor, Monitor) else Monitor.from_file(monitor)
    with Job(monitor, alerts=alerts) as job:
        return run_monitor(job, as_of, since)


def created(monitor):
    """A job whose store exists."""
    job = Job(monitor)
    job.database.register_monitor(monitor)
    with job.writing() as stored:
        stored.runs.record_settings()
    return job


def _insert(frame, connection, names, rows):
    """Straight through the driver, which is several times as quick as SQLAlchemy's insert."""
    dialect, cursor = connection.dialect, connection.connection.cursor()
    writers = [each.type.dialect_impl(dialect).bind_processor(dialect) for each in frame.table.c]
    columns = zip(writers, zip(*rows, strict=True), strict=True)
    rows = zip(*(map(write, own) if write else own for write, own in columns), strict=True)
    table = dialect.identifier_preparer.format_table(frame.table)
    if dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", rows)
        return
    with cursor.copy(f"COPY {table} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


class Site:
    def __init__(self, folder, source, store):
        self.folder = folder
        self.engine = sa.create_engine(source, poolclass=sa.NullPool)
        self.settings = {
            "name": "mortality",
            "source": source,
            "store": store,
            "predictions": {"table": "scores", "id": "id", "time": "at", "value": "risk"},
            "outcomes": {"table": "results", "value": "died", "delay": "0 days"},
            "reference": {"from": START, "before": week(REFERENCE_WEEKS)},
        }

    def write(self, name, frame, **types):
        quick = _insert if self.engine.driver in ("pysqlite", "psycopg") and not types else None
        frame.to_sql(name, self.engine, index=False, if_exists="replace", dtype=types, method=quick)

    def load(self, frame):
        """A `stream` as the two tables of the default settings, which then end where it does."""
        self.write("scores", frame.drop(columns="died"))
        self.write("results", frame[["id", "died"]])
        last = pd.Timestamp(frame["at"].max()).date()
        self.settings["until"] = last + timedelta(days=7 - last.weekday())

    def sql(self, statement):
        with self.engine.begin() as connection:
            connection.exec_driver_sql(statement)

    def set(self, **settings):
        """Change settings. A section's keys are merged, and None removes a key."""
        for key, value in settings.items():
            if isinstance(value, dict) and key != "reference":
                merged = {**self.settings.get(key, {}), **value}
                value = {name: item for name, item in merged.items() if item is not None}
            self.settings[key] = value
        self.settings = {key: value for key, value in self.settings.items() if value is not None}

    @property
    def config(self):
        """The monitor's file, written afresh."""
        path = self.folder / f"{self.settings['name']}.yml"
        path.write_text(yaml.safe_dump(self.settings))
        return path

    @property
    def monitor(self):
        return Monitor.from_file(self.config)

    @property
    def store(self):
        return Store(self.monitor)

    def run(self, **options):
        return run(self.monitor, **options)

    def command(self, *words):
        """The command line's result, with `CONFIG` standing for the monitor's file."""
        from click.testing import CliRunner

        from prefect_calibration.cli import main

        words = [str(self.config if word == "CONFIG" else word) for word in words]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    def statuses(self, segment="all"):
        return [result.verdict.status for result in self.store.history(segment)]

    def stored(self, table):
        """A table of the store, without its prefix."""
        with self.store.database.connector.engine.connect() as connection:
            return pd.read_sql_table(f"calibration_{table}", connection)

    def stored_text(self):
        """Everything in the store's tables, decompressed, as one text."""
        with self.store.database.connector.connect() as connection:
            rows = [row for t in metadata.sorted_tables for row in connection.execute(t.select())]
        values = (value for row in rows for value in row)
        return " ".join(str(zlib.decompress(v) if isinstance(v, bytes) else v) for v in values)
