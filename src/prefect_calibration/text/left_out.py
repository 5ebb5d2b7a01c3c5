"""Saying which rows were left out."""

from collections.abc import Callable, Mapping, Sequence

from prefect_calibration.core.faults import Undated
from prefect_calibration.text.figures import counted
from prefect_calibration.text.labels import FAULT_LABELS

PREDICTED_CLASSES = (
    "every score is 0 or 1, so these are predicted classes, not risks. Use the model's "
    "probabilities, as from predict_proba."
)
_NO_SIZE = "missing, negative, infinite or no number"
SIZE_FAULTS = {
    "bad_weight": ("weight", f"{_NO_SIZE}. A weight is one over the chance of being sampled"),
    "bad_count": ("count", "missing, negative or no whole number. For fractions, use weight"),
    "bad_exposure": (
        "exposure",
        f"{_NO_SIZE}, or 0 with an outcome above 0. Net off cancellations, or leave those rows out",
    ),
    "over_count": (
        "count",
        "below the number of events. The outcome must be how many of the count had the event",
    ),
}
"""For each fault, its setting, and what the value is, with the cure."""
END_FAULTS = {
    "no_end": "missing or unreadable. For people who are still followed, give the latest contact",
    "early_end": "before the prediction. Check the dates, or leave out people who had left by then",
}
"""What the end of follow-up is, with the cure."""
OUT_OF_REACH = (
    "nobody was followed to the horizon, so the risk by then cannot be estimated. Shorten the "
    "horizon, or check its unit and that follow-up is up to date."
)
WHOLE_EVENTS = "a whole number of events, as count needs. Multiply a share by the count"


def no_class(names: Sequence[str]) -> str:
    """What an outcome must be, and the cure, to follow "is not"."""
    return (
        f"a class that has a column of risks ({', '.join(names)}). Give each label its column, or "
        "leave unknown outcomes empty"
    )


def left_out(counts: Mapping[str, int], show: Callable[[int], str] = "{:,}".format) -> str:
    """A sentence, or nothing where no row was.

    >>> left_out({"no_score": 1200, "repeated": 1})
    'Left out: 1,200 with no score; 1 with a repeated id.'
    """
    parts = [f"{show(count)} with {FAULT_LABELS[why].lower()}" for why, count in counts.items()]
    return f"Left out: {'; '.join(parts)}." if parts else ""


def without_a_window(undated: Undated) -> str:
    """The count and the likely cause of each sort of bad time."""
    reasons = {
        "missing or unreadable (write them as 2025-03-31 14:05)": undated.unreadable,
        "before 3 January 1970 (a placeholder, or a Unix time of zero)": undated.early,
        "over a year ahead (a placeholder, or a wrong century or unit)": undated.late,
    }
    found = " and ".join(
        f"{counted(count, 'time')} {'is' if count == 1 else 'are'} {why}"
        for why, count in reasons.items()
        if count
    )
    return f"predictions.time: {found}, so those predictions are in no window."
