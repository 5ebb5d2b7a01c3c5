"""Turns a setting that may hold a secret, such as `source`, into its URL when that is needed."""

from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr

from prefect_calibration.config.values import BlockName, Secret, expand_env_vars
from prefect_calibration.errors import InputError
from prefect_calibration.server.blocks import block_fields

_CONNECTOR = "sqlalchemy-connector"


def resolve_secret(secret: Secret, key: str) -> str:
    """Return the URL that a setting such as `source` stands for. It must never be logged.

    If the setting is a URL, its environment variables are expanded. If it names a Prefect block,
    the URL is fetched from that block.

    Args:
        key: The setting's name, such as `source`. It appears in error messages, and decides which
            types of block are allowed.
    """
    if not isinstance(secret, BlockName):
        return expand_env_vars(secret.get_secret_value(), key)
    kind = secret.block.partition("/")[0]
    if kind == _CONNECTOR and key in ("source", "store"):
        return _connector_url(_block_fields(secret.block, key), key)
    if kind != "secret":
        alternative = f" or {_CONNECTOR}/NAME" if key in ("source", "store") else ""
        raise InputError(f"{key}: a {kind} block holds no such URL. Name secret/NAME{alternative}.")
    value = _block_fields(secret.block, key).get("value")
    if not isinstance(value, str):
        raise InputError(f"{key}: the block {secret.block} must hold one string.")
    # A value typed as JSON in Prefect's UI keeps its quotes.
    return value.strip().strip('"')


def resolve_source(source: Secret, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the source's URL and the arguments for its driver. They must never be logged.

    Args:
        given: The setting `connect_args`. It takes precedence over a connector block's own.
    """
    if isinstance(source, BlockName) and source.block.partition("/")[0] == _CONNECTOR:
        fields = _block_fields(source.block, "source")
        url = _connector_url({**fields, "connect_args": None}, "source")
        arguments = dict(fields.get("connect_args") or {})
    else:
        url, arguments = resolve_secret(source, "source"), {}
    return url, arguments | _resolve_argument(given, "connect_args")


def _resolve_argument(value: Any, key: str) -> Any:
    """Return a driver's argument with its variables and blocks filled in, at any depth."""
    if isinstance(value, Mapping):
        return {name: _resolve_argument(item, f"{key}.{name}") for name, item in value.items()}
    if not isinstance(value, SecretStr | BlockName):
        return value
    text = resolve_secret(value, key)
    # A variable can hold only text, but a driver wants its port or its timeout as a number.
    is_variable = isinstance(value, SecretStr) and text != value.get_secret_value()
    is_number = is_variable and text.isdecimal() and key.endswith(("port", "timeout"))
    return int(text) if is_number else text


def _block_fields(block: str, key: str) -> dict[str, Any]:
    try:
        return block_fields(block)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _connector_url(fields: dict[str, Any], key: str) -> str:
    """Build a database URL, with its password, from the fields of an SQLAlchemy connector block."""
    import sqlalchemy as sa

    info = fields["connection_info"]
    if isinstance(info, str):
        url = sa.make_url(info)
    else:
        parts = {name: info.get(name) for name in ("username", "password", "host", "database")}
        port = int(info["port"]) if info.get("port") else None
        url = sa.URL.create(info["driver"], port=port, query=info.get("query") or {}, **parts)
    options = fields.get("connect_args") or {}
    for name, value in options.items():
        # Dropping an option could drop the connection's encryption.
        if type(value) not in (str, int, float):
            raise InputError(
                f"{key}: the block's connect_args.{name} is neither text nor a number, so it "
                "cannot be passed on. Give it as an option of the block's URL."
            )
    url = url.update_query_dict({name: str(value) for name, value in options.items()})
    return url.render_as_string(hide_password=False)
