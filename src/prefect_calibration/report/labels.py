"""The names of metrics and statuses, and how figures and dates are written."""

from collections.abc import Callable
from datetime import date, timedelta
from math import floor, log10

from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.panel import Panel
from prefect_calibration.windows import Window

Show = Callable[[float | None], str]

METRICS = {
    "mean_prediction": "Mean prediction",
    "mean_outcome": "Mean outcome",
    "oe_ratio": "Observed / expected",
    "citl": "Calibration-in-the-large",
    "bias": "Bias (prediction - outcome)",
    "slope": "Calibration slope",
    "joint_intercept": "Intercept of that line",
    "ici": "Mean calibration error (ICI)",
    "e50": "Median error (E50)",
    "e90": "90th percentile (E90)",
    "emax": "Largest error (Emax)",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "auc": "AUC",
    "average_precision": "Average precision",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}
COMPARED = ("mean_prediction", "mean_outcome", "citl", "bias", "slope", "ici", "brier", "mae")
"""Shown before and after a recalibration, along with its loss."""
IDEALS = {
    **dict.fromkeys(("oe_ratio", "slope"), 1),
    **dict.fromkeys(("citl", "bias", "joint_intercept", "ici", "e50", "e90", "emax"), 0),
}
TESTS = (
    ("Intercept 0 and slope 1", "lrt_2df_statistic", "lrt_2df_p"),
    ("Spiegelhalter's z", "spiegelhalter_z", "spiegelhalter_p"),
    ("Hosmer-Lemeshow, by decile", "hl_statistic", "hl_p"),
    ("  large-sample version", "hl_statistic", "hl_large_sample_p"),
    ("  equal expected events", "hl_equal_events_statistic", "hl_equal_events_p"),
    ("  after a cubic adjustment", "hl_adjusted_statistic", "hl_adjusted_p"),
)
RIVALS = {"worse_than_all": "treating everyone", "worse_than_none": "treating nobody"}
STATUSES = {
    "drift": "Drift",
    "miscalibrated": "Miscalibrated",
    "bad_data": "Bad data",
    "no_data": "No data",
    "watch": "Watch",
    "too_few_events": "Too little data",
    "ok": "No drift",
    "reference": "Reference",
}
"""Worst first."""
ALARMS = ("drift", "miscalibrated")
UNJUDGED = ("bad_data", "no_data", "too_few_events")


def number(value: float | None) -> str:
    """Counts in full, and other numbers to about three digits.

    >>> [number(value) for value in (8957, 34200.2, 12.345, 0.012345, 3.1e-12, None)]
    ['8,957', '34,200', '12.3', '0.0123', '3.1e-12', '-']
    """
    if value is None:
        return "-"
    if isinstance(value, int) or 99.95 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 1e-4 else f"{value:.2g}"


def percent(share: float | None) -> str:
    """With the digits that it takes to tell it from 0% and from 100%.

    >>> [percent(share) for share in (0.25, 0.00123, 0.99962, 0, 1, None)]
    ['25.0%', '0.12%', '99.962%', '0.0%', '100.0%', '-']
    """
    if share is None:
        return "-"
    room = round(min(abs(share), abs(1 - share)), 12)
    digits = min(max(-1 - floor(log10(room or 1)), 1), 6)
    return f"{share:.{digits}%}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:z,.2f}"


def chance(p: float | None) -> str:
    return "<0.0001" if p is not None and p < 1e-4 else number(p)


def interval(estimate: Estimate, show: Show = number) -> str:
    return "" if estimate.lower is None else f"{show(estimate.lower)} to {show(estimate.upper)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def day(when: date) -> str:
    return f"{when.day} {when:%b %Y}"


def days(span: Window) -> str:
    """A span by its first and last day.

    >>> days(Window(date(2020, 3, 16), date(2020, 4, 27)))
    '16 Mar to 26 Apr 2020'
    """
    first, last = span.start, span.end - timedelta(days=1)
    if first == last:
        return day(last)
    return f"{day(first).removesuffix(f' {last.year}')} to {day(last)}"


def undefined(panel: Panel) -> list[str]:
    reasons = dict.fromkeys(each.reason for each in panel.metrics.values() if each.reason)
    return [f"A value shown as - is undefined: {reason}." for reason in reasons]
