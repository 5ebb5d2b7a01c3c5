"""The cause of an incident, as sentences."""

from collections.abc import Sequence
from datetime import date
from itertools import groupby

from prefect_calibration.core.bins import MISSING, OTHER, Bins
from prefect_calibration.core.evidence import CalibrationEvidence, Cause, Evidence
from prefect_calibration.families.base import Family
from prefect_calibration.text.figures import MOST_NAMED, days, labelled, listed
from prefect_calibration.text.verdicts import like_treatment, versus

UNSEEN = "new or rare"
_REST = {
    "calibrated": "The other rows are calibrated.",
    "unclear": "The other rows are not clearly off.",
    "unchanged": "The other rows are as they were in the reference.",
    "off": "The other rows are off too, but less.",
    None: "No rows are left to compare them with.",
}
NO_FEATURE_MOVED = "No listed feature stands out."
BROKEN = "That looks like a broken input."


def values_of(bins: Bins, places: Sequence[int]) -> str:
    """
    >>> values_of(Bins((0, 1, 2, 3)), [3, 4, 2, 0]), values_of(Bins(levels=("a", "b")), [3, 2])
    ('0 to 2, above 3 or missing', 'a or new or rare')
    """
    if bins.levels is not None:
        names = [UNSEEN if place == OTHER else bins.label(place) for place in places]
    else:
        runs = groupby(bins.in_order, lambda place: (place in places, place == MISSING))
        spans = [list(run) for (is_in, _), run in runs if is_in]
        names = [bins.label(span[0], span[-1]) for span in spans]
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"one of {len(names) - MOST_NAMED + 1} more"]
    return listed(names, word="or")


def cause_text(family: Family, indicator: str, cause: Cause) -> str:
    part = cause.accounts_for
    much = "Nearly all" if part >= 0.8 else "Most" if part > 0.5 else "Much"
    what = "excess" if indicator == "level" else "misfit"
    said = [f"{much} of the {what} is in {rows_with(cause)}, which {_shares(cause)}."]
    if cause.predicted is not None and cause.observed is not None:
        said.append(f"There the model {versus(family, cause.predicted, cause.observed)}.")
    said.append(_REST[cause.rest])
    if cause.broken_input:
        said.append(BROKEN)
    return " ".join(said)


def shift_text(cause: Cause) -> str:
    if cause.broken_input:
        # The incident's first sentence has given the values and their share.
        return f"That looks like a broken feed of {cause.column}."
    shares = "" if cause.share is None else f", which {_shares(cause)}"
    return f"There are more {rows_with(cause)}{shares}."


def rows_with(cause: Cause) -> str:
    return f"rows where {cause.column} is {cause.values}"


def no_cause_text(*, has_features: bool, has_segments: bool) -> str:
    searched = " or ".join(["feature"] * has_features + ["segment"] * has_segments)
    return f"No {searched} stands out, so the change seems general."


def with_cause(reasons: Sequence[str], evidence: Evidence, *, dated: bool = False) -> list[str]:
    """Put an incident's cause after the first sentence, where a shortened message still has it.

    Args:
        dated: Say which rows showed the cause, because the reasons may be about later windows.
    """
    first, *later = reasons
    cause = evidence.cause
    text = cause.text if cause else evidence.no_cause
    threshold = evidence.overstated_above if isinstance(evidence, CalibrationEvidence) else None
    if cause and cause.broken_input and threshold is not None:
        # The cause settles what the figures could only guess at.
        later = [each for each in later if each != like_treatment(threshold)]
    if cause and dated and cause.start > date.min:
        text = labelled(f"From the rows of {days(cause.span)}", cause.text)
    return [first, *filter(None, [text]), *later]


def _shares(cause: Cause) -> str:
    now = _share(cause.share or 0.0)
    if cause.reference_share is None:
        return f"are {now} of the rows"
    return f"were {_share(cause.reference_share)} of the reference and are {now} now"


def _share(share: float) -> str:
    return f"{share:.1%}" if 0.002 < min(share, 1 - share) < 0.01 else f"{share:.0%}"
