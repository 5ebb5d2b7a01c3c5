"""A user's site in miniature: tables, a monitor on them, and runs of the real flow."""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import date, timedelta
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
import yaml

from prefect_calibration import Monitor, Store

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


class _Done(Future):
    def wait(self, timeout=None):
        pass


def _at_once(task, *args, **kwargs):
    future = _Done()
    future.set_result(task.fn(*args, **kwargs))
    return future


def below_prefect():
    """While active, flows and tasks are plain calls: the same code, with no server to start."""
    from prefect import Flow, Task

    stack = ExitStack()
    for kind in (Flow, Task):
        stack.enter_context(patch.object(kind, "__call__", lambda self, *a, **k: self.fn(*a, **k)))
    stack.enter_context(patch.object(Task, "submit", _at_once))
    stack.enter_context(patch("prefect_calibration.server.connect"))
    return stack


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
        frame.to_sql(name, self.engine, index=False, if_exists="replace", dtype=types)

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
        from prefect_calibration.flows import monitor_calibration

        with below_prefect():
            return monitor_calibration(self.monitor, **options)

    def command(self, *words):
        """The command line's result, with `CONFIG` standing for the monitor's file."""
        from click.testing import CliRunner

        from prefect_calibration.cli import main

        words = [str(self.config if word == "CONFIG" else word) for word in words]
        with below_prefect():
            return CliRunner().invoke(main, words, catch_exceptions=False)

    def statuses(self, segment="all"):
        return [result.verdict.status for result in self.store.history(segment)]

    def stored(self, table):
        """A table of the store, without its prefix."""
        with self.store.database.engine.connect() as connection:
            return pd.read_sql_table(f"calibration_{table}", connection)
