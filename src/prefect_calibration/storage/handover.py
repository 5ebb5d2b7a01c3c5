"""Taking over the record when a monitor's settings change, so that nothing is forgotten.

Each set of settings that shape verdicts has a history of its own. It inherits every incident, and
the verdicts on the windows before its reference.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any

import sqlalchemy as sa

from prefect_calibration.storage import tables
from prefect_calibration.storage.judgements import Judgements
from prefect_calibration.storage.runs import changed_settings, shown_settings

_SHAPE_NO_VERDICT = ("notes", "features", "schedule", "report_url", "reads")


class Handover:
    def __init__(self, own: Judgements) -> None:
        self.own, self.monitor, c = own, own.monitor, tables.settings.c
        query = sa.select(tables.settings).where(c.monitor == own.monitor.name)
        query = query.order_by(sa.func.coalesce(c.last_run_at, c.created_at).desc())
        self._histories = own.connection.execute(query).all()

    def take_over(self) -> None:
        """From the settings of the last run. Every window from the reference on is judged anew."""
        own, last = self.own, self.own.of_last_run()
        inherited = last.incidents()
        if (holder := self._holder()) and own.since > date.min:
            source = own.under(holder.fingerprint)
            own.copy_earlier(source)
            inherited = [
                each
                for each in source.incidents()
                if each.opened < own.since and not each.is_recent
            ] + inherited
        before = next((h.settings for h in self._histories if h.fingerprint == last.history), None)
        changed = list(changed_settings(before, shown_settings(self.monitor))) if before else []
        changed = [key for key in changed if key.partition(".")[0] not in _SHAPE_NO_VERDICT]
        kept, seen = [], set[object]()
        for each in [*inherited, *own.incidents()]:
            if seen.isdisjoint(keys := {each.id, (each.topic, each.indicator, each.opened)}):
                seen |= keys
                evidence = each.evidence.without("outdated_by")
                if each.opened >= own.since and not (each.withdrawn or each.is_recent):
                    evidence = evidence.updated(outdated_by=changed)
                kept.append(replace(each, evidence=evidence))
        own.replace_incidents(kept)
        own.outdate()

    def unfinished(self, before: date) -> Mapping[str, Any] | None:
        """The earlier settings, if their reference has yet to judge windows before a day."""
        own, holder = self.own, self._holder()
        if not holder or holder.reference_start >= own.since:
            return None
        if any(start >= own.since for start in own.checks(with_set_aside=True)):
            return None
        judged = own.under(holder.fingerprint).latest_end() or date.min
        return dict(holder.settings) if judged < min(before, own.since) else None

    def _holder(self) -> Any:
        """The latest other history that judged the same readings against a reference."""
        others = (each for each in self._histories if each.fingerprint != self.own.history)
        fitting = (each for each in others if each.read_by == self.monitor.data_fingerprint)
        return next((each for each in fitting if each.reference_start), None)
