"""A monitor's settings as a whole, and the fingerprints that name them."""

import hashlib
import json
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from prefect_calibration.config.exclusions import Exclusion
from prefect_calibration.config.file import explain, read_settings
from prefect_calibration.config.schedule import checked_schedule
from prefect_calibration.config.sections import (
    Destination,
    Drift,
    Outcomes,
    Perfect,
    Predictions,
    Quality,
    Reads,
    RecalibrationPolicy,
    Reference,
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
from prefect_calibration.core.errors import InputError, suggest
from prefect_calibration.core.readings import Extras
from prefect_calibration.core.series import ALL, Series, plain_text
from prefect_calibration.core.windows import Cadence, Window, window_of
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale

_SHAPES_DATA = {
    "kind",
    "predictions",
    "outcomes",
    "window",
    "timezone",
}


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
    reference: Reference | Perfect | None = None
    until: date | None = None
    exclude: Annotated[tuple[Exclusion, ...], OneOrMore, Field(max_length=200)] = ()
    notes: dict[date, Remark] = Field(default_factory=dict, max_length=200)
    segments: Annotated[Names, Field(max_length=10)] = ()
    features: Annotated[Names, Field(max_length=50)] = ()
    decision_thresholds: Annotated[
        tuple[Annotated[Share, Field(ge=0, lt=1)], ...], OneOrMore, Field(max_length=20)
    ] = (0.05, 0.1, 0.2, 0.3)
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

    def _scored_by(self, column: str, **changes: object) -> "Monitor":
        predictions = self.predictions.model_copy(update={"value": column, "challengers": ()})
        return self.model_copy(update={"predictions": predictions, "features": (), **changes})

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

    def _of_one_risk(self) -> dict[str, object]:
        """The settings that a model with classes cannot take, and whether each is set."""
        keys = {
            "predictions": ("version", "challengers", "weight", "count"),
            "outcomes": ("event", "within", "followed_until", "competing"),
        }
        usual = type(self).model_fields["decision_thresholds"].default
        return {
            **{f"{at}.{key}": getattr(getattr(self, at), key) for at in keys for key in keys[at]},
            "predictions.repeats: highest": self.predictions.repeats == "highest",
            "outcomes.missing": self.outcomes.missing != "unknown",
            "decision_thresholds": self.decision_thresholds not in (usual, ()),
        }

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
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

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
        return Reference.model_validate(given)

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
    def _ids_fit(self) -> Self:
        ids, outcome_ids = self.predictions.id, self.outcomes.id
        if self.outcomes.is_set and not ids:
            raise ValueError("predictions.id is required to join predictions to their outcomes")
        if outcome_ids and len(outcome_ids) != len(ids):
            raise ValueError("outcomes.id must name as many columns as predictions.id")
        named = {"segments": self.segments, "features": self.features}
        named["predictions.version"] = tuple(filter(None, [self.predictions.version]))
        for key, columns in named.items():
            if len(set(columns)) < len(columns):
                raise ValueError(f"{key}: a column is listed twice")
            if len(ids) == 1 and ids[0].lower() in map(str.lower, columns):
                raise ValueError(f"{key}: {ids[0]!r} is the id, and ids are never stored")
            person = self.predictions.person
            if len(person) == 1 and person[0].lower() in map(str.lower, columns):
                raise ValueError(f"{key}: {person[0]!r} names people, who are never stored")
        return self

    @model_validator(mode="after")
    def _no_challenger_is_the_outcome(self) -> Self:
        outcome, rivals = self.outcomes.value, map(str.lower, self.predictions.challengers)
        if outcome and not self.outcomes.is_set and outcome.lower() in rivals:
            raise ValueError(
                f"predictions.challengers: {outcome!r} is the outcome. List only columns of scores"
            )
        return self

    @model_validator(mode="after")
    def _counted_rows_are_sums(self) -> Self:
        of_one_case = {
            "predictions.person": self.predictions.person,
            "outcomes.event": self.outcomes.event,
            "outcomes.followed_until": self.outcomes.followed_until,
            "outcomes.time": self.outcomes.time,
        }
        for key in filter(of_one_case.get, of_one_case) if self.predictions.count else ():
            raise ValueError(
                f"predictions.count cannot be combined with {key}, which describes one case. "
                "Remove it, or use the rows before they are summed"
            )
        if self.predictions.count and not self.outcomes.value:
            raise ValueError("predictions.count needs outcomes.value, the number of events")
        return self

    @model_validator(mode="after")
    def _challengers_can_be_paired(self) -> Self:
        if self.predictions.challengers and self.outcomes.followed_until:
            raise ValueError(
                "predictions.challengers cannot be combined with outcomes.followed_until. Compare "
                "them with `measure --challenger --follow-up`, or give each a monitor of its own"
            )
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
    def _settings_suit_kind(self) -> Self:
        family, tolerance = self.family, self.drift.tolerance
        metrics = self.metrics
        for name in self.drift.limits:
            if name not in metrics:
                raise ValueError(f"drift.limits: unknown metric {name!r}. {suggest(name, metrics)}")
        unsuited: dict[str, object] = {
            f"drift.tolerance.{name}": getattr(tolerance, name)
            for name in {"citl", "bias"} - {family.level}
        }
        unsuited["predictions.scale"] = self.predictions.scale not in family.scales
        if not family.has_exposure:
            unsuited["predictions.exposure"] = self.predictions.exposure
        if not family.has_events:
            # A sum of amounts has lost the spread of its rows.
            unsuited["predictions.count"] = self.predictions.count
            unsuited["outcomes.event"] = self.outcomes.event
            # A policy without a row has no claims, but a price without a row is not 0.
            unsuited["outcomes.missing"] = (
                self.outcomes.missing != "unknown" and not family.has_exposure
            )
            unsuited["outcomes.followed_until"] = self.outcomes.followed_until
            unsuited["outcomes.within"] = self.outcomes.within
        if family.has_classes != bool(self.predictions.classes):
            raise ValueError(
                "predictions.value: give each class's column, as in {low: p_low, high: p_high}"
                if family.has_classes
                else f"predictions.value: a {self.kind} model has one column. For a risk of each "
                "class, set kind: multiclass"
            )
        if family.has_classes:
            unsuited |= self._of_one_risk()
        for key, is_set in unsuited.items():
            if is_set:
                raise ValueError(f"{key} does not apply to a {self.kind} model. Remove it")
        return self
