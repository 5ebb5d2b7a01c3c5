"""Sites whose source is an engine that pandas cannot write to."""

from datetime import date
from typing import ClassVar

import duckdb
import pandas as pd
import sqlalchemy as sa

from prefect_calibration.dialects.duckdb import DRIVER
from prefect_calibration.dialects.duckdb_driver import Session
from tests.site import Site

ROW, FIELD, NULL = "\x1e", "\x1f", "\x1d"


class LoadedSite(Site):
    """A table is sent as one text, which the engine splits and casts."""

    rows: str
    field = "split_part(r, '{}', {})"
    text, naive, aware = "VARCHAR", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE"
    escapes: ClassVar = {"'": "''"}

    def write(self, name, frame, **types):
        quote = self.engine.dialect.identifier_preparer.quote
        columns = ", ".join(
            f"CAST(NULLIF({self.field.format(FIELD, i)}, '{NULL}') "
            f"AS {self._type(frame[column], types.get(column))}) AS {quote(column)}"
            for i, column in enumerate(frame, 1)
        )
        cells = frame.astype(object).where(frame.notna(), NULL).itertuples(index=False)
        text = ROW.join(FIELD.join(map(str, row)) for row in cells)
        rows = self.rows.format(f"'{text.translate(str.maketrans(self.escapes))}'", f"'{ROW}'")
        self.sql(f"DROP TABLE IF EXISTS {quote(name)}")
        self.sql(f"CREATE TABLE {quote(name)} AS SELECT {columns} FROM {rows} WHERE r != ''")

    def _type(self, column, given):
        if given is None:
            found = pd.api.types.infer_dtype(column, skipna=True)
            if isinstance(next(iter(column.dropna()), None), date) and found != "date":
                return self.aware if getattr(column.dtype, "tz", None) else self.naive
            names = {
                "integer": "BIGINT",
                "floating": "DOUBLE",
                "boolean": "BOOLEAN",
                "date": "DATE",
            }
            return names.get(found, self.text)
        given = given() if isinstance(given, type) else given
        if isinstance(given, sa.DateTime):
            return self.aware if given.timezone else self.naive
        if isinstance(given, sa.Float):
            return "REAL" if given.precision == 24 else "DOUBLE"
        if isinstance(given, sa.Numeric):
            return f"DECIMAL({given.precision}, {given.scale})"
        return self.text if isinstance(given, sa.String) else str(given)


class DuckDBSite(LoadedSite):
    rows = "unnest(string_split({}, {})) AS t(r)"

    def __init__(self, folder, source, store):
        super().__init__(folder, source.replace("duckdb", DRIVER, 1), store)
        self.settings["source"] = source
        url = self.engine.url
        self.engine = sa.create_engine(
            url, creator=lambda: Session(duckdb.connect(url.database), None), poolclass=sa.NullPool
        )


class TrinoSite(LoadedSite):
    rows = "UNNEST(split({}, {})) AS t(r)"
    naive, aware = "TIMESTAMP(6)", "TIMESTAMP(6) WITH TIME ZONE"


class SparkSite(LoadedSite):
    rows = "explode(split({}, {})) AS t(r)"
    text, naive, aware = "STRING", "TIMESTAMP_NTZ", "TIMESTAMP"
    escapes: ClassVar = {"'": r"\'", "\\": r"\\"}


class BigQuerySite(LoadedSite):
    rows, field = "UNNEST(SPLIT({}, {})) AS r", "SPLIT(r, '{}')[ORDINAL({})]"
    text, naive, aware = "STRING", "DATETIME", "TIMESTAMP"
    escapes: ClassVar = {"'": r"\'", "\\": r"\\", "\n": r"\n", "%": r"\x25"}

    def _type(self, column, given):
        name = super()._type(column, given).partition("(")[0]
        names = {"BIGINT": "INT64", "DOUBLE": "FLOAT64", "REAL": "FLOAT64", "DECIMAL": "NUMERIC"}
        return names.get(name, name)


class SnowflakeSite(LoadedSite):
    rows = "(SELECT CAST(value AS VARCHAR) AS r FROM LATERAL FLATTEN(input => SPLIT({}, {})))"
    naive, aware = "TIMESTAMP_NTZ", "TIMESTAMP_TZ"
    escapes: ClassVar = {"'": "''", "\\": r"\\"}


class ParquetSite(DuckDBSite):
    """Each table is a file in the source's folder."""

    suffix = "parquet"

    def __init__(self, folder, source, store):
        super().__init__(folder, f"duckdb:///{folder}/maker.duckdb", store)
        self.settings["source"] = source

    def write(self, name, frame, **types):
        super().write(name, frame, **types)
        self.sql(f"COPY {name} TO '{self.settings['source']}/{name}.{self.suffix}'")


class CsvSite(ParquetSite):
    suffix = "csv"
