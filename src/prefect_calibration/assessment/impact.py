"""Works out what a model's errors cost: in decisions at its thresholds, or else in totals."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.core.findings import Assessment, Impact
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import CALIBRATION_KINDS
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.registry.records import Registry
from prefect_calibration.stats.censoring import censoring_note
from prefect_calibration.stats.goodness_of_fit import as_segment_panel
from prefect_calibration.stats.grid import THRESHOLD_EPSILON
from prefect_calibration.text.calibration import rate_totals
from prefect_calibration.text.evidence import describe_score_groups
from prefect_calibration.text.formatting import (
    format_count,
    format_day,
    format_duration,
    format_number,
    join_names,
)

if TYPE_CHECKING:
    from prefect_calibration.timeline.windows import TimelineBuilder


class Figures(NamedTuple):
    """Holds the one set of figures with which every output leads: one series over one span.

    Attributes:
        panel: The metrics, marked as withheld if they would reveal a small group.
        reference: The series' panel in the reference, if there is one.
    """

    series: Series
    span: Window
    tally: Tally
    panel: Panel
    reference: Panel | None

    @classmethod
    def pool(cls, timelines: "TimelineBuilder", series: Series, span: Window) -> "Figures":
        """Pool a series' usable windows in a span."""
        monitor = timelines.monitor
        family = monitor.family.single_class_family if series.target else monitor.family
        tally = timelines.pooled_tally(series, span)
        panel = family.panel(tally, monitor.thresholds)
        if not series.is_overall:
            whole = family.panel(timelines.pooled_tally(series.overall, span), ())
            panel = replace(as_segment_panel(panel), is_withheld=privacy.reveals_rest(panel, whole))
        references = timelines.stored.verdicts.reference_panels()
        reference = references.get(series.name) or references.get(series.served.name)
        return cls(series, span, tally, panel, reference)

    def impact(self, thresholds: Sequence[float]) -> list[Impact]:
        """Return the effect at each threshold, except those that would reveal a small group."""
        return [
            Impact(threshold, *now, *(_per_thousand(self.reference, threshold) or ()))
            for threshold in thresholds
            if (now := _per_thousand(self.panel, threshold))
        ]

    def describe_impact(self, impact: Sequence[Impact]) -> str:
        """Return a sentence on the threshold, and the type of wrong decision, that rose the most.

        Without a reference, the comparison is with what the scores themselves imply.
        """
        choices = []
        for each in impact:
            missed, needless = each.reference_missed, each.reference_needless
            source = "in the reference"
            if missed is None or needless is None:
                missed, needless = self._implied_errors(each.threshold)
                source = "if the predictions were right"
            choices += [
                (each.missed, missed, each, "have the event without being flagged", source),
                (each.needless, needless, each, "are flagged without having the event", source),
            ]
        # An error that has doubled matters more than a larger one that has grown by a tenth. If
        # none has grown by a twentieth, the first choice stands, which is about missed events.
        now, before, worst, outcome, source = max(
            choices, key=lambda choice: max((choice[0] + 1) / (choice[1] + 1), 1.05)
        )
        return (
            f"At your {worst.threshold * 100:g}% threshold, {format_count(now)} in 1,000 cases "
            f"{outcome}, against {format_count(before)} {source}."
        )

    def describe_gap(self) -> str | None:
        """Return a sentence on how far the outcomes are from the predictions in all."""
        panel, family = self.panel, FAMILIES[self.panel.kind]
        metrics = privacy.safe_metrics(panel)
        predicted, observed = metrics["mean_prediction"].value, metrics["mean_outcome"].value
        if predicted is None or observed is None or panel.classes:
            return None
        gap, is_more = abs(observed - predicted), observed > predicted
        if family.has_exposure:
            actual, expected = map(format_count, rate_totals(panel))
            share = (
                f"{gap / predicted:.0%} {'more' if is_more else 'less'}" if predicted else "more"
            )
            return f"In all, the actual total is {actual} where {expected} was expected: {share}."
        if family.has_events:
            outcome = (
                f"are in the class {self.series.target}" if self.series.target else "have the event"
            )
            return (
                f"Of every 1,000 cases, {format_count(1000 * gap)} "
                f"{'more' if is_more else 'fewer'} {outcome} than the model expects."
            )
        return (
            f"The average case comes out {format_number(gap)} {'higher' if is_more else 'lower'} "
            f"than predicted, which adds up to {format_number(gap * panel.rows)} over these "
            f"{panel.rows:,} cases."
        )

    def _implied_errors(self, threshold: float) -> tuple[float, float]:
        """Return the missed and the needless cases per 1,000, if every score were the true risk."""
        risk, people = self.tally.prediction, self.tally.weight / self.tally.weight.sum()
        is_flagged = risk >= threshold - THRESHOLD_EPSILON
        return (
            1000 * float(people @ (risk * ~is_flagged)),
            1000 * float(people @ ((1 - risk) * is_flagged)),
        )


def _per_thousand(panel: Panel | None, threshold: float) -> tuple[float, float, float] | None:
    """Return the flagged, missed and needless cases per 1,000, or None if they are withheld."""
    if panel is None:
        return None
    flagged, sensitivity, specificity = (
        privacy.safe_estimate(panel, metric, threshold).value
        for metric in ("share_flagged", "sensitivity", "specificity")
    )
    rate = panel.metrics["mean_outcome"].value
    if flagged is None or sensitivity is None or specificity is None or rate is None:
        return None
    shares = flagged, rate * (1 - sensitivity), (1 - rate) * (1 - specificity)
    return round(1000 * shares[0], 3), round(1000 * shares[1], 3), round(1000 * shares[2], 3)


def with_cost(
    assessment: Assessment, figures: Figures, monitor: Monitor, evidence: CalibrationEvidence | None
) -> Assessment:
    """Return an assessment with the impact of its figures, and a sentence on what they cost.

    The sentence is about the user's decision thresholds if there are any. Otherwise it is given
    only for an incident, and compares the totals or, for an error in the slope or the shape, the
    low and the high predictions.
    """
    reasons, cost = list(assessment.reasons), None
    if impact := figures.impact(monitor.chosen_thresholds):
        cost = figures.describe_impact(impact)
    elif assessment.state in CALIBRATION_KINDS:
        groups = describe_score_groups(evidence, monitor.family) if evidence else []
        reasons = [each for each in reasons if each not in groups]
        is_level = evidence is None or evidence.indicator == "level"
        cost = figures.describe_gap() if is_level else next(iter(groups), None)
    if (note := censoring_note(figures.tally)) and monitor.outcomes.within:
        reasons.insert(1, f"The horizon is {format_duration(monitor.outcomes.within)}. {note}")
    return replace(assessment, reasons=reasons, cost=cost, impact=impact)


def describe_mixed_scores(registry: Registry, span: Window) -> list[str]:
    """Return a sentence if the live recalibration changed within a span, or else nothing."""
    days = [
        format_day(each.day) for each in registry.activations if span.start < each.day < span.end
    ]
    if not days:
        return []
    return [
        "These figures pool predictions from before and after a change of recalibration, on "
        f"{join_names(days, 3)}."
    ]
