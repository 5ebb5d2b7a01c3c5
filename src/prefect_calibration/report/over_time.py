"""The section on how the model has fared, window by window."""

from collections.abc import Sequence
from functools import partial

from prefect_calibration.drift.records import ALL
from prefect_calibration.report import privacy, timeline
from prefect_calibration.report.blocks import Block, Chart, Key, Section, Table
from prefect_calibration.report.kinds import VIEWS
from prefect_calibration.report.labels import (
    ALARMS,
    STATUSES,
    UNJUDGED,
    Show,
    chance,
    counted,
    day,
    days,
    number,
)
from prefect_calibration.report.record import Record
from prefect_calibration.results import Result
from prefect_calibration.sentences import first_sentence
from prefect_calibration.windows import Window

MOST_INCIDENTS = 10
_HEIGHT = 2.2


def over_time(record: Record) -> Section:
    history, view, unit = record.history, VIEWS[record.monitor.kind], record.monitor.window
    reference = record.reference_panel
    marks = timeline.Marks(
        [each for each in record.incidents if each.segment == ALL],
        [
            (s.day, f"v{s.version.number}" if s.version else "off")
            for s in record.recalibrations.switches
        ],
    )
    charts = [
        Chart(
            title,
            caption,
            _course(history, metric, chance if metric == "hl_p" else number),
            partial(timeline.plot_metric, history, metric, reference, marks),
            _HEIGHT,
        )
        for metric, (title, caption) in view.tracks.items()
    ]
    sizes = sorted(result.panel.rows for result in history)
    charts += [
        Chart(
            "Volume",
            f"Cases in each {unit}. A sudden fall usually means that data are missing.",
            f"From {privacy.count(sizes[0])} to {privacy.count(sizes[-1])} cases with an outcome.",
            partial(timeline.plot_volume, history, marks),
            _HEIGHT,
        ),
        Chart(
            view.means,
            "The two lines should move together. A gap that lasts is miscalibration.",
            _course(history, "mean_outcome", view.show),
            partial(timeline.plot_means, history, marks),
            _HEIGHT,
        ),
    ]
    lead = (
        f"{counted(len(history), unit)}, "
        f"{days(Window(history[0].verdict.window.start, history[-1].verdict.window.end))}, each "
        "with its 95% interval. "
    )
    if record.reference:
        lead += (
            f"They are compared with the reference, {days(record.reference.span)}. These "
            "intervals take the cases as independent. The verdict also allows for swings that "
            f"move whole days, so {unit}s can lie outside the tolerance without an incident."
        )
        if any(result.recalibration for result in history):
            lead += " A live recalibration is compared with the cases that it was made on instead."
    else:
        lead += "The reference is not complete yet, so there is nothing to compare them with."
    if small := sum(map(privacy.is_small, sizes)):
        lead += f" Not drawn: {counted(small, unit)} of {privacy.TOO_FEW}."
    blocks: list[Block] = [_key(record, marks), *charts, *_incidents(record)]
    return Section("time", "Over time", lead, blocks)


def _key(record: Record, marks: timeline.Marks) -> Key:
    statuses = {result.verdict.status for result in record.history}
    end = record.history[-1].verdict.window.end
    entries = (
        ("hollow", "Not compared", statuses & {"reference", "too_few_events"}),
        ("dot", "No drift", "ok" in statuses),
        ("triangle", "Watch", "watch" in statuses),
        ("diamond", "Incident open", statuses & set(ALARMS)),
        ("dashed", "Reference", record.reference),
        ("band", "Tolerance", statuses & {"ok", "watch", *ALARMS}),
        ("dotted", "Ideal", True),
        ("hatch", "Could not be judged", statuses & set(UNJUDGED)),
        ("cross", "Before correction", any(result.corrected for result in record.history)),
        ("change", "Recalibration", any(when <= end for when, _ in marks.changes)),
    )
    return Key({mark: meaning for mark, meaning, is_used in entries if is_used})


def _course(history: Sequence[Result], metric: str, show: Show) -> str:
    sound = [result for result in history if result.verdict.status != "bad_data"]
    found = (privacy.metrics(result.judged)[metric].value for result in sound)
    if not (values := [each for each in found if each is not None]):
        return "There is too little data to draw."
    return f"From {show(min(values))} to {show(max(values))}; most recently {show(values[-1])}."


def _incidents(record: Record) -> list[Table]:
    ordered = sorted(
        record.incidents, key=lambda i: (i.closed is None, i.segment == ALL, i.opened), reverse=True
    )
    rows = []
    for incident in ordered[:MOST_INCIDENTS]:
        finding = record.finding(incident)
        if incident.segment != ALL:
            finding = first_sentence(finding)
        elif incident.ending and finding != privacy.WITHHELD:
            finding += f" {incident.ending}"
        state = f"Closed {day(incident.closed)}" if incident.closed else "Still open"
        kind = STATUSES[incident.kind]
        where = "all cases" if incident.segment == ALL else incident.segment
        rows.append([day(incident.opened), state, f"{kind}: {where}", finding])
    caption = ""
    if len(ordered) > len(rows):
        caption = f"{len(rows)} of {len(ordered):,}. The command “incidents” lists them all."
    headings = ["Opened", "State", "Incident", "What was found at the time"]
    return [Table("Incidents", headings, rows, caption, is_wide=True)] if rows else []
