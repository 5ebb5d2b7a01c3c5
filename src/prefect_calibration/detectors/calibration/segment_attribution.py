"""Decides which segments a calibration error comes from, and which segments only reflect it.

For example, an error in one hospital also shows, diluted, in the segments of every sex and race.
The segments of one column do not overlap. So if an error comes from some segments of a column, the
other segments of that column show no error.
"""

from bisect import bisect_left, bisect_right
from datetime import date
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from prefect_calibration.core.tally import Floats, Ints
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.detectors.calibration.reference_fit import TERMS, ReferenceFits
from prefect_calibration.detectors.calibration.score_test import (
    FITTED,
    PERFECT,
    segment_sums,
    window_sums,
)
from prefect_calibration.stats.stack import divide_or_zero
from prefect_calibration.timeline.periods import SegmentTimelines


class DeviationSpan(NamedTuple):
    """Identifies a calibration error whose origin is to be sought among the segments.

    Attributes:
        since: The first day of the first window.
        last: The first day of the last window.
        term: The index of the term that deviates.
        sign: The direction of the deviation, 1 or -1.
        is_change: Whether the deviation is from the reference. Otherwise it is from perfect
            calibration.
        tolerance: The tolerance of the term.
    """

    since: date
    last: date
    term: int
    sign: float
    is_change: bool
    tolerance: float


class Attribution(NamedTuple):
    """Names the segments that a calibration error comes from, and those that only reflect it.

    A segment reflects an error if it shows the error only because it shares rows with another
    segment. For example, `sex=F` reflects an error in `hospital=East`.

    Attributes:
        sources: The segments that the error comes from. They belong to one column, whose other
            segments show no significant error.
        explained_by: Maps each segment that only reflects the error to the segments whose error it
            reflects.
        shared: The segments that merely share an error of the whole model, since they deviate no
            more than the segment `all`. The list is empty unless `all` deviates by more than the
            tolerance.
    """

    sources: list[str]
    explained_by: dict[str, list[str]]
    shared: list[str]


