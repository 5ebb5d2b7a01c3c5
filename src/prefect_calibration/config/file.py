"""Parses the YAML of a monitor's settings, and explains its errors without revealing any secret."""

import re
from contextlib import suppress
from typing import Any

import yaml
from pydantic import ValidationError

from prefect_calibration.config.values import expand_env_vars
from prefect_calibration.core.secret_names import secret_arguments
from prefect_calibration.errors import InputError

MAX_BYTES = 100_000
MAX_DEPTH = 10
MAX_VALUES = 10_000

# Environment variables under these keys are expanded only when the value is used, so that `status`
# and `report` work without the source's password.
_SECRET_KEYS = {"source", "connect_args", "store", "url", "webhook", "dask"}
_NO_BREAK_SPACES = dict.fromkeys(map(ord, "\u00a0\u2007\u202f"), " ")
_LITERAL_SECRET = re.compile(
    r"""
      ://[^\s/:]*: (?! \$\{\w+\}@ | \d+[/?] ) [^\s@]+ @       # user:password@host, not host:port
    | (?: (?<=[?&;]) | (?<=%3B) ) \w*                        # an option in a URL or an ODBC string
      (?: password | pass | pwd | token | secret | key | sig | credentials_base64 )
      (?: = | %3D ) (?!\$\{) [^\s&;]
    | \b password= (?!\$\{) [^\s&;]                          # a connection string in a query
    """,
    re.VERBOSE | re.IGNORECASE,
)
_KEEP_SECRETS_OUT = (
    "Anyone who can open Prefect can read a monitor's block. Put the URL in a Secret block and "
    "write {block: secret/NAME}, or use an environment variable, as in ${NAME}. If the block has "
    "been saved, also change that secret."
)


