"""Defines what a monitor tells people: its assessment, its findings and its alerts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Literal

from prefect_calibration.core.serialization import UtcDatetime
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window

FindingEvent = Literal["opened", "closed", "ready", "noted", "failed", "recovered"]
"""The things that a finding can report.

An incident has `opened` or `closed`, and a run has `failed` or `recovered`. `ready` means that a
recalibration awaits approval. `noted` marks the result of a comparison of models.
"""
ONLY_FOR_PAGERS = "only_for_pagers"
"""The key in a finding's details that marks an ending which was found while alerts were off."""
MONITOR_TOPIC = "monitor"
"""The topic of the findings that report a failed run, or the recovery from one."""


@dataclass(frozen=True)
class Impact:
    """Counts the cases that one decision threshold flags and misses, per 1,000 cases.

    Attributes:
        flagged: The cases whose score reaches the threshold.
        missed: The cases that have the event without being flagged.
        needless: The cases that are flagged without having the event.
        reference_flagged, reference_missed, reference_needless: The same in the reference, or None
            if there is no reference or its figures are withheld.
    """

    threshold: float
    flagged: float
    missed: float
    needless: float
    reference_flagged: float | None = None
    reference_missed: float | None = None
    reference_needless: float | None = None


@dataclass(frozen=True)
class Assessment:
    """Describes the overall state of a monitor, now or over a period, with reasons and advice.

    All the text except `error` is safe to publish, because it suppresses small groups.

    Attributes:
        state: The same as `status`, unless there are no current results. It is then `new` (nothing
            has been judged), `stopped` (a run is overdue), `failed` (the last run failed) or
            `unreadable` (the monitor's file or store cannot be read).
        headline: The state in a few words, without a final full stop.
        reasons: The sentences that support the headline. The first makes sense on its own.
        cost: A sentence on what the first reason means for decisions or totals, if that is known.
        context: Further plain sentences for the first paragraph, such as where the error is.
        impact: The effect at each decision threshold that the user has set.
        advice: The steps to take, with the most urgent first.
        warnings: Problems that do not change the state, such as an undelivered alert.
        since: The day from which the state has held, if it is known.
        status: The most serious result, such as `drift` or `ok`, among the open incidents and the
            latest verdict on the segment `all`. It is None if nothing has been judged.
        segment: The name of the series that `status` is about.
        incident: The id of the open incident that determines `status`, if one does.
        is_recent: Whether that incident was found in the recent days.
        window: The latest window that has been judged, if any.
        span: The days that all the figures describe. These are the assessed period, or the windows
            on which the verdict rests. If it rests on none, they are the latest usable windows.
        figures_of: The name of the series that the first reason, `cost` and `impact` describe.
        ended: The last day that is monitored, once the setting `until` has been reached.
        due: The day on which the next window is scheduled to be judged, if there is a next one.
        ready: The number of the recalibration that awaits approval, if any.
        assumed_recalibration: The number of the live recalibration, if the source holds raw scores.
            The monitor then applies it itself, and cannot see whether it is served.
        versions: The model versions that are being served, with the most rows first.
        acknowledged_by: The names of the people who have acknowledged the open incidents, as one
            string, or None if nobody has. If only one of two incidents is acknowledged, for
            example, the names are followed by "(1 of 2)".
        is_acknowledged: Whether there are open incidents and all of them are acknowledged. It is
            false if the state is `stopped` or `failed`.
        error: Why the monitor cannot be read or run, if it cannot. The message may contain the host
            names of servers, so reports do not show it.
    """

    state: str
    headline: str
    reasons: Sequence[str]
    advice: Sequence[str] = ()
    warnings: Sequence[str] = ()
    since: date | None = None
    status: str | None = None
    segment: str = ALL
    incident: str | None = None
    is_recent: bool = False
    window: Window | None = None
    span: Window | None = None
    due: date | None = None
    ready: int | None = None
    assumed_recalibration: int | None = None
    versions: Sequence[str] = ()
    acknowledged_by: str | None = None
    is_acknowledged: bool = False
    error: str | None = None
    cost: str | None = None
    context: Sequence[str] = ()
    impact: Sequence[Impact] = ()
    figures_of: str = ALL
    ended: date | None = None

    def __repr__(self) -> str:
        return f"<Assessment: {self.state}. {self.headline}.>"

    @property
    def summary(self) -> str:
        """The first paragraph, in plain words: what is wrong, what it costs, and for whom."""
        return " ".join(filter(None, [self.reasons[0], self.cost, *self.context]))

    def to_dict(self) -> dict[str, Any]:
        """Return the assessment as it appears in `status --json` and in an alert's payload."""
        return {
            "state": self.state,
            "since": self.since and self.since.isoformat(),
            "headline": self.headline,
            "summary": self.summary,
            "impact": [vars(each) for each in self.impact],
            "reasons": list(self.reasons),
            "advice": list(self.advice),
            "warnings": list(self.warnings),
            "incident": self.incident,
            "assumed_recalibration": self.assumed_recalibration,
            "versions": list(self.versions),
        }


