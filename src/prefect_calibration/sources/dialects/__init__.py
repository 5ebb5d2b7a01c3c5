"""How each database is asked for numbers, text and times."""

from zoneinfo import ZoneInfo

from prefect_calibration.sources.dialects.mysql import MySQL
from prefect_calibration.sources.dialects.postgresql import PostgreSQL
from prefect_calibration.sources.dialects.sqlite import SQLite
from prefect_calibration.sources.dialects.standard import Dialect, Oracle, SQLServer

_DIALECTS: dict[str, type[Dialect]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
    "mssql": SQLServer,
    "oracle": Oracle,
}


def dialect_for(name: str, zone: ZoneInfo) -> Dialect:
    return _DIALECTS.get(name, Dialect)(zone)
