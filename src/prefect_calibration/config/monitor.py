"""Defines a monitor's settings as a whole, and checks that they agree with each other."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from prefect_calibration.config.file import expand_variables, format_validation_error
from prefect_calibration.config.locations import (
    Document,
    absolute,
    is_block,
    merge,
    naming,
    read_documents,
    refuse_shared_report,
)
from prefect_calibration.config.sections import (
    DateRange,
    Destination,
    Drift,
    Exclusion,
    Outcomes,
    Perfect,
    Predictions,
    Privacy,
    Quality,
    Reads,
    RecalibrationPolicy,
    StoredReport,
    Tolerance,
    ValidationSet,
)
from prefect_calibration.config.values import (
    BLOCK_NAME,
    BlockName,
    ConnectArgument,
    Names,
    OneOrMore,
    PathText,
    Remark,
    Secret,
    Settings,
    Share,
    validate_schedule,
)
from prefect_calibration.core.serialization import short_hash, slug
from prefect_calibration.core.series import ALL, Series, printable_text
from prefect_calibration.core.window_data import ExtraColumns
from prefect_calibration.core.windows import Cadence, Window, add_duration, midnight, window_of
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.families.scales import Scale
from prefect_calibration.server.blocks import BlockPath, StorageBlock
from prefect_calibration.stats.discrimination import DEFAULT_THRESHOLDS, threshold_metric_name

_DATA_SETTINGS = {"kind", "predictions", "outcomes", "window", "timezone"}


def _check_ids(
    predictions: Predictions, outcomes: Outcomes, segments: Sequence[str], features: Sequence[str]
) -> None:
    """Raise an error if the id columns are missing, mismatched, or would end up in the store.

    A separate table of outcomes needs ids to join it to the predictions. A column that identifies a
    row or a person cannot be a segment column, a feature or the model version, because the store
    keeps the values of those. A segment column or feature also cannot be listed twice.
    """
    ids, person = predictions.id, predictions.person
    if outcomes.is_set and not ids:
        raise ValueError("predictions.id is required to join predictions to their outcomes")
    if outcomes.id and len(outcomes.id) != len(ids):
        raise ValueError("outcomes.id must name as many columns as predictions.id")
    stored = {"segments": segments, "features": features}
    stored["predictions.version"] = [predictions.version] if predictions.version else []
    for key, columns in stored.items():
        if len(set(columns)) < len(columns):
            raise ValueError(f"{key}: a column is listed twice")
        if len(ids) == 1 and ids[0].lower() in map(str.lower, columns):
            raise ValueError(f"{key}: {ids[0]!r} is the id, and ids are never stored")
        if len(person) == 1 and person[0].lower() in map(str.lower, columns):
            raise ValueError(f"{key}: {person[0]!r} names people, who are never stored")


def _check_challengers(predictions: Predictions, outcomes: Outcomes) -> None:
    """Raise an error if the setting `predictions.challengers` conflicts with the outcome settings.

    It must not list the outcome column. It also cannot be used with censored outcomes
    (`outcomes.followed_until`).
    """
    outcome, challengers = outcomes.value, map(str.lower, predictions.challengers)
    if outcome and not outcomes.is_set and outcome.lower() in challengers:
        raise ValueError(
            f"predictions.challengers: {outcome!r} is the outcome. List only columns of scores"
        )
    if predictions.challengers and outcomes.followed_until:
        raise ValueError(
            "predictions.challengers cannot be combined with outcomes.followed_until. Compare "
            "them with `measure --challenger --follow-up`, or give each a monitor of its own"
        )


def _check_count(predictions: Predictions, outcomes: Outcomes) -> None:
    """Raise an error if the setting `predictions.count` conflicts with another setting.

    With `count`, each row stands for several cases. So the settings that describe one case, such as
    `outcomes.time`, cannot be used, and `outcomes.value` must give the number of events.
    """
    if not predictions.count:
        return
    per_case_settings = {
        "predictions.person": predictions.person,
        "outcomes.event": outcomes.event,
        "outcomes.followed_until": outcomes.followed_until,
        "outcomes.time": outcomes.time,
    }
    if key := _first_set(per_case_settings):
        raise ValueError(
            f"predictions.count cannot be combined with {key}, which describes one case. "
            "Remove it, or use the rows before they are summed"
        )
    if not outcomes.value:
        raise ValueError("predictions.count needs outcomes.value, the number of events")


def _check_kind(
    family: Family,
    predictions: Predictions,
    outcomes: Outcomes,
    tolerance: Tolerance,
    has_own_thresholds: bool,
) -> None:
    """Raise an error if a setting does not apply to the monitor's kind of model."""
    if family.has_classes != bool(predictions.classes):
        raise ValueError(
            "predictions.value: give each class's column, as in {low: p_low, high: p_high}"
            if family.has_classes
            else f"predictions.value: a {family.name} model has one column. For a risk of each "
            "class, set kind: multiclass"
        )
    has_classes, is_binary = family.has_classes, family.has_events and not family.has_classes
    inapplicable = {
        "drift.tolerance.citl": tolerance.citl and family.intercept_metric != "citl",
        "drift.tolerance.bias": tolerance.bias and family.intercept_metric != "bias",
        "predictions.scale": predictions.scale not in family.scales,
        "predictions.exposure": predictions.exposure and not family.has_exposure,
        "predictions.version": predictions.version and has_classes,
        "predictions.challengers": predictions.challengers and has_classes,
        "predictions.weight": predictions.weight and has_classes,
        # An aggregated row of amounts does not say how much its cases vary.
        "predictions.count": predictions.count and not is_binary,
        "predictions.repeats: highest": predictions.repeats == "highest" and has_classes,
        "outcomes.event": outcomes.event and not is_binary,
        # A policy without a row has no claims, but a price without a row is not 0.
        "outcomes.missing": outcomes.missing != "unknown"
        and not (is_binary or family.has_exposure),
        "outcomes.followed_until": outcomes.followed_until and not is_binary,
        "outcomes.within": outcomes.within
        and not (is_binary or (outcomes.is_set and outcomes.missing == "no_event")),
        "outcomes.recurrent": outcomes.recurrent is not None and not is_binary,
        "decision_thresholds": has_own_thresholds and has_classes,
    }
    if key := _first_set(inapplicable):
        raise ValueError(f"{key} does not apply to a {family.name} model. Remove it")