@dataclass(frozen=True)
class Finding:
    """Holds one thing that people must be told, such as that an incident has opened.

    Attributes:
        topic: The key that links findings about one matter, such as an incident's opening and its
            closing.
        event: What happened, such as `opened` or `closed` for an incident, or `failed` for a run.
        details: JSON data, with the message under `text`. A finding about an incident also holds
            the incident's fields.
        is_correction: Whether the finding corrects an earlier one, instead of reporting something
            that has just happened.
    """

    topic: str
    event: FindingEvent
    details: Mapping[str, Any]
    is_correction: bool = False

    @property
    def subject(self) -> str:
        """The finding's category, by which a destination's `when` setting selects findings.

        For a finding about an incident, it is the incident's kind, such as `drift`. It is `ready`
        for a recalibration, `version` or `challenger` for a comparison of models, and `failed` for
        a failed run or the recovery from one.
        """
        return "failed" if self.topic == MONITOR_TOPIC else str(self.details.get("kind", "ready"))

    @property
    def text(self) -> str:
        return str(self.details["text"])

    @property
    def segment(self) -> str | None:
        """The name of the series that the finding is about, or None if it is not about a series."""
        return self.details.get("segment")

    @property
    def review_url(self) -> str | None:
        """The link to the form in which to decide on the recalibration that is ready, if any."""
        return self.details.get("review_url")

    @cached_property
    def incident(self) -> Incident | None:
        """The incident as it was when the finding was made, or None if the finding has none."""
        return Incident.from_dict(self.details) if "opened" in self.details else None

    @property
    def is_ending(self) -> bool:
        """Whether the finding reports that something is over, such as an incident or a failure."""
        return self.event in ("closed", "recovered")

    @property
    def awaits_deployment(self) -> bool:
        """Whether the finding ends an incident by assuming that a recalibration is served."""
        return bool(self.incident and self.incident.evidence.ended == "awaits_deployment")

    def to_dict(self) -> dict[str, Any]:
        return {**self.details, "topic": self.topic, "event": self.event}


@dataclass(frozen=True)
class Alert:
    """Holds the findings of one run, with the monitor's assessment after that run.

    Attributes:
        run_url: The page of the flow run that is sending the alert, if there is one.
    """

    id: str
    created_at: UtcDatetime
    findings: Sequence[Finding]
    assessment: Assessment | None = None
    run_url: str | None = None


@dataclass(frozen=True)
class PendingDelivery:
    """Describes an alert that has not yet reached one of its destinations.

    Attributes:
        alert_id: The alert's id. It is None if a run was killed before it grouped its findings
            into an alert.
        destination: The setting that names the destination, such as `alerts.0.url`.
    """

    alert_id: str | None
    created_at: UtcDatetime
    destination: str
    attempts: int = 0
    last_error: str | None = None

    @property
    def sentence(self) -> str:
        ending = f": {self.last_error} Attempts: {self.attempts}." if self.last_error else "."
        when = f"{self.created_at:%Y-%m-%d %H:%M} UTC"
        return f"The alert of {when} is waiting for {self.destination}{ending}"
