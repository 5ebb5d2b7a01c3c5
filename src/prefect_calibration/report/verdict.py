"""The top of a monitor's report: where things stand, and what to do."""

from dataclasses import replace

from prefect_calibration.drift.families import FAMILIES
from prefect_calibration.drift.records import ALL, Incident
from prefect_calibration.recalibration.wording import lost_benefit
from prefect_calibration.report import privacy
from prefect_calibration.report.blocks import Fact, Summary
from prefect_calibration.report.figures import value
from prefect_calibration.report.kinds import VIEWS
from prefect_calibration.report.labels import (
    ALARMS,
    METRICS,
    STATUSES,
    counted,
    day,
    days,
    interval,
    ratio,
)
from prefect_calibration.report.record import Record
from prefect_calibration.sentences import first_sentence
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
_RETRAIN = "Plan to retrain the model: its ranking has fallen, which recalibration cannot mend."
_ADVICE: dict[str, list[str]] = {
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
    "ok": [],
    "reference": [
        "Wait for the first window after the reference. This is not an all-clear: the model has "
        "not been checked for drift."
    ],
}
_NOTHING_STORED = Summary(
    "reference",
    "Not judged",
    _HEADLINES["reference"],
    ["A window is judged once it has ended and its outcomes have had time to arrive."],
    ["Run the monitor, or wait for its next run. This is not an all-clear."],
)


def summarise(record: Record) -> Summary:
    summary = _of_all_cases(record) if record.history else _NOTHING_STORED
    for amend in (_with_segments, _with_recalibration, _with_ranking):
        summary = amend(record, summary)
    warnings = list(record.warnings)
    if record.due and record.is_overdue:
        warnings.append(
            f"These results are out of date: the next {record.monitor.window} could have been "
            f"judged on {day(record.due)}. Check that the monitor is running."
        )
    sequel = f" The next {record.monitor.window} is checked as usual." if record.due else ""
    return replace(summary, advice=summary.advice or [f"Nothing.{sequel}"], warnings=warnings)


def _of_all_cases(record: Record) -> Summary:
    latest = record.history[-1]
    status = latest.verdict.status
    label, headline, advice = STATUSES[status], _HEADLINES[status], _ADVICE[status]
    first, *rest = privacy.sentences(latest.verdict.reasons, latest.verdict.details, latest.cases)
    # The headline has said so.
    first = first.removeprefix("No evidence of drift: ")
    reasons = [first[0].upper() + first[1:], *rest]
    own = [i for i in record.open_incidents if i.kind in ALARMS and i.segment == ALL]
    if status == "reference":
        label = _NOTHING_STORED.label
        reasons = ["All data so far belong to the reference, with which later data are compared."]
    elif status in ALARMS and own and all(i.indicator.startswith("limit:") for i in own):
        headline = "The model has crossed a limit that was set for it"
    elif status in ALARMS:
        advice = [*advice, _RETRAIN if latest.verdict.details.get("ranking_fell") else _RECALIBRATE]
    elif own:
        advice = [*advice, f"An earlier incident is still open. {_WARN}"]
    footnote = ""
    if record.now and record.now.span != latest.verdict.window:
        footnote = (
            f"The last three figures are for {days(record.now.span)}. The finding above may "
            "cover another span, so its figures can differ."
        )
    return Summary(status, label, headline, reasons, advice, _facts(record), footnote=footnote)


