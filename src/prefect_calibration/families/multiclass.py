"""Defines the family of multiclass models, in which each class is judged against the rest."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.families.base import SLOPE_METRICS, MetricDisplay, RecalibrationCurve
from prefect_calibration.families.binary import Binary
from prefect_calibration.families.scales import NUMPY_FUNCTIONS, MathFunctions, Scale
from prefect_calibration.stats import classes
from prefect_calibration.stats.calibration import CLIPPING_NOTE_START
from prefect_calibration.stats.logistic import LOGIT_CLIP, RecalibrationStep, log_likelihood, logit
from prefect_calibration.stats.sampling import RepeatEffects, repeat_design_effect

_POWER_BOUNDS = (0.2, 5.0)
"""The smallest and largest power to which one recalibration step may raise the risks."""
_RIDGE = 0.1
"""The ridge penalty that keeps a class's intercept finite even if the class never occurs."""


class ClassScale(Scale):
    """The scale of multiclass scores, which have one risk per class along their last axis."""

    def recalibrated(
        self, score: Any, curve: Callable[[Any], Any], maths: MathFunctions = NUMPY_FUNCTIONS
    ) -> Any:
        logs = curve(np.log(np.clip(score / self.unit, LOGIT_CLIP, 1)))
        weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) * self.unit


def _class_scale(name: str, total: float) -> ClassScale:
    """Return the scale on which a row's class risks sum to `total`."""
    valid = (
        f"a set of class risks from 0 to {total:g} that sum to {total:g}, apart from rounding. "
        "Give every class its column, and check predictions.scale"
    )
    return ClassScale(name, Binary.link, 0.0, total, valid, unit=total)


_LOSS_CAPTION = "Of all classes together. Lower is better. It also moves with the mix of cases."
_AUC_CAPTION = "The mean of each class's AUC against the rest. 0.5 is a coin toss."
_SHOWN = {
    "brier": MetricDisplay("Brier score", None, "Brier", ("The Brier score", _LOSS_CAPTION)),
    "log_loss": MetricDisplay("Log loss", None, None, ("The log loss", _LOSS_CAPTION)),
    "auc": MetricDisplay("Mean AUC", None, "AUC", ("Discrimination: the mean AUC", _AUC_CAPTION)),
    "mean_prediction": MetricDisplay("Top class: risk"),
    "mean_outcome": MetricDisplay("Top class: right"),
    "citl": MetricDisplay("Top class: intercept", 0, "Intercept"),
    "slope": SLOPE_METRICS["slope"]._replace(label="Top class: slope", chart=None),
}
_BINARY = Binary()


class _ClassTally(NamedTuple):
    """Holds the tally of one class, which is a series of its own or a part of all classes."""

    tally: Tally
    has_tables: bool
    is_own_series: bool


def _content_hash(tally: Tally) -> bytes:
    repeats = np.round(RepeatEffects.of(tally), 9)
    return sha256(np.r_[tally.day, tally.prediction, tally.rows, tally.total, repeats]).digest()


def _deduplicated_panels(parts: Sequence[_ClassTally], fitted: bool) -> Iterator[Panel]:
    """Return the binary panel of each class's tally, measuring identical tallies only once.

    Duplicates arise because a class's tally is needed both for its own series and for the panel of
    all classes. Its own series then decides whether it gets chart tables.
    """
    keys = [_content_hash(part.tally) for part in parts]
    by_precedence = sorted(
        zip(keys, parts, strict=True), key=lambda each: (each[1].is_own_series, each[1].has_tables)
    )
    distinct = dict(by_precedence)
    panels = _BINARY.panels(
        [part.tally for part in distinct.values()],
        (),
        fitted=fitted,
        with_tables=[part.has_tables for part in distinct.values()],
    )
    return map(dict(zip(distinct, panels, strict=True)).__getitem__, keys)


