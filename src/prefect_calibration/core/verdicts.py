"""Defines the results that users see: verdicts, incidents and comparisons of models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, NamedTuple

from prefect_calibration.core.display import render_html
from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.panel import Comparison, Estimate, Panel
from prefect_calibration.core.serialization import UtcDatetime, from_plain, to_plain
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.windows import Window

WindowStatus = Literal[
    "reference",
    "ok",
    "inconclusive",
    "watch",
    "drift",
    "miscalibrated",
    "too_few_events",
    "no_data",
    "bad_data",
    "excluded",
]
IncidentKind = Literal["drift", "miscalibrated", "no_data", "bad_data", "shift", "early"]
CalibrationKind = Literal["drift", "miscalibrated"]
CALIBRATION_KINDS: tuple[CalibrationKind, ...] = ("drift", "miscalibrated")
"""The statuses and incident kinds that mean that the model, and not its data, has a problem."""
RECENT_INDICATORS = ("daily_volume", "daily_quality", "scores", "feature", "new_version", "events")
"""The indicators of incidents that are found in the recent days, before outcomes are mature."""
_INDICATORS_GROUPED_BY_KIND = (
    "level",
    "slope",
    "shape",
    "volume",
    "quality",
    "scores",
    "feature",
    "new_version",
    "events",
)
"""The indicators of the incidents whose subject is their kind. See `subject_of`."""
UNUSABLE_STATUSES = ("bad_data", "excluded")
"""The statuses of windows whose metrics reflect a problem in the data, and not the model."""
UNJUDGED_STATUSES = (*UNUSABLE_STATUSES, "no_data", "too_few_events")
"""The statuses of windows whose calibration could not be judged."""


_WORST_FIRST = (
    *("drift", "miscalibrated", "bad_data", "no_data", "early", "shift", "watch"),
    *("too_few_events", "inconclusive", "excluded", "ok", "reference"),
)


def severity(status: str) -> int:
    """Return a status's rank in order of urgency, where 0 is the most urgent."""
    return _WORST_FIRST.index(status)


class Detection(NamedTuple):
    """Holds the status and evidence that one detector returns for one day or window."""

    status: WindowStatus | IncidentKind
    evidence: Evidence


@dataclass(frozen=True)
class Verdict:
    """Holds the result of judging one window of one series: a status, with its reasons.

    Attributes:
        window: The window that was judged.
        status: The result, which is `reference`, `ok`, `inconclusive`, `watch`, `drift`,
            `miscalibrated`, `too_few_events`, `no_data`, `bad_data` or `excluded`.
        reasons: The sentences that explain the status, with the most important first.
        evidence: The statistics from which the reasons were written.
        memory: The open incidents and the detectors' internal state after this window, as JSON.
            The next run resumes from it.
    """

    window: Window
    status: WindowStatus
    reasons: Sequence[str]
    evidence: Evidence = field(default_factory=Evidence)
    memory: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __repr__(self) -> str:
        return f"<Verdict of {self.window.start}: {self.status}>"

    @property
    def details(self) -> dict[str, Any]:
        """The evidence as a JSON-compatible dictionary."""
        return self.evidence.to_dict()


@dataclass(frozen=True)
class Acknowledgement:
    """Records that a named person is dealing with an incident.

    Attributes:
        by: The person's name.
        at: The time in UTC at which the acknowledgement was recorded.
        note: The person's explanation.
        until: The last day on which the acknowledgement applies, or None if it does not expire.
            If the incident is still open after that day, it is announced again.
        judged_before: The end of the latest window that had been judged when the acknowledgement
            was made. Windows from this day on are checked to see whether the incident has worsened.
    """

    by: str
    at: UtcDatetime
    note: str
    until: date | None
    judged_before: date


