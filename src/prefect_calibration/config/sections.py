"""Defines the sections of a monitor's settings, and works out the effect of exclusions."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_serializer, model_validator

from prefect_calibration.config.values import (
    BLOCK_NAME,
    BlockName,
    Duration,
    Label,
    Names,
    OneOrMore,
    PathText,
    Remark,
    Secret,
    SegmentName,
    Settings,
    Share,
    label_text,
)
from prefect_calibration.core.evidence import Bound
from prefect_calibration.core.row_states import MAX_BAD_ROWS
from prefect_calibration.core.serialization import short_hash
from prefect_calibration.core.series import ALL, MIN_GROUP_SIZE, Series, printable_text
from prefect_calibration.core.small_groups import using_min_group
from prefect_calibration.core.windows import Window
from prefect_calibration.stats.classes import class_names_problem

When = Literal[
    "drift",
    "miscalibrated",
    "no_data",
    "bad_data",
    "shift",
    "early",
    "closed",
    "ready",
    "version",
    "challenger",
    "failed",
]
"""The types of finding that a destination can list in its `when` setting."""
Positive = Annotated[float, Field(gt=0)]


class TableOrQuery(Settings):
    """A table in the source, or an SQL query that takes the place of one.

    Attributes:
        table: The name of a table, view or file, or a pattern that matches several files.
        query: A `SELECT` statement to use instead of `table`.
    """

    table: str | None = None
    query: str | None = None

    @property
    def is_set(self) -> bool:
        """Whether a table or a query is given."""
        return bool(self.table or self.query)

    @field_serializer("query", when_used="json-unless-none")
    def _hash_query(self, query: str) -> str:
        # Prefect stores a flow's parameters unencrypted, and a query may contain a password.
        return "sha256:" + short_hash(" ".join(query.split()), 64)

    @model_validator(mode="after")
    def _check_table_or_query(self) -> Self:
        if self.table and self.query:
            raise ValueError("give either table or query, not both")
        return self


class Relation(TableOrQuery):
    """The settings that the sections `predictions` and `outcomes` have in common.

    Attributes:
        id: The column or columns that join predictions to outcomes and identify repeated scores.
        time_format: How this section's time columns are written in a file, as a `strptime` format
            such as `%d/%m/%Y`. It is needed only if the dates could be read in several ways.
    """

    id: Names = ()
    time_format: Annotated[str, Field(pattern="%[yY]")] | None = None


class Predictions(Relation):
    """Where the model's predictions are, and what their columns mean.

    Attributes:
        time: The column that says when each prediction was made, which decides its window.
        value: The column of scores. For a multiclass model, give each class's label and column.
        scale: How the scores are written: as a `probability`, a `percent` or a `logit`.
        repeats: Which scores to use if an id is scored more than once.
        person: The column or columns that identify people who are scored repeatedly.
        treated: The column that marks people who got a treatment that may change their outcome.
            Their rows are left out.
        delay: How long a day's predictions take to be loaded into the source. If it is unset, the
            monitor estimates it.
        version: The column that names the model version.
        challengers: The columns that hold other models' scores for the same rows.
        weight: The column of sampling weights.
        count: The column that says how many cases a row stands for, if rows are aggregated.
        exposure: For a rate model, the column that says how much each row was at risk, such as the
            years for which a policy ran.
    """

    time: str
    value: str
    classes: tuple[tuple[str, str], ...] = ()
    """The label and score column of each class, for a multiclass model.

    They are taken from the mapping that the user gives as `value`. The field `value` then holds the
    first class's column.
    """
    scale: Literal["probability", "percent", "logit"] = "probability"
    repeats: Literal["first", "last", "highest", "all"] | None = None
    person: Names = ()
    treated: str | None = None
    delay: Duration | None = None
    version: str | None = None
    challengers: Annotated[Names, Field(max_length=10)] = ()
    weight: str | None = None
    count: str | None = None
    exposure: str | None = None

    @property
    def size_columns(self) -> dict[str, str]:
        """The column names in the settings `weight`, `count` and `exposure`, keyed by setting.

        A setting that is unset is left out.
        """
        return self.model_dump(include={"weight", "count", "exposure"}, exclude_none=True)

    @property
    def person_columns(self) -> tuple[str, ...]:
        """The columns that identify a person who can have several rows.

        They come from the setting `person`. If that is unset but every score of a repeated id is
        kept (`repeats: all`), they are the id columns. Otherwise there are none, and every row is
        treated as a different person.
        """
        return self.person or (self.id if self.repeats == "all" else ())

    @model_validator(mode="before")
    @classmethod
    def _unpack_class_columns(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(by_class := data.get("value"), dict)):
            return data
        labels = [str(label_text(label)) for label in by_class]
        if problem := class_names_problem(labels):
            raise ValueError(f"value: {problem}")
        if len({str(column).lower() for column in by_class.values()}) < len(labels):
            raise ValueError("value: two classes have the same column")
        classes = list(zip(map(printable_text, labels), by_class.values(), strict=True))
        return {**data, "value": classes[0][1], "classes": classes}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.classes and self.value not in dict(self.classes).values():
            raise ValueError("list the classes under value, as in {low: p_low, high: p_high}")
        if self.repeats not in (None, "all") and not self.id:
            raise ValueError("repeats needs id, the column by which rows repeat")
        if len({name.lower() for name in self.challengers}) < len(self.challengers):
            raise ValueError("challengers: a column is listed twice")
        if str(self.value).lower() in map(str.lower, self.challengers):
            raise ValueError(f"challengers: {self.value!r} is the score itself. List only others")
        return self


class Outcomes(Relation):
    """Where the outcomes are, what their columns mean, and when they are complete.

    Leave out `table` and `query` if the outcome is a column of the predictions table.

    Attributes:
        value: The column of outcomes. A table that lists only events does not need one.
        event: The label of the event, if outcomes are not 0/1, true/false or yes/no.
        delay: How long after the end of a window its outcomes are complete.
        missing: What a prediction without an outcome means. Use `no_event` if only events are
            recorded.
        time: The column that says when the outcome happened.
        within: The horizon. An event counts only if it happens within this time of its prediction.
        recorded: The column that says when the outcome's row first appeared in the source.
        followed_until: The column that holds the date of last contact, for censoring.
        competing: The outcome values that stand for competing events, which prevent the event from
            happening later. An example is death before a readmission.
        recurrent: Whether an id can have the event again, as an account that recovers from a
            default can. If it cannot, the scores made after its first event are left out.
    """

    value: str | None = None
    event: Label | None = None
    delay: Duration
    missing: Literal["unknown", "no_event"] = "unknown"
    time: str | None = None
    within: Duration | None = None
    recorded: str | None = None
    followed_until: str | None = None
    competing: Annotated[tuple[Label, ...], OneOrMore] = ()
    recurrent: bool | None = None

    @property
    def time_columns(self) -> list[str]:
        """The columns from which to tell when an outcome arrived in the source, best first.

        The best is `outcomes.recorded`, the time of arrival itself. The next is `outcomes.time`,
        the time at which the outcome happened. Either is left out if it is not set.
        """
        return [*filter(None, (self.recorded, self.time))]

    @property
    def report_time(self) -> str | None:
        """The column from which to learn how late events are reported, or None if there is none.

        It is needed only with `missing: no_event`, where an unreported event counts as a non-event.
        """
        return self.recorded if self.missing == "no_event" else None

    @model_validator(mode="before")
    @classmethod
    def _default_time_to_follow_up_end(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("followed_until") and not data.get("time"):
            return {**data, "time": data["followed_until"]}
        return data

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.value and not (self.is_set and self.missing == "no_event"):
            raise ValueError(
                "value is required: the column that holds the outcome. You can leave it out only "
                "if the table lists just the events, with missing: no_event"
            )
        if self.followed_until and self.within is None:
            raise ValueError("followed_until needs within, the horizon by which the risks apply")
        if self.competing and not (self.followed_until and self.value):
            raise ValueError(
                "competing needs value and followed_until. Where nobody is lost to follow-up, a "
                "competing event is simply no event: make it one in a query"
            )
        if (self.event or "1").lower() in map(str.lower, self.competing):
            raise ValueError(f"competing lists {self.event or '1'!r}, which is the event")
        if self.recurrent and not (self.is_set and self.time and self.within):
            raise ValueError(
                "recurrent needs a table or query with a row for each event, the column that says "
                "when the event happened (time), and the horizon (within)"
            )
        if self.within is not None and not self.time:
            raise ValueError("within needs time, the column that says when the event happened")
        if self.within is not None and self.within > self.delay:
            raise ValueError(
                "delay is shorter than within, so windows would be judged before all their "
                "events can have happened. Make delay at least as long"
            )
        return self


class DateRange(Settings):
    """The days starting on the date `from`, up to but not including the date `before`."""

    start: date = Field(alias="from")
    before: date

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.start >= self.before:
            raise ValueError(f"from ({self.start}) must be earlier than before ({self.before})")
        return self


class ValidationSet(TableOrQuery):
    """A reference that consists of scores and outcomes from before the model went live.

    Give exactly one of `file`, `table` and `query`. The columns have the same names as in the
    monitor's other settings. The value is falsy, like None, so `if monitor.reference` is true only
    for a range of dates.

    Attributes:
        file: A CSV or Parquet file, which need not be part of the source.
        prediction: The column of scores, if it is not named as in `predictions.value`. For a
            multiclass model, give each class's label and column.
        outcome: The column of outcomes, if it is not named as in `outcomes.value`.
        event: The label of the event, if it differs from `outcomes.event`.
        scale: How the scores are written, if that differs from `predictions.scale`.
    """

    file: PathText | None = None
    prediction: str | dict[Label, str] | None = None
    outcome: str | None = None
    event: Label | None = None
    scale: Literal["probability", "percent", "logit"] | None = None

    def __bool__(self) -> Literal[False]:
        return False

    @property
    def name(self) -> str:
        """The name by which reports refer to the set. It reveals no folder and no query."""
        return self.file.name if self.file else self.table or "from a query"

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if self.is_set == bool(self.file):
            raise ValueError("give exactly one of file, table and query")
        return self


class Perfect(Enum):
    """The value of the setting `reference: perfect`.

    With it, the model is compared with perfect calibration instead of with a reference period. The
    value is falsy, like None, so `if monitor.reference` is true only for a range of dates.
    """

    PERFECT = "perfect"

    def __bool__(self) -> Literal[False]:
        return False


PERFECT = Perfect.PERFECT


class Quality(Settings):
    """The quality checks that a window must pass before it is judged.

    Attributes:
        max_bad_rows: The largest allowed share of bad rows.
        max_missing_outcomes: The largest allowed share of missing outcomes.
        min_volume: The smallest allowed number of rows, as a share of the usual number.
        suite: The file of your own Great Expectations suite.
    """

    max_bad_rows: Share = MAX_BAD_ROWS
    max_missing_outcomes: Share = 0.1
    min_volume: Share = 0.25
    suite: Path | None = None


class Tolerance(Settings):
    """The smallest changes in calibration that matter.

    A tolerance that you leave unset takes the default for the kind of model.

    Attributes:
        citl: The tolerance of the calibration intercept.
        bias: The tolerance of the mean error, which replaces `citl` for a regression.
        slope: The tolerance of the calibration slope.
        shape: The tolerance of a bend in the calibration curve. A bend is measured as the root mean
            square of the curve's departure from a straight line.
    """

    citl: Positive | None = None
    bias: Positive | None = None
    slope: Positive | None = None
    shape: Positive | None = None


class Limit(Settings):
    """The bounds that one metric must stay within, in every window.

    Attributes:
        min, max: The lowest and highest allowed values.
        max_drop, max_rise: The largest allowed fall and rise from the value in the reference.
    """

    min: float | None = None
    max: float | None = None
    max_drop: Positive | None = None
    max_rise: Positive | None = None

    def crossed_by(self, value: float, reference: float | None) -> tuple[Bound, float] | None:
        """Return the first bound that a metric's value breaks, such as `("min", 0.7)`, or None.

        Args:
            reference: The metric's value in the reference. If it is None, `max_drop` and `max_rise`
                are not checked.
        """
        if self.min is not None and value < self.min:
            return "min", self.min
        if self.max is not None and value > self.max:
            return "max", self.max
        change = 0.0 if reference is None else value - reference
        if self.max_drop is not None and -change > self.max_drop * (1 + 1e-12):
            return "max_drop", self.max_drop
        if self.max_rise is not None and change > self.max_rise * (1 + 1e-12):
            return "max_rise", self.max_rise
        return None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("give at least one of min, max, max_drop and max_rise")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class Drift(Settings):
    """The settings that decide what counts as drift.

    Attributes:
        tolerance: The smallest changes in calibration that matter.
        false_alarms_per_year: The accepted probability of any false incident in a year.
        limits: Fixed bounds on metrics, by metric name. Crossing one opens an incident at once.
        early: Whether to give early warnings.
        direction: The only direction of error that opens incidents or leads to a recalibration. By
            default, both do.
    """

    tolerance: Tolerance = Tolerance()
    false_alarms_per_year: Annotated[Share, Field(gt=0, lt=1)] = 0.05
    limits: dict[str, Limit] = Field(default_factory=dict)
    early: bool = True
    direction: Literal["understated", "overstated"] | None = None

    @property
    def sign(self) -> int:
        """1 if only understatement matters, -1 if only overstatement does, and 0 if both do."""
        return {"understated": 1, "overstated": -1, None: 0}[self.direction]


class Destination(Settings):
    """A place to which alerts are sent, with optional filters on what it receives.

    Give exactly one of `url`, `webhook`, `block` and `deployment`.

    Attributes:
        url: The Apprise URL of a service such as Slack or e-mail.
        webhook: A URL to which each alert is posted as JSON.
        block: A Prefect block that sends the alert, as `type-slug/name`.
        deployment: A Prefect deployment to start, as `flow/name`.
        when: The types of finding to send. By default, a deployment gets only `drift` and
            `miscalibrated`, and any other destination gets every type.
        segments: The segments whose findings to send. By default, all are sent.
    """

    url: Secret | None = None
    webhook: Secret | None = None
    block: str | None = None
    deployment: str | None = None
    when: Annotated[tuple[When, ...], OneOrMore] = ()
    segments: Annotated[tuple[SegmentName, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if len(self.model_dump(exclude_none=True, exclude={"when", "segments"})) != 1:
            raise ValueError("give exactly one of url, webhook, block and deployment")
        if self.block is not None and not re.fullmatch(BLOCK_NAME, self.block):
            raise ValueError("name the block by its type and name, as in slack-webhook/on-call")
        if self.deployment is not None and not re.fullmatch(r"[^/]+/[^/]+", self.deployment):
            raise ValueError("name the deployment by its flow and name, as in retrain/prod")
        return self


class RecalibrationPolicy(Settings):
    """How recalibrations are proposed and approved.

    Attributes:
        propose: Whether a candidate is fitted automatically when an incident opens (`auto`), or
            only when a person asks for one (`manual`).
        approval: Whether a recalibration that passes its trial goes live by itself (`auto`), or
            waits for a person.
        logged: Whether the predictions table holds `raw` or `corrected` scores while a
            recalibration is live.
        by: The segment columns and features for whose values a recalibration may add offsets.
    """

    propose: Literal["auto", "manual"] = "auto"
    approval: Literal["manual", "auto"] = "manual"
    logged: Literal["raw", "corrected"] | None = None
    by: Annotated[Names, Field(max_length=3)] = ()

    @model_validator(mode="after")
    def _require_logged(self) -> Self:
        if self.approval == "auto" and not self.logged:
            raise ValueError(
                "approval: auto needs logged. Set it to raw if the table will go on holding the "
                "model's own scores, or to corrected if it will hold the scores that were served"
            )
        return self


class StoredReport(BlockName):
    """A report that is kept in a Prefect storage block, such as an S3 bucket.

    Attributes:
        path: The report's path within the block. By default, it is named after the monitor.
    """

    path: str | None = None


class Privacy(Settings):
    """What reports, alerts and artifacts may reveal about small groups of people.

    Attributes:
        min_group: The smallest number of people whose figures are shown. 0 shows everything.
    """

    min_group: int = Field(MIN_GROUP_SIZE, ge=0, le=1000)

    def applied(self) -> AbstractContextManager[None]:
        """Return a context in which every output follows this setting."""
        return using_min_group(self.min_group)


class Reads(Settings):
    """The settings for how a run queries the source.

    Attributes:
        concurrency: The largest number of queries that are sent at once.
        timeout: The longest time that one query may take.
        dask: The address of a Dask scheduler whose workers run the queries.
    """

    concurrency: int = Field(2, ge=1, le=64)
    timeout: Duration = Field("30 minutes", validate_default=True)
    dask: Secret | None = None


class Exclusion(DateRange):
    """A period that the monitor ignores, in one segment or in all of them.

    Every window that overlaps the period is excluded, because only whole windows are judged.

    Attributes:
        segment: The segment to exclude, as `column=value`. By default, all rows are excluded.
        why: The reason for the exclusion, which is shown with the excluded windows.
    """

    segment: SegmentName = ALL
    why: Remark

    def overlaps(self, window: Window) -> bool:
        """Return whether the excluded period overlaps a window."""
        return self.start < window.end and window.start < self.before

    def is_segment_of(self, column: str | None) -> bool:
        """Return whether the excluded segment is defined by `column`, as `ward=3` is by `ward`."""
        return column is not None and self.segment.startswith(f"{column}=")


class ExclusionEffect(NamedTuple):
    """Describes how the exclusions affect one series in one window.

    Attributes:
        reason: The sentence that explains the effect to the user.
        remaining_segments: If only some of the series' rows are excluded, the segments that make up
            the rest. For example, if `ward=3` is excluded, the segment `all` is judged on the other
            wards. It is empty if the whole series is excluded.
    """

    reason: str
    remaining_segments: Sequence[Series] = ()


def exclusion_effect(
    exclusions: Sequence[Exclusion], series: Series, window: Window, present: Collection[Series]
) -> ExclusionEffect | None:
    """Return how the exclusions affect a series in a window, or None if they do not.

    Excluding one segment also affects the series that share rows with it. Suppose that `ward=3` is
    excluded. The segment `all` can still be judged, by adding up the other wards. But a segment of
    another column, such as `sex=F`, is excluded completely, because the store does not record which
    of its rows are from ward 3.

    Args:
        present: The series that have rows in the window.
    """
    if not (overlapping := [each for each in exclusions if each.overlaps(window)]):
        return None
    if direct := [each for each in overlapping if each.segment in (ALL, series.segment)]:
        return ExclusionEffect(f"Excluded: {_join_reasons(direct)}")
    segments = [each for each in present if each.overall == series.overall and not each.is_overall]
    # Excluding a segment that is known to have no rows in this window affects no other series.
    indirect = [
        each
        for each in overlapping
        if not each.is_segment_of(series.column)
        if any(part.segment == each.segment for part in segments)
        or not any(each.is_segment_of(part.column) for part in segments)
    ]
    if not indirect:
        return None
    names = dict.fromkeys(each.segment for each in indirect)
    remaining = [
        part
        for part in segments
        if part.segment not in names and all(each.is_segment_of(part.column) for each in indirect)
    ]
    joined_names = " and ".join(names)
    if series.is_overall and remaining:
        return ExclusionEffect(
            f"This leaves out {joined_names}, which is excluded: {_join_reasons(indirect)}",
            remaining,
        )
    return ExclusionEffect(
        f"Excluded, as its rows cannot be told from those of {joined_names}: "
        f"{_join_reasons(indirect)}"
    )


def _join_reasons(exclusions: Sequence[Exclusion]) -> str:
    """Join the distinct reasons of the exclusions into sentences."""
    reasons = dict.fromkeys(each.why for each in exclusions)
    return " ".join(why if why.endswith((".", "!", "?")) else f"{why}." for why in reasons)
