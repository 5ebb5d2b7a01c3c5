"""Settling the reference of a monitor or a version, and what windows are called until then."""

from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from prefect_calibration.config import Monitor
from prefect_calibration.config.sections import PERFECT
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import EVERYONE, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Call, Verdict
from prefect_calibration.core.windows import Window
from prefect_calibration.drift.case import Period, Rule
from prefect_calibration.drift.reference import choose_reference, reference_problem, shortfall
from prefect_calibration.engine.judging.history import History
from prefect_calibration.errors import InputError

_FIRST_TRIED = 8


def settle_reference(monitor: Monitor, history: History, pinned: Window | None) -> Window | None:
    """The reference, or None while it is still filling. Raises if it cannot be used.

    With `reference: perfect` it is a span of no days, before the first window.
    """
    if monitor.reference is PERFECT:
        if not pinned and (reason := why_most_failed(history.periods(EVERYONE, history.span))):
            raise InputError(reason)
        return Window(history.span.start, history.span.start)
    rule = Rule.for_monitor(monitor)
    span = (
        Window(monitor.reference.start, monitor.reference.before) if monitor.reference else pinned
    )
    if span is None:
        _refuse_a_lost_reference(history)
        periods = history.periods(EVERYONE, history.span)
        chosen = choose_reference(rule, periods)
        if chosen is None and (reason := why_most_failed(periods)):
            raise InputError(reason)
        if chosen is None:
            _refuse_an_excluded_reference(rule, history)
        return chosen
    if history.span.end < span.end:
        return None
    periods = history.periods(EVERYONE, span)
    if problem := reference_problem(rule, periods):
        raise InputError(why_most_failed(periods) or problem)
    return span


def _refuse_a_lost_reference(history: History) -> None:
    """Later windows may have drifted, so none takes a purged reference's place unasked."""
    for earlier in history.stored.judgements.references_elsewhere():
        if earlier.end <= history.span.start:
            raise InputError(
                f"reference: these settings need the windows read again, and the source no longer "
                f"holds the reference, from {earlier.start} before {earlier.end}. Undo the edit, "
                "or set reference to a span that you trust."
            )


def _refuse_an_excluded_reference(rule: Rule, history: History) -> None:
    """A monitor that is judged must not fall silent because `exclude` took its reference."""
    if not history.monitor.exclude:
        return
    tallies = history.stored.readings.tallies(history.span, EVERYONE)
    as_read = [
        Period(item.window, tallies[start], history.problems(start, EVERYONE))
        for item in history.within(history.span)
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


class Stage(NamedTuple):
    """Windows that share a reference. One of no days stands for the stated risks."""

    span: Window
    reference: Window


def stages_of(history: History, reference: Window, whole: Series) -> list[Stage]:
    """A version has the monitor's reference, if enough of that is its own. Otherwise it is judged
    by its stated risks, until its own first windows make one."""
    rule, start = Rule.for_monitor(history.monitor), max(reference.end, history.first_seen[whole])
    is_perfect = history.monitor.reference is PERFECT
    if not (is_perfect or shortfall(rule, history.periods(whole, reference))):
        return [Stage(Window(start, date.max), reference)]
    stated = Window(date.min, date.min)
    if is_perfect or not (own := _own_reference(rule, history, whole, history.first_seen[whole])):
        return [Stage(Window(start, date.max), stated)]
    end = max(start, own.end)
    return [Stage(Window(start, end), stated), Stage(Window(end, date.max), own)]


def _own_reference(rule: Rule, history: History, whole: Series, start: date) -> Window | None:
    items, count, found = history.within(Window(start, date.max)), _FIRST_TRIED, None
    # A version's life can be long, and its reference seldom is.
    while items and not found and count < 2 * len(items) + _FIRST_TRIED:
        span = Window(start, items[:count][-1].window.end)
        found, count = choose_reference(rule, history.periods(whole, span)), 2 * count
    # Scores from before and after a change of map do not make one reference.
    for switch in history.switches(whole):
        if found and found.start < switch.day < found.end:
            return _own_reference(rule, history, whole, switch.day)
    return found


def reference_panels(monitor: Monitor, history: History, span: Window) -> dict[str, Panel]:
    """The panel of each series that has rows in the reference."""
    pooled = {
        series.name: Tally.sum(p.tally for p in history.periods(series, span) if not p.problems)
        for series in history.first_seen
    }
    tallies = {name: tally for name, tally in pooled.items() if len(tally)}
    panels = monitor.family.panels(list(tallies.values()), monitor.thresholds)
    return dict(zip(tallies, panels, strict=True))


def unjudged(monitor: Monitor, history: History, series: Series, span: Window) -> list[Verdict]:
    """Verdicts for windows that have no reference to be compared with."""
    waiting = "There is no usable reference to compare this window with."
    if monitor.reference is None:
        waiting += " One will be chosen once enough outcomes have arrived."
    verdicts = []
    for item in history.within(span):
        window, profile = item.window, item.profile
        status: Call = "too_few_events"
        reasons = [waiting]
        if (cut := history.cut(series, item)) and not cut.rest:
            status, reasons = "excluded", [cut.reason]
        elif problems := history.problems(window.start, series):
            status, reasons = "bad_data", problems
        elif not profile.predictions_in(series):
            status, reasons = "no_data", ["There are no predictions in this window."]
        elif monitor.reference and window.end <= monitor.reference.before:
            status, reasons = "reference", ["This window is part of the reference."]
        verdicts.append(Verdict(window, status, reasons))
    return verdicts
