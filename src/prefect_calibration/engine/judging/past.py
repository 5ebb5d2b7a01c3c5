"""A monitor's stored windows, in the form that recalibration takes."""

from dataclasses import replace
from datetime import date
from functools import cache, cached_property

from prefect_calibration.core.days import scores_of
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import DAY, Window
from prefect_calibration.drift.case import usable_tally
from prefect_calibration.engine.judging.history import History
from prefect_calibration.recalibration.past import Samples
from prefect_calibration.recalibration.register import as_served


class StoredPast:
    """A `Past`. That of one version reads as if it were the monitor's only model."""

    def __init__(self, history: History, model: str | None = None) -> None:
        self.history, self.stored, self.model = history, history.stored, model
        self._whole = Series(model=model)
        self._of = cache(lambda model: StoredPast(history, model))
        self._served: dict[Window, Tally] = {}

    def of(self, model: str) -> "StoredPast":
        return self._of(model)

    def serving(self, day: date) -> list[str]:
        return self.history.serving(day)

    @cached_property
    def windows(self) -> list[Window]:
        reference = self.stored.judgements.reference()
        later = self.history.within(Window(reference.end, date.max)) if reference else []
        return [item.window for item in later]

    @cached_property
    def incidents(self) -> list[Incident]:
        judgements, named = self.stored.judgements, self.stored.readings.series
        found = [each for each in judgements.incidents() if each.opened >= judgements.since]
        if self.model is None:
            return found
        own = {name: each.served.name for name, each in named.items() if each.version == self.model}
        return [replace(each, segment=own[each.segment]) for each in found if each.segment in own]

    @property
    def unjudged(self) -> Tally:
        history, monitor = self.history, self.history.monitor
        if (recent := self.stored.days.recent()) is None:
            return Tally.sum([])
        days = [
            each
            for day, each in self.stored.days.all().items()
            if history.span.end <= day < recent.before
            if not monitor.excludes_any_of(Window(day, day + DAY))
        ]
        switches = history.register.switches_of(self.model)
        return as_served(monitor.family, switches, scores_of(days, self._whole.name))

    def samples(self, span: Window) -> Samples:
        windows = [item.window for item in self.history.within(span)]
        if lacking := [window for window in windows if window not in self._served]:
            span = Window(lacking[0].start, lacking[-1].end)
            for period in self.history.periods(self._whole, span):
                self._served[period.window] = period.tally if period.is_usable else period.tally[:0]
        return {window: self._served[window] for window in windows if len(self._served[window])}

    def segments(self, span: Window) -> dict[Series, Tally]:
        return {
            series: usable_tally(self.history.periods(series, span))
            for series in self.history.first_seen
            if series.whole == self._whole and not series.is_whole
        }
