"""A monitor's settings as a whole, and the fingerprints that name them."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from prefect_calibration.config.conflicts import (
    check_challengers,
    check_count,
    check_ids,
    check_kind,
)
from prefect_calibration.config.exclusions import Exclusion
from prefect_calibration.config.file import explain, read_settings
from prefect_calibration.config.schedule import checked_schedule
from prefect_calibration.config.sections import (
    DateRange,
    Destination,
    Drift,
    Outcomes,
    Perfect,
    Predictions,
    Quality,
    Reads,
    RecalibrationPolicy,
)
from prefect_calibration.config.values import (
    BlockName,
    Names,
    OneOrMore,
    Place,
    Remark,
    Secret,
    Settings,
    Share,
    from_home,
)
from prefect_calibration.core.plain import digest
from prefect_calibration.core.readings import Extras
from prefect_calibration.core.series import ALL, Series, plain_text
from prefect_calibration.core.windows import Cadence, Window, window_of
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale
from prefect_calibration.stats.thresholds import DEFAULT_THRESHOLDS

_SHAPES_DATA = {"kind", "predictions", "outcomes", "window", "timezone"}


class Monitor(Settings):
    """One model to watch. Build it in Python, or read it with `Monitor.from_file`."""

    name: str = Field(min_length=1, max_length=100)
    kind: str = "binary"
    source: Secret
    store: Secret | None = None
    predictions: Predictions
    outcomes: Outcomes
    window: Cadence = "week"
    timezone: str = "UTC"
    reference: DateRange | Perfect | None = None
    until: date | None = None
    exclude: Annotated[tuple[Exclusion, ...], OneOrMore, Field(max_length=200)] = ()
    notes: dict[date, Remark] = Field(default_factory=dict, max_length=200)
    segments: Annotated[Names, Field(max_length=10)] = ()
    features: Annotated[Names, Field(max_length=50)] = ()
    decision_thresholds: Annotated[
        tuple[Annotated[Share, Field(ge=0, lt=1)], ...], OneOrMore, Field(max_length=20)
    ] = DEFAULT_THRESHOLDS
    quality: Quality = Quality()
    drift: Drift = Drift()
    alerts: Annotated[tuple[Destination, ...], OneOrMore] = ()
    recalibration: RecalibrationPolicy = RecalibrationPolicy()
    reads: Reads = Reads()
    schedule: Annotated[str, AfterValidator(checked_schedule)] = "0 6 * * *"
    report: Place | None = None
    report_url: str | None = Field(None, exclude=True)
    """Where people open the report. It may hold a token, so it is never dumped."""
    folder: Path = Field(default_factory=Path.cwd)
    """Where relative paths start: the folder of the monitor's file."""
    _file: Path | None = None

    @classmethod
    def from_file(cls, path: str | Path) -> "Monitor":
        """Read a monitor file, or raise an `InputError` that says what is wrong with it."""
        settings = read_settings(Path(path))
        # A link is not followed: pointing it at a new release must not move the store.
        folder = Path(path).absolute().parent / from_home(Path(str(settings.get("folder", ""))))
        try:
            monitor = cls.model_validate({**settings, "folder": folder})
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}") from None
        monitor._file = Path(path).absolute()
        return monitor

    @property
    def file(self) -> Path | None:
        """Where it was read from; None if it was built in Python."""
        return self._file

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def scale(self) -> Scale:
        return self.family.scales[self.predictions.scale]

    @property
    def extras(self) -> Extras:
        further = frozenset(whole.name for whole in self.further_scores)
        return Extras(
            frozenset(self.segments), frozenset(self.features), frozenset(self.thresholds), further
        )

    @property
    def further_scores(self) -> dict[Series, "Monitor"]:
        """The score columns beside that of `all`, each with the settings that read it alone."""
        if classes := self.predictions.classes:
            return {Series(target=label): self._scored_by(column) for label, column in classes}
        unversioned = self.predictions.model_copy(update={"version": None})
        uncut = self.model_copy(update={"predictions": unversioned, "segments": ()})
        return {
            Series(model=plain_text(column), is_challenger=True): uncut._scored_by(column)
            for column in self.predictions.challengers
        }

    def _scored_by(self, column: str) -> "Monitor":
        predictions = self.predictions.model_copy(update={"value": column, "challengers": ()})
        return self.model_copy(update={"predictions": predictions, "features": ()})

    @property
    def needs_prefect(self) -> bool:
        """Whether it names something that only a Prefect server has."""
        addresses = [self.source, self.store]
        addresses += [each.url or each.webhook for each in self.alerts]
        has_block = any(isinstance(address, BlockName) for address in addresses)
        return (
            has_block or bool(self.reads.dask) or any(d.block or d.deployment for d in self.alerts)
        )

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The decision thresholds in order. They apply to risks only."""
        return tuple(sorted(set(self.decision_thresholds))) if self.family.at_thresholds else ()

    @property
    def metrics(self) -> list[str]:
        """Those of each window: its panel's, and the PSI against the reference."""
        return [*self.family.metrics_at(self.thresholds), "psi"]

    def excludes_any_of(self, window: Window) -> bool:
        return any(each.touches(window) for each in self.exclude)

    @property
    def data_fingerprint(self) -> str:
        """Names the settings that shape the tallies of every series. `extras` only add to them."""
        return self._fingerprint(_SHAPES_DATA)

    @property
    def fingerprint(self) -> str:
        """Names the settings that shape verdicts."""
        return self._fingerprint(_SHAPES_DATA | {"reference", "quality", "drift", "exclude"})

    def _fingerprint(self, keys: set[str]) -> str:
        # Defaults are left out, so that a release that adds a setting keeps every history.
        settings = self.model_dump(
            mode="json",
            include=keys,
            exclude={
                "drift": {"early"},
                "predictions": {"delay", "challengers"},
                "outcomes": {"recorded", "delay"},
            },
            exclude_defaults=True,
            exclude_none=True,
        )
        settings = {key: value for key, value in settings.items() if value != {}}
        return digest(json.dumps(settings, sort_keys=True))

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable() or name != name.strip():
            raise ValueError("use printable characters on one line, with no space at either end")
        return name

    @field_validator("kind")
    @classmethod
    def _known_kind(cls, kind: str) -> str:
        if kind not in FAMILIES:
            raise ValueError(f"{kind!r} is unknown. {suggest(kind, FAMILIES)}")
        return kind

    @field_validator("reference", mode="before")
    @classmethod
    def _span_or_perfect(cls, given: object) -> object:
        if given is None or given in ("perfect", Perfect.PERFECT):
            return given
        if isinstance(given, str):
            raise ValueError(f"give from and before, or the word perfect, not {given!r}")
        return DateRange.model_validate(given)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            zones = sorted(available_timezones())
            raise ValueError(f"unknown time zone {name!r}. {suggest(name, zones)}") from None
        return name

    @field_validator("report_url")
    @classmethod
    def _plain_link(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s@/<>\[\]]+(/[^\s<>\[\]]*)?", url):
            raise ValueError(
                "give a link such as https://example.org/models/, with no user or password. "
                "Write a space as %20"
            )
        return url

    @model_validator(mode="after")
    def _alerts_name_segments(self) -> Self:
        columns = [column.lower() for column in self.segments]
        for number, destination in enumerate(self.alerts):
            for name in destination.segments:
                if name != ALL and not name.lower().startswith(tuple(f"{c}=" for c in columns)):
                    raise ValueError(
                        f"alerts.{number}.segments: {name!r} is neither 'all' nor COLUMN=VALUE "
                        f"for a column in segments. {suggest(name.split('=')[0], self.segments)}"
                    )
        return self

    @model_validator(mode="after")
    def _exclusions_name_segments(self) -> Self:
        for number, each in enumerate(self.exclude):
            if each.segment != ALL and not any(map(each.is_cut_by, self.segments)):
                raise ValueError(
                    f"exclude.{number}.segment: {each.segment!r} is not COLUMN=VALUE for a column "
                    f"in segments. {suggest(each.segment.split('=')[0], self.segments)}"
                )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        predictions, outcomes = self.predictions, self.outcomes
        check_ids(predictions, outcomes, self.segments, self.features)
        check_challengers(predictions, outcomes)
        check_count(predictions, outcomes)
        has_own = self.decision_thresholds not in (DEFAULT_THRESHOLDS, ())
        check_kind(self.family, predictions, outcomes, self.drift.tolerance, has_own)
        return self

    @model_validator(mode="after")
    def _reference_is_whole_windows(self) -> Self:
        if not self.reference:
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
    def _limits_name_metrics(self) -> Self:
        metrics = self.metrics
        for name in self.drift.limits:
            if name not in metrics:
                raise ValueError(f"drift.limits: unknown metric {name!r}. {suggest(name, metrics)}")
        return self
