"""The speed benchmark's tables: a calibrated model with a 10% event rate, at three sites."""

from datetime import date, timedelta

import duckdb
import numpy as np
import pandas as pd
import sqlalchemy as sa
import yaml

START = date(2014, 1, 6)
MEAN_LOGIT, SD_LOGIT = -2.682, 1.166
TIME_INDEX = "CREATE INDEX predictions_time ON predictions (scored_at)"


def week(number):
    return START + timedelta(weeks=number)


def sample(rows):
    """Outcomes and risks."""
    random = np.random.default_rng(1)
    risk = 1 / (1 + np.exp(-random.normal(MEAN_LOGIT, SD_LOGIT, rows)))
    return (random.random(rows) < risk).astype(int), risk


def execute(url, *statements):
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def fill(url, rows, weeks):
    """Both tables, with their primary keys and an index on time."""
    execute(
        url,
        "CREATE TABLE predictions"
        " (id bigint, scored_at timestamp, site text, risk double precision, PRIMARY KEY (id))",
        "CREATE TABLE outcomes (id bigint, outcome integer, PRIMARY KEY (id))",
    )
    step = weeks * 7 * 86_400 / rows
    (_fill_sqlite if url.startswith("sqlite") else _fill_postgresql)(url, rows, step)
    execute(url, TIME_INDEX, "ANALYZE" if url.startswith("sqlite") else "VACUUM ANALYZE")


def _fill_postgresql(url, rows, step):
    normal = "sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random())"
    execute(
        url,
        "SELECT setseed(0.1)",
        f"INSERT INTO predictions SELECT i, date '{START}' + floor(i * {step}) * interval '1 s',"
        f" 'site ' || i % 3, 1 / (1 + exp(-({MEAN_LOGIT} + {SD_LOGIT} * {normal})))"
        f" FROM generate_series(0, {rows - 1}) i",
        "INSERT INTO outcomes SELECT id, cast(random() < risk AS integer) FROM predictions",
    )


def _fill_sqlite(url, rows, step):
    outcome, risk = sample(rows)
    ids = np.arange(rows)
    times = pd.Timestamp(START) + pd.to_timedelta((ids * step).astype(int), unit="s")
    sites = [f"site {i % 3}" for i in ids]
    tables = {
        "predictions": {"id": ids, "scored_at": times.astype(str), "site": sites, "risk": risk},
        "outcomes": {"id": ids, "outcome": outcome},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_sql(name, url, index=False, if_exists="append")


def write_parquet(folder, rows):
    """predictions.parquet, which also has each outcome, and outcomes.parquet."""
    uniform = "((hash(range, {}) % 1000000000 + 0.5) / 1e9)".format
    normal = f"sqrt(-2 * ln({uniform(1)})) * cos(2 * pi() * {uniform(2)})"
    duckdb.connect().execute(f"""
        SET enable_progress_bar = false;
        CREATE VIEW made AS SELECT range AS id, 'site ' || range % 3 AS site,
            TIMESTAMP '{START}' + to_seconds(range * 364 * 86400 // {rows}) AS scored_at,
            1 / (1 + exp(-({MEAN_LOGIT} + {SD_LOGIT} * {normal}))) AS risk,
            ({uniform(3)} < risk)::TINYINT AS outcome
        FROM range({rows});
        COPY made TO '{folder}/predictions.parquet';
        COPY (SELECT id, outcome FROM '{folder}/predictions.parquet')
            TO '{folder}/outcomes.parquet';
    """)


def write_monitor(path, url, **changes):
    """A monitor with a SQLite store beside it, named after its file."""
    settings = {
        "name": path.stem,
        "source": url,
        "store": f"sqlite:///{path.stem}.store",
        "predictions": {"table": "predictions", "id": "id", "time": "scored_at", "value": "risk"},
        "outcomes": {"table": "outcomes", "value": "outcome", "delay": "0 days"},
        "reference": {"from": START, "before": week(12)},
        "segments": ["site"],
    }
    path.write_text(yaml.safe_dump(settings | changes))
    return path
