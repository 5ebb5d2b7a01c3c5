"""Searches the features and segment columns for the rows that account for an incident.

If the intercept or slope changes for all rows alike, every feature that the model uses appears to
be related to the error. So the search first recalibrates the scores for all rows together. Only the
error that remains can point to a feature.

The search also tells a broken input from a changing population. A broken input is a feature whose
data has become faulty, for example through a change of unit or a default value. It puts rows where
the reference had hardly any, or piles them on one value. A changing population only moves rows into
neighbouring bins.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import comb, log
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.core.window_data import (
    ABOVE_BIN,
    BELOW_BIN,
    FIRST_BIN,
    MISSING_BIN,
    Bins,
    merge_by_keys,
)
from prefect_calibration.families.base import Family, are_grades
from prefect_calibration.stats.logistic import FitError
from prefect_calibration.stats.stack import divide_or_zero, quantiles

BROKEN_GROWTH_FACTOR = 5.0
"""The factor by which a bin's share of the rows must grow to suggest a broken input."""
SPIKE_GROWTH_FACTOR = 2.0
"""The factor by which a numeric bin must outgrow its neighbours to suggest a broken input.

It applies in place of `BROKEN_GROWTH_FACTOR` to a bin that covers several values within the
reference's range.
"""
DOMINANT_SHARE = 0.8
"""The share of the rows that one bin must hold for an input to count as broken in all rows."""
MIN_SHARE_GAIN = 0.01
"""The minimum absolute rise in a bin's share of the rows that can suggest a broken input."""
_MIN_REFERENCE_SHARE = 0.002
"""The floor on a bin's share in the reference, which keeps the bin's growth factor finite."""

BAND_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95)
"""The quantiles of the reference's scores that divide the scores into bands."""
RIDGE = 0.01
"""The ridge penalty that keeps a fit finite when a band of scores has no events."""
ALPHA = 0.05
"""The probability that one search names a cause when the change affects all rows alike."""
SEARCH_SCHEDULE = (0, 1, 3, 7)
"""When to search for a cause, as numbers of windows after the incident opened.

The searches stop once a cause is found.
"""
_MAX_TRIMMED_SHARE = 0.05
"""The largest share of a range's residual sum that may be trimmed from each end of the range."""


class ModalValue(NamedTuple):
    """A numeric feature's most common value during an incident, and the share of rows with it."""

    value: float
    share: float


def find_broken_bins(
    bins: Bins, reference_shares: Floats, current_shares: Floats, mode: ModalValue | None
) -> list[int]:
    """Return the indexes of the bins that grew so abruptly that the feature is probably faulty.

    A numeric bin within the reference's range needs further proof: most of the rows that it gained
    must share one value, as when a default replaces real data.

    Args:
        reference_shares: Each bin's share of the rows in the reference.
        current_shares: Each bin's share of the rows now.
        mode: The feature's most common value now, which supplies that proof. If it is None, no
            numeric bin within the reference's range is returned.
    """
    spiked = find_spiked_bins(bins, reference_shares, current_shares)
    broken = [
        index
        for index in _abnormally_grown_bins(bins, reference_shares, current_shares)
        if index not in spiked
    ]
    if mode:
        # A new group of people can also enlarge one bin, but only a default puts all the new rows
        # on one value.
        index = FIRST_BIN + int(np.searchsorted(bins.tolerant_edges[1:], mode.value))
        if index in spiked and mode.share > (current_shares[index] - reference_shares[index]) / 2:
            broken.append(index)
    return broken


def find_spiked_bins(bins: Bins, reference_shares: Floats, current_shares: Floats) -> list[int]:
    """Return the bins of a numeric feature that gained rows far faster than their neighbours.

    The bins for missing values and for values outside the reference's range are never returned.
    """
    return [
        index
        for index in _abnormally_grown_bins(bins, reference_shares, current_shares)
        if bins.edges and index >= FIRST_BIN
    ]


