"""The section on how the model has fared, window by window."""

from collections.abc import Sequence
from datetime import date
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import ALARMS, UNJUDGED, UNSOUND, Result
from prefect_calibration.core.windows import Window
from prefect_calibration.report import remarks, timeline
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.incidents import incident_table
from prefect_calibration.report.page import Block, Chart, Legend, Section
from prefect_calibration.report.time_axis import Marks
from prefect_calibration.stats.thresholds import metric_at
from prefect_calibration.text.figures import (
    Show,
    chance,
    counted,
    day,
    days,
    number,
    outcome_format,
    people,
    percent,
)
from prefect_calibration.timeline.versions import version_arrivals

MOST_INCIDENTS = 10
MOST_THRESHOLDS = 4
_FLAGS = {
    "share_flagged": ("Alert burden", "The share of cases at or above each decision threshold."),
    "sensitivity": ("Events caught", "The share of events at or above each decision threshold."),
}
_HEIGHT = 2.2


def over_time(contents: Contents) -> Section:
    history, family, unit = contents.history, contents.monitor.family, contents.monitor.window
    reference = contents.reference_panel
    marks = Marks(
        [each for each in contents.incidents if each.segment == ALL and not each.withdrawn],
        _changes(contents),
        remarks.notes(contents),
        [(span.start, span.end) for span, _, _ in remarks.excluded(contents)],
        contents.monitor.reference.start if contents.monitor.reference else date.min,
    )
    charts = [
        Chart(
            *shown.chart,
            _course(history, metric, chance if metric == "hl_p" else number),
            partial(timeline.plot_metric, history, metric, reference, marks),
            _HEIGHT,
        )
        for metric, shown in family.shown.items()
        if shown.chart
    ]
    sizes = sorted(result.panel.rows for result in history)
    charts += [
        Chart(
            "Volume",
            f"Cases in each {unit}. A sudden fall usually means that data are missing.",
            f"From {people(sizes[0])} to {people(sizes[-1])} cases with an outcome.",
            partial(timeline.plot_volume, history, marks),
            _HEIGHT,
        ),
        Chart(
            family.words.mean_outcome,
            "The two lines should move together. A gap that lasts is miscalibration.",
            _course(history, "mean_outcome", outcome_format(family)),
            partial(timeline.plot_means, history, marks),
            _HEIGHT,
        ),
    ]
    lead = (
        f"{counted(len(history), unit)}, "
        f"{days(Window(history[0].verdict.window.start, history[-1].verdict.window.end))}, each "
        "with its 95% interval. "
    )
    if contents.reference:
        whom = "people" if contents.monitor.predictions.people else "cases"
        lead += (
            f"They are compared with the reference, {days(contents.reference.span)}. These "
            f"intervals take the {whom} as independent. The verdict also allows for swings that "
            f"move whole days, so {unit}s can lie outside the tolerance without an incident."
        )
        if any(result.recalibration for result in history):
            lead += " A live recalibration is compared with the cases that it was made on instead."
    elif contents.monitor.reference is PERFECT:
        lead += "This monitor has no reference, so they are compared with perfect calibration."
    else:
        lead += "The reference is not complete yet, so there is nothing to compare them with."
    if history[0].verdict.window.start < marks.reference_from:
        lead += f" Those before {day(marks.reference_from)} were judged by an earlier reference."
    if small := sum(map(privacy.is_small, sizes)):
        lead += f" Not drawn: {counted(small, unit)} of {privacy.TOO_FEW}."
    blocks: list[Block] = [_key(contents, marks), *charts, *_flags(contents, marks)]
    blocks += remarks.remarks_table(contents)
    if not contents.period:
        blocks += incident_table(contents, MOST_INCIDENTS)
    return Section("time", "Over time", lead, blocks)


def _changes(contents: Contents) -> list[tuple[date, str]]:
    """The days on which the live map changed, and on which a version of the model arrived."""
    word = "map " if contents.monitor.predictions.version else "v"
    switches = contents.recalibrations.switches
    names = {s.day: f"{word}{s.version.number}" if s.version else "off" for s in switches}
    return [*names.items(), *version_arrivals([each.verdict for each in contents.history])]


def _flags(contents: Contents, marks: Marks) -> list[Chart]:
    """Of many thresholds, those with a limit are drawn first."""
    monitor, charts = contents.monitor, []
    for figure in filter(monitor.family.at_thresholds.__contains__, _FLAGS):
        limits = {at: monitor.drift.limits.get(metric_at(figure, at)) for at in monitor.thresholds}
        chosen = sorted(sorted(limits, key=lambda at: not limits[at])[:MOST_THRESHOLDS])
        bounds = {at: [limit.min, limit.max] if (limit := limits[at]) else [] for at in chosen}
        title, caption = _FLAGS[figure]
        caption += " A dotted line is a limit." if any(bounds.values()) else ""
        last = contents.history[-1].judged
        latest = (f"{percent(privacy.estimate(last, figure, at).value)} at {at:g}" for at in chosen)
        draw = partial(timeline.plot_thresholds, contents.history, figure, bounds, marks)
        charts.append(Chart(title, caption, f"Most recently {', '.join(latest)}.", draw, _HEIGHT))
    return charts if monitor.thresholds else []


def _key(contents: Contents, marks: Marks) -> Legend:
    statuses = {result.verdict.status for result in contents.history}
    end = contents.history[-1].verdict.window.end
    entries = (
        ("hollow", "Not compared", statuses & {"reference", "too_few_events"}),
        ("dot", "No drift", "ok" in statuses),
        ("triangle", "Watch", "watch" in statuses),
        ("diamond", "Incident open", statuses & set(ALARMS)),
        ("dashed", "Reference", contents.reference),
        ("band", "Tolerance", statuses & {"ok", "watch", *ALARMS}),
        ("dotted", "Ideal", True),
        ("hatch", "Could not be judged", statuses & set(UNJUDGED) - {"excluded"}),
        ("shade", "Excluded, wholly or in part", marks.excluded),
        (
            "cross",
            "Before correction",
            any(r.corrected and r.recalibration for r in contents.history),
        ),
        ("cross as-read", "With the excluded cases", marks.excluded),
        (
            "change",
            "New version or recalibration"
            if contents.monitor.predictions.version
            else "Recalibration",
            any(when <= end for when, _ in marks.changes),
        ),
    )
    used = {mark: meaning for mark, meaning, is_used in entries if is_used}
    return Legend(used | remarks.key(marks.notes))


def _course(history: Sequence[Result], metric: str, show: Show) -> str:
    sound = [result for result in history if result.verdict.status not in UNSOUND]
    found = (privacy.in_a_series(result.judged, metric).value for result in sound)
    if not (values := [each for each in found if each is not None]):
        return "There is too little data to draw."
    return f"From {show(min(values))} to {show(max(values))}; most recently {show(values[-1])}."
