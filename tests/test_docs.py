"""The examples in the docs work."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import yaml
from pydantic import BaseModel

from prefect_calibration import Monitor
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
