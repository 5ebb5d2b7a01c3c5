"""Records a monitor's runs and settings, and carries results over when the settings change.

The store keeps a separate history of results for each fingerprint of the settings. A new history
inherits every incident. The new settings apply only from the start of their reference, so the
verdicts on earlier windows are inherited too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import UTC, date, datetime, timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, cast

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.core.serialization import UtcDatetime
from prefect_calibration.core.windows import utc_now
from prefect_calibration.storage import tables
from prefect_calibration.storage.tables import Repository, monitors, runs, settings
from prefect_calibration.storage.verdicts import VerdictRepository

# URLs are not stored, because they may contain a password. A query is stored only as its hash.
_UNSTORED_SETTINGS = {"source", "store", "alerts", "folder", "report"}

_SETTINGS_NOT_AFFECTING_VERDICTS = (
    "notes",
    "owner",
    "features",
    "schedule",
    "report_url",
    "reads",
    "privacy",
)


@dataclass(frozen=True)
class Run:
    """Records one run of a monitor. All times are in UTC.

    Attributes:
        as_of: The moment that the run treated as the present.
        state: How the run ended. A run that was killed stays `running`.
        message: The reason why the run failed, if it did.
        version: The release of this package that made the run.
    """

    run_id: str
    started_at: UtcDatetime
    as_of: UtcDatetime
    state: Literal["running", "completed", "failed"]
    finished_at: UtcDatetime | None = None
    message: str | None = None
    notes: Sequence[str] = ()
    version: str = ""


_RUN_COLUMNS = [runs.c[field.name] for field in fields(Run)]


def storable_settings(monitor: Monitor) -> dict[str, Any]:
    """Return the monitor's settings as JSON for the store, without those that may hold secrets."""
    return monitor.model_dump(mode="json", by_alias=True, exclude=_UNSTORED_SETTINGS)


