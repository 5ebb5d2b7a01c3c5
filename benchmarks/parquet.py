"""A monitor's time and peak memory on Parquet: python -m benchmarks.parquet FOLDER [ROWS]"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

MAKE = """
import duckdb
duckdb.sql('''
    SET memory_limit = '1GB';
    SET enable_progress_bar = false;
    CREATE VIEW made AS SELECT *, (hash(id, 1) % 100000 < risk * 100000)::TINYINT AS died FROM (
        SELECT range AS id, ['north', 'south', 'east'][range % 3 + 1] AS site,
            TIMESTAMP '2024-01-01' + to_seconds(range * 364 * 86400 // {rows}) AS scored_at,
            0.01 + 0.5 * (hash(range) % 1000000 / 1e6) ** 3 AS risk
        FROM range({rows}));
    COPY made TO 'scores.parquet';
    COPY (SELECT id, died FROM made) TO 'outcomes.parquet';
''')
"""
MONITOR = """
name: {name}
source: scores.parquet
predictions: {{time: scored_at, value: risk, {scores}}}
outcomes: {{value: died, delay: 0, {outcomes}}}
segments: [site]
until: 2024-12-30
"""
CASES = {"one-file": ("", ""), "joined": ("id: id", "table: outcomes.parquet")}


def main(parent: str, rows: str = "100000000") -> None:
    with TemporaryDirectory(dir=parent) as folder:
        subprocess.run([sys.executable, "-c", MAKE.format(rows=rows)], cwd=folder, check=True)
        for name, (scores, outcomes) in CASES.items():
            config = Path(folder, f"{name}.yml")
            config.write_text(MONITOR.format(name=name, scores=scores, outcomes=outcomes))
            started = time.monotonic()
            run = subprocess.Popen([sys.executable, "-m", "prefect_calibration", "run", config])
            _, status, usage = os.wait4(run.pid, 0)
            print(
                f"{name}: exit {os.waitstatus_to_exitcode(status)}, "
                f"{time.monotonic() - started:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of "
                f"CPU, {usage.ru_maxrss / 1024:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
