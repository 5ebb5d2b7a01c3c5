"""The PSI of each window's scores against the reference."""

from dataclasses import replace

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Tally
from prefect_calibration.drift.case import Case, Period
from prefect_calibration.stats.stability import PSI, binned, decile_edges, stability


def with_psi(case: Case, first: int) -> Case:
    """The case, with the metric in its reference's periods and in the others from `first` on."""
    usual = case.reference or case.first_periods
    scores = Tally.sum(period.tally for period in usual if period.is_usable)
    edges = decile_edges(scores)
    counts = binned(scores, edges)

    def measured(period: Period) -> Period:
        # Without a reference, the first windows stand for one once they have all been judged.
        if not case.reference and (not usual or period.window <= usual[-1].window):
            return period
        index = stability(binned(period.tally, edges), counts)
        return replace(period, metrics={**period.metrics, PSI: index})

    return replace(
        case,
        reference=case.reference if first else [*map(measured, case.reference)],
        periods=[*case.periods[:first], *map(measured, case.periods[first:])],
        reference_metrics={**case.reference_metrics, PSI: Estimate(0.0)},
    )
