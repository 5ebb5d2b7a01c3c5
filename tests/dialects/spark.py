"""A local Spark in the place of Databricks' server, below Databricks' own SQLAlchemy dialect."""

from contextlib import contextmanager
from datetime import UTC
from unittest.mock import patch

URL = "databricks://token:unused@127.0.0.1?http_path=/&catalog=spark_catalog&schema=default"
SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.artifact.isolation.enabled": "false",
}


@contextmanager
def local_spark(folder):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[1]").config(map=SETTINGS)
    spark = builder.config("spark.sql.warehouse.dir", str(folder / "spark")).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    try:
        with patch("databricks.sql.connect", lambda **_: Connection(spark)):
            yield URL
    finally:
        spark.stop()
        # It ends when its input does.
        spark.sparkContext._gateway.proc.stdin.close()


class Connection:
    def __init__(self, spark):
        self.session = spark.newSession()
        self.session.conf.set("spark.sql.session.timeZone", "UTC")

    def cursor(self):
        return Cursor(self.session)

    def commit(self): ...

    def close(self): ...


class Cursor:
    rowcount = -1

    def __init__(self, session):
        self.session, self.description, self.rows = session, None, []

    def execute(self, statement, parameters=None):
        from databricks.sql.exc import ServerOperationError
        from pyspark.errors import PySparkException

        try:
            frame = self.session.sql(statement, args=dict(parameters or {}))
            rows = frame.collect()
        except PySparkException as error:
            raise ServerOperationError(str(error)) from None
        types = [holds for _, holds in frame.dtypes]
        # As the driver does, it gives both sorts of timestamp one name, and instants in UTC.
        names = [holds.removesuffix("_ntz") for holds in types]
        self.description = [(c, n, *[None] * 5) for c, n in zip(frame.columns, names, strict=True)]
        self.rows = [
            tuple(
                value.astimezone(UTC) if value and holds == "timestamp" else value
                for value, holds in zip(row, types, strict=True)
            )
            for row in rows
        ]

    def fetchmany(self, size=None):
        some, self.rows = self.rows[:size], self.rows[size:] if size else []
        return some

    fetchall = fetchmany

    def fetchone(self):
        return next(iter(self.fetchmany(1)), None)

    def close(self): ...
