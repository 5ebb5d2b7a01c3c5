"""The top of a monitor's report: where things stand, and what to do."""

from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.records import ALL, Incident
from prefect_calibration.report import privacy
from prefect_calibration.report.blocks import Fact, Summary
from prefect_calibration.report.kinds import VIEWS
from prefect_calibration.report.labels import (
    ALARMS,
    METRICS,
    STATUSES,
    counted,
    day,
    days,
    ratio,
)
from prefect_calibration.report.record import Record
from prefect_calibration.report.sample import value
from prefect_calibration.stats.panel import Panel

_HEADLINES = {
    "drift": "The model has drifted",
    "miscalibrated": "The model's predictions do not match what happens",
    "bad_data": "The latest data cannot be trusted",
    "no_data": "There are no new predictions to judge",
    "watch": "There are early signs of drift",
    "too_few_events": "There is too little data to judge yet",
    "ok": "There is no evidence of drift",
    "reference": "Nothing has been judged yet",
}
_WARN = "Tell those who act on the predictions, and review any threshold that rests on them."
_RECALIBRATE = "If the cause is here to stay, recalibrate the model."
_ADVICE = {
    "drift": [
        _WARN,
        "Ask what changed at that time: the population, the inputs, practice, or how outcomes "
        "are recorded.",
    ],
    "miscalibrated": [_WARN],
    "bad_data": [
        "Have the data corrected; the window is then judged again. Until then, nothing is known "
        "about the model in this window."
    ],
    "no_data": ["Check that the model is still scoring, and that its predictions are being saved."],
    "watch": [
        "Nothing yet. Look again after the next window: such signs often fade by themselves."
    ],
    "too_few_events": [
        "Wait for more outcomes. This is not an all-clear: the model has not been checked."
    ],
    "ok": ["Nothing. The next window will be checked in the same way."],
    "reference": [
        "Wait for the first window after the reference. This is not an all-clear: the model has "
        "not been checked for drift."
    ],
}


def summarise(record: Record) -> Summary:
    warnings = list(record.warnings)
    if record.due and record.is_overdue:
        warnings.append(
            f"These results are out of date: the next window could have been judged on "
            f"{day(record.due)}. Check that the monitor is running."
        )
    if not record.history:
        return Summary(
            "reference",
            "Not judged",
            _HEADLINES["reference"],
            ["A window is judged once it has ended and its outcomes have had time to arrive."],
            ["Run the monitor, or wait for its next run. This is not an all-clear."],
            warnings=warnings,
        )
    latest = record.history[-1]
    status: str = latest.verdict.status
    headline, advice = _HEADLINES[status], list(_ADVICE[status])
    reasons = privacy.sentences(latest.verdict.reasons, latest.verdict.details, latest.cases)
    if status == "ok":
        # The headline has said so.
        first_reason = reasons[0].removeprefix("No evidence of drift: ")
        reasons[0] = first_reason[0].upper() + first_reason[1:]
    alarms = [incident for incident in record.open_incidents if incident.kind in ALARMS]
    elsewhere = sorted({incident.segment for incident in alarms} - {ALL})
    if status in ALARMS and all(
        i.indicator.startswith("limit:") for i in alarms if i.segment == ALL
    ):
        headline, advice = "The model has crossed a limit that was set for it", _ADVICE["drift"][:]
    elif status in ALARMS:
        advice.append(_remedy(record))
    if elsewhere:
        where = f"An incident is open in {_listed(elsewhere)}."
        if status in ("ok", "watch", "too_few_events"):
            status = "drift" if any(i.kind == "drift" for i in alarms) else "miscalibrated"
            headline = f"{_HEADLINES[status]} in {counted(len(elsewhere), 'segment')}"
            first = next(incident for incident in alarms if incident.segment != ALL)
            finding = told(record, first).partition(". ")[0].rstrip(".")
            reasons = [
                f"{where} In {first.segment}: {finding}.",
                f"All cases together: {STATUSES[latest.verdict.status].lower()}. {reasons[0]}",
            ]
            advice = _ADVICE[status][:]
        else:
            reasons.append(where)
    silent = sorted({i.segment for i in record.open_incidents if i.kind not in ALARMS} - {ALL})
    if silent:
        reasons.append(f"Data are missing or faulty in {_listed(silent)}, which cannot be judged.")
        advice = [*(advice if status != "ok" else ()), "Have the data of those segments checked."]
    if (candidate := record.recalibrations.candidate) and candidate.state == "ready":
        ready = f"Decide on recalibration {candidate.number}: it has passed its trial, shown below."
        advice = [*(step for step in advice if step not in (_RECALIBRATE, *_ADVICE["ok"])), ready]
    if _cannot_rank(record):
        doubt = "Ask whether the model is still of use: it now ranks cases no better than chance."
        advice = [*(step for step in advice if step not in _ADVICE["ok"]), doubt]
    label = "Not judged" if status == "reference" else STATUSES[status]
    footnote = ""
    if record.now and record.now.span != latest.verdict.window:
        footnote = f"Predicted, observed, slope and ranking are for {days(record.now.span)}."
    return Summary(status, label, headline, reasons, advice, _facts(record), warnings, footnote)


def told(record: Record, incident: Incident) -> str:
    """An incident's finding, unless it describes too few people."""
    standings = record.standings.get(incident.segment, ())
    cases = sum(each.cases for each in standings if each.window.start == incident.opened)
    return " ".join(privacy.sentences([incident.summary], incident.details, cases))


def headline_figures(panel: Panel, reference: Panel | None = None) -> list[Fact]:
    view = VIEWS[panel.kind]

    def means(of: Panel) -> list[str]:
        return [value(of, name, view.show) for name in ("mean_prediction", "mean_outcome")]

    before = "{} and {} in the reference".format(*means(reference)) if reference else ""
    facts = [Fact("Predicted and observed", " and ".join(means(panel)), before)]
    for name in ("slope", view.ranking):
        before = f"{value(reference, name, ratio)} in the reference" if reference else ""
        facts.append(Fact(METRICS[name], value(panel, name, ratio), before))
    return facts


def _remedy(record: Record) -> str:
    if record.history[-1].verdict.details.get("ranking_fell"):
        return "Plan to retrain the model: its ranking has fallen, which recalibration cannot mend."
    return _RECALIBRATE


def _cannot_rank(record: Record) -> bool:
    """With few events, no ranking can be told from chance."""
    panel = record.now.panel if record.now else None
    if panel is None or (panel.events or 0) < FAMILIES["binary"].least:
        return False
    return panel.auc_band in ("no better than chance", "worse than chance")


def _facts(record: Record) -> list[Fact]:
    latest = record.history[-1]
    due = f"Next due {day(record.due)}" if record.due else "Monitoring ends here"
    facts = [Fact(f"Latest {record.monitor.window}", days(latest.verdict.window), due)]
    if record.now:
        facts += headline_figures(record.now.panel, record.reference_panel)
    return facts


def _listed(segments: list[str]) -> str:
    more = f" and {len(segments) - 3} more" if len(segments) > 3 else ""
    return ", ".join(segments[:3]) + more
