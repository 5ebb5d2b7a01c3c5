"""A monitor's versions and challengers, side by side."""

from dataclasses import dataclass
from datetime import date

from prefect_calibration.core.panel import Comparison, Estimate
from prefect_calibration.core.verdicts import WindowStatus
from prefect_calibration.core.windows import Window


@dataclass(frozen=True)
class VersionFix:
    """Whether `version` mended the incident of the one that it replaced.

    `is_mended` is None until it is known, which is in the window from `known_in`.
    """

    incident: str
    version: str
    replaced: str
    is_mended: bool | None
    known_in: date | None
    sentence: str


@dataclass(frozen=True)
class VersionSummary:
    """A version in a period: the windows that have its rows, and its last verdict in them."""

    span: Window
    rows: int
    events: int | None
    metrics: dict[str, Estimate]
    status: WindowStatus
    is_in_use: bool


@dataclass(frozen=True)
class Trial:
    """A challenger over the windows of `span`, which is None if it has scored none."""

    span: Window | None
    comparison: Comparison


@dataclass(frozen=True)
class ModelComparison:
    """`versions` has the name None for the scores of a monitor that has no versions."""

    versions: dict[str | None, VersionSummary]
    answers: list[VersionFix]
    challengers: dict[str, Trial]
