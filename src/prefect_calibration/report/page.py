"""A report as one HTML file that needs nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from prefect_calibration.report.blocks import Section, Summary
from prefect_calibration.text.figures import day
from prefect_calibration.text.labels import STATUSES

TEMPLATES = Environment(
    loader=PackageLoader("prefect_calibration.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {"STATUSES": STATUSES, "day": day}
TEMPLATES.filters["kind"] = lambda block: type(block).__name__


@dataclass(frozen=True)
class Page:
    """`stamp` names what the page was made from, so that a current one is not drawn again."""

    name: str
    summary: Summary
    sections: Sequence[Section]
    stamp: str = ""
    written_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    def html(self) -> str:
        template = TEMPLATES.get_template("page.html")
        return template.render(vars(self), version=version("prefect-calibration"))
