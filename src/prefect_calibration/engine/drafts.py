"""Drafts a monitor file from a source, and a Great Expectations suite from a reference."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import expand_env_vars
from prefect_calibration.core.series import OVERALL
from prefect_calibration.core.windows import Window, windows_between
from prefect_calibration.dialects.standard import NUMERIC_TYPES
from prefect_calibration.engine.checks import run_suite
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.recent_reads import provisional_reference
from prefect_calibration.errors import InputError
from prefect_calibration.quality.suite_file import Expectation, SuiteFile, draft_expectations
from prefect_calibration.sources.bins import choose_bins, count_bins
from prefect_calibration.sources.guess import Guess, TableGuess, guess_tables, shared_features
from prefect_calibration.sources.guess_values import ValueGuess
from prefect_calibration.sources.layout import FileConnector, open_source
from prefect_calibration.sources.probes import prediction_columns
from prefect_calibration.sources.source import Source
from prefect_calibration.text.formatting import format_span

MAX_SUITE_COLUMNS = 50
"""The limit on a drafted suite's columns, when the monitor lists no features or segments."""
MIN_SUITE_ROWS = 50
"""The smallest sample size that a drafted suite is designed for, unless windows are smaller.

The share of rows that may fail an expectation allows for chance in half a week's rows, or in this
many rows if that is more.
"""


class DraftSuite(NamedTuple):
    """Holds a Great Expectations suite that was drafted from the rows of the reference.

    Attributes:
        suite: The suite as JSON.
        span: The days from whose rows the suite was drafted.
        left_out: The failure messages of the expectations that were dropped because those rows
            themselves failed them.
    """

    suite: dict[str, Any]
    span: Window
    left_out: list[str]


def draft_suite(monitor: Monitor) -> DraftSuite:
    """Draft a Great Expectations suite that describes the predictions in the reference.

    The suite covers the monitor's features and segment columns. If the monitor has neither, the
    suite covers the columns of the predictions table that the settings do not mention.
    """
    with Job(monitor) as job:
        span, columns = _reference_span(job), _columns_to_describe(job)
    overrides = {"features": tuple(columns), "segments": ()}
    with Job(monitor.model_copy(update=overrides)) as job:
        candidates = list(_draft_expectations(job.source, span))
        failures = (
            run_suite(job.source, SuiteFile(candidates, ""), [span])[span] if candidates else []
        )
    passing = [
        each
        for each in candidates
        if not any(f"{each['type']} on {each['kwargs']['column']} failed" in f for f in failures)
    ]
    if not passing:
        raise InputError(
            "features: the predictions have no column that a suite could describe. Add the "
            "model's inputs to the table or query, and list them."
        )
    meta = {"reference": f"from {span.start}, before {span.end}"}
    return DraftSuite({"name": monitor.name, "meta": meta, "expectations": passing}, span, failures)


def _draft_expectations(source: Source, span: Window) -> Iterator[Expectation]:
    """Yield expectations for each feature, based on its distribution in the windows of `span`."""
    monitor, rows = source.monitor, source.row_query
    windows = list(windows_between(span.start, span.end, monitor.window))
    with source.connect() as connection:
        bins = choose_bins(connection, rows, span, monitor.features)
        counts = count_bins(connection, rows, bins, windows)
    is_included = np.array([not monitor.excludes_any_of(window) for window in windows])
    for name, column_bins in bins.items():
        bin_counts = counts[OVERALL][name][is_included] if counts else np.zeros((0, 1))
        bin_counts = bin_counts[bin_counts.sum(axis=1) > 0]
        if not len(bin_counts):
            raise InputError(
                f"reference: there are no predictions in {format_span(span)}. Set another."
            )
        window_rows = float(np.median(bin_counts.sum(axis=1)))
        weekly_rows = window_rows * min(7 / (windows[0].end - windows[0].start).days, 1)
        min_rows = max(weekly_rows / 2, min(window_rows, MIN_SUITE_ROWS))
        column_name, column_type = source.layout.predictions.columns[name]
        candidates = draft_expectations(column_name, column_bins, bin_counts, min_rows)
        # Booleans and dates were counted as text, which does not match their real values. They
        # therefore get only the expectation about nulls.
        yield from (
            candidates
            if column_type in (*NUMERIC_TYPES, "text")
            else (e for e in candidates if "null" in e["type"])
        )


def _reference_span(job: Job) -> Window:
    """Return the monitor's reference or, if it has none, the span of the source's first windows."""
    monitor = job.monitor
    if monitor.reference:
        return Window(monitor.reference.start, monitor.reference.before)
    if job.database.exists():
        with job.reading() as stored:
            if (pinned := stored.verdicts.reference()) and pinned.start < pinned.end:
                return pinned
    if (first_day := job.source.summarise().first_day) is None:
        raise InputError("predictions: there are no rows to write a suite from.")
    return provisional_reference(monitor, None, first_day)


def _columns_to_describe(job: Job) -> list[str]:
    """Return the names of the columns that a drafted suite should describe."""
    monitor = job.monitor
    if listed := list(dict.fromkeys((*monitor.features, *monitor.segments))):
        return listed
    used = {name.lower() for name in job.source.layout.predictions.columns}
    others = [name for name in prediction_columns(job.source) if name.lower() not in used]
    return others[:MAX_SUITE_COLUMNS] or [monitor.predictions.value]


