"""Selecting and writing only the rows that belong to one monitor's present settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from prefect_calibration.config import Monitor

Condition = sa.ColumnElement[bool]


class Scope:
    """One monitor's part of the store, inside one transaction."""

    def __init__(self, connection: sa.Connection, monitor: Monitor) -> None:
        self.connection = connection
        self.monitor = monitor
        self._owner = {
            "monitor": monitor.name,
            "fingerprint": monitor.fingerprint,
            "data_fingerprint": monitor.data_fingerprint,
        }

    def _own(self, table: sa.Table) -> list[Condition]:
        return [
            key == self._owner[key.name] for key in table.primary_key if key.name in self._owner
        ]

    def _select(self, table: sa.Table, *columns: Any) -> "sa.Select[*tuple[Any, ...]]":
        return sa.select(*columns or [table]).where(*self._own(table))

    def _insert(self, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
        owner = {name: value for name, value in self._owner.items() if name in table.c}
        if filled := [{**owner, **row} for row in rows]:
            self.connection.execute(table.insert(), filled)

    def _update(self, table: sa.Table, *where: Condition, **values: Any) -> None:
        self.connection.execute(table.update().where(*self._own(table), *where).values(values))

    def _delete(self, table: sa.Table, *where: Condition) -> None:
        self.connection.execute(table.delete().where(*self._own(table), *where))
