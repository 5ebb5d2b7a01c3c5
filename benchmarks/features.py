"""Time and memory of every feature, at a usual size and at ten times that.

    python benchmarks/features.py [--postgres postgresql+psycopg://user@host/postgres] [CASE...]

The source is SQLite unless a server is named, on which it makes and drops databases of its own.
The usual size is 2,000 rows a week for 52 weeks at 3 sites, with 5 features where there are any.
Unless a line says otherwise, it is the rows that grow. Where the windows do, each has 500 rows.
Each figure is of one run of one process, start-up included. With `--flow`, each first run is a
flow that is called from Python, on a Prefect server that this script starts on loopback.
"""

import argparse
import lzma
import os
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import numpy as np
import pandas as pd
import sqlalchemy as sa
import yaml
from speed import COMMAND, prefect_server, process
from speed_data import START, TIME_INDEX, execute, sample, week, write_monitor

FROZEN = Path(__file__).parents[1] / "tests/storage/frozen/0001"
HORIZON = {"time": "died_at", "within": "30 days"}
MONITORS = {
    "binary": {},
    "rate": {
        "kind": "rate",
        "predictions": {"exposure": "exposure"},
        "outcomes": {"value": "claims"},
    },
    "regression": {"kind": "regression", "outcomes": {"value": "amount"}},
    "multiclass": {"kind": "multiclass", "outcomes": {"value": "acuity"}},
    "weights": {"predictions": {"weight": "weight"}},
    "censoring": {"outcomes": {**HORIZON, "followed_until": "left_at", "delay": "30 days"}},
    "labels": {"outcomes": {"value": "status", "event": "died"}},
    "competing": {
        "outcomes": {
            **{**HORIZON, "time": "left_at", "followed_until": "left_at", "delay": "30 days"},
            **{"value": "ending", "event": "died", "competing": "moved"},
        },
    },
    "text": {"predictions": {"time": "stamp", "value": "written"}, "timezone": "Europe/Berlin"},
    "query": {"predictions": {"table": None, "query": "SELECT * FROM predictions"}},
    "treated": {"predictions": {"treated": "care"}},
    "repeats": {
        "predictions": {"id": "visit", "repeats": "first"},
        "outcomes": {"id": "visit", "time": "left_at"},
    },
    "recurrent": {
        "predictions": {"id": "person", "repeats": "all"},
        "outcomes": {
            **{"table": "events", "missing": "no_event", "recurrent": True, "value": None},
            **{**HORIZON, "delay": "30 days"},
        },
    },
    "segments": {"segments": ["site", "x4", "care"]},
    "validation": {"reference": {"file": "validation.parquet", "from": None, "before": None}},
    "offsets": {
        "outcomes": {"value": "drifted"},
        "recalibration": {"by": ["x0"], "approval": "auto", "logged": "raw"},
    },
    "people": {"predictions": {"person": "person"}},
    "daily": {"window": "day"},
    "versions": {"predictions": {"version": "version", "challengers": ["challenger"]}},
    "drift": {"outcomes": {"value": "drifted"}, "recalibration": {"propose": "manual"}},
    "early": {
        "outcomes": {
            **{"table": "events", "missing": "no_event", "time": "died_at", "recorded": "died_at"},
            **{"within": "270 days", "delay": "270 days"},
        },
    },
}


def class_columns(count):
    return {f"c{i}": f"p_c{i}" for i in range(count)}


