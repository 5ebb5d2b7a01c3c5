"""The scores that were served, given what the table holds and which map was live."""

from collections.abc import Iterator, Sequence

import numpy as np

from prefect_calibration.core.tally import Tally
from prefect_calibration.families.base import Family
from prefect_calibration.recalibration.register import Switch, Version


def as_served(family: Family, switches: Sequence[Switch], tally: Tally) -> Tally:
    """Each day's cells through the map that was live, where the table holds raw scores."""
    if not is_corrected(switches, tally):
        return tally
    return Tally.sum(
        family.mapped(cells, version.map.on_line) if version else cells
        for cells, version in _by_map(switches, tally)
    )


def is_corrected(switches: Sequence[Switch], tally: Tally) -> bool:
    """Whether the monitor applies a map on any of the tally's days."""
    return bool(switches) and any(version for _, version in _by_map(switches, tally))


def _by_map(switches: Sequence[Switch], tally: Tally) -> Iterator[tuple[Tally, Version | None]]:
    """The cells of each spell between two switches, and the map that the monitor applies in it."""
    applied = [None, *(s.version if s.logged == "raw" else None for s in switches)]
    spell = np.searchsorted([switch.day.toordinal() for switch in switches], tally.day, "right")
    for index in np.unique(spell):
        yield tally[spell == index], applied[index]
