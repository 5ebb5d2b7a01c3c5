"""Opening and closing the incidents about calibration: `drift` and `miscalibrated`."""

from bisect import bisect_right
from datetime import date, timedelta
from math import copysign
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.core.tally import Floats
from prefect_calibration.core.verdicts import CalibrationKind, Incident
from prefect_calibration.drift.detector import Memory
from prefect_calibration.drift.look_backs import HISTORY, LOOK_BACKS, Flags
from prefect_calibration.drift.population import Blame, Fault, Population
from prefect_calibration.drift.spans import Spans
from prefect_calibration.text.verdicts import Wording

FALL = 4.0
"""Standard errors by which a fault must fall from its peak, to half the tolerance, to be gone."""

INSIDE = 3.0
"""Or by which it must lie inside the tolerance, over at least four windows."""

PATIENCE = 4
"""For this many windows in a row, a fault that may yet prove to be drift is left to that test."""

_CREEPING = "creeping"


class Followed(NamedTuple):
    """What an open incident follows. Plain JSON values, as it is kept between runs.

    Attributes:
        sign: the direction in which the term is wrong.
        peak: the size of the fault where the evidence was strongest, up to the window `peak_at`.
        with_reference: the reference itself showed it.
    """

    term: int
    sign: float
    since: str
    peak: float
    peak_se: float
    peak_at: str
    with_reference: bool = False


