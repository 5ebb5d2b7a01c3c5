"""BigQuery's real dialect and DB-API, in front of ZetaSQL, which is Google's SQL engine.

Only the client is replaced. It evaluates each query here, and answers with the rows, or with the
error, that the service would send.
"""

import ctypes
import re
import sys
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from types import SimpleNamespace

import pytest
import wasmtime
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from zetasql.core import wasm_client
from zetasql.core.exceptions import ServerError
from zetasql.wasi import get_wasm_path
from zetasql.wasi._pb2.zetasql.local_service import local_service_pb2 as service
from zetasql.wasi._pb2.zetasql.public import options_pb2, type_pb2

PROJECT, DATASET, KEY = "project", "ml", "dummy-key.json"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TYPE_NAMES = {"INT64": "INTEGER", "DOUBLE": "FLOAT", "BOOL": "BOOLEAN"}
# ZetaSQL has these features, but the queries must not come to depend on them.
MISSING_FEATURES = re.compile("GROUP_BY_(ARRAY|STRUCT)|PROTO")


class Wasm(wasm_client.WasmClient):
    """Compiles without optimising and keeps the result, and copies bytes in one call."""

    def __init__(self):
        config = wasmtime.Config()
        config.cranelift_opt_level = "none"
        kept = Path(sys.prefix, f"zetasql-{version('zetasql')}-{version('wasmtime')}.compiled")

        def load(engine, path):
            if not kept.exists():
                kept.write_bytes(wasmtime.Module.from_file(engine, path).serialize())
            return wasmtime.Module.deserialize_file(engine, str(kept))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wasm_client, "Config", lambda: config)
            patch.setattr(wasm_client, "Module", SimpleNamespace(from_file=load))
            super().__init__(get_wasm_path())

    def write_bytes(self, pointer, data):
        ctypes.memmove(self.address(pointer), data, len(data))

    def read_bytes(self, pointer, size):
        return ctypes.string_at(self.address(pointer), size)

    def address(self, pointer):
        return ctypes.addressof(self.memory.data_ptr().contents) + pointer % 2**32


def type_kind(name):
    return type_pb2.TypeKind.Value(f"TYPE_{name.replace('FLOAT64', 'DOUBLE')}")


