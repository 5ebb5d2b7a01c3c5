"""Stores findings and alerts, and tracks their delivery to each destination."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from prefect_calibration.config.routes import Route, routes
from prefect_calibration.core.findings import (
    ONLY_FOR_PAGERS,
    Alert,
    Assessment,
    Finding,
    PendingDelivery,
)
from prefect_calibration.core.serialization import from_plain, to_plain
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import utc_now
from prefect_calibration.storage.tables import Repository, deliveries, findings, outbox

_AWAITS_ALERT = findings.c.alert_id.is_(None) & ~findings.c.is_muted
"""The SQL condition for findings that are to be sent, but are not yet part of an alert."""


class Outbox(Repository):
    """Reads and writes a monitor's findings, alerts and deliveries.

    A finding is stored in the same transaction as the result that it reports, so a run that dies
    cannot lose it. Findings are later grouped into an alert. A delivery is the sending of one alert
    to one destination. An alert is marked as done once every destination that should get it has
    received it.
    """

    def latest_findings(self) -> dict[str, Finding]:
        """Return the latest finding on each topic, by topic, whether or not it has been sent yet.

        A topic is what a finding is about. The opening and closing of an incident share one topic.
        """
        latest = self._select(findings, sa.func.max(findings.c.sequence)).group_by(findings.c.topic)
        query = self._select(findings).where(findings.c.sequence.in_(latest.correlate(None)))
        return {
            r.topic: Finding(r.topic, r.event, r.details) for r in self.connection.execute(query)
        }

    def findings(self) -> list[tuple[Finding, Any]]:
        """Return every finding, oldest first, each paired with its database row.

        The row gives what the finding itself lacks: when it was found (`found_at`), whether it was
        stored without being sent (`is_muted`), and the alert that contains it (`alert_id`).
        """
        rows = self.connection.execute(self._select(findings).order_by(findings.c.sequence))
        return [(Finding(r.topic, r.event, r.details), r) for r in rows]

    def attempts(self) -> list[Any]:
        """Return a record of the attempts to send each alert to each destination.

        Each record is a row of the table `deliveries`, with the alert's `created_at` added.
        """
        query = self._select(deliveries, deliveries, outbox.c.created_at).where(
            *self._key_filter(outbox),
            outbox.c.alert_id == deliveries.c.alert_id,
            deliveries.c.attempts > 0,
        )
        # Some destinations get an alert as several messages. Each message has an extra row, with a
        # slash in its `destination`.
        return [row for row in self.connection.execute(query) if "/" not in row.destination]

    def add(self, new_findings: Iterable[Finding], *, muted: bool) -> None:
        """Add findings to the outbox.

        A finding can be a correction of the previous finding on its topic. If that previous finding
        is still waiting to be grouped into an alert, nobody has been told of it. The two then
        cancel out: the previous finding is deleted, and the correction is not added.

        Args:
            muted: Whether to store the findings without ever sending them. The end of a problem
                that was announced is still sent to paging services, whose page would stay open.
        """
        for finding in new_findings:
            if finding.is_correction and self._retract_ungrouped(finding.topic):
                continue
            last = self._latest_finding_row(finding.topic) if muted and finding.is_ending else None
            resolves_page = last is not None and not last.is_muted
            details = {**finding.details, **({ONLY_FOR_PAGERS: True} if resolves_page else {})}
            stored = self._with_announced_id(replace(finding, details=details))
            self._append(stored, utc_now(), is_muted=muted and not resolves_page)

    def refresh_incident_details(self, incident: Incident) -> None:
        """Copy an incident's current evidence to its findings that are not yet part of an alert."""
        query = self._select(findings).where(_AWAITS_ALERT, findings.c.topic == incident.topic)
        for row in self.connection.execute(query).all():
            if row.details.get("id") == incident.id:
                details = {**row.details, "details": incident.details}
                self._update(findings, findings.c.sequence == row.sequence, details=details)

    def link_review(self, topic: str, url: str) -> None:
        """Add the link to a recalibration's review to its findings that await an alert."""
        query = self._select(findings).where(_AWAITS_ALERT, findings.c.topic == topic)
        for row in self.connection.execute(query).all():
            details = {**row.details, "review_url": url}
            self._update(findings, findings.c.sequence == row.sequence, details=details)

    def has_ungrouped_findings(self) -> bool:
        """Return whether any finding is waiting to be grouped into an alert."""
        return self._draft_alert() is not None

    def create_alert(self, assessment: Assessment | None = None) -> Alert | None:
        """Group all waiting findings into one new alert, and return that alert.

        The result is None if no finding is waiting.
        """
        if not (draft := self._draft_alert()):
            return None
        alert = Alert(str(uuid4()), utc_now(), draft.findings, assessment)
        self._update(findings, _AWAITS_ALERT, alert_id=alert.id)
        row = {"alert_id": alert.id, "created_at": alert.created_at}
        self._insert(
            outbox, [{**row, "assessment": assessment and to_plain(assessment, {"error"})}]
        )
        return alert

    def import_alert(self, alert: Alert, errors: Mapping[str, str | None]) -> None:
        """Store an alert that was sent without the outbox, because the store was unreachable.

        Nothing changes if the alert is already stored.

        Args:
            errors: The result of sending the alert to each destination, by the destination's key in
                the store. Each result is an error message, or None if the alert arrived.
        """
        if self.connection.scalar(self._select(outbox).where(outbox.c.alert_id == alert.id)):
            return
        for finding in alert.findings:
            self._append(finding, alert.created_at, is_muted=False, alert_id=alert.id)
        self._insert(outbox, [{"alert_id": alert.id, "created_at": alert.created_at}])
        for key, error in errors.items():
            self.record_attempt(alert.id, key, error)

    def pending_for(self, route: Route) -> list[tuple[Alert, PendingDelivery]]:
        """Return the alerts that one destination has yet to receive, oldest first.

        Returns:
            Pairs of an alert and the state of its delivery. Each alert contains only the findings
                that are routed to this destination.
        """
        if not (alerts := self._unfinished_alerts()):
            return []
        unfinished_ids = self._select(outbox, outbox.c.alert_id).where(outbox.c.done_at.is_(None))
        query = self._select(deliveries).where(
            deliveries.c.destination == route.key, deliveries.c.alert_id.in_(unfinished_ids)
        )
        delivery_rows = {row.alert_id: row for row in self.connection.execute(query)}
        latest_findings, pending = self.latest_findings(), []
        for alert in alerts:
            row = delivery_rows.get(alert.id)
            routed_alert = route.filter_alert(alert, latest_findings)
            if routed_alert and not (row and row.sent_at):
                progress = (row.attempts, row.last_error) if row else (0, None)
                pending.append(
                    (
                        routed_alert,
                        PendingDelivery(alert.id, alert.created_at, route.setting, *progress),
                    )
                )
        return pending

    def claim(self, alert_id: str, key: str, seconds: float) -> bool:
        """Try to reserve the sending of an alert to a destination, and return whether that worked.

        The reservation, or claim, stops two runs from sending the same alert at once. It fails if
        another run already holds one. `record_attempt` releases it.

        Args:
            key: The destination's key in the store.
            seconds: How long the claim lasts. It expires so that a killed run cannot block the
                alert.
        """
        now, row = utc_now(), self._delivery_row(alert_id, key)
        until = now + timedelta(seconds=seconds)
        # A claim that lasts over twice as long as a new one came from a wrong clock, and is
        # ignored.
        if row and row.claimed_until and now < row.claimed_until < until + (until - now):
            return False
        self._set_delivery(alert_id, key, claimed_until=until)
        return True

    def is_delivered(self, alert_id: str, key: str) -> bool:
        """Return whether an alert has been delivered to the destination with this key."""
        row = self._delivery_row(alert_id, key)
        return bool(row and row.sent_at)

    def record_attempt(
        self, alert_id: str, key: str, error: str | None, message: Mapping[str, Any] | None = None
    ) -> None:
        """Record an attempt to send an alert to a destination.

        This also releases any reservation that `claim` made for the attempt. Nothing changes if the
        alert has already been delivered to that destination.

        Args:
            key: The destination's key in the store.
            error: The reason why the attempt failed, or None if the alert arrived.
            message: What was sent, for the audit trail. Under `to` it has the setting that names
                the destination, such as `alerts.0.url`. Under `title` it has the message's title,
                and under `incidents` the ids of the incidents that the message reports.
        """
        row = self._delivery_row(alert_id, key)
        if not (row and row.sent_at):
            result: dict[str, Any] = {"last_error": error, "sent_at": None if error else utc_now()}
            result |= {"tried_at": utc_now(), "message": message}
            attempts = (row.attempts if row else 0) + 1
            self._set_delivery(alert_id, key, attempts=attempts, claimed_until=None, **result)

    def pending_deliveries(self) -> list[PendingDelivery]:
        """Return a record of each alert that is still to be sent, once for each destination.

        Findings that are not yet part of an alert count as one more alert, whose id is None.
        """
        draft, pending = self._draft_alert(), []
        if draft or self._unfinished_alerts():
            for route in routes(self.monitor):
                pending += [delivery for _, delivery in self.pending_for(route)]
                if draft and route.filter_alert(draft, self.latest_findings()):
                    pending.append(PendingDelivery(None, draft.created_at, route.setting))
        return pending

    def has_alert_since(self, moment: datetime) -> bool:
        """Return whether any alert was created at or after `moment`."""
        query = self._select(outbox, outbox.c.alert_id).where(outbox.c.created_at >= moment)
        return self.connection.scalar(query.limit(1)) is not None

    def pending_topics(self) -> set[str]:
        """Return the topics of the findings that have not yet reached all their destinations."""
        alerts = filter(None, [*self._unfinished_alerts(), self._draft_alert()])
        return {finding.topic for alert in alerts for finding in alert.findings}

    def mark_delivered_alerts_done(self) -> list[PendingDelivery]:
        """Mark each alert as done if it has reached every destination that should get it.

        The result lists the deliveries that are still pending for the other alerts.
        """
        waiting = [delivery for delivery in self.pending_deliveries() if delivery.alert_id]
        is_done = outbox.c.alert_id.not_in({delivery.alert_id for delivery in waiting})
        self._update(outbox, outbox.c.done_at.is_(None), is_done, done_at=utc_now())
        return waiting

    def _delivery_row(self, alert_id: str, key: str) -> Any:
        """Return the `deliveries` row for an alert and a destination key, if there is one."""
        conditions = deliveries.c.alert_id == alert_id, deliveries.c.destination == key
        return self.connection.execute(self._select(deliveries).where(*conditions)).first()

    def _set_delivery(self, alert_id: str, key: str, **values: Any) -> None:
        """Update the `deliveries` row for an alert and a destination key, creating it if needed."""
        if self._delivery_row(alert_id, key):
            conditions = deliveries.c.alert_id == alert_id, deliveries.c.destination == key
            self._update(deliveries, *conditions, **values)
        else:
            new_row = {"alert_id": alert_id, "destination": key, "attempts": 0}
            self._insert(deliveries, [new_row | values])

    def _unfinished_alerts(self) -> list[Alert]:
        """Return the alerts that are not yet marked as done, with their findings, oldest first."""
        query = self._select(findings, findings, outbox.c.created_at, outbox.c.assessment).where(
            *self._key_filter(outbox),
            outbox.c.alert_id == findings.c.alert_id,
            outbox.c.done_at.is_(None),
        )
        alerts: dict[str, Alert] = {}
        for row in self.connection.execute(query.order_by(findings.c.sequence)):
            if row.alert_id not in alerts:
                assessment = row.assessment and from_plain(Assessment, row.assessment)
                alerts[row.alert_id] = Alert(row.alert_id, row.created_at, [], assessment)
            alert, finding = alerts[row.alert_id], Finding(row.topic, row.event, row.details)
            alerts[row.alert_id] = replace(alert, findings=[*alert.findings, finding])
        return list(alerts.values())

    def _draft_alert(self) -> Alert | None:
        """Return an unsaved alert with the findings that are waiting to be grouped into one.

        The result is None if no finding is waiting.
        """
        query = self._select(findings).where(_AWAITS_ALERT).order_by(findings.c.sequence)
        rows = self.connection.execute(query).all()
        waiting_findings = [Finding(row.topic, row.event, row.details) for row in rows]
        return Alert("", rows[0].found_at, waiting_findings) if rows else None

    def _append(self, finding: Finding, found_at: datetime, **state: object) -> None:
        """Insert a finding into the table `findings`.

        `state` gives the values of the columns that track its sending: `is_muted` and `alert_id`.
        """
        row = {
            "sequence": self._next_sequence(findings.c.sequence),
            "topic": finding.topic,
            "event": finding.event,
            "details": dict(finding.details),
            "found_at": found_at,
        }
        self._insert(findings, [row | state])

    def _latest_finding_row(self, topic: str) -> Any:
        query = self._select(findings).where(findings.c.topic == topic)
        return self.connection.execute(query.order_by(findings.c.sequence.desc()).limit(1)).first()

    def _with_announced_id(self, finding: Finding) -> Finding:
        """Return the finding, with the incident's earlier id added if it closes under a new id.

        An incident can get a new id when its windows are judged again. A service such as PagerDuty
        knows only the id that was sent when the incident opened, and needs it to close its own
        record. That id is added to the finding's details as `announced_as`.
        """
        last = self._latest_finding_row(finding.topic) if finding.is_ending else None
        announced_id = last.details.get("id") if last and last.event == "opened" else None
        if announced_id in (None, finding.details.get("id")):
            return finding
        return replace(finding, details={**finding.details, "announced_as": announced_id})

    def _retract_ungrouped(self, topic: str) -> bool:
        """Delete a topic's latest finding if it is still waiting to be grouped into an alert.

        A muted finding, which is stored but never sent, is not waiting, and so is kept.

        Returns:
            Whether a finding was deleted.
        """
        last = self._latest_finding_row(topic)
        if last is None or last.alert_id or last.is_muted:
            return False
        self._delete(findings, findings.c.sequence == last.sequence)
        return True
