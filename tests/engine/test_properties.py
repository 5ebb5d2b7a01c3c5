"""Any combination of settings and degenerate rows ends in results or in a clear error."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.verdicts import UNUSABLE_STATUSES
from prefect_calibration.errors import InputError
from tests.dialects.cases import CASES, WEEKS, choose, tables
from tests.site import week

SETTINGS = [
    {"segments": ["site"]},
    {"features": ["age", "site"]},
    {"predictions": {"version": "model"}},
    {"predictions": {"challengers": ["rival"]}},
    {"predictions": {"weight": "weight"}},
    {"predictions": {"person": "person"}},
    {"predictions": {"repeats": "first"}},
    {"reference": "perfect"},
    {"reference": None},
    {"window": "day"},
    {"drift": {"limits": {"slope": {"min": 0.9, "max_drop": 0.1}}}},
    {"recalibration": {"approval": "auto", "logged": "raw"}},
    {"exclude": [{"from": week(4), "before": week(5), "why": "Test patients"}]},
]
RECALIBRATION_SETTINGS = [
    {},
    {"drift": {"direction": "understated"}},
    {"segments": ["site"], "recalibration": {"by": ["site"]}},
    {"features": ["age"], "recalibration": {"by": ["age"], "approval": "auto", "logged": "raw"}},
]


def constant_scores(scores, results, at):
    scores.loc[at, ["risk", "p_home", "p_moved"]] = 0.2, 0.5, 0.3


def identical_challenger(scores, results, at):
    scores.loc[at, "rival"] = scores.risk


def no_events(scores, results, at):
    results.loc[at, ["died", "claims", "label"]] = 0, 0, "home"


def only_events(scores, results, at):
    results.loc[at, ["died", "claims", "label"]] = 1, 1, "Died"


def perfect_ranking(scores, results, at):
    results.loc[at, "died"] = results.loc[at, "claims"] = (scores.risk > 0.2).astype(int)


def no_outcomes(scores, results, at):
    results.loc[at, "id"] = 0


def no_rows(scores, results, at):
    scores.loc[at, "id"] = 0


def a_few_rows(scores, results, at):
    scores.loc[at[at % 300 > 0], "id"] = 0


def blank_columns(scores, results, at):
    scores.loc[at, ["site", "age", "model", "rival", "person"]] = None


def constant_columns(scores, results, at):
    scores.loc[at, ["site", "age", "model", "person"]] = "north", 50, "1.1", "01"


DEGENERATIONS = [
    *(constant_scores, identical_challenger, no_events, only_events, perfect_ranking),
    *(no_outcomes, no_rows, a_few_rows, blank_columns, constant_columns),
]
SPANS = [(0, WEEKS), (0, 3), (3, WEEKS), (WEEKS - 1, WEEKS)]
PURGES = [
    "DELETE FROM case_scores WHERE at < '{}'",
    "DELETE FROM case_results WHERE noted < '{}'",
    "UPDATE case_scores SET id = NULL WHERE at < '{}'",
    "UPDATE case_scores SET site = NULL, age = NULL, model = NULL, person = NULL WHERE at < '{}'",
]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def set_up(site, random):
    """Choose a kind of monitor, a degenerate part of its rows, and settings that go together."""
    scores, results = tables().values()
    first, last = (pd.Timestamp(week(number)) for number in pick(random, SPANS))
    pick(random, DEGENERATIONS)(scores, results, scores.index[scores["at"].between(first, last)])
    # The id 0 marks a row that is to be left out.
    site.write("case_scores", scores[scores.id > 0])
    site.write("case_results", results[results.id > 0])
    choose(site, pick(random, list(CASES)))
    for choices in [SETTINGS] * 4 + [RECALIBRATION_SETTINGS]:
        valid = dict(site.settings)
        try:
            site.set(**pick(random, choices))
            site.monitor  # noqa: B018
        except InputError:
            site.settings = valid


def usable_rows(site):
    results = (
        each for each in site.store.history() if each.verdict.status not in UNUSABLE_STATUSES
    )
    return {(each.segment, each.verdict.window): each.panel.rows for each in results}


def check(site, seed):
    random = np.random.default_rng(seed)
    set_up(site, random)
    with suppress(InputError):
        site.run(as_of=week(WEEKS - 1))
    before = usable_rows(site)
    site.sql(pick(random, PURGES).format(week(3)))
    with suppress(InputError):
        site.run(as_of=week(WEEKS + 1))
    after = {(each.segment, each.verdict.window): each.panel.rows for each in site.store.history()}
    assert [key for key, rows in before.items() if after[key] < rows] == []
    for each in site.store.history():
        assert each.verdict.reasons
        assert all(
            m.reason if m.value is None else np.isfinite(m.value)
            for m in each.panel.metrics.values()
        )
    for command in ("status", "history", "incidents", "audit", "compare", "report"):
        # The command lets any exception through that it cannot explain.
        assert site.command(command, "CONFIG").exit_code in (0, 2)


# Seed 42 has windows in which everyone is censored, and 63 has a rate that is always 0.
@pytest.mark.long
@pytest.mark.parametrize("seed", [*range(20), 42, 63])
def test_no_traceback_and_no_lost_rows(site, seed):
    check(site, seed)
