"""Judges a model with classes by the results of each class against the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.verdicts import ALARMS, Detection, Incident, Verdict, severity
from prefect_calibration.core.windows import Window
from prefect_calibration.detectors.base import Detector
from prefect_calibration.incidents.classes import clarity, combine_classes
from prefect_calibration.incidents.ledger import Ledger
from prefect_calibration.timeline.periods import Timeline

_JUDGED = (*ALARMS, "watch", "ok")


class Classes(Detector[Timeline]):
    """Stands in for the detectors of ranking and calibration, which have judged each class.

    Args:
        results: The verdicts and incidents of the same segment and windows, by class.
    """

    def __init__(
        self,
        timeline: Timeline,
        ledger: Ledger,
        state: dict[str, Any] | None = None,
        *,
        results: Mapping[str, tuple[Sequence[Verdict], Sequence[Incident]]],
    ) -> None:
        super().__init__(timeline, ledger, state)
        self._incidents = {name: incidents for name, (_, incidents) in results.items()}
        self._verdicts: dict[Window, dict[str, Verdict]] = defaultdict(dict)
        for name, (verdicts, _) in results.items():
            for verdict in verdicts:
                if verdict.status in _JUDGED:
                    self._verdicts[verdict.window][name] = verdict

    def check(self, now: int) -> list[Detection]:
        period = self.timeline.periods[now]
        if not period.is_usable:
            return []
        combine_classes(self.ledger, self.series.name, self._incidents, period.start)
        judged = self._verdicts[period.window]
        unjudged = [name for name in self._incidents if name not in judged]
        if not judged:
            return [Detection("too_few_events", Evidence(unjudged_classes=unjudged))]
        followed = {each.evidence.target for each in self.ledger.open_incidents()}

        def order(name: str) -> tuple[int, bool, float]:
            verdict = judged[name]
            return severity(verdict.status), name not in followed, -clarity(verdict.evidence)

        first, *others = sorted(judged, key=order)
        also = [name for name in others if judged[name].status in ALARMS]
        evidence = judged[first].evidence
        evidence = evidence.updated(target=first, also_in=also, unjudged_classes=unjudged)
        return [Detection(judged[first].status, evidence)]
