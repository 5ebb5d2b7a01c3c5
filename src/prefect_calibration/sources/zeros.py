"""Whether a regression's values look like those of a rate."""

import sqlalchemy as sa

from prefect_calibration.core.windows import Window
from prefect_calibration.sources.source import Source


def is_mostly_zero(source: Source, span: Window) -> bool:
    """Whether most outcomes are 0, and no outcome or prediction is below that."""
    rows = source.rows.during(span)
    tests = rows.c.outcome == 0.0, (rows.c.outcome < 0.0) | (rows.c.prediction < 0.0)
    counts = (sa.func.count(sa.case((test, 1))) for test in tests)
    with source.connect() as connection:
        query = sa.select(sa.func.count(), *counts).where(rows.c.state == 0)
        every, zeros, negatives = list(connection.execute(query).one())
    return bool(2 * zeros > every and not negatives)
