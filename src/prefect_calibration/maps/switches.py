"""Converts a tally between raw and served scores, by the map that was live on each day."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prefect_calibration.core.decisions import Logged
from prefect_calibration.core.tally import Tally
from prefect_calibration.families.base import Family
from prefect_calibration.maps.map import Recalibration
from prefect_calibration.maps.register import Switch


def as_served(family: Family, switches: Sequence[Switch], tally: Tally) -> Tally:
    """Each day's cells through the map that was live, where the table holds raw scores."""
    if not is_corrected(switches, tally):
        return tally
    return Tally.sum(
        family.mapped(cells, live.on_line) if live else cells
        for cells, live in _by_map(switches, tally, "raw")
    )


def is_corrected(switches: Sequence[Switch], tally: Tally) -> bool:
    """Whether the monitor applies a map on any of the tally's days."""
    return bool(switches) and any(live for _, live in _by_map(switches, tally, "raw"))


def as_raw(family: Family, switches: Sequence[Switch], tally: Tally) -> Tally:
    """The model's own scores, on the days for which the table holds corrected ones."""
    if not any(switch.logged == "corrected" for switch in switches):
        return tally
    return Tally.sum(
        _unmapped(family, cells, live) if live else cells
        for cells, live in _by_map(switches, tally, "corrected")
        # One class's scores cannot be taken back without the others, so they are not compared.
        if not (live and live.classes)
    )


def _unmapped(family: Family, cells: Tally, live: Recalibration) -> Tally:
    line = family.line(cells)
    reach = 5 * (np.abs(line).max() + np.ptp(line))
    grid = np.linspace(-reach, reach, 20_001)
    return replace(cells, prediction=family.link.mean(np.interp(line, live.on_line(grid), grid)))


def _by_map(
    switches: Sequence[Switch], tally: Tally, logged: Logged
) -> Iterator[tuple[Tally, Recalibration | None]]:
    """The cells of each spell between two switches, and its map if the table was so `logged`."""
    maps = [None, *(s.version.map if s.version and s.logged == logged else None for s in switches)]
    spell = np.searchsorted([switch.day.toordinal() for switch in switches], tally.day, "right")
    for index in np.unique(spell):
        yield tally[spell == index], maps[index]
