"""The segments of a sample in memory."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.labels import MISSING
from prefect_calibration.core.named import by_name
from prefect_calibration.core.series import MAX_SEGMENT_VALUES, Series, natural
from prefect_calibration.errors import InputError


def segment_rows(given: Any, kept: NDArray[np.bool_]) -> dict[str, NDArray[np.intp]]:
    """Each segment's places among the rows that were kept, in natural order.

    Args:
        given: a column, or several by name, as in a dictionary or a data frame.
    """
    found = {}
    for name, column in by_name(given, "segment").items():
        values = np.asarray(column, dtype=object)
        if values.shape != kept.shape:
            raise InputError(f"segment: {name!r} needs one value for each of {len(kept):,} rows.")
        places: dict[Any, int] = {}
        # NaN is not equal to itself, so each one would take a place of its own.
        texts = (places.setdefault(str(value), len(places)) for value in values[kept])
        codes = np.fromiter(texts, np.intp)
        members: dict[str, list[int]] = defaultdict(list)
        for text, place in places.items():
            members[Series.of(name, _label(text)).name].append(place)
        if len(members) > MAX_SEGMENT_VALUES:
            raise InputError(
                f"segment: {name!r} has more than {MAX_SEGMENT_VALUES} values, which is the "
                "limit. Group them into bands."
            )
        for segment in sorted(members, key=natural):
            found[segment] = np.flatnonzero(np.isin(codes, members[segment]))
    return found


def _label(text: str) -> str | None:
    """Whole numbers lose the decimals that a column with gaps gives them. NA may be a region."""
    if text == "None" or (text != "NA" and text.strip().lower() in {*MISSING, "nat"}):
        return None
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text