def changed_settings(
    before: Mapping[str, Any], after: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> dict[str, list[Any]]:
    """Return each setting that differs, as a mapping from its dotted key to [old, new] values.

    A key that is absent from `before` is a setting that a newer release of this package added. It
    is ignored if `after` leaves it empty or at its default, as the user has then changed nothing.

    Args:
        defaults: The default values of these keys. They are a whole monitor's unless given.

    >>> changed_settings({"a": {"b": 1, "c": 2}}, {"a": {"b": 3, "c": 2}, "notes": {}})
    {'a.b': [1, 3]}
    """
    if defaults is None:
        defaults = storable_settings(Monitor.model_construct())  # type: ignore[call-arg]
    changed: dict[str, list[Any]] = {}
    for key in {**after, **before}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            inner = changed_settings(old, new, defaults.get(key) or {})
            changed |= {f"{key}.{name}": pair for name, pair in inner.items()}
        elif old != new and (key in before or (new and new != defaults.get(key))):
            changed[key] = [old, new]
    return changed


class RunRepository(Repository):
    """Reads and writes the record of a monitor's runs, and of the settings that they used."""

    def has_fingerprint_changed(self) -> bool:
        """Return whether the last run used a different fingerprint from the current settings."""
        last_fingerprint = self.connection.scalar(self._select(monitors, monitors.c.fingerprint))
        return bool(last_fingerprint != self._keys["fingerprint"])

    def last_file(self) -> Path | None:
        """Return the path of the settings file that the last run used, or None if it used none."""
        file = self.connection.scalar(self._select(monitors, monitors.c.file))
        return Path(file) if file else None

    def has_settings(self) -> bool:
        """Return whether any run has used settings with the current fingerprint."""
        return bool(self.connection.scalar(self._select(settings, settings.c.fingerprint)))

    def record_settings(self) -> dict[str, Any] | None:
        """Store the monitor's current settings as those of its latest run.

        Returns:
            The settings that were previously stored under the same fingerprint, or None. They can
                differ from the current ones, because the fingerprint does not cover every setting.
        """
        monitor, keys = self.monitor, self._keys
        history = {key: keys[key] for key in ("fingerprint", "data_fingerprint")}
        self._update(
            monitors, **history, file=monitor.file and str(monitor.file), updated_at=utc_now()
        )
        previous = self.connection.scalar(self._select(settings, settings.c.settings))
        row = {"settings": storable_settings(monitor), "last_run_at": utc_now()}
        if previous:
            self._update(settings, **row)
        else:
            fingerprints = {"judged_by": monitor.fingerprint, "read_by": monitor.data_fingerprint}
            self._insert(settings, [{**row, **fingerprints, "created_at": utc_now()}])
        return cast(dict[str, Any] | None, previous)

    def start(self, run_id: str, as_of: datetime) -> Run:
        """Record that a run has started, and return the record."""
        as_of = as_of.astimezone(UTC).replace(tzinfo=None)
        run = Run(run_id, utc_now(), as_of, "running", version=version("prefect-calibration"))
        self._insert(runs, [vars(run)])
        return run

    def finish(self, run: Run, failure: str | None, notes: Sequence[str]) -> None:
        """Record that a run has ended. `failure` is its error message, or None if it completed."""
        self._update(
            runs,
            runs.c.started_at == run.started_at,
            runs.c.run_id == run.run_id,
            state="failed" if failure else "completed",
            finished_at=utc_now(),
            message=failure,
            notes=list(notes),
        )

    def unsuccessful(self) -> list[Run]:
        """Return the runs that failed, were killed or are still running."""
        query = self._select(runs, *_RUN_COLUMNS)
        rows = self.connection.execute(query.where(runs.c.state != "completed"))
        return [Run(*row) for row in rows]

    def latest_as_of(self) -> datetime | None:
        """Return the latest time that any run has treated as the present, or None if there is none.

        A run counts only if it did not fail, and turned rows into tallies with the same settings as
        the monitor now has.
        """
        same_data_fingerprints = sa.select(settings.c.fingerprint).where(
            settings.c.monitor == self.monitor.name,
            settings.c.data_fingerprint == self._keys["data_fingerprint"],
        )
        latest = self._select(runs, sa.func.max(runs.c.as_of)).where(runs.c.state != "failed")
        as_of: datetime | None = self.connection.scalar(
            latest.where(runs.c.fingerprint.in_(same_data_fingerprints))
        )
        return as_of

    def failing_since(self) -> datetime | None:
        """Return the start time of the first failed run since the last completed run, if any."""
        started_at = runs.c.started_at
        completed = self._select(runs, sa.func.max(started_at)).where(runs.c.state == "completed")
        failed = self._select(runs, sa.func.min(started_at)).where(runs.c.state == "failed")
        last_completed = self.connection.scalar(completed)
        since: datetime | None = self.connection.scalar(
            failed.where(started_at > last_completed) if last_completed else failed
        )
        return since

    def latest(self, ago: timedelta = timedelta(hours=-1)) -> Run | None:
        """Return the latest run, or None if there is none.

        Args:
            ago: If positive, only runs that started at least this long ago count. The default of
                minus one hour prefers runs dated at most an hour in the future, so that a run from
                a machine with a wrong clock does not hide the real latest run.
        """
        query = self._select(runs, *_RUN_COLUMNS)
        query = query.order_by(runs.c.started_at.desc()).limit(1)
        row = self.connection.execute(query.where(runs.c.started_at <= utc_now() - ago)).first()
        # If every run is dated in the future, the latest of them is better than none.
        if row is None and ago <= timedelta():
            row = self.connection.execute(query).first()
        return Run(*row) if row else None


class HistoryTransfer:
    """Carries verdicts and incidents over to the current history when a monitor's settings change.

    A history is the set of results that the store keeps under one fingerprint of the settings.

    Attributes:
        current: The repository of the history for the current settings.
    """

    def __init__(self, current: VerdictRepository) -> None:
        self.current, self.monitor, c = current, current.monitor, tables.settings.c
        query = sa.select(tables.settings).where(c.monitor == current.monitor.name)
        query = query.order_by(sa.func.coalesce(c.last_run_at, c.created_at).desc())
        self._histories = current.connection.execute(query).all()

    def carry_over(self) -> None:
        """Copy incidents and verdicts from the monitor's earlier settings to its current settings.

        - Every incident is copied. One that will be judged again gets the names of the changed
          settings in its evidence, as `outdated_by`.
        - Verdicts are copied only for the windows before the current reference.
        - The windows from the current reference on are marked to be judged again.
        """
        current, last = self.current, self.current.for_last_run()
        inherited = last.incidents()
        if (
            previous := self._previous_history_with_reference()
        ) and current.reference_start > date.min:
            source = current.for_fingerprint(previous.fingerprint)
            current.copy_before_reference(source)
            inherited = [
                incident
                for incident in source.incidents()
                if incident.opened < current.reference_start and not incident.is_recent
            ] + inherited
        last_settings = next(
            (h.settings for h in self._histories if h.fingerprint == last.fingerprint), None
        )
        changed = (
            list(changed_settings(last_settings, storable_settings(self.monitor)))
            if last_settings
            else []
        )
        changed = [
            key for key in changed if key.partition(".")[0] not in _SETTINGS_NOT_AFFECTING_VERDICTS
        ]
        merged, seen = [], set[object]()
        for incident in [*inherited, *current.incidents()]:
            if seen.isdisjoint(
                keys := {incident.id, (incident.topic, incident.indicator, incident.opened)}
            ):
                seen |= keys
                evidence = incident.evidence.without("outdated_by")
                if incident.opened >= current.reference_start and not (
                    incident.withdrawn or incident.is_recent
                ):
                    evidence = evidence.updated(outdated_by=changed)
                merged.append(replace(incident, evidence=evidence))
        current.replace_incidents(merged)
        current.invalidate_all()

    def unfinished_settings(self, before: date) -> Mapping[str, Any] | None:
        """Return the previous settings if some windows must still be judged by them, or else None.

        This happens when the user moves the reference later, say from January to June. The mature
        windows from February to May must still be compared with January. The previous settings are
        returned while any of those windows lacks a verdict, unless the current settings have
        already been used on a window from June on.

        Args:
            before: The day on which the latest mature window ends.
        """
        current, previous = self.current, self._previous_history_with_reference()
        if not previous or previous.reference_start >= current.reference_start:
            return None
        if any(
            start >= current.reference_start for start in current.checks(include_retracted=True)
        ):
            return None
        judged_until = current.for_fingerprint(previous.fingerprint).latest_end() or date.min
        return (
            dict(previous.settings) if judged_until < min(before, current.reference_start) else None
        )

    def _previous_history_with_reference(self) -> Any:
        """Return the stored record of the earlier settings whose verdicts to copy, or None.

        Earlier settings qualify if they have another fingerprint, have a stored reference, and turn
        rows into tallies in the same way as the current ones. The most recently used are chosen.
        """
        others = (row for row in self._histories if row.fingerprint != self.current.fingerprint)
        same_data = (row for row in others if row.read_by == self.monitor.data_fingerprint)
        return next((row for row in same_data if row.reference_start), None)
