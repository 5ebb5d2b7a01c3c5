"""Findings to send, without the run that would make them, and text that must stay text."""

from datetime import date, datetime

from prefect_calibration.core.findings import Alert, Finding
from prefect_calibration.core.plain import to_plain
from prefect_calibration.core.verdicts import Incident

SUMMARY = (
    "Since the week of 4 May 2020 the model overstates risk: it predicts 8.0% where 5.4% is "
    "observed. Ranking has not clearly fallen."
)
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


def finding(event="opened", kind="drift", segment="all", text=SUMMARY):
    closed = date(2020, 7, 6) if event == "closed" else None
    opened, since = date(2020, 5, 25), date(2020, 5, 4)
    incident = Incident(kind, segment, "level", opened, since, text, closed, None, {"rows": 4321})
    return Finding(incident.topic, event, {**to_plain(incident), "text": text})


def alert(*findings):
    return Alert("an-id", datetime(2020, 6, 1, 6), findings)