@dataclass(frozen=True)
class Incident:
    """Describes a problem that lasts over time in one series, from its opening to its closing.

    The dates `opened`, `since` and `closed` each identify a window by its first day. For an
    incident that was found in the recent days, they identify single days instead.

    Attributes:
        kind: The type of problem: `drift`, `miscalibrated`, `no_data`, `bad_data`, `shift` or
            `early` (an early warning).
        segment: The name of the affected series, such as `all` or `hospital=East`.
        indicator: The quantity that the incident is about. In mature windows it is `level` (the
            intercept), `slope`, `shape`, `ranking` (discrimination), `limit:METRIC` (a metric that
            the setting `drift.limits` bounds), `volume` (the row count) or `quality`. In recent
            days it is `daily_volume`, `daily_quality`, `scores`, `feature` or `new_version` (a
            shift), or `events` (an early warning).
        opened: The window in which the evidence became sufficient.
        since: The window in which the problem is estimated to have begun.
        reasons: The sentences that describe the problem as it was when the incident opened.
        evidence: The statistics from which the reasons were written, and the cause if one is known.
        closed: The window in which the incident ended, or None while it is open.
        ending: The sentences that say how the incident ended, or None while it is open.
        id: A short identifier that never changes. It is empty until the incident is stored.
        found_at: The time in UTC at which a run first found the incident, or None until it is
            stored.
        withdrawn: The reason why the incident was withdrawn, or None if it was not. A withdrawn
            incident is also closed.
        acknowledged: The current acknowledgement, or None. It returns to None if the incident is
            announced again, because it worsened or the acknowledgement expired.
    """

    kind: IncidentKind
    segment: str
    indicator: str
    opened: date
    since: date
    reasons: Sequence[str]
    evidence: Evidence
    closed: date | None = None
    ending: str | None = None
    id: str = ""
    found_at: UtcDatetime | None = None
    withdrawn: str | None = None
    acknowledged: Acknowledgement | None = None

    def __repr__(self) -> str:
        state = "withdrawn" if self.withdrawn else "closed" if self.closed else "open"
        return f"<Incident {self.id}: {self.kind} in {self.segment} since {self.since}, {state}>"

    def _repr_html_(self) -> str:
        return render_html("incident_html", self)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Incident":
        """Build an incident from the output of `to_dict`, ignoring unknown keys."""
        incident = from_plain(cls, {**plain, "evidence": {}})
        return replace(incident, evidence=Evidence.from_dict(plain.get("details", {})))

    def to_dict(self) -> dict[str, Any]:
        """Return the incident as `incidents --json` prints it."""
        plain: dict[str, Any] = to_plain(self, {"evidence"})
        return {**plain, "summary": self.summary, "details": self.details}

    @property
    def summary(self) -> str:
        """The reasons as one paragraph."""
        return " ".join(self.reasons)

    @property
    def details(self) -> dict[str, Any]:
        """The evidence as a JSON-compatible dictionary."""
        return self.evidence.to_dict()

    def with_evidence(self, **fields: Any) -> "Incident":
        """Return a copy of the incident with the given fields of its evidence set."""
        return replace(self, evidence=self.evidence.updated(**fields))

    @property
    def is_recent(self) -> bool:
        """Whether the incident was found in the recent days, before their outcomes were mature."""
        return self.indicator in RECENT_INDICATORS

    @property
    def urgency(self) -> tuple[int, bool, str]:
        """A sort key that orders incidents by the severity of their kind, with the worst first.

        Among incidents of one kind, the segment `all` comes first.
        """
        return severity(self.kind), self.segment != ALL, self.segment

    @property
    def subject(self) -> str:
        """The category of the incident, as `subject_of` defines it."""
        return subject_of(self.kind, self.indicator)

    @property
    def topic(self) -> str:
        """The key that links all the findings about the incident, such as `drift hospital=East`."""
        return f"{self.subject} {self.segment}"


def subject_of(kind: IncidentKind, indicator: str) -> str:
    """Return an incident's category. A series has at most one open incident in each category.

    The category is the indicator if that is `ranking`, `limit:METRIC`, `lost_outcomes`,
    `daily_volume` or `daily_quality`, and otherwise the incident's kind. So drift in `level` and
    drift in `slope` are one incident, but drift in `ranking` is a separate one.

    >>> subject_of("drift", "slope"), subject_of("drift", "ranking")
    ('drift', 'ranking')
    """
    return kind if indicator in _INDICATORS_GROUPED_BY_KIND else indicator


@dataclass(frozen=True)
class SegmentStatus:
    """Holds the status and row counts of one segment in one window.

    Attributes:
        rows: The number of usable rows, whose outcome is known.
        missing_outcomes: The number of rows without an outcome.
    """

    window: Window
    status: WindowStatus
    rows: int
    missing_outcomes: int

    @property
    def cases(self) -> int:
        """The number of usable rows plus the number without an outcome."""
        return self.rows + self.missing_outcomes


