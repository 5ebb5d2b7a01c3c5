"""The examples in the docs work."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pydantic import BaseModel

from prefect_calibration import Monitor, Store
from prefect_calibration.cli import main
from prefect_calibration.storage.tables import metadata
from tests.site import START, Site, stream

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(*languages, pages=PAGES):
    fence = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return [
        pytest.param(block, id=f"{page.stem}-{i}")
        for page in pages
        for i, block in enumerate(re.findall(fence, page.read_text("utf-8"), re.S | re.M))
    ]


def commands(block):
    lines = re.findall(r"^(?:\$ )?prefect-calibration (.*)", block.replace("\\\n", ""), re.M)
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


TUTORIAL = [ROOT / "docs/tutorial.md"]
MONITOR = blocks("yaml", pages=TUTORIAL)[0].values[0]


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """The tutorial, followed on a database that has its tables."""
    folder = tmp_path_factory.mktemp("hospital")
    site = Site(folder, f"sqlite:///{folder}/hospital.db", None)
    frame = stream(28, 100).set_axis(
        ["encounter_id", "scored_at", "risk", "readmitted", "hospital"], axis=1
    )
    frame["scored_at"] += pd.Timestamp("2025-01-06") - pd.Timestamp(START)
    site.write("predictions", frame.drop(columns="readmitted"))
    site.write("outcomes", frame[["encounter_id", "readmitted"]])
    frame.to_csv(folder / "scores.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WAREHOUSE_URL", site.settings["source"])
        for block in blocks("sh", pages=TUTORIAL):
            for words in commands(block.values[0]):
                result = site.command(*words)
                assert result.exit_code == 0, result.output
                if words[0] == "init":
                    Path("monitor.yml").write_text(MONITOR + "until: 2025-07-21")
        Path("monitors").mkdir()
        Path("monitors/readmission.yml").write_text(Path("monitor.yml").read_text())
        yield folder


def test_the_tutorial_ends_with_a_report(hospital):
    assert "readmission" in (hospital / "readmission.html").read_text("utf-8")


def cases(start, days, count):
    """Rows of a calibrated model. Each event comes within four weeks."""
    random = np.random.default_rng(0)
    risk = random.choice([0.03, 0.06, 0.12, 0.25], count)
    day = pd.Timestamp(start) + pd.to_timedelta(random.integers(days, size=count), unit="D")
    frame = pd.DataFrame({"id": range(count), "day": day, "risk": risk})
    frame["event"] = (random.random(count) < risk).astype(int)
    frame["event_day"] = day + pd.to_timedelta(random.integers(2, 28, count), unit="D")
    frame["group"] = random.choice(["east", "west"], count)
    return frame.assign(age=random.integers(20, 90, count))


def scored_twice(frame):
    return pd.concat([frame, frame.assign(day=frame.day + pd.Timedelta(days=1))])


def hospital_tables():
    stays = cases("2025-01-06", 112, 3000)
    names = {"id": "stay_id", "day": "scored_at", "event": "died", "event_day": "died_at"}
    tables = {"scores": scored_twice(stays), "deaths": stays.query("event == 1")}
    return "stays", stays, tables, names | {"group": "ward"}, "2025-04-28"


def bank_tables():
    loans = cases("2024-01-01", 365, 2000)
    loans["grade"] = loans.risk.map({0.03: "A", 0.06: "B", 0.12: "C", 0.25: "D"})
    names = {"id": "account_id", "day": "rated_on", "risk": "pd", "event": "defaulted"}
    tables = {"ratings": scored_twice(loans), "defaults": loans.query("event == 1")}
    return "cohort", loans, tables, names | {"event_day": "defaulted_on"}, "2025-01-01"


def insurer_tables():
    policies = cases("2023-01-01", 547, 4000).assign(years=0.5, frequency=lambda f: 2 * f.risk)
    names = {"id": "policy_id", "day": "starts_on", "event": "claims", "group": "region"}
    tables = {"policies": policies, "claims": policies.query("event == 1")}
    return "policies", policies, tables, names, "2024-07-01"


FIRST_HOURS = {"hospital": hospital_tables, "bank": bank_tables, "insurer": insurer_tables}


@pytest.mark.parametrize("user", FIRST_HOURS)
def test_a_first_hour_finds_a_sound_model_sound(user, tmp_path, monkeypatch):
    export, sample, tables, names, until = FIRST_HOURS[user]()
    site = Site(tmp_path, f"sqlite:///{tmp_path}/warehouse.db", None)
    for name, table in tables.items():
        site.write(name, table.rename(columns=names))
    sample.rename(columns=names).to_csv(tmp_path / f"{export}.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WAREHOUSE_URL", site.settings["source"])
    page = [ROOT / f"docs/{user}.md"]
    settings = blocks("yaml", pages=page)[0].values[0]
    config = Path(f"{yaml.safe_load(settings)['name']}.yml")
    config.write_text(f"{settings}until: {until}")
    for block in blocks("sh", pages=page):
        for words in commands(block.values[0]):
            result = site.command(*words)
            assert result.exit_code == 0, result.output
    assert Store(config).history("all")[-1].verdict.status == "ok"
    assert Store(config).incidents() == []
    for report in re.findall(r"\w+\.html", page[0].read_text("utf-8")):
        assert Path(report).exists()


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(hospital, code):
    names = {}
    exec(code, names)
    if "nightly" in names:
        assert names["nightly"]() is False


@pytest.mark.parametrize("query", blocks("sql"))
def test_sql_gives_a_row_for_each_window(hospital, query):
    with closing(sqlite3.connect(hospital / "calibration.db")) as store:
        assert len(store.execute(query).fetchall()) == 28


@pytest.mark.parametrize("settings", blocks("yaml"))
def test_settings_are_valid(settings):
    Monitor.model_validate(yaml.safe_load(MONITOR) | yaml.safe_load(settings))


@pytest.mark.parametrize("block", blocks("sh", "console"))
def test_commands_and_their_options_exist(block):
    for words in commands(block):
        command = main
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]


def test_every_setting_and_table_is_described():
    settings = (ROOT / "docs/configuration.md").read_text("utf-8")
    for name, field in Monitor.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        keys = [f"{name}.{key}" for key in field.annotation.model_fields] if is_section else [name]
        assert [key for key in keys if f"`{key}`" not in settings] == []
    store = (ROOT / "docs/store.md").read_text("utf-8")
    assert [t for t in metadata.tables if f"`{t.removeprefix('calibration_')}`" not in store] == []
