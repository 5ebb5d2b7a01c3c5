"""Which baseline judges a series on each day."""

from dataclasses import replace
from datetime import date
from functools import cached_property

from prefect_calibration.drift.baseline import Baseline, fit_baseline, stated_baseline
from prefect_calibration.drift.case import Basis, Case
from prefect_calibration.drift.reference import shortfall


class Baselines:
    """Those of one series, each fitted when it is first needed.

    Args:
        whole: those of `all`, which lend their scale, shocks and seasons to a segment that has no
            reference of its own.
    """

    def __init__(self, case: Case, whole: "Baselines | None" = None) -> None:
        self.case, self.rule, self.whole = case, case.rule, whole
        self.bases = sorted([Basis(date.min), *case.bases], key=lambda basis: basis.start)
        self._fitted: dict[int, Baseline | None] = {}

    def on(self, day: date) -> tuple[Basis, Baseline | None]:
        """The baseline is None where there is nothing to judge the window against."""
        place = sum(basis.start <= day for basis in self.bases) - 1
        basis = self.bases[place]
        if basis.is_stated and not (basis.periods and basis.periods[-1].window.start <= day):
            return basis, None
        if place not in self._fitted:
            self._fitted[place] = self._fit(basis)
        return basis, self._fitted[place]

    @cached_property
    def first(self) -> Baseline | None:
        """Of the series' own reference, if that suffices."""
        reference = self.case.reference
        if shortfall(self.rule, reference):
            return None
        return fit_baseline(self.rule, [period for period in reference if period.is_usable])

    @cached_property
    def lender(self) -> Baseline | None:
        """A class that is too rare to have a reference is judged against its stated risks."""
        usable = [period for period in self.case.reference if period.is_usable]
        is_rare = self.case.series.target and usable and not self.first
        return stated_baseline(self.rule, usable) if is_rare else self.first

    def _fit(self, basis: Basis) -> Baseline | None:
        usable = [period for period in basis.periods if period.is_usable]
        if basis.is_stated:
            return stated_baseline(self.rule, usable)
        if not basis.periods:
            return self.first or self._stated(with_reference=True)
        if not shortfall(self.rule, usable):
            # A map's own windows are too few to show how days and seasons vary.
            return fit_baseline(self.rule, usable, self.first or self._stated())
        # A segment that was judged goes on being judged, against what the map aims at.
        return self.first.as_perfect if self.first else self._stated()

    def _stated(self, *, with_reference: bool = False) -> Baseline | None:
        if not (lender := (self.whole or self).lender):
            return None
        own = [period for period in self.case.reference if period.is_usable and with_reference]
        return replace(lender.as_stated, periods=own)