def _abnormally_grown_bins(
    bins: Bins, reference_shares: Floats, current_shares: Floats
) -> list[int]:
    """Return the bins whose share of the rows grew so abruptly that the feature may be faulty."""
    grown = (
        index
        for index in bins.display_order
        if current_shares[index] - reference_shares[index] >= MIN_SHARE_GAIN
    )
    return [
        index
        for index in grown
        if _has_abnormal_growth(bins, reference_shares, current_shares, index)
    ]


def find_dominant_bin(bins: Bins, reference_shares: Floats, current_shares: Floats) -> list[int]:
    """Find a bin that now holds nearly all rows, but held far fewer in the reference.

    This suggests that the feature is faulty in every row, for example because it is always missing.
    The result is a list of that bin's index, or an empty list if there is no such bin.
    """
    index = int(current_shares.argmax())
    dominates = (
        current_shares[index] >= DOMINANT_SHARE
        and BROKEN_GROWTH_FACTOR * (1 - current_shares[index]) < 1 - reference_shares[index]
    )
    return [index] if dominates and reference_shares[index] < 0.95 else []


def _has_abnormal_growth(
    bins: Bins, reference_shares: Floats, current_shares: Floats, index: int
) -> bool:
    """Return whether a bin's share of the rows grew so abruptly that the feature may be faulty.

    Growth is the current share divided by the share in the reference. For a category, or for the
    bin of missing values, it is abnormal if it reaches `BROKEN_GROWTH_FACTOR`. For a range of
    numbers, it is abnormal if it far exceeds the growth of the neighbouring bins. A real change in
    the population would enlarge those too.
    """
    growth = current_shares / np.maximum(reference_shares, _MIN_REFERENCE_SHARE)
    if bins.levels is not None or index == MISSING_BIN or not bins.edges:
        return bool(growth[index] >= BROKEN_GROWTH_FACTOR)
    order = [BELOW_BIN, *range(FIRST_BIN, len(bins)), ABOVE_BIN]
    position = order.index(index)
    neighbours = [each for each in order[max(position - 1, 0) : position + 2] if each != index]
    # A tail that grows together with its neighbour indicates a changing population.
    is_one_value = (
        bins.is_whole and index >= FIRST_BIN and np.diff(bins.edges)[index - FIRST_BIN] <= 1
    )
    min_factor = BROKEN_GROWTH_FACTOR if index < FIRST_BIN or is_one_value else SPIKE_GROWTH_FACTOR
    neighbour_growth = max((growth[each] for each in neighbours if each >= FIRST_BIN), default=1.0)
    return bool(
        growth[index] >= min_factor * neighbour_growth and growth[index] >= min_factor / 2 + 0.5
    )


@dataclass(frozen=True)
class BinnedColumn:
    """Holds the rows of one series, grouped into the bins of one feature or segment column.

    Each cell of the tallies `current` and `reference` carries two indexes, as tally columns. `bin`
    says which bin of the feature or segment column its rows are in. `band` says which range of
    scores they are in.

    Attributes:
        current: The rows of the incident's windows.
        reference: The rows of the reference. The tally is empty if there is no reference.
        is_score: Whether the bins are the grades of a graded score, and not a column's values.
        mode: The most common value of a numeric feature in the incident's windows. It is needed
            only if one bin has grown far faster than its neighbours (see `has_spike`).
    """

    name: str
    bins: Bins
    current: Tally
    reference: Tally
    is_segment: bool = False
    mode: ModalValue | None = None
    is_score: bool = False

    def sum_by_bin(self, cells: Tally, values: Floats) -> Floats:
        """Sum `values`, which has one entry for each cell, within each bin."""
        return np.bincount(index_column(cells, "bin"), values, len(self.bins)).astype(np.float64)

    def shares(self, cells: Tally) -> Floats:
        """Return each bin's share of the rows in `cells`."""
        return self.sum_by_bin(cells, cells.rows) / (cells.rows.sum() or 1)

    @property
    def has_spike(self) -> bool:
        """Whether one bin of a numeric feature has gained rows far faster than its neighbours.

        If so, the caller must set `mode`, the feature's most common value. Gained rows that share
        this value suggest a default in place of real data, and not a new group of people.
        """
        return bool(
            find_spiked_bins(self.bins, self.shares(self.reference), self.shares(self.current))
        )

    @property
    def broken_bins(self) -> list[int]:
        """The indexes of the bins that grew so abruptly that the feature is probably faulty.

        The list is empty unless the column is a feature and there is a reference.
        """
        if self.is_segment or self.is_score or not len(self.reference):
            return []
        return find_broken_bins(
            self.bins, self.shares(self.reference), self.shares(self.current), self.mode
        )


