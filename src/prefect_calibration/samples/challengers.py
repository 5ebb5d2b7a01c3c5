"""Challengers of a sample in memory, each against the champion on the rows that both scored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.faults import are_classes
from prefect_calibration.core.named import by_name
from prefect_calibration.core.panel import Comparison
from prefect_calibration.core.series import LEAST_GROUP, plain_text
from prefect_calibration.core.tally import Floats
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.samples.bad_rows import impossible
from prefect_calibration.samples.columns import as_numbers
from prefect_calibration.samples.sample import Sample, SampleRows, sample_tally
from prefect_calibration.stats.paired import auc_difference, of_rows, row_parts, row_products
from prefect_calibration.text.comparisons import conclusion
from prefect_calibration.text.left_out import PREDICTED_CLASSES

MAX_CHALLENGERS = 10
_BLOCK = 32_768


def challenger_columns(given: Any) -> dict[str, Any]:
    columns = {plain_text(name): each for name, each in by_name(given, "challenger").items()}
    if len(columns) > MAX_CHALLENGERS:
        raise InputError(f"challenger: give at most {MAX_CHALLENGERS}, not {len(columns):,}.")
    return columns


def refuse_garbled(
    name: str, sample: Sample, kept: NDArray[np.bool_], rows: SampleRows, max_bad_rows: float
) -> None:
    """A challenger may skip rows, but not garble many. `rows` are those that were `kept`."""
    written, is_valid = sample.challengers[name][kept], ~np.isnan(rows.challengers[name])
    is_given = ~np.isnan(as_numbers(written))
    if (bad := int((is_given & ~is_valid).sum())) > max_bad_rows * is_given.sum():
        fault = impossible(written, sample.scale)
        raise InputError(f"{name}: {bad:,} of {is_given.sum():,} values {fault}")
    if is_valid.sum() < 2:
        raise InputError(f"{name}: it scores {is_valid.sum()} of the rows that have an outcome.")


def compared(
    name: str,
    family: Family,
    usable: SampleRows,
    thresholds: Sequence[float],
    *,
    exact: bool,
) -> Comparison:
    """Compare a challenger with the champion, on the rows that both scored."""
    is_scored = ~np.isnan(usable.challengers[name])
    both = usable[is_scored]
    other = both.challengers[name]
    if family.has_events and len(other) >= LEAST_GROUP and are_classes(other):
        raise InputError(f"{name}: {PREDICTED_CLASSES}")
    champion, own = (
        family.panel(sample_tally(family, each, thresholds, exact=exact), thresholds)
        for each in (both, replace(both, predictions=other[None]))
    )
    if not len(rows := sample_tally(family, both, thresholds, exact=True)):
        raise InputError(f"{name}: none of the rows that it scores was followed to the horizon.")
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros(1))
    # A row has some fifty terms and products, so not all rows have theirs at once.
    for block in (slice(i, i + _BLOCK) for i in range(0, len(rows), _BLOCK)):
        terms = family.differences(rows.prediction[block], other[block], thresholds)
        products = row_products(row_parts(terms, rows[block].columns))
        for key, column in (products | {"units": np.ones(len(other[block]))}).items():
            sums[key] += np.sum(column)
    difference = {metric: of_rows(sums, metric) for metric in terms}
    if family.has_events:
        difference["auc"] = auc_difference(rows, other)
    loss, verdict = next(iter(difference.values())), "unknown"
    if loss.lower is not None and loss.upper is not None and family.size_of(rows) >= LEAST_GROUP:
        verdict = "better" if loss.upper < 0 else "worse" if loss.lower > 0 else verdict
    skipped = round(usable.counts[~is_scored].sum())
    sentence = conclusion(name, family, loss, verdict)
    return Comparison(
        own.rows, skipped, own.metrics, difference, verdict, sentence, champion.metrics
    )
