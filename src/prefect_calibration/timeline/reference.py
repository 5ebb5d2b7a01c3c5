"""Which windows make a reference, and whether they suffice."""

from collections.abc import Sequence

import numpy as np

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.windows import Cadence, Window
from prefect_calibration.stats.repeats import SUMS, inflation, repeat_sums
from prefect_calibration.text.figures import window_name
from prefect_calibration.timeline.periods import Period

FULL_YEAR = 364
"""The days that a reference needs to show every season."""
LEAST_WINDOWS: dict[Cadence, int] = {"day": 28, "week": 8, "month": 4, "quarter": 2, "year": 1}
"""A chosen reference is long enough to show how much days and windows vary by themselves."""


def choose_reference(rule: AlarmRule, periods: Sequence[Period]) -> Window | None:
    """The span of the first usable windows that suffice, or None until they do."""
    usable = [period for period in periods if period.is_usable]
    # Counting needs only each window's totals, which keeps a long wait cheap.
    rows, total, repeats = 0.0, 0.0, np.zeros(SUMS)
    for windows, period in enumerate(usable, 1):
        rows, total = rows + period.tally.rows.sum(), total + rule.family.events(period.tally).sum()
        repeats += repeat_sums(period.tally)
        # An event that is counted in twelve windows is still one event.
        count = rule.family.count(rows, total)[0] / inflation(repeats)
        if windows >= LEAST_WINDOWS[rule.cadence] and count >= rule.family.least:
            return Window(usable[0].window.start, period.window.end)
    return None


def spans_a_year(periods: Sequence[Period]) -> bool:
    return bool(periods) and (periods[-1].window.end - periods[0].window.start).days >= FULL_YEAR


def reference_problem(rule: AlarmRule, periods: Sequence[Period]) -> str | None:
    """Why the windows of a configured reference cannot be used, if they cannot."""
    lacking = shortfall(rule, periods)
    if not lacking:
        return None
    cure = (
        "Lengthen or move it, leave reference unset to have it chosen, or set reference: perfect "
        "to judge the model against perfect calibration."
    )
    failed = [period for period in periods if period.problems]
    if excluded := sum(bool(period.exclusion) for period in periods):
        cure = (
            f"exclude takes rows out of {excluded} of its {len(periods)} windows. Shorten what is "
            "excluded, or lengthen or move the reference."
        )
    elif failed:
        name = window_name(failed[0].window.start, rule.cadence)
        cure = (
            f"{len(failed)} of its {len(periods)} windows failed the quality checks and are left "
            f"out, first {name}: {failed[0].problems[0].rstrip('.')}. Mend the data, or move it."
        )
    span = f" from {periods[0].window.start} before {periods[-1].window.end}" if periods else ""
    return f"reference: the span{span} has {lacking}. {cure}"


def shortfall(rule: AlarmRule, periods: Sequence[Period]) -> str | None:
    """Such as '37 events, and 100 are needed'; None when the usable windows suffice."""
    family, tallies = rule.family, [period.tally for period in periods if period.is_usable]
    rows = sum(float(tally.rows.sum()) for tally in tallies)
    count, noun = family.count(rows, sum(float(family.events(tally).sum()) for tally in tallies))
    if count >= family.least:
        return None
    noun = noun.removesuffix("s") if count == 1 else noun
    return f"{count:,.0f} {noun}, and {family.least} are needed"
