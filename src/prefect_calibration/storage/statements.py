"""Compiling each of the store's statements once for a process, and not once for each monitor."""

from functools import cache
from typing import Any

import sqlalchemy as sa


def share_statements(engine: sa.Engine) -> None:
    """With the other engines on its server. All SQLite files count as one."""
    url = engine.url
    engine.update_execution_options(compiled_cache=_on_server(url.drivername, url.host, url.port))


class _Statements(dict[Any, Any]):
    """SQLAlchemy's keys hold the dialect, of which each engine has its own."""

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(_without_dialect(key), default)

    def __setitem__(self, key: Any, compiled: Any) -> None:
        super().__setitem__(_without_dialect(key), compiled)


@cache
def _on_server(*_: object) -> _Statements:
    return _Statements()


def _without_dialect(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return key[1:] if isinstance(key[0], sa.Dialect) else key