def _with_segments(record: Record, summary: Summary) -> Summary:
    """A calm verdict on all cases together must not hide a segment in trouble."""
    found = [incident for incident in record.open_incidents if incident.segment != ALL]
    alarms = [incident for incident in found if incident.kind in ALARMS]
    reasons, advice = list(summary.reasons), list(summary.advice)
    if alarms and summary.status in ("ok", "watch", "too_few_events"):
        first = min(alarms, key=lambda incident: ALARMS.index(incident.kind))
        finding = first_sentence(record.finding(first))
        reasons = [
            f"In {first.segment}: {finding[0].lower()}{finding[1:]}",
            f"All cases together: {summary.label.lower()}.",
            reasons[0],
        ]
        advice = _ADVICE[first.kind]
        where = counted(len({i.segment for i in alarms if i.kind == first.kind}), "segment")
        headline = f"{_HEADLINES[first.kind]} in {where}"
        summary = replace(summary, status=first.kind, label=STATUSES[first.kind], headline=headline)
    if alarms:
        reasons.append(f"An incident is open in {_listed(alarms)}.")
    if silent := [incident for incident in found if incident.kind not in ALARMS]:
        reasons.append(f"Data are missing or faulty in {_listed(silent)}.")
        advice = [*advice, "Have the data checked where they are missing or faulty."]
    sparse = sum(result.verdict.status == "too_few_events" for result in record.latest[1:])
    if sparse and summary.status != "too_few_events":
        reasons.append(f"There is too little data to judge {counted(sparse, 'segment')}.")
    return replace(summary, reasons=reasons, advice=advice)


def _with_recalibration(record: Record, summary: Summary) -> Summary:
    """Once a map is on trial, ready or newly live, the advice is about that map."""
    reasons, advice = list(summary.reasons), list(summary.advice)
    if record.history:
        latest, switches = record.history[-1], record.recalibrations.switches
        window = latest.verdict.window
        if latest.recalibration and not any(window.start < s.day < window.end for s in switches):
            number = latest.recalibration
            reasons.insert(1, f"This is the model as corrected by recalibration {number}.")
        if switches and switches[-1].day > window.start:
            since, live, _ = switches[-1]
            name = f"recalibration {live.number}" if live else "the uncorrected model"
            advice = [step for step in advice if step != _RECALIBRATE]
            advice.append(
                f"See that {name} is served from {day(since)}. This verdict says nothing about it "
                f"yet: no whole {record.monitor.window} has been judged since."
            )
    if candidate := record.recalibrations.candidate:
        advice = [step for step in advice if step != _RECALIBRATE]
        if evidence := candidate.evidence:
            ask = f"Decide on recalibration {candidate.number}, which has passed its trial."
            advice.append(f"{ask} {lost_benefit(evidence) or ''}".rstrip())
        else:
            advice.append(f"Wait for recalibration {candidate.number}, which is on trial.")
    return replace(summary, reasons=reasons, advice=advice)


def _with_ranking(record: Record, summary: Summary) -> Summary:
    """A model that cannot rank is not put right by recalibrating it."""
    if not record.now or not _cannot_rank(record.now.panel):
        return summary
    auc = record.now.panel.metrics["auc"]
    bounds = f", 95% interval {interval(auc, ratio)}" if auc.lower is not None else ""
    doubt = (
        "Ask whether the model is of use: its recent ranking is not clearly better than chance "
        f"(AUC {ratio(auc.value)}{bounds}), and no recalibration can mend that."
    )
    return replace(summary, advice=[*(s for s in summary.advice if s != _RECALIBRATE), doubt])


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


def _cannot_rank(panel: Panel) -> bool:
    """With few events, no ranking can be told from chance."""
    is_poor = panel.auc_band in ("no better than chance", "worse than chance")
    return is_poor and (panel.events or 0) >= FAMILIES["binary"].least


def _facts(record: Record) -> list[Fact]:
    latest = record.history[-1]
    due = f"Next due {day(record.due)}" if record.due else "Monitoring ends here"
    facts = [Fact(f"Latest {record.monitor.window}", days(latest.verdict.window), due)]
    if record.now:
        facts += headline_figures(record.now.panel, record.reference_panel)
    return facts


def _listed(incidents: list[Incident]) -> str:
    segments = sorted({incident.segment for incident in incidents})
    more = f" and {len(segments) - 3} more" if len(segments) > 3 else ""
    return ", ".join(segments[:3]) + more
