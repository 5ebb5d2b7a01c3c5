"""Verdicts and incidents, as a pure function of a series' stored tallies."""

from collections.abc import Sequence
from dataclasses import replace

from prefect_calibration.core.verdicts import ALARMS, Incident, Verdict
from prefect_calibration.drift.calibration import Calibration
from prefect_calibration.drift.case import Case, Period, Rule
from prefect_calibration.drift.classes import Classes
from prefect_calibration.drift.detector import Detector, Judgement, Memory
from prefect_calibration.drift.limits import Limits
from prefect_calibration.drift.population import Population
from prefect_calibration.drift.ranking import Ranking
from prefect_calibration.drift.silence import BadData, Silence
from prefect_calibration.drift.stability import with_psi
from prefect_calibration.stats.stability import PSI
from prefect_calibration.text.figures import window_name

DETECTORS: tuple[type[Detector], ...] = (Silence, BadData, Ranking, Calibration, Limits)
"""Each takes every window that is not excluded, in this order."""
OF_THE_FEED: tuple[type[Detector], ...] = (Silence, BadData)
"""Those for the rows of several versions together, whose calibration is judged apart."""
OF_A_CLASS: tuple[type[Detector], ...] = (Silence, BadData, Ranking, Calibration)


def judge_series(
    case: Case,
    resume: Verdict | None = None,
    population: Population | None = None,
    detectors: Sequence[type[Detector]] | None = None,
) -> tuple[list[Verdict], list[Incident]]:
    """No verdict depends on a later window, and resuming changes nothing.

    Args:
        resume: the verdict of an earlier call on a window after the reference. The case's periods
            then need to start only `HISTORY` windows before the first one to judge.
        population: the series that are judged beside this one, over the same windows.

    Returns:
        The verdicts of the reference and of the periods, or only those after `resume`; and the
        incidents that were open at that point or opened later, oldest first.
    """
    memory = Memory.recall(case.series.name, resume.memory if resume else {})
    first = sum(period.window <= resume.window for period in case.periods) if resume else 0
    case = with_psi(case, first)
    verdicts = [] if resume else [_noted(_reference_verdict(p), p) for p in case.reference]
    detectors = detectors or (OF_A_CLASS if case.series.target else DETECTORS)
    if case.classes:
        detectors = [Classes if d is Calibration else d for d in detectors if d is not Ranking]
    steppers = [detector(case, memory, population) for detector in detectors]
    for now, period in enumerate(case.periods[first:], first):
        judgement = Judgement("too_few_events", [], {})
        if period.is_excluded:
            judgement = Judgement("excluded", list(period.problems), {})
        for detector in () if period.is_excluded else steppers:
            judgement = detector.step(now, judgement)
        if period.left_out:
            judgement.reasons.append(period.left_out)
        if not period.is_usable:
            judgement.reasons.extend(_still_open(case.rule, memory))
        verdicts.append(_noted(Verdict(period.window, *judgement, memory.kept()), period))
    return verdicts, memory.incidents


def _noted(verdict: Verdict, period: Period) -> Verdict:
    """The PSI rests on the reference, so it is kept with the verdict and not with the panel."""
    index = period.metrics.get(PSI)
    if index is None or index.value is None:
        return verdict
    return replace(verdict, details={**verdict.details, PSI: index.value})


def _reference_verdict(period: Period) -> Verdict:
    if period.is_excluded:
        return Verdict(period.window, "excluded", period.problems)
    if period.problems:
        reason = "Left out of the reference, because the data failed the quality checks."
        return Verdict(period.window, "bad_data", [reason, *period.problems])
    if not len(period.tally):
        reason = "Left out of the reference, because there are no predictions."
        return Verdict(period.window, "no_data", [reason])
    return Verdict(
        period.window, "reference", ["Part of the reference.", *filter(None, [period.left_out])]
    )


def _still_open(rule: Rule, memory: Memory) -> list[str]:
    return [
        f"The incident about {incident.indicator.replace(':', ' on ')}, opened for "
        f"{window_name(incident.opened, rule.cadence)}, is still open."
        for _, incident in sorted(memory.open.items())
        if incident.kind in ALARMS
    ]
