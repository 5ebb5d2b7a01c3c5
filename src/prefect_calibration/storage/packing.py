"""Tallies as the bytes that are stored. docs/store.md gives the format."""

import zlib
from collections.abc import Sequence

import numpy as np

from prefect_calibration.core.tally import Tally


def pack_tally(tally: Tally) -> bytes:
    columns = np.array(list(tally.columns.values()), "<f8")
    return zlib.compress(columns.tobytes(), 3)


def unpack_tally(packed: bytes, names: Sequence[str]) -> Tally:
    columns = np.frombuffer(zlib.decompress(packed), "<f8").reshape(len(names), -1)
    return Tally.from_columns(dict(zip(names, columns, strict=True)))