class SegmentAttribution:
    """Finds which segments a calibration error comes from, within one model and class.

    A segment's timeline is built only when it is first needed.
    """

    def __init__(self, segments: SegmentTimelines) -> None:
        self.series, self._timeline_of = segments.series, segments.timeline_of
        self._segments_by_column = [
            np.array([index for index, each in enumerate(self.series) if each.column == column])
            for column in dict.fromkeys(each.column for each in self.series[1:])
        ]

    @cached_property
    def overall_fits(self) -> ReferenceFits:
        """The fitted references of the segment `all`."""
        return ReferenceFits(self._timeline_of(self.series[0]))

    def attribute(self, deviation: DeviationSpan) -> Attribution:
        """Find the segments that a deviation comes from, and those that it only spills into.

        Suppose that `site=East` deviates significantly more than the other sites. A segment of
        another column, such as `sex=F`, is then explained by `site=East` if its own deviation is
        weaker and could come from the rows that the two share. The column with the strongest
        evidence is considered first.
        """
        if not self._segments_by_column:
            return Attribution([], {}, [])
        starts, sums = self._sums
        span = slice(bisect_left(starts, deviation.since), bisect_right(starts, deviation.last))
        pooled = sums[:, :, FITTED if deviation.is_change else PERFECT, span].sum(axis=2)
        residual_sum, information, variance, reference_error = pooled.transpose(1, 0, 2)
        variance = variance + reference_error**2
        totals = np.array([residual_sum, information, variance])
        term_totals = totals[..., deviation.term] * [[deviation.sign], [1], [1]]
        size, se = _estimate(term_totals)
        term_information = information[:, deviation.term]
        # The first series is the segment `all`.
        z_scores, surplus = size / se, size - size[0]

        sources: list[str] = []
        follows: dict[str, list[str]] = {}
        outliers = [
            (_outlying_segments(totals, column), column) for column in self._segments_by_column
        ]
        for (outlier_z, outlying), column in sorted(outliers, key=lambda each: -each[0][0]):
            outlying = np.array([i for i in outlying if self.series[i].name not in follows], int)
            if not len(outlying):
                continue
            names = [self.series[index].name for index in outlying]
            rest = np.setdiff1d(column, outlying)
            rest_residual_sum, _, rest_variance = term_totals[:, rest].sum(axis=1)
            outlier_size, outlier_se = _estimate(term_totals[:, outlying].sum(axis=1))
            is_rest_ok = rest_residual_sum < TUNING.attribution_z * np.sqrt(rest_variance)
            if is_rest_ok and not sources and outlier_size > TUNING.attribution_z * outlier_se:
                sources = names
            # A segment can deviate more than `all` just by containing more of the outlying
            # segments' rows. If it had an error of its own, that surplus would also show outside
            # the outlying segments.
            is_explained = is_rest_ok | (rest_residual_sum < surplus * term_information / 10)
            is_explained &= size < outlier_size + TUNING.attribution_z * np.hypot(se, outlier_se)
            is_explained |= surplus < TUNING.attribution_z * se
            is_explained &= (z_scores > TUNING.attribution_z - 1) & (z_scores < outlier_z)
            is_explained[[0, *column]] = False
            for index in np.flatnonzero(is_explained):
                follows.setdefault(self.series[index].name, names)
        is_shared = (
            (surplus < TUNING.attribution_z * se)
            & (z_scores <= z_scores[0])
            & (size[0] > deviation.tolerance)
        )
        shared = [self.series[index].name for index in np.flatnonzero(is_shared) if index]
        return Attribution(sources, follows, shared)

    @cached_property
    def _sums(self) -> tuple[list[date], Floats]:
        """A pair: the first day of each window, and the score test's sums for every segment.

        The sums are the results of `segment_sums`, in one array with the axes series, sum, curve,
        window and term. The reference's windows are included.
        """
        by_series = []
        for series in self.series:
            reference_fits = self.overall_fits
            if not series.is_overall:
                reference_fits = ReferenceFits(self._timeline_of(series), self.overall_fits)
            periods = [*reference_fits.timeline.reference.periods, *reference_fits.timeline.periods]
            parts = []
            for reference_fit, group in groupby(periods, lambda p: reference_fits.on(p.start)):  # noqa: B023
                tallies = [p.tally if p.is_usable else p.tally[:0] for p in group]
                sums = np.zeros((4, 2, len(tallies), TERMS))
                parts.append(
                    segment_sums(reference_fit, window_sums(reference_fit, tallies))
                    if reference_fit
                    else sums
                )
            by_series.append(np.concatenate(parts, axis=2))
        return [period.window.start for period in periods], np.array(by_series)


def _estimate(sums: Floats) -> tuple[Floats, Floats]:
    """Return the estimated deviation, residual sum / information, and its standard error.

    Args:
        sums: The residual sum, its Fisher information and its variance, along the first axis.
    """
    residual_sum, information, variance = sums
    se = divide_or_zero(np.sqrt(variance), information)
    return divide_or_zero(residual_sum, information), np.where(se > 0, se, np.inf)


def _outlying_segments(totals: Floats, column: Ints) -> tuple[float, Ints]:
    """Find the segments that deviate significantly more than the rest of their column.

    The comparison uses the term in which the difference between segments is clearest.

    Args:
        totals: An array with the axes sum, series and term. The sums are the residual sum, its
            Fisher information and its variance.
        column: The indexes of the series that are the column's segments.

    Returns:
        The absolute z-score of the outlying segments' pooled deviation, and their series indexes.
    """
    column_totals = totals[:, column]
    size, se = _estimate(column_totals)
    rest, rest_se = _estimate(column_totals.sum(axis=1, keepdims=True) - column_totals)
    contrast = np.sign(size) * (size - rest) / np.hypot(se, rest_se)
    contrast = np.where(np.abs(size) > TUNING.attribution_z * se, contrast, 0)
    index, term = np.unravel_index(contrast.argmax(), contrast.shape)
    is_outlying = (contrast[:, term] > TUNING.attribution_z) & (
        size[:, term] * size[index, term] > 0
    )
    pooled, pooled_se = _estimate(column_totals[:, is_outlying, term].sum(axis=1))
    return float(abs(pooled) / pooled_se), column[is_outlying]
