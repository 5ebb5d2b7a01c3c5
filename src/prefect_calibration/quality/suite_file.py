"""The file of the user's own suite. Reading it does not load Great Expectations."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_calibration.core.plain import digest
from prefect_calibration.errors import InputError

MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class SuiteFile:
    """`digest` changes whenever an expectation does."""

    expectations: list[dict[str, Any]]
    digest: str


def read_suite(path: Path) -> SuiteFile:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"quality.suite: {path} is larger than 1 MB, which is the limit.")
        suite = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"quality.suite: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"quality.suite: {path} is not JSON: {error}.") from None
    match suite:
        case {"expectations": [_, *_] as listed} if all(map(_is_expectation, listed)):
            kept = [{"type": item["type"], "kwargs": item["kwargs"]} for item in listed]
            return SuiteFile(kept, digest(json.dumps(kept, sort_keys=True)))
    raise InputError(
        f"quality.suite: {path} needs a list of expectations, each with a type and kwargs. "
        "Save it from Great Expectations 1.x with json.dumps(suite.to_json_dict())."
    )


def columns_of(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (settings[key] for key in ("column", "column_A", "column_B") if key in settings)
    yield from settings.get("column_list") or ()


def _is_expectation(item: Any) -> bool:
    match item:
        case {"type": str(), "kwargs": dict()}:
            return True
    return False
