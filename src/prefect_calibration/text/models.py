"""Writes the sentences about recalibrations, model versions and challengers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, ModelComparison
from prefect_calibration.core.windows import Window
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.registry.records import RecalibrationRecord
from prefect_calibration.stats.logistic import MIN_SLOPE
from prefect_calibration.text.formatting import (
    format_comparable,
    format_interval,
    format_loss,
    format_number,
    format_per_thousand,
    format_span,
    join_names,
)
from prefect_calibration.text.labels import STATUS_LABELS, lower_first, method_label

_NOTABLE_MISSING_SHARE = 0.02


def recalibration_title(record: RecalibrationRecord) -> str:
    """Return a recalibration's title, such as "Recalibration 2 (a new intercept)"."""
    return f"Recalibration {record.number} ({describe_form(record)})"


def describe_form(record: RecalibrationRecord) -> str:
    """Return a recalibration's form in words, such as "a new intercept, and offsets by site"."""
    has_curve = record.method not in ("offsets", "removal")
    parts = [method_label(record.method, record.map.scale)] if has_curve else []
    parts += [f"offsets by {join_names(record.map.columns)}"] if record.map.offsets else []
    return ", and ".join(parts) or "a return to the raw scores"


def describe_trial(record: RecalibrationRecord, evidence: TrialResult, missing_share: float) -> str:
    """Return sentences that give the loss in a trial without and with a candidate, and any caveat.

    Args:
        missing_share: The share of the trial's predictions that have no outcome.
    """
    family = FAMILIES[evidence.after.kind]
    panels = evidence.before, evidence.after
    before, after = (format_loss(each.metrics[evidence.loss].value or 0) for each in panels)
    loss = lower_first(family.metric_displays[evidence.loss].label)
    sentences = [
        f"On {evidence.before.rows:,} rows from {evidence.span.start}, it takes the {loss} from "
        f"{before} to {after}."
    ]
    if record.update.is_linear and record.update.slope < 1.01 * MIN_SLOPE:
        sentences.append(
            "The scores hardly rank the outcomes any more, and only retraining can repair that."
        )
    if missing_share >= _NOTABLE_MISSING_SHARE:
        sentences.append(
            f"Another {missing_share:.0%} of the predictions have no outcome, and it is right only "
            "if they are like the rest."
        )
    return " ".join(sentences)


def describe_latest_windows(record: RecalibrationRecord, span: Window, panel: Panel) -> str:
    """Return a sentence on how well a waiting candidate's scores are calibrated in some windows."""
    family = FAMILIES[panel.kind]
    name, own = max(
        panel.classes.items() or [("", panel)],
        key=lambda item: abs(item[1].metrics[family.intercept_metric].value or 0),
    )
    means = (own.metrics[each].value or 0 for each in ("mean_prediction", "mean_outcome"))
    predicted, observed = format_comparable(family, *means)
    where = f" for {name}, the class that is furthest off," if name else ""
    slope = own.metrics["slope"]
    with_slope = f", with a slope of {slope.value:.2f}" if slope.value is not None else ""
    return (
        f"On the latest {panel.rows:,} rows, {format_span(span)}, recalibration {record.number} "
        f"predicts {predicted}{where} where {observed} is observed{with_slope}."
    )


def recalibration_announcement(record: RecalibrationRecord, thresholds: Sequence[float]) -> str:
    """Return the text of an alert about a recalibration's new state.

    For a recalibration that is ready or live, the text includes the results of its trial, and its
    effect at the given decision thresholds.
    """
    name = recalibration_title(record)
    evidence, last_decision = record.evidence, record.decisions[-1]
    if record.state not in ("ready", "active") or evidence is None:
        return f"{name} is {record.state}. {record.reason}"
    change = (
        "is ready for approval" if record.state == "ready" else f"is live from {last_decision.day}"
    )
    evidence = evidence.at(thresholds)
    sentences = [f"{name} {change}.", *describe_means(evidence), *describe_flags(evidence)]
    return " ".join(filter(None, [*sentences, net_benefit_warning(evidence)]))


def describe_means(evidence: TrialResult) -> Iterator[str]:
    """Yield a sentence with a trial's mean scores and mean outcome, unless it has classes."""
    if evidence.after.classes:
        return
    before, after = evidence.before.metrics, evidence.after.metrics
    values = (before["mean_prediction"], after["mean_prediction"], after["mean_outcome"])
    mean_before, mean_after, observed = format_comparable(
        FAMILIES[evidence.after.kind], *(each.value or 0 for each in values)
    )
    yield (
        f"The mean prediction goes from {mean_before} to {mean_after}, and {observed} was observed."
    )