class Tracker:
    """Follows one kind of incident through one window."""

    def __init__(
        self,
        kind: CalibrationKind,
        spans: Spans,
        now: int,
        memory: Memory,
        say: Wording,
        population: Population,
    ) -> None:
        self.population = population
        self.kind, self.spans, self.now, self.memory, self.say = kind, spans, now, memory, say
        self.day = spans.starts[now]
        looks = spans.looks
        self.is_drift = kind == "drift"
        self.sure: Flags = (looks.drift if self.is_drift else looks.wrong)[now]
        self.likely: Flags = (looks.may_drift if self.is_drift else looks.may_be_wrong)[now]

    def open_for_reference(self) -> None:
        if found := self.spans.reference_fault(self.now):
            term, gap, se = found
            since = self.spans.baseline.periods[0].window.start.isoformat()
            before = (self.day - timedelta(days=1)).isoformat()
            self._open(Followed(term, copysign(1, gap), since, abs(gap), se, before, True))

    def open_if_sure(self) -> Followed | None:
        """Returns a fault that is sure, but opens nothing because it follows from another's."""
        sure, notes = self.sure, self.memory.notes
        if self.kind in self.memory.open:
            return None
        if not self.is_drift:
            waited, creeping = notes.pop(_CREEPING, 0), self.spans.looks.creeping[self.now]
            if not sure.any() and creeping.any():
                notes[_CREEPING] = min(waited + 1, PATIENCE)
                sure = creeping & (waited >= PATIENCE)
        if not sure.any():
            return None
        fault = self._strongest(sure)
        self._open(fault)
        return None if self.kind in self.memory.open else fault

    def follow(self) -> date | None:
        """Close the open incident if its fault is gone, and say since when it has been gone."""
        fault = Followed(*self.memory.notes[self.kind])
        size, se = self._size(fault)
        look_back = self._gone(fault, size, se)
        if look_back is None:
            since = self.spans.windows_from(date.fromisoformat(fault.since), self.now)
            best = int((size / se)[: bisect_right(LOOK_BACKS, since)].argmax())
            if size[best] / se[best] > fault.peak / fault.peak_se:
                peak, peak_se, today = float(size[best]), float(se[best]), self.day.isoformat()
                self._keep(fault._replace(peak=peak, peak_se=peak_se, peak_at=today))
            return None
        recent = np.arange(len(LOOK_BACKS))[:, None] <= look_back
        if (self.sure & recent).any():
            # One fault has given way to another: the incident goes on.
            self._keep(self._strongest(self.sure & recent))
        if (self.likely & recent).any():
            return None
        gone = date.fromisoformat(self.spans.means(self.now, LOOK_BACKS[look_back])["since"])
        # Drift is gone at the reference and at perfect calibration. Quote whichever is nearer.
        looks, place = self.spans.looks, np.s_[self.now, look_back, fault.term]
        is_change = self.is_drift and abs(looks.change.value[place]) <= abs(looks.gap.value[place])
        found = self.spans.finding(self.now, gone, fault.term, is_change=bool(is_change))
        self.memory.close(self.kind, self.day, self.say.recovered(found))
        return gone

    def explain(self, fault: Followed | None = None) -> tuple[list[str], dict[str, Any]]:
        """A fault as it stands now; by default, that of the open incident."""
        fault = fault or Followed(*self.memory.notes[self.kind])
        found = self.spans.finding(
            self.now,
            date.fromisoformat(fault.since),
            fault.term,
            is_change=self.is_drift,
            with_reference=fault.with_reference,
        )
        name, blame = self.memory.segment, self._blame(fault)
        if self.kind not in self.memory.open and name in blame.follows:
            found["follows"] = blame.follows[name]
            return self.say.follows(found), found
        is_whole = self.population.series[0].name == name
        if is_whole and blame.sources:
            found["confined_to"] = blame.sources
        guilty = set(blame.sources if is_whole else [name])
        if followers := [k for k, sources in blame.follows.items() if guilty.intersection(sources)]:
            found["followers"] = followers
        if self.is_drift:
            return self.say.drift(found), found
        return self.say.miscalibrated(found, from_start=fault.with_reference), found

    def _blame(self, fault: Followed) -> Blame:
        since = date.fromisoformat(fault.since)
        if self.spans.windows_from(since, self.now) > HISTORY:
            since = self.spans.starts[self.now + 1 - HISTORY]
        baseline, name = self.spans.baseline, self.memory.segment
        tolerance = baseline.tolerance[fault.term]
        blame = self.population.blame(
            Fault(since, self.day, fault.term, fault.sign, self.is_drift, tolerance)
        )
        if baseline.is_stated and name in blame.shared:
            # Or a model that is wrong for everyone would open an incident in every small segment.
            blame.follows.setdefault(name, [self.population.series[0].name])
        return blame

    def _open(self, fault: Followed) -> None:
        if self.memory.segment in self._blame(fault).follows:
            return
        self._keep(fault)
        reasons, found = self.explain()
        self.memory.open[self.kind] = Incident(
            self.kind,
            self.memory.segment,
            found["indicator"],
            self.day,
            date.fromisoformat(fault.since),
            " ".join(reasons),
            details=found,
        )

    def _keep(self, fault: Followed) -> None:
        self.memory.notes[self.kind] = list(fault)

    def _strongest(self, among: Flags) -> Followed:
        looks, now = self.spans.looks, self.now
        gap = looks.gap.value[now]
        strength = looks.strength[now] if self.is_drift else np.abs(gap) / looks.gap.se[now]
        look_back, term = strongest(strength, among)
        since = self.spans.means(now, LOOK_BACKS[look_back])["since"]
        fault = Followed(term, copysign(1, gap[look_back, term]), since, 0, 0, self.day.isoformat())
        size, se = self._size(fault)
        return fault._replace(peak=float(size[look_back]), peak_se=float(se[look_back]))

    def _size(self, fault: Followed) -> tuple[Floats, Floats]:
        """Over each look-back. Drift is gone at the reference, and at perfect calibration."""
        looks, place = self.spans.looks, np.s_[self.now, :, fault.term]
        if not self.is_drift:
            return fault.sign * looks.steady_gap[place], looks.gap.se[place]
        # A fault is not gone while a season merely hides it.
        gap = np.maximum(fault.sign * looks.gap.value[place], fault.sign * looks.steady_gap[place])
        return np.minimum(gap, fault.sign * looks.change.value[place]), looks.change.se[place]

    def _gone(self, fault: Followed, size: Floats, se: Floats) -> int | None:
        """The shortest look-back after the peak in which the fault is absent."""
        after_peak = date.fromisoformat(fault.peak_at) + timedelta(days=1)
        reach = bisect_right(LOOK_BACKS, self.spans.windows_from(after_peak, self.now))
        tolerance = self.spans.baseline.tolerance[fault.term]
        fell = size < np.minimum(tolerance / 2, fault.peak - FALL * np.hypot(se, fault.peak_se))
        inside = size + INSIDE * se < tolerance
        if (size < 2 * se).all():
            # With few rows neither test can ever pass, so evidence that has faded counts too.
            inside |= (size < tolerance / 2) & (se <= fault.peak_se)
        for look_back in np.flatnonzero((fell | inside)[:reach]).tolist():
            windows = self.spans.filled(self.now, LOOK_BACKS[look_back])
            lasted = self.day - self.spans.starts[windows[0]]
            if len(windows) >= (2 if fell[look_back] else 4) and lasted >= timedelta(days=7):
                return int(look_back)
        return None


def strongest(strength: Floats, among: Flags) -> tuple[int, int]:
    """The look-back and the term with the most evidence."""
    return divmod(int(np.where(among, strength, -np.inf).argmax()), int(among.shape[1]))
