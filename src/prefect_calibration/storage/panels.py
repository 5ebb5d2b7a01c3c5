"""Stores and loads panels, and converts tallies to and from bytes.

A database table that stores panels has two columns for them:

- `panel` holds zlib-compressed JSON with the panel's counts and notes, and sometimes the data for
  its charts. Absent chart data is recomputed from the stored tally on demand. The command
  `history --json --tables` prints it.
- `panel_number` links to the panel's metrics, which are rows of the table `estimates`. That table
  is by far the longest, so it saves space by identifying each metric by an integer. The store's SQL
  views show the metrics by name.

Tallies are stored in the column `cells`, in the layout that `pack_tally` describes. A window's
series of all classes has no cells and no panels of the classes, because the series of the separate
classes hold both.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import sqlalchemy as sa
from pydantic_core import from_json, to_json

from prefect_calibration.core.panel import Estimate, Panel, TableColumns
from prefect_calibration.core.serialization import from_plain
from prefect_calibration.core.tally import Tally
from prefect_calibration.families.base import Family
from prefect_calibration.stats.classes import from_risk_ratios
from prefect_calibration.storage.tables import (
    PANELS_PER_BLOCK,
    Condition,
    Repository,
    estimates,
    metric_labels,
    panel_blocks,
)

_PANELS_PER_QUERY = 250
_ROWS_PER_INSERT = 150
MetricLabel = tuple[int, str, str | None]
"""A metric's index in its panel, its name, and the reason why it is undefined (or None)."""


def pack_tally(tally: Tally) -> bytes:
    """Serialise a tally to the bytes that are stored in the database column `cells`.

    The bytes are the tally's arrays, one after another, as little-endian doubles compressed with
    zlib. Each array has one value for each cell. The database column `cell_columns` names the
    arrays in order, starting with these four:

    - `day`: The cell's day as an ordinal, where 1 is 1 January of year 1.
    - `prediction`: The mean prediction of the cell's rows.
    - `rows`: The number of rows in the cell.
    - `total`: The total of their outcomes.

    Any further sums follow. A regression adds `xx`, `xy` and `yy`, the sums of squares and products
    of prediction (x) and outcome (y) about the cell's means. A class of a multiclass model adds
    the risks of all classes, some in the form that `stats.classes.to_risk_ratios` describes.
    """
    columns = np.array(list(tally.columns.values()), "<f8")
    return zlib.compress(columns.tobytes(), 3)


def unpack_tally(packed: bytes, names: Sequence[str]) -> Tally:
    """Rebuild a tally from the bytes that `pack_tally` wrote.

    Args:
        names: The names of the tally's arrays in stored order, from the column `cell_columns`.
    """
    columns = np.frombuffer(zlib.decompress(packed), "<f8").reshape(len(names), -1)
    return from_risk_ratios(Tally.from_columns(dict(zip(names, columns, strict=True))))