def _first_set(settings: Mapping[str, object]) -> str | None:
    """Return the name of the first setting whose value is truthy, or None if there is none."""
    return next(filter(settings.get, settings), None)


def parse_reference(given: object) -> DateRange | ValidationSet | Perfect | None:
    """Convert the value of the `reference` setting to the class that describes it."""
    if given is None or isinstance(given, DateRange | ValidationSet | Perfect):
        return given
    if given == Perfect.PERFECT.value:
        return Perfect.PERFECT
    if not isinstance(given, Mapping):
        shown = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
        raise ValueError(
            "give from and before, a validation set such as {file: validation.csv}, or the word "
            f"perfect, not {shown}"
        )
    is_set = given.keys() & ValidationSet.model_fields and not given.keys() & {"from", "before"}
    return (ValidationSet if is_set else DateRange).model_validate(given)


class Monitor(Settings):
    """The settings for watching one model.

    The arguments are the keys of a monitor's YAML file. Give each section, such as `predictions`,
    as a dictionary. The manual's page on settings describes every key. Pass a monitor to the flows
    or to `Store`.

    Raises:
        pydantic.ValidationError: If a setting is unknown, missing or invalid. It is a subclass of
            `ValueError`.

    Examples:
        >>> Monitor(
        ...     name="readmission",
        ...     source="${WAREHOUSE_URL}",
        ...     predictions={"table": "ml.predictions", "time": "scored_at", "value": "risk"},
        ...     outcomes={"value": "readmitted", "delay": "30 days"},
        ... )
        <Monitor 'readmission': binary, by week>
    """

    name: str = Field(min_length=1, max_length=100)
    owner: Annotated[Remark, Field(max_length=100)] | None = None
    kind: str = "binary"
    source: Secret
    connect_args: dict[str, ConnectArgument] = Field(default_factory=dict, exclude=True, repr=False)
    """The arguments for the source's driver. They may hold secrets, so dumps omit them."""
    store: Secret | None = None
    predictions: Predictions
    outcomes: Outcomes
    window: Cadence = "week"
    timezone: str = "UTC"
    reference: DateRange | ValidationSet | Perfect | None = None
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
    privacy: Privacy = Privacy()
    reads: Reads = Reads()
    schedule: Annotated[str, AfterValidator(validate_schedule)] = "0 6 * * *"
    report: StoredReport | PathText | None = None
    report_url: str | None = Field(None, exclude=True)
    """The address at which people open the report. It may hold a token, so dumps omit it."""
    folder: Path = Field(default_factory=Path.cwd)
    """The folder in which relative paths start. By default, it is that of the monitor file."""
    _file: Path | None = None
    _folders: dict[str, Path] = PrivateAttr(default_factory=dict)

    def __repr__(self) -> str:
        # Pydantic's own repr would print every setting, including a password in a URL.
        return f"<Monitor {self.name!r}: {self.kind}, by {self.window}>"

    __str__ = __repr__

    @classmethod
    def from_file(cls, path: str | Path) -> "Monitor":
        """Read a monitor from its YAML file, or from a Prefect block.

        Args:
            path: The monitor's YAML file, or `calibration-monitor/NAME` for a block. A relative
                path in the settings starts in the folder of the file that contains it.

        Returns:
            The validated monitor.

        Raises:
            InputError: If the file cannot be read, or a setting is unknown, missing or invalid.

        Examples:
            >>> Monitor.from_file("monitor.yml").segments
            ('hospital',)
        """
        return cls.from_documents(read_documents(Path(path)))

    @classmethod
    def from_documents(cls, chain: list[Document]) -> "Monitor":
        """Build a monitor from its own document, followed by those that it extends."""
        location, *bases = (each.location for each in chain)
        extends = f" (which extends {' and '.join(map(str, bases))})" if bases else ""
        with naming(f"{location}{extends}"):
            refuse_shared_report(chain)
            settings = merge(chain)
            try:
                monitor = cls.model_validate(expand_variables(settings.values))
            except ValidationError as error:
                raise InputError(format_validation_error(error)) from None
        monitor._file, monitor._folders = absolute(location), settings.folders
        return monitor

    @property
    def file(self) -> Path | None:
        """The file or block that the monitor was read from, or None if it was built in Python."""
        return self._file

    def folder_of(self, setting: str) -> Path:
        """Return the folder in which a relative path in a setting, such as `store`, starts.

        It differs from `folder` if the setting is inherited from a file in another folder.
        """
        return self._folders.get(setting, self.folder)

    @property
    def report_path(self) -> Path | BlockPath | None:
        """The file to which each run writes the report, or None if `report` is not set."""
        if isinstance(self.report, StoredReport):
            path = PurePosixPath(self.report.path or f"{slug(self.name)}.html")
            return BlockPath(StorageBlock(self.report.block), path)
        return self.report and self.folder_of("report") / self.report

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
    def validation_set(self) -> ValidationSet | None:
        """The `reference` setting if it names a validation set, and otherwise None."""
        return self.reference if isinstance(self.reference, ValidationSet) else None

    @property
    def sums_outcomes(self) -> bool:
        """Whether a prediction's outcome is the sum of its outcome rows, such as its claims."""
        return self.family.has_exposure and self.outcomes.missing == "no_event"

    @property
    def extra_columns(self) -> ExtraColumns:
        """The optional columns that a run reads, with the decision thresholds.

        They are the segment columns, the features, the groups of `recalibration.by`, and the scores
        of any classes or challengers.
        """
        further = frozenset(whole.name for whole in self.additional_scores)
        return ExtraColumns(
            frozenset(self.segments),
            frozenset([*self.features, *(f"groups of {name}" for name in self.recalibration.by)]),
            frozenset(self.thresholds),
            further,
            self.outcomes.report_time,
        )

    @property
    def additional_scores(self) -> dict[Series, "Monitor"]:
        """A copy of this monitor for each class of a multiclass model, or for each challenger.

        Each class or challenger has its own column of scores, and its copy reads that column as its
        only score. The copies are keyed by the series of the class or challenger.
        """
        if classes := self.predictions.classes:
            return {
                Series(target=label): self._with_score_column(column) for label, column in classes
            }
        unversioned = self.predictions.model_copy(update={"version": None})
        unsegmented = self.model_copy(update={"predictions": unversioned, "segments": ()})
        return {
            Series(
                model=printable_text(column), is_challenger=True
            ): unsegmented._with_score_column(column)
            for column in self.predictions.challengers
        }

    def _with_score_column(self, column: str) -> "Monitor":
        predictions = self.predictions.model_copy(update={"value": column, "challengers": ()})
        return self.model_copy(update={"predictions": predictions, "features": ()})

    @property
    def needs_prefect(self) -> bool:
        """Whether the settings use a Prefect block, a deployment or Dask, and so need Prefect."""
        addresses: list[object] = [self.source, self.store, self.report]
        addresses += [each.url or each.webhook for each in self.alerts]
        has_block = any(isinstance(address, BlockName) for address in addresses)
        has_block |= bool(self.file and is_block(self.file))
        return (
            has_block or bool(self.reads.dask) or any(d.block or d.deployment for d in self.alerts)
        )

    @property
    def store_setting(self) -> str:
        """The `store` setting as it is written, without any password, or "" if it is not set.

        It tells stores apart even while they cannot be reached.
        """
        if isinstance(self.store, BlockName):
            return self.store.block
        return re.sub(r":[^:/]*@|\?.*", "", self.store.get_secret_value()) if self.store else ""

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The decision thresholds in ascending order. Only a binary model has any."""
        return tuple(sorted(set(self.decision_thresholds))) if self.family.threshold_metrics else ()

    @property
    def chosen_thresholds(self) -> tuple[float, ...]:
        """The thresholds at which the user is known to act, which reports and alerts describe.

        A default threshold counts only if `drift.limits` bounds a metric at it.
        """
        if "decision_thresholds" in self.model_fields_set:
            return self.thresholds
        return tuple(
            threshold
            for threshold in self.thresholds
            if self.drift.limits.keys()
            & {threshold_metric_name(each, threshold) for each in self.family.threshold_metrics}
        )

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that the monitor computes for each window."""
        return [*self.family.metric_names(self.thresholds), "psi"]

    def excludes_any_of(self, window: Window) -> bool:
        """Return whether an exclusion, for any segment, overlaps the window."""
        return any(each.overlaps(window) for each in self.exclude)

    @property
    def data_fingerprint(self) -> str:
        """A hash of the settings that decide how rows become tallies.

        Segments, features and thresholds are not part of it, because changing them leaves the
        stored tallies valid.
        """
        return self._fingerprint(_DATA_SETTINGS)

    @property
    def fingerprint(self) -> str:
        """A hash of the settings that affect verdicts."""
        return self._fingerprint(_DATA_SETTINGS | {"reference", "quality", "drift", "exclude"})

    def _fingerprint(self, keys: set[str]) -> str:
        # Defaults are left out, so that a release that adds a setting keeps every history.
        settings = self.model_dump(
            mode="json",
            include=keys,
            exclude={
                "drift": {"early"},
                "predictions": {"delay", "challengers"},
                "outcomes": {
                    "recorded",
                    "delay",
                    *([] if self.outcomes.recurrent else ["recurrent"]),
                },
            },
            exclude_defaults=True,
            exclude_none=True,
        )
        settings = {key: value for key, value in settings.items() if value != {}}
        if "reference" in settings and self.validation_set is not None:
            # A set is identified by its contents, so moving or replacing it keeps the history.
            settings["reference"] = "validation set"
        return short_hash(json.dumps(settings, sort_keys=True))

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
    def _parse_reference(cls, given: object) -> object:
        return parse_reference(given)

    @field_validator("report", mode="before")
    @classmethod
    def _parse_report(cls, given: object, info: ValidationInfo) -> object:
        if isinstance(given, str) and given.endswith(("/", "\\")):
            return f"{given}{slug(info.data.get('name', ''))}.html"
        # A report's file ends in .html, so it cannot be mistaken for the name of a block.
        if isinstance(given, str) and re.fullmatch(BLOCK_NAME, given):
            return StoredReport(block=given)
        return StoredReport.model_validate(given) if isinstance(given, Mapping) else given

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
    def _recalibration_suits_model(self) -> Self:
        one_score_only = {
            "recalibration.by": self.recalibration.by,
            "drift.direction": self.drift.direction,
        }
        if self.family.has_classes and (key := _first_set(one_score_only)):
            raise ValueError(f"{key} does not apply to a {self.kind} model. Remove it")
        listed = (*self.segments, *self.features)
        for name in self.recalibration.by:
            if name not in listed:
                raise ValueError(
                    f"recalibration.by: list {name!r} under segments or features too. "
                    f"{suggest(name, listed) if listed else ''}".rstrip()
                )
        return self

    @model_validator(mode="after")
    def _exclusions_name_segments(self) -> Self:
        for number, each in enumerate(self.exclude):
            if each.segment != ALL and not any(map(each.is_segment_of, self.segments)):
                raise ValueError(
                    f"exclude.{number}.segment: {each.segment!r} is not COLUMN=VALUE for a column "
                    f"in segments. {suggest(each.segment.split('=')[0], self.segments)}"
                )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        predictions, outcomes = self.predictions, self.outcomes
        _check_ids(predictions, outcomes, self.segments, self.features)
        _check_challengers(predictions, outcomes)
        _check_count(predictions, outcomes)
        has_own_thresholds = self.decision_thresholds not in (DEFAULT_THRESHOLDS, ())
        _check_kind(self.family, predictions, outcomes, self.drift.tolerance, has_own_thresholds)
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
    def _validation_set_suits_model(self) -> Self:
        if (given := self.validation_set) is None:
            return self
        if not (given.outcome or self.outcomes.value):
            raise ValueError("reference.outcome is required: the validation set's outcome column")
        labels = [label for label, _ in self.predictions.classes]
        by_class = given.prediction if isinstance(given.prediction, dict) else {}
        if given.prediction and {*map(printable_text, by_class)} != {*labels}:
            wanted = f"a column for each of {', '.join(labels)}" if labels else "one column"
            raise ValueError(f"reference.prediction: give {wanted}")
        if given.scale and given.scale not in self.family.scales:
            raise ValueError(f"reference.scale does not apply to a {self.kind} model. Remove it")
        return self

    @model_validator(mode="after")
    def _limits_name_metrics(self) -> Self:
        metrics = self.metrics
        for name in self.drift.limits:
            if name not in metrics:
                raise ValueError(f"drift.limits: unknown metric {name!r}. {suggest(name, metrics)}")
        return self


def effective_now(monitor: Monitor, as_of: date | None = None) -> datetime:
    """Return the time that a run treats as the present.

    This is the start of the day `as_of` in the monitor's time zone. It is the real present if
    `as_of` is None or lies in the future.
    """
    now = datetime.now(UTC)
    return min(midnight(as_of, monitor.zone), now) if as_of else now


def mature_before(monitor: Monitor, moment: datetime | None = None) -> date:
    """Return the end of the latest window that can be judged at the time `moment`.

    A window can be judged if it is mature, and does not end after the date in the setting `until`.
    """
    now = (moment or effective_now(monitor)).astimezone(monitor.zone)
    day = add_duration(now, monitor.outcomes.delay, -1).date()
    return window_of(min(day, monitor.until or day), monitor.window).start
