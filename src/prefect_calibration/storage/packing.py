"""Tallies and panels as the bytes that are stored. docs/store.md gives the format."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.plain import from_plain
from prefect_calibration.core.tally import Tally


def pack_tally(tally: Tally) -> bytes:
    columns = np.vstack(list(tally.columns.values()))
    return zlib.compress(columns.astype("<f8").tobytes(), 3)


def unpack_tally(packed: bytes, names: Sequence[str]) -> Tally:
    columns = np.frombuffer(zlib.decompress(packed), "<f8").reshape(len(names), -1)
    return Tally.from_columns(dict(zip(names, columns, strict=True)))


def pack_panel(panel: Panel) -> bytes:
    return zlib.compress(to_json(panel.to_dict()), 3)


def unpack_panel(packed: bytes) -> Panel:
    return from_plain(Panel, from_json(zlib.decompress(packed)))


def metric_rows(metrics: Mapping[str, Estimate]) -> Iterator[dict[str, Any]]:
    """Rows for a long table of metrics."""
    for name, estimate in metrics.items():
        yield {
            "metric": name,
            "value": estimate.value,
            "se": estimate.se,
            "ci_lower": estimate.lower,
            "ci_upper": estimate.upper,
            "reason": estimate.reason,
        }