class PanelRepository(Repository):
    """The base class for repositories whose tables store panels."""

    def _store_panels(self, panels: Sequence[Panel]) -> list[dict[str, Any]]:
        """Insert panels' metrics into the table `estimates`, and serialise their other fields.

        Returns:
            For each panel, the values of two columns that the caller must insert into its own
                table. `panel` holds the serialised fields, and `panel_number` refers to the
                inserted metrics.
        """
        if not panels:
            return []
        stored_labels = {label: number for number, label in self._load_labels().items()}
        labels, flat_values = dict(stored_labels), list[Any]()
        numbers = list(self._reserve_panel_numbers(len(panels)))
        for number, panel in zip(numbers, panels, strict=True):
            for index, (name, estimate) in enumerate(panel.metrics.items()):
                label = labels.setdefault((index, name, estimate.reason), len(labels))
                flat_values += (
                    number,
                    label,
                    estimate.value,
                    estimate.se,
                    estimate.lower,
                    estimate.upper,
                )
        self._insert(
            metric_labels,
            (
                {
                    "label": labels[index, name, reason],
                    "place": index,
                    "metric": name,
                    "reason": reason,
                }
                for index, name, reason in labels.keys() - stored_labels.keys()
            ),
        )
        self._insert_estimates(flat_values)
        return [
            {"panel": _pack_without_metrics(panel, self.monitor.thresholds), "panel_number": number}
            for number, panel in zip(numbers, panels, strict=True)
        ]

    def _load_panels(self, query: "sa.Select[*tuple[Any, ...]]") -> list[tuple[Any, Panel]]:
        """Run a query on a table that stores panels, and return each row paired with its panel.

        If a panel was stored without its chart data (`Panel.tables`), that data is computed from
        the stored tally on first use.
        """
        rows = self.connection.execute(query).all()
        labels, loaded = self._load_labels() if rows else {}, []
        for first in range(0, len(rows), _PANELS_PER_QUERY):
            batch = rows[first : first + _PANELS_PER_QUERY]
            is_wanted = estimates.c.panel_number.in_([row.panel_number for row in batch])
            metrics: dict[int, list[tuple[int, str, Estimate]]] = defaultdict(list)
            stored = self.connection.execute(estimates.select().where(is_wanted)).all()
            for number, label, value, se, lower, upper in stored:
                index, name, reason = labels[label]
                metrics[number].append((index, name, Estimate(value, se, lower, upper, reason)))
            rows_by_thresholds: dict[tuple[float, ...], list[Any]] = defaultdict(list)
            recompute = cache(partial(_recompute_panels, self.monitor.family, rows_by_thresholds))
            for row in batch:
                plain = from_json(zlib.decompress(row.panel))
                metrics_by_name = {
                    name: estimate for _, name, estimate in sorted(metrics[row.panel_number])
                }
                panel = replace(from_plain(Panel, plain | {"metrics": {}}), metrics=metrics_by_name)
                if "draw_at" in plain and "cells" in row._fields:
                    rows_by_thresholds[tuple(plain["draw_at"])].append(row)
                    panel = _with_lazy_tables(
                        panel, partial(_recomputed_panel, recompute, row.panel_number)
                    )
                loaded.append((row, panel))
        return loaded

    def _delete_panels(self, table: sa.Table, *where: Condition) -> None:
        """Delete the matching rows of a table that stores panels, along with their metrics."""
        numbers = self.connection.scalars(self._select(table, table.c.panel_number).where(*where))
        for batch in list(numbers.partitions(_PANELS_PER_QUERY)):
            self._delete(estimates, estimates.c.panel_number.in_(batch))
            self._delete(table, table.c.panel_number.in_(batch))

    def _load_labels(self) -> dict[int, MetricLabel]:
        """Return the meaning of each integer by which the table `estimates` identifies a metric.

        Each integer maps to the metric's index in its panel, its name, and the reason why it is
        undefined (or None).
        """
        rows = self.connection.execute(self._select(metric_labels))
        return {row.label: (row.place, row.metric, row.reason) for row in rows}

    def _reserve_panel_numbers(self, count: int) -> Iterator[int]:
        """Reserve and yield `count` unused panel numbers, which link panels to their metrics.

        The numbers come in consecutive ranges that the database assigns, so monitors that write at
        the same time never get the same number.
        """
        for first in range(0, count, PANELS_PER_BLOCK):
            entry = panel_blocks.insert().values(monitor=self.monitor.name)
            key: Any = self.connection.execute(entry).inserted_primary_key
            start = key.block * PANELS_PER_BLOCK
            yield from range(start, start + min(PANELS_PER_BLOCK, count - first))

    def _insert_estimates(self, flat_values: Sequence[Any]) -> None:
        """Insert rows into the table `estimates` with multi-row INSERT statements.

        SQLAlchemy's own inserts take ten times as long.

        Args:
            flat_values: The column values of all the rows, concatenated row after row.
        """
        placeholder = "?" if self.connection.dialect.paramstyle == "qmark" else "%s"
        row = ",".join([placeholder] * len(estimates.c))
        batch_size = len(estimates.c) * _ROWS_PER_INSERT
        batches = [
            tuple(flat_values[first : first + batch_size])
            for first in range(0, len(flat_values), batch_size)
        ]
        for equal_batches in filter(None, (batches[:-1], batches[-1:])):
            rows = ",".join([f"({row})"] * (len(equal_batches[0]) // len(estimates.c)))
            self.connection.exec_driver_sql(
                f"INSERT INTO {estimates.name} VALUES {rows}", equal_batches
            )


def _pack_without_metrics(panel: Panel, thresholds: Sequence[float]) -> bytes:
    """Serialise a panel, without its metrics, to the compressed JSON of the column `panel`.

    Args:
        thresholds: The decision thresholds. They are stored if the panel lacks its chart data, so
            that this data can be computed later.
    """
    plain = {key: value for key, value in vars(panel).items() if value or key in ("rows", "events")}
    if panel.rows and not panel.tables:
        plain["draw_at"] = thresholds
    del plain["metrics"]
    return zlib.compress(to_json(plain), 3)


class _LazyTables(Mapping[str, TableColumns]):
    """Stands in for a stored panel's chart data, `Panel.tables`, and computes it on first use.

    The data is computed from the stored tally. It is exact, because a panel is stored without chart
    data only if its tally is stored in full detail. Pickling this mapping gives a plain dict.
    """

    def __init__(self, compute_panel: Callable[[], Panel]) -> None:
        self._compute_panel = compute_panel

    def __getitem__(self, name: str) -> TableColumns:
        return self._compute_panel().tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._compute_panel().tables)

    def __len__(self) -> int:
        return len(self._compute_panel().tables)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _with_lazy_tables(panel: Panel, compute_panel: Callable[[], Panel]) -> Panel:
    """Return a copy of a panel whose chart tables, and those of its classes, load on demand.

    Args:
        compute_panel: A function that returns the same panel with its chart tables.
    """

    def compute_class_panel(name: str) -> Panel:
        return compute_panel().classes[name]

    classes = {
        label: _with_lazy_tables(class_panel, partial(compute_class_panel, label))
        for label, class_panel in panel.classes.items()
    }
    return replace(panel, tables=_LazyTables(compute_panel), classes=classes)


def _recompute_panels(
    family: Family, rows_by_thresholds: dict[tuple[float, ...], list[Any]]
) -> dict[int, Panel]:
    """Compute panels with chart tables from stored tallies, and return them by panel number.

    Computing many panels together costs far less than computing them one at a time.

    Args:
        rows_by_thresholds: The database rows that hold the tallies, keyed by the decision
            thresholds to use in their panels.
    """
    by_number: dict[int, Panel] = {}
    for thresholds, rows in rows_by_thresholds.items():
        panels = family.panels([unpack_tally(r.cells, r.cell_columns) for r in rows], thresholds)
        by_number |= {row.panel_number: panel for row, panel in zip(rows, panels, strict=True)}
    return by_number


def _recomputed_panel(recompute: Callable[[], dict[int, Panel]], number: int) -> Panel:
    """Call `recompute`, which returns panels by panel number, and return the one with `number`."""
    return recompute()[number]
