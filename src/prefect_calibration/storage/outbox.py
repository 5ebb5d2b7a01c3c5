"""Findings, kept from the transaction that makes them until everyone has been told."""

from collections.abc import Iterable

import sqlalchemy as sa

from prefect_calibration.drift.findings import Finding
from prefect_calibration.storage.scope import Scope
from prefect_calibration.storage.tables import findings, now


class Outbox(Scope):
    def told(self) -> dict[str, Finding]:
        """The latest finding on each topic."""
        latest = self._select(findings, sa.func.max(findings.c.sequence)).group_by(findings.c.topic)
        query = self._select(findings).where(findings.c.sequence.in_(latest.correlate(None)))
        return {
            r.topic: Finding(r.topic, r.event, r.details) for r in self.connection.execute(query)
        }

    def add(self, news: Iterable[Finding], *, muted: bool) -> None:
        """Muted findings count as told, and are never sent."""
        for finding in news:
            if finding.is_correction and self._take_back(finding.topic):
                continue
            last = self.connection.scalar(self._select(findings, sa.func.max(findings.c.sequence)))
            row = {
                "sequence": (last or 0) + 1,
                "topic": finding.topic,
                "event": finding.event,
                "details": dict(finding.details),
                "found_at": now(),
                "is_muted": muted,
            }
            self._insert(findings, [row])

    def _take_back(self, topic: str) -> bool:
        """Remove the topic's latest finding, if it is in no alert yet."""
        query = self._select(findings).where(findings.c.topic == topic)
        last = self.connection.execute(query.order_by(findings.c.sequence.desc()).limit(1)).first()
        if last is None or last.alert_id or last.is_muted:
            return False
        self._delete(findings, findings.c.sequence == last.sequence)
        return True
