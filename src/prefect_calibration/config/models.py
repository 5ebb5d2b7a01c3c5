"""Everything that a monitor can set."""

import hashlib
import json
import re
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field, ValidationError, field_serializer, field_validator, model_validator

from prefect_calibration.config.file import explain, read_settings
from prefect_calibration.config.values import (
    BLOCK_NAME,
    Duration,
    Names,
    OneOrMore,
    Place,
    Secret,
    Settings,
    Share,
    from_home,
)
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.stats.kinds import KINDS, KindName
from prefect_calibration.windows import Cadence, window_of

Topic = Literal["drift", "miscalibrated", "no_data", "bad_data", "closed", "ready", "failed"]
Positive = Annotated[float, Field(gt=0)]


class Relation(Settings):
    """A table, or a query that stands for one."""

    table: str | None = None
    query: str | None = None
    id: Names = ()

    @property
    def is_set(self) -> bool:
        return bool(self.table or self.query)

    @field_serializer("query", when_used="json-unless-none")
    def _digest(self, query: str) -> str:
        # Prefect stores a flow's parameters in clear, and a query may hold a password.
        return "sha256:" + hashlib.sha256(" ".join(query.split()).encode()).hexdigest()

    @model_validator(mode="after")
    def _table_or_query(self) -> Self:
        if self.table and self.query:
            raise ValueError("give either table or query, not both")
        return self


class Predictions(Relation):
    time: str
    value: str
    scale: Literal["probability", "percent", "logit"] = "probability"
    repeats: Literal["first", "last", "highest", "all"] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.is_set:
            raise ValueError("give the table, or the query, that holds the predictions")
        if self.repeats not in (None, "all") and not self.id:
            raise ValueError("repeats needs id, the column by which rows repeat")
        return self


class Outcomes(Relation):
    value: str | None = None
    event: str | None = None
    delay: Duration
    missing: Literal["unknown", "no_event"] = "unknown"
    time: str | None = None
    within: Duration | None = None

    @field_validator("event", mode="before")
    @classmethod
    def _label_as_text(cls, given: Any) -> Any:
        # YAML reads an unquoted yes or true as a boolean.
        return str(given).lower() if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.value and not (self.is_set and self.missing == "no_event"):
            raise ValueError(
                "value is required: the column that holds the outcome. "
                "Only a table of events alone, with missing: no_event, can do without"
            )
        if self.within is not None and not self.time:
            raise ValueError("within needs time, the column that says when the event happened")
        if self.within is not None and self.within > self.delay:
            raise ValueError(
                "delay is shorter than within, so windows would be judged before all their "
                "events can have happened. Make delay at least as long"
            )
        return self


class Reference(Settings):
    start: date = Field(alias="from")
    before: date

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.start >= self.before:
            raise ValueError(f"from ({self.start}) must be earlier than before ({self.before})")
        return self


class Quality(Settings):
    max_missing_outcomes: Share = 0.1
    min_volume: Share = 0.25
    suite: Path | None = None


class Tolerance(Settings):
    """The smallest changes that matter. Those left unset take the defaults of the model's kind."""

    citl: Positive | None = None
    bias: Positive | None = None
    slope: Positive | None = None
    shape: Positive | None = None


class Limit(Settings):
    """Bounds on a metric's value, and on how far it may move from the reference."""

    min: float | None = None
    max: float | None = None
    max_drop: Positive | None = None
    max_rise: Positive | None = None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("give at least one of min, max, max_drop and max_rise")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Drift(Settings):
    tolerance: Tolerance = Tolerance()
    false_alarms_per_year: Annotated[Share, Field(gt=0, lt=1)] = 0.05
    limits: dict[str, Limit] = Field(default_factory=dict)


