"""Findings to send, without the run that would make them, and text that must stay text."""

from datetime import date, datetime

from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.core.findings import Alert
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.incidents.notifications import finding_of

REASONS = [
    "In predictions made since the week of 4 May 2020, the model overstates risk: it predicts 8.0% "
    "where 5.4% is observed.",
    "Discrimination has not clearly fallen.",
]
SUMMARY = " ".join(REASONS)
HOSTILE = [
    "<!channel>",
    "@channel",
    "<@U123>",
    "&#64;here",
    "<http://example.org|click>",
    "[click](http://example.org)",
    "<b>bold</b>",
    "*bold* _slanted_ ~~struck~~ `code`",
    "{{ token }}",
    "=?utf-8?q?hidden?=",
    "x\r\nBcc: other@example.org",
    "\u202eevil",
]


def finding(event="opened", kind="drift", segment="all", text=SUMMARY, change=None):
    closed = date(2020, 7, 6) if event == "closed" else None
    opened, since = date(2020, 5, 25), date(2020, 5, 4)
    reasons = REASONS if text == SUMMARY else [text]
    evidence = CalibrationEvidence(indicator="level", rows=4321, change=change)
    incident = Incident(kind, segment, "level", opened, since, reasons, evidence, closed, text)
    return finding_of(incident, event)


def alert(*findings):
    return Alert("an-id", datetime(2020, 6, 1, 6), findings)
