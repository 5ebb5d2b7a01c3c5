"""URLs from Prefect's blocks. tests/live reads them from a real server."""

import pytest
import sqlalchemy as sa

from prefect_calibration.config.file import parse_public_settings
from prefect_calibration.config.secrets import resolve_secret, resolve_source
from prefect_calibration.config.values import BlockName
from prefect_calibration.errors import InputError
from tests.site import stream

PARTS = {"driver": "postgresql+psycopg", "username": "me", "password": "p@ss/w%rd", "host": "db"}


@pytest.fixture
def revealed(monkeypatch):
    def from_block(kind, key="source", **fields):
        monkeypatch.setattr("prefect_calibration.config.secrets._block_fields", lambda *_: fields)
        return resolve_secret(BlockName(block=f"{kind}/name"), key)

    return from_block


def test_a_connector_keeps_its_password_and_its_options(revealed):
    fields = {"connection_info": PARTS, "connect_args": {"sslmode": "require"}}
    url = sa.make_url(revealed("sqlalchemy-connector", "store", **fields))
    assert (url.password, url.host, url.query) == ("p@ss/w%rd", "db", {"sslmode": "require"})


def test_an_option_that_a_url_cannot_hold_is_refused_and_not_dropped(revealed):
    with pytest.raises(InputError, match=r"connect_args\.ssl"):
        arguments = {"ssl": {"ca": "x"}}
        revealed("sqlalchemy-connector", "store", connection_info=PARTS, connect_args=arguments)


def test_a_source_gets_its_connectors_arguments_and_its_own(site, monkeypatch):
    blocks = {
        "sqlalchemy-connector/db": {
            "connection_info": PARTS,
            "connect_args": {"ssl": {"ca": "x"}, "role": "old"},
        },
        "secret/key": {"value": "hunter2"},
    }
    monkeypatch.setattr("prefect_calibration.config.secrets.block_fields", blocks.get)
    monkeypatch.setenv("ROLE", "reader")
    given = {"role": "${ROLE}", "private_key": {"block": "secret/key"}, "port": 1, "fast": False}
    site.settings |= {"source": {"block": "sqlalchemy-connector/db"}, "connect_args": given}
    _, arguments = resolve_source(site.monitor.source, site.monitor.connect_args)
    assert arguments == {**given, "ssl": {"ca": "x"}, "role": "reader", "private_key": "hunter2"}
    assert "connect_args" not in site.monitor.model_dump()


def test_variables_reach_nested_and_numeric_arguments(site, monkeypatch):
    monkeypatch.setenv("NUMBER", "5")
    site.set(connect_args={"timeout": "${NUMBER}", "login": {"password": "${NUMBER}"}})
    _, arguments = resolve_source(site.monitor.source, site.monitor.connect_args)
    assert arguments == {"timeout": 5, "login": {"password": "5"}}


def test_settings_that_others_can_read_may_hold_no_secret_argument():
    assert parse_public_settings(b"connect_args: {role: reader, access_token: '${TOKEN}'}")
    with pytest.raises(InputError, match=r"connect_args\.access_token holds a secret"):
        parse_public_settings(b"connect_args: {access_token: dapi123}")
    with pytest.raises(InputError, match=r"headers\.Authorization holds a secret"):
        parse_public_settings(b"connect_args: {headers: {Authorization: Bearer abc}}")


def test_the_driver_gets_the_arguments_and_an_unknown_one_is_named(site):
    site.load(stream(2, 50))
    site.set(connect_args={"timeout": 5})
    site.run()
    site.set(connect_args={"timeuot": 5})
    with pytest.raises(InputError, match=r"no option 'timeuot'\. Remove it from connect_args"):
        site.run()


def test_a_withheld_error_is_shown_only_on_the_terminal_that_asks(site, caplog):
    site.load(stream(2, 50).assign(site="Lovelace"))
    query = "SELECT id, at, json_extract('{}', site) AS risk FROM scores"
    site.set(predictions={"table": None, "query": query})
    asked, plain = (site.command(*words, "run", "CONFIG") for words in (["--show-errors"], []))
    assert "Lovelace" in asked.stderr and "--show-errors" in plain.stderr
    assert "Lovelace" not in plain.output + caplog.text + site.stored("runs").to_csv()


def test_a_secret_must_be_one_string(revealed):
    assert revealed("secret", value='"sqlite:///a.db"\n') == "sqlite:///a.db"
    with pytest.raises(InputError, match="one string"):
        revealed("secret", value={"password": "x"})


def test_a_connector_is_no_alert_url(revealed):
    with pytest.raises(InputError, match=r"Name secret/NAME\.$"):
        revealed("sqlalchemy-connector", "alerts.0.url", connection_info=PARTS)
