"""Naming the rows at fault, if some stand out and account for it, or come from a broken feed."""

from collections.abc import Sequence
from dataclasses import replace
from math import log
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.drift.causes.broken_input import (
    displaces_the_rest,
)
from prefect_calibration.drift.causes.column import (
    Column,
    Question,
    expected_now,
    keys_of,
    line_of,
    terms_of,
    weighed,
)
from prefect_calibration.drift.causes.search import standing_out

ALPHA = 0.05
"""The chance of naming any column, at one look, where the change is general."""
LOOKS = (0, 1, 3, 7)
"""So many windows after an incident opened, its cause is looked for, until one is found."""
_SPARED = 0.05
"""Of a range's excess, at each end."""


class Misfit(NamedTuple):
    """How far some rows lie from what was expected of them.

    Attributes:
        size: the root mean square of level and slope together, on the line, less what chance gives.
    """

    excess: float
    information: float
    size: float
    is_sure: bool


class Cause(NamedTuple):
    """The bins `places` of a column, in the order in which they are shown.

    Attributes:
        inside, rest: against the reference, if the question is about a change.
        rest_as_stated: against the stated risks. None where no rows are left to compare.
    """

    column: Column
    places: list[int]
    inside: Misfit
    rest: Misfit
    rest_as_stated: Misfit | None
    is_broken: bool


def find_cause(question: Question, columns: Sequence[Column]) -> Cause | None:
    """None if no column stands out."""
    columns = [each for each in columns if each.now.weight.sum() > 0]
    found = [(*standing_out(question, column, len(columns)), column) for column in columns]
    named = [
        blame(question, column, _trimmed(question, column, places))
        for evidence, places, column in sorted(found, key=lambda each: -each[0])
        if evidence > -log(ALPHA) and _accounts_for_it(blame(question, column, places))
    ]
    if named and named[0].is_broken:
        return named[0]
    return _broken_for_everyone(question, columns) or next(iter(named), None)


def blame(question: Question, column: Column, places: list[int]) -> Cause:
    """How far off these bins are, and how far the other rows."""
    family, cells = question.family, weighed(column.now)
    is_inside, expected = np.isin(keys_of(cells, "bin"), places), expected_now(question, column)
    inside, rest = (_misfit(question, cells[at], expected[at]) for at in (is_inside, ~is_inside))
    others = cells[~is_inside]
    as_stated = None
    if others.people.sum() >= LEAST_GROUP:
        as_stated = _misfit(question, others, family.link.mean(line_of(family, others)))
    shares, foreign = column.shares(column.now), np.intersect1d(column.foreign, places)
    is_broken = shares[foreign.astype(int)].sum() > shares[places].sum() / 2
    return Cause(column, places, inside, rest, as_stated, bool(is_broken))


def _accounts_for_it(cause: Cause) -> bool:
    """Whether they are twice as far off as the rest, and hold more of the misfit."""
    inside, rest = cause.inside, cause.rest
    holds_more = inside.information * inside.size**2 > rest.information * rest.size**2
    return holds_more and inside.size > 2 * rest.size


def _trimmed(question: Question, column: Column, places: list[int]) -> list[int]:
    """A range without the ends that add little to its excess, such as those of nearly no risk."""
    cells = weighed(column.now)
    excess = column.by_bin(cells, cells.total - cells.weight * expected_now(question, column))
    parts, kept = excess / (excess[places].sum() or 1), list(places)
    people = column.by_bin(column.now, column.now.people)
    for end in (0, -1) if column.bins.levels is None else ():
        spared = 0.0
        while people[kept].sum() - people[kept[end]] >= LEAST_GROUP:
            if (spared := spared + parts[kept[end]]) > _SPARED:
                break
            kept.pop(end)
    return kept


def _broken_for_everyone(question: Question, columns: Sequence[Column]) -> Cause | None:
    """An input that is broken in nearly every row leaves none to compare it with. It is named if
    the scores have moved, which a column such as the date of the row does not explain."""
    for column in columns:
        if column.is_segment or not len(column.reference):
            continue
        shares = column.shares(column.reference), column.shares(column.now)
        if (places := displaces_the_rest(column.bins, *shares)) and _scores_moved(question, column):
            return blame(question, column, places)._replace(is_broken=True)
    return None


def _scores_moved(question: Question, column: Column) -> bool:
    """Whether their mean or spread has moved by enough to explain a good part of the fault."""
    family, moments = question.family, []
    for cells in map(weighed, (column.reference, column.now)):
        line = line_of(family, cells)
        spread = np.average(
            (line - np.average(line, weights=cells.weight)) ** 2, weights=cells.weight
        )
        moments.append([*family.link.line(np.array(cells.means)), np.log(max(spread, 1e-300)) / 2])
    predicted, observed, spread = np.diff(moments, axis=0)[0]
    is_level = abs(predicted) > max(question.tolerance / 2, abs(observed))
    return bool(is_level or abs(spread) > 0.15)


def _misfit(question: Question, cells: Tally, expected: Floats) -> Misfit:
    family = question.family
    weights = cells.weight * family.information(expected)
    if not weights.sum() > 0:
        return Misfit(0.0, 0.0, 0.0, False)
    errors, terms = cells.total - cells.weight * expected, terms_of(family, cells)
    score = errors @ terms
    explained = score @ np.linalg.pinv(terms.T * weights @ terms, 1e-8) @ score
    by_chance = question.inflation * family.variance(replace(cells, prediction=expected)).sum()
    by_chance /= weights.sum()
    size = np.sqrt(max(explained - 2 * by_chance, 0) / weights.sum())
    # Chi-square with two degrees of freedom, at 1%.
    is_sure = explained > -2 * log(0.01) * by_chance
    return Misfit(float(errors.sum()), float(weights.sum()), float(size), bool(is_sure))