def to_python(value):
    kind = value.WhichOneof("value")
    content = getattr(value, kind) if kind else None
    if kind == "date_value":
        return EPOCH.date() + timedelta(days=content)
    if kind == "timestamp_value":
        return EPOCH + timedelta(seconds=content.seconds, microseconds=content.nanos // 1000)
    if kind == "datetime_value":
        bits, fields = content.bit_field_datetime_seconds, []
        for width in (6, 6, 5, 5, 4, 14):
            bits, field = divmod(bits, 2**width)
            fields.insert(0, field)
        return datetime(*fields, content.nanos // 1000)
    if kind in ("numeric_value", "bignumeric_value"):
        number = int.from_bytes(content, "little", signed=True)
        return Decimal(f"{number}e-{9 if kind == 'numeric_value' else 38}")
    return content


class Engine:
    """Holds the tables, and evaluates statements on them."""

    def __init__(self):
        self.wasm, self.lock, self.tables, self.catalog = Wasm(), Lock(), {}, None
        request = service.LanguageOptionsRequest(maximum_features=True)
        self.language = self.call("GetLanguageOptions", request, self.options_type())
        features = [
            each
            for each in self.language.enabled_language_features
            if not MISSING_FEATURES.search(options_pb2.LanguageFeature.Name(each))
        ]
        self.language.enabled_language_features[:] = features
        self.language.product_mode = options_pb2.PRODUCT_EXTERNAL

    @staticmethod
    def options_type():
        return type(service.EvaluateQueryRequest().options.language_options)

    def call(self, name, request, response_type):
        return self.wasm.call_grpc_func(f"ZetaSqlLocalService_{name}", request, response_type)

    def register(self):
        request = service.RegisterCatalogRequest()
        catalog = request.simple_catalog
        catalog.builtin_function_options.language_options.CopyFrom(self.language)
        for name, (columns, content) in self.tables.items():
            table = catalog.table.add(name=name)
            for column in columns:
                table.column.add(name=column.name, type=column.type)
            request.table_content[name].CopyFrom(content)
        return self.call("RegisterCatalog", request, service.RegisterResponse).registered_id

    def evaluate(self, sql, parameters):
        if self.catalog is None:
            self.catalog = self.register()
        # The catalogue is flat, so the project and the dataset are taken off a table's name.
        sql = re.sub(rf"`({PROJECT}(`\.`|\.))?{DATASET}(`\.`|\.)", "`", sql)
        request = service.EvaluateQueryRequest(sql=sql, registered_catalog_id=self.catalog)
        request.options.language_options.CopyFrom(self.language)
        request.options.default_timezone = "UTC"
        request.options.error_message_mode = options_pb2.ERROR_MESSAGE_ONE_LINE
        for each in parameters:
            declared = request.options.query_parameters.add(name=each.name).type
            value = request.params.add(name=each.name).value
            if isinstance(each, bigquery.ArrayQueryParameter):
                declared.type_kind = type_pb2.TYPE_ARRAY
                declared.array_type.element_type.type_kind = type_kind(each.array_type)
                value.array_value.SetInParent()
                for item in each.values:
                    self.fill(value.array_value.element.add(), each.array_type, item)
            else:
                declared.type_kind = type_kind(each.type_)
                self.fill(value, each.type_, each.value)
        response = self.call("EvaluateQuery", request, service.EvaluateQueryResponse)
        return response.prepared.columns, response.content

    def fill(self, value, kind, content):
        if content is None:
            value.SetInParent()
        elif kind in ("INT64", "FLOAT64", "BOOL", "STRING"):
            setattr(value, f"{kind.replace('FLOAT64', 'double').lower()}_value", content)
        else:
            assert isinstance(content, date | Decimal), kind
            _, made = self.evaluate(f"SELECT CAST('{content}' AS {kind})", ())
            value.CopyFrom(made.table_data.row[0].cell[0])

    def run(self, sql, parameters):
        """Return the columns and the rows of a query, or of a statement that loads a table."""
        with self.lock:
            if change := re.match(r"(?:DROP TABLE IF EXISTS|CREATE TABLE) `(\w+)`( AS )?", sql):
                self.tables.pop(change[1], None)
                if change[2]:
                    self.tables[change[1]] = self.evaluate(sql[change.end() :], ())
                self.catalog = None
                return [], []
            columns, content = self.evaluate(sql, parameters)
        return columns, [tuple(map(to_python, row.cell)) for row in content.table_data.row]


def schema_of(columns):
    kinds = (type_pb2.TypeKind.Name(each.type.type_kind).removeprefix("TYPE_") for each in columns)
    return [
        bigquery.SchemaField(each.name or f"f{at}_", TYPE_NAMES.get(kind, kind))
        for at, (each, kind) in enumerate(zip(columns, kinds, strict=True))
    ]


class Rows(list):
    num_dml_affected_rows = None

    def __init__(self, schema, rows):
        places = {each.name: at for at, each in enumerate(schema)}
        super().__init__(bigquery.Row(row, places) for row in rows)
        self.schema, self.total_rows = schema, len(rows)

    def _should_use_bqstorage(self, *_, **__):
        return False


class Client(bigquery.Client):
    def __init__(self, engine):
        # Nothing listens on this port, so a call that is not replaced below fails at once.
        options = {"api_endpoint": "http://127.0.0.1:9"}
        super().__init__(PROJECT, AnonymousCredentials(), client_options=options)
        self.engine = engine

    def _ensure_bqstorage_client(self, *_, **__):
        return None

    def query_and_wait(self, query, *, job_config, **_):
        try:
            columns, rows = self.engine.run(query, job_config.query_parameters)
        except ServerError as error:
            text = error.message
            raise exceptions.BadRequest(
                text, errors=[{"reason": "invalidQuery", "message": text}]
            ) from None
        return Rows(schema_of(columns), rows)

    def list_datasets(self, project=None, **_):
        reference = bigquery.DatasetReference(PROJECT, DATASET)
        return [SimpleNamespace(dataset_id=DATASET, reference=reference)]

    def list_tables(self, dataset, **_):
        return [
            SimpleNamespace(table_id=name, table_type="TABLE", reference=dataset.table(name))
            for name in self.engine.tables
        ]

    def get_table(self, table, **_):
        found = self.engine.tables.get(table.table_id)
        if not found or (table.project, table.dataset_id) != (PROJECT, DATASET):
            raise exceptions.NotFound(f"Not found: Table {table}", errors=[{"reason": "notFound"}])
        return bigquery.Table(table, schema_of(found[0]))


@contextmanager
def local_bigquery():
    """Yield a URL. A connection that lacks its key fails, in place of looking for another."""
    engine = Engine()

    def create_client(credentials_path=None, credentials_info=None, **_):
        assert credentials_path == KEY or credentials_info, "it would use default credentials"
        return Client(engine)

    def refuse(*_, **__):
        raise AssertionError("it looked for default credentials")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sqlalchemy_bigquery._helpers.create_bigquery_client", create_client)
        patch.setattr("google.auth.default", refuse)
        yield f"bigquery://{PROJECT}/{DATASET}?credentials_path={KEY}"