class SearchSettings(NamedTuple):
    """Describes the calibration error whose cause is being sought.

    Attributes:
        is_change: Whether the error is a change in calibration since the reference. Otherwise it is
            a departure from perfect calibration.
        tolerance: The tolerance of the calibration intercept.
        design_effect: The design effect of scoring the same people repeatedly.
        is_recalibrated: Whether the incident's scores have been recalibrated. If so, the search
            does not allow for the calibration error that the model had in the reference.
    """

    family: Family
    is_change: bool
    tolerance: float
    design_effect: float = 1.0
    is_recalibrated: bool = False


def grade_column(name: str, current: Tally, reference: Tally) -> BinnedColumn | None:
    """Return the rows grouped by their score, or None if the scores are not a few grades.

    The search allows for each band of scores, so it cannot otherwise find a fault in one grade.

    Args:
        name: The name of the score column.
    """
    if not are_grades(current.prediction):
        return None

    def labels(cells: Tally) -> list[str]:
        return [f"{score:.6g}" for score in cells.prediction.tolist()]

    grades = sorted({*labels(current)}, key=float)

    def by_grade(tally: Tally) -> Tally:
        cells = tally.without_days()[np.isin(labels(tally), grades)]
        bins = FIRST_BIN + np.array([grades.index(each) for each in labels(cells)])
        return merge_by_keys(cells, bin=bins, band=0 * bins) if len(cells) else cells

    return BinnedColumn(
        name, Bins(levels=tuple(grades)), by_grade(current), by_grade(reference), is_score=True
    )


def band_edges(tally: Tally) -> list[float]:
    """Return the scores that divide a tally's rows into bands, at `BAND_QUANTILES`."""
    cells = tally[tally.rows > 0].by_prediction()
    # Rounding ensures that the order in which a database sums cannot move a row to another band.
    return sorted(
        {float(f"{x:.9g}") for x in quantiles(cells.prediction, cells.rows, BAND_QUANTILES)}
    )


def expected_outcomes(settings: SearchSettings, column: BinnedColumn) -> Floats:
    """Return the mean outcome that each cell of `column.current` would have without the incident.

    If the incident is a change since the reference, this is the score adjusted by the calibration
    intercept and slope that the reference had. Otherwise, or if the scores are already
    recalibrated, it is the score itself. Cells with a weight of 0 are left out of the result.
    """
    family = settings.family
    cells = with_positive_weight(column.current)
    reference = with_positive_weight(column.reference)
    linear_predictor = linear_predictor_of(family, cells)
    if settings.is_change and not settings.is_recalibrated and len(reference):
        with suppress(FitError):
            coefficients = family.fit(
                design_matrix(family, reference),
                reference,
                linear_predictor_of(family, reference),
                RIDGE,
            )
            linear_predictor = (
                linear_predictor + design_matrix(family, cells, reference) @ coefficients
            )
    expected: Floats = family.link.inverse(linear_predictor)
    return expected


def design_matrix(family: Family, cells: Tally, scaled_by: Tally | None = None) -> Floats:
    """Return the design matrix for an intercept and a slope, with one row for each cell.

    The slope's column is the linear predictor, standardised by its mean and standard deviation in
    `scaled_by`, which defaults to `cells`.
    """
    scaling_predictor = linear_predictor_of(family, scaled_by or cells)
    standardised = (linear_predictor_of(family, cells) - scaling_predictor.mean()) / max(
        scaling_predictor.std(), 1e-6 * abs(scaling_predictor.mean()), 1e-99
    )
    return np.column_stack([np.ones(len(cells)), standardised])


def linear_predictor_of(family: Family, cells: Tally) -> Floats:
    """Return each cell's score on the link scale."""
    linear_predictor: Floats = family.link.forward(cells.prediction)
    return linear_predictor


