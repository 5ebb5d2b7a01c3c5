"""Stores a monitor's log of decisions and its recalibrations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from prefect_calibration.core.decisions import Decision, TrialResult
from prefect_calibration.core.serialization import from_plain, to_plain
from prefect_calibration.core.verdicts import Acknowledgement, Incident
from prefect_calibration.core.windows import Window, span_json, utc_now
from prefect_calibration.registry.recalibration import Recalibration
from prefect_calibration.registry.records import RecalibrationRecord, Registry
from prefect_calibration.stats.logistic import RecalibrationStep
from prefect_calibration.storage.tables import (
    Repository,
    decisions,
    monitors,
    recalibration_changes,
    recalibration_progress,
    recalibrations,
    series,
    tallies,
)


class DecisionRepository(Repository):
    """Reads and writes a monitor's log of decisions and its recalibrations.

    Both are keyed by the monitor's name and not by a fingerprint, so they survive any change of
    settings.
    """

    def load_registry(self) -> Registry:
        """Load the registry of all the monitor's recalibrations, with the decisions about each."""
        # The store does not record whether a recalibration takes probabilities, percentages or
        # logits, so the scale comes from the current settings.
        scale, records = self.monitor.scale.name, []
        query = self._select(recalibrations).order_by(recalibrations.c.version)
        for row in self.connection.execute(query).all():
            update = dict(row.fitted_step)
            classes = tuple(map(tuple, update.pop("classes", ())))
            model = self._model_version_of(row) if self.monitor.predictions.version else None
            plain = {
                "monitor": self.monitor.name,
                "model_version": model,
                "version": row.version,
                "scale": scale,
                "steps": row.steps,
                "classes": [{"label": label, "column": column} for label, column in classes],
            }
            record = RecalibrationRecord(
                number=row.version,
                method=row.method,
                map=Recalibration.from_dict(plain),
                update=RecalibrationStep(**update),
                parent=row.parent,
                fitted_on=Window(row.fit_start, row.fit_end),
                rows=row.row_count,
                events=row.events,
                subject=row.subject,
                incident=row.incident,
                is_forced=row.is_forced,
                model=model,
            )
            records.append(record)
        registry = Registry(
            scale, records, classes=self.monitor.predictions.classes
        ).with_decisions(*self._recalibration_decisions())
        progress = self.connection.execute(self._select(recalibration_progress)).first()
        if progress is None:
            return registry
        registry = registry.with_note(progress.note, progress.advice)
        return replace(registry, last_examined=progress.examined)

    def log(self) -> list[Decision]:
        """Return every decision, including those about recalibrations, in the order recorded."""
        all_decisions = [*self.of_kind(), *self._recalibration_decisions()]
        return sorted(all_decisions, key=lambda decision: decision.recorded_at or datetime.max)

    def of_kind(self, kind: str | None = None) -> list[Decision]:
        """Return the decisions of one kind, or of all kinds if `kind` is None, oldest first.

        Decisions about recalibrations are never included.
        """
        c = decisions.c
        columns = c.kind, c.day, c.reason, c.actor, c.details, c.recorded_at, c.incident
        query = self._select(decisions, *columns)
        query = query.where(c.kind == kind) if kind else query
        return [
            Decision(**r._asdict()) for r in self.connection.execute(query.order_by(c.sequence))
        ]

    def with_acknowledgements(self, incidents: Sequence[Incident]) -> list[Incident]:
        """Return copies of the incidents, each with its latest acknowledgement filled in.

        An acknowledged incident is announced again if it worsens or its acknowledgement expires. It
        then counts as unacknowledged until someone acknowledges it again.
        """
        if not incidents:
            return []
        c, acknowledgements = decisions.c, dict[str, Acknowledgement | None]()
        query = self._select(decisions).where(c.kind.in_(["acknowledged", "raised"]))
        for row in self.connection.execute(query.order_by(c.sequence)):
            plain = {"by": row.actor, "at": row.recorded_at, "note": row.reason, **row.details}
            acknowledgements[row.incident] = (
                None if row.kind == "raised" else from_plain(Acknowledgement, plain)
            )
        return [
            replace(incident, acknowledged=acknowledgements.get(incident.id))
            for incident in incidents
        ]

    def announced_counts(self) -> dict[str, int] | None:
        """Return how many decisions of each type have been emitted as events, or None if none."""
        counts: dict[str, int] | None = self.connection.scalar(
            self._select(monitors, monitors.c.announced)
        )
        return counts

    def save_announced_counts(self, counts: dict[str, int]) -> None:
        self._update(monitors, announced=counts)

    def latest_details(self, kind: str) -> Any:
        """Return the JSON details of the latest decision of one kind, or None if there is none."""
        query = self._select(decisions, decisions.c.details).where(decisions.c.kind == kind)
        return self.connection.scalar(query.order_by(decisions.c.sequence.desc()).limit(1))

    def add(self, decision: Decision) -> None:
        """Append a decision to the log.

        A decision about a recalibration goes in the table `recalibration_changes`, and any other in
        the table `decisions`.
        """
        common = {"day": decision.day, "reason": decision.reason, "actor": decision.actor}
        specific: dict[str, Any] = {"kind": decision.kind, "details": dict(decision.details)}
        specific["incident"], table = decision.incident, decisions
        if decision.version:
            table, evidence = recalibration_changes, decision.evidence
            specific = {
                "state": decision.kind,
                "version": decision.version,
                "logged": decision.logged,
                "details": dict(decision.details),
            }
            specific["evidence"] = evidence and {
                **to_plain(evidence),
                "span": span_json(evidence.span),
            }
        ordering = {"sequence": self._next_sequence(table.c.sequence), "recorded_at": utc_now()}
        self._insert(table, [{**common, **specific, **ordering}])

    def save_registry(self, before: Registry, after: Registry) -> None:
        """Store the changes that have been made to a registry since it was loaded.

        These are new recalibrations, new decisions, and the progress of the search for a candidate.

        Args:
            before: The registry as it was loaded in this transaction.
            after: The same registry with the changes.
        """
        self._insert(recalibrations, map(_recalibration_row, after.records[len(before.records) :]))
        for decision in after.decisions[len(before.decisions) :]:
            self.add(decision)
        if (before.last_examined, before.note) != (after.last_examined, after.note):
            self._delete(recalibration_progress)
            progress = {"examined": after.last_examined, "note": after.note, "advice": after.advice}
            self._insert(recalibration_progress, [progress])

    def _model_version_of(self, recalibration_row: Any) -> str | None:
        """Return the model version to which a stored recalibration belongs, or None if unknown.

        No version is stored if the recalibration predates the setting `predictions.version`. The
        version is then inferred from the windows on which the recalibration was fitted.
        """
        if recalibration_row.model:
            return str(recalibration_row.model)
        # Choose the version that has the largest row count in a single window.
        tally, names = tallies.c, series.c
        is_same_series = (names.monitor == tally.monitor) & (names.segment == tally.segment)
        query = (
            self._select(tallies, names.model)
            .join_from(tallies, series, is_same_series)
            .where(tally.is_current, names.model.is_not(None), ~names.is_challenger)
            .where(
                tally.window_start >= recalibration_row.fit_start,
                tally.window_start < recalibration_row.fit_end,
            )
            .order_by(tally.row_count.desc(), tally.segment)
        )
        model: str | None = self.connection.scalar(query.limit(1))
        return model

    def _recalibration_decisions(self) -> Iterator[Decision]:
        """Yield the decisions about recalibrations, oldest first."""
        query = self._select(recalibration_changes).order_by(recalibration_changes.c.sequence)
        for row in self.connection.execute(query).all():
            evidence = None
            if row.evidence:
                span = {
                    "start": row.evidence["span"]["from"],
                    "end": row.evidence["span"]["before"],
                }
                evidence = from_plain(TrialResult, {**row.evidence, "span": span})
            values = row.state, row.day, row.reason, row.actor, row.version, row.logged
            yield Decision(*values, evidence, row.details or {}, recorded_at=row.recorded_at)


def _recalibration_row(record: RecalibrationRecord) -> dict[str, object]:
    classes = record.map.classes
    return {
        "version": record.number,
        "method": record.method,
        "steps": record.map.to_dict()["steps"],
        "fitted_step": record.update.to_dict() | ({"classes": classes} if classes else {}),
        "parent": record.parent,
        "fit_start": record.fitted_on.start,
        "fit_end": record.fitted_on.end,
        "row_count": record.rows,
        "events": record.events,
        "subject": record.subject,
        "incident": record.incident,
        "is_forced": record.is_forced,
        "model": record.model,
    }
