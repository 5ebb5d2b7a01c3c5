"""Fitting a candidate on the data since a change began."""

from dataclasses import replace
from datetime import date

import numpy as np

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import Decision
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window
from prefect_calibration.families.base import Family
from prefect_calibration.recalibration.approval import subject_of
from prefect_calibration.recalibration.doubts import harmed_group, wrongly_logged
from prefect_calibration.recalibration.fit import choose_update
from prefect_calibration.recalibration.past import Amount, Past, Samples, latest, span_of
from prefect_calibration.recalibration.register import Register, Version
from prefect_calibration.stats.step import LEAST_SLOPE

TO_FIT = Amount(size=200, windows=2, days=14)
PLENTY = Amount(size=2000, windows=4, days=84)
"""Older data than these add little precision, and may be out of date."""


def propose(
    register: Register,
    monitor: Monitor,
    past: Past,
    span: Window,
    alarm: Incident | None,
    *,
    force: bool = False,
) -> Register | str:
    """The register with a version in the shadow, fitted within `span`; or why there is none."""
    family, switches = monitor.family, register.switches
    # Only windows wholly under the map that is live now show what is wrong with it.
    start = max(span.start, switches[-1].day if switches else date.min)
    samples = latest(family, past.samples(Window(start, span.end)), PLENTY)
    if Amount.of(family, samples).reaches(TO_FIT):
        samples = _since_the_change(family, samples)
    start = min(samples).start if samples else start
    if lacking := Amount.of(family, samples).lacks(TO_FIT, family):
        return f"Waiting for enough data to fit a map: there are {lacking} since {start}."
    tally, fitted_on = Tally.sum(samples.values()), span_of(samples)
    update = choose_update(family, tally)
    if update is None:
        return f"No update is needed: none fits the data since {start} clearly better."
    active = register.active
    doubt = None
    if active and not force:
        then = Tally.sum(past.samples(active.own_span).values())
        doubt = wrongly_logged(
            family, active, active.decisions[-1].logged, then, tally, update.step
        )
    if not (doubt or force):
        doubt = harmed_group(family, past.segments(fitted_on), update.step)
    if doubt:
        return f"Declined. {doubt}"

    number = len(register.versions) + 1
    version = Version(
        number=number,
        method=update.method,
        map=replace(register.active_map().then(update.step), version=number),
        update=update.step,
        parent=active.number if active else None,
        fitted_on=fitted_on,
        rows=round(tally.rows.sum()),
        events=round(tally.total.sum()) if family.has_events else None,
        subject=subject_of(monitor),
        incident=alarm.opened if alarm else None,
        is_forced=force,
    )
    reason = f"Fitted on {version.rows:,} rows from {start} and before {fitted_on.end}."
    decision = Decision("shadow", span.end, reason + caution(version), version=number)
    return replace(register, versions=[*register.versions, version]).after(decision)


def caution(version: Version) -> str:
    """A sentence to append, where the fit wanted a flatter line than keeps the ranking."""
    if version.update.is_line and version.update.slope < 1.01 * LEAST_SLOPE:
        return " The scores hardly rank the outcomes any more, which only retraining can mend."
    return ""


def _since_the_change(family: Family, samples: Samples) -> Samples:
    """Drop the first windows if they are better off as they are. They would dilute the map."""
    update = choose_update(family, Tally.sum(samples.values()))
    if update is None:
        return samples
    gains = [
        (family.losses(tally) - family.losses(family.mapped(tally, update.step))).sum()
        for tally in samples.values()
    ]
    # Start where the windows before it have, in sum, gained least.
    first = int(np.cumsum([0, *gains[:-1]]).argmin())
    return dict(list(samples.items())[first:])