@dataclass(frozen=True)
class WindowResult:
    """Holds the verdict and the metrics of one series in one window.

    Attributes:
        series: The segment, with its model version or class if it has one.
        verdict: The window, its status and the reasons for that status.
        panel: The metrics and tables of the scores exactly as they are in the source, before the
            monitor applies any recalibration.
        change: For each metric of the served scores, its value minus its value in the reference.
            It is empty for windows in or before the current reference.
        revision: The number of the window's stored revision, which rises when its rows change in
            the source.
        corrected: The panel that was judged in place of `panel`, or None if `panel` itself was
            judged. It exists if the monitor applied a live recalibration to the source's raw
            scores, left out the rows of an excluded segment, or allowed for events that are still
            to be recorded.
        recalibration: The number of the recalibration that was live on the window's last day, or
            None if none was.
        is_assumed: Whether the monitor applied that recalibration to raw scores itself. The judged
            figures then hold only if the recalibration was really served.
    """

    series: Series
    verdict: Verdict
    panel: Panel
    change: dict[str, Estimate]
    revision: int
    corrected: Panel | None = None
    recalibration: int | None = None
    is_assumed: bool = False

    def __repr__(self) -> str:
        start, status = self.verdict.window.start, self.verdict.status
        return f"<WindowResult of {start} in {self.segment}: {status}, {self.panel.rows:,} rows>"

    def _repr_html_(self) -> str:
        return render_html("window_html", self)

    @property
    def segment(self) -> str:
        """The name of the series, such as `all`, `hospital=East` or `v2 / all`."""
        return self.series.name

    @property
    def cases(self) -> int:
        """The number of usable rows plus the number without an outcome."""
        return self.panel.rows + self.panel.missing_outcomes

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The metrics of `panel` by name, plus `psi`, the PSI of the served scores."""
        psi = self.verdict.evidence.psi
        undefined = Estimate(reason="it needs 50 rows, and as many in a reference")
        return {**self.panel.metrics, "psi": undefined if psi is None else Estimate(psi)}

    @property
    def judged(self) -> Panel:
        """The panel that the verdict is about.

        It reflects any recalibration that the monitor applied, and omits any excluded segment.
        """
        return self.corrected or self.panel

    def to_dict(self, *, tables: bool = False) -> dict[str, Any]:
        """Return the result as a JSON-compatible dictionary.

        Args:
            tables: Whether to include the tables from which charts are drawn.
        """
        return {
            "window_start": self.verdict.window.start.isoformat(),
            "window_end": self.verdict.window.end.isoformat(),
            "segment": self.series.segment,
            "version": self.series.model,
            "class": self.series.target,
            "status": self.verdict.status,
            "reasons": list(self.verdict.reasons),
            **replace(self.panel, metrics=self.metrics).to_dict(tables=tables),
            "treated": self.panel.left_out.get("treated", 0),
            "corrected": self.corrected and self.corrected.to_dict(tables=tables),
            "recalibration": self.recalibration,
            "is_assumed": self.is_assumed,
            "missing_share": self.panel.missing_outcomes / self.cases if self.cases else None,
            "change": {name: vars(estimate) for name, estimate in self.change.items()},
            "details": self.verdict.details,
            "revision": self.revision,
        }


@dataclass(frozen=True)
class VersionFix:
    """Records whether a new model version fixed an incident of the version that it replaced.

    Attributes:
        incident: The incident's id.
        version: The new model version.
        replaced: The model version that had the incident.
        is_mended: Whether the problem is fixed, or None until there is enough evidence.
        known_in: The start of the window that provided enough evidence, or None until then.
        sentence: The conclusion in words.
    """

    incident: str
    version: str
    replaced: str
    is_mended: bool | None
    known_in: date | None
    sentence: str


@dataclass(frozen=True)
class VersionSummary:
    """Summarises how one model version performed during the period that a comparison covers.

    Attributes:
        span: The days from the start of the version's first judged window in that period to the end
            of its last.
        events: The number of events. It is None if it would reveal a small group, or if the
            outcomes are numeric amounts and not events.
        metrics: The metrics of the version's rows, pooled over `span`.
        status: The status of the version's last verdict in `span`.
        is_in_use: Whether the version has a verdict in the monitor's latest judged window.
        discrimination_change: The version's AUC, or the kind of model's counterpart, minus that of
            the version before it. It is None for the first version.
    """

    span: Window
    rows: int
    events: int | None
    metrics: dict[str, Estimate]
    status: WindowStatus
    is_in_use: bool
    discrimination_change: Estimate | None = None


@dataclass(frozen=True)
class ChallengerResult:
    """Holds the comparison of one challenger with the champion.

    Attributes:
        span: The days that were compared, or None if the challenger has scored no rows.
    """

    span: Window | None
    comparison: Comparison


@dataclass(frozen=True)
class ModelComparison:
    """Holds the comparison of a monitor's model versions and challengers.

    Attributes:
        versions: The summary of each model version, oldest first. A monitor without model versions
            has a single entry with the key None.
        answers: For each incident that ended because its model version was replaced, whether the
            new version fixed the problem.
        challengers: The result of each challenger, by name.
    """

    versions: dict[str | None, VersionSummary]
    answers: list[VersionFix]
    challengers: dict[str, ChallengerResult]
