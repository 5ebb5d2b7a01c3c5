"""Which windows make a reference, and whether they suffice."""

from collections.abc import Sequence

from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.drift.case import Period, Rule
from prefect_calibration.text.figures import window_name

LEAST_WINDOWS: dict[Cadence, int] = {"day": 28, "week": 8, "month": 4, "quarter": 2}
"""A chosen reference is long enough to show how much days and windows vary by themselves."""


def choose_reference(rule: Rule, periods: Sequence[Period]) -> Window | None:
    """The span of the first usable windows that suffice, or None until they do."""
    usable = [period for period in periods if period.is_usable]
    # Counting needs only each window's totals, which keeps a long wait cheap.
    totals = []
    for period in usable:
        totals.append(Tally.of([0], [period.tally.total.sum()], rows=period.tally.rows.sum()))
        if len(totals) >= LEAST_WINDOWS[rule.cadence] and not _lack(rule, totals):
            return Window(usable[0].window.start, period.window.end)
    return None


def reference_problem(rule: Rule, periods: Sequence[Period]) -> str | None:
    """Why the windows of a configured reference cannot be used, if they cannot."""
    lacking = shortfall(rule, periods)
    if not lacking:
        return None
    cure = "Lengthen or move it, or leave reference unset to have it chosen."
    failed = [period for period in periods if period.problems]
    if failed:
        name = window_name(failed[0].window.start, rule.cadence)
        cure = (
            f"{len(failed)} of its {len(periods)} windows failed the quality checks and are left "
            f"out, first {name}: {failed[0].problems[0].rstrip('.')}. Mend the data, or move it."
        )
    span = f" from {periods[0].window.start} before {periods[-1].window.end}" if periods else ""
    return f"reference: the span{span} has {lacking}. {cure}"


def shortfall(rule: Rule, periods: Sequence[Period]) -> str | None:
    """Such as '37 events, and 100 are needed'; None when the usable windows suffice."""
    return _lack(rule, [period.tally for period in periods if period.is_usable])


def _lack(rule: Rule, tallies: Sequence[Tally]) -> str | None:
    family, tally = rule.family, Tally.sum(tallies)
    count, noun = family.count(float(tally.rows.sum()), float(tally.total.sum()))
    if count >= family.least:
        return None
    noun = noun.removesuffix("s") if count == 1 else noun
    return f"{count:,.0f} {noun}, and {family.least} are needed"
