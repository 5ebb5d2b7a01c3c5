"""With `outcomes.event`: the label that each window has for a non-event. Any other is stray."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.core.labels import NO, YES, plain_label
from prefect_calibration.core.plain import digest
from prefect_calibration.core.series import LEAST_GROUP, plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.aggregate import Joined
from prefect_calibration.sources.rows import NonEvent, Rows


def with_non_events(connection: sa.Connection, rows: Rows, windows: Sequence[Window]) -> Rows:
    """Only each window's commonest label is fetched, and only if ten rows share it."""
    if rows.monitor.outcomes.event is None or not rows.monitor.outcomes.value:
        return rows
    joined = Joined(rows, windows)
    written = joined.c.label
    plain = sa.case((written.in_(NO), "no"), (written.in_(YES), "yes"), else_=written)
    each = joined.select(
        {"window_number": joined.window(), "label": plain},
        joined.is_usable,
        joined.c.label.is_not(None),
    )
    count, window, label = sa.func.count(), each.c.window_number, each.c.label
    sums = {
        "shared": sa.case((count >= LEAST_GROUP, label)),
        "labels": count.over(partition_by=window),
        "place": sa.func.row_number().over(partition_by=window, order_by=[count.desc(), label]),
    }
    ranked = each.group(["window_number"], sums, by=["label"])
    commonest = ranked.select(ranked.columns(), ranked.c.place == 1).rows(connection)
    found = {i: NonEvent(label, has_rivals=labels > 1) for i, label, labels, _ in commonest}
    return replace(
        rows, non_events={w.start: found.get(i, NonEvent()) for i, w in enumerate(windows)}
    )


def label_digest(label: str) -> str:
    """Enough to notice that the label has changed, without its text."""
    return digest(plain_text(plain_label(label))[:40], 8)
