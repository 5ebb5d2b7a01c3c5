"""What the look at recent days costs, with 10 features and a year of rows that are not mature.

python -m benchmarks.early_cost [--rows 2000 10000]

The source is SQLite, with indexes on the ids and times, so its work counts in the CPU time.
"""

import argparse
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from prefect_calibration import Monitor
from prefect_calibration.engine.host import Host
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.order import run_monitor

START, WEEKS = date(2022, 1, 3), 66
FEATURES = [f"x{number}" for number in range(10)]


class Timed(Host):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.process_time()
            result = function(*args, **kwargs)
            self.seconds[function.__name__] = time.process_time() - began
            return result

        return timed


def build(folder: Path, rows: int) -> Monitor:
    rng, size = np.random.default_rng(1), rows * WEEKS
    at = np.datetime64(START) + np.sort(rng.integers(WEEKS * 7, size=size))
    risk = 1 / (1 + np.exp(-rng.normal(-2.6, 1.1, size)))
    scores = pd.DataFrame({name: rng.normal(size=size).round(2) for name in FEATURES})
    scores = scores.assign(id=np.arange(size), at=at.astype(str), risk=risk)
    died = at + rng.integers(365, size=size)
    events = scores[["id"]].assign(died=died.astype(str), loaded=(died + 2).astype(str))
    with closing(sqlite3.connect(folder / "source.db")) as source:
        key = {"id": "INTEGER PRIMARY KEY"}
        scores.to_sql("scores", source, index=False, dtype=key)
        events[rng.random(size) < risk].to_sql("events", source, index=False, dtype=key)
        source.executescript(
            "CREATE INDEX a ON scores (at); CREATE INDEX b ON events (loaded); ANALYZE"
        )
    outcomes = {"table": "events", "missing": "no_event", "time": "died", "recorded": "loaded"}
    return Monitor.model_validate(
        {
            "name": "cost",
            "folder": folder,
            "source": "sqlite:///source.db",
            "predictions": {"table": "scores", "id": "id", "time": "at", "value": "risk"},
            "outcomes": {**outcomes, "within": "365 days", "delay": "367 days"},
            "reference": {"from": START, "before": START + timedelta(weeks=12)},
            "features": FEATURES,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 10_000])
    print("| Rows a week | First run | The next day | Again that day |\n|---|---|---|---|")
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            monitor, cells = build(Path(folder), rows), []
            for back in (2, 1, 1):
                began, host = time.process_time(), Timed()
                with Job(monitor, host, alerts=False) as job:
                    run_monitor(job, START + timedelta(weeks=WEEKS, days=-back))
                whole = time.process_time() - began
                cells.append(f"{host.seconds['watch_recent']:.2f} of {whole:.2f}")
        print(f"| {rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
