"""Formats numbers, dates, lists and user-supplied text for messages and reports."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from itertools import accumulate
from math import floor, log10
from unicodedata import east_asian_width

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.small_groups import is_small, min_group
from prefect_calibration.core.windows import Cadence, Months, Window
from prefect_calibration.families.base import Family

MAX_LISTED_NAMES = 6
"""The default number of names that a sentence lists before it says "and N more"."""
NumberFormatter = Callable[[float | None], str]
"""A function that formats a number, or None, as text."""

# Chat services escape markup in different ways, and a notification block hides which service it
# uses. So a character that could begin markup is replaced by its harmless full-width lookalike.
_MARKUP = re.compile(
    r"""
      @ (?=[^\s\d])            # @channel
    | < (?=[^\s\d=]) | < (?=\S*[|@:])   # <!channel> and <a href>, but not <65
    | & (?=\#?\w+;)            # &#64;
    | \* | ~ (?=\S) | (?<![^\W_]) _     # emphasis, but not age_band
    | \[ | \]                  # links and images
    | \{ (?=\{)                # a webhook block's placeholders
    | = (?=\?)                 # an encoded word in an e-mail header
    """,
    re.VERBOSE,
)
_TO_FULL_WIDTH = 0xFEE0


def format_number(value: float | None) -> str:
    """Format a number to about three significant digits, but keep all digits before the point.

    >>> [format_number(value) for value in (8957, 34200.2, 12.345, 0.012345, 3.1e-12, None)]
    ['8,957', '34,200', '12.3', '0.0123', '3.1e-12', '-']
    """
    if value is None:
        return "-"
    if isinstance(value, int) or 99.95 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 1e-4 else f"{value:.2g}"


def format_percent(share: float | None) -> str:
    """Format a fraction as a percentage, with enough decimals to tell it from 0% and from 100%.

    >>> [format_percent(share) for share in (0.25, 0.00123, 0.99962, 0, 1, None)]
    ['25.0%', '0.12%', '99.962%', '0.0%', '100.0%', '-']
    """
    if share is None:
        return "-"
    distance = round(min(abs(share), abs(1 - share)), 12)
    return f"{share:.{_percent_digits(distance)}%}"


def format_ratio(value: float | None) -> str:
    """Format a ratio with two decimals, or with none from 1,000 up. None becomes a dash."""
    if value is None:
        return "-"
    return f"{value:z,.2f}" if abs(value) < 1000 else f"{value:,.0f}"


def format_p_value(p: float | None) -> str:
    """Format a p-value, showing a very small one as "<0.0001"."""
    return "<0.0001" if p is not None and p < 1e-4 else format_number(p)


def format_interval(estimate: Estimate, formatter: NumberFormatter = format_number) -> str:
    """Format an estimate's interval as "lower to upper", or return "" if it has none."""
    return (
        ""
        if estimate.lower is None
        else f"{formatter(estimate.lower)} to {formatter(estimate.upper)}"
    )


def pluralise(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural, as in "3 days"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_day(when: date) -> str:
    """Format a date as in "4 May 2020", with the month abbreviated."""
    return f"{when.day} {when:%b %Y}"


def format_span(span: Window) -> str:
    """Format a span by its first and last day.

    >>> format_span(Window(date(2020, 3, 16), date(2020, 4, 27)))
    '16 Mar to 26 Apr 2020'
    """
    first, last = span.start, span.end - timedelta(days=1)
    if first == last:
        return format_day(last)
    return f"{format_day(first).removesuffix(f' {last.year}')} to {format_day(last)}"


def prefix_with_label(label: str, text: str) -> str:
    """Return "LABEL: sentence", with the first letter of the sentence in lower case.

    >>> prefix_with_label("In ward=3", "Since May it overstates risk.")
    'In ward=3: since May it overstates risk.'
    """
    return f"{label}: {text[0].lower()}{text[1:]}"


def join_names(
    names: Sequence[str], max_names: int = MAX_LISTED_NAMES, conjunction: str = "and"
) -> str:
    """Join names as in "a, b and c", replacing those beyond `max_names` with a count.

    >>> join_names(["a"]), join_names(list("abc"), conjunction="or"), join_names(list("abcde"), 3)
    ('a', 'a, b or c', 'a, b, c and 2 more')
    """
    # "and 1 more" would be no shorter than the name that it replaces.
    if len(names) > max_names + 1:
        names = [*names[:max_names], f"{len(names) - max_names} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def truncate(text: str, max_width: int) -> str:
    """Fit a text on one line of at most `max_width` letters, ending in "…" if it was cut.

    A wide character, such as a Japanese one, counts as two letters.

    >>> truncate("abcdef", 4), truncate("東京都立病院", 7)
    ('abc…', '東京都…')
    """
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    ends = list(accumulate(1 + (east_asian_width(letter) in "WF") for letter in text))
    if not ends or ends[-1] <= max_width:
        return text
    return f"{text[: bisect_right(ends, max_width - 1)]}…"


def window_name(start: date, cadence: Cadence) -> str:
    """Return the everyday name of the window that starts on a day.

    >>> window_name(date(2020, 5, 4), "week")
    'the week of 4 May 2020'
    """
    day = f"{start.day} {start:%B %Y}"
    return {
        "day": day,
        "week": f"the week of {day}",
        "month": f"{start:%B %Y}",
        "quarter": f"Q{(start.month + 2) // 3} {start.year}",
        "year": str(start.year),
    }[cadence]


def in_window(start: date, cadence: Cadence) -> str:
    """Return a window's name preceded by "in", or by "on" if the window is a day.

    >>> in_window(date(2020, 5, 4), "day"), in_window(date(2020, 5, 1), "month")
    ('on 4 May 2020', 'in May 2020')
    """
    return f"{'on' if cadence == 'day' else 'in'} {window_name(start, cadence)}"


def format_effect_size(value: float, *, signed: bool = False) -> str:
    """Format an effect size, usually with two decimals. `signed` adds "+" to a positive value.

    >>> size = format_effect_size
    >>> size(0.2), size(-0.4137), size(0.00312, signed=True), size(12345.6)
    ('0.20', '-0.41', '+0.0031', '12,346')
    """
    style = ",.0f" if abs(value) >= 100 else ".2g" if 0 < abs(value) < 0.01 else ".2f"
    return format(value, "+" * signed + style)


def outcome_formatter(family: Family) -> NumberFormatter:
    """Return the function that formats scores and mean outcomes for a kind of model.

    It writes risks as percentages, and other values as plain numbers.
    """
    return format_percent if family.has_events else format_number


def format_comparable(family: Family, *values: float) -> list[str]:
    """Format several predictions or mean outcomes with the same precision, enough to compare them.

    >>> from prefect_calibration.families import FAMILIES
    >>> binary = FAMILIES["binary"]
    >>> format_comparable(binary, 0.08, 0.054), format_comparable(binary, 0.00124, 0)
    (['8.0%', '5.4%'], ['0.12%', '0.00%'])
    >>> format_comparable(FAMILIES["regression"], 1.0004, 1.0012)
    ['1.00040', '1.00120']
    """
    if family.has_events:
        smallest = min((min(value, 1 - value) for value in values if 0 < value < 1), default=1)
        return [f"{value:.{_percent_digits(smallest)}%}" for value in values]
    spread = (max(values) - min(values)) or max(map(abs, values)) / 10 or 1
    digits = min(max(1 - floor(log10(spread)), 0), 12)
    return [f"{value:,.{digits}f}" for value in values]


def format_loss(value: float) -> str:
    """Format a loss, such as the log loss, to four significant digits.

    The losses of two models are often so close that fewer digits would make them look equal.
    """
    return f"{value:,.0f}" if value >= 999.5 else f"{value:#.4g}"


def format_people_count(count: int) -> str:
    """Format a count of people, showing a small group as "<10" so that nobody can be identified."""
    return f"<{min_group():,}" if is_small(count) else f"{count:,}"


def format_per_thousand(share: float, rows: int) -> str:
    """Format a share of some rows as a count per 1,000. A small group gets only an upper bound.

    >>> [format_per_thousand(share, 4000) for share in (0.1234, 0.0042, 0.001, 0)]
    ['123 in 1,000', '4.2 in 1,000', 'fewer than 2.5 in 1,000', 'none']
    """
    if not share:
        return "none"
    if is_small(max(round(share * rows), 1)):
        return f"fewer than {format_count(1000 * min_group() / rows)} in 1,000"
    return f"{format_count(1000 * share)} in 1,000"


def format_count(count: float) -> str:
    """Format an estimated count as a whole number or, below ten, with two significant digits."""
    return f"{count:,.0f}" if abs(count) >= 9.95 else f"{count:.2g}"


def format_duration(duration: timedelta) -> str:
    """Format a duration in months, days or hours, as the user would have written it."""
    if isinstance(duration, Months):
        return pluralise(duration.count, "month")
    if duration.seconds:
        return f"{duration / timedelta(hours=1):g} h"
    return pluralise(duration.days, "day")


def _percent_digits(distance: float) -> int:
    """Return how many decimals a percentage needs so as not to be rounded to 0% or 100%.

    The result is from 1 to 6.

    Args:
        distance: How far the fraction is from 0 or from 1, whichever is nearer.
    """
    return min(max(-1 - floor(log10(distance or 1)), 1), 6)


def neutralise_markup(text: str) -> str:
    """Return a text on one line, neutralising anything that a chat service could read as markup.

    This stops a user's data from triggering mentions, links or formatting in an alert.

    >>> neutralise_markup("age_band=<65, 5% or more")
    'age_band=<65, 5% or more'
    >>> "@channel" in neutralise_markup("ward=@channel")
    False
    """
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _TO_FULL_WIDTH), line.replace("`", "'"))
