"""With `outcomes.event`: the label that each window has for a non-event. Any other is stray."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.core.labels import plain_label
from prefect_calibration.core.plain import digest
from prefect_calibration.core.series import LEAST_GROUP, plain_text
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.rows import NonEvent, Rows


def with_non_events(connection: sa.Connection, rows: Rows, windows: Sequence[Window]) -> Rows:
    """Only each window's commonest label is fetched, and only if ten rows share it."""
    if rows.monitor.outcomes.event is None or not rows.monitor.outcomes.value:
        return rows
    joined = rows.during(Window(windows[0].start, windows[-1].end))
    starts = [(w.start, sa.literal_column(str(i), sa.Integer)) for i, w in enumerate(windows)]
    number = rows.dialect.by_day(rows.time(joined), starts).label("window_number")
    is_labelled = (joined.c.state == 0) & joined.c.label.is_not(None)
    each = rows.dialect.once(sa.select(number, joined.c.label).where(is_labelled))
    count, window = sa.func.count(), each.c.window_number
    ranked = (
        sa.select(window, sa.case((count >= LEAST_GROUP, each.c.label)).label("shared"))
        .add_columns(
            sa.func.count().over(partition_by=window).label("labels"),
            sa.func.row_number()
            .over(partition_by=window, order_by=[count.desc(), each.c.label])
            .label("place"),
        )
        .group_by(window, each.c.label)
        .subquery()
    )
    found = {
        i: NonEvent(label, has_rivals=labels > 1)
        for i, label, labels, _ in connection.execute(sa.select(ranked).where(ranked.c.place == 1))
    }
    return replace(
        rows, non_events={w.start: found.get(i, NonEvent()) for i, w in enumerate(windows)}
    )


def label_digest(label: str) -> str:
    """Enough to notice that the label has changed, without its text."""
    return digest(plain_text(plain_label(label))[:40], 8)
