"""Defines the panel, which holds the metrics and tables of one sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import hypot, inf, isfinite, nan
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from prefect_calibration.core.display import load_renderer, render_html
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.core.small_groups import using_min_group

if TYPE_CHECKING:
    import pandas as pd

TableColumns = dict[str, list[int | float | None]]
"""A table as named columns of equal length, with None for each undefined value."""
Z_95 = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""
_HEADLINE_METRICS = ("citl", "bias", "slope", "auc", "rmse")
_FRAME_TYPES = {
    **dict.fromkeys(("segment", "class", "challenger"), "object"),
    "rows": "int64",
    "events": "float64",
    "metric": "object",
    **dict.fromkeys(("value", "se", "lower", "upper"), "float64"),
    "reason": "object",
}


@dataclass(frozen=True)
class Estimate:
    """The value of one metric, with its standard error and 95% confidence interval.

    Attributes:
        value: The estimate, or None if the metric is undefined for this sample. It is never NaN.
        se: The standard error, or None if the metric has none.
        lower: The lower end of the interval, or None if the metric has none.
        upper: The upper end of the interval, or None if the metric has none.
        reason: Why the metric is undefined, or None if it has a value.

    Examples:
        >>> from prefect_calibration import measure
        >>> measure([0, 0, 1, 0, 1], [0.1, 0.3, 0.4, 0.5, 0.7]).metrics["mean_outcome"]
        <Estimate: 0.4, 95% interval 0.1176 to 0.7693>
    """

    value: float | None = None
    se: float | None = None
    lower: float | None = None
    upper: float | None = None
    reason: str | None = None

    def __repr__(self) -> str:
        if self.value is None:
            return f"<Estimate: undefined, {self.reason}>"
        if self.lower is None or self.upper is None:
            return f"<Estimate: {self.value:.4g}>"
        return f"<Estimate: {self.value:.4g}, 95% interval {self.lower:.4g} to {self.upper:.4g}>"

    @classmethod
    def wald(cls, value: float, se: float) -> "Estimate":
        """Return an estimate with the Wald interval, which is value ± 1.96 * se."""
        value, se = float(value), float(se)
        return cls(value, se, value - Z_95 * se, value + Z_95 * se)

    @classmethod
    def checked(cls, value: float, se: float, lower: float, upper: float) -> "Estimate":
        """Build an estimate, leaving out any figures that are not usable.

        If the value is NaN or infinite, the estimate has no value. If the interval is not finite or
        has no width, the estimate has only the value.
        """
        if not isfinite(value):
            return _TOO_EXTREME
        if not 1e-14 * abs(value) < abs(upper - lower) < inf:
            # A sample without variation does not show that the estimate is certain.
            return cls(value)
        return cls(value, se if se and isfinite(se) else None, lower, upper)

    def finite(self) -> "Estimate":
        """Return a copy without any NaN or infinity.

        If the value is not finite, the copy is undefined. If the interval is not finite or has no
        width, the copy keeps only the value.
        """
        if self.reason:
            return self
        parts = self.value, self.se, self.lower, self.upper
        return Estimate.checked(*(nan if part is None else float(part) for part in parts))

    def change_from(self, reference: "Estimate") -> "Estimate":
        """Return this estimate minus the reference's, treating the two as independent.

        The standard error of the difference is sqrt(se² + reference.se²).
        """
        if self.value is None:
            return Estimate(reason=self.reason)
        if reference.value is None:
            return Estimate(reason=f"undefined in the reference: {reference.reason}")
        if self.se is None or reference.se is None:
            return Estimate(self.value - reference.value)
        return Estimate.wald(self.value - reference.value, hypot(self.se, reference.se))


_TOO_EXTREME = Estimate(reason="the values are too extreme to compute it")


@dataclass(frozen=True)
class Comparison:
    """The comparison of a challenger with the champion, on the rows that both models scored.

    Attributes:
        rows: The number of rows that both models scored.
        not_scored: The number of the champion's rows for which the challenger has no score.
        metrics: The challenger's metrics, by name.
        difference: The challenger's value minus the champion's, by metric name. The first entry is
            the loss metric, such as the log loss, that decides `verdict`.
        verdict: Whether the challenger is `better` or `worse`, or `unknown` if that is not clear.
        sentence: The verdict in words.
        champion: The champion's metrics on the same rows, or None if they are not available.

    Examples:
        >>> import pandas as pd
        >>> from prefect_calibration import measure
        >>> scores = pd.read_csv("scores.csv")
        >>> panel = measure(scores, prediction="risk", outcome="readmitted", challenger="risk_next")
        >>> panel.challengers["risk_next"].verdict
        'better'
    """

    rows: int
    not_scored: int
    metrics: dict[str, Estimate]
    difference: dict[str, Estimate]
    verdict: str
    sentence: str
    champion: dict[str, Estimate] | None = None

    def __repr__(self) -> str:
        return f"<Comparison of {self.rows:,} rows: {self.sentence}>"


@dataclass(frozen=True)
class SampleVerdict:
    """The conclusion about one sample, with which a pipeline can stop a bad model.

    Attributes:
        status: `ok` if the sample is calibrated within the tolerances, `miscalibrated` if it is
            clearly not, and `inconclusive` if the evidence is too weak to say either.
        text: The conclusion in sentences.
        broken_limits: A sentence for each limit that the sample does not meet.

    Examples:
        >>> from prefect_calibration import measure
        >>> verdict = measure([0, 0, 1, 0, 1], [0.1, 0.3, 0.4, 0.5, 0.7]).verdict
        >>> verdict.status, verdict.passed
        ('inconclusive', False)
    """

    status: Literal["ok", "miscalibrated", "inconclusive"]
    text: str
    broken_limits: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the status is `ok` and every limit is met."""
        return self.status == "ok" and not self.broken_limits


