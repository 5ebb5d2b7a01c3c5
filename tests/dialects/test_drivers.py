"""The vendors' own drivers: what they are given to log in, and how their errors are classified."""

import gzip
import json
import re
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from threading import Thread
from unittest.mock import MagicMock

import pytest
import sqlalchemy as sa

from prefect_calibration.dialects import dialect_for
from prefect_calibration.dialects.connector import Connector
from prefect_calibration.errors import CalibrationError, InputError, TransientError
from prefect_calibration.sources.layout import _locate_table, open_source
from prefect_calibration.sources.source import Source
from tests.site import Site, needs

pytestmark = [pytest.mark.slow, pytest.mark.warehouse, pytest.mark.xdist_group("drivers")]
DATABRICKS = "databricks://token:unused@127.0.0.1?http_path=/&catalog=main&schema=ml"


@pytest.fixture(autouse=True)
def drivers(monkeypatch):
    needs(find_spec("oracledb"), "no drivers; install the extra `warehouses`")
    monkeypatch.setattr("google.auth.default", MagicMock(side_effect=AssertionError))
    monkeypatch.setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")


def site_on(folder, source, **settings):
    site = Site(folder, "sqlite://", f"sqlite:///{folder}/store.db")
    site.set(source=source, **settings)
    return site


@contextmanager
def snowflake_refusing(code, message):
    """Yield the arguments that reach a server which refuses each login, and the logins it got."""
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with suppress(gzip.BadGzipFile):
                body = gzip.decompress(body)
            logins.append(json.loads(body)["data"])
            answer = {"success": False, "code": code, "message": message, "data": {}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield (
            {
                "host": "127.0.0.1",
                "port": server.server_port,
                "protocol": "http",
                "disable_ocsp_checks": True,
            },
            logins,
        )
        server.shutdown()


@pytest.fixture
def real_snowflake(monkeypatch):
    """The emulator may have replaced the driver in this process."""
    from snowflake import connector

    monkeypatch.setattr(connector, "connect", connector.SnowflakeConnection)


@pytest.mark.usefixtures("real_snowflake")
def test_a_wrong_snowflake_password_is_not_an_outage(tmp_path):
    with snowflake_refusing("390100", "Incorrect username or password.") as (arguments, logins):
        site = site_on(tmp_path, "snowflake://ml:hunter2@account/db", connect_args=arguments)
        with pytest.raises(InputError, match=r"Incorrect username.*account's rights"):
            Source(site.monitor).summarise()
    assert [each["PASSWORD"] for each in logins] == ["hunter2"]


@pytest.mark.usefixtures("real_snowflake")
def test_snowflake_logs_in_with_a_key_pair(tmp_path, monkeypatch):
    import jwt
    from cryptography.hazmat.primitives import serialization as keys
    from cryptography.hazmat.primitives.asymmetric import rsa

    key, file = rsa.generate_private_key(65537, 2048), tmp_path / "key.p8"
    locked = keys.BestAvailableEncryption(b"open sesame")
    file.write_bytes(key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.PKCS8, locked))
    with snowflake_refusing("390144", "JWT token is invalid.") as (arguments, logins):
        arguments |= {"private_key_file": str(file), "private_key_file_pwd": "${PHRASE}"}
        site = site_on(tmp_path, "snowflake://ml@account/db", connect_args=arguments)
        for phrase, message in (("wrong", "its passphrase"), ("open sesame", "JWT token is inv")):
            monkeypatch.setenv("PHRASE", phrase)
            with pytest.raises(InputError, match=message):
                Source(site.monitor).summarise()
    (login,) = logins
    assert jwt.decode(login["TOKEN"], key.public_key(), ["RS256"])["sub"] == "ACCOUNT.ML"


@pytest.mark.parametrize(
    "url",
    ["snowflake://ml@account/db?private_key_file=k.p8", f"{DATABRICKS}&auth_type=azure-oauth"],
)
def test_an_option_that_a_url_cannot_carry_is_refused_with_the_cure(tmp_path, url):
    with pytest.raises(InputError, match="Move it to the setting connect_args"):
        open_source(url, tmp_path)


