"""Stored recalibrations. They belong to the monitor's name, so editing its settings keeps them."""

from dataclasses import replace

import sqlalchemy as sa

from prefect_calibration.config import Monitor
from prefect_calibration.recalibration.map import Recalibration, Scale, Step
from prefect_calibration.recalibration.register import Register
from prefect_calibration.recalibration.versions import Change, Evidence, Version
from prefect_calibration.storage.scope import Scope
from prefect_calibration.storage.tables import (
    now,
    recalibration_changes,
    recalibration_progress,
    recalibrations,
)
from prefect_calibration.windows import Window


def empty_register(monitor: Monitor) -> Register:
    scale: Scale = monitor.predictions.scale if monitor.kind == "binary" else "amount"
    return Register(scale)


class Recalibrations(Scope):
    def register(self) -> Register:
        """Every version, with its map on the scale that the monitor has now."""
        register = empty_register(self.monitor)
        query = self._select(recalibrations).order_by(recalibrations.c.version)
        for row in self.connection.execute(query):
            steps = tuple(Step(**step) for step in row.steps)
            version = Version(
                number=row.version,
                method=row.method,
                map=Recalibration(steps, register.scale, row.version),
                update=Step(**row.fitted_step),
                parent=row.parent,
                fitted_on=Window(row.fit_start, row.fit_end),
                rows=row.row_count,
                events=row.events,
                subject=row.subject,
                incident=row.incident,
                is_forced=row.is_forced,
            )
            register.versions.append(version)
        query = self._select(recalibration_changes).order_by(recalibration_changes.c.sequence)
        for row in self.connection.execute(query):
            change = Change(row.version, row.state, row.day, row.reason, row.actor, row.logged)
            evidence = row.evidence and Evidence.from_dict(row.evidence)
            register.record(replace(change, evidence=evidence, recorded_at=row.recorded_at))
        if progress := self.connection.execute(self._select(recalibration_progress)).first():
            register.examined, register.note = progress.examined, progress.note
        return register

    def save(self, register: Register) -> None:
        """Add what is new in a register that was read in this transaction."""
        versions, changes = self._count(recalibrations), self._count(recalibration_changes)
        self._insert(recalibrations, map(_version_row, register.versions[versions:]))
        self._insert(
            recalibration_changes,
            (
                {
                    **vars(change),
                    "sequence": sequence,
                    "evidence": change.evidence and change.evidence.to_dict(tables=True),
                    "recorded_at": now(),
                }
                for sequence, change in enumerate(register.changes[changes:], changes + 1)
            ),
        )
        self._delete(recalibration_progress)
        progress = {"examined": register.examined, "note": register.note}
        self._insert(recalibration_progress, [progress])

    def _count(self, table: sa.Table) -> int:
        return int(self.connection.scalar(self._select(table, sa.func.count())) or 0)


def _version_row(version: Version) -> dict[str, object]:
    return {
        "version": version.number,
        "method": version.method,
        "steps": version.map.to_dict()["steps"],
        "fitted_step": dict(vars(version.update)),
        "parent": version.parent,
        "fit_start": version.fitted_on.start,
        "fit_end": version.fitted_on.end,
        "row_count": version.rows,
        "events": version.events,
        "subject": version.subject,
        "incident": version.incident,
        "is_forced": version.is_forced,
    }
