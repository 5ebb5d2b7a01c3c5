"""Reads the user's suite file and drafts expectations, without importing Great Expectations."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, floor, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.tally import Floats
from prefect_calibration.core.window_data import FIRST_BIN, MISSING_BIN, OTHER_BIN, Bins
from prefect_calibration.errors import InputError

MAX_BYTES = 1_000_000

Expectation = dict[str, Any]
MIN_FAILURE_SHARE = 0.02
"""The smallest share of rows that a drafted expectation allows to fail.

This floor keeps a few unusual values from failing a whole window.
"""
MAX_FAILURE_SHARE = 0.7
"""The largest share of rows that a drafted expectation may allow to fail.

An expectation that would have to allow more is not drafted, since it would catch nothing.
"""


@dataclass(frozen=True)
class SuiteFile:
    """Holds the expectations that were read from the user's suite file.

    Attributes:
        expectations: The `type` and `kwargs` of each expectation.
        digest: A hash of the expectations, which changes whenever one of them does.
    """

    expectations: list[dict[str, Any]]
    digest: str


def read_suite(path: Path) -> SuiteFile:
    """Read a suite from a JSON file, raising `InputError` if it is unreadable or malformed."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"quality.suite: {path} is larger than 1 MB, which is the limit.")
        suite = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"quality.suite: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"quality.suite: {path} is not JSON: {error}.") from None
    match suite:
        case {"expectations": [_, *_] as listed} if all(map(_is_expectation, listed)):
            entries = [{"type": item["type"], "kwargs": item["kwargs"]} for item in listed]
            return SuiteFile(entries, short_hash(json.dumps(entries, sort_keys=True)))
    raise InputError(
        f"quality.suite: {path} needs a list of expectations, each with a type and kwargs. "
        "Save it from Great Expectations 1.x with json.dumps(suite.to_json_dict())."
    )


def columns_of(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the columns that an expectation's keyword arguments refer to."""
    yield from (settings[key] for key in ("column", "column_A", "column_B") if key in settings)
    yield from settings.get("column_list") or ()


def _is_expectation(item: Any) -> bool:
    match item:
        case {"type": str(), "kwargs": dict()}:
            return True
    return False


def draft_expectations(
    column: str, bins: Bins, counts: Floats, min_rows: float
) -> list[Expectation]:
    """Draft the expectations for one column from its distribution in the reference.

    One expectation requires a value in each row. A second limits the values to the known
    categories, or to a range of numbers. Each lets some rows fail: a larger share than would fail
    in the reference. An expectation is omitted if that allowance would exceed `MAX_FAILURE_SHARE`,
    because it would catch nothing.

    Args:
        counts: The reference's row counts, with axes (window, bin). The caller must leave out any
            window that has no rows.
        min_rows: The number of rows in the smallest sample that the suite is likely to check. A
            smaller sample varies more by chance, so more of its rows are allowed to fail.
    """
    present = np.delete(counts, MISSING_BIN, axis=1).sum(axis=1)
    drafts: list[tuple[str, dict[str, Any], float]] = [
        (
            "not_be_null",
            {},
            _allowed_failure_share(counts[:, MISSING_BIN], counts.sum(axis=1), min_rows),
        )
    ]
    min_rows *= present.sum() / counts.sum()
    if bins.levels:
        allowed = _allowed_failure_share(counts[:, OTHER_BIN], present, min_rows)
        drafts.append(("be_in_set", {"value_set": list(bins.levels)}, allowed))
    elif bins.edges and not _trends_with_time(counts):
        drafts.append(
            (
                "be_between",
                _allowed_range(bins),
                _allowed_failure_share(0 * present, present, min_rows),
            )
        )
    return [
        {
            "type": f"expect_column_values_to_{name}",
            "kwargs": {"column": column, **settings, "mostly": floor(100 * (1 - allowed)) / 100},
        }
        for name, settings, allowed in drafts
        if allowed <= MAX_FAILURE_SHARE
    ]


def _allowed_failure_share(failing: Floats, totals: Floats, min_rows: float) -> float:
    """Return the share of rows that a drafted expectation should allow to fail.

    The share leaves room above what fails in the reference, so that normal data pass. Let p be the
    share of all the reference's rows that fail, and worst the highest share in any one window:

        base = max(p + min(p, 0.1), worst)
        allowed = base + 4 * sqrt(base * (1 - base) / min_rows) + 2 / min_rows

    The last two terms allow for chance in a small sample. The result is at least
    `MIN_FAILURE_SHARE`.

    Args:
        failing: The number of rows that would fail, in each window of the reference.
        totals: The number of rows in each of those windows.
        min_rows: The number of rows in the smallest sample that the suite is likely to check.
    """
    shares = failing / np.maximum(totals, min_rows or 1)
    overall_share = max(failing.sum(), 1) / max(totals.sum(), 1)
    share = min(max(overall_share + min(overall_share, 0.1), shares.max()), 1)
    min_rows = max(min_rows, 1)
    return float(
        max(share + 4 * sqrt(share * (1 - share) / min_rows) + 2 / min_rows, MIN_FAILURE_SHARE)
    )


def _allowed_range(bins: Bins) -> dict[str, float]:
    """Return the `min_value` and `max_value` to allow for a numeric column.

    The range seen in the reference is extended at each end by its own width, so 30 to 50 becomes 10
    to 70. If the column had no negative values, the minimum is not lowered below 0. A column of
    only zeros and ones keeps the range 0 to 1.
    """
    low, high = bins.edges[0], bins.edges[-1]
    if bins.is_whole and {low, high} <= {0, 1}:
        return {"min_value": 0, "max_value": 1}
    margin = (high - low) or abs(high) or 1.0
    low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    if bins.is_whole:
        return {"min_value": floor(low), "max_value": ceil(high)}
    return {"min_value": float(f"{low:.10g}"), "max_value": float(f"{high:.10g}")}


def _trends_with_time(counts: Floats) -> bool:
    """Return whether a column's values move steadily with time, as a serial number's do.

    Later values of such a column would leave any fixed range. The test is whether the histograms of
    the reference's first and second halves overlap by less than 25%.

    Args:
        counts: The reference's row counts, with axes (window, bin).
    """
    in_range = counts[:, FIRST_BIN:]
    early, late = (half.sum(axis=0) for half in np.array_split(in_range, 2))
    overlap = np.minimum(early / max(early.sum(), 1), late / max(late.sum(), 1)).sum()
    return bool(len(counts) > 1 and overlap < 0.25)
