"""Reading a monitor file, and saying what is wrong with it without quoting a secret."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from prefect_calibration.config.values import substitute
from prefect_calibration.errors import InputError

MAX_BYTES = 100_000
MAX_DEPTH = 10
MAX_VALUES = 10_000

# Filled in when used, so that `status` and `report` work without the source's password.
_SECRET_KEYS = {"source", "store", "url", "webhook", "dask"}
_NO_BREAK_SPACES = dict.fromkeys(map(ord, "\u00a0\u2007\u202f"), " ")


def read_settings(path: Path) -> dict[str, Any]:
    """The file's settings, with environment variables filled in."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"a monitor file may hold at most {MAX_BYTES:,} bytes.")
        if not isinstance(written := yaml.load(content, _Loader), dict):
            raise InputError("expected settings such as `name: ...`. `init` writes a starter.")
        settings: dict[str, Any] = _filled(written, "")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{path}: {line}not valid YAML: {error.problem}. Indent with spaces, not tabs. "
            "Inside { } or [ ], put quotes around a value with ${...}, a comma or a colon."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not readable as text. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path}: a date or number does not exist: {error}.") from None
    return settings


def legible_settings(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """Those of `keys` that can be read, in a file that cannot be as a whole."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES)
    except OSError:
        return {}
    found: dict[str, Any] = {}
    # A setting begins at the start of a line, so each can be read without the others.
    for part in (content, *re.split(rb"(?m)^(?=\w)", content)):
        with suppress(yaml.YAMLError, ValueError):
            if isinstance(written := yaml.load(part, _Loader), dict):
                found = written | found
    legible: dict[str, Any] = {}
    for key in found.keys() & keys:
        try:
            legible |= _filled({key: found[key]}, "")
        except InputError:
            legible[key] = None
    return legible


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, deep nesting, and aliases that unfold into too many values."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text copied from a web page or a chat has them, and they look like any other space.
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
        # An alias whose size is not known yet stands inside itself.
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


def _filled(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {
            name: item if name in _SECRET_KEYS else _filled(item, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_filled(item, key) for item in value]
    return substitute(value, key) if isinstance(value, str) else value


_HINTS = {
    "outcomes.delay": " Say how long outcomes take to be complete, such as `delay: 30 days`.",
}


def explain(error: ValidationError) -> str:
    """One line for each key that is wrong."""
    lines: dict[str, str] = {}
    for problem in error.errors(include_url=False):
        path = [str(part) for part in problem["loc"]]
        secret = next((i for i, part in enumerate(path) if part in _SECRET_KEYS), None)
        key = ".".join(path if secret is None else path[: secret + 1])
        if problem["type"] == "missing" and secret in (None, len(path) - 1):
            text = f"this key is required.{_HINTS.get(key, '')}"
        elif secret is not None:
            text = "give a URL, or a block such as {block: secret/warehouse}."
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
