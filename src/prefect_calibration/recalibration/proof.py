"""Trying a frozen candidate on windows that its fit never saw."""

from prefect_calibration.config import Monitor
from prefect_calibration.recalibration.approval import subject_of
from prefect_calibration.recalibration.comparison import gain, gather_evidence
from prefect_calibration.recalibration.doubts import harmed_group
from prefect_calibration.recalibration.losses import LOSSES, Loss
from prefect_calibration.recalibration.past import Amount, Past, latest, span_of
from prefect_calibration.recalibration.proposal import caution
from prefect_calibration.recalibration.register import Register
from prefect_calibration.recalibration.served import own_span
from prefect_calibration.recalibration.versions import Change, Evidence, State, Version
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window

TO_PROVE = Amount(size=100, windows=2, days=14)
TO_GIVE_UP = Amount(size=400, windows=4, days=56)

MARGIN = 1.0
"""Standard errors by which a candidate must win. After a blip a diluted map is only a little
worse than none, and would win by luck too often without this."""
RELAPSE = 2.0
"""Standard errors by which a ready candidate must lose, lately, to be withdrawn."""


def follow(
    register: Register,
    monitor: Monitor,
    past: Past,
    candidate: Version,
    window: Window,
    *,
    is_alarmed: bool,
) -> str | None:
    """Decide on the candidate as of `window`, or say what it waits for."""
    loss = LOSSES[monitor.kind]
    samples = past.samples(Window(own_span(candidate).end, window.end))
    tally = Tally.sum(samples.values())

    def decide(state: State, reason: str, *, with_evidence: bool = True) -> None:
        evidence = None
        if with_evidence and samples and candidate.state == "shadow":
            span, update = span_of(samples), candidate.update
            evidence = gather_evidence(monitor.kind, tally, update, span, monitor.thresholds)
            reason = f"{reason} {_figures(loss, evidence)}{caution(candidate)}"
        register.record(Change(candidate.number, state, window.end, reason, evidence=evidence))

    amount = Amount.of(loss, samples)
    if candidate.subject != subject_of(monitor):
        decide("rejected", "Withdrawn: the monitor now reads other scores.", with_evidence=False)
    elif candidate.incident and not is_alarmed:
        decide("rejected", "Withdrawn: the incident closed without it.")
    elif candidate.state == "ready":
        if amount.reaches(TO_PROVE):
            recent = latest(loss, samples, TO_PROVE)
            found = gain(loss, Tally.sum(recent.values()), candidate.update)
            if found.value < -RELAPSE * found.se:
                since = min(recent).start
                decide("rejected", f"Withdrawn: since {since} it has done worse than no update.")
    elif lacking := amount.lacks(TO_PROVE, loss):
        return (
            f"Waiting for later data to prove version {candidate.number} on: there are {lacking} "
            f"since {candidate.fitted_on.end}."
        )
    elif (found := gain(loss, tally, candidate.update)).value <= 0:
        decide("rejected", "It did no better on later data.")
    elif found.value > MARGIN * found.se:
        segments = past.segments(Window(candidate.fitted_on.start, window.end))
        doubt = None if candidate.is_forced else harmed_group(loss, segments, candidate.update)
        decide("rejected" if doubt else "ready", doubt or "It did better on later data.")
    elif amount.reaches(TO_GIVE_UP):
        decide("rejected", "It did not do clearly better on later data.")
    else:
        return (
            f"Waiting for more later data: so far version {candidate.number} does better, but "
            "by no more than chance explains."
        )
    return None


def _figures(loss: Loss, evidence: Evidence) -> str:
    values = (panel.metrics[loss.metric].value or 0 for panel in (evidence.before, evidence.after))
    before, after = (f"{value:,.0f}" if value >= 999.5 else f"{value:#.4g}" for value in values)
    return (
        f"On {evidence.before.rows:,} rows from {evidence.span.start}, it takes the {loss.title} "
        f"from {before} to {after}."
    )
