"""From the text of `source` to a way of querying it."""

from pathlib import Path
from zoneinfo import ZoneInfo

from prefect_calibration.dialects import UTC_ZONE
from prefect_calibration.dialects.connector import Connector, database_url
from prefect_calibration.errors import InputError
from prefect_calibration.sources.files.places import Files


class FileConnector(Connector):
    """An empty DuckDB, whose queries read `files`."""

    def __init__(self, files: Files, folder: Path, zone: ZoneInfo, *, keeps: bool) -> None:
        url = database_url("duckdb://", "source", folder if files.is_remote else files.folder)
        super().__init__(url, "source", zone, keeps=keeps)
        self.files = files

    def __str__(self) -> str:
        return str(self.files)


def open_source(
    source: str, folder: Path, zone: ZoneInfo = UTC_ZONE, *, keeps: bool = False
) -> Connector:
    """A relative path starts at `folder`. A file that is missing is never created."""
    files = Files.named(source, folder)
    if files and not files.database:
        return FileConnector(files, folder, zone, keeps=keeps)
    if files:
        url = database_url(f"{files.database}:///file", "source", folder).set(database=files.place)
    else:
        url = database_url(source, "source", folder)
    connector = Connector(url, "source", zone, keeps=keeps)
    if connector.file and not connector.file.is_file():
        raise InputError(f"source: there is no file {connector.file}.")
    return connector
