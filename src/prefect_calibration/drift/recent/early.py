"""`early`: the events seen so far already disagree with the predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

import numpy as np

from prefect_calibration.core.days import Day, scores_of
from prefect_calibration.core.series import LEAST_GROUP, Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.verdicts import ALARMS, Incident
from prefect_calibration.core.windows import DAY
from prefect_calibration.drift.case import Rule
from prefect_calibration.drift.recent.arrivals import (
    Arrivals,
    Cohorts,
    EventCount,
    Timing,
    recording_lag,
    sums_by,
)
from prefect_calibration.drift.recent.scene import Scene
from prefect_calibration.families.base import Family
from prefect_calibration.stats.repeats import design_effect
from prefect_calibration.stats.step import Step
from prefect_calibration.text.figures import day as day_name
from prefect_calibration.text.figures import people

SHARE = 0.7
"""Of `drift.false_alarms_per_year`, in a budget of its own. The rest is left for `shift`."""
FADED = 1.5
"""Standard errors, under which a warning is withdrawn."""
_NO_EVENTS = np.empty((0, 5))


def _risk_of_an_event(family: Family, scores: Tally) -> float:
    """By this share a count varies less than Poisson's. It is 0 for a rate."""
    expected = scores.expected.sum()
    return float(1 - scores.weight @ family.unit_information(scores) / expected) if expected else 0


def _pooled(series: Series) -> Series:
    """With all classes. They share their incidents, as a fault in one shows in the others."""
    return replace(series, target=None)


def _names(series: Series) -> set[str]:
    """Those under which an incident covers its rows."""
    return {each.name for own in (series, _pooled(series)) for each in (own, own.whole)}


@dataclass(frozen=True)
class Habit:
    """A series in the reference: its calibration line, how fast its events came, and their mean
    weight or amount, which is the `unit` of all sums."""

    line: Step
    timing: Timing
    unit: float

    @classmethod
    def learnt(
        cls,
        family: Family,
        judged: Tally,
        scores: Tally,
        events: Floats,
        ages: int,
    ) -> Self | None:
        """`judged` has the reference's sound rows with their outcomes, and `scores` all rows."""
        scores = scores[np.isin(scores.day, judged.day)]
        if not len(scores) or not judged.total.any():
            return None
        line, first = family.updates(judged)[:2][-1], int(scores.day.min())
        usual = family.mapped(scores, line)
        unit = float(events[:, 2].sum() / (events[:, 4].sum() or 1)) or 1.0
        cohorts = Cohorts(first, sums_by(scores.day - first, usual.expected), events).in_units(unit)
        risk = _risk_of_an_event(family, usual)
        timing = Timing.learnt(cohorts, ages, design_effect(judged), risk)
        return cls(line, timing, unit) if timing else None


@dataclass(frozen=True)
class Expectation:
    """What the events so far are compared with.

    Attributes:
        habits: by the name of the series, where the reference has enough events.
        lag: the latest days, whose events may not all have been recorded.
        doubt: a sentence on why too few events prove nothing here, if they do not.
        start: no earlier prediction is looked at: the reference's end, or the day a map went live.
        served: takes the table's scores to those that were served.
        is_stated: they are taken at their word, as under a map or `reference: perfect`.
    """

    habits: Mapping[str, Habit]
    lag: int
    doubt: str | None
    start: date
    served: Callable[[Tally], Tally] = lambda tally: tally
    is_stated: bool = False


