"""The study of recalibration for rates and classes, on simulated rows.

python -m benchmarks.recalibration_kinds [--streams 20] [--seed 2093]

It measures what `benchmarks.recalibration` does, through `backtest` with `approval: auto`.
"""

import argparse
from datetime import date, timedelta

import numpy as np
import pandas as pd
from scipy.special import kl_div, softmax

from benchmarks.recalibration import Outcome, describe
from prefect_calibration import backtest
from prefect_calibration.core.verdicts import CALIBRATION_KINDS

START, REFERENCE, CHANGE, WEEKS = date(2024, 1, 1), 12, 16, 64
CLASSES = ["a", "b", "c"]


def simulate(kind: str, shift: float, rows: int, rng: np.random.Generator) -> Outcome:
    """Simulate a stream in which the log of the rate, or of the last class's odds, moves."""
    week = np.repeat(np.arange(WEEKS), rows)
    change = shift * (week >= CHANGE)
    if kind == "rate":
        raw = rng.lognormal(-2, 0.5, len(week))
        truth = raw * np.exp(change)
        frame, score = pd.DataFrame({"score": raw, "outcome": rng.poisson(truth)}), "score"
    else:
        logs = rng.normal([1, 0.3, -0.5], 1, (len(week), 3))
        raw, truth = softmax(logs, axis=1), softmax(logs + np.outer(change, [0, 0, 1]), axis=1)
        outcome = np.take(CLASSES, rng.multinomial(1, truth).argmax(axis=1))
        frame = pd.DataFrame(raw, columns=CLASSES).assign(outcome=outcome)
        score = {name: name for name in CLASSES}
    days = pd.to_timedelta(7 * week + rng.integers(7, size=len(week)), unit="D")
    starts = [START + timedelta(weeks=each) for each in range(WEEKS)]
    result = backtest(
        frame.assign(at=pd.Timestamp(START) + days),
        time="at",
        prediction=score,
        outcome="outcome",
        kind=kind,
        reference={"from": START, "before": starts[REFERENCE]},
        recalibration={"approval": "auto", "logged": "raw"},
    )
    registry = result.recalibrations()

    def excess(number: int, day: date) -> float:
        """Return a week's expected excess loss with the recalibration that was live on `day`."""
        served = registry.active_map(day).apply(raw[week == number])
        return float(kl_div(truth[week == number], served).sum())

    opened = [each.opened for each in result.incidents() if each.kind in CALIBRATION_KINDS]
    later = [n for n, day in enumerate(starts) if shift and day > min(opened, default=date.max)]
    total, left = (sum(excess(n, day or starts[n]) for n in later) for day in (date.min, None))
    switches = [starts.index(each.day) for each in registry.activations if each.day in starts]
    worse = sum(excess(n - 1, starts[n]) > excess(n - 1, starts[n - 1]) for n in switches)
    weeks = switches[0] - CHANGE if switches else None
    return Outcome(len(opened), len(switches), worse, total - left, total, weeks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=20)
    parser.add_argument("--seed", type=int, default=2093)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    for kind in ("rate", "multiclass"):
        for shift in (0.6, 0):
            for rows in (200, 2000):
                outcomes = [simulate(kind, shift, rows, rng) for _ in range(options.streams)]
                print("|", " | ".join([f"{kind}, {shift}", str(rows), *describe(outcomes)]), "|")


if __name__ == "__main__":
    main()
