"""The features' bins, and the tallies by bin from which causes are found."""

from collections.abc import Mapping

from prefect_calibration.core.bins import Bins
from prefect_calibration.core.plain import from_plain, to_plain
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.storage import packing
from prefect_calibration.storage.scope import Condition, Scope
from prefect_calibration.storage.tables import binned_tallies, bins


class Binned(Scope):
    def bins(self, span: Window) -> dict[str, Bins]:
        """Those that were cut from the rows of `span`, by feature."""
        is_span = bins.c.span_start == span.start, bins.c.span_end == span.end
        found = self.connection.scalar(self._select(bins, bins.c.bins).where(*is_span))
        return {name: from_plain(Bins, own) for name, own in (found or {}).items()}

    def add_bins(self, span: Window, cut: Mapping[str, Bins]) -> dict[str, Bins]:
        """A feature keeps the bins that it was first given. Returns all of them."""
        every = {**cut, **self.bins(span)}
        self._delete(bins, bins.c.span_start == span.start, bins.c.span_end == span.end)
        plain = {name: to_plain(own) for name, own in every.items()}
        self._insert(bins, [{"span_start": span.start, "span_end": span.end, "bins": plain}])
        return every

    def has(self, span: Window, series: Series) -> bool:
        query = self._select(binned_tallies, binned_tallies.c.cut_by).where(*_is(span, series))
        return self.connection.execute(query).first() is not None

    def tally(self, span: Window, series: Series, cut_by: str) -> tuple[str, Tally] | None:
        """With a digest of the revisions that it was read at. `cut_by` is one of the bins."""
        c = binned_tallies.c
        query = self._select(binned_tallies).where(*_is(span, series), c.cut_by == cut_by)
        row = self.connection.execute(query).first()
        return (row.revisions, packing.unpack_tally(row.cells, row.cell_columns)) if row else None

    def save_tally(
        self, span: Window, series: Series, cut_by: str, revisions: str, tally: Tally
    ) -> None:
        self._delete(binned_tallies, *_is(span, series), binned_tallies.c.cut_by == cut_by)
        key = {"span_start": span.start, "span_end": span.end, "segment": series.name}
        cells = {"cells": packing.pack_tally(tally), "cell_columns": list(tally.columns)}
        self._insert(binned_tallies, [{**key, **cells, "cut_by": cut_by, "revisions": revisions}])


def _is(span: Window, series: Series) -> list[Condition]:
    c = binned_tallies.c
    return [c.span_start == span.start, c.span_end == span.end, c.segment == series.name]
