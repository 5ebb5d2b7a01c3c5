"""One verdict and one incident from those of the classes.

Risks sum to 1, so a fault in one class shows in the others too.
"""

from dataclasses import replace
from datetime import date
from math import inf
from typing import Any

from prefect_calibration.core.verdicts import ALARMS, RANKING, Incident
from prefect_calibration.drift.detector import Detector, Judgement
from prefect_calibration.text.figures import listed
from prefect_calibration.text.labels import STATUSES
from prefect_calibration.text.verdicts import about_class

_KEYS = (RANKING, *ALARMS)
_CALM = "No evidence of drift: "
_FINDINGS = (*ALARMS, "watch")


class Classes(Detector):
    """Takes the place of the detectors of ranking and calibration, which judged each class."""

    def step(self, now: int, so_far: Judgement) -> Judgement:
        period = self.case.periods[now]
        if not period.is_usable:
            return so_far
        self._advance(period.window.start)
        verdicts = {
            name: verdict
            for name, judged in self.case.classes.items()
            if (verdict := judged.verdicts.get(period.window))
        }
        sound = {name: each for name, each in verdicts.items() if each.status in (*_FINDINGS, "ok")}
        if not sound:
            return Judgement("too_few_events", ["Too little data to judge any class yet."], {})
        followed = {each.details["class"] for each in self._own().values()}

        def order(name: str) -> tuple[int, bool, float]:
            status = list(STATUSES).index(sound[name].status)
            return status, name not in followed, -_evidence(sound[name].details)

        first, *others = sorted(sound, key=order)
        lead = sound[first]
        reasons = [about_class(first, lead.reasons[0].removeprefix(_CALM)), *lead.reasons[1:]]
        if lead.status == "ok":
            reasons.insert(0, f"{_CALM}no class has clearly changed.")
        if also := [name for name in others if sound[name].status in ALARMS]:
            reasons.append(_also(also))
        if sparse := [name for name in self.case.classes if name not in sound]:
            reasons.append(f"There is too little data to judge {_classes(sparse)}.")
        return Judgement(lead.status, reasons, {**lead.details, "class": first})

    def _own(self) -> dict[str, Incident]:
        return {key: each for key, each in self.memory.open.items() if key in _KEYS}

    def _advance(self, day: date) -> None:
        every = [
            replace(each, details={**each.details, "class": name})
            for name, judged in self.case.classes.items()
            for each in judged.incidents
            if each.kind in ALARMS and each.opened <= day
        ]
        found = [each for each in every if day < (each.closed or date.max)]
        found.sort(key=lambda each: (_KEYS.index(_key(each)), -_evidence(each.details)))
        for key, own in self._own().items():
            if not any(self._holder(each) == key for each in found):
                ended = [each for each in every if (each.closed or date.max) <= day]
                last = max(ended, key=lambda each: (each.closed, _key(each) == key), default=own)
                ending = last.ending or "No class shows the fault any more."
                self.memory.close(key, day, about_class(last.details["class"], ending))
        for each in found:
            if self._holder(each) is None:
                name = each.details["class"]
                also = [*dict.fromkeys(i.details["class"] for i in found if i is not each)]
                summary = about_class(name, each.summary)
                if others := [other for other in also if other != name]:
                    summary += f" {_also(others)}"
                self.memory.open[_key(each)] = replace(
                    each,
                    segment=self.memory.segment,
                    opened=day,
                    summary=summary,
                    closed=None,
                    ending=None,
                )

    def _holder(self, incident: Incident) -> str | None:
        """The key of the open incident that a class's own is part of."""
        key, own = _key(incident), self._own()
        if key in own:
            return key
        if key == RANKING:
            return None
        # Drift is a new fault only if it began after the model was found miscalibrated.
        is_new = key == "drift" and "miscalibrated" in own
        if is_new and incident.since >= own["miscalibrated"].opened:
            del own["miscalibrated"]
        return next((each for each in _KEYS if each in own), None)


def _key(incident: Incident) -> str:
    return RANKING if incident.indicator == RANKING else incident.kind


def _evidence(found: Any) -> float:
    """A change in widths of its interval. One that is too large to estimate is the clearest."""
    change, lower, upper = (found.get(name) for name in ("change", "lower", "upper"))
    if change is None:
        return inf
    return 0.0 if lower is None or upper == lower else float(abs(change) / (upper - lower))


def _classes(names: list[str]) -> str:
    return f"the class{'es' * (len(names) > 1)} {listed(names)}"


def _also(names: list[str]) -> str:
    return f"Risks sum to 1, so this incident also covers what is seen in {_classes(names)}."
