"""Real streams as the store would hold them."""

import numpy as np
import pandas as pd

from prefect_calibration.drift.judge import judge_segment
from prefect_calibration.drift.records import Period
from prefect_calibration.drift.reference import choose_reference
from prefect_calibration.stats.kinds import KINDS
from prefect_calibration.stats.tally import Tally
from prefect_calibration.windows import Window, window_of, windows_between


def read_periods(path, rule):
    frame = pd.read_csv(path, usecols=["predicted_at", "prediction", "outcome"]).dropna()
    epoch = pd.Timestamp(0).toordinal()
    days = frame["predicted_at"].str[:10].to_numpy("datetime64[D]").astype(np.int64) + epoch
    outcome = frame["outcome"]
    outcome = outcome if pd.api.types.is_numeric_dtype(outcome) else outcome == "yes"
    kind = KINDS[rule.kind]
    rows = Tally.of(frame["prediction"], outcome, day=days, moments=kind.moments)
    first, last = (pd.Timestamp.fromordinal(day).date() for day in (days.min(), days.max()))
    periods = []
    for window in windows_between(first, window_of(last, rule.cadence).end, rule.cadence):
        tally = rows[(days >= window.start.toordinal()) & (days < window.end.toordinal())]
        periods.append(Period(window, kind.coarsened(tally, (0.05, 0.1, 0.2, 0.3))))
    return periods


def judge_stream(rule, periods, start=None, before=None):
    span = Window(start, before) if start else choose_reference(rule, periods)
    reference = [period for period in periods if span.start <= period.window.start < span.end]
    later = [period for period in periods if period.window.start >= span.end]
    return judge_segment(rule, "all", reference, later, reference_metrics={})
