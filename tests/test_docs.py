"""The examples in the docs work, and the docs and the code name the same things."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import time_machine
import yaml
from pydantic import BaseModel
from scipy.special import expit, logit

from prefect_calibration import Monitor, Recalibration, Store, measure
from prefect_calibration.alerts.message import compose_test_message
from prefect_calibration.cli import main
from prefect_calibration.core.findings import Alert
from prefect_calibration.demo import build_demo
from prefect_calibration.errors import GateError
from prefect_calibration.quality.suite_file import read_suite
from tests.alerts.receivers import http_receiver
from tests.manual import (
    DOCS,
    FENCE,
    ROOT,
    TODAY,
    TUTORIAL_MONITOR,
    blocks_of,
    check_output,
    command_lines,
    follow,
    run_line,
    titled,
    words_of,
)
from tests.site import Site, stream, week

PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
PACKAGE = ROOT / "src/prefect_calibration"
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES if page.stem != "CHANGELOG")
SETTINGS = yaml.safe_load(TUTORIAL_MONITOR)


def text(name):
    return (DOCS / f"{name}.md").read_text("utf-8")


def spans(page):
    """What stands in backticks, outside the examples."""
    return re.findall(r"`([^`]+)`", FENCE.sub("", page))


def examples_in(language, pages=PAGES):
    return [
        pytest.param(block.text, id=f"{page.stem}-{index}")
        for page in pages
        for index, block in enumerate(blocks_of(page))
        if block.language == language
    ]


def pages_in(folder):
    return [pytest.param(page, id=page.stem) for page in sorted(DOCS.glob(f"{folder}/*.md"))]


@pytest.mark.long
@pytest.mark.parametrize("page", pages_in("tutorials"))
def test_a_tutorial_gives_what_it_shows(page, examples):
    for left_by_the_fixture in ("monitor.yml", "calibration.db"):
        Path(left_by_the_fixture).unlink()
    follow(page)
    for report in re.findall(r"\w+\.html", page.read_text("utf-8")):
        assert "<svg" in Path(report).read_text("utf-8")
    (config,) = Path().glob("*.yml")
    assert Store(config).status().has_drift == (page.stem in ("first-monitor", "bank"))


def test_the_tutorial_on_going_live_shows_the_broken_feature_being_named():
    shown = " ".join(block.text for block in blocks_of(DOCS / "tutorials/go-live.md"))
    assert "shift since 2026-02-27" in shown
    assert re.search(r"Since 27 Feb 2026,[^.]*creatinine", shown)


@pytest.mark.long
@pytest.mark.parametrize("page", pages_in("how-to"))
def test_a_guide_gives_what_it_shows(page, examples):
    follow(page)


@pytest.mark.long
def test_the_readme_shows_the_result_of_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_demo(tmp_path)
    with time_machine.travel(TODAY):
        printed = run_line("prefect-calibration run kangaroo-rat.yml")
    check_output(titled(ROOT / "README.md", "Output"), printed)


@pytest.mark.long
def test_the_alert_is_as_shown(examples):
    Path("calibration.db").unlink()
    with http_receiver() as receiver, time_machine.travel(TODAY):
        Path("monitor.yml").write_text(f"{TUTORIAL_MONITOR}alerts: [webhook: '{receiver.url()}']")
        run_line("prefect-calibration run monitor.yml")
    (payload,) = receiver.got()
    check_output(titled(DOCS / "how-to/alerts.md", "Alert"), payload["text"])


@pytest.mark.parametrize(
    "code", [each for each in examples_in("python") if "from prefect import" in each.values[0]]
)
@pytest.mark.slow
def test_flows_are_defined_as_shown(examples, code):
    names = {}
    exec(code, names)
    if "nightly" in names:
        assert names["nightly"]() is True
    elif "score" in names:
        names["score"]("scores.csv")
        assert "corrected" in Path("corrected.csv").read_text()
    elif "release" in names:
        names["release"]("scores.csv")
        with pytest.raises(GateError):
            frame = pd.read_csv("scores.csv")
            frame.assign(risk=frame.risk / 2).to_csv("halved.csv")
            names["release"]("halved.csv")
    elif "check_all" in names:
        assert names["check_all"].name
    else:
        with patch("prefect.serve") as serve:
            exec(code, {"__name__": "__main__"})
        assert [each.flow_name for each in serve.call_args.args] == [
            "monitor-many",
            "review-recalibration",
        ]


@pytest.mark.parametrize("query", examples_in("sql"))
def test_sql_gives_a_row_for_each_window(examples, query):
    with closing(sqlite3.connect("calibration.db")) as store:
        assert len(store.execute(query).fetchall()) == 39


@pytest.mark.parametrize("settings", examples_in("yaml"))
def test_settings_are_valid(settings):
    Monitor.model_validate(SETTINGS | yaml.safe_load(settings))


@pytest.mark.parametrize(
    "settings", [each for each in examples_in("yaml") if "source: data/" in each.values[0]]
)
def test_files_are_read_as_shown(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = stream(5).set_axis(["encounter_id", "scored_at", "risk", "readmitted", "site"], axis=1)
    (tmp_path / "data").mkdir()
    frame.to_csv(tmp_path / "data/scores.csv", index=False)
    frame[["encounter_id", "readmitted"]].to_csv(tmp_path / "data/outcomes-1.csv", index=False)
    site = Site(tmp_path, "sqlite://", None)
    site.settings |= {"outcomes": {"value": "readmitted", "delay": "0 days"}, "until": week(5)}
    site.settings |= yaml.safe_load(settings)
    site.run()
    assert [result.panel.rows for result in site.store.history()] == [400] * 5


def test_the_payload_has_the_keys_that_are_shown():
    shown = json.loads(titled(DOCS / "reference/json.md", "The payload").text)
    alert = Alert("id", datetime(2025, 9, 1), [])
    assert list(shown) == list(compose_test_message(Monitor(**SETTINGS), alert).payload)


def test_the_suite_is_accepted(examples):
    Path("suite.json").write_text(titled(DOCS / "how-to/quality.md", "suite.json").text)
    assert len(read_suite(Path("suite.json")).expectations) == 2


def test_the_formula_of_a_recalibration_is_the_one_applied():
    formula = titled(DOCS / "methods/recalibration.md", "One step").text
    step = {"intercept": -0.4, "slope": 0.9, "square": 0.02, "cube": 0.01}
    step |= {"centre": -2.0, "spread": 1.1, "lower": -5.0, "upper": 3.0}
    applied = Recalibration.from_json(
        json.dumps({"version": 1, "scale": "probability", "steps": [step]})
    )
    for risk in (0.001, 0.2, 0.99):
        names = {**step, "x": logit(risk)}
        exec(formula.replace("^", "**"), names)
        assert applied.apply([risk]) == pytest.approx([expit(names["x"])])


def test_every_example_is_of_a_checked_language():
    languages = {block.language for page in PAGES for block in blocks_of(page)}
    assert languages <= {"sh", "console", "python", "sql", "yaml", "json", "text"}


def leaves(command=main, path=()):
    """Each command's words, with its options and their spellings."""
    for name, each in getattr(command, "commands", {}).items():
        yield from leaves(each, (*path, name))
    if not hasattr(command, "commands"):
        yield path, [each.opts for each in command.params if each.opts[0].startswith("-")]


