"""Whether a regression's values look like those of a rate."""

import sqlalchemy as sa

from prefect_calibration.core.windows import Window
from prefect_calibration.sources.aggregate import Joined
from prefect_calibration.sources.source import Source


def is_mostly_zero(source: Source, span: Window) -> bool:
    """Whether most outcomes are 0, and no outcome or prediction is below that."""
    joined = Joined(source.rows, [span])
    is_negative = (joined.c.outcome < 0.0) | (joined.c.prediction < 0.0)
    counts = {
        "usable": sa.func.count(),
        "zeros": sa.func.count(sa.case((joined.c.outcome == 0.0, 1))),
        "negatives": sa.func.count(sa.case((is_negative, 1))),
    }
    with source.connect() as connection:
        ((every, zeros, negatives),) = joined.group([], counts, joined.is_usable).rows(connection)
    return bool(2 * zeros > every and not negatives)
