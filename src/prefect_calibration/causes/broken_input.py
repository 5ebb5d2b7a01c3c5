"""Whether a feature's values look like a broken feed, by the share of rows in each bin.

A population that changes moves rows to neighbouring bins. A feed that breaks puts them where the
reference had hardly any, or piles them on one value.
"""

from typing import NamedTuple

import numpy as np

from prefect_calibration.core.bins import ABOVE, BELOW, FIRST, MISSING, Bins
from prefect_calibration.core.tally import Floats

GROWTH = 5.0
"""By which a share must grow to be foreign."""
PILE = 2.0
"""Or, within a number's range, grow more than either neighbour's."""
NEARLY_ALL = 0.8
LEAST_GAIN = 0.01
_LEAST_SHARE = 0.002
"""What the reference counts for in a bin where it had less."""


class Commonest(NamedTuple):
    """A number's commonest value now, and the share of the rows that have it."""

    value: float
    share: float


def foreign_bins(bins: Bins, then: Floats, now: Floats, commonest: Commonest | None) -> list[int]:
    """Those in which a broken feed seems to have put rows."""
    piles = piled_bins(bins, then, now)
    found = [place for place in _swollen(bins, then, now) if place not in piles]
    if commonest:
        # A new group of people can swell one bin too, but only a default is all one value.
        place = FIRST + int(np.searchsorted(bins.edges[1:], commonest.value))
        if place in piles and commonest.share > (now[place] - then[place]) / 2:
            found.append(place)
    return found


def piled_bins(bins: Bins, then: Floats, now: Floats) -> list[int]:
    """Those within a number's range that have grown much more than their neighbours."""
    return [place for place in _swollen(bins, then, now) if bins.edges and place >= FIRST]


def _swollen(bins: Bins, then: Floats, now: Floats) -> list[int]:
    grown = (place for place in bins.in_order if now[place] - then[place] >= LEAST_GAIN)
    return [place for place in grown if _is_foreign(bins, then, now, place)]


def displaces_the_rest(bins: Bins, then: Floats, now: Floats) -> list[int]:
    """The bin that has taken nearly all rows from the others, if there is one."""
    place = int(now.argmax())
    has_taken = now[place] >= NEARLY_ALL and GROWTH * (1 - now[place]) < 1 - then[place]
    return [place] if has_taken and then[place] < 0.95 else []


def _is_foreign(bins: Bins, then: Floats, now: Floats, place: int) -> bool:
    growth = now / np.maximum(then, _LEAST_SHARE)
    if bins.levels is not None or place == MISSING or not bins.edges:
        return bool(growth[place] >= GROWTH)
    order = [BELOW, *range(FIRST, len(bins)), ABOVE]
    at = order.index(place)
    beside = [each for each in order[max(at - 1, 0) : at + 2] if each != place]
    # A tail that grows with its neighbour is a population on the move.
    is_one_value = bins.is_whole and place >= FIRST and np.diff(bins.edges)[place - FIRST] <= 1
    least = GROWTH if place < FIRST or is_one_value else PILE
    neighbours = max((growth[each] for each in beside if each >= FIRST), default=1.0)
    return bool(growth[place] >= least * neighbours and growth[place] >= least / 2 + 0.5)
