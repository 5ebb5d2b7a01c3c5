"""Combines the incidents of a model's classes. Risks sum to 1, so one fault shows in several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from math import inf

from prefect_calibration.core.evidence import RANKING, CalibrationEvidence, Evidence
from prefect_calibration.core.verdicts import ALARMS, Incident
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.text.evidence import also_in_classes
from prefect_calibration.text.verdicts import about_class

_SUBJECTS = (RANKING, *ALARMS)


def combine_classes(
    ledger: Ledger, segment: str, by_class: Mapping[str, Sequence[Incident]], day: date
) -> None:
    """Open and close a segment's incidents in the window from `day`, following its classes'."""
    every = [
        each.with_evidence(target=name)
        for name, incidents in by_class.items()
        for each in incidents
        if each.kind in ALARMS and each.opened <= day
    ]
    current = [each for each in every if day < (each.closed or date.max)]
    current.sort(key=lambda each: (_SUBJECTS.index(each.subject), -clarity(each.evidence)))
    for own in ledger.open_incidents(*_SUBJECTS):
        if not any(_covering_subject(ledger, segment, each) == own.subject for each in current):
            ended = [each for each in every if (each.closed or date.max) <= day]
            last = max(ended, key=lambda i: (i.closed, i.subject == own.subject), default=own)
            ending = last.ending or "No class shows the fault any more."
            ending = about_class(str(last.evidence.target), ending)
            ledger.add(replace(own, closed=day, ending=ending))
    for each in current:
        if _covering_subject(ledger, segment, each) is None:
            name = str(each.evidence.target)
            reasons = [about_class(name, each.reasons[0]), *each.reasons[1:]]
            classes = dict.fromkeys(str(other.evidence.target) for other in current)
            if others := [other for other in classes if other != name]:
                reasons.append(also_in_classes(others))
            ledger.add(
                replace(
                    each, segment=segment, opened=day, reasons=reasons, closed=None, ending=None
                )
            )


def _covering_subject(ledger: Ledger, segment: str, incident: Incident) -> str | None:
    """Return the subject of the segment's open incident that a class's own is a part of."""
    if ledger.get(segment, incident.subject):
        return incident.subject
    if incident.subject == RANKING:
        return None
    is_open = {subject: ledger.get(segment, subject) for subject in _SUBJECTS}
    # Drift is a new fault only if it began after the model was found miscalibrated.
    earlier = is_open["miscalibrated"]
    if incident.subject == "drift" and earlier and incident.since >= earlier.opened:
        is_open["miscalibrated"] = None
    return next((subject for subject, own in is_open.items() if own), None)


def clarity(evidence: Evidence) -> float:
    """Return a change in widths of its interval. One too large to estimate is the clearest."""
    if not isinstance(evidence, CalibrationEvidence) or evidence.change is None:
        return inf
    if evidence.lower is None or evidence.upper is None or evidence.upper == evidence.lower:
        return 0.0
    return abs(evidence.change) / (evidence.upper - evidence.lower)
