"""The stored rows that count as evidence: all but those that `exclude` takes out."""

from collections.abc import Callable, Sequence

from prefect_calibration.config.exclusions import Cut, cut_of
from prefect_calibration.core.readings import StoredWindow
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.storage.readings import Readings

Load = Callable[[Series, Sequence[StoredWindow]], list[Tally]]


def cut_in(readings: Readings, series: Series, item: StoredWindow) -> Cut | None:
    if not readings.monitor.excludes_any_of(item.window):
        return None
    present = [readings.series[name] for name in item.profile.segments]
    return cut_of(readings.monitor.exclude, series, item.window, present)


def kept_tallies(
    readings: Readings, series: Series, items: Sequence[StoredWindow], load: Load
) -> list[Tally]:
    """One for each window. That of a window which is wholly excluded is empty."""
    tallies = load(series, items)
    for place, item in enumerate(items):
        if cut := cut_in(readings, series, item):
            tallies[place] = Tally.sum(load(part, [item])[0] for part in cut.rest)
    return tallies