class Destination(Settings):
    """Where alerts go, and optionally which of them."""

    url: Secret | None = None
    webhook: Secret | None = None
    block: str | None = None
    deployment: str | None = None
    when: Annotated[tuple[Topic, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if len(self.model_dump(exclude_none=True, exclude={"when"})) != 1:
            raise ValueError("give exactly one of url, webhook, block and deployment")
        if self.block is not None and not re.fullmatch(BLOCK_NAME, self.block):
            raise ValueError("name the block by its type and name, as in slack-webhook/on-call")
        if self.deployment is not None and not re.fullmatch(r"[^/]+/[^/]+", self.deployment):
            raise ValueError("name the deployment by its flow and name, as in retrain/prod")
        return self


class RecalibrationPolicy(Settings):
    propose: Literal["auto", "manual"] = "auto"
    approval: Literal["manual", "auto"] = "manual"
    logged: Literal["raw", "corrected"] | None = None

    @model_validator(mode="after")
    def _logged_is_stated(self) -> Self:
        if self.approval == "auto" and not self.logged:
            raise ValueError(
                "approval: auto needs logged. Set it to raw if the table will go on holding the "
                "model's own scores, or to corrected if it will hold what was served"
            )
        return self


class Reads(Settings):
    """How hard a run may lean on the source, and where its reads run."""

    concurrency: int = Field(2, ge=1, le=64)
    timeout: Duration = Field("30 minutes", validate_default=True)
    dask: Secret | None = None


class Monitor(Settings):
    """One model to watch. Build it in Python, or read it with `Monitor.from_file`."""

    name: str = Field(min_length=1, max_length=100)
    kind: KindName = "binary"
    source: Secret
    store: Secret | None = None
    predictions: Predictions
    outcomes: Outcomes
    window: Cadence = "week"
    timezone: str = "UTC"
    reference: Reference | None = None
    until: date | None = None
    segments: Annotated[Names, Field(max_length=10)] = ()
    features: Annotated[Names, Field(max_length=50)] = ()
    decision_thresholds: Annotated[
        tuple[Annotated[Share, Field(gt=0, lt=1)], ...], OneOrMore, Field(max_length=20)
    ] = (0.05, 0.1, 0.2, 0.3)
    quality: Quality = Quality()
    drift: Drift = Drift()
    alerts: Annotated[tuple[Destination, ...], OneOrMore] = ()
    recalibration: RecalibrationPolicy = RecalibrationPolicy()
    reads: Reads = Reads()
    schedule: str = "0 6 * * *"
    report: Place | None = None
    folder: Path = Field(default_factory=Path.cwd)
    """Where relative paths start: the folder of the monitor's file."""

    @classmethod
    def from_file(cls, path: str | Path) -> "Monitor":
        """Read a monitor file, or raise an `InputError` that says what is wrong with it."""
        settings = read_settings(Path(path))
        # A link is not followed: pointing it at a new release must not move the store.
        folder = Path(path).absolute().parent / from_home(Path(str(settings.get("folder", ""))))
        try:
            return cls.model_validate({**settings, "folder": folder})
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}") from None

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The decision thresholds in order. They apply to risks only."""
        return tuple(sorted(set(self.decision_thresholds))) if self.kind == "binary" else ()

    @property
    def data_fingerprint(self) -> str:
        """Names the settings that shape tallies and metrics."""
        return self._fingerprint(_SHAPES_DATA)

    @property
    def fingerprint(self) -> str:
        """Names the settings that shape verdicts."""
        return self._fingerprint(_SHAPES_DATA | {"reference", "quality", "drift"})

    def _fingerprint(self, keys: set[str]) -> str:
        # Defaults are left out, so that a release that adds a setting keeps every history.
        settings = self.model_dump(
            mode="json", include=keys, exclude={"outcomes": {"delay"}}, exclude_defaults=True
        )
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable() or name != name.strip():
            raise ValueError("use printable characters on one line, with no space at either end")
        return name

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            zones = sorted(available_timezones())
            raise ValueError(f"unknown time zone {name!r}. {suggest(name, zones)}") from None
        return name

    @field_validator("schedule")
    @classmethod
    def _valid_cron(cls, schedule: str) -> str:
        try:
            CronSim(schedule, datetime(2000, 1, 1))
        except CronSimError as error:
            raise ValueError(
                f"{schedule!r} is not a cron schedule such as '0 6 * * *' ({error})"
            ) from None
        return schedule

    @model_validator(mode="after")
    def _ids_fit(self) -> Self:
        ids, outcome_ids = self.predictions.id, self.outcomes.id
        if self.outcomes.is_set and not ids:
            raise ValueError("predictions.id is required to join predictions to their outcomes")
        if outcome_ids and len(outcome_ids) != len(ids):
            raise ValueError("outcomes.id must name as many columns as predictions.id")
        for key, columns in (("segments", self.segments), ("features", self.features)):
            if len(set(columns)) < len(columns):
                raise ValueError(f"{key}: a column is listed twice")
            if len(ids) == 1 and ids[0].lower() in map(str.lower, columns):
                raise ValueError(f"{key}: {ids[0]!r} is the id, and ids are never stored")
        return self

    @model_validator(mode="after")
    def _reference_is_whole_windows(self) -> Self:
        if self.reference is None:
            return self
        for key, day in (("from", self.reference.start), ("before", self.reference.before)):
            window = window_of(day, self.window)
            if window.start != day:
                raise ValueError(
                    f"reference.{key}: {day} is in the middle of a {self.window}. "
                    f"Use {window.start} or {window.end}"
                )
        return self

    @model_validator(mode="after")
    def _settings_suit_kind(self) -> Self:
        metrics = KINDS[self.kind].metrics
        for name in self.drift.limits:
            if name not in metrics:
                raise ValueError(f"drift.limits: unknown metric {name!r}. {suggest(name, metrics)}")
        unsuited: dict[str, dict[str, object]] = {
            "binary": {"drift.tolerance.bias": self.drift.tolerance.bias},
            "regression": {
                "drift.tolerance.citl": self.drift.tolerance.citl,
                "predictions.scale": self.predictions.scale != "probability",
                "outcomes.event": self.outcomes.event,
                "outcomes.missing": self.outcomes.missing != "unknown",
                "outcomes.within": self.outcomes.within,
            },
        }
        for key, is_set in unsuited[self.kind].items():
            if is_set:
                raise ValueError(f"{key} does not apply to a {self.kind} model. Remove it")
        return self


_SHAPES_DATA = {
    "kind",
    "predictions",
    "outcomes",
    "window",
    "timezone",
    "segments",
    "features",
    "decision_thresholds",
}