def draft_monitor_file(source: str, file: Path, validation: Path | None = None) -> str:
    """Return the text of a new monitor file, with the tables and columns guessed from `source`.

    A URL that may contain a secret is replaced with a reference to an environment variable.

    Args:
        source: The database URL or the path of the data, as the user gave it.
        file: Where the text will be saved. If `source` is a relative path, it is rewritten to be
            relative to this file's folder.
        validation: A file that holds the model's validation set, to use as the reference.
    """
    connector = open_source(expand_env_vars(source, "source"), Path.cwd())
    predictions, outcomes, kind = guess = guess_tables(connector)
    reference = ""
    if validation:
        in_set = guess_tables(open_source(str(validation), Path.cwd()))
        predictions, outcomes, kind = guess = _with_names_from(in_set, guess)
        reference = _reference_lines(in_set, guess, _relative_to(str(validation), file))
    url, remark = connector.url, ""
    if "${" in source:
        pass
    elif isinstance(connector, FileConnector) or "://" not in source:
        source = _relative_to(source, file)
    elif connector.file and file.parent.resolve() != Path.cwd():
        source = f"{url.get_backend_name()}:///{connector.file}"
    elif url.password or (url.query and not connector.file):
        source, remark = "${WAREHOUSE_URL}", "export the URL by this name, as it may hold a secret"
    is_joined = outcomes.table != predictions.table
    lines = [
        f"name: {'my-model' if file.stem == 'monitor' else _yaml_scalar(file.stem)}",
        f"source: {_yaml_scalar(source)}{'  # ' * bool(remark)}{remark}",
        "",
        "predictions:",
        *([_guess_line("table", predictions.table, predictions)] if predictions.table else []),
        *([_guess_line("id", outcomes.id, predictions)] if is_joined else []),
        _guess_line("time", predictions.time, predictions),
        _guess_line("value", predictions.value, predictions),
        _setting_line(
            predictions, "scale", "percent  # or logit, unless the scores are from 0 to 1"
        ),
        "",
        "outcomes:",
        *([_guess_line("table", outcomes.table, outcomes)] if is_joined else []),
        _guess_line("value", outcomes.value, outcomes),
        "  # delay: 30 days  # required: how long outcomes take to be complete",
        _setting_line(
            outcomes, "event", "died  # unless the outcomes are 0/1, true/false or yes/no"
        ),
        "",
        "# kind: regression  # if the model predicts a quantity, and not a risk"
        if kind == ValueGuess.kind
        else f"kind: {kind}  # a guess",
    ]
    starter = files(__package__).joinpath("starter.yml").read_text(encoding="utf-8")
    header, footer = starter[: starter.index("\nname:")], starter[starter.index("\nwindow:") + 1 :]
    if reference:
        footer = re.sub(r"# A period in which.*\n.*\n", lambda _: reference, footer)
    return "\n".join([header, *lines, footer])


def _relative_to(path: str, file: Path) -> str:
    """Rewrite a relative path so that it starts at the folder of the monitor file."""
    is_absolute = Path(path).is_absolute() or path.startswith("~")
    return path if is_absolute else os.path.relpath(path, file.parent)


def _with_names_from(in_set: Guess, guess: Guess) -> Guess:
    """Correct the guesses at a source with the columns that were found in a validation set.

    A source that has only just gone live may have no rows to guess from.
    """
    tables = []
    for own, known in zip(guess[:2], in_set[:2], strict=True):
        names = [*known.value.values()] if isinstance(known.value, Mapping) else [known.value]
        is_shared = all(name in own.columns for name in names)
        tables.append(
            replace(own, value=known.value, settings=known.settings) if is_shared else own
        )
    return Guess(tables[0], tables[1], in_set.kind)


def _reference_lines(in_set: Guess, guess: Guess, path: str) -> str:
    """Return the YAML that makes a validation set the reference, and lists the shared features."""
    lines = ["reference:", f"  file: {_yaml_scalar(path)}"]
    for key, own, known in zip(("prediction", "outcome"), guess[:2], in_set[:2], strict=True):
        if known.value != own.value or not known.value:
            lines.append(_guess_line(key, known.value, known))
    for key, usual, own, known in zip(
        ("scale", "event"), ("probability", "1"), guess[:2], in_set[:2], strict=True
    ):
        if known.settings != own.settings:
            lines.append(f"  {key}: {_yaml_scalar(known.settings.get(key, usual))}  # a guess")
    features = shared_features(in_set, guess)
    lines.append(f"features: [{', '.join(map(_yaml_scalar, features))}]  # a guess")
    return "".join(f"{line}\n" for line in lines)


def _setting_line(table: TableGuess, key: str, example: str) -> str:
    """Return the YAML line of a guessed setting, or a comment that gives an example of it."""
    if key in table.settings:
        return f"  {key}: {_yaml_scalar(table.settings[key])}  # a guess"
    return f"  # {key}: {example}"


def _guess_line(key: str, name: str | Mapping[str, str] | None, table: TableGuess) -> str:
    """Return the YAML line that sets `key` to the guessed table or column `name`.

    If there is no guess, the line is a comment that lists the table's columns.
    """
    if isinstance(name, Mapping):
        pairs = (f"{_yaml_scalar(label)}: {_yaml_scalar(each)}" for label, each in name.items())
        return f"  {key}: {{{', '.join(pairs)}}}  # a guess"
    if name:
        return f"  {key}: {_yaml_scalar(name)}  # a guess"
    return (
        f"  # {key}:  # required: one of {', '.join(map(_yaml_scalar, list(table.columns)[:30]))}"
    )


def _yaml_scalar(value: str) -> str:
    """Format a string as a one-line YAML value, quoted if YAML could misread it."""
    is_plain = re.fullmatch(r"[\w./$][\w./${}:*-]*[\w/}]", value) and yaml.safe_load(value) == value
    return (
        value
        if is_plain
        else yaml.safe_dump(value, default_style='"', width=10**6, allow_unicode=True).strip()
    )
