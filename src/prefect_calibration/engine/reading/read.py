"""Reading the planned windows from the source, measuring them, and storing what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.core.readings import Reading, StoredWindow
from prefect_calibration.core.series import ALL, EVERYONE
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.reading.likeness import was_loaded_twice
from prefect_calibration.engine.reading.origin import require_own_source
from prefect_calibration.engine.reading.purge import Purges, Terms, has_lost_features
from prefect_calibration.errors import CalibrationError
from prefect_calibration.sources.layout import Layout
from prefect_calibration.sources.source import Source
from prefect_calibration.sources.survey import Size
from prefect_calibration.storage.readings import Change, Measured

LONGEST_LOAD = timedelta(days=2)
SERIES_A_COMMIT = 1000
"""Windows are measured and stored together, up to about this many series."""


@dataclass
class Intake:
    """What became of the windows that were read. Dates are their starts.

    Attributes:
        saved: those that got a revision.
        purged: those that were kept, though the source has lost their rows.
        has_doubts: an old one changed so much that all others must be read again.
        waits_for: the first one that was left for a later run, as the source is half loaded.
    """

    saved: list[date] = field(default_factory=list)
    purged: list[date] = field(default_factory=list)
    has_doubts: bool = False
    waits_for: date | None = None

    def __add__(self, later: "Intake") -> "Intake":
        saved, purged = self.saved + later.saved, self.purged + later.purged
        return Intake(saved, purged, self.has_doubts or later.has_doubts, later.waits_for)


def read_windows(source: Source, batch: Sequence[Size], shortcut: Layout | None) -> list[Reading]:
    """It needs nothing but the source, so it can run on another machine."""
    return source.read(batch, shortcut)


def store_windows(job: Job, readings: Sequence[Reading], terms: Terms) -> Intake:
    """A window is stored whole or not at all, and a killed run keeps those that it stored."""
    with job.reading() as stored:
        require_own_source(job, stored)
        known = stored.readings.windows()
        series = list(stored.readings.series.values())
        span = Window(readings[0].window.start, readings[-1].window.end)
        features = stored.readings.features(span)[ALL]
        afresh_after = (terms.since or date.max) if stored.judgements.reference() else date.min
        changes = stored.readings.changes(readings, afresh_after)
    own = {start: item for start, item in known.items() if start not in terms.foreign}
    purges = Purges(job.source, own, {r.window: r.profile for r in readings}, terms)
    intake, read_again = Intake(), []
    due: list[Change] = []
    casts_doubt = False
    for reading in readings:
        window, start = reading.window, reading.window.start
        if window == terms.first_new and purges.is_loading(window):
            intake.waits_for = start
            break
        read_again += [start] if start in known else []
        if (change := changes.get(window)) is None:
            continue
        if start in own:
            moved = max(own[start].profile.usable - reading.profile.usable, 0)
            is_kept = purges.protects(window, series) or (
                not purges.is_asked_for(window)
                and has_lost_features(features.get(start), reading.features, moved)
            )
            if is_kept and not _is_repair(job, own[start], reading):
                intake.purged.append(start)
                continue
        if not intake.has_doubts and start in own and purges.casts_doubt(window):
            intake.has_doubts = casts_doubt = True
        due.append(change)
        if start in own:
            own[start] = replace(own[start], profile=reading.profile)
        if sum(len(each.series) for each in due) >= SERIES_A_COMMIT:
            intake.saved += _commit(job, due, terms, casts_doubt)
            due, casts_doubt = [], False
    if due or read_again:
        intake.saved += _commit(job, due, terms, casts_doubt, read_again)
    return intake


def _commit(
    job: Job,
    due: Sequence[Change],
    terms: Terms,
    casts_doubt: bool,
    read_again: Sequence[date] = (),
) -> list[date]:
    """Returns the starts of the windows that got a revision."""
    revisions = list(zip(due, _measured(job.monitor, due), strict=True))
    with job.writing() as stored:
        require_own_source(job, stored)
        added = stored.readings.add(revisions) if revisions else []
        if casts_doubt:
            stored.readings.mark_doubtful(terms.planned_at)
        if read_again:
            stored.readings.mark_read(read_again)
    for change, measured in added:
        for series, (tally, _) in measured.items():
            job.tallies.keep(series, change.reading.window.start, change.revision + 1, tally)
    return [change.reading.window.start for change, _ in added]


def waiting_note(job: Job, start: date) -> str:
    """Raises instead once it has lasted too long for a load, so that people are told."""
    waiting = f"The window from {start} is waiting"
    note = (
        f"{waiting}: the latest stored windows have lost rows, as in a table that is still being "
        f"loaded. If the load is complete, run with --since {start} to go on, or with an earlier "
        "day to take in the loss."
    )
    with job.reading() as stored:
        run = stored.runs.latest(ago=LONGEST_LOAD)
    if run and any(waiting in text for text in (run.message or "", *run.notes)):
        raise CalibrationError(f"source: {note}")
    return note


def _is_repair(job: Job, item: StoredWindow, reading: Reading) -> bool:
    """Whether the rows that have gone were loaded by mistake."""
    if not reading.profile.usable or reading.profile.predictions >= item.profile.predictions:
        return False
    with job.reading() as stored:
        (tally,) = job.tallies.get(stored, EVERYONE, [item])
    return was_loaded_twice((item.profile, tally), (reading.profile, reading.tallies[EVERYONE]))


def _measured(monitor: Monitor, due: Sequence[Change]) -> list[Measured]:
    """Where the stored cells are the exact ones, the tables are left to be drawn from them."""
    exact = [change.reading.tallies[series] for change in due for series in change.series]
    coarse = [monitor.family.coarsened(tally, monitor.thresholds) for tally in exact]
    is_coarser = [len(kept) < len(tally) for kept, tally in zip(coarse, exact, strict=True)]
    panels = monitor.family.panels(exact, monitor.thresholds, drawn=is_coarser)
    pairs = zip(coarse, panels, strict=True)
    return [
        {
            series: (
                tally,
                replace(panel, missing_outcomes=change.reading.profile.missing_in(series)),
            )
            for series, (tally, panel) in zip(change.series, pairs, strict=False)
        }
        for change in due
    ]
