"""Tallies and panels as the bytes that are stored. docs/store.md gives the format."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.stats.tally import Tally


def pack_tally(tally: Tally) -> bytes:
    columns = np.vstack([tally.day, tally.prediction, tally.rows, tally.total, tally.scatter])
    return zlib.compress(columns.astype("<f8").tobytes(), 3)


def unpack_tally(packed: bytes, moments: int) -> Tally:
    columns = np.frombuffer(zlib.decompress(packed), "<f8").reshape(4 + moments, -1)
    return Tally(columns[0].astype(np.int64), columns[1], columns[2], columns[3], columns[4:])


def pack_panel(panel: Panel) -> bytes:
    return zlib.compress(json.dumps(panel.to_dict(), separators=(",", ":")).encode(), 3)


def unpack_panel(packed: bytes) -> Panel:
    return Panel.from_dict(json.loads(zlib.decompress(packed)))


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
