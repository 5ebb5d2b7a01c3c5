"""The top of a monitor's report: where things stand, and what to do."""

from dataclasses import replace

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import ALARMS, Incident
from prefect_calibration.families import FAMILIES
from prefect_calibration.recalibration.news import lost_benefit
from prefect_calibration.report import privacy
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.figures import means, value
from prefect_calibration.report.glance import latest_word, placed
from prefect_calibration.report.page import Fact, Summary
from prefect_calibration.text.advice import ADVICE, HEADLINES, RECALIBRATE, advice_for
from prefect_calibration.text.causes import why, with_cause
from prefect_calibration.text.figures import (
    counted,
    day,
    days,
    first_sentence,
    interval,
    listed,
    ratio,
)
from prefect_calibration.text.headline import leading_incident, under_a_label
from prefect_calibration.text.incidents import ownership
from prefect_calibration.text.labels import STATUSES

_NOTHING_STORED = Summary(
    "reference",
    "Not judged",
    HEADLINES["reference"],
    ["A window is judged once it has ended and its outcomes have had time to arrive."],
    ["Run the monitor, or wait for its next run. This is not an all-clear."],
)


def summarise(contents: Contents) -> Summary:
    summary = _of_all_cases(contents) if contents.history else _NOTHING_STORED
    for amend in (_with_segments, _with_recalibration, _with_ranking, _with_owners):
        summary = amend(contents, summary)
    warnings = list(contents.warnings)
    if contents.due and contents.is_overdue:
        warnings.append(
            f"These results are out of date: the next {contents.monitor.window} could have been "
            f"judged on {day(contents.due)}. Check that the monitor is running."
        )
    sequel = f" The next {contents.monitor.window} is checked as usual." if contents.due else ""
    otherwise = "See to the warning above." if warnings else f"Nothing.{sequel}"
    return replace(summary, advice=summary.advice or [otherwise], warnings=warnings)


def _of_all_cases(contents: Contents) -> Summary:
    latest = contents.history[-1]
    status = latest.verdict.status
    label, headline, advice = STATUSES[status], HEADLINES[status], ADVICE[status]
    first, *rest = privacy.reasons(latest)
    reasons = [under_a_label(first), *rest]
    own = [i for i in contents.open_incidents if i.kind in ALARMS and i.segment == ALL]
    if status == "reference":
        label = _NOTHING_STORED.label
        reasons = ["All data so far belong to the reference, with which later data are compared."]
    elif status in ALARMS and own and all(i.indicator.startswith("limit:") for i in own):
        headline = "The model has crossed a limit that was set for it"
    else:
        details = dict(latest.verdict.details)
        if explained := [each for each in own if each.kind == status and why(each.details)]:
            details |= {key: explained[-1].details.get(key) for key in ("cause", "no_cause")}
            if first != privacy.WITHHELD:
                reasons = with_cause(reasons, details, dated=True)
        advice = advice_for(status, details)
    footnote = ""
    if contents.now and contents.now.span != latest.verdict.window:
        footnote = (
            f"The last three figures are for {days(contents.now.span)}. The finding above may "
            "cover another span, so its figures can differ."
        )
    return Summary(status, label, headline, reasons, advice, _facts(contents), footnote=footnote)


def _with_segments(contents: Contents, summary: Summary) -> Summary:
    """The latest verdict on all cases together must not hide an incident that is worse."""
    found = [incident for incident in contents.open_incidents if incident.segment != ALL]
    alarms = [incident for incident in found if incident.kind in ALARMS]
    reasons, advice = list(summary.reasons), list(summary.advice)
    first = leading_incident(contents.history[-1] if contents.history else None, contents.incidents)
    if first and (first.kind, first.segment) != (summary.status, ALL):
        alike = [each for each in contents.open_incidents if each.kind == first.kind]
        finding = first_sentence(latest_word(first, contents.latest) or contents.finding(first))
        headline, steps = HEADLINES[first.kind], advice_for(first.kind, first.details)
        if first.segment == ALL:
            if first.is_recent and contents.history:
                reasons = [f"The latest mature {contents.monitor.window}: {summary.label.lower()}."]
            reasons, advice = [finding, *reasons], [*steps, *advice]
        else:
            reasons = [
                placed(finding, contents.name_of(first.segment)),
                f"All cases together: {summary.label.lower()}.",
                reasons[0],
            ]
            advice = [step for step in steps if step != RECALIBRATE]
            headline += f" in {counted(len({each.segment for each in alike}), 'segment')}"
        summary = replace(summary, status=first.kind, label=STATUSES[first.kind], headline=headline)
    if alarms:
        reasons.append(f"An incident is open in {_listed(contents, alarms)}.")
    if silent := [incident for incident in found if incident.kind in ("no_data", "bad_data")]:
        reasons.append(f"Data are missing or faulty in {_listed(contents, silent)}.")
        advice = [*advice, "Have the data checked where they are missing or faulty."]
    sparse = sum(result.verdict.status == "too_few_events" for result in contents.latest[1:])
    if sparse and summary.status != "too_few_events":
        reasons.append(f"There is too little data to judge {counted(sparse, 'segment')}.")
    return replace(summary, reasons=reasons, advice=advice)