def simulate(rows, weeks, sites, features, classes):
    """Three tables by name. `drifted` has more events in the last quarter, where x0 is high."""
    size, random = rows * weeks, np.random.default_rng(2)
    (outcome, risk), ids = sample(size), np.arange(size)
    at = np.datetime64(START, "s") + ids * (weeks * 7 * 86_400) // size
    x = {f"x{i}": random.normal(size=size).round(2) for i in range(features)}
    x |= {name: np.where(x[name] > 0, "yes", "no") for name in list(x)[4::5]}
    exposure, names = random.uniform(0.1, 1, size), class_columns(classes)
    risks = random.dirichlet(np.linspace(4, 2, classes), size)
    chosen = (random.random((size, 1)) > risks.cumsum(axis=1)[:, :-1]).sum(axis=1)
    predictions = {
        **{"id": ids, "scored_at": at, "site": np.char.add("site ", (ids % sites).astype(str))},
        **{"risk": risk, "challenger": risk ** random.uniform(0.8, 1.2, size), **x},
        **{"exposure": exposure, "weight": random.integers(1, 4, size)},
        **{"person": random.integers(size // 20, size=size)},
        **{"version": np.where(ids < size / 2, "v1", "v2")},
        **dict(zip(names.values(), risks.T.round(5), strict=True)),
        **{"visit": ids // 2, "care": np.where(ids % 20, "No", "Yes")},
        **{"stamp": np.char.add(at.astype(str), "Z"), "written": risk.round(6).astype(str)},
    }

    def later(days):
        return at + random.integers(1, days * 86_400, size)

    is_hit, left = (ids > 0.75 * size) & (x["x0"] > 0.5), later(90)
    died = np.where(outcome, later(30), np.datetime64("NaT"))
    outcomes = {
        **{"id": ids, "outcome": outcome, "acuity": np.array(list(names))[chosen]},
        **{"drifted": outcome | (is_hit & (random.random(size) < 2 * risk))},
        **{"claims": random.poisson(risk * exposure), "amount": random.normal(risk, 0.1)},
        **{"died_at": died, "left_at": np.where(outcome, died, left)},
        **{"visit": ids // 2, "status": np.where(outcome, "Died", "Alive")},
        **{"ending": np.select([outcome == 1, ids % 30 == 0], ["Died", "Moved"], "Alive")},
    }
    events = {"id": ids, "person": predictions["person"], "outcome": 1, "died_at": later(270)}
    events = pd.DataFrame(events)[outcome == 1]
    frames = pd.DataFrame(predictions), pd.DataFrame(outcomes), events
    return dict(zip(("predictions", "outcomes", "events"), frames, strict=True))


def load(url, tables):
    """With primary keys, and indexes on the times."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    for name, frame in tables.items():
        execute(url, pd.io.sql.get_schema(frame[:1], name, keys="id", con=engine))
        times = frame.select_dtypes("datetime")
        texts = frame.assign(
            **{key: times[key].astype(str).mask(times[key].isna()) for key in times}
        )
        rows = zip(*(texts[key].to_numpy(object, na_value=None) for key in texts), strict=True)
        with engine.begin() as connection:
            cursor = connection.connection.cursor()
            if url.startswith("sqlite"):
                cursor.executemany(
                    f"INSERT INTO {name} VALUES ({','.join('?' * texts.shape[1])})", rows
                )
            else:
                with cursor.copy(f"COPY {name} FROM STDIN") as copy:
                    for row in rows:
                        copy.write_row(row)
    execute(url, TIME_INDEX, "CREATE INDEX events_time ON events (died_at)", "ANALYZE")


@dataclass(frozen=True)
class Size:
    rows: int = 2000
    weeks: int = 52
    sites: int = 3
    features: int = 5
    classes: int = 3


class Site:
    """Tables of one size, and the monitors on them."""

    def __init__(self, bench, size):
        self.bench, self.size = bench, size
        self.folder = bench.folder / "-".join(map(str, vars(size).values()))
        self.folder.mkdir(exist_ok=True)
        self.end, self.first_runs = week(size.weeks), {}

    @cached_property
    def tables(self):
        return simulate(**vars(self.size))

    @cached_property
    def url(self):
        url = self.bench.database(self.folder)
        load(url, self.tables)
        return url

    @cached_property
    def rows(self):
        rows = self.tables["predictions"].merge(self.tables["outcomes"])
        return rows.assign(days=(rows.left_at - rows.scored_at).dt.days + 1)

    @cached_property
    def file(self):
        self.rows.to_parquet(self.folder / "rows.parquet")
        return self.folder / "rows.parquet"

    def monitor(self, name, like=None, **more):
        path = write_monitor(self.folder / f"{name}.yml", self.url)
        settings = yaml.safe_load(path.read_text())
        if name in ("drift", "early-features", "offsets", "validation"):
            more["features"] = [f"x{i}" for i in range(self.size.features)]
        if name == "validation":
            self.rows[:20_000].to_parquet(self.folder / "validation.parquet")
        if name == "multiclass":
            more["predictions"] = {"value": class_columns(self.size.classes)}
        for key, value in (MONITORS[like or name.removesuffix("-features")] | more).items():
            if isinstance(value, dict):
                value = {k: v for k, v in (settings.get(key, {}) | value).items() if v is not None}
            settings[key] = value
        path.write_text(yaml.safe_dump(settings))
        return path

    def first_run(self, name):
        """Its figures. It stops a day short, so that there is a next day to run."""
        if name not in self.first_runs:
            config, day = self.monitor(name), self.end - timedelta(days=1)
            self.first_runs[name] = (
                self.python("flows; flows.monitor_calibration(*sys.argv[1:])", config, day)
                if self.bench.options.flow
                else self.command("run", config, "--as-of", day)
            )
        return self.first_runs[name]

    def stored(self, name):
        self.first_run(name)
        return self.folder / f"{name}.yml"

    def command(self, *words):
        return self.bench.measure(COMMAND, *words)

    def python(self, code, *words):
        start = "import sys; from prefect_calibration import "
        return self.bench.measure(sys.executable, "-c", start + code, *words)


def case_kinds(site):
    for name in ("binary", "rate", "regression", "multiclass", "weights", "censoring", "people"):
        yield f"First run: {name}", site.first_run(name)


def case_layouts(site):
    for name in (
        "labels",
        "text",
        "query",
        "treated",
        "repeats",
        "recurrent",
        "competing",
        "segments",
    ):
        yield f"First run: {name}", site.first_run(name)


def case_references(site):
    yield "First run: a validation set, with features", site.first_run("validation")
    yield "First run: features, a drift and live offsets", site.first_run("offsets")


def case_classes(site):
    """Here the classes and the segments grow, and not the rows."""
    sites = 3 * site.size.rows // Size.rows
    for count in (5, 10, 20):
        many = site.bench.site(Size(sites=sites, classes=count))
        figures = many.first_run("multiclass")
        stored = (many.folder / "multiclass.store").stat().st_size / 1e6
        yield f"First run: {count} classes, 3 or 30 sites", f"{figures}; stores {stored:.0f} MB"


def case_daily(site):
    yield "First run: daily windows", site.first_run("daily")


def case_versions(site):
    yield "First run: two versions and a challenger", site.first_run("versions")
    yield "`compare`", site.command("compare", site.stored("versions"))


def case_early(site):
    yield "First run: early warnings, 270 days' delay", site.first_run("early")
    yield "The same with features", site.first_run("early-features")
    yield "Their next day", site.command("run", site.stored("early"), "--as-of", site.end)


def case_drift(site):
    yield "First run: features, a drift and its cause", site.first_run("drift")
    config = site.stored("drift")
    yield "Its next week", site.command("run", config, "--as-of", site.end)
    yield "`report`", site.command("report", config)


def case_commands(site):
    config = site.stored("drift")
    for name in ("validate", "suite", "status", "history", "audit"):
        yield f"`{name}`", site.command(name, config)
    yield "`recalibration propose`", site.command("recalibration", "propose", config, "--force")
    yield "`Store.to_frame()`", site.python("Store; Store(sys.argv[1]).to_frame()", config)


def case_backtest(site):
    code = (
        "backtest; import pandas; backtest(pandas.read_parquet(sys.argv[1]), time='scored_at',"
        " prediction='risk', outcome='drifted', segments=['site'], features=['x0', 'x4'])"
    )
    yield "`backtest` of a frame, with a drift", site.python(code, site.file)


def case_measure(site):
    for name, words in {
        "binary, by site, with a challenger": "--segment site --challenger challenger",
        "weights": "--weight weight",
        "censoring": "--follow-up days --horizon 30",
        "rate": "--kind rate --outcome claims --exposure exposure",
        "regression": "--kind regression --outcome amount",
        "multiclass": "--kind multiclass --outcome acuity --prediction p_*",
    }.items():
        figures = site.command("measure", site.file, "--prediction", "risk", *words.split())
        yield f"`measure`: {name}", figures


def case_site(site):
    """Here the monitors grow tenfold, and not their rows."""
    small, count = site.bench.site(Size(rows=900, weeks=26)), site.size.rows // 400
    configs = [
        small.monitor(f"m{count}-{i}", "binary", store="sqlite:///team.store") for i in range(count)
    ]
    small.command("run", *configs, "--as-of", small.end, "--jobs", 2)
    yield "`status` of 5 or 50 monitors", small.command("status", *configs)
    for when in ("the first time", "with nothing changed"):
        yield f"Their site, {when}", small.command("report", *configs, "-o", site.folder / "site")


def case_migration(site):
    """Here the windows grow tenfold. Without `--old`, both are the tests' frozen store."""
    old, folder = site.bench.options.old, site.folder
    if old:
        long = site.bench.site(Size(rows=500, weeks=52 * site.size.rows // Size.rows))
        config = long.monitor("old", "binary")
        words = sys.executable, "-m", "prefect_calibration", "run", config, "--as-of", long.end
        process("env", f"PYTHONPATH={old}/src", *words)
    else:
        config = shutil.copy(FROZEN / "mortality.yml", folder)
        (folder / "store.db").write_bytes(lzma.decompress((FROZEN / "store.db.xz").read_bytes()))
    yield (
        f"`status`, which migrates a 0.1.0 store{' of 52 or 520 weeks' if old else ''}",
        site.command("status", config),
    )


CASES = {name.removeprefix("case_"): case for name, case in [*globals().items()] if "case_" in name}
GROWTHS = {
    "windows": (Size(rows=500), Size(rows=500, weeks=520)),
    "segments": (Size(), Size(sites=30)),
    "features": (Size(), Size(features=50)),
}


class Bench(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.folder = Path(options.keep or self.enter_context(TemporaryDirectory())).absolute()
        self.site = cache(lambda size: Site(self, size))
        self.figures = cache(lambda case, size: list(case(self.site(size))))

    def database(self, folder):
        if not (server := self.options.postgres):
            return f"sqlite:///{folder}/source.db"
        name = f"speed_{uuid4().hex}"
        execute(server, f"CREATE DATABASE {name}")
        self.callback(execute, server, f"DROP DATABASE {name} WITH (FORCE)")
        return sa.make_url(server).set(database=name).render_as_string(hide_password=False)

    def measure(self, *words):
        seconds, megabytes, used = process(*words)
        return f"{used if self.options.cpu else seconds:.1f} s, {megabytes:,.0f} MB"

    def run(self, name):
        case, sizes = CASES.get(name, case_drift), GROWTHS.get(name, (Size(), Size(rows=20_000)))
        usual, large = (self.figures(case, size) for size in sizes)
        for (title, first), (_, second) in zip(usual, large, strict=True):
            grown = f" (ten times the {name})" if name in GROWTHS else ""
            print(f"| {title}{grown} | {first} | {second} |", flush=True)


def main():
    cases = [*CASES, *GROWTHS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {', '.join(cases)}")
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--flow", action="store_true", help="make each first run as a flow")
    parser.add_argument("--cpu", action="store_true", help="CPU time, without any server's")
    parser.add_argument("--old", metavar="DIR", help="a checkout of 0.1.0, to write the old store")
    parser.add_argument("--keep", metavar="DIR", help="an empty folder in which to leave the files")
    options = parser.parse_args()
    with Bench(options) as bench:
        os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
        os.environ["PREFECT_HOME"] = str(bench.folder / "prefect")
        os.environ.pop("PREFECT_API_URL", None)
        if options.flow:
            bench.enter_context(prefect_server())
        print("| Work | Usual size | Ten times |\n|---|---|---|")
        for name in options.cases or cases:
            bench.run(name)


if __name__ == "__main__":
    main()
