"""Settles a monitor's reference, and says what is wrong where it cannot be used."""

from collections import Counter
from collections.abc import Sequence

from prefect_calibration.config import Monitor
from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import ALL, EVERYONE, Series
from prefect_calibration.core.verdicts import Verdict, WindowStatus
from prefect_calibration.core.windows import Window
from prefect_calibration.errors import InputError
from prefect_calibration.timeline.periods import Period
from prefect_calibration.timeline.reference import choose_reference, reference_problem
from prefect_calibration.timeline.windows import Timelines


def settle_reference(
    monitor: Monitor, timelines: Timelines, pinned: Window | None
) -> Window | None:
    """The reference, or None while it is still filling. Raises if it cannot be used.

    With `reference: perfect` it is a span of no days, before the first window.
    """
    if monitor.reference is PERFECT:
        if not pinned and (reason := why_most_failed(timelines.periods(EVERYONE, timelines.span))):
            raise InputError(reason)
        return Window(timelines.span.start, timelines.span.start)
    rule = AlarmRule.for_monitor(monitor)
    span = (
        Window(monitor.reference.start, monitor.reference.before) if monitor.reference else pinned
    )
    if span is None:
        _refuse_a_lost_reference(timelines)
        periods = timelines.periods(EVERYONE, timelines.span)
        chosen = choose_reference(rule, periods)
        if chosen is None and (reason := why_most_failed(periods)):
            raise InputError(reason)
        if chosen is None:
            _refuse_an_excluded_reference(rule, timelines)
        return chosen
    if timelines.span.end < span.end:
        return None
    periods = timelines.periods(EVERYONE, span)
    if problem := reference_problem(rule, periods):
        raise InputError(why_most_failed(periods) or problem)
    return span


def _refuse_a_lost_reference(timelines: Timelines) -> None:
    """Later windows may have drifted, so none takes a purged reference's place unasked."""
    for earlier in timelines.stored.judgements.references_elsewhere():
        if earlier.end <= timelines.span.start:
            raise InputError(
                f"reference: these settings need the windows read again, and the source no longer "
                f"holds the reference, from {earlier.start} before {earlier.end}. Undo the edit, "
                "or set reference to a span that you trust."
            )


def _refuse_an_excluded_reference(rule: AlarmRule, timelines: Timelines) -> None:
    """A monitor that is judged must not fall silent because `exclude` took its reference."""
    if not timelines.monitor.exclude:
        return
    tallies = timelines.stored.readings.tallies(timelines.span, EVERYONE)
    as_read = [
        Period(item.window, tallies[start], timelines.checks[start].problems.get(ALL, ()))
        for item in timelines.within(timelines.span)
        if (start := item.window.start) in tallies
    ]
    if choose_reference(rule, as_read):
        raise InputError(
            "exclude: it leaves too few windows or events for a reference. Shorten what is "
            "excluded, set reference to a later span and wait for it, or set reference: perfect."
        )


def why_most_failed(periods: Sequence[Period]) -> str | None:
    """The gate's commonest reason, where it stopped most windows: that is what needs curing."""
    filled = [p for p in periods if (len(p.tally) or p.problems) and not p.is_excluded]
    failed = {period.window.start: period.problems for period in filled if period.problems}
    if 2 * len(failed) <= len(filled):
        return None
    keys = Counter(reasons[0].partition(":")[0] for reasons in failed.values())
    commonest = keys.most_common(1)[0][0]
    start = next(start for start, reasons in failed.items() if reasons[0].startswith(commonest))
    return (
        f"There is no usable reference: {len(failed)} of {len(filled)} windows failed the "
        f"quality gate. In the one from {start}: {' '.join(failed[start])}"
    )


def reference_panels(monitor: Monitor, timelines: Timelines, span: Window) -> dict[str, Panel]:
    """The panel of each series that has rows in the reference."""
    pooled = {series.name: timelines.rows(series, span) for series in timelines.first_seen}
    tallies = {name: tally for name, tally in pooled.items() if len(tally)}
    panels = monitor.family.panels(list(tallies.values()), monitor.thresholds)
    return dict(zip(tallies, panels, strict=True))


def without_reference(timelines: Timelines, series: Series, span: Window) -> list[Verdict]:
    """Give verdicts on windows that have no reference to be compared with."""
    reference = timelines.monitor.reference
    waiting = "There is no usable reference to compare this window with."
    if reference is None:
        waiting += " One will be chosen once enough outcomes have arrived."
    verdicts = []
    for item in timelines.within(span):
        period = timelines.period(series, item)
        status: WindowStatus = "too_few_events"
        reasons: Sequence[str] = [waiting]
        if period.problems:
            status, reasons = "excluded" if period.is_excluded else "bad_data", period.problems
        elif not period.predictions:
            status, reasons = "no_data", ["There are no predictions in this window."]
        elif reference and period.window.end <= reference.before:
            status, reasons = "reference", ["This window is part of the reference."]
        verdicts.append(Verdict(period.window, status, reasons))
    return verdicts