def test_commands_and_options_that_are_named_exist():
    options = {path: {name for opts in listed for name in opts} for path, listed in leaves()}
    for words in map(words_of, command_lines(MANUAL)):
        (path,) = [path for path in options if tuple(words[: len(path)]) == path]
        assert {word for word in words if word.startswith("-")} <= options[path]
    for span in spans(MANUAL):
        words = re.findall(r"[\w-]+", span.removeprefix("prefect-calibration "))
        if paths := [
            path for path in options if words[:1] == [path[-1]] or words[:2] == list(path)
        ]:
            known = set().union(*(options[path] for path in paths))
            assert {word for word in words if word.startswith("-")} <= known, span


def test_every_command_and_option_is_described():
    for path, listed in leaves():
        assert re.search(rf"`(\w+ )?{path[-1]}\b", MANUAL), path
        for spellings in listed:
            assert any(re.search(rf"[ `[]{name}\b", MANUAL) for name in spellings), spellings


def stored_names(folder):
    """The store's tables and views."""
    with closing(sqlite3.connect(folder / "calibration.db")) as store:
        listed = store.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        return {name for (name,) in listed if name.startswith("calibration_")}


def test_names_and_files_that_are_named_exist(examples):
    code = "".join(file.read_text("utf-8") for file in PACKAGE.rglob("*.py"))
    words = {*re.findall(r"\w+", code), "job_variables"}  # The last is Prefect's.
    words |= set(re.findall(r"\w+", (ROOT / "examples/make_data.py").read_text("utf-8")))
    names = {span for span in spans(MANUAL) if re.fullmatch(r"[a-z]+(_[a-z]+)+", span)}
    words |= {re.sub("_at_.*", "_at_t", name) for name in measure([0, 1], [0.2, 0.3]).metrics}
    known = words | stored_names(examples)
    assert [name for name in names if not {name, f"calibration_{name}"} & known] == []
    files = re.findall(r"(?<=[ `])(?:\w+/)+\w+\.py\b", MANUAL)
    files += [f"{name.replace('.', '/')}.py" for name in re.findall(r"python -m ([\w.]+)", MANUAL)]
    assert [f for f in files if not ((ROOT / f).exists() or (PACKAGE / f).exists())] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?=`| *#|$)", MANUAL, re.M)) <= set(targets)


@pytest.mark.parametrize("kind", ["binary", "regression", "rate"])
def test_every_metric_and_table_of_a_panel_is_described(kind):
    frame = stream(1)
    panel = measure(frame.died, frame.risk.round(1).clip(0.05, 0.95), kind=kind)
    described = set(spans(MANUAL))
    assert {re.sub(r"_at_.*", "_at_t", name) for name in panel.metrics} <= described
    for name, table in panel.tables.items():
        assert {name, *table} <= set(spans(text("reference/json")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]


def test_every_setting_and_table_is_described(examples):
    described = set(spans(text("reference/settings")))
    for name, field in Monitor.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        keys = [f"{name}.{key}" for key in field.annotation.model_fields] if is_section else [name]
        assert set(keys) <= described
    listed = {
        f"calibration_{span.removeprefix('calibration_')}"
        for span in spans(text("reference/store"))
    }
    assert stored_names(examples) <= listed


def test_the_defaults_are_as_described():
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`.]+|\[.*?\])` \|", text("reference/settings"), re.M)
    assert len(rows) > 12
    unset = Monitor.model_validate(SETTINGS)
    for key, default in rows:
        settings, (section, _, name) = yaml.safe_load(TUTORIAL_MONITOR), key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = yaml.safe_load(default)
        assert Monitor.model_validate(settings) == unset, key