def with_positive_weight(cells: Tally) -> Tally:
    """Return the cells that have a positive weight."""
    return cells[cells.weight > 0]


def index_column(cells: Tally, name: str) -> Ints:
    """Return the tally's column `name` as integer indexes."""
    return cells.column(name).astype(np.int64)


class GroupError(NamedTuple):
    """Measures how far the outcomes of a group of rows lie from their expected values.

    Attributes:
        residual_sum: The sum of observed minus expected outcomes.
        information: The Fisher information for the group's intercept.
        size: The size of the calibration error: how far fitting a new intercept and slope would
            move the expected values, as a root mean square on the link scale. The part due to
            sampling noise is subtracted.
        is_significant: Whether the error is significant at the 1% level.
        max_size: An upper 95% confidence limit on `size`.
    """

    residual_sum: float
    information: float
    size: float
    is_significant: bool
    max_size: float = np.inf


class CandidateCause(NamedTuple):
    """Describes a set of bins of one column that may account for an incident.

    Attributes:
        bin_indexes: The indexes of the bins, in the order in which they are shown.
        inside: The calibration error of the rows in these bins. It is measured against the
            reference if the incident is a change since the reference, and otherwise against perfect
            calibration.
        outside: The calibration error of all other rows, measured in the same way.
        outside_from_perfect: The error of the other rows against perfect calibration, or None if
            they are fewer than ten people.
        is_broken: Whether the bins grew so abruptly that the feature's data is probably faulty.
    """

    column: BinnedColumn
    bin_indexes: list[int]
    inside: GroupError
    outside: GroupError
    outside_from_perfect: GroupError | None
    is_broken: bool


def find_cause(settings: SearchSettings, columns: Sequence[BinnedColumn]) -> CandidateCause | None:
    """Return the bins of one column that best explain an incident, or None if none stand out.

    In each column, the search finds the group of bins whose calibration differs most from that of
    the other rows. A group qualifies if the difference is significant after adjusting for multiple
    testing, and if the group accounts for most of the error. The most significant of these groups
    is returned.

    Faulty data takes priority. If that group does not look like faulty data, but some feature looks
    faulty in nearly every row, that feature is returned instead.
    """
    columns = [each for each in columns if each.current.weight.sum() > 0]
    best_groups = [
        (*most_significant_group(settings, column, len(columns)), column) for column in columns
    ]
    candidates = [
        measure_candidate(settings, column, _trim_range(settings, column, bin_indexes))
        for evidence, bin_indexes, column in sorted(best_groups, key=lambda each: -each[0])
        if evidence > -log(ALPHA)
        and _explains_error(measure_candidate(settings, column, bin_indexes))
    ]
    if candidates and candidates[0].is_broken:
        return candidates[0]
    return _find_fully_broken_input(settings, columns) or next(iter(candidates), None)


def measure_candidate(
    settings: SearchSettings, column: BinnedColumn, bin_indexes: list[int]
) -> CandidateCause:
    """Describe some bins as a possible cause, with the calibration errors inside and outside."""
    family, cells = settings.family, with_positive_weight(column.current)
    is_inside = np.isin(index_column(cells, "bin"), bin_indexes)
    expected = expected_outcomes(settings, column)
    inside, rest = (
        _group_error(settings, cells[mask], expected[mask]) for mask in (is_inside, ~is_inside)
    )
    other_cells = cells[~is_inside]
    rest_from_perfect = None
    if other_cells.people.sum() >= MIN_GROUP_SIZE:
        rest_from_perfect = _group_error(
            settings, other_cells, family.link.inverse(linear_predictor_of(family, other_cells))
        )
    shares = column.shares(column.current)
    broken_bins = np.intersect1d(column.broken_bins, bin_indexes)
    is_broken = shares[broken_bins.astype(int)].sum() > shares[bin_indexes].sum() / 2
    return CandidateCause(column, bin_indexes, inside, rest, rest_from_perfect, bool(is_broken))


def _explains_error(candidate: CandidateCause) -> bool:
    """Return whether the rows of a possible cause account for the calibration error.

    Compared with the rows outside the cause, those inside must have both:

    - An error of more than twice the size.
    - A larger contribution to the total error, measured as Fisher information * (error size)².
    """
    inside, rest = candidate.inside, candidate.outside
    holds_more = inside.information * inside.size**2 > rest.information * rest.size**2
    return holds_more and inside.size > 2 * rest.size


