"""The record of each run, and of the settings it ran with."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

import sqlalchemy as sa

from prefect_calibration.storage.scope import Scope
from prefect_calibration.storage.tables import monitors, now, runs, settings

# Addresses may hold a password. A query is dumped as its digest.
_UNSTORED = {"source", "store", "alerts", "folder", "report"}


@dataclass(frozen=True)
class Run:
    """Times are UTC. A run that was killed stays `running`."""

    run_id: str
    started_at: datetime
    as_of: datetime
    state: Literal["running", "completed", "failed"]
    finished_at: datetime | None = None
    message: str | None = None
    notes: Sequence[str] = ()
    version: str = ""


class Runs(Scope):
    def start(self, run_id: str, as_of: datetime) -> Run:
        monitor = self.monitor
        self._update(
            monitors, fingerprint=monitor.fingerprint, data_fingerprint=monitor.data_fingerprint
        )
        if not self.connection.scalar(self._select(settings, sa.func.count())):
            shown = monitor.model_dump(mode="json", by_alias=True, exclude=_UNSTORED)
            self._insert(settings, [{"settings": shown, "created_at": now()}])
        as_of = as_of.astimezone(UTC).replace(tzinfo=None)
        run = Run(run_id, now(), as_of, "running", version=version("prefect-calibration"))
        self._insert(runs, [vars(run)])
        return run

    def finish(self, run: Run, failure: str | None, notes: Sequence[str]) -> None:
        self._update(
            runs,
            runs.c.started_at == run.started_at,
            runs.c.run_id == run.run_id,
            state="failed" if failure else "completed",
            finished_at=now(),
            message=failure,
            notes=list(notes),
        )

    def latest(self) -> Run | None:
        query = self._select(runs, *(runs.c[field.name] for field in fields(Run)))
        row = self.connection.execute(query.order_by(runs.c.started_at.desc()).limit(1)).first()
        return Run(*row) if row else None
