"""The scores of the latest days, whose outcomes are not mature, for recalibration to look at."""

from datetime import date, timedelta

from prefect_calibration.core.days import scores_of
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.register import as_served
from prefect_calibration.storage.database import Stored


def unjudged_scores(stored: Stored, series: Series, start: date) -> Tally:
    """As served, of the complete days from `start` on that no exclusion touches."""
    if (recent := stored.days.recent()) is None:
        return Tally.sum([])
    monitor = stored.monitor
    days = [
        each
        for day, each in stored.days.all().items()
        if start <= day < recent.before
        if not monitor.excludes_any_of(Window(day, day + timedelta(days=1)))
    ]
    switches = stored.decisions.register().switches_of(series.version)
    return as_served(monitor.family, switches, scores_of(days, series.name))