def parse_settings(content: bytes) -> dict[str, Any]:
    """Parse the YAML of a monitor's settings.

    Raises:
        InputError: The content is too large, or is not a valid YAML mapping.
    """
    if len(content) > MAX_BYTES:
        raise InputError(f"a monitor file may hold at most {MAX_BYTES:,} bytes.")
    try:
        parsed = yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{line}not valid YAML: {error.problem}. Indent with spaces, not tabs. "
            "Inside { } or [ ], put quotes around a value with ${...}, a comma or a colon."
        ) from None
    except yaml.YAMLError:
        raise InputError("not readable as text. Save it as UTF-8.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"a date or number does not exist: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError("expected settings such as `name: ...`. `init` writes a starter.")
    return parsed


def parse_readable_settings(content: bytes) -> dict[str, Any]:
    """Parse as many top-level settings as possible from YAML that may be broken."""
    settings: dict[str, Any] = {}
    content = content[:MAX_BYTES]
    # Each top-level setting starts on an unindented line, so it can be parsed without the others.
    for part in (content, *re.split(rb"(?m)^(?=\w)", content)):
        with suppress(InputError):
            settings = parse_settings(part) | settings
    return settings


def parse_public_settings(content: bytes) -> dict[str, Any]:
    """Parse settings that other people can read, and refuse them if they spell out a secret."""
    settings = parse_settings(content)
    for number, line in enumerate(content.decode().splitlines(), 1):
        if _LITERAL_SECRET.search(line):
            raise InputError(f"line {number} holds a password or a token. {_KEEP_SECRETS_OUT}")
    arguments = settings.get("connect_args")
    for name, value in secret_arguments(arguments if isinstance(arguments, dict) else {}):
        if "${" not in value:
            raise InputError(f"connect_args.{name} holds a secret. {_KEEP_SECRETS_OUT}")
    entries = settings.get("alerts")
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        urls = [entry.get("url"), entry.get("webhook")] if isinstance(entry, dict) else [entry]
        if any(isinstance(url, str) and _holds_service_token(url) for url in urls):
            raise InputError(f"alerts.{number} holds a token. {_KEEP_SECRETS_OUT}")
    return settings


def _holds_service_token(url: str) -> bool:
    """Return whether a URL spells out a secret of a service that Apprise knows, such as Slack."""
    if "://" not in url or url.startswith("http://"):
        return False
    from apprise import Apprise

    service: Any = Apprise.instantiate(re.sub(r"\$\{\w+\}", "Variable", url))
    if service is None:
        return False
    words, shown = (set(re.findall(r"\w+", service.url(privacy=each))) for each in (False, True))
    return bool((words - shown) & set(re.findall(r"\w{4,}", url)))


class _StrictLoader(yaml.SafeLoader):
    """Loads YAML, but refuses repeated keys, deep nesting and files with too many values.

    A YAML alias counts as all the values that it stands for, so that a small file cannot expand
    into a huge one.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text copied from a web page or a chat has no-break spaces, which look like normal ones.
        self.buffer: str = self.buffer.translate(_NO_BREAK_SPACES)
        self.depth, self.values = 0, 0
        self.sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        before, is_alias = self.values, self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH and self.check_event(yaml.CollectionStartEvent):
            raise InputError(f"settings may nest at most {MAX_DEPTH} levels deep.")
        node = super().compose_node(parent, index)
        self.depth -= 1
        # An alias whose size is not yet known is recursive, so it counts as too large.
        self.values += self.sizes.get(node, MAX_VALUES) if is_alias else 1
        self.sizes.setdefault(node, self.values - before)
        if self.values > MAX_VALUES:
            raise InputError(f"a monitor file may hold at most {MAX_VALUES:,} values.")
        if isinstance(parent, yaml.MappingNode) and node and index is None:
            line = node.start_mark.line + 1
            if not isinstance(node, yaml.ScalarNode):
                raise InputError(f"line {line}: a key must be a plain name.")
            if any(key.value == node.value for key, _ in parent.value):
                raise InputError(f"line {line}: {node.value!r} is given twice. Keep one.")
        return node


def expand_variables(value: Any, key: str = "") -> Any:
    """Expand environment variables throughout a nested setting, and drop keys whose value is null.

    Settings that may hold a secret, such as `source`, are left unexpanded.

    Args:
        key: The setting's full name, such as `outcomes.delay`, for error messages.
    """
    if isinstance(value, dict):
        return {
            name: item
            if name in _SECRET_KEYS
            else expand_variables(item, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [expand_variables(item, key) for item in value]
    return expand_env_vars(value, key) if isinstance(value, str) else value


_HINTS = {
    "outcomes.delay": " Say how long outcomes take to be complete, such as `delay: 30 days`.",
}


def format_validation_error(error: ValidationError) -> str:
    """Format a Pydantic validation error as one line for each invalid setting, without secrets."""
    lines: dict[str, str] = {}
    for problem in error.errors(include_url=False):
        path = [str(part) for part in problem["loc"]]
        secret_index = next((i for i, part in enumerate(path) if part in _SECRET_KEYS), None)
        key = ".".join(path if secret_index is None else path[: secret_index + 1])
        if problem["type"] == "missing" and secret_index in (None, len(path) - 1):
            text = f"this key is required.{_HINTS.get(key, '')}"
        elif secret_index is not None:
            what = "each argument a value" if key == "connect_args" else "a URL"
            text = f"give {what}, or a block such as {{block: secret/warehouse}}."
        elif problem["type"] == "value_error":
            text = problem["msg"].removeprefix("Value error, ")
        elif problem["type"].startswith("date_"):
            text = f"give a date as year-month-day, such as 2025-01-31, not '{problem['input']}'."
        elif problem["type"] == "model_type":
            text = "expected keys and values, as in {key: value}."
        elif problem["type"] == "literal_error":
            text = f"{problem['msg']}, not {problem['input']!r}"
        else:
            text = problem["msg"]
        text = text if text.endswith((".", "?")) else f"{text}."
        lines.setdefault(key, f"{key}: {text}" if key else text)
    return "\n".join(lines.values())