class Progress:
    """One series' events so far, beside those due by the reference and by the stated risks."""

    def __init__(
        self, scene: Scene, expectation: Expectation, series: Series, read: Sequence[Day], lag: int
    ):
        family, name = scene.monitor.family.of_one_target, series.name
        self.expectation = expectation
        # A new version has no reference of its own, but its events come as fast as the others'.
        own = expectation.habits.get(name)
        habit = own or expectation.habits[series.served.name]
        days = [day for day in scene.days_of(series) if day.day >= expectation.start]
        self.first = max(scene.days[0].day, expectation.start)
        first, length = self.first.toordinal(), max((scene.last - self.first).days + 1, 0)
        served = expectation.served(scores_of(days, name))
        usual = served if expectation.is_stated or not own else family.mapped(served, habit.line)
        expected, stated = (sums_by(t.day - first, t.expected, length) for t in (usual, served))
        events = [(day.arrivals or {}).get(name, _NO_EVENTS) for day in read]
        cohorts = Cohorts(first, expected, np.concatenate([_NO_EVENTS, *events])).in_units(
            habit.unit
        )
        lag = max(expectation.lag, lag)
        self.arrivals = Arrivals(habit.timing, cohorts, scene.today.toordinal() - lag)
        self.stated = stated / habit.unit * self.arrivals.ripe
        # A change of log odds moves a common event's count by less.
        level = scene.monitor.drift.tolerance.citl or family.tolerances(1, 1, 1)["level"]
        self.tolerance = level * max(1 - _risk_of_an_event(family, usual), 0.5)

    def place(self, day: date) -> int:
        return max((day - self.first).days, 0)

    def lies_in(self, part: "Progress", look: EventCount) -> bool:
        """Whether the other rows are within the tolerance."""
        own = part.arrivals.look(look.start)
        rest = look._replace(seen=look.seen - own.seen, due=max(look.due - own.due, 0))
        return bool(rest.change * np.sign(look.strength) < self.tolerance)

    def stands_out(self, classes: Sequence["Progress"], look: EventCount) -> bool:
        """Labels that come sooner or later move every class alike."""
        others = [each.arrivals.look(look.start) for each in classes if each is not self]
        rest = look._replace(seen=sum(o.seen for o in others), due=sum(o.due for o in others))
        return rest.change / look.change < 0.5

    def is_for_the_worse(self, look: EventCount) -> bool:
        """A move towards the stated risks is no drift."""
        stated = look._replace(due=float(self.stated[look.start :].sum()))
        return bool(stated.change * np.sign(look.strength) > self.tolerance)


def progress_of(
    scene: Scene, expect: Callable[[str | None], Expectation], read: Sequence[Day]
) -> dict[Series, Progress]:
    """`expect` takes a version. `read` are the stored days, complete or not."""
    lag = _lag_now(read)
    return {
        series: Progress(scene, expectation, series, read, lag)
        for series in (scene.scored if scene.days else ())
        if (expectation := expect(series.version)).habits.keys() & {series.name, series.served.name}
    }


def _lag_now(read: Sequence[Day]) -> int:
    """The days that it took to record the events of the last week. A feed may have slowed."""
    cells = [(d.day.toordinal(), own) for d in read[-7:] for own in (d.arrivals or {}).values()]
    lags = np.concatenate([np.empty(0), *(seen - own[:, 1] for seen, own in cells)])
    return recording_lag(lags, np.concatenate([np.empty(0), *(own[:, 4] for _, own in cells)]))


def look_at_events(scene: Scene, progress: Mapping[Series, Progress]) -> None:
    named = {series.name: series for series in progress}
    was_open = scene.open_ones("early")
    for name, incident in was_open.items():
        series = named.get(name)
        _follow(scene, incident, series, progress[series] if series else None)
    rule = Rule.for_monitor(scene.monitor, segments=len({each.segment for each in progress}))
    told = {*was_open, *scene.open_ones(*ALARMS, recent=False)}
    told |= {_pooled(named[name]).name for name in was_open if name in named}
    by_pool: dict[Series, dict[Series, Progress]] = {}
    for series, own in progress.items():
        by_pool.setdefault(_pooled(series), {})[series] = own
    found: dict[Series, EventCount] = {}
    for series, own in progress.items():
        if told & _names(series):
            continue
        classes = by_pool[_pooled(series)]
        budget = SHARE * rule.budget(series) / len(classes)
        start = max(scene.mature_before, *(scene.last_ending("early", c.name) for c in classes))
        look = own.arrivals.warning(budget, own.tolerance, own.place(start))
        if not look or (look.strength < 0 and own.expectation.doubt):
            continue
        if own.is_for_the_worse(look) and own.stands_out([*classes.values()], look):
            found[series] = look
    clearest = max(found, key=lambda each: abs(found[each].strength), default=Series())
    found = {each: look for each, look in found.items() if each.target == clearest.target}
    # A change for everyone shows in some segments first, by chance, and is not theirs.
    for whole in [each for each in found if each.is_whole]:
        parts = [each for each in progress if each.whole == whole and each != whole]
        suspects = [each for each in parts if each in found or _pooled(each).name in told]
        if any(progress[whole].lies_in(progress[each], found[whole]) for each in suspects):
            del found[whole]
        else:
            found = {each: look for each, look in found.items() if each not in parts}
    columns = {each.column for each in scene.series if each.name in told}
    for series in sorted(found, key=lambda each: -abs(found[each].strength)):
        # The same rows are in a segment of every other column.
        if series.is_whole or columns <= {series.column}:
            columns.add(series.column)
            _open(scene, series, progress[series], found[series])


