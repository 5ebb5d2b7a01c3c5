"""Numbers as people and spreadsheets write them: 0,125 or 12.5% or $1,250.00."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from prefect_calibration.core.errors import InputError
from prefect_calibration.core.tally import Floats
from prefect_calibration.sources.columns import MISSING

# Typographic minus, spaces and apostrophe become plain ones, and currency signs go.
_TIDY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '", "$€£¥")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"(?P<sign>[+-]?) ?(?P<whole>\d*|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?:[eE](?P<power>[+-]?\d{{1,3}}))? ?(?P<percent>%?)"
    )
    for mark, other in ((".", ","), (",", "."))
}
"""For each decimal mark, a number whose thousands may be set off by the other mark."""


def read_numbers(
    cells: list[str], lines: Sequence[int], name: str, decimal: str | None, prefers_point: bool
) -> tuple[Floats, bool]:
    """A column's values, with NaN where missing, and whether they had percent signs.

    The decimal mark is the one with which the whole column can be read. Where both can,
    `prefers_point` decides, or else the column is refused.

    >>> read_numbers(["12,5 %", "3%"], [2, 3], "risk", None, False)
    (array([0.125, 0.03 ]), True)
    """
    if (plain := _plain_numbers(cells, decimal, prefers_point)) is not None:
        return plain, False
    readings = {mark: _read_with(mark, cells) for mark in decimal or ".,"}
    whole = {mark: np.array(read) for mark, read in readings.items() if len(read) == len(cells)}
    if not whole:
        at = max(map(len, readings.values()))
        raise InputError(
            f"line {lines[at]}: {name} is {cells[at][:40]!r}, which is not a number, or not "
            "written like those above it. Correct it. Only an outcome may be left empty."
        )
    values, *rivals = whole.values()
    if rivals and not prefers_point and not np.array_equal(values, rivals[0], equal_nan=True):
        at = int(np.argmax(np.abs(values - rivals[0]) > 0))
        raise InputError(
            f"line {lines[at]}: {name} is {cells[at]!r}, which could be {values[at]:g} or "
            f"{rivals[0][at]:g}. Give the decimal mark: --decimal . or --decimal ,"
        )
    percent = np.array(["%" in cell for cell in cells])
    if percent.any() and (bare := ~percent & (np.abs(values) > 0)).any():
        at = int(np.argmax(bare))
        raise InputError(
            f"line {lines[at]}: {name} is {cells[at]!r}, but others have a percent sign. "
            "Write them all alike."
        )
    return values, bool(percent.any())


def _plain_numbers(cells: list[str], decimal: str | None, prefers_point: bool) -> Floats | None:
    """The quick way, for a column that Python reads as it stands and that has one meaning."""
    if decimal == ",":
        return None
    with suppress(ValueError):
        values = np.array([float(cell or "nan") for cell in cells])
        first = next((cell for cell in cells if "." in cell), "")
        if prefers_point or not _COULD_BE_THOUSANDS.fullmatch(first):
            return values
    return None


def _read_with(mark: str, cells: list[str]) -> list[float]:
    """The values up to the first cell that is not a number with this decimal mark."""
    values = []
    for cell in cells:
        if cell.lower() in MISSING:
            values.append(np.nan)
            continue
        parts = _NUMBER[mark].fullmatch(cell.translate(_TIDY).strip())
        if not parts or not (parts["whole"] or parts["fraction"]):
            break
        digits = "".join(filter(str.isdigit, parts["whole"]))
        # Moving the point, not dividing, makes 12.3% the very same number as 0.123.
        power = int(parts["power"] or 0) - 2 * len(parts["percent"])
        values.append(float(f"{parts['sign']}{digits}.{parts['fraction'] or 0}e{power}"))
    return values
