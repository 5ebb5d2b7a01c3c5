"""Judging each version of a model on its own rows, while it is in use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache, partial
from typing import NamedTuple

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import Series
from prefect_calibration.core.verdicts import Incident, Verdict
from prefect_calibration.core.windows import Window
from prefect_calibration.drift.calibration import given_a_reference
from prefect_calibration.drift.case import Case, Rule, usable_tally
from prefect_calibration.drift.detector import Memory
from prefect_calibration.drift.judge import judge_series
from prefect_calibration.drift.population import Population
from prefect_calibration.drift.succession import Spell, holding, together
from prefect_calibration.engine.judging.history import History
from prefect_calibration.engine.judging.reference import Stage, stages_of, unjudged
from prefect_calibration.text.figures import in_window

_AFRESH = Verdict(Window(date.min, date.min), "reference", [])


class Judged(NamedTuple):
    """What takes the place of a series' results after the window that starts on `after`."""

    after: date
    verdicts: list[Verdict]
    corrected: dict[date, Panel]
    incidents: list[Incident]


class Versions:
    """One pass over the versions' series.

    Args:
        reference: the monitor's.
        earlier: the last windows whose verdicts stand, as far as look-backs reach.
        resumes: the verdicts on the last of them, by the name of the series.
    """

    def __init__(
        self,
        history: History,
        rule: Rule,
        reference: Window,
        earlier: Sequence[Window],
        resumes: Mapping[str, Sequence[Verdict]],
    ) -> None:
        self.history, self.rule, self.reference, self.resumes = history, rule, reference, resumes
        self.after = earlier[-1].start if earlier else date.min
        self.pooled_from = earlier[0].start if earlier else date.min
        self._stages = cache(partial(stages_of, history, reference))
        self._population = cache(self._find_population)
        self._judged: dict[Series, Judged] = {}

    def judge(self, series: Series) -> Judged:
        if series not in self._judged:
            spells = self.history.spells(series)
            resume = next(iter(self.resumes.get(series.name, ())), None)
            is_lost = holding(spells, self.after) and not resume
            judged = Judged(date.min if is_lost else self.after, [], {}, [])
            if judged.after == date.min:
                judged.verdicts.extend(self._up_to_the_reference(series, spells))
            for spell in spells:
                if spell.end > judged.after:
                    self._follow(series, spell, judged, resume if spell.holds(self.after) else None)
            self._judged[series] = judged
        return self._judged[series]

    def as_served(self, series: Series, judged: Judged) -> Judged:
        """A series of all versions' rows, with their verdicts wherever its own data are sound."""
        parts = {
            part: {verdict.window: verdict for verdict in self.judge(part).verdicts}
            for part in self.history.versions_of(series)
        }
        profiles = {item.window: item.profile for item in self.history.items}
        verdicts = []
        for verdict in judged.verdicts:
            window = verdict.window
            own = {
                str(part.model): (profiles[window].predictions_in(part), found[window])
                for part, found in parts.items()
                if window in found
            }
            is_open = verdict.status == "too_few_events" and window.start >= self.reference.end
            verdicts.append(together(verdict, own) if is_open else verdict)
        return judged._replace(verdicts=verdicts)

    def _up_to_the_reference(self, series: Series, spells: Sequence[Spell]) -> list[Verdict]:
        history, reference = self.history, self.reference
        before = unjudged(history.monitor, history, series, Window(date.min, reference.start))
        within, _ = judge_series(Case(self.rule, series, history.periods(series, reference), []))
        return [each for each in before + within if holding(spells, each.window.start)]

    def _follow(self, series: Series, spell: Spell, judged: Judged, last: Verdict | None) -> None:
        """Add a spell's results to `judged`. A version that returns is judged afresh."""
        incidents = Memory.recall(series.name, last.memory if last else {}).incidents
        for stage in self._stages(series.whole):
            start = max(
                spell.start,
                stage.span.start,
                self.pooled_from if judged.after > date.min else date.min,
            )
            span = Window(start, min(spell.end, stage.span.end))
            if span.start >= span.end or (last and last.window.end >= span.end):
                continue
            case = self._case(series, stage, span)
            periods, corrected = self.history.measured(series, case.periods, judged.after)
            if last and last.window.end == stage.span.start:
                last = replace(last, memory=given_a_reference(last.memory))
            verdicts, found = judge_series(
                replace(case, periods=periods),
                last or _AFRESH,
                self._population(series.whole, stage),
            )
            incidents = [each for each in incidents if each.closed] + found
            last = verdicts[-1] if verdicts else last
            judged.verdicts.extend(verdicts)
            judged.corrected.update(corrected)
        for incident in incidents:
            named = replace(incident, details={**incident.details, "version": series.model})
            is_over = incident.closed or spell.end == date.max
            judged.incidents.append(named if is_over else self._ended(series, named, spell.end))

    def _ended(self, series: Series, incident: Incident, day: date) -> Incident:
        serving = self.history.serving(day, series.served) or self.history.serving(day)
        successor = serving[0] if serving else None
        where = "" if series.is_whole else f" in {series.segment}"
        ending = (
            f"Version {series.model} has been replaced{f' by {successor}' if successor else ''}"
            f"{where}: it was no longer in use {in_window(day, self.rule.cadence)}."
        )
        details = {**incident.details, "replaced_by": successor}
        return replace(incident, closed=day, ending=ending, details=details)

    def _case(self, series: Series, stage: Stage, span: Window) -> Case:
        history, family = self.history, self.rule.family
        reference, metrics = history.periods(series, stage.reference), {}
        if self.rule.limits and len(rows := usable_tally(reference)):
            metrics = dict(family.panel(rows, history.monitor.thresholds).metrics)
        bases = history.bases(series, stage.reference, span.start)
        return Case(self.rule, series, reference, history.periods(series, span), metrics, bases)

    def _find_population(self, whole: Series, stage: Stage) -> Population:
        span = Window(max(stage.span.start, self.pooled_from), stage.span.end)
        members = [each for each in self.history.first_seen if each.whole == whole]
        return Population(members, partial(self._case, stage=stage, span=span))
