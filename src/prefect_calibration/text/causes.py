"""The cause of an incident, as sentences."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import groupby
from typing import Any

from prefect_calibration.core.bins import MISSING, OTHER, Bins
from prefect_calibration.core.windows import Window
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


def cause_text(family: Family, indicator: str, cause: Mapping[str, Any]) -> str:
    part = cause["accounts_for"]
    much = "Nearly all" if part >= 0.8 else "Most" if part > 0.5 else "Much"
    what = "excess" if indicator == "level" else "misfit"
    said = [f"{much} of the {what} is in {rows_with(cause)}, which {_shares(cause)}."]
    if cause["observed"] is not None:
        said.append(f"There the model {versus(family, cause['predicted'], cause['observed'])}.")
    return " ".join([*said, _REST[cause["rest"]], *[BROKEN] * cause["broken_input"]])


def shift_text(cause: Mapping[str, Any]) -> str:
    if cause["broken_input"]:
        # The incident's first sentence has given the values and their share.
        return f"That looks like a broken feed of {cause['column']}."
    shares = "" if cause["share"] is None else f", which {_shares(cause)}"
    return f"There are more {rows_with(cause)}{shares}."


def rows_with(cause: Mapping[str, Any]) -> str:
    return f"rows where {cause['column']} is {cause['values']}"


def no_cause_text(*, has_features: bool, has_segments: bool) -> str:
    searched = " or ".join(["feature"] * has_features + ["segment"] * has_segments)
    return f"No {searched} stands out, so the change seems general."


def why(details: Mapping[str, Any]) -> str | None:
    """What is known of an incident's cause, from its details."""
    said: str | None = (details.get("cause") or {}).get("text") or details.get("no_cause")
    return said


def with_cause(
    said: Sequence[str], details: Mapping[str, Any], *, dated: bool = False
) -> list[str]:
    """The cause follows the first sentence, where a message that is cut short still has it.

    Args:
        dated: the sentences may be about later windows than the cause was found in.
    """
    first, *later = said
    cause, text = details.get("cause") or {}, why(details)
    if cause.get("broken_input") and "overstated_above" in details:
        # The cause settles what the figures could only guess at.
        later = [each.replace(like_treatment(details["overstated_above"]), "") for each in later]
    if cause and text and dated:
        span = Window(*(date.fromisoformat(cause[key]) for key in ("from", "before")))
        text = labelled(f"From the rows of {days(span)}", text)
    return [each for each in (first, text, *later) if each]


def with_why(summary: str, details: Mapping[str, Any]) -> str:
    if not why(details):
        return summary
    first, stop, later = summary.partition(". ")
    return " ".join(with_cause([first + stop.strip(), later], details)).replace("  ", " ").strip()


def _shares(cause: Mapping[str, Any]) -> str:
    now, then = _share(cause["share"]), cause["reference_share"]
    if then is None:
        return f"are {now} of the rows"
    return f"were {_share(then)} of the reference and are {now} now"


def _share(share: float) -> str:
    return f"{share:.1%}" if 0.002 < min(share, 1 - share) < 0.01 else f"{share:.0%}"
