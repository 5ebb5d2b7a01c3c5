"""Trying a frozen candidate on windows that its fit never saw."""

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import Decision, Evidence, MapState
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.families.base import Family
from prefect_calibration.recalibration.approval import subject_of
from prefect_calibration.recalibration.comparison import gain, gather_evidence
from prefect_calibration.recalibration.doubts import harmed_group
from prefect_calibration.recalibration.past import Amount, Past, latest, span_of
from prefect_calibration.recalibration.proposal import caution
from prefect_calibration.recalibration.register import Version
from prefect_calibration.text.figures import precise
from prefect_calibration.text.labels import in_sentence

TO_PROVE = Amount(size=100, windows=2, days=14)
TO_GIVE_UP = Amount(size=400, windows=4, days=56)

MARGIN = 1.0
"""Standard errors by which a candidate must win. After a blip a diluted map is only a little
worse than none, and would win by luck too often without this."""
RELAPSE = 2.0
"""Standard errors by which a ready candidate must lose, lately, to be withdrawn."""


def follow(
    monitor: Monitor,
    past: Past,
    candidate: Version,
    window: Window,
    *,
    is_alarmed: bool,
) -> Decision | str | None:
    """The decision on the candidate as of `window`, or what it waits for. None: it stays ready."""
    family = monitor.family
    samples = past.samples(Window(candidate.own_span.end, window.end))
    tally = Tally.sum(samples.values())

    def decide(state: MapState, reason: str, *, with_evidence: bool = True) -> Decision:
        evidence = None
        if with_evidence and samples and candidate.state == "shadow":
            span, update = span_of(samples), candidate.update
            evidence = gather_evidence(family, tally, update, span, monitor.thresholds)
            reason = f"{reason} {_figures(family, evidence)}{caution(candidate)}"
        return Decision(state, window.end, reason, version=candidate.number, evidence=evidence)

    amount = Amount.of(family, samples)
    if candidate.subject != subject_of(monitor):
        return decide(
            "rejected", "Withdrawn: the monitor now reads other scores.", with_evidence=False
        )
    if candidate.incident and not is_alarmed:
        return decide("rejected", "Withdrawn: the incident closed without it.")
    if candidate.state == "ready":
        if amount.reaches(TO_PROVE):
            recent = latest(family, samples, TO_PROVE)
            found = gain(family, Tally.sum(recent.values()), candidate.update)
            if found.value < -RELAPSE * found.se:
                since = min(recent).start
                reason = f"Withdrawn: since {since} it has done worse than no update."
                return decide("rejected", reason)
    elif lacking := amount.lacks(TO_PROVE, family):
        return (
            f"Waiting for later data to prove version {candidate.number} on: there are {lacking} "
            f"since {candidate.fitted_on.end}."
        )
    elif (found := gain(family, tally, candidate.update)).value <= 0:
        return decide("rejected", "It did no better on later data.")
    elif found.value > MARGIN * found.se:
        segments = past.segments(Window(candidate.fitted_on.start, window.end))
        doubt = None if candidate.is_forced else harmed_group(family, segments, candidate.update)
        return decide("rejected" if doubt else "ready", doubt or "It did better on later data.")
    elif amount.reaches(TO_GIVE_UP):
        return decide("rejected", "It did not do clearly better on later data.")
    else:
        return (
            f"Waiting for more later data: so far version {candidate.number} does better, but "
            "by no more than chance explains."
        )
    return None


def _figures(family: Family, evidence: Evidence) -> str:
    values = (panel.metrics[family.loss].value or 0 for panel in (evidence.before, evidence.after))
    before, after = map(precise, values)
    loss = in_sentence(family.shown[family.loss].label)
    return (
        f"On {evidence.before.rows:,} rows from {evidence.span.start}, it takes the {loss} "
        f"from {before} to {after}."
    )
