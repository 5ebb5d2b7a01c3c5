"""Seeded samples, and the comparison of two panels."""

import numpy as np
import pytest
from scipy.special import expit


def binary_sample(seed, rows, *, mean=-2.0, sd=1.2, intercept=0.0, slope=1.0):
    """Outcomes and risks. The true logit is `intercept + slope * logit`."""
    random = np.random.default_rng(seed)
    logits = random.normal(mean, sd, rows)
    return (random.random(rows) < expit(intercept + slope * logits)) * 1.0, expit(logits)


def regression_sample(seed, rows):
    """The true line is 5 + 0.9 x, with errors that grow with x."""
    random = np.random.default_rng(seed)
    prediction = random.uniform(10, 110, rows)
    return 5 + 0.9 * prediction + random.normal(0, 0.3 * prediction), prediction


def assert_same_metrics(left, right):
    assert (left.rows, left.events) == (right.rows, right.events)
    for name, estimate in left.metrics.items():
        ours, theirs = (
            {key: part for key, part in vars(each).items() if isinstance(part, float)}
            for each in (estimate, right.metrics[name])
        )
        assert ours == pytest.approx(theirs, rel=1e-9, abs=1e-9), name
