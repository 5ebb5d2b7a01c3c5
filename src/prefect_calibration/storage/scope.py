"""Selecting and writing only the rows that belong to one monitor's present settings."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.storage.tables import settings

Condition = sa.ColumnElement[bool]


def history_keys(connection: sa.Connection, monitor: Monitor) -> dict[str, str]:
    """Under which keys the results of the monitor's present settings are kept, or will be."""
    query = sa.select(settings).where(settings.c.monitor == monitor.name)
    judged_by, read_by = monitor.fingerprint, monitor.data_fingerprint
    fitting = connection.execute(query.where(settings.c.read_by == read_by)).all()

    def recency(row: Any) -> tuple[bool, datetime]:
        return row.judged_by == judged_by, row.last_run_at or row.created_at

    best = max(fitting, key=recency, default=None)
    # Format 0001 began another history for each list of segments, features or thresholds. The
    # latest carries on, unless this list's own still has a reference that the latest has lost.
    for row in fitting:
        is_own = row.judged_by == judged_by and has_same_extras(row.settings, monitor)
        if (
            best
            and is_own
            and (row.reference_start or date.max) < (best.reference_start or date.max)
        ):
            best = row
    return {
        "monitor": monitor.name,
        "fingerprint": best.fingerprint if best and best.judged_by == judged_by else judged_by,
        "data_fingerprint": best.data_fingerprint if best else read_by,
    }


def has_same_extras(stored: Mapping[str, Any], monitor: Monitor) -> bool:
    keys = ("segments", "features", "decision_thresholds")
    return all(set(stored[key]) == set(getattr(monitor, key)) for key in keys)


@lru_cache(maxsize=200)
def _owned_by(table: sa.Table, **owner: str) -> tuple[Condition, ...]:
    return tuple(key == owner[key.name] for key in table.primary_key if key.name in owner)


class Scope:
    """One monitor's part of the store, inside one transaction."""

    def __init__(
        self, connection: sa.Connection, monitor: Monitor, keys: Mapping[str, str]
    ) -> None:
        self.connection, self.monitor, self._owner = connection, monitor, keys

    def _own(self, table: sa.Table) -> tuple[Condition, ...]:
        return _owned_by(table, **self._owner)

    def _select(self, table: sa.Table, *columns: Any) -> "sa.Select[*tuple[Any, ...]]":
        return sa.select(*columns or [table]).where(*self._own(table))

    def _insert(self, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
        owner = {name: value for name, value in self._owner.items() if name in table.c}
        if filled := [{**owner, **row} for row in rows]:
            self.connection.execute(table.insert(), filled)

    def _update(self, table: sa.Table, *where: Condition, **values: Any) -> None:
        self.connection.execute(table.update().where(*self._own(table), *where).values(values))

    def _next(self, sequence: sa.Column[int]) -> int:
        return (
            int(self.connection.scalar(self._select(sequence.table, sa.func.max(sequence))) or 0)
            + 1
        )

    def _delete(self, table: sa.Table, *where: Condition) -> None:
        self.connection.execute(table.delete().where(*self._own(table), *where))
