"""A panel's stored tables as a report shows them."""

from collections.abc import Mapping

import numpy as np

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.privacy import Columns
from prefect_calibration.report.page import Table
from prefect_calibration.text.figures import Show, number

JOINED = f" Groups are joined until no count in them is of {privacy.TOO_FEW}."


def column_table(
    title: str, columns: Columns, shown: Mapping[str, tuple[str, Show]], caption: str
) -> list[Table]:
    """A table of those columns that exist; none if there are none."""
    cells = {
        f">{heading}": [show(None if np.isnan(cell) else float(cell)) for cell in columns[key]]
        for key, (heading, show) in shown.items()
        if key in columns
    }
    if "highest" in shown and cells:
        # The top group's bound would be one person's score.
        cells[f">{shown['highest'][0]}"][-1] = "the top"
    rows = list(zip(*cells.values(), strict=True))
    return [Table(title, list(cells), rows, caption)] if rows else []


def whole(figure: float | None) -> str:
    return number(None if figure is None else round(figure))


def tenths(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:z,.1f}"
