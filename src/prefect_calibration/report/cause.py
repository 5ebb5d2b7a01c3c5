"""Builds the report's section on causes, which shows the rows that account for an incident."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from prefect_calibration.assessment import privacy
from prefect_calibration.core.evidence import Cause, CauseBin, GroupMeans
from prefect_calibration.core.series import ALL
from prefect_calibration.core.small_groups import small_group_note
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.report.data import ReportData
from prefect_calibration.report.page import Block, Chart, Section, Topic
from prefect_calibration.report.style import (
    BLUE,
    GREY,
    GRID_GREY,
    INK,
    MUTED,
    RED,
    add_legend,
    styled_axes,
    use_number_ticks,
    use_percent_ticks,
)
from prefect_calibration.results.tables import Table
from prefect_calibration.text.calibration import cause_summary
from prefect_calibration.text.formatting import format_span, outcome_formatter, truncate

MAX_CAUSES_SHOWN = 3
_LONGEST_LABEL = 56


def cause_sections(contents: ReportData) -> list[Section]:
    """Return the section on the causes of incidents, or an empty list if no cause can be shown.

    An ordinary report shows the causes of the open incidents. If no open incident has a cause, it
    shows the latest closed incident that has one. A report on a chosen period (`contents.period`)
    shows those of the incidents found in that period. At most `MAX_CAUSES_SHOWN` causes are shown.
    """
    with_causes = [
        incident
        for incident in reversed(contents.incidents)
        if not incident.withdrawn and incident.evidence.cause and incident.evidence.cause.bins
        if not contents.disclosure.is_withheld(incident)
    ]
    still_open = [incident for incident in with_causes if incident.closed is None]
    shown = still_open or with_causes[:1]
    if period := contents.period:
        shown = [each for each in with_causes if period.start <= each.opened < period.end]
    # Incidents often share a cause, so each pair of a segment and a column is shown only once.
    by_cause: dict[tuple[str, str], tuple[Incident, Cause]] = {}
    for incident in sorted(shown, key=lambda incident: incident.segment != ALL):
        if cause := incident.evidence.cause:
            by_cause.setdefault((incident.segment, cause.column), (incident, cause))
    explained = list(by_cause.values())[:MAX_CAUSES_SHOWN]
    blocks = [
        block for incident, cause in explained for block in _cause_blocks(contents, incident, cause)
    ]
    lead = (
        "The error in these rows is larger than a change for everyone would explain. This shows "
        "where to look, but it does not prove the cause."
    )
    return [Section("cause", "Where the error is", lead, blocks)] if blocks else []


def _cause_blocks(contents: ReportData, incident: Incident, cause: Cause) -> list[Block]:
    """Return the heading, charts and table that present the cause of one incident."""
    family, column, bins = contents.monitor.family, cause.column, cause.bins
    segment_label = (
        "All cases" if incident.segment == ALL else contents.disclosure.safe_name(incident.segment)
    )
    ended = ", in an incident that has ended" if incident.closed else ""
    heading = f"{segment_label}{ended}, {format_span(cause.span)}"
    if _has_withheld_groups(contents, column):
        # The cause's bins are merged in their own way, and could reveal what the page hides.
        return [Topic(heading, f"{cause_summary(cause)} The back-test has the figures.")]
    sides = {"now": format_span(cause.span)}
    if any(each.reference for each in bins):
        sides["reference"] = "the reference"
    captions = {
        "now": (
            "A gap between the two marks is an error in the model. The rows that account for the "
            "incident are red."
        ),
        "reference": (
            "The same groups in the reference, on the same scale. A row without marks had no "
            "cases, or too few to show."
        ),
    }
    charts = [
        Chart(
            f"By {column}, {when}",
            captions[side],
            f"Predicted and observed by {column}, as in the table that follows.",
            partial(plot_bins, bins, side, is_risk=family.has_events),
            height=0.9 + 0.32 * len(bins),
            left_margin=0.2,
        )
        for side, when in sides.items()
    ]
    format_outcome = outcome_formatter(family)

    def format_cells(means: GroupMeans | None) -> list[str]:
        if means is None:
            return ["-"] * 3
        return [
            f"{means.share:.0%}",
            format_outcome(means.predicted),
            format_outcome(means.observed),
        ]

    headings = [">Rows", ">Predicted", ">Observed", ">Rows before", ">Predicted", ">Observed"]
    table = Table(
        "The same in figures",
        [column.lstrip(">"), *headings[: 3 * len(sides)]],
        [
            [each.values, *(c for side in sides for c in format_cells(getattr(each, side)))]
            for each in bins
        ],
        small_group_note("Neighbouring groups are merged so that no count describes {}."),
        is_wide=True,
    )
    return [Topic(heading, cause.text), *charts, table]


def _has_withheld_groups(contents: ReportData, column: str) -> bool:
    """Return whether the page hides the outcomes of any segment, or grade, of a column."""
    if column == contents.monitor.predictions.value and contents.current:
        return bool(privacy.withheld_scores(contents.charted(contents.current.panel)))
    return any(name.startswith(f"{column}=") for name in contents.disclosure.withheld)


def plot_bins(
    bins: Sequence[CauseBin], side: str, *, is_risk: bool, ax: Axes | None = None
) -> Axes:
    """Plot the mean prediction and mean outcome in each bin of a feature or segment column.

    The chart shows the cause of an incident: the bins that account for the incident are
    highlighted.

    Args:
        side: Which means to plot: `now` for those during the incident, or `reference` for those in
            the reference. The axis limits are the same for either value.
        is_risk: Whether the means are probabilities, to be shown as percentages.
    """
    ax = styled_axes(ax, "Event rate" if is_risk else "Mean outcome")
    ax.grid(visible=False, axis="y")
    ax.grid(axis="x", color=GRID_GREY, linewidth=0.7)
    ax.plot([], [], "o", color=MUTED, mfc="white", ms=5.5, label="Predicted")
    ax.plot([], [], "o", color=MUTED, ms=5, label="Observed")
    for row, cause_bin in enumerate(bins):
        if cause_bin.is_named:
            ax.axhspan(row - 0.68, row + 0.32, color=RED, alpha=0.07, linewidth=0)
        if means := getattr(cause_bin, side):
            colour = GREY if side == "reference" else RED if cause_bin.is_named else BLUE
            predicted, observed = means.predicted, means.observed
            ax.plot([predicted, observed], [row, row], color=colour, linewidth=1.6)
            ax.plot(predicted, row, "o", color=colour, mfc="white", ms=6.5, clip_on=False)
            ax.plot(observed, row, "o", color=colour, ms=4.5, clip_on=False)
    all_means = [
        value
        for cause_bin in bins
        for means in filter(None, (cause_bin.now, cause_bin.reference))
        for value in (means.predicted, means.observed)
    ]
    low, high = 0 if is_risk else min(all_means), max(all_means)
    margin = (high - low) / 25 or 0.01
    ax.set(xlim=(low - margin, high + margin), ylim=(len(bins) - 0.68, -0.68), yticks=[])
    for row, cause_bin in enumerate(bins):
        # Each label is above its marks, where it has the chart's whole width. Matplotlib must not
        # read dollar signs in it as mathematical notation.
        label, transform = truncate(cause_bin.values, _LONGEST_LABEL), ax.get_yaxis_transform()
        ax.text(
            0.01, row - 0.24, label, transform=transform, color=INK, parse_math=False, usetex=False
        )
    (use_percent_ticks if is_risk else use_number_ticks)(ax.xaxis)
    add_legend(ax)
    return ax
