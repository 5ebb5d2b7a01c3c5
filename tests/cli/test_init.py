"""`init SOURCE`."""

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.engine.go_live import cases, validation
from tests.site import stream

FRAME = stream(6, 100).set_axis(["encounterId", "scored_at", "risk", "readmitted", "site"], axis=1)
FRAME.insert(1, "born", FRAME.scored_at)
FRAME.insert(2, "weight_kg", 70.5)
SCORES, RESULTS = FRAME.drop(columns="readmitted"), FRAME[["encounterId", "readmitted"]]


def drafted(site, source):
    """The guesses. With only the delay added, they must be a valid monitor."""
    file = site.folder / "monitors/new.yml"
    file.parent.mkdir()
    assert site.command("init", source, "-o", file).exit_code == 0
    text = file.read_text()
    assert "outcomes.delay" in site.command("validate", file).stderr
    file.write_text(text.replace("# delay:", "delay:"))
    assert "600 predictions with an outcome" in site.command("validate", file).output
    settings = yaml.safe_load(text)
    guessed = {
        **settings["predictions"],
        **{f"its {k}": v for k, v in settings["outcomes"].items()},
    }
    assert text.count("# a guess") == len(guessed)
    return guessed


COLUMNS = {"time": "scored_at", "value": "risk", "its value": "readmitted"}


@pytest.mark.long
def test_a_database(any_site, monkeypatch):
    for name, frame in {"wards": FRAME[["site"]], "no: 1": SCORES, "followup": RESULTS}.items():
        any_site.write(name, frame)
    monkeypatch.setenv("WAREHOUSE_URL", any_site.settings["source"])
    tables = {"table": "no: 1", "id": "encounterId", "its table": "followup"}
    assert drafted(any_site, any_site.settings["source"]) == COLUMNS | tables


@pytest.mark.long
def test_one_file(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    FRAME.to_csv("a.csv", sep=";", decimal=",", index=False)
    assert drafted(site, "a.csv") == COLUMNS


@pytest.mark.long
def test_a_folder_of_parts(site):
    SCORES[:300].to_parquet(site.folder / "scores-2024-01.parquet")
    SCORES[300:].to_parquet(site.folder / "scores-2024-02.parquet")
    RESULTS.to_csv(site.folder / "outcomes.csv", index=False)
    tables = {"table": "scores-*.parquet", "id": "encounterId", "its table": "outcomes.csv"}
    assert drafted(site, site.folder) == COLUMNS | tables


@pytest.mark.parametrize("any_site", ["postgresql"], indirect=True)
def test_a_schema_is_found_and_a_password_is_not_written(any_site):
    any_site.write("scores", FRAME.drop(columns="readmitted"))
    any_site.sql("CREATE SCHEMA ml; ALTER TABLE scores SET SCHEMA ml")
    url = any_site.engine.url
    source = url.set(password=url.password or "s3cret").render_as_string(hide_password=False)
    any_site.command("init", source, "-o", any_site.folder / "a.yml")
    text = (any_site.folder / "a.yml").read_text()
    assert "source: ${WAREHOUSE_URL}" in text
    assert "table: ml.scores" in text
    assert "# value:  # required: one of encounterId, born" in text


def test_a_source_that_is_not_there_writes_nothing(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    for source in ("absent.csv", "sqlite:///absent.db", "."):
        assert site.command("init", source).exit_code == 2
    assert not list(site.folder.iterdir())


def guessed(site, frame, *options):
    frame.to_csv(site.folder / "a.csv", index=False)
    file = site.folder / "new.yml"
    assert site.command("init", site.folder / "a.csv", "-o", file, *options).exit_code == 0
    return yaml.safe_load(file.read_text())


def unnamed(rows=3000):
    """Columns whose names say nothing, with decoys for both the score and the outcome."""
    frame, random = stream(1, rows), np.random.default_rng(1)
    return pd.DataFrame(
        {
            "a": frame["at"],
            "b": random.random(rows).round(3),
            "c": random.integers(2, size=rows),
            "d": (frame.risk > 0.3).astype(int),
            "e": frame.risk,
            "f": frame.died,
            "g": 1 - frame.risk,
        }
    )


def test_values_show_the_score_and_the_outcome(site):
    settings = guessed(site, unnamed())
    assert (settings["predictions"]["value"], settings["outcomes"]["value"]) == ("e", "f")
    assert settings["predictions"]["time"] == "a"


def test_values_show_the_label_of_the_event(site):
    frame = unnamed().drop(columns="g").assign(f=lambda f: f.f.map({0: "kept", 1: "lost"}))
    assert guessed(site, frame)["outcomes"] == {"value": "f", "event": "lost"}


def test_columns_that_sum_to_one_are_classes(site):
    random = np.random.default_rng(0)
    risks = random.dirichlet([1, 1, 1], 2000)
    labels = np.array(["red", "green", "blue"])
    frame = pd.DataFrame(risks, columns=[f"p_{each}" for each in labels]).assign(
        at=stream(1, 2000)["at"],
        x=labels[risks.argmax(1)],
        y=labels[(random.random((2000, 1)) > risks.cumsum(1)).sum(1)],
    )
    settings = guessed(site, frame)
    assert (settings["kind"], settings["outcomes"]["value"]) == ("multiclass", "y")
    assert settings["predictions"]["value"] == {each: f"p_{each}" for each in labels}


@pytest.mark.long
def test_a_validation_file_becomes_the_reference(site):
    validation().rename(columns={"died": "y"}).to_csv(site.folder / "v.csv", index=False)
    settings = guessed(site, cases(600, days=3), "--reference", site.folder / "v.csv")
    assert settings["reference"] == {"file": str(site.folder / "v.csv"), "outcome": "y"}
    assert {"age", "lab"} <= set(settings["features"])
    file = site.folder / "new.yml"
    file.write_text(file.read_text().replace("# delay:", "delay:"))
    assert "4,000 rows" in site.command("validate", file).output
