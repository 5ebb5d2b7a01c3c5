"""Compares model versions and challengers, and says whether a new version fixed an incident."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import pairwise

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import (
    CalibrationEvidence,
    DiscriminationEvidence,
    LimitEvidence,
)
from prefect_calibration.core.findings import Finding
from prefect_calibration.core.panel import Comparison, Estimate
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.series import (
    ALL,
    MIN_GROUP_SIZE,
    MISSING_LABEL,
    OVERALL,
    Series,
    printable_text,
)
from prefect_calibration.core.small_groups import is_small, min_group
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    UNUSABLE_STATUSES,
    ChallengerResult,
    Incident,
    ModelComparison,
    Verdict,
    VersionFix,
    VersionSummary,
)
from prefect_calibration.core.window_data import StoredWindow
from prefect_calibration.core.windows import ALL_TIME, Window
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.stats.paired import MIN_WEEKS, clustered_difference, concatenate_days
from prefect_calibration.stats.sampling import RepeatEffects, repeat_design_effect
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.evidence import describe_crossed_limit
from prefect_calibration.text.formatting import format_comparable, format_number, window_name
from prefect_calibration.text.models import challenger_conclusion
from prefect_calibration.timeline.periods import MIN_REFERENCE_WINDOWS, usable_tally
from prefect_calibration.timeline.windows import TimelineBuilder, exclusion_in, version_arrivals


def incidents_of_replaced_versions(
    incidents: Sequence[Incident], series_by_name: Mapping[str, Series]
) -> Iterator[tuple[Incident, Series]]:
    """Select the incidents that a new model version may have fixed.

    These are incidents that ended because their model version was replaced. At most one is selected
    for each pair of an old version and its successor.

    An incident in one segment is skipped if the old version also had a wider problem, in the
    segment `all`. Good results in one segment could not show that the wider problem was fixed.

    Yields:
        The incident, and the successor's series for the same segment and class.
    """
    alarms = [
        i
        for i in incidents
        if i.kind in CALIBRATION_KINDS and not i.withdrawn and i.segment in series_by_name
    ]
    ended = [incident for incident in alarms if incident.evidence.replaced_by]
    seen_pairs = set()
    for incident in sorted(
        ended, key=lambda i: (i.closed, not series_by_name[i.segment].is_overall, i.opened)
    ):
        series, successor = series_by_name[incident.segment], incident.evidence.replaced_by
        # One segment cannot show that an error which affects all segments has been fixed.
        # Such an error is an incident in the segment `all` that was open when this incident
        # ended, and was not traced to this segment.
        has_overall_incident = any(
            other.segment == series.overall.name != incident.segment
            and other.opened <= (incident.closed or date.max) < (other.closed or date.max)
            and incident.segment not in _confined_to(other)
            for other in alarms
        )
        if not has_overall_incident and (series.version, successor) not in seen_pairs:
            seen_pairs.add((series.version, successor))
            yield incident, series.with_model_of(Series(model=successor, target=series.target))


def assess_version_fix(
    rule: AlarmRule,
    incident: Incident,
    series: Series,
    verdicts: Sequence[Verdict],
    tallies: Mapping[date, Tally],
) -> VersionFix:
    """Decide whether a new model version fixed an incident of the version that it replaced.

    Starting from the incident's end, the new version's windows are added to a pool one at a time.
    The answer is given as soon as the pooled rows are enough to tell, and later windows do not
    change it. If they are never enough, the result says that the answer is not yet known.

    Args:
        series: The new version's series for the incident's segment.
        verdicts: The verdicts of that series, oldest first.
        tallies: The tallies of that series, by the first day of each window.
    """
    old, new = str(incident.evidence.version), str(series.version)
    where = "" if series.is_overall else f" in {series.segment}"
    problem = f"the problem of {old}{where}, found for {window_name(incident.opened, rule.cadence)}"
    pooled: list[Tally] = []
    for verdict in verdicts:
        start = verdict.window.start
        if start < (incident.closed or start) or start not in tallies:
            continue
        pooled.append(tallies[start])
        if result := _judge_fix(rule, incident, verdict, Tally.sum(pooled), len(pooled)):
            is_fixed, evidence = result
            sentence = f"Version {new} has {'' if is_fixed else 'not '}fixed {problem}. {evidence}"
            return VersionFix(incident.id, new, old, is_fixed, start, sentence)
    sentence = (
        f"It is not yet known whether version {new} has fixed {problem}. That needs more outcomes."
    )
    return VersionFix(incident.id, new, old, None, None, sentence)


def _judge_fix(
    rule: AlarmRule, incident: Incident, verdict: Verdict, rows: Tally, windows: int
) -> tuple[bool, str] | None:
    """Judge whether a new model version's rows show that an old version's incident is fixed.

    Args:
        verdict: The new version's verdict for the latest of the pooled windows.
        rows: The new version's rows, pooled over the windows since the incident ended.
        windows: The number of pooled windows.

    Returns:
        Whether the incident is fixed, and a sentence with the evidence. The result is None if there
        is not yet enough evidence.
    """
    family, original = rule.family, incident.evidence
    if verdict.status in CALIBRATION_KINDS:
        return False, f"It has an incident of its own. {verdict.reasons[0]}"
    has_enough_rows = family.tally_sample_size(rows) >= family.min_sample_size
    basis = f"On {rows.rows.sum():,.0f} rows"
    if isinstance(original, DiscriminationEvidence):
        if (
            not has_enough_rows
            or (now := family.discrimination(rows.by_prediction()).value) is None
        ):
            return None
        baseline = original.reference_ranking or 0.5
        evidence = (
            f"{basis} its {family.terminology.discrimination} is {now:.2f}; the reference's was "
            f"{baseline:.2f}."
        )
        return now - 0.5 >= TUNING.discrimination_kept_fraction * (baseline - 0.5), evidence
    if isinstance(original, LimitEvidence) and (
        limit := rule.limits.get(metric := original.metric)
    ):
        now = family.panel(rows, rule.thresholds).metrics[metric].value if has_enough_rows else None
        if now is None:
            return None
        crossed = limit.crossed_by(now, original.reference)
        where = (
            describe_crossed_limit(*crossed, original.reference) if crossed else "within its limit"
        )
        return not crossed, f"{basis} its {metric} is {format_number(now)}, {where}."
    # An `ok` verdict is weak evidence until an error of half the original size would have been
    # detected, or until there are as many windows as a reference needs.
    smallest = verdict.evidence.detectable.get(incident.indicator)
    change = original.change if isinstance(original, CalibrationEvidence) else None
    is_detectable = windows > 1 and smallest and smallest <= abs(change or 0) / 2
    is_long = has_enough_rows and windows >= MIN_REFERENCE_WINDOWS[rule.cadence]
    # A verdict that is inconclusive about a small error can still rule out a large one.
    is_quiet = verdict.status == "inconclusive" and verdict.evidence.indicator == "level"
    if not (
        (is_quiet and is_detectable) or (verdict.status == "ok" and (is_detectable or is_long))
    ):
        return None
    predicted, observed = format_comparable(family, *rows.means)
    return (
        True,
        f"{basis}, up to {window_name(verdict.window.start, rule.cadence)}, it predicted "
        f"{predicted} and {observed} was observed, with no sign of an error.",
    )


def _confined_to(incident: Incident) -> list[str]:
    """Return the segments to which an incident in the segment `all` has been traced.

    The list is empty if the miscalibration is not confined to particular segments, or if the
    incident is not about the calibration curve.
    """
    evidence = incident.evidence
    return evidence.confined_to if isinstance(evidence, CalibrationEvidence) else []


def compare(stored: StoreTransaction, period: Window | None = None) -> ModelComparison:
    """Compare a monitor's model versions and challengers, using the stored results.

    Args:
        period: The span to compare. By default, model versions are summarised over all judged
            windows, and challengers are compared since the champion's model version last changed.

    Raises:
        InputError: If the monitor has neither model versions nor challengers.
    """
    settings = stored.monitor.predictions
    if not (settings.version or settings.challengers):
        raise InputError(
            "There is nothing to compare. Set predictions.version to the column that names the "
            "model's version, or predictions.challengers to further score columns."
        )
    span, summaries, timelines = period or ALL_TIME, {}, TimelineBuilder.for_judged_windows(stored)
    for series in stored.windows.series.values():
        is_wanted = bool(series.version) == bool(settings.version) and not series.is_challenger
        if is_wanted and series.is_overall and not series.target:
            summaries[series.version] = _summarise_version(timelines, series, span)
    shown = {name: each for name, each in summaries.items() if each}
    shown = dict(sorted(shown.items(), key=lambda item: (item[1].span, item[0] or "")))
    metric = stored.monitor.family.discrimination_metric
    for earlier, later in pairwise(list(shown)):
        change = shown[later].metrics[metric].change_from(shown[earlier].metrics[metric])
        shown[later] = replace(shown[later], discrimination_change=change)
    return ModelComparison(
        shown,
        [each for each in _version_fixes(timelines, before=span.end) if each.version in shown],
        _compare_challengers(timelines, period),
    )


def comparison_findings(stored: StoreTransaction, notified: Collection[str]) -> Iterator[Finding]:
    """Yield the findings about model versions and challengers that people have not been sent.

    A finding says whether a new model version fixed an incident, or that a challenger is better
    than the champion.

    Args:
        notified: The topics (identifying keys) of the findings that people have already been sent.
    """
    timelines = TimelineBuilder.for_judged_windows(stored)

    def is_pending(incident: Incident, version: str) -> bool:
        """Return whether people were notified of an incident, but not of whether it was fixed."""
        return (
            incident.topic in notified
            and _version_topic(version, str(incident.evidence.version)) not in notified
        )

    settings = stored.monitor.predictions
    if settings.version:
        for fix in _version_fixes(timelines, is_pending):
            if fix.known_in:
                details = {**to_plain(fix, {"sentence"}), "kind": "version", "text": fix.sentence}
                yield Finding(
                    _version_topic(fix.version, fix.replaced), "noted", details | {"segment": ALL}
                )
    if not settings.challengers:
        return
    start = max(_version_start_days(stored), default=date.min)
    for name, result in _compare_challengers(
        timelines, Window(start, date.max), with_metrics=False
    ).items():
        topic = printable_text(f"challenger {name} from {start}")
        if result.comparison.verdict == "better" and topic not in notified:
            details = to_plain(result.comparison, {"metrics", "champion", "sentence"})
            details |= {"kind": "challenger", "segment": ALL, "challenger": name}
            yield Finding(topic, "noted", details | {"text": result.comparison.sentence})


def _version_topic(version: str, replaced: str) -> str:
    """Return the key of the finding on whether `version` fixed an incident of `replaced`."""
    return printable_text(f"version {version} after {replaced}")


def _summarise_version(
    timelines: TimelineBuilder, series: Series, span: Window
) -> VersionSummary | None:
    """Summarise a model version's rows, metrics and latest status within `span`.

    Return None if the version has no verdict in that span.
    """
    stored = timelines.stored
    monitor, all_verdicts = stored.monitor, _verdicts(stored, series.name)
    if not (
        verdicts := [each for each in all_verdicts if span.start <= each.window.start < span.end]
    ):
        return None
    judged = Window(verdicts[0].window.start, verdicts[-1].window.end)
    rows = timelines.pooled_tally(series, judged)
    # A small group's rows are counted, but its metrics are suppressed.
    is_large_enough = _is_large_enough(monitor.family, rows)
    panel = monitor.family.panel(rows if is_large_enough else rows[:0], monitor.thresholds)
    is_in_use = all_verdicts[-1].window.start == stored.verdicts.latest_start()
    size = round(rows.rows.sum())
    events = panel.events if is_large_enough else None
    return VersionSummary(judged, size, events, panel.metrics, verdicts[-1].status, is_in_use)


def _is_large_enough(family: Family, rows: Tally) -> bool:
    """Return whether a tally has enough people for its metrics to be shown.

    It needs at least ten people. For a binary model, the rarer outcome (event or non-event) must
    also occur either at least ten times or not at all.
    """
    return bool(rows.people.sum() >= max(min_group(), 1)) and not is_small(
        family.tally_sample_size(rows)
    )


def _verdicts(stored: StoreTransaction, name: str) -> list[Verdict]:
    """Return the stored verdicts of the series with this name."""
    return stored.verdicts.verdicts(name=name).get(name, [])


def _version_fixes(
    timelines: TimelineBuilder,
    is_wanted: Callable[[Incident, str], bool] = lambda *_: True,
    before: date = date.max,
) -> list[VersionFix]:
    """Return whether each new model version fixed an incident of the version it replaced.

    Args:
        is_wanted: A function that takes an incident and the name of the new version, and returns
            whether to assess that incident.
        before: A cut-off day. An incident is assessed only if it closed before this day, and only
            on the windows that start before this day.
    """
    stored = timelines.stored
    rule, fixes = AlarmRule.for_monitor(stored.monitor), []
    for incident, series in incidents_of_replaced_versions(
        stored.verdicts.incidents(), stored.windows.series
    ):
        if not is_wanted(incident, str(series.version)) or (incident.closed or date.max) >= before:
            continue
        verdicts = [
            each
            for each in _verdicts(stored, series.name)
            if each.window.start < before and each.status not in UNUSABLE_STATUSES
        ]
        periods = timelines.periods(series, Window(incident.closed or date.min, before))
        tallies = {each.start: each.tally for each in periods if len(each.tally)}
        fixes.append(assess_version_fix(rule, incident, series, verdicts, tallies))
    return fixes


def _version_start_days(stored: StoreTransaction) -> dict[date, str]:
    """Return the name of each new model version, keyed by the day on which it came into use.

    Challenger comparisons restart on each of these days. Rows with a missing version label do not
    count as a new model version.
    """
    verdicts = _verdicts(stored, ALL) if stored.monitor.predictions.version else []
    return {day: name for day, name in version_arrivals(verdicts) if name != MISSING_LABEL}


def _compare_challengers(
    timelines: TimelineBuilder, period: Window | None, with_metrics: bool = True
) -> dict[str, ChallengerResult]:
    """Compare each challenger with the champion, and return the results by challenger name.

    Only usable windows that are not excluded count.

    Args:
        period: The span to compare. By default, each challenger is compared with only one model
            version of the champion: the one in use when that challenger last scored any rows.
        with_metrics: Whether to compute each challenger's own metrics, as well as its differences
            from the champion's.
    """
    stored = timelines.stored
    challengers = [each for each in stored.monitor.additional_scores if each.is_challenger]
    if not challengers:
        return {}
    checks, results = stored.verdicts.checks(), {}
    usable_windows = [
        item
        for start, item in stored.windows.by_start(period or ALL_TIME).items()
        if start in checks and ALL not in checks[start].problems
    ]
    starts = [date.min] if period else [date.min, *_version_start_days(stored)]
    for series in challengers:
        name = str(series.model)
        # The paired sums are not kept by segment, so an excluded segment cannot be subtracted.
        windows = [item for item in usable_windows if not exclusion_in(stored, series, item)]
        scored_starts = [
            i.window.start for i in windows if i.row_counts.pairs.get(name, {}).get("day")
        ]
        if scored_starts and not period:
            # A challenger that has stopped scoring keeps the result of its last comparison.
            start = max(day for day in starts if day <= scored_starts[-1])
            first = min(day for day in scored_starts if day >= start)
            end = min((day for day in starts if day > scored_starts[-1]), default=date.max)
            windows = [item for item in windows if first <= item.window.start < end]
        results[name] = _compare_challenger(timelines, series, windows, with_metrics)
    return results


def _compare_challenger(
    timelines: TimelineBuilder, series: Series, windows: Sequence[StoredWindow], with_metrics: bool
) -> ChallengerResult:
    """Compare one challenger with the champion on the rows that both scored in the given windows.

    The challenger is rated `better` or `worse` if its loss differs significantly from the
    champion's, in a sequential test that allows for being repeated on every run. It is rated
    `unknown` if the difference is not significant, if the rows cover too few weeks or events, or if
    too many of its scores are invalid.
    """
    stored = timelines.stored
    monitor, name, family = stored.monitor, str(series.model), stored.monitor.family
    sums = concatenate_days(
        item.row_counts.pairs[name] for item in windows if name in item.row_counts.pairs
    )
    rows = round(sums["rows"].sum()) if sums else 0
    skipped = sum(item.row_counts.usable for item in windows) - rows
    span = Window(windows[0].window.start, windows[-1].window.end) if rows else None
    metric_names = list(family.paired_differences(0.5, 0.5, monitor.thresholds))
    tally = timelines.pooled_tally(series, span) if span else Tally.of([], [])
    invalid_scores = sum(
        item.row_counts.left_out_of(series.name).get("bad_score", 0) for item in windows
    )
    invalid_note = ""
    if invalid_scores > monitor.quality.max_bad_rows * (rows + invalid_scores):
        invalid_note = f"{invalid_scores:,} of its scores are not {monitor.scale.requirement}"
    if span is None or rows < MIN_GROUP_SIZE or not _is_large_enough(family, tally):
        too_few = "it has scored too few of the rows whose outcomes are known"
        if monitor.exclude:
            too_few += ", outside the windows that have an exclusion"
        undefined = Estimate(reason=invalid_note or too_few)
        sentence = challenger_conclusion(name, family, undefined, "unknown")
        return ChallengerResult(
            span,
            Comparison(
                rows, skipped, {}, dict.fromkeys(metric_names, undefined), "unknown", sentence
            ),
        )
    repeat_effect = max(repeat_design_effect(tally), 1 + RepeatEffects.of(tally).slope_repeats)
    estimates = {
        each: clustered_difference(sums, each, repeat_effect)
        for each in metric_names
        if each in sums
    }
    not_measured = Estimate(reason="some windows were read before this threshold was set")
    difference = {
        each: estimates[each].estimate if each in estimates else not_measured
        for each in metric_names
    }
    loss = estimates[metric_names[0]]
    caveat = ""
    if invalid_note:
        caveat = f"but {invalid_note}"
    elif loss.weeks < MIN_WEEKS:
        caveat = f"but it takes rows from {MIN_WEEKS} different weeks to tell"
    elif family.tally_sample_size(tally) < family.min_sample_size:
        _, unit = family.limiting_count(rows, tally.events.sum())
        caveat = f"but it takes {family.min_sample_size} {unit} to tell"
    elif not loss.is_significant:
        caveat = "which is not enough for a test that every run repeats"
    verdict = "unknown" if caveat else "better" if loss.value < 0 else "worse"
    sentence = challenger_conclusion(name, family, difference[metric_names[0]], verdict, caveat)
    if later := [new for day, new in _version_start_days(stored).items() if day >= span.end]:
        sentence = f"{sentence[:-1]}; that was before model version {later[0]} came into use."
    if _hides_a_recalibration(stored, span):
        sentence = f"{sentence[:-1]}; the champion's scores are taken before their recalibration."
    metrics = family.panel(tally, monitor.thresholds).metrics if with_metrics else {}
    if with_metrics:
        difference[family.discrimination_metric] = _discrimination_difference(
            timelines, series, windows
        )
    return ChallengerResult(span, Comparison(rows, skipped, metrics, difference, verdict, sentence))


def _discrimination_difference(
    timelines: TimelineBuilder, challenger: Series, windows: Sequence[StoredWindow]
) -> Estimate:
    """Return a challenger's AUC, or the kind of model's counterpart, minus the champion's.

    The store has no pairs of scores. So only the windows in which the challenger scored at least
    99% of the rows are used, and the difference has no interval.
    """
    family = timelines.monitor.family
    complete = [
        item.window
        for item in windows
        if sum(item.row_counts.pairs.get(str(challenger.model), {}).get("rows", ()))
        >= 0.99 * item.row_counts.usable
    ]
    if not complete:
        return Estimate(reason="there is no window in which it scored 99% of the rows")
    span, estimates = Window(complete[0].start, complete[-1].end), []
    for series in (challenger, OVERALL):
        periods = [each for each in timelines.periods(series, span) if each.window in complete]
        estimates.append(
            family.panel(usable_tally(periods), ()).metrics[family.discrimination_metric]
        )
    return replace(estimates[0].change_from(estimates[1]), se=None, lower=None, upper=None)


def _hides_a_recalibration(stored: StoreTransaction, span: Window) -> bool:
    """Return whether the source holds raw scores for days of `span` that had a live recalibration.

    A challenger is then compared with the champion's raw scores, and not with those it served.
    """
    return any(
        start < span.end and (end or date.max) > span.start
        for record in stored.decisions.load_registry().records
        if any(decision.logged == "raw" for decision in record.decisions)
        for start, end in record.live
    )