def _trim_range(
    settings: SearchSettings, column: BinnedColumn, bin_indexes: list[int]
) -> list[int]:
    """Narrow a cause's range of numeric bins, by dropping end bins that add little to its error.

    The error is the sum of observed minus expected outcomes, so the dropped bins typically hold
    rows with almost no risk. No bin is dropped if that would leave fewer than ten people.
    Categorical bins are returned unchanged.
    """
    cells = with_positive_weight(column.current)
    residual_sums = column.sum_by_bin(
        cells, cells.total - cells.weight * expected_outcomes(settings, column)
    )
    residual_shares = residual_sums / (residual_sums[bin_indexes].sum() or 1)
    remaining = list(bin_indexes)
    people = column.sum_by_bin(column.current, column.current.people)
    if column.bins.levels is None:
        for end in (0, -1):
            trimmed_share = 0.0
            while people[remaining].sum() - people[remaining[end]] >= MIN_GROUP_SIZE:
                if (
                    trimmed_share := trimmed_share + residual_shares[remaining[end]]
                ) > _MAX_TRIMMED_SHARE:
                    break
                remaining.pop(end)
    return remaining


def _find_fully_broken_input(
    settings: SearchSettings, columns: Sequence[BinnedColumn]
) -> CandidateCause | None:
    """Return, as a possible cause, a feature whose data is faulty in nearly every row, or None.

    The sign of such a fault is that one bin has taken nearly all the rows. Comparing the
    calibration of bins cannot find it, because no unaffected rows are left to compare with.

    The feature is returned only if the scores have also moved since the reference. That rules out a
    column such as the row's date, whose values all change without affecting the model.
    """
    for column in columns:
        if column.is_segment or column.is_score or not len(column.reference):
            continue
        shares = column.shares(column.reference), column.shares(column.current)
        if (bin_indexes := find_dominant_bin(column.bins, *shares)) and _scores_moved(
            settings, column
        ):
            return measure_candidate(settings, column, bin_indexes)._replace(is_broken=True)
    return None


def _scores_moved(settings: SearchSettings, column: BinnedColumn) -> bool:
    """Return whether the scores have moved enough since the reference to explain much of the error.

    That is so in either of two cases, both measured on the link scale:

    - The mean score has moved by more than half of the tolerance, and further than the mean outcome
      has moved.
    - The standard deviation of the scores has risen or fallen by more than about 15%.
    """
    family, moments = settings.family, []
    for cells in map(with_positive_weight, (column.reference, column.current)):
        linear_predictor = linear_predictor_of(family, cells)
        spread = np.average(
            (linear_predictor - np.average(linear_predictor, weights=cells.weight)) ** 2,
            weights=cells.weight,
        )
        moments.append(
            [*family.link.forward(np.array(cells.means)), np.log(max(spread, 1e-300)) / 2]
        )
    predicted, observed, spread = np.diff(moments, axis=0)[0]
    has_mean_moved = abs(predicted) > max(settings.tolerance / 2, abs(observed))
    return bool(has_mean_moved or abs(spread) > 0.15)


def _group_error(settings: SearchSettings, cells: Tally, expected: Floats) -> GroupError:
    """Measure the cells' calibration error with a joint Rao score test of intercept and slope.

    Args:
        expected: The mean outcome of each cell under the null hypothesis.
    """
    family = settings.family
    weights = cells.weight * family.information(expected)
    if not weights.sum() > 0:
        return GroupError(0.0, 0.0, 0.0, False)
    residuals, terms = cells.total - cells.weight * expected, design_matrix(family, cells)
    gradient = residuals @ terms
    explained = gradient @ np.linalg.pinv(terms.T * weights @ terms, 1e-8) @ gradient
    dispersion = settings.design_effect * family.variance(replace(cells, prediction=expected)).sum()
    dispersion /= weights.sum()
    size = np.sqrt(max(explained - 2 * dispersion, 0) / weights.sum())
    # This is the 1% critical value of chi-square with two degrees of freedom.
    is_significant = explained > -2 * log(0.01) * dispersion
    max_size = (np.sqrt(abs(explained)) + 1.645 * np.sqrt(dispersion)) / np.sqrt(weights.sum())
    return GroupError(
        float(residuals.sum()),
        float(weights.sum()),
        float(size),
        bool(is_significant),
        float(max_size),
    )


