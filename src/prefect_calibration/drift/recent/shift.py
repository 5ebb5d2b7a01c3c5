"""`shift`: the scores or the inputs have jumped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.core.bins import ABOVE, BELOW, MISSING, Bins
from prefect_calibration.core.days import Day, scores_of
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.verdicts import ALARMS, Incident
from prefect_calibration.core.windows import Window
from prefect_calibration.drift.causes.figures import shift_cause
from prefect_calibration.drift.recent.feed import USUAL_DAYS, is_batched
from prefect_calibration.drift.recent.jumps import Jump, Usual
from prefect_calibration.drift.recent.scene import Scene
from prefect_calibration.stats.stability import decile_edges
from prefect_calibration.text.figures import day as day_name
from prefect_calibration.text.figures import days as days_name
from prefect_calibration.text.figures import percent, side_by_side

HELD = "calibration_held"
_OWN_FAULT = 1.5
"""A segment is named where its jump is this many times that of all cases, which dilute it."""

Subject = str | None
"""A feature, or None for the scores."""


def accepted_span(incidents: Sequence[Incident]) -> Window | None:
    """The days of the latest shift under which calibration held. They count as usual too."""
    spans = [each.details["held"] for each in incidents if each.details.get("ended") == HELD]
    return max((Window(*map(date.fromisoformat, span)) for span in spans), default=None)


@dataclass(frozen=True)
class Yardstick:
    """What recent days are compared with.

    Attributes:
        accepted: the days of `accepted_span`.
        raw: takes scores back to the model's own, where the table holds corrected ones.
        live_map: the number of the map that may now be correcting another model's scores.
        held: the latest mature windows from a day on, if they show that a series is calibrated.
    """

    reference: Sequence[Day]
    bins: Mapping[str, Bins]
    accepted: Sequence[Day] = ()
    raw: Callable[[Series, Tally], Tally] = lambda _, tally: tally
    held: Callable[[Series, date], Window | None] = lambda *_: None
    live_map: int | None = None


class Distribution:
    """One subject in one series, as counts by day and bin."""

    def __init__(self, scene: Scene, yardstick: Yardstick, series: Series, subject: Subject):
        self.series, self.subject, self._raw = series, subject, yardstick.raw
        self.odd: tuple[int, ...] = () if subject is None else (MISSING, BELOW, ABOVE)
        self.reference = scene.days_of(series, yardstick.reference)
        if subject is None:
            self._edges = decile_edges(self.scores(self.reference))
        self.width = len(self._edges) + 1 if subject is None else len(yardstick.bins[subject])
        self.usual = Usual(self.counts(self.reference)[1], self.odd)
        self.accepted = Usual(self.counts(scene.days_of(series, yardstick.accepted))[1], self.odd)

    def scores(self, days: Sequence[Day]) -> Tally:
        return self._raw(self.series, scores_of(days, self.series.name))

    def counts(self, days: Sequence[Day]) -> tuple[list[Day], Floats]:
        """Of those days that have rows."""
        name = self.series.name
        if self.subject is not None:
            days = [
                day
                for day in days
                if len(day.features.get(name, {}).get(self.subject, ())) == self.width
            ]
            counts = np.array([day.features[name][self.subject] for day in days], dtype=float)
            return days, counts.reshape(len(days), self.width)
        days = [day for day in days if len(day.scores.get(name, ()))]
        tally, counts = self.scores(days), np.zeros((len(days), self.width))
        place = np.searchsorted([day.day.toordinal() for day in days], tally.day)
        np.add.at(counts, (place, self._edges.searchsorted(tally.prediction)), tally.weight)
        rows = np.bincount(place, tally.rows, len(days))
        counts *= (rows / np.maximum(counts.sum(1), 1e-300))[:, None]
        return [day for day, count in zip(days, rows, strict=True) if count], counts[rows > 0]


class Found(NamedTuple):
    distribution: Distribution
    jump: Jump
    days: Sequence[Day]
    counts: Floats


def look_at_shifts(scene: Scene, yardstick: Yardstick) -> None:
    named = {series.name: series for series in scene.series}
    for name, incident in scene.open_ones("shift").items():
        if name in named:
            _follow(scene, yardstick, named[name], incident)
    found = {
        series: jumps
        for series in scene.series
        if series.name not in scene.open_ones("shift") and not _is_muddled(scene, series, named)
        if (jumps := _jumps(scene, yardstick, series))
    }

    def size(series: Series) -> float:
        return max(each.jump.psi for each in found[series]) * (_OWN_FAULT if series.is_whole else 1)

    for series in sorted(found, key=lambda each: (-size(each), each.name)):
        # The same rows are in `all`, and in a segment of every other column.
        told = {
            subject
            for name, incident in scene.open_ones("shift").items()
            if (other := named.get(name))
            if series.is_whole
            or other.column != series.column
            or (other.segment == series.segment and other.target != series.target)
            for subject in (None, *incident.details["moved"])
        }
        if new := [each for each in found[series] if each.distribution.subject not in told]:
            _open(scene, yardstick, series, new)


def _is_muddled(scene: Scene, series: Series, named: Mapping[str, Series]) -> bool:
    """Rows that are missing or faulty change the mix of every series that should hold them."""
    faulty = (named[name] for name in scene.open_ones("no_data", "bad_data") if name in named)
    return any(each.column != series.column or each.segment == series.segment for each in faulty)


def _jumps(scene: Scene, yardstick: Yardstick, series: Series) -> list[Found]:
    if not yardstick.reference:
        return []
    start = max(scene.last_ending("shift", series.name), yardstick.reference[-1].day)
    latest = [day for day in scene.days_of(series) if day.day > start]
    rarely, found = is_batched(scene.days, series.name), []
    subjects: list[Subject] = [None] if series in scene.scored else []
    for subject in [*subjects, *yardstick.bins] if latest else ():
        distribution = Distribution(scene, yardstick, series, subject)
        days, counts = distribution.counts(latest)
        # What stopped long ago has not just jumped.
        if not days or (scene.last - days[-1].day).days > (USUAL_DAYS if rarely else 7):
            continue
        if (jump := distribution.usual.jump(counts, is_batched=rarely)) and (
            not len(distribution.accepted.counts)
            or distribution.accepted.jump(counts, is_batched=rarely)
        ):
            found.append(Found(distribution, jump, days[-jump.days :], counts[-jump.days :].sum(0)))
    return found


def _open(scene: Scene, yardstick: Yardstick, series: Series, found: Sequence[Found]) -> None:
    # An input comes first, as it would explain the scores; one that looks broken before all.
    first, *others = sorted(
        found, key=lambda f: (f.jump.odd is None, f.distribution.subject is None, -f.jump.psi)
    )
    subject, since = first.distribution.subject, first.days[0].day
    sentences = [f"Since {day_name(since)}, {_change(scene, yardstick, first)}."]
    if others:
        names = [each.distribution.subject or "the scores" for each in others]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        sentences.append(f"There is also a shift in {', '.join(names[:3])}{more}.")
    is_suspect = yardstick.live_map and any(each.distribution.subject is None for each in found)
    if is_suspect:
        sentences.append(
            f"The model may have been replaced, and recalibration {yardstick.live_map} was made "
            "for the old one. If so, roll it back, and set predictions.version."
        )
    sentences.append("This was found without outcomes, which alone show whether calibration holds.")
    scores = (each.jump.psi for each in found if each.distribution.subject is None)
    figures: dict[str, Any] = {
        "column": subject,
        "moved": [each.distribution.subject for each in (first, *others)],
        "rows": round(first.counts.sum()),
        "psi": first.jump.psi,
        "score_psi": next(scores, None),
    }
    figures |= {"may_be_replaced": True} if is_suspect else {}
    figures["cause"] = None
    if subject is not None:
        counts = first.distribution.usual.total, first.counts
        figures["cause"] = shift_cause(subject, yardstick.bins[subject], *counts)
    elif yardstick.bins:
        figures["no_cause"] = "No listed feature stands out."
    indicator = "scores" if subject is None else "feature"
    scene.open("shift", series, indicator, since, " ".join(sentences), **figures)


def _change(scene: Scene, yardstick: Yardstick, found: Found) -> str:
    distribution, jump = found.distribution, found.jump
    index = f"(PSI {jump.psi:.2f}, more than in any stretch of the reference)"
    if (name := distribution.subject) is None:
        means = (
            float(np.average(tally.prediction, weights=tally.weight))
            for tally in map(distribution.scores, (found.days, distribution.reference))
        )
        now, then = side_by_side(scene.monitor.family, *means)
        return f"the scores have shifted {index}: their mean is {now}, and was {then}"
    if jump.odd is None:
        return f"the values of {name} have shifted {index}"
    bins = yardstick.bins[name]
    is_unseen = bins.levels is not None and jump.odd != MISSING
    what = "has a new value" if is_unseen else f"is {bins.label(jump.odd)}"
    return (
        f"{name} {what} in {percent(jump.share)} of the rows, against "
        f"{jump.usual_share:.0%} in the reference"
    )


def _follow(scene: Scene, yardstick: Yardstick, series: Series, incident: Incident) -> None:
    latest = [day for day in scene.days_of(series) if day.day >= incident.since]
    rarely = is_batched(scene.days, series.name)

    def is_back(subject: Subject) -> bool:
        distribution = Distribution(scene, yardstick, series, subject)
        counts = distribution.counts(latest)[1]
        yardsticks = (each for each in (distribution.usual, distribution.accepted))
        return any(len(u.counts) and u.is_back(counts, is_batched=rarely) for u in yardsticks)

    moved = [each for each in incident.details["moved"] if each is None or each in yardstick.bins]
    if not yardstick.reference or incident.since <= yardstick.reference[-1].day:
        scene.end(incident, "Withdrawn: the reference has changed.", "withdrawn")
    elif not moved:
        scene.end(
            incident, "Withdrawn: the features that had shifted are no longer listed.", "withdrawn"
        )
    elif all(map(is_back, moved)):
        ending = (
            f"The data have come back: as of {day_name(scene.last)} they look like the reference's "
            "again."
        )
        scene.end(incident, ending, "data_returned")
    elif series.name not in scene.open_ones(*ALARMS, recent=False) and (
        span := yardstick.held(series, incident.since)
    ):
        ending = (
            f"Calibration held: the mature outcomes of {days_name(span)} show no drift, so the "
            "shift is a change of case mix."
        )
        scene.end(incident, ending, HELD, held=[span.start.isoformat(), span.end.isoformat()])
