"""An alert as people read it, and as the JSON that programs get."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

from prefect_calibration.alerts.wording import AlertText
from prefect_calibration.config import Monitor
from prefect_calibration.config.routes import names_segment
from prefect_calibration.core.decisions import MapState
from prefect_calibration.core.findings import Alert, Finding
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import ALARMS
from prefect_calibration.text.advice import LOOK_THERE, RECALIBRATE, advice_for
from prefect_calibration.text.causes import with_why
from prefect_calibration.text.figures import first_sentence, in_window
from prefect_calibration.text.headline import Headline, in_segment
from prefect_calibration.text.labels import MAP_STATES, SUBJECTS
from prefect_calibration.text.markup import inert, slug

PAYLOAD_VERSION = 1
MOST_IN_FULL = 3
MOST_LISTED = 15
LONGEST_FINDING = 1_400

Severity = Literal["failure", "warning", "info", "success"]


@dataclass(frozen=True)
class Message:
    """`title` and `body` are plain text. `payload` is documented in docs/alerts.md.

    `pages` is the same news for a paging service: a message for each incident, whose `id` is the
    same when it opens and when it ends.
    """

    id: str
    title: str
    wording: AlertText
    severity: Severity
    payload: dict[str, Any]
    pages: Sequence["Message"] = ()

    @property
    def body(self) -> str:
        return self.wording.whole

    @property
    def is_ending(self) -> bool:
        return self.severity == "success"


def compose(monitor: Monitor, alert: Alert) -> Message:
    # Nobody is woken for what has come and gone.
    standing = {_page_key(monitor, finding): finding for finding in alert.findings}
    pages = [
        replace(_composed(monitor, replace(alert, findings=[finding])), id=key)
        for key, finding in standing.items()
    ]
    return replace(_composed(monitor, alert, _still_open(alert)), pages=pages)


def _still_open(alert: Alert) -> str | None:
    """The monitor's worst open incident, where this alert would not otherwise lead with it."""
    known = [each.details["headline"] for each in alert.findings if "headline" in each.details]
    if not (known and known[-1]) or any(each.event == "failed" for each in alert.findings):
        return None
    status, segment = Headline(**known[-1])
    is_told = any((each.subject, each.event) == (status, "opened") for each in alert.findings)
    return None if is_told else f"{SUBJECTS[status]}{in_segment(segment)}"


def _page_key(monitor: Monitor, finding: Finding) -> str:
    if incident := finding.details.get("announced_as") or finding.details.get("id"):
        return str(incident)
    return slug(f"{monitor.name} {finding.topic}{' live' if _switch(finding) else ''}")


def _composed(monitor: Monitor, alert: Alert, still_open: str | None = None) -> Message:
    standing = _standing(alert.findings)
    place = {finding.topic: number for number, finding in enumerate(standing)}
    findings = sorted(alert.findings, key=lambda finding: place[finding.topic])
    lead = standing[0]
    more = f" (and {len(standing) - 1} more)" if len(standing) > 1 else ""
    standing_news = f"{still_open} is still open. " if still_open else ""
    title = f"{monitor.name}: {standing_news}{_heading(lead)}{more}"
    advice = list(_each_once(_advice(finding) for finding in standing if not finding.is_ending))
    otherwise = "See to the incident that is still open." if still_open else "Nothing."
    steps = [f"What to do: {text}" for text in advice or [otherwise]]
    news = list(_paragraphs(monitor, findings))
    return _message(monitor, alert, title, news, steps, _severity(lead))


def trial_message(monitor: Monitor, alert: Alert) -> Message:
    text = "This is a test. Alerts about this model will arrive here. There is nothing to do."
    message = _message(monitor, alert, f"{monitor.name}: Test message", [text], [], "info")
    return replace(message, pages=[message, replace(message, severity="success")])


def _message(
    monitor: Monitor,
    alert: Alert,
    title: str,
    news: Sequence[str],
    advice: Sequence[str],
    severity: Severity,
) -> Message:
    incidents = [*filter(None, dict.fromkeys(each.details.get("id") for each in alert.findings))]
    named = [f"incident {each}" for each in incidents if len(incidents) <= MOST_IN_FULL]
    wording = AlertText(
        [inert(text) for text in news],
        [inert(text) for text in advice],
        monitor.report_url,
        inert(f"Monitor {monitor.name}, {alert.created_at:%Y-%m-%d %H:%M} UTC"),
        ", ".join([*named, f"alert {alert.id}"]),
    )
    title = inert(title)
    payload = {
        "version": PAYLOAD_VERSION,
        "id": alert.id,
        "monitor": monitor.name,
        "created_at": alert.created_at.isoformat() + "Z",
        "test": not alert.findings,
        "severity": severity,
        "title": title,
        "text": wording.whole,
        "report_url": monitor.report_url,
        "change": _change(alert.findings),
        "findings": [finding.to_dict() for finding in alert.findings],
    }
    return Message(alert.id, title, wording, severity, payload)