def most_significant_group(
    settings: SearchSettings, column: BinnedColumn, column_count: int
) -> tuple[float, list[int]]:
    """Find the group of a column's bins whose calibration differs most from that of the other rows.

    A two-sided Rao score test compares each group's calibration intercept with that of the other
    rows. A Bonferroni correction allows for the number of groups and columns that are searched.

    Args:
        column_count: The number of columns in the whole search.

    Returns:
        The pair (-log(p), bin indexes) for the best group, where p is its Bonferroni-adjusted
        p-value.
    """
    try:
        residuals = _Residuals(settings, column, column.current)
    except FitError:
        return 0.0, []
    groups, log_multiplicities = zip(*_candidate_groups(column, residuals), ([], 1.0), strict=True)
    membership = np.array([np.isin(np.arange(len(column.bins)), group) for group in groups], float)
    contrast, variance = residuals.contrasts(membership)
    if settings.is_change:
        reference_contrast, reference_variance = _reference_contrasts(settings, column, membership)
        contrast, variance = contrast - reference_contrast, variance + reference_variance
    people = membership @ column.sum_by_bin(column.current, column.current.people)
    # A group and its complement have equal contrasts. The cause is the side with the larger error.
    cells, expected = with_positive_weight(column.current), expected_outcomes(settings, column)
    residual_sums = column.sum_by_bin(cells, cells.total - cells.weight * expected)
    information = column.sum_by_bin(cells, cells.weight * settings.family.information(expected))
    inside, rest = (
        np.abs(divide_or_zero(side @ residual_sums, side @ information))
        for side in (membership, 1 - membership)
    )
    is_eligible = (np.minimum(people, column.current.people.sum() - people) >= MIN_GROUP_SIZE) & (
        inside > rest
    )
    z = np.where(is_eligible, np.abs(contrast) / np.sqrt(variance), 0)
    # Bins that look broken are candidates before any outcome is seen, so they need no correction
    # for the whole search.
    broken_bins = column.broken_bins
    looks_broken = [bool(group) and set(group) <= set(broken_bins) for group in groups]
    log_tests = np.where(
        looks_broken, log(sum(looks_broken) or 1), np.array(log_multiplicities) + log(column_count)
    )
    evidence = -log_ndtr(-z) - log(2) - log_tests
    best = int(evidence.round(6).argmax())
    return float(evidence[best]), groups[best]


def _reference_contrasts(
    settings: SearchSettings, column: BinnedColumn, membership: Floats
) -> tuple[Floats, Floats]:
    """Estimate how much each group of bins already differed from the other rows in the reference.

    The caller subtracts this from the current difference, so that an old error is not blamed for a
    new incident. The estimate is shrunk towards zero, because it is noisy. It is reduced further if
    the group's share of the rows has grown, since an old error in more rows does cause drift.

    Args:
        membership: A 0/1 matrix with a row for each group and a column for each bin.

    Returns:
        Each group's difference in intercept, and the variance of that difference.
    """
    # The shrinkage comes from a normal prior whose standard deviation is at least the tolerance.
    prior_variance = np.full(len(membership), settings.tolerance**2)
    try:
        contrast, variance = _Residuals(settings, column, column.reference).contrasts(membership)
    except FitError:
        return 0 * prior_variance, prior_variance
    prior_variance = np.maximum(prior_variance, contrast**2 - variance)
    shrinkage = prior_variance / (prior_variance + variance)
    # Rows that were always miscalibrated cause drift to the extent that they have become more
    # common.
    reference_shares, current_shares = (
        membership @ column.shares(cells) for cells in (column.reference, column.current)
    )
    old_fraction = np.minimum(divide_or_zero(reference_shares, current_shares), 1)
    return old_fraction * shrinkage * contrast, old_fraction**2 * prior_variance * (1 - shrinkage)


