"""Indexes that would make a monitor's reads cheaper."""

from collections.abc import Iterator

import sqlalchemy as sa

from prefect_calibration.sources.layout import SourceTable, outcome_ids
from prefect_calibration.sources.source import Source


def missing_indexes(source: Source) -> Iterator[str]:
    monitor, layout = source.monitor, source.layout
    quoting = source.connector.engine.dialect.identifier_preparer
    wanted: list[tuple[SourceTable, tuple[str, ...]]] = [
        (layout.predictions, (monitor.predictions.time,))
    ]
    if layout.outcomes:
        wanted.append((layout.outcomes, outcome_ids(monitor)))
    for table, given in wanted:
        names = [table.columns[name][0] for name in given]
        if table.name and table.indexed is not None and not any(map(table.has_index_on, given)):
            target = quoting.format_table(sa.table(table.name, schema=table.schema))
            index = quoting.quote(f"{table.name}_{names[0]}")
            yield (
                "Runs would be quicker on a large table with: "
                f"CREATE INDEX {index} ON {target} ({', '.join(map(quoting.quote, names))});"
            )
