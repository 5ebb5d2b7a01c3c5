"""The population stability index: how far a distribution lies from another."""

import numpy as np

from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.tally import Floats, Tally

PSI = "psi"
LARGE = 0.25
SMALL = 0.1
"""The customary bounds: under `SMALL` nothing has changed, and over `LARGE` much has."""
_BINS = 10
_LEAST_ROWS = 50


def decile_edges(reference: Tally) -> Floats:
    """They lie between two of its scores, so equal scores share a bin."""
    scores, place = np.unique(reference.prediction, return_inverse=True)
    between: Floats = (scores[1:] + scores[:-1]) / 2
    if len(scores) <= _BINS:
        return between
    below = np.cumsum(np.bincount(place, reference.weight))[:-1] / reference.weight.sum()
    nearest = [np.abs(below - share).argmin() for share in np.arange(1, _BINS) / _BINS]
    return between.take(np.unique(nearest))


def binned(tally: Tally, edges: Floats) -> Floats:
    """The tally's rows, spread over the bins as its weight is."""
    weights = np.bincount(edges.searchsorted(tally.prediction), tally.weight, len(edges) + 1)
    counts: Floats = weights * tally.rows.sum() / (weights.sum() or 1)
    return counts


def log_ratios(counts: Floats, reference: Floats) -> tuple[Floats, Floats]:
    """Each bin's change of share, and the log of the shares' ratio. Bins are the last axis.

    An empty bin counts as half a row of the smaller sample.
    """
    rows, then = np.maximum(counts.sum(-1, keepdims=True), 1), max(reference.sum(), 1)
    least = 0.5 / np.minimum(rows, then)
    ratio = np.maximum(counts / rows, least) / np.maximum(reference / then, least)
    return counts / rows - reference / then, np.log(ratio)


def psi(counts: Floats, reference: Floats) -> Floats:
    """The sum of (q - r) ln(q / r), for shares q now and r in the reference.

    >>> round(float(psi(np.array([30.0, 70.0]), np.array([50.0, 50.0]))), 4)
    0.1695
    """
    change, logs = log_ratios(counts, reference)
    index: Floats = (change * logs).sum(-1)
    return index


def psi_beyond_chance(counts: Floats, reference: Floats, errors: float = 0.0) -> Floats:
    """Without what chance adds to it, and then lower by so many standard errors."""
    noise = 1 / np.maximum(counts.sum(-1), 1) + 1 / max(reference.sum(), 1)
    bins = np.count_nonzero(reference)
    root = np.sqrt(np.maximum(psi(counts, reference) - (bins - 1) * noise, 0))
    index: Floats = np.maximum(root - errors * np.sqrt(noise), 0) ** 2
    return index


def stability(counts: Floats, reference: Floats) -> Estimate:
    if min(counts.sum(), reference.sum()) < _LEAST_ROWS:
        return Estimate(reason=f"it needs {_LEAST_ROWS} rows, and as many in a reference")
    return Estimate(float(psi(counts, reference)))