@dataclass(frozen=True)
class Panel:
    """The metrics and tables of one sample of predictions and outcomes.

    `measure` returns a panel, and a monitor stores one for each window and segment. In a notebook,
    a panel displays its conclusion, two charts and its metrics. A panel does not suppress small
    groups, so check the counts before you share its values.

    Attributes:
        kind: The kind of model: `binary`, `regression`, `rate` or `multiclass`.
        rows: The number of usable rows, all of which have a known outcome.
        events: The number of those rows that had the event, or None if the outcomes are numeric
            amounts and not events.
        metrics: The estimate of each metric, by name, such as `citl`, `slope` and `auc`.
        tables: The tables behind the charts, by name, such as `deciles` and `curve`. Each is a
            dictionary of columns that `pandas.DataFrame` accepts. A table that cannot be computed
            for this sample is absent.
        notes: Sentences on anything unusual about this sample.
        auc_band: The conventional label for an AUC of this size, such as `acceptable`.
        missing_outcomes: The number of rows that were left out because their outcome is missing.
        clipped: The number of scores of exactly 0 or 1, which were moved slightly towards 0.5 so
            that their logit is finite.
        bad_rows: The number of bad rows, which were left out.
        left_out: The number of rows that were left out, by reason. It includes the bad rows, and
            valid rows that are not judged, such as scores made after their event.
        segments: The panel of each segment that was passed to `measure`, by name.
        classes: For a multiclass model, the one-versus-rest panel of each class, by label.
        challengers: The comparison with each challenger that was passed to `measure`, by name.
        verdict: Whether the sample is calibrated, and meets any limits. Only a panel that `measure`
            returned has one.
        reference: The panel of the sample that was passed to `measure` as its `reference`, if any.
        change: The change of each metric from that reference.
        scores: The distribution of the scores, or of each class's scores, from which `measure`
            computes a PSI. A monitor does not store it.
        has_one_score: Whether all rows have the same score, as they do within a rating grade.
        is_withheld: Whether a report hides this group's outcomes, to protect another group.
        withheld_cuts: The numbers of lowest-scoring rows whose outcomes a report must not add up,
            because the sum would reveal a group that it hides.
        unclipped_slope: The calibration slope without the scores of exactly 0 or 1, if there are
            any. A monitor does not store it.

    Examples:
        >>> from prefect_calibration import measure
        >>> panel = measure([0, 1, 0, 0, 1], [0.1, 0.25, 0.4, 0.5, 0.9])
        >>> panel
        <Panel (binary): 5 rows, 2 events, citl -0.178, slope 0.785, auc 0.667>
        >>> panel.tables["thresholds"]["sensitivity"]
        [1.0, 1.0, 1.0, 0.5]
    """

    kind: str
    rows: int
    events: int | None
    metrics: dict[str, Estimate]
    tables: Mapping[str, TableColumns] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    auc_band: str | None = None
    missing_outcomes: int = 0
    clipped: int = 0
    bad_rows: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    segments: dict[str, "Panel"] = field(default_factory=dict, repr=False)
    classes: dict[str, "Panel"] = field(default_factory=dict, repr=False)
    challengers: dict[str, Comparison] = field(default_factory=dict, repr=False)
    verdict: SampleVerdict | None = field(default=None, repr=False, metadata={"exclude": True})
    reference: "Panel | None" = field(default=None, repr=False, metadata={"exclude": True})
    change: dict[str, Estimate] = field(
        default_factory=dict, repr=False, metadata={"exclude": True}
    )
    scores: Any = field(default=(), repr=False, compare=False, metadata={"exclude": True})
    has_one_score: bool = field(default=False, repr=False, metadata={"exclude": True})
    is_withheld: bool = field(default=False, repr=False, metadata={"exclude": True})
    withheld_cuts: frozenset[int] = field(
        default=frozenset(), repr=False, metadata={"exclude": True}
    )
    unclipped_slope: Estimate | None = field(
        default=None, repr=False, compare=False, metadata={"exclude": True}
    )

    def __repr__(self) -> str:
        counts = f"{self.rows:,} rows"
        if self.events is not None:
            counts += f", {self.events:,} events"
        values = [
            f"{name} {estimate.value:.3g}"
            for name, estimate in self.metrics.items()
            if name in _HEADLINE_METRICS and estimate.value is not None
        ]
        return f"<Panel ({self.kind}): {', '.join([counts, *values])}>"

    def _repr_html_(self) -> str:
        return render_html("panel_html", self)

    def to_dict(self, *, tables: bool = True) -> dict[str, Any]:
        """Return the panel as the dictionary that `measure --json` prints.

        Args:
            tables: Whether to include the tables, which are most of the size.

        Returns:
            A copy that contains only JSON types, and no NaN or infinity.

        Examples:
            >>> from prefect_calibration import measure
            >>> panel = measure([0, 0, 1, 0, 1], [0.1, 0.3, 0.4, 0.5, 0.7])
            >>> panel.to_dict(tables=False)["metrics"]["mean_outcome"]["value"]
            0.4
        """
        nested = {"segments": self.segments, "classes": self.classes}
        panel = replace(self, tables=dict(self.tables)) if tables else self
        plain: dict[str, Any] = to_plain(panel, {*nested} if tables else {*nested, "tables"})
        if not self.challengers:
            del plain["challengers"]
        if self.verdict:
            plain["verdict"] = to_plain(self.verdict)
        if self.reference:
            plain["reference"] = self.reference.to_dict(tables=False)
            plain["change"] = {name: to_plain(each) for name, each in self.change.items()}
        for key, panels in nested.items():
            if panels:
                plain[key] = {name: each.to_dict(tables=tables) for name, each in panels.items()}
        return plain

    def to_frame(self) -> "pd.DataFrame":
        """Return the metrics as a pandas data frame.

        Returns:
            A frame with one row for each metric of the whole sample, and then of each class,
                challenger and segment. The columns `segment`, `class` and `challenger` say which
                of these a row describes. The other columns are `rows`, `events`, `metric`, `value`,
                `se`, `lower`, `upper` and `reason`.

        Examples:
            >>> import pandas as pd
            >>> from prefect_calibration import measure
            >>> scores = pd.read_csv("scores.csv")
            >>> panel = measure(scores, prediction="risk", outcome="readmitted", segment="hospital")
            >>> panel.to_frame().query("metric == 'auc'")[["segment", "rows", "value"]].round(2)
                        segment   rows  value
            25              all  39000   0.74
            73    hospital=East  13015   0.74
            121  hospital=North  13021   0.74
            169   hospital=West  12964   0.74
        """
        import pandas as pd

        return pd.DataFrame(self._records("all"), columns=list(_FRAME_TYPES)).astype(_FRAME_TYPES)

    def _records(self, segment: str, label: str | None = None) -> list[dict[str, Any]]:
        """Return the rows of `to_frame` for a panel and its classes, challengers and segments."""
        models = [(None, self.rows, self.events, self.metrics)]
        challengers = [
            (name, each.rows, None, each.metrics) for name, each in self.challengers.items()
        ]
        records = [
            {"segment": segment, "class": label, "challenger": challenger}
            | {"rows": rows, "events": events, "metric": name, **vars(estimate)}
            for challenger, rows, events, metrics in [*models, *challengers]
            for name, estimate in metrics.items()
        ]
        for name, panel in self.classes.items():
            records += panel._records(segment, name)
        for name, panel in self.segments.items():
            records += panel._records(name)
        return records

    def save_report(
        self, path: str | Path, *, title: str | None = None, min_group: int = MIN_GROUP_SIZE
    ) -> None:
        """Write the panel as a self-contained HTML report, as `measure --report` does.

        Unlike the panel itself, the report suppresses the figures of small groups.

        Args:
            path: The file to write or replace. Its name must end in `.html`.
            title: The heading of the report. By default it is the file's name without the suffix.
            min_group: The smallest number of people whose figures are shown. 0 shows everything.

        Raises:
            InputError: If the name does not end in `.html`, or the file cannot be written.

        Examples:
            >>> import pandas as pd
            >>> from prefect_calibration import measure
            >>> panel = measure(pd.read_csv("scores.csv"), prediction="risk", outcome="readmitted")
            >>> panel.save_report("validation.html", title="Readmission model")
        """
        with using_min_group(min_group):
            load_renderer().save_panel_report(self, Path(path), title or Path(path).stem)
