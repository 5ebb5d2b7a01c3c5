"""Time and memory, beside the script that a user would write instead.

    python benchmarks/speed.py --postgres postgresql+psycopg://user@host/postgres [CASE...]

It makes and drops databases of its own on that server. Only the case `flow` has a Prefect server,
which it starts on loopback.
The sides of a comparison run in turn. Times are medians of wall-clock seconds, and memory is the
peak resident size of the largest process, without the servers.
"""

import argparse
import compileall
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from uuid import uuid4

import duckdb
import httpx
import pandas as pd
import sqlalchemy as sa
from speed_baseline import panel
from speed_data import execute, fill, sample, week, write_monitor, write_parquet

import prefect_calibration
from prefect_calibration import measure

COMMAND = Path(sys.executable).with_name("prefect-calibration")
BASELINE = Path(__file__).with_name("speed_baseline.py")
SUMS = "SELECT date_trunc('week', scored_at), site, count(*), sum(risk), sum(outcome) FROM"
BY = "GROUP BY 1, 2"
BARE_JOIN = f"{SUMS} predictions LEFT JOIN outcomes USING (id) {BY}"
# A child's peak memory counts its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_maxrss / 1024, used.ru_utime + used.ru_stime)
"""


def process(*words):
    """Seconds, megabytes and CPU seconds of a command."""
    launch = [sys.executable, "-c", LAUNCHER, *map(str, words)]
    done = subprocess.run(launch, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return tuple(map(float, done.stdout.split()))


def call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, None, None


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder

    def compare(self, title, sides, repeats=None):
        """Print each side's figures, and its time as a multiple of the first side's."""
        rounds = [
            [side() for side in sides.values()] for _ in range(repeats or self.options.repeats)
        ]
        print(f"\n{title}")
        first = median(row[0][0] for row in rounds)
        for name, runs in zip(sides, zip(*rounds, strict=True), strict=True):
            seconds = median(run[0] for run in runs)
            line = f"  {name:36} {seconds:8.3f} s {seconds / first:7.2f} x"
            if runs[0][1]:
                line += f" {max(run[1] for run in runs):7,.0f} MB"
                line += f" {median(run[2] for run in runs):7.2f} s of CPU"
            print(line, flush=True)

    @contextmanager
    def postgres(self, rows, weeks):
        name, server = f"speed_{uuid4().hex}", self.options.postgres
        execute(server, f"CREATE DATABASE {name}")
        try:
            url = sa.make_url(server).set(database=name).render_as_string(hide_password=False)
            fill(url, rows, weeks)
            yield url
        finally:
            execute(server, f"DROP DATABASE {name} WITH (FORCE)")

    def monitor(self, url, **changes):
        return write_monitor(self.folder / f"m{uuid4().hex[:8]}.yml", url, **changes)

    def first_run(self, url, weeks=52, **changes):
        self.latest = self.monitor(url, **changes)
        return process(COMMAND, "run", self.latest, "--as-of", week(weeks))

    def against_baseline(self, title, url, repeats=None, **others):
        sides = {
            "run": lambda: self.first_run(url),
            "baseline": lambda: process(sys.executable, BASELINE, url),
        }
        self.compare(title, sides | others, repeats)
        size = self.latest.with_suffix(".store").stat().st_size
        print(f"  store: {size / 1e6:.1f} MB, {size / 1e3 / (364 * 4):.1f} kB a day and segment")

    def case_measure(self):
        outcome, risk = sample(1_000_000)
        sides = {
            "measure": lambda: call(measure, outcome, risk),
            "baseline": lambda: call(panel, outcome, risk),
        }
        self.compare("1 million rows in memory", sides, repeats=5)

    def case_large(self):
        rows = self.options.rows
        with self.postgres(rows, 52) as url:
            bare = {"bare join and weekly sums": lambda: call(execute, url, BARE_JOIN)}
            self.against_baseline(f"PostgreSQL, {rows:,} rows, 52 weeks, 3 sites", url, **bare)
            run = {"run": lambda: self.first_run(url)}
            execute(url, "DROP INDEX predictions_time")
            self.compare("The same with no index on time", run | bare)
            keys = [
                f"ALTER TABLE {t} DROP CONSTRAINT {t}_pkey" for t in ("predictions", "outcomes")
            ]
            execute(url, *keys)
            self.compare("The same with no index or key at all", run | bare, repeats=1)
            execute(url, "INSERT INTO outcomes SELECT * FROM outcomes WHERE id % 1000 = 0")
            self.compare("The same with some outcomes written twice", run | bare, repeats=1)

    def case_text(self):
        rows = self.options.rows
        with self.postgres(rows, 52) as url:
            as_text = "ALTER TABLE {} ALTER id TYPE text USING md5(cast(id AS text))"
            execute(url, *map(as_text.format, ("predictions", "outcomes")), "VACUUM ANALYZE")
            bare = {"bare join and weekly sums": lambda: call(execute, url, BARE_JOIN)}
            self.against_baseline(f"PostgreSQL, {rows:,} rows, random text ids", url, 1, **bare)

    def case_million(self):
        with self.postgres(1_000_000, 52) as url:
            self.against_baseline("PostgreSQL, 1,000,000 rows", url)

    def case_sqlite(self):
        url = f"sqlite:///{self.folder}/source.db"
        fill(url, 1_000_000, 52)
        self.against_baseline("SQLite, 1,000,000 rows", url)

    def case_unindexed(self):
        for rows in (2500, 17_000):
            url = f"sqlite:///{self.folder}/flat{rows}.db"
            fill(url, rows * 52, 52)
            flatten = "CREATE TABLE scores AS SELECT * FROM predictions JOIN outcomes USING (id)"
            execute(url, flatten, "DROP TABLE predictions", "DROP TABLE outcomes", "VACUUM")
            settings = {
                "predictions": {"table": "scores", "time": "scored_at", "value": "risk"},
                "outcomes": {"value": "outcome", "delay": "0 days"},
            }
            query = "SELECT scored_at, site, risk, outcome FROM scores"
            sides = {
                "run": partial(self.first_run, url, **settings),
                "baseline": partial(process, sys.executable, BASELINE, url, query),
            }
            self.compare(f"One SQLite table with no index, {rows:,} rows a week", sides)

    def case_everyday(self):
        with self.postgres(2000 * 52, 52) as url:
            self.against_baseline("PostgreSQL, 2,000 rows a week", url)
            config = self.latest
            sides = {
                "--help": lambda: process(COMMAND, "--help"),
                "status": lambda: process(COMMAND, "status", config),
            }
            self.compare("Start-up", sides, repeats=5)

    def case_flow(self):
        with self.postgres(2000 * 52, 52) as url, prefect_server():
            self.against_baseline("PostgreSQL, 2,000 rows a week, as a flow on a server", url)

    def case_csv(self):
        file, (outcome, risk) = self.folder / "sample.csv", sample(3_000_000)
        pd.DataFrame({"outcome": outcome, "risk": risk}).to_csv(file, index=False)
        words = COMMAND, "measure", file, "--outcome", "outcome", "--prediction", "risk"
        sides = {
            "measure": partial(process, *words),
            "baseline": partial(process, sys.executable, BASELINE, file),
        }
        self.compare("A CSV of 3 million rows", sides)

    def case_segments(self):
        with self.postgres(2000 * 52, 52) as url:
            execute(url, "UPDATE predictions SET site = 'site ' || id % 200", "VACUUM ANALYZE")
            sides = {
                "run": lambda: self.first_run(url),
                "history --json": lambda: process(COMMAND, "history", self.latest, "--json"),
                "history --csv": lambda: process(COMMAND, "history", self.latest, "--csv"),
            }
            self.compare("200 segment values, 2,000 rows a week", sides, repeats=1)
            print(f"  store: {self.latest.with_suffix('.store').stat().st_size / 1e6:.1f} MB")

    def case_fifty(self):
        with self.postgres(2000 * 52, 52) as url:
            for jobs in (1, 2):
                words = (COMMAND, "run", *(self.monitor(url) for _ in range(50)), "--jobs", jobs)
                sides = {
                    name: partial(process, *words, "--as-of", week(weeks))
                    for name, weeks in (("first run, 51 weeks", 51), ("the next week", 52))
                }
                self.compare(f"50 monitors of 2,000 rows a week, --jobs {jobs}", sides, repeats=1)

    def case_parquet(self):
        rows = 10 * self.options.rows
        write_parquet(self.folder, rows)
        source = str(self.folder / "predictions.parquet")
        scores = {"time": "scored_at", "value": "risk"}
        outcomes = {"value": "outcome", "delay": "0 days"}
        joined = f"(SELECT * EXCLUDE outcome FROM '{source}') LEFT JOIN "
        joined += f"'{self.folder}/outcomes.parquet' USING (id)"
        for title, table, ids, apart in (
            ("one file", f"'{source}'", {}, {}),
            ("two files, joined", joined, {"id": "id"}, {"table": "outcomes.parquet"}),
        ):
            settings = {"predictions": scores | ids, "outcomes": outcomes | apart}
            sides = {
                "run": partial(self.first_run, source, **settings),
                "bare weekly sums": partial(call, duckdb.connect().execute, f"{SUMS} {table} {BY}"),
            }
            self.compare(f"Parquet, {rows:,} rows in {title}", sides, repeats=1)

    def case_daily(self):
        for weeks in (52, 520):
            lite = f"sqlite:///{self.folder}/daily{weeks}.db"
            fill(lite, 2000 * (weeks + 1), weeks + 1)
            with self.postgres(2000 * (weeks + 1), weeks + 1) as url:
                sides = {
                    "PostgreSQL": self.later_run(url, weeks, days=1),
                    "PostgreSQL, with a new week": self.later_run(url, weeks, days=7),
                    "SQLite": self.later_run(lite, weeks, days=1),
                }
                self.compare(f"The next day's run, {weeks} weeks of 2,000 rows", sides, repeats=5)
                execute(url, "ALTER TABLE predictions ALTER scored_at TYPE text", "VACUUM ANALYZE")
                sides = {"PostgreSQL": self.later_run(url, weeks, days=1)}
                self.compare("The same with times kept as text", sides, repeats=5)

    def case_years(self):
        url = f"sqlite:///{self.folder}/years.db"
        fill(url, 2000 * 261, 261)
        sides = {
            f"windows of a {window}": self.later_run(url, 260, days, window=window)
            for window, days in (("week", 7), ("day", 1))
        }
        self.compare("Judging the next window, after five years of 2,000 rows a week", sides, 5)

    def later_run(self, url, weeks, days, **changes):
        """Stores `weeks` weeks. Returns a side that runs some days later on a copy of them."""
        self.first_run(url, weeks, **changes)
        config, store = self.latest, self.latest.with_suffix(".store")
        saved = shutil.copy(store, store.with_suffix(".saved"))

        def side():
            shutil.copy(saved, store)
            return process(COMMAND, "run", config, "--as-of", week(weeks) + timedelta(days))

        return side


@contextmanager
def prefect_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    api = f"http://127.0.0.1:{port}/api"
    os.environ["PREFECT_API_URL"] = api
    start = [COMMAND.with_name("prefect"), "server", "start", "--host", "127.0.0.1", "--no-ui"]
    server = subprocess.Popen([*start, "--port", str(port)], stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{api}/health").raise_for_status()
                break
            time.sleep(0.5)
        yield
    finally:
        del os.environ["PREFECT_API_URL"]
        server.terminate()
        server.wait()


def main():
    cases = [name.removeprefix("case_") for name in vars(Bench) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {', '.join(cases)}")
    parser.add_argument("--postgres", required=True, metavar="URL")
    parser.add_argument(
        "--rows",
        type=int,
        default=10_000_000,
        help="of `large` and `text`; `parquet` has ten times as many",
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # As pip does when it installs a package.
    compileall.compile_dir(prefect_calibration.__path__[0], quiet=1)
    with TemporaryDirectory() as folder:
        os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
        os.environ["PREFECT_HOME"] = str(Path(folder) / "prefect")
        os.environ.pop("PREFECT_API_URL", None)
        bench = Bench(options, Path(folder))
        for case in options.cases or cases:
            getattr(bench, f"case_{case}")()


if __name__ == "__main__":
    main()
