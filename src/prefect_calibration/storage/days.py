"""The stored days that are not yet mature, and what the latest run made of them."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from typing import Any

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.days import Day, Recent
from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.storage.scope import Scope
from prefect_calibration.storage.tables import days, recent

_CELLS = {"scores": 3, "arrivals": 5}


class StoredDays(Scope):
    def all(self) -> dict[date, Day]:
        rows = self.connection.execute(self._select(days).order_by(days.c.day))
        return {row.day: _unpacked(row) for row in rows}

    def save(self, changed: Iterable[Day], dropped: Collection[date] = ()) -> None:
        rows = [_packed(day) for day in changed]
        gone = [*dropped, *(row["day"] for row in rows)]
        for first in range(0, len(gone), 500):
            self._delete(days, days.c.day.in_(gone[first : first + 500]))
        self._insert(days, rows)

    def memory(self) -> dict[str, Any]:
        """JSON from which the next look goes on."""
        return self.connection.scalar(self._select(recent, recent.c.memory)) or {}

    def recent(self, as_of: date | None = None) -> Recent | None:
        """None also where it was made after the day `as_of`."""
        plain = self.connection.scalar(self._select(recent, recent.c.summary))
        found = from_plain(Recent, plain) if plain else None
        return found if found and found.as_of <= (as_of or date.max) else None

    def save_look(self, memory: Mapping[str, Any], summary: Recent | None) -> None:
        self._delete(recent)
        self._insert(recent, [{"memory": dict(memory), "summary": summary and to_plain(summary)}])


def _packed(day: Day) -> dict[str, Any]:
    """The arrays go end to end, and the JSON has the number of cells in each."""
    plain = {key: value for key, value in vars(day).items() if key != "day"}
    flat = [np.empty(0)]
    for key in _CELLS:
        if (arrays := plain[key]) is not None:
            plain[key] = [[name, len(cells)] for name, cells in arrays.items()]
            flat += [cells.ravel() for cells in arrays.values()]
    cells = zlib.compress(np.concatenate(flat).astype("<f8").tobytes(), 3)
    return {"day": day.day, "counts": plain, "cells": cells}


def _unpacked(row: "sa.Row[*tuple[Any, ...]]") -> Day:
    flat, plain, start = np.frombuffer(zlib.decompress(row.cells), "<f8"), dict(row.counts), 0
    for key, width in _CELLS.items():
        if (lengths := plain[key]) is not None:
            plain[key] = {}
            for name, length in lengths:
                plain[key][name] = flat[start : start + length * width].reshape(length, width)
                start += length * width
    return Day(row.day, **plain)