class Multiclass(Binary):
    """The family of models that predict a risk for each of several mutually exclusive classes.

    A tally holds either one class against the rest, which makes it a binary tally, or all classes
    together. `classes.combine_classes` builds a tally of all classes.
    """

    name = "multiclass"
    scales = MappingProxyType(
        {
            "probability": _class_scale("class_probability", 1),
            "percent": _class_scale("class_percent", 100),
        }
    )
    has_classes = True
    missing_outcomes_advice = ""
    sample_size_noun = "cases outside the commonest class"
    stored_cells = (96,)
    metric_displays = _SHOWN
    metrics = tuple(_SHOWN)
    threshold_metrics = ()
    segment_metrics = ("brier", "auc")
    terminology = Binary.terminology._replace(
        mean_outcome="The top class: its risk, and how often it was right",
        loss="mean log loss of a class against the rest",
        calibration_example=(
            "of the cases given a risk of 10% for a class, one in ten is in that class"
        ),
        means=("Top class", "Right"),
        both_means="Top class: risk, and share right",
        means_note="Predicted and observed describe the class with the highest risk in each case.",
        preserved_property="their sum",
        intercept_recalibration="a factor for each class",
        linear_recalibration="a factor for each class, and a power",
    )

    @property
    def single_class_family(self) -> Binary:
        return _BINARY

    def split_by_class(self, tally: Tally) -> list[Tally]:
        return list(classes.split_classes(tally, classes.class_names_in(tally)).values()) or [tally]

    def panels(
        self,
        tallies: Sequence[Tally],
        thresholds: Sequence[float],
        *,
        fitted: bool = False,
        with_tables: Sequence[bool] | None = None,
    ) -> list[Panel]:
        needs_tables = with_tables or [True] * len(tallies)
        tallies_by_class = [
            classes.split_classes(
                classes.without_recalibration_columns(tally), classes.class_names_in(tally)
            )
            for tally in tallies
        ]
        class_tallies = [
            _ClassTally(part, is_drawn, is_own_series=not by_class)
            for tally, by_class, is_drawn in zip(
                tallies, tallies_by_class, needs_tables, strict=True
            )
            for part in by_class.values() or [classes.without_recalibration_columns(tally)]
        ]
        class_panels = _deduplicated_panels(class_tallies, fitted)
        top_class_tallies = [
            classes.top_class_tally(by_class) if by_class else Tally.of([], [])
            for by_class in tallies_by_class
        ]
        top_class_panels = _BINARY.panels(top_class_tallies, (), with_tables=needs_tables)
        results = []
        for tally, parts, top_class_panel in zip(
            tallies, tallies_by_class, top_class_panels, strict=True
        ):
            if parts:
                panels = {name: next(class_panels) for name in parts}
                results.append(self._overall_panel(tally, parts, panels, top_class_panel))
            else:
                panel = next(class_panels)
                results.append(panel if len(tally) else super().panels([tally], ())[0])
        return results

    def _overall_panel(
        self,
        tally: Tally,
        parts: dict[str, Tally],
        panels: dict[str, Panel],
        top_class_panel: Panel,
    ) -> Panel:
        """Build the panel of all classes together.

        Args:
            tally: The tally of all classes.
            parts: The tally of each class.
            panels: The panel of each class.
            top_class_panel: A binary panel in which each row's score is its highest class risk, and
                the event is that this class was the true one.
        """
        with np.errstate(all="ignore"):
            metrics = top_class_panel.metrics | classes.multiclass_losses(
                parts, repeat_design_effect(tally)
            )
        aucs = [auc for panel in panels.values() if (auc := panel.metrics["auc"].value) is not None]
        metrics["auc"] = Estimate(reason="a class never occurred, or always did")
        if len(aucs) == len(panels):
            metrics["auc"] = Estimate(sum(aucs) / len(aucs))
        return Panel(
            kind=self.name,
            rows=top_class_panel.rows,
            events=None,
            metrics={name: metrics[name] for name in self.metrics},
            tables={
                name: top_class_panel.tables[name]
                for name in ("deciles", "curve")
                if name in top_class_panel.tables
            },
            notes=tuple(
                f"In the class {name}: {note[0].lower()}{note[1:]}"
                for name, panel in panels.items()
                for note in panel.notes
                if note.startswith(CLIPPING_NOTE_START)
            ),
            classes=panels,
        )

    def coarsened(self, tally: Tally, thresholds: Sequence[float] = ()) -> Tally:
        parts = [super(Multiclass, self).coarsened(part) for part in self.split_by_class(tally)]
        return classes.combine_classes(parts)

    def stored_form(self, tally: Tally, thresholds: Sequence[float]) -> Tally:
        # The store rebuilds a tally of all classes from the tallies of the separate classes.
        if classes.has_all_classes(tally):
            return tally[:0]
        return classes.with_banded_risks(super().stored_form(tally, thresholds))

    def events(self, tally: Tally) -> Floats:
        """Return each cell's number of events, for measuring the sample size.

        In the tally of one class, an event is a row that truly belongs to that class. In a tally of
        all classes, it is a row whose true class is any but the most common one.
        """
        if not classes.has_all_classes(tally):
            return tally.total
        class_index = classes.class_indices(tally)
        is_other = class_index != np.bincount(class_index, tally.total).argmax()
        cases: Floats = tally.total * is_other * len(classes.class_names_in(tally))
        return cases

    def event_count(self, tally: Tally) -> None:
        return None

    def limiting_count(self, rows: float, events: float) -> tuple[float, str]:
        return super().limiting_count(rows, events)[0], self.sample_size_noun

    def panel_sample_size(self, panel: Panel) -> float:
        if not panel.classes:
            return super().panel_sample_size(panel)
        return panel.rows - max(class_panel.events or 0 for class_panel in panel.classes.values())

    def variance(self, tally: Tally) -> Floats:
        """Return the variance of the sum of outcomes in each cell, under perfect calibration.

        For the tally of one class, this is the binary variance. For a tally of all K classes, it is
        the binary variance * 2 / K. The 2 allows for the dependence between classes, and the K for
        each row appearing once per class.
        """
        # A tally of all classes has its sums divided by K, which divides their variance by K². The
        # binary formula applied to those sums divides it only by K. Also, an extra event in one
        # class is a missing event in another, which can double a variance.
        is_stacked = classes.has_all_classes(tally)
        return super().variance(tally) * (
            2 / len(classes.class_names_in(tally)) if is_stacked else 1
        )

    def recalibrated(self, tally: Tally, curve: RecalibrationCurve) -> Tally:
        if not len(tally):
            return tally
        shifts, at_one = curve(np.outer([0.0, 1.0], np.ones(len(classes.class_names_in(tally)))))
        return self._rescaling(tally).recalibrated(shifts, float(at_one[0] - shifts[0]))

    def fit_recalibration_steps(self, tally: Tally) -> list[RecalibrationStep]:
        """Fit two alternative recalibrations, and return the simpler one first.

        Both make the new risk of class k proportional to factor[k] * risk[k]^power. The first fixes
        the power at 1, and the second fits it. Both maximise the one-versus-rest likelihood, with a
        ridge penalty on the logs of the factors.
        """
        from scipy.optimize import minimize

        cells = self.coarsened(tally.without_days())
        class_count = len(classes.class_names_in(tally))
        rescaling, total_events = self._rescaling(cells), float(cells.total.sum())

        def loss(parameters: Floats) -> float:
            risks = rescaling.risks(parameters[:-1], parameters[-1])[rescaling.is_cell_class]
            penalty = _RIDGE / class_count * parameters[:-1] @ parameters[:-1] / 2
            return (
                float(penalty - log_likelihood(logit(risks), cells.rows, cells.total))
                / total_events
            )

        steps, parameters = [], np.append(np.zeros(class_count), 1.0)
        for power_bounds in ((1.0, 1.0), _POWER_BOUNDS):
            bounds = [(-20.0, 20.0)] * class_count + [power_bounds]
            parameters = minimize(loss, parameters, method="L-BFGS-B", bounds=bounds, tol=1e-11).x
            shifts = parameters[:-1] - parameters[:-1].mean()
            steps.append(
                RecalibrationStep(slope=float(parameters[-1]), shifts=tuple(shifts.tolist()))
            )
        return steps

    def _rescaling(self, tally: Tally) -> classes.Rescaling:
        return classes.Rescaling(tally, self.link.inverse(self.linear_predictor(tally)))
