"""The rows of a back-test: one for each segment, or for each value of a score."""

from collections.abc import Mapping
from typing import NamedTuple

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.families import FAMILIES
from prefect_calibration.text.figures import Show, chance, number, outcome_format, percent, ratio

TESTED = (
    "Both p-values are one-sided: a small one says that the risk is understated. They take "
    "different people as independent, and make no allowance for the number of rows in this table."
)
_TESTS = {"jeffreys_p": "Jeffreys p", "binomial_p": "Binomial p"}


class Grade(NamedTuple):
    """`cells` are by heading. `events` is None where outcomes are amounts."""

    name: str
    rows: int
    events: float | None
    cells: dict[str, str]


def by_segment(panels: Mapping[str, Panel]) -> list[Grade]:
    return [_of_segment(name, panel) for name, panel in panels.items()]


def by_class(panel: Panel) -> list[Grade]:
    metrics = ("oe_ratio", "citl", "slope", "auc")
    return [_of_segment(name, each, metrics) for name, each in panel.classes.items()]


def by_score(panel: Panel) -> list[Grade]:
    """Empty unless the score has a few distinct values."""
    table = panel.tables.get("scores", {})
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    return [
        Grade(
            f"{row['predicted']:.6g}",
            round(row["rows"] or 0),
            row["events"],
            {
                "Cases": number(row["rows"]),
                "Events": number(row["events"]),
                "Predicted": percent(row["predicted"]),
                "Observed": percent(row["observed"]),
                **{heading: chance(row.get(name)) for name, heading in _TESTS.items()},
            },
        )
        for row in (rows if len(rows) > 1 else [])
    ]


def _of_segment(name: str, panel: Panel, metrics: tuple[str, ...] = ()) -> Grade:
    family = FAMILIES[panel.kind]
    show = outcome_format(family)
    columns: dict[str, tuple[str, Show]] = {
        "mean_prediction": ("Predicted", show),
        "mean_outcome": ("Observed", show),
    }
    for metric in metrics or family.by_segment:
        heading = _TESTS.get(metric) or family.shown[metric].heading or metric
        columns[metric] = heading, chance if metric in _TESTS else ratio
    cells = {"Cases": number(panel.rows)}
    if panel.events is not None:
        cells["Events"] = number(panel.events)
    for metric, (heading, written) in columns.items():
        if metric in family.metrics:
            cells[heading] = written(panel.metrics.get(metric, Estimate()).value)
    return Grade(name, panel.rows, panel.events, cells)