def _against_due(scene: Scene, progress: Progress, look: EventCount) -> str:
    count = round(progress.arrivals.counts[look.start :].sum())
    is_plain = count < LEAST_GROUP or abs(look.seen - count) < 1e-6 * count
    if is_plain or not look.due:
        return f"{people(count)} events, where about {look.due:,.0f} were due"
    total = "total" if scene.monitor.family.has_exposure else "weight"
    return f"{count:,} events, whose {total} is {look.seen / look.due:.2f} times what was due"


def _open(scene: Scene, series: Series, progress: Progress, look: EventCount) -> None:
    since = progress.first + look.start * DAY
    rows = sum(day.size(series.name) for day in scene.days_of(series) if day.day >= since)
    seen = round(progress.arrivals.counts[look.start :].sum())
    way, subject = (
        "understate" if look.strength > 0 else "overstate",
        scene.monitor.family.words.subject,
    )
    subject = f"the risk of {series.target}" if series.target else subject
    summary = (
        f"Provisional: the predictions made since {day_name(since)} seem to {way} {subject}. So "
        f"far they have had {_against_due(scene, progress, look)}. Their outcomes are not yet "
        "mature, so this will be confirmed or withdrawn."
    )
    scene.open(
        "early",
        series,
        "events",
        since,
        summary,
        provisional=True,
        direction=f"{way}d",
        rows=rows,
        events=seen if people(seen)[0] != "<" else None,
        events_due=look.due,
        ratio=look.seen / look.due if seen >= LEAST_GROUP else None,
        strength=look.strength,
    )


def _follow(
    scene: Scene,
    incident: Incident,
    series: Series | None,
    progress: Progress | None,
) -> None:
    names = _names(series) if series else {incident.segment}
    alarms = (
        each
        for each in scene.incidents
        if each.kind in ALARMS and not each.withdrawn and not each.limited
        if (each.closed or date.max) > incident.since
        if each.segment in names or (series and series.is_whole and each.since <= incident.opened)
    )
    if alarm := next(alarms, None):
        ending = f"Confirmed: mature outcomes show it too, and it goes on as incident {alarm.id}."
        scene.end(incident, ending, "confirmed", confirmed_by=alarm.id)
        return
    if progress is None or progress.expectation.start > incident.since:
        why = "it was found under a reference, a map or settings that no longer hold."
        scene.end(incident, f"Withdrawn: {why}", "withdrawn")
        return
    look = progress.arrivals.look(progress.place(incident.since))
    sign = 1 if incident.details["direction"] == "understated" else -1
    is_mature = scene.mature_before > incident.opened
    has_faded = sign * look.strength < FADED and look.due >= incident.details["events_due"]
    if has_faded or (is_mature and sign * look.change < progress.tolerance):
        ending = (
            f"Withdrawn: later outcomes do not bear it out. The predictions made since "
            f"{day_name(incident.since)} have now had {_against_due(scene, progress, look)}."
        )
        scene.end(incident, ending, "withdrawn")
