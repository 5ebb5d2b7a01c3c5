"""Defines a report's page and its parts, and renders the page as one HTML file.

The parts of a section, such as charts, tables and notes, are called blocks here. They hold plain
text, because the templates escape all text.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from io import StringIO
from threading import Lock
from typing import NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from prefect_calibration.core.small_groups import min_group, too_few
from prefect_calibration.families.base import Family
from prefect_calibration.report.inline_charts import Curves, Forest
from prefect_calibration.results.tables import Table
from prefect_calibration.text.formatting import format_day
from prefect_calibration.text.labels import STATE_LABELS, STATUS_LABELS

_WIDTH_INCHES = 4.6
# Matplotlib's settings are global and flows run in threads, so charts are drawn one at a time.
_MATPLOTLIB_LOCK = Lock()
TEMPLATES = Environment(
    loader=PackageLoader("prefect_calibration.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {
    "STATE_LABELS": STATE_LABELS,
    "STATUS_LABELS": STATUS_LABELS,
    "format_day": format_day,
}
TEMPLATES.filters["kind"] = lambda block: type(block).__name__
# Every character is escaped, so that a monitor's name cannot end the CSS string that holds it.
TEMPLATES.filters["css_text"] = lambda text: "".join(f"\\{ord(each):06x}" for each in text)


@dataclass(frozen=True)
class Chart:
    """Describes a Matplotlib chart in a report, which is drawn when the page is rendered.

    Attributes:
        caption: The text that explains how to read the chart.
        alt_text: The text that describes the chart to a screen reader.
        draw: The function that draws the chart on the axes passed as the keyword `ax`.
        height: The height of the chart, in inches.
        left_margin: The width of the left margin, in inches.
    """

    title: str
    caption: str
    alt_text: str
    draw: Callable[..., object]
    height: float = 3.3
    left_margin: float = 0.72

    def svg_document(self, background: str = "none") -> str:
        """Draw the chart, and return it as the text of a standalone SVG file."""
        with _MATPLOTLIB_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            matplotlib.rcdefaults()
            # Text is kept as text, so that the browser can show any script in the reader's fonts.
            matplotlib.rc("svg", fonttype="none", hashsalt=self.title + self.alt_text)
            matplotlib.rc("font", size=9)
            # Setting `titley` saves Matplotlib from computing a position for a title, which no
            # chart has.
            matplotlib.rc("axes", titley=1, facecolor="none")
            figure = Figure((_WIDTH_INCHES, self.height))
            ax = figure.add_subplot()
            self.draw(ax=ax)
            # Fixed margins align the charts with each other, and avoid a layout pass for each.
            below, above = 0.45 if ax.get_xlabel() else 0.26, 0.27 if ax.get_legend() else 0.1
            figure.subplots_adjust(
                self.left_margin / _WIDTH_INCHES,
                below / self.height,
                0.955,
                1 - above / self.height,
            )
            file = StringIO()
            figure.savefig(file, format="svg", facecolor=background)
        return file.getvalue()

    def svg(self) -> Markup:
        """Draw the chart, and return it as an `<svg>` element to embed in an HTML page."""
        drawing = self.svg_document().partition("</style>")[2]
        # Matplotlib gives every chart the same group ids, which would clash within one page.
        drawing = re.sub(r'<g id="[^"]*"', "<g", drawing)
        drawing = re.sub(r"font-family: [^;\"]*;? ?(?=[^<>]*>)", "", drawing)
        opening = Markup(
            '<svg viewBox="0 0 {:g} {:g}" role="img" aria-label="{}" stroke-linejoin="round">'
        ).format(_WIDTH_INCHES * 72, self.height * 72, f"{self.title}. {self.alt_text}")
        return opening + Markup(re.sub(r"\s+", " ", f"<defs>{drawing}"))


@dataclass(frozen=True)
class Note:
    """Holds a paragraph of explanatory text within a section."""

    text: str


@dataclass(frozen=True)
class Topic:
    """Holds a subheading within a section, and the paragraph under it."""

    title: str
    text: str


@dataclass(frozen=True)
class SignOff:
    """Holds the lines on which people sign a printed review, one for each role."""

    roles: Sequence[str] = ("Reviewed by", "Approved by")


@dataclass(frozen=True)
class Legend:
    """Explains the symbols in the charts that follow it in a report.

    Attributes:
        marks: The meaning of each symbol, by the symbol's CSS class.
    """

    marks: dict[str, str]


class StatusRun(NamedTuple):
    """Holds consecutive windows with the same status, drawn as one piece of a status bar."""

    status: str
    windows: int
    tooltip: str


@dataclass(frozen=True)
class Strip:
    """Holds a horizontal bar that shows one segment's status in each window.

    Attributes:
        status: The segment's latest status.
        summary: The text that describes the bar to a screen reader.
        runs: The pieces of the bar, oldest first. Each covers consecutive windows with the same
            status.
    """

    segment: str
    status: str
    summary: str
    runs: Sequence[StatusRun]


@dataclass(frozen=True)
class Strips:
    """Holds the status bars of several segments, shown one above another on one time axis.

    Attributes:
        windows: The number of windows that each bar covers.
        first: The first date covered, as text.
        last: The last date covered, as text.
    """

    strips: Sequence[Strip]
    windows: int
    first: str
    last: str


Block = Chart | Table | Note | Topic | Legend | SignOff | Strips | Forest | Curves


@dataclass(frozen=True)
class Section:
    """Holds one titled section of a report.

    Attributes:
        anchor: The section's HTML id, to which links point.
        lead: The opening paragraph.
        blocks: The charts, tables and text that follow the opening paragraph.
    """

    anchor: str
    title: str
    lead: str
    blocks: Sequence[Block] = ()


@dataclass(frozen=True)
class Fact:
    """Holds one figure and its label, such as the AUC, for the summary at the top of a report."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Summary:
    """Holds the summary at the top of a report: its conclusion, reasons, advice and figures.

    Attributes:
        status: The status, which selects the summary's colour.
        label: The status in words.
        reasons: The first paragraph, in plain words, followed by the statistical sentences.
        scope: The sentence that says which rows the figures describe.
        tags: Short notes beside the status, such as who has acknowledged the incidents.
    """

    status: str
    label: str
    headline: str
    reasons: Sequence[str]
    advice: Sequence[str]
    facts: Sequence[Fact] = ()
    warnings: Sequence[str] = ()
    scope: str = ""
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    """Holds a complete report, ready to be rendered as HTML.

    Attributes:
        name: The name of the monitor or sample.
        stamp: A content hash of the report's inputs. It is embedded in the HTML, so that a report
            that is up to date need not be drawn again.
        subject: The subtitle, which says what kind of report this is.
        home: The link to the index page, if the report is part of a site.
        period: The days that the report is about, for the head of each printed page, unless
            `subject` names them.
    """

    name: str
    family: Family
    summary: Summary
    sections: Sequence[Section]
    stamp: str = ""
    subject: str = "Calibration report"
    home: str | None = None
    period: str = ""

    def html(self) -> str:
        return render("page.html", **vars(self))


def render(template: str, **values: object) -> str:
    """Render a template with `values`, the package's version and the current time."""
    build_info = {"version": version("prefect-calibration"), "written_at": datetime.now(UTC)}
    build_info["too_few"] = too_few() if min_group() > 1 else None
    return TEMPLATES.get_template(template).render(values | build_info)