def describe_flags(evidence: TrialResult) -> Iterator[str]:
    """Yield a sentence for each threshold on who would start, and who would stop, being flagged."""
    rows = evidence.after.rows
    for row in evidence.thresholds:
        up, down = (format_per_thousand(row[key], rows) for key in ("up", "down"))
        yield (
            f"At the {row['threshold'] * 100:g}% threshold, {up} would start being flagged, "
            f"and {down} would stop."
        )


def net_benefit_warning(evidence: TrialResult) -> str | None:
    """Return a warning if a recalibration lowered net benefit at any threshold, or else None.

    Whether a candidate passes its trial depends on its loss, such as the log loss, and not on net
    benefit. So it can pass and still lead to worse decisions, which the approver needs to know.
    """
    worse_thresholds = [
        f"{row['threshold'] * 100:g}%"
        for row in evidence.thresholds
        if row["net_benefit_after"] < row["net_benefit_before"]
    ]
    return (
        f"It lowered net benefit at a threshold of {' or '.join(worse_thresholds)}."
        if worse_thresholds
        else None
    )


def format_signed(value: float | None) -> str:
    """Format a number, with a plus sign if it is positive."""
    return f"{'+' if value and value > 0 else ''}{format_number(value)}"


def challenger_conclusion(
    name: str, family: Family, loss: Estimate, verdict: str, caveat: str = ""
) -> str:
    """Return the sentence that says whether a challenger is better than the champion.

    Args:
        name: The challenger's name.
        loss: The challenger's loss minus the champion's.
        verdict: The result of the comparison: `better`, `worse` or `unknown`.
        caveat: A clause that says why the result is `unknown`. By default, the sentence says that
            the difference may be due to chance.
    """
    if loss.value is None or (verdict == "unknown" and not loss.value):
        reason = loss.reason or "so far its scores do exactly as well"
        return f"Whether {name} is better is not yet known: {reason}."
    difference = f"its {family.terminology.loss} is {format_number(abs(loss.value))} "
    difference += "lower" if loss.value < 0 else "higher"
    if loss.lower is not None:
        difference += f" (95% interval of the difference: {format_interval(loss, format_signed)})"
    if verdict != "unknown":
        return f"{name} is {verdict} than the champion: {difference}."
    return (
        f"Whether {name} is better is not yet known: {difference}, "
        f"{caveat or 'which may be chance'}."
    )


def describe_discrimination_changes(family: Family, comparison: ModelComparison) -> list[str]:
    """Return a sentence on how each model version's discrimination differs from the last's."""
    metric = family.discrimination_metric
    label, sentences = family.metric_displays[metric].label, []
    for earlier, later in pairwise(comparison.versions):
        change = comparison.versions[later].discrimination_change
        if change and change.value is not None:
            interval = format_interval(change, format_signed)
            sentences.append(
                f"{label} of {later} minus that of {earlier}: {format_signed(change.value)}"
                f"{f' (95% interval {interval})' if interval else ''}, on different cases."
            )
    return sentences


def comparison_conclusions(comparison: ModelComparison) -> list[str]:
    """Return the sentences that sum up each new model version, and then each challenger."""
    sentences = []
    for answer in comparison.answers:
        sentences.append(answer.sentence)
        summary = comparison.versions[answer.version]
        if answer.is_mended and summary.status in CALIBRATION_KINDS:
            sentences.append(
                f"Since then, version {answer.version} has had an incident of its own."
            )
    answered, names = {each.version for each in comparison.answers}, list(comparison.versions)
    for name, summary in list(comparison.versions.items())[1:]:
        others = [comparison.versions[each] for each in names if each != name]
        if name in answered or not summary.is_in_use:
            continue
        explanation = "No incident of an earlier model version has ended because of it."
        if any(each.is_in_use and each.status in CALIBRATION_KINDS for each in others):
            explanation = (
                "Another model version is still in use. Its incident stays open until that "
                "version is replaced."
            )
        sentences.append(
            f"Version {name}: {lower_first(STATUS_LABELS[summary.status])}. {explanation}"
        )
    return sentences + [each.comparison.sentence for each in comparison.challengers.values()]
