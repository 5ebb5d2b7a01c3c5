"""Making sure that the source is the one whose rows are stored under the monitor's name."""

from collections.abc import Sequence
from datetime import date, datetime

from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.plain import digest
from prefect_calibration.core.readings import StoredWindow
from prefect_calibration.core.series import EVERYONE
from prefect_calibration.core.tally import Tally
from prefect_calibration.engine.job import Job
from prefect_calibration.engine.reading.likeness import are_same_rows
from prefect_calibration.errors import InputError
from prefect_calibration.sources.source import Source
from prefect_calibration.storage.database import Stored

_COMPARED = {"day": 28, "week": 4, "month": 2, "quarter": 1, "year": 1}
# Only these options of a URL say where the rows are. Any other may be a secret.
_PLACES = {"host", "port", "unix_socket", "service", "dbname", "database", "schema", "options"}
_PLACES |= {"folder", "catalog", "http_path"}


def admit_source(job: Job, first_day: date | None, since: date | None) -> None:
    """Log the source if it is new to this history. Refuse one with other rows, unless `since`."""
    with job.reading() as stored:
        log = _log(stored)
    if log and log[-1].details["address"] == _address(job.source):
        return
    day, replaces = datetime.now(job.monitor.zone).date(), False
    reason = "The source's address changed." if log else "A run first saw this source."
    if refusal := source_refusal(job, first_day):
        if since is None:
            raise InputError(refusal)
        day, replaces, reason = since, True, "A source with other rows took over."
    details = {"address": _address(job.source), "history": job.monitor.data_fingerprint}
    with job.writing() as stored:
        if _log(stored) == log:
            details_of_it = {**details, "replaces": replaces}
            stored.decisions.add(Decision("source", day, reason, details=details_of_it))
        require_own_source(job, stored)


def has_new_address(job: Job) -> bool:
    """Whether the stored rows were last read from somewhere else."""
    with job.reading() as stored:
        log = _log(stored)
    return bool(log) and log[-1].details["address"] != _address(job.source)


def require_own_source(job: Job, stored: Stored) -> None:
    """Two runs that start together with different sources must not both write."""
    if _log(stored)[-1].details["address"] != _address(job.source):
        raise InputError(
            f"source: a run with another source is using the name {job.monitor.name!r} in this "
            "store. Give each monitor a name of its own."
        )


def source_refusal(job: Job, first_day: date | None) -> str | None:
    """Why the source cannot carry the stored history on, if it cannot."""
    with job.reading() as stored:
        log, (foreign, _) = _log(stored), earlier_sources(stored)
        windows = stored.readings.windows()
    filled = [item for k, item in windows.items() if item.profile.predictions and k not in foreign]
    if not filled or (log and log[-1].details["address"] == _address(job.source)):
        return None
    held = [item for item in filled if first_day and first_day < item.window.end]
    # A purge may have taken a part of the oldest.
    whole = [item for item in held[:1] if first_day and first_day < item.window.start] + held[1:]
    # Format 0001 logged no source, so there only rows that differ speak against it.
    compared = (whole or (held if log else []))[-_COMPARED[job.monitor.window] :]
    if _holds(job, compared) if compared else not log:
        return None
    shown = compared or filled
    return (
        f"source: this is not the source whose results are stored under the name "
        f"{job.monitor.name!r}: it does not hold the rows that were read from "
        f"{shown[0].window.start} before {shown[-1].window.end}. If it is another monitor, give "
        "it a new name. If it takes the old source's place, run with --since DATE to replace the "
        f"results from that day on; --since {min(windows)} includes the reference."
    )


def earlier_sources(stored: Stored) -> tuple[frozenset[date], date]:
    """The windows that still hold another source's rows, and the day from which they give way."""
    takeovers = [decision for decision in _log(stored) if decision.details["replaces"]]
    if not takeovers:
        return frozenset(), date.max
    last, windows = takeovers[-1], stored.readings.windows().items()
    moment = last.recorded_at or datetime.max
    return frozenset(start for start, item in windows if item.last_read_at < moment), last.day


def _holds(job: Job, items: Sequence[StoredWindow]) -> bool:
    with job.reading() as stored:
        tallies = job.tallies.get(stored, EVERYONE, items)
    batches = job.source.batches([item.window for item in items])
    readings = [reading for batch in batches for reading in job.source.read(batch)]
    return are_same_rows(
        [
            ((item.profile, tally), (read.profile, read.tallies.get(EVERYONE, Tally.sum([]))))
            for item, tally, read in zip(items, tallies, readings, strict=True)
        ]
    )


def _log(stored: Stored) -> list[Decision]:
    history = stored.monitor.data_fingerprint
    return [
        each for each in stored.decisions.of_kind("source") if each.details["history"] == history
    ]


def _address(source: Source) -> str:
    """A digest of where the rows are. It has the path of files, and no password."""
    url = source.connector.url
    options = sorted(item for item in url.query.items() if item[0] in _PLACES)
    place = str(source.connector), url.username, options
    return digest(place)