def _with_recalibration(contents: Contents, summary: Summary) -> Summary:
    """Once a map is on trial, ready or newly live, the advice is about that map."""
    reasons, advice = list(summary.reasons), list(summary.advice)
    if contents.history:
        latest, switches = contents.history[-1], contents.recalibrations.switches
        window = latest.verdict.window
        if latest.recalibration and not any(window.start < s.day < window.end for s in switches):
            number = latest.recalibration
            reasons.insert(1, f"This is the model as corrected by recalibration {number}.")
        if switches and switches[-1].day > window.start:
            since, live, _ = switches[-1]
            name = f"recalibration {live.number}" if live else "the uncorrected model"
            advice = [step for step in advice if step != RECALIBRATE]
            advice.append(
                f"See that {name} is served from {day(since)}. This verdict says nothing about it "
                f"yet: no whole {contents.monitor.window} has been judged since."
            )
    if candidate := contents.recalibrations.candidate:
        advice = [step for step in advice if step != RECALIBRATE]
        if evidence := candidate.evidence:
            ask = f"Decide on recalibration {candidate.number}, which has passed its trial."
            advice.append(f"{ask} {lost_benefit(evidence) or ''}".rstrip())
        else:
            advice.append(f"Wait for recalibration {candidate.number}, which is on trial.")
    return replace(summary, reasons=reasons, advice=advice)


def _with_ranking(contents: Contents, summary: Summary) -> Summary:
    """A model that cannot rank is not put right by recalibrating it."""
    if not contents.now or not _cannot_rank(contents.now.panel):
        return summary
    if contents.history and contents.history[-1].verdict.details.get("reversed"):
        return summary
    auc = contents.now.panel.metrics["auc"]
    bounds = f", 95% interval {interval(auc, ratio)}" if auc.lower is not None else ""
    doubt = (
        "Ask whether the model is of use: its recent ranking is not clearly better than chance "
        f"(AUC {ratio(auc.value)}{bounds}), and no recalibration can mend that."
    )
    return replace(summary, advice=[*(s for s in summary.advice if s != RECALIBRATE), doubt])


def _with_owners(contents: Contents, summary: Summary) -> Summary:
    reasons = list(summary.reasons)
    for each in contents.open_incidents:
        if each.acknowledged:
            where = contents.whom(each.segment)
            reasons.append(f"{STATUSES[each.kind]} in {where}. {ownership(each.acknowledged)}")
    return replace(summary, reasons=reasons)


def headline_figures(panel: Panel, reference: Panel | None = None) -> list[Fact]:
    family = FAMILIES[panel.kind]
    before = "{} and {} in the reference".format(*means(reference)) if reference else ""
    facts = [Fact(family.words.both_means, " and ".join(means(panel)), before)]
    for name in ("slope", family.ranking):
        before = f"{value(reference, name, ratio)} in the reference" if reference else ""
        facts.append(Fact(family.shown[name].label, value(panel, name, ratio), before))
    return facts


def _cannot_rank(panel: Panel) -> bool:
    """With few events, no ranking can be told from chance."""
    is_poor = panel.auc_band in ("no better than chance", "worse than chance")
    return is_poor and (panel.events or 0) >= FAMILIES[panel.kind].least


def _facts(contents: Contents) -> list[Fact]:
    latest = contents.history[-1]
    due = f"Next due {day(contents.due)}" if contents.due else "Monitoring ends here"
    facts = [Fact(f"Latest {contents.monitor.window}", days(latest.verdict.window), due)]
    if contents.now:
        facts += headline_figures(contents.now.panel, contents.reference_panel)
    return facts


def _listed(contents: Contents, incidents: list[Incident]) -> str:
    return listed(sorted({contents.name_of(each.segment) for each in incidents}), 3)
