"""The scores that were served, given what the table holds and which map was live."""

from collections.abc import Iterator, Sequence

import numpy as np

from prefect_calibration.recalibration.losses import Loss
from prefect_calibration.recalibration.register import Switch
from prefect_calibration.recalibration.versions import Version
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window


def as_served(loss: Loss, switches: Sequence[Switch], tally: Tally) -> Tally:
    """Each day's cells through the map that was live, where the table holds raw scores."""
    if not is_corrected(switches, tally):
        return tally
    return Tally.sum(
        loss.mapped(cells, version.map.on_line) if version else cells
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


def own_span(version: Version) -> Window:
    """The windows on which a version was fitted and proven. They are its reference."""
    evidence = version.evidence
    return Window(version.fitted_on.start, (evidence.span if evidence else version.fitted_on).end)