def _candidate_groups(
    column: BinnedColumn, residuals: "_Residuals"
) -> Iterator[tuple[list[int], float]]:
    """Yield each group of bins that is to be tested as a cause.

    For a numeric column, every range of adjacent bins is a group, and so is the bin of missing
    values. For a categorical column, each category is a group by itself. For every k, the k
    categories with the highest residuals also form a group, as do the k with the lowest.

    Yields:
        The group's bin indexes, and the log of the Bonferroni factor for its p-value.
    """
    filled = [index for index in column.bins.display_order if residuals.information[index] > 0]
    if column.bins.levels is None:
        ordered = [index for index in filled if index != MISSING_BIN]
        spans = [ordered[i:j] for j in range(len(ordered) + 1) for i in range(j)]
        spans += [[MISSING_BIN]] * (MISSING_BIN in filled)
        yield from ((span, log(len(spans))) for span in spans)
        return
    by_residual = sorted(
        filled, key=lambda index: residuals.residual_sums[index] / residuals.information[index]
    )
    for count in range(1, len(filled)):
        log_multiplicity = log(comb(len(filled), count) * count * (count + 1))
        for extremes in (by_residual[:count], by_residual[-count:]):
            yield [index for index in filled if index in extremes], log_multiplicity
    yield from (([index], log(2 * len(filled))) for index in filled)


class _Residuals:
    """Holds the residuals in each bin of a column, after one recalibration is fitted to all rows.

    The recalibration removes the error that all bins share, so that only differences between bins
    remain. It fits one slope, and a separate intercept for each band of scores.

    Attributes:
        residual_sums: The sum of observed minus fitted outcomes in each bin.
        information: The Fisher information in each bin.
    """

    def __init__(self, settings: SearchSettings, column: BinnedColumn, tally: Tally) -> None:
        family, cells = settings.family, with_positive_weight(tally)
        if not len(cells):
            raise FitError("there are no rows")
        bands = index_column(cells, "band")
        design = np.column_stack(
            [design_matrix(family, cells), bands[:, None] == np.unique(bands)[1:]]
        )
        offset = linear_predictor_of(family, cells)
        fitted = family.link.inverse(offset + design @ family.fit(design, cells, offset, RIDGE))
        self._weights = cells.weight * family.information(fitted)
        self._residuals = cells.total - cells.weight * fitted
        self._variance = family.variance(replace(cells, prediction=fitted))
        self._design = design
        self._bins = index_column(cells, "bin")
        self._inflation = settings.design_effect
        self.residual_sums = column.sum_by_bin(cells, self._residuals)
        self.information = column.sum_by_bin(cells, self._weights)

    def contrasts(self, membership: Floats) -> tuple[Floats, Floats]:
        """Estimate the difference in intercept between each group of bins and the other bins.

        The difference is the regression coefficient of a 0/1 indicator of the group, adjusted for
        the score.

        Args:
            membership: A 0/1 matrix with a row for each group and a column for each bin.

        Returns:
            Each group's difference, and its variance. A group whose effect is not identifiable gets
            0 and infinity.
        """
        # The indicator is added to the regression that produced the residuals. One step of Fisher
        # scoring approximates its coefficient, so that no group needs a fit of its own.
        root_weights, indicators = np.sqrt(self._weights)[:, None], membership.T[self._bins]
        indicators = (
            indicators
            - self._design
            @ np.linalg.lstsq(self._design * root_weights, indicators * root_weights, rcond=1e-8)[0]
        )
        information = self._weights @ indicators**2
        # A small group's own variance can be too low by chance, so the pooled dispersion is a
        # floor.
        dispersion = self._variance.sum() / self._weights.sum()
        variance = self._inflation * np.maximum(
            self._variance @ indicators**2, dispersion * information
        )
        is_identifiable = (information > 1e-9 * self._weights.sum()) & (variance > 0)
        contrast = np.where(
            is_identifiable, divide_or_zero(self._residuals @ indicators, information), 0
        )
        return contrast, np.where(is_identifiable, divide_or_zero(variance, information**2), np.inf)
