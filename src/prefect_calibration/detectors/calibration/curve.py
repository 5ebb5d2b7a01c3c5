"""A calibration curve, and the sums that say how far outcomes lie from it.

The curve has four terms in the standardised score z: 1, z, z² and z³. They measure level, slope
and, the last two, shape. Whatever runs on later windows avoids matrix products, whose rounding
depends on how many windows are taken at once: a resumed run must equal a replay to the last bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from math import sqrt
from typing import NamedTuple, Self

import numpy as np

from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.detectors.calibration.seasons import Seasons
from prefect_calibration.families.base import Family
from prefect_calibration.stats.sampling import is_weighted
from prefect_calibration.stats.weighted import quotient

INDICATORS = ("level", "slope", "shape", "shape")
"""What each term measures."""

TERMS = len(INDICATORS)


@dataclass(frozen=True, eq=False)
class Curve:
    """The expected outcome of each prediction. Zero coefficients are perfect calibration."""

    family: Family
    centre: float
    spread: float
    coefficients: Floats
    seasons: Seasons | None = None

    @classmethod
    def stated(cls, family: Family, tally: Tally) -> Self:
        """Perfect calibration, with its terms scaled to the scores of `tally`."""
        score = family.line(tally)
        weights = tally.weight * family.information(family.link.mean(score))
        centre = float(np.average(score, weights=weights))
        spread = sqrt(np.average((score - centre) ** 2, weights=weights))
        is_constant = spread <= 1e-9 * abs(centre)
        return cls(family, centre, 1.0 if is_constant else spread, np.zeros(TERMS))

    def fitted(self, tally: Tally, seasons: Seasons | None = None) -> Self:
        family = self.family
        score = family.line(tally)
        weights = tally.weight * family.information(family.link.mean(score))
        terms = self.terms(score)
        if np.ptp(score) <= 1e-9 * abs(self.centre):
            terms[1:] = 0
        mixing, norms = orthogonalise((terms * weights) @ terms.T / weights.sum())
        orthonormal = mixing[norms > 0] / np.sqrt(norms[norms > 0, None])
        offset = score + seasons.on(tally.day) if seasons else score
        fitted = family.fit((orthonormal @ terms).T, tally, offset, ridge=1.0)
        return replace(self, coefficients=fitted @ orthonormal, seasons=seasons)

    @property
    def perfect(self) -> Self:
        return replace(self, coefficients=np.zeros(TERMS), seasons=None)

    def terms(self, score: Floats) -> Floats:
        # Clipping keeps a few extreme scores from deciding the slope or the shape.
        z = np.clip((score - self.centre) / self.spread, -4, 4)
        inner = np.clip(z, -2, 2)
        square = inner * inner
        return np.array([np.ones_like(z), z, square, square * inner])

    def corrected(self, score: Floats, terms: Floats, day: Ints) -> Floats:
        """The score that the curve puts in place of the model's."""
        for coefficient, term in zip(self.coefficients, terms, strict=True):
            if coefficient:
                score = score + coefficient * term
        return score + self.seasons.on(day) if self.seasons else score


class Days(NamedTuple):
    """Sums for each term (first axis) and each day with rows (last axis).

    Within a block of days, each term is made orthogonal to those before it, so that a change of
    level or of case mix does not pass for a change of slope.

    Attributes:
        block: the block that each day belongs to.
        excess: the sum of term x (outcome - expected).
        information: how fast `excess` grows with the term's coefficient.
        scatter: the sum of (term x error)², where the family needs it.
        overlap: how `excess` moves with each of the curve's coefficients (second axis).
        mixing: the orthogonal terms as sums of the curve's (second axis), for each block.
    """

    block: Ints
    day: Ints
    excess: Floats
    information: Floats
    scatter: Floats
    overlap: Floats
    mixing: Floats


def sum_days(curves: Sequence[Curve], blocks: Sequence[Tally]) -> list[Days]:
    """Compare `blocks`, not all empty, with each of some curves that share their terms."""
    block = np.repeat(np.arange(len(blocks)), [len(tally) for tally in blocks])
    tally = Tally.sum(blocks)
    key = (block << 32) + tally.day
    if (key[1:] < key[:-1]).any():
        order = np.argsort(key, kind="stable")
        tally, key = tally[order], key[order]
    firsts = np.flatnonzero(np.append(True, key[1:] != key[:-1]))
    block = block[firsts]
    is_first_day = np.append(True, block[1:] != block[:-1])
    position = np.cumsum(is_first_day) - 1

    family = curves[0].family
    score = family.line(tally)
    terms = curves[0].terms(score)
    sums = []
    for curve in curves:
        expected = family.link.mean(curve.corrected(score, terms, tally.day))
        errors = np.add.reduceat(terms * (tally.total - tally.weight * expected), firsts, axis=1)
        products = _products(terms, tally.weight * family.information(expected), firsts)
        mixing, norms = orthogonalise(np.add.reduceat(products, np.flatnonzero(is_first_day), -1))
        mixing = mixing * (norms > 0)[:, None]
        daily = mixing[..., position]
        overlap = _times(daily, products)
        squares = _squared_errors(family, tally, expected, firsts[is_first_day])
        information = np.maximum((overlap * daily).sum(axis=1), 0)
        scatter = np.zeros_like(information)
        if squares is not None:
            scatter = (_times(daily, _products(terms, squares, firsts)) * daily).sum(axis=1)
        excess = (daily * errors).sum(axis=1)
        sums.append(Days(block, tally.day[firsts], excess, information, scatter, overlap, mixing))
    return sums


def _squared_errors(family: Family, tally: Tally, expected: Floats, starts: Ints) -> Floats | None:
    """Each block may have been sampled in its own way."""
    if not is_weighted(tally):
        return family.squared_errors(tally, expected)
    blocks = map(slice, starts, [*starts[1:], None])
    return np.hstack([np.asarray(family.squared_errors(tally[at], expected[at])) for at in blocks])


def orthogonalise(products: Floats) -> tuple[Floats, Floats]:
    """Gram-Schmidt on inner products (first two axes): the new terms and their squared norms.

    A term that adds nothing, as with a score of three distinct values, gets a norm of zero.
    """
    mixing, norms = np.zeros_like(products), np.zeros_like(products[0])
    for term in range(TERMS):
        mixing[term, term] = 1
        norm = products[term, term]
        for earlier in range(term):
            shared = (mixing[earlier] * products[term]).sum(axis=0)
            share = quotient(shared, norms[earlier])
            mixing[term] -= share * mixing[earlier]
            norm = norm - share * shared
        norms[term] = np.where(norm > 1e-7 * (products[term, term] + products[0, 0]), norm, 0)
    return mixing, norms


def _products(terms: Floats, weights: Floats, firsts: Ints) -> Floats:
    sums = np.empty((TERMS, TERMS, len(firsts)))
    weighted = terms * weights
    for a, b in combinations_with_replacement(range(TERMS), 2):
        sums[a, b] = sums[b, a] = np.add.reduceat(weighted[a] * terms[b], firsts)
    return sums


def _times(left: Floats, right: Floats) -> Floats:
    product: Floats = (left[:, :, None] * right).sum(axis=1)
    return product
