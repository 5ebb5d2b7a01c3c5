"""The result of measuring one sample: metrics, and the tables from which its charts are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from prefect_calibration.stats.estimate import Estimate

Table = dict[str, list[float | None]]
"""Columns of equal length. An undefined entry, such as the PPV of nobody, is None."""


@dataclass(frozen=True)
class Panel:
    """Everything measured on one sample. Its size does not depend on the number of rows.

    Attributes:
        rows: the rows with a known outcome.
        events: how many of them are events; None for regression.
        metrics: by name. One that is undefined has the value None and a reason.
        tables: by name, as listed in docs/measure.md. One that is undefined is absent.
        notes: sentences on what a reader should know about this sample.
        auc_band: the conventional name for an AUC of this size.
        missing_outcomes: rows that `measure` left out for want of an outcome.
        clipped: rows whose prediction of 0 or 1 was moved inwards to take its logit.
    """

    kind: Literal["binary", "regression"]
    rows: int
    events: int | None
    metrics: dict[str, Estimate]
    tables: dict[str, Table] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    auc_band: str | None = None
    missing_outcomes: int = 0
    clipped: int = 0

    def to_dict(self) -> dict[str, Any]:
        """A copy in the types of JSON, with no NaN or infinity."""
        return {
            **vars(self),
            "metrics": {name: dict(vars(estimate)) for name, estimate in self.metrics.items()},
            "tables": {
                name: {heading: list(column) for heading, column in table.items()}
                for name, table in self.tables.items()
            },
            "notes": list(self.notes),
        }

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from prefect_calibration.report.notebook import notebook_html

        return notebook_html(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Panel":
        """The inverse of `to_dict`. Other keys are ignored."""
        given = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        given["metrics"] = {name: Estimate(**parts) for name, parts in stored["metrics"].items()}
        given["notes"] = tuple(stored.get("notes", ()))
        return cls(**given)
