"""Reading a monitor's results."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL, Incident
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.readings import Check, Profile
from prefect_calibration.recalibration.map import Recalibration
from prefect_calibration.recalibration.register import Register
from prefect_calibration.results import Result, Standing
from prefect_calibration.stats.estimate import Estimate
from prefect_calibration.stats.features import Contrast, contrasts
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.panel import Panel
from prefect_calibration.stats.tally import Tally
from prefect_calibration.storage.database import Database
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.outbox import Outbox
from prefect_calibration.storage.overview import Overview
from prefect_calibration.storage.readings import EVERY_DAY, Readings
from prefect_calibration.storage.recalibrations import Recalibrations, empty_register
from prefect_calibration.storage.runs import Runs
from prefect_calibration.storage.status import Status
from prefect_calibration.storage.tables import FORMAT
from prefect_calibration.windows import Window, window_of


class Store:
    """The stored results of one monitor, under its present settings. Needs no source."""

    def __init__(self, monitor: Monitor | str | Path) -> None:
        self.monitor = monitor if isinstance(monitor, Monitor) else Monitor.from_file(monitor)
        self.database = Database(self.monitor)
        found = self.database.format()
        if found not in (None, FORMAT):
            self.database.bring_up_to_date()
        self.exists = found is not None

    def status(self) -> Status:
        if not self.exists:
            return Status([], [], None, None, empty_register(self.monitor), [])
        with self._open() as (readings, judgements):
            start = judgements.latest_start()
            return Status(
                latest=self._results(readings, judgements, start) if start else [],
                open_incidents=[i for i in judgements.incidents() if i.closed is None],
                reference=judgements.reference(),
                last_run=Runs(readings.connection, self.monitor).latest(),
                recalibrations=Recalibrations(readings.connection, self.monitor).register(),
                waiting=Outbox(readings.connection, self.monitor).waiting(),
            )

    def history(self, segment: str | None = None) -> list[Result]:
        """The current revision of every window, oldest first."""
        if not self.exists:
            return []
        with self._open() as (readings, judgements):
            return self._results(readings, judgements, segment=segment)

    def incidents(self) -> list[Incident]:
        if not self.exists:
            return []
        with self._open() as (_, judgements):
            return judgements.incidents()

    def reference(self) -> dict[str, Panel]:
        """Each segment's panel over the whole reference."""
        if not self.exists:
            return {}
        with self._open() as (_, judgements):
            return judgements.reference_panels()

    def recalibrations(self) -> Register:
        """Every version of the map, with its state and evidence."""
        if not self.exists:
            return empty_register(self.monitor)
        with self.database.reading() as connection:
            return Recalibrations(connection, self.monitor).register()

    def active_map(self, on: date | None = None) -> Recalibration:
        """The map that is live now, or was on a day. With none, one that changes nothing.

        Raises:
            InputError: if the store does not know the monitor. A mistyped name or a missing file
                must not pass for "no map is live".
        """
        self.require_a_run()
        return self.recalibrations().active_map(on)

    def require_a_run(self) -> None:
        if self.exists:
            with self.database.reading() as connection:
                if Runs(connection, self.monitor).latest():
                    return
        raise InputError(
            f"The monitor {self.monitor.name!r} has never run with this store. Run it first, or "
            "check its name and store."
        )

    def features(self, span: Window) -> list[Contrast]:
        """What sets the highest-risk tenth apart, over the windows of `span` that are sound."""
        if not self.exists:
            return []
        with self._open() as (readings, judgements):
            sound = _sound(judgements)
            return contrasts(sums for k, sums in readings.features(span).items() if k in sound)

    def pooled(self, span: Window) -> Panel:
        """One panel of all the rows in the windows of `span` that are sound, as served."""
        from prefect_calibration.recalibration.losses import LOSSES
        from prefect_calibration.recalibration.served import as_served
        from prefect_calibration.stats.compute import compute_panel

        tallies = []
        if self.exists:
            with self._open() as (readings, judgements):
                sound = _sound(judgements)
                tallies = [each for k, each in readings.tallies(span, ALL).items() if k in sound]
        kind = KINDS[self.monitor.kind]
        served = as_served(LOSSES[kind.name], self.recalibrations().switches, Tally.sum(tallies))
        return compute_panel(served, kind, thresholds=self.monitor.thresholds)

    def standings(self) -> dict[str, list[Standing]]:
        """Each segment's statuses and counts, oldest first. Much quicker than `history`."""
        if not self.exists:
            return {}
        with self.database.reading() as connection:
            return Overview(connection, self.monitor).standings()

    def profiles(self) -> dict[date, Profile]:
        """The counts that the quality gate saw, by the window's start."""
        if not self.exists:
            return {}
        with self._open() as (readings, _):
            return {start: stored.profile for start, stored in readings.windows().items()}

    def checks(self) -> dict[date, Check]:
        """The gate's result on the revision that each window's verdicts rest on."""
        if not self.exists:
            return {}
        with self._open() as (_, judgements):
            return judgements.checks()

    @contextmanager
    def _open(self) -> Iterator[tuple[Readings, Judgements]]:
        with self.database.reading() as connection:
            yield Readings(connection, self.monitor), Judgements(connection, self.monitor)

    def _results(
        self,
        readings: Readings,
        judgements: Judgements,
        start: date | None = None,
        segment: str | None = None,
    ) -> list[Result]:
        verdicts = judgements.verdicts(start)
        if verdicts and segment is not None and segment not in verdicts:
            raise InputError(f"There is no segment {segment!r}. {suggest(segment, verdicts)}")
        span = window_of(start, self.monitor.window) if start else EVERY_DAY
        windows, panels = readings.windows(span), readings.panels(span, segment)
        references, corrected = judgements.reference_panels(), judgements.corrected(start)
        register = Recalibrations(readings.connection, self.monitor).register()
        kind = KINDS[self.monitor.kind]
        undefined = dict.fromkeys(kind.metrics, Estimate(reason="no rows"))
        empty = Panel(kind.name, 0, 0 if kind.name == "binary" else None, undefined)
        results = []
        for name in verdicts if segment is None else verdicts.keys() & {segment}:
            reference = references.get(name, empty).metrics
            for verdict in verdicts[name]:
                panel = panels[name].get(verdict.window.start, empty)
                served = corrected.get(name, {}).get(verdict.window.start)
                change = {
                    metric: estimate.change_from(reference[metric])
                    for metric, estimate in (served or panel).metrics.items()
                    if metric in reference and verdict.status != "reference"
                }
                revision = windows[verdict.window.start].revision
                live = register.live_on(verdict.window.end - timedelta(days=1))
                number = live.number if live else None
                results.append(Result(name, verdict, panel, change, revision, served, number))
        return sorted(results, key=lambda r: (r.verdict.window, r.segment != ALL, r.segment))


def _sound(judgements: Judgements) -> set[date]:
    """The starts of the windows that passed the quality gate."""
    return {start for start, check in judgements.checks().items() if ALL not in check.problems}
