"""Saying which rows were left out."""

from collections.abc import Callable, Mapping

from prefect_calibration.text.labels import FAULT_LABELS


def left_out(counts: Mapping[str, int], show: Callable[[int], str] = "{:,}".format) -> str:
    """A sentence, or nothing where no row was.

    >>> left_out({"no_score": 1200, "repeated": 1})
    'Left out: 1,200 with no score; 1 with a repeated id.'
    """
    parts = [f"{show(count)} with {FAULT_LABELS[why].lower()}" for why, count in counts.items()]
    return f"Left out: {'; '.join(parts)}." if parts else ""
