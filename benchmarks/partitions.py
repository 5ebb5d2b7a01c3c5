"""Counts a daily run's queries on ten years of data, and the partitions that they read.

    python benchmarks/partitions.py postgresql+psycopg://user@localhost/scratch

The tables are partitioned by month in an empty PostgreSQL database, whose planner says which
partitions each query needs. A warehouse that bills by bytes prunes partitions in the same way.
"""

import re
import sys
from datetime import date, timedelta
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from prefect_calibration import Monitor
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.pipeline import run_monitor

START, END, ROWS_PER_DAY, MONTHS = date(2015, 1, 5), date(2024, 12, 30), 200, 120
EVENTS = {"table": "events", "missing": "no_event", "time": "at", "within": "7 days"}
CASES = {
    "One table, no id": ({}, {"value": "died"}),
    "One table, one score for each id": ({"id": "id"}, {"value": "died"}),
    "Outcomes in a table of their own": ({"id": "id"}, {"table": "outcomes", "value": "died"}),
    "Events that recur": ({"id": "id", "repeats": "all"}, {**EVENTS, "recurrent": True}),
}


def create_tables(connection):
    rows = (
        "SELECT id, at, risk, (random() < risk)::int AS died FROM (SELECT id, random() / 3 AS risk,"
        f" timestamp '{START}' + id * interval '1 day' / {ROWS_PER_DAY} AS at"
        f" FROM generate_series(0, {(END - START).days * ROWS_PER_DAY - 1}) id) made"
    )
    connection.exec_driver_sql(f"SELECT setseed(0); CREATE TEMP TABLE made AS {rows}")
    for table, condition in {"scores": "true", "outcomes": "true", "events": "died = 1"}.items():
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {table}")
        connection.exec_driver_sql(f"CREATE TABLE {table} (LIKE made) PARTITION BY RANGE (at)")
        for month in range(MONTHS):
            low, high = (date(START.year + n // 12, n % 12 + 1, 1) for n in (month, month + 1))
            connection.exec_driver_sql(
                f"CREATE TABLE {table}_{month} PARTITION OF {table} "
                f"FOR VALUES FROM ('{low}') TO ('{high}')"
            )
        connection.exec_driver_sql(f"INSERT INTO {table} SELECT * FROM made WHERE {condition}")
        connection.exec_driver_sql(f"ANALYZE {table}")


def partitions_of_each_query(run):
    """Call `run`, and return the partitions that each of its queries would read."""
    found = []

    def explain(cursor, statement, parameters, **_):
        if re.search(r'FROM "?(scores|outcomes|events)\b', statement):
            plan = cursor.connection.execute(f"EXPLAIN {statement}", parameters).fetchall()
            found.append(set(re.findall(r" on ((?:scores|outcomes|events)_\d+)", str(plan))))

    sa.event.listen(sa.Engine, "before_cursor_execute", explain, named=True)
    run()
    sa.event.remove(sa.Engine, "before_cursor_execute", explain)
    return [each for each in found if each]


def main(url):
    with sa.create_engine(url).begin() as connection:
        create_tables(connection)
    print("| Monitor | Queries | That read a whole table | Partitions read | Share touched |")
    for name, (predictions, outcomes) in CASES.items():
        with TemporaryDirectory() as folder:
            monitor = Monitor(
                name="partitions",
                source=url,
                folder=folder,
                predictions={"table": "scores", "time": "at", "value": "risk", **predictions},
                outcomes={"delay": "7 days", **outcomes},
            )

            def run(day, monitor=monitor):
                with Job(monitor) as job:
                    run_monitor(job, day)

            run(END - timedelta(days=1))
            read = partitions_of_each_query(lambda: run(END))
        whole = sum(len(each) >= MONTHS for each in read)
        share = len(set().union(*read)) / (MONTHS * (1 + ("table" in outcomes)))
        print(f"| {name} | {len(read)} | {whole} | {sum(map(len, read)):,} | {share:.0%} |")


if __name__ == "__main__":
    main(sys.argv[1])
