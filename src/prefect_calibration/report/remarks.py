"""What the monitor's file says about its own history: `notes` and `exclude`."""

from collections.abc import Sequence
from datetime import date, timedelta

from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.page import Table
from prefect_calibration.text.figures import day, days, shortened

MOST_IN_THE_KEY = 6


def notes(contents: Contents) -> list[tuple[date, str]]:
    """Those that the charts reach, oldest first."""
    shown = _shown(contents)
    return sorted(
        each for each in contents.monitor.notes.items() if shown.start <= each[0] < shown.end
    )


def key(shown: Sequence[tuple[date, str]]) -> dict[str, str]:
    """A few notes are spelt out above the charts."""
    if len(shown) > MOST_IN_THE_KEY:
        return {"line": "Notes, listed below"}
    cut = (shortened(text, 50) for _, text in shown)
    return {f"line note-{number}": f"{number}: {text}" for number, text in enumerate(cut, 1)}


def excluded(contents: Contents) -> list[tuple[Window, str, str]]:
    """Each span as whole windows, with its segment and its reason."""
    cadence, found = contents.monitor.window, []
    for each in contents.monitor.exclude:
        if each.touches(_shown(contents)):
            last = window_of(min(each.before, _shown(contents).end) - timedelta(days=1), cadence)
            first = window_of(max(each.start, _shown(contents).start), cadence)
            found.append((Window(first.start, last.end), each.segment, each.why))
    return sorted(found)


def remarks_table(contents: Contents) -> list[Table]:
    rows = [
        (when, [day(when), f"Note {number}", text])
        for number, (when, text) in enumerate(notes(contents), 1)
    ]
    for span, segment, why in excluded(contents):
        rows.append(
            (span.start, [days(span), f"Excluded: {contents.disclosure.whom(segment)}", why])
        )
    ordered = [row for _, row in sorted(rows)]
    table = Table("Notes and excluded spans", ["When", "What", "Text"], ordered, is_wide=True)
    return [table] if rows else []


def _shown(contents: Contents) -> Window:
    return Window(contents.history[0].verdict.window.start, contents.history[-1].verdict.window.end)