def _change(findings: Sequence[Finding]) -> dict[str, Any] | None:
    """What a retraining job needs to know of the most urgent fault of the model that is open."""
    for finding in _standing(findings):
        if finding.subject in ALARMS and not finding.is_ending:
            incident, figures = finding.details, finding.details.get("details", {})
            return {
                "incident": incident.get("id"),
                "version": figures.get("version"),
                "segment": incident["segment"].removeprefix(f"{figures.get('version')} / "),
                "indicator": incident.get("indicator"),
                "from": incident.get("since"),
                "before": incident.get("judged_before"),
                "cause": figures.get("cause"),
            }
    return None


def _paragraphs(monitor: Monitor, findings: Sequence[Finding]) -> Iterator[str]:
    for number, finding in enumerate(findings[:MOST_LISTED]):
        text = str(finding.details["text"])
        if number >= MOST_IN_FULL and finding.event == "opened":
            text = first_sentence(text)
        elif finding.event == "opened":
            text = with_why(text, finding.details.get("details", {}))
        if len(text) > LONGEST_FINDING:
            text = f"{text[:LONGEST_FINDING]}..."
        heading = f"{_heading(finding)}{_circumstances(monitor, finding)}"
        yield text if text.startswith(heading) else f"{heading}. {text}"
    if (left := len(findings) - MOST_LISTED) > 0:
        yield f"And {left:,} more. 'prefect-calibration incidents' lists them all."


def _heading(finding: Finding) -> str:
    if finding.event == "recovered":
        return "The monitor runs again"
    if finding.subject == "ready" and finding.is_ending:
        return "A recalibration is withdrawn"
    if switch := _switch(finding):
        return f"A recalibration is {MAP_STATES[switch]}"
    if finding.subject == "version":
        has = "has" if finding.details["is_mended"] else "has not"
        return f"Version {finding.details['version']} {has} mended the fault"
    where = in_segment(finding.details.get("segment", ALL))
    if finding.details.get("raised") and not finding.is_ending:
        return f"{SUBJECTS[finding.subject]}{where} is raised again"
    return f"{SUBJECTS[finding.subject]}{where}{' has ended' if finding.is_ending else ''}"


def _circumstances(monitor: Monitor, finding: Finding) -> str:
    if "opened" not in finding.details:
        return ""
    opened = in_window(
        date.fromisoformat(finding.details["opened"]),
        "day" if finding.is_recent else monitor.window,
    )
    rows = None if finding.is_ending else finding.details["details"].get("rows")
    return f" (found {opened}{f', on {rows:,} rows' if rows else ''})"


def _switch(finding: Finding) -> MapState | None:
    """The state of a map that has gone live, or ceased to be, by itself."""
    state = finding.details.get("state")
    return state if finding.event == "ready" and state in ("active", "retired") else None


def _advice(finding: Finding) -> list[str]:
    subject = _switch(finding) or finding.subject
    steps = advice_for(subject, finding.details.get("details", {}))
    if subject in ALARMS:
        steps.append("'prefect-calibration report' shows where the predictions are off.")
    # No map is proposed for one segment.
    return [LOOK_THERE if step == RECALIBRATE and _is_part(finding) else step for step in steps]


def _each_once(advice: Iterable[Sequence[str]]) -> Iterator[str]:
    """A paragraph for each finding that calls for something new."""
    said: set[str] = set()
    for steps in advice:
        if new := [step for step in steps if step not in said]:
            said.update(new)
            yield " ".join(new)


def _is_part(finding: Finding) -> bool:
    return not names_segment(ALL, finding.details.get("segment", ALL))


def _standing(findings: Sequence[Finding]) -> list[Finding]:
    """Most urgent first. Where a topic both opened and ended, its latest finding stands."""
    return sorted({each.topic: each for each in findings}.values(), key=_urgency)


def _urgency(finding: Finding) -> tuple[bool, int, bool]:
    return finding.is_ending, list(SUBJECTS).index(finding.subject), _is_part(finding)


def _severity(lead: Finding) -> Severity:
    if lead.is_ending:
        return "success"
    if lead.subject in ("ready", "challenger", "version"):
        return "info"
    return "failure" if lead.subject == "failed" else "warning"
