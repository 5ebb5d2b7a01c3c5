"""Searching a column for the group of bins that differs most from the rest.

A change of level or slope shows in every feature that the model uses. So the model is first
recalibrated for everyone, and only what that leaves can point to a feature.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import comb, log

import numpy as np
from scipy.special import log_ndtr

from prefect_calibration.core.bins import MISSING
from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.drift.causes.column import (
    RIDGE,
    Column,
    Question,
    expected_now,
    keys_of,
    line_of,
    terms_of,
    weighed,
)
from prefect_calibration.drift.curve import quotient
from prefect_calibration.stats.logistic import FitError


def standing_out(question: Question, column: Column, columns: int) -> tuple[float, list[int]]:
    """The group of bins that differs most from the rest, and minus the log of its p-value once
    the search of so many columns is allowed for."""
    try:
        now = _Residuals(question, column, column.now)
    except FitError:
        return 0.0, []
    groups, ways = zip(*_groups(column, now), ([], 1.0), strict=True)
    member = np.array([np.isin(np.arange(len(column.bins)), group) for group in groups], float)
    size, variance = now.contrasts(member)
    if question.is_change:
        standing, doubt = _standing(question, column, member)
        size, variance = size - standing, variance + doubt
    people = member @ column.by_bin(column.now, column.now.people)
    # Bins and their complement differ alike. The cause is the side that is further off.
    cells, expected = weighed(column.now), expected_now(question, column)
    excess = column.by_bin(cells, cells.total - cells.weight * expected)
    information = column.by_bin(cells, cells.weight * question.family.information(expected))
    inside, rest = (np.abs(quotient(m @ excess, m @ information)) for m in (member, 1 - member))
    is_fit = (np.minimum(people, column.now.people.sum() - people) >= LEAST_GROUP) & (inside > rest)
    z = np.where(is_fit, np.abs(size) / np.sqrt(variance), 0)
    # Values that look broken are suspects before any outcome is seen, and need no search.
    suspects = column.foreign
    is_suspect = [bool(group) and set(group) <= set(suspects) for group in groups]
    searched = np.where(is_suspect, log(sum(is_suspect) or 1), np.array(ways) + log(columns))
    evidence = -log_ndtr(-z) - log(2) - searched
    best = int(evidence.round(6).argmax())
    return float(evidence[best]), groups[best]


def _standing(question: Question, column: Column, member: Floats) -> tuple[Floats, Floats]:
    """How each group differed from the rest in the reference already, and the variance of that."""
    prior = np.full(len(member), question.tolerance**2)
    try:
        size, variance = _Residuals(question, column, column.reference).contrasts(member)
    except FitError:
        return 0 * prior, prior
    prior = np.maximum(prior, size**2 - variance)
    trust = prior / (prior + variance)
    # Rows that were always off are a cause of drift as far as they have become more common.
    then, now = (member @ column.shares(cells) for cells in (column.reference, column.now))
    kept = np.minimum(quotient(then, now), 1)
    return kept * trust * size, kept**2 * prior * (1 - trust)


def _groups(column: Column, now: "_Residuals") -> Iterator[tuple[list[int], float]]:
    """Each with the log of the number of groups that it stands for."""
    filled = [place for place in column.bins.in_order if now.information[place] > 0]
    if column.bins.levels is None:
        ranged = [place for place in filled if place != MISSING]
        spans = [ranged[i:j] for j in range(len(ranged) + 1) for i in range(j)]
        spans += [[MISSING]] * (MISSING in filled)
        yield from ((span, log(len(spans))) for span in spans)
        return
    rising = sorted(filled, key=lambda place: now.excess[place] / now.information[place])
    for count in range(1, len(filled)):
        ways = log(comb(len(filled), count) * count * (count + 1))
        for ends in (rising[:count], rising[-count:]):
            yield [place for place in filled if place in ends], ways
    yield from (([place], log(2 * len(filled))) for place in filled)


class _Residuals:
    """What is left in each bin once every band of the score has a level of its own."""

    def __init__(self, question: Question, column: Column, tally: Tally) -> None:
        family, cells = question.family, weighed(tally)
        if not len(cells):
            raise FitError("there are no rows")
        bands = keys_of(cells, "band")
        design = np.column_stack([terms_of(family, cells), bands[:, None] == np.unique(bands)[1:]])
        offset = line_of(family, cells)
        fitted = family.link.mean(offset + design @ family.fit(design, cells, offset, RIDGE))
        self._weights = cells.weight * family.information(fitted)
        self._errors = cells.total - cells.weight * fitted
        self._variance = family.variance(replace(cells, prediction=fitted))
        self._design, self._bins, self._inflation = (
            design,
            keys_of(cells, "bin"),
            question.inflation,
        )
        self.excess = column.by_bin(cells, self._errors)
        self.information = column.by_bin(cells, self._weights)

    def contrasts(self, member: Floats) -> tuple[Floats, Floats]:
        """For each row of `member`: how far its bins lie from the others, and the variance."""
        root, own = np.sqrt(self._weights)[:, None], member.T[self._bins]
        own = own - self._design @ np.linalg.lstsq(self._design * root, own * root, rcond=1e-8)[0]
        information = self._weights @ own**2
        # Few rows can show too small a scatter of their own.
        dispersion = self._variance.sum() / self._weights.sum()
        variance = self._inflation * np.maximum(self._variance @ own**2, dispersion * information)
        is_told_apart = (information > 1e-9 * self._weights.sum()) & (variance > 0)
        size = np.where(is_told_apart, quotient(self._errors @ own, information), 0)
        return size, np.where(is_told_apart, quotient(variance, information**2), np.inf)
