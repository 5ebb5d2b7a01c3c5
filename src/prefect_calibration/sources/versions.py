"""A version's label is kept only once ten rows share it. A rarer one could be anybody's text."""

from collections import Counter

import numpy as np
import sqlalchemy as sa

from prefect_calibration.core.series import LEAST_GROUP, NO_VALUE, RARE, plain_text
from prefect_calibration.dialects.standard import Arrays
from prefect_calibration.sources.rows import Rows


def without_rare_versions(connection: sa.Connection, rows: Rows, cells: Arrays) -> Arrays:
    """The whole table is asked only if these cells have too few rows of some label."""
    if not (column := rows.monitor.predictions.version):
        return cells
    written, counts = cells["version"].tolist(), Counter[str]()
    names = {value: plain_text(value) for value in set(written)}
    for value, size in zip(written, (cells["size"] * (cells["part"] == 0)).tolist(), strict=True):
        counts[names[value]] += size
    if rare := {name for name, count in counts.items() if count < LEAST_GROUP} - {NO_VALUE}:
        table = rows.layout.predictions
        label = rows.dialect.text(table.column(table.open(), column)).label("version")
        each = sa.select(label).subquery().c.version
        shared = sa.select(each).group_by(each).having(sa.func.count() >= LEAST_GROUP)
        rare -= set(map(plain_text, connection.scalars(shared)))
    kept = [RARE if names[value] in rare else value for value in written]
    return {**cells, "version": np.array(kept, dtype=object)}