def test_databricks_gets_its_oauth_options_and_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.setattr("databricks.sql.connect", connect := MagicMock())
    monkeypatch.setenv("CLIENT_SECRET", "dummy")
    options = {"auth_type": "azure-sp-m2m", "azure_client_secret": "${CLIENT_SECRET}"}
    with Source(site_on(tmp_path, DATABRICKS, connect_args=options).monitor).connect():
        given = connect.call_args.kwargs
    assert (given["auth_type"], given["azure_client_secret"]) == ("azure-sp-m2m", "dummy")
    assert given["enable_telemetry"] is False


def test_databricks_gets_no_parameters_and_a_name_in_three_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("databricks.sql.connect", connect := MagicMock())
    cursor = connect.return_value.cursor.return_value
    cursor.description = None
    with open_source(DATABRICKS, tmp_path).connect() as connection:
        place = _locate_table(sa.inspect(connection), dialect_for("databricks"), "", "dev.ml.risks")
        table = sa.table(place[1], sa.column("ward"), schema=place[0])
        for last in ("it's ${x}", "plain"):
            labels = [*map(str, range(300)), last]
            connection.execute(sa.select(sa.case(*((table.c.ward == x, 0.5) for x in labels))))
    (first, parameters), (second, _) = (call.args for call in cursor.execute.call_args_list[-2:])
    assert not parameters and re.search(r"FROM dev\.ml\.`risks`", first)
    assert b"it's ${x}".hex() in first and "'plain'" in second


def raised_for(name, error):
    connector = Connector(sa.make_url("sqlite://"), "source")
    connector.dialect = dialect_for(name)
    with pytest.raises(CalibrationError) as raised, connector.translate_errors("source"):
        raise sa.exc.DBAPIError("SELECT 1", None, error)
    return type(raised.value), str(raised.value)


@pytest.mark.parametrize(
    ("status", "reason", "text", "expected"),
    [
        (403, "accessDenied", "Access Denied: Table p:ml.scores", InputError),
        (400, "invalidQuery", "Unrecognized name: rsik at [1:8]", InputError),
        (400, "bytesBilledLimitExceeded", "Query exceeded limit for bytes", CalibrationError),
        (403, "quotaExceeded", "Custom quota exceeded", CalibrationError),
        (403, "rateLimitExceeded", "Exceeded rate limits", TransientError),
        (503, "backendError", "Error encountered during execution", TransientError),
        (502, None, "Bad Gateway", TransientError),
        (400, "invalidQuery", "Bad double value: Ada Lovelace", InputError),
    ],
)
def test_bigquery_errors(status, reason, text, expected):
    from google.api_core.exceptions import from_http_status
    from google.cloud.bigquery.dbapi import DatabaseError

    errors = [{"reason": reason, "message": text}] if reason else []
    found, message = raised_for(
        "bigquery", DatabaseError(from_http_status(status, text, errors=errors))
    )
    assert found is expected
    assert (text in message) == ("Lovelace" not in text) == ("withheld" not in message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ORA-01017: invalid credential or not authorized", InputError),
        ("ORA-01031: insufficient privileges", InputError),
        ('ORA-00904: "RSIK": invalid identifier', InputError),
        ("ORA-01652: unable to extend temp segment", CalibrationError),
        ("ORA-12516: listener could not find available handler", TransientError),
        ("ORA-01722: unable to convert string value containing 'Lovelace'", InputError),
    ],
)
def test_oracle_errors(text, expected):
    import oracledb
    from oracledb.errors import _Error

    found, message = raised_for("oracle", oracledb.DatabaseError(_Error(text, code=int(text[4:9]))))
    assert found is expected and text[:9] in message
    assert (text in message) == ("Lovelace" not in text)


def test_an_oracle_listener_that_is_down_is_an_outage(tmp_path):
    site = site_on(tmp_path, "oracle+oracledb://ml:unused@127.0.0.1:9/?service_name=db")
    with pytest.raises(TransientError, match="DPY-6005"):
        Source(site.monitor).summarise()
