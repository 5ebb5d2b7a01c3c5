"""The monitor that `init SOURCE` writes."""

import os
import re
from importlib.resources import files
from pathlib import Path

import yaml

from prefect_calibration.config.values import substitute
from prefect_calibration.sources.guess import Guess, guess
from prefect_calibration.sources.opening import FileConnector, open_source


def drafted(source: str, file: Path) -> str:
    """The starter, with guesses for its source, predictions and outcomes."""
    connector = open_source(substitute(source, "source"), Path.cwd())
    scores, outcomes = guess(connector)
    url, remark = connector.url, ""
    if "${" in source:
        pass
    elif isinstance(connector, FileConnector) or "://" not in source:
        is_kept = Path(source).is_absolute() or source.startswith("~")
        source = source if is_kept else os.path.relpath(source, file.parent)
    elif connector.file and file.parent.resolve() != Path.cwd():
        source = f"{url.get_backend_name()}:///{connector.file}"
    elif url.password or (url.query and not connector.file):
        source, remark = "${WAREHOUSE_URL}", "export the URL by this name, as it may hold a secret"
    is_joined = outcomes.table != scores.table
    lines = [
        f"name: {'my-model' if file.stem == 'monitor' else _text(file.stem)}",
        f"source: {_text(source)}{'  # ' * bool(remark)}{remark}",
        "",
        "predictions:",
        *([_guessed("table", scores.table, scores)] if scores.table else []),
        *([_guessed("id", outcomes.id, scores)] if is_joined else []),
        _guessed("time", scores.time, scores),
        _guessed("value", scores.value, scores),
        "  # scale: percent  # or logit, unless the scores are from 0 to 1",
        "",
        "outcomes:",
        *([_guessed("table", outcomes.table, outcomes)] if is_joined else []),
        _guessed("value", outcomes.value, outcomes),
        "  # delay: 30 days  # required: how long outcomes take to be complete",
        "  # event: died  # unless the outcomes are 0/1, true/false or yes/no",
        "",
        "# kind: regression  # if the model predicts a quantity, and not a risk",
    ]
    starter = files(__package__).joinpath("starter.yml").read_text(encoding="utf-8")
    top, end = starter[: starter.index("\nname:")], starter[starter.index("\nwindow:") + 1 :]
    return "\n".join([top, *lines, end])


def _guessed(key: str, name: str | None, table: Guess) -> str:
    if name:
        return f"  {key}: {_text(name)}  # a guess"
    return f"  # {key}:  # required: one of {', '.join(map(_text, list(table.columns)[:30]))}"


def _text(value: str) -> str:
    """On one line, and quoted where YAML would take it for something else."""
    is_plain = re.fullmatch(r"[\w./$][\w./${}:*-]*[\w/}]", value) and yaml.safe_load(value) == value
    return (
        value
        if is_plain
        else yaml.safe_dump(value, default_style='"', width=10**6, allow_unicode=True).strip()
    )
