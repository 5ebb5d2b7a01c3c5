"""Real and simulated streams, as the store would hold them."""

from dataclasses import replace
from datetime import date
from itertools import islice

import numpy as np
import pandas as pd

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window, window_of, windows_between
from prefect_calibration.detectors.run import judge_reference, judge_timeline
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.discrimination import DEFAULT_THRESHOLDS
from prefect_calibration.stats.logistic import expit
from prefect_calibration.timeline.periods import Period, Reference, Timeline, choose_reference

RULE = AlarmRule()


def stored(prediction, outcome, day, kind="binary"):
    rows = Tally.of(prediction, outcome, day=day, sums=FAMILIES[kind].scatter_columns)
    return FAMILIES[kind].coarsened(rows, DEFAULT_THRESHOLDS if kind == "binary" else ())


def read_periods(path, rule):
    frame = pd.read_csv(path, usecols=["predicted_at", "prediction", "outcome"]).dropna()
    days = frame["predicted_at"].str[:10].to_numpy("datetime64[D]").astype(np.int64)
    days += date(1970, 1, 1).toordinal()
    outcome = frame["outcome"]
    outcome = outcome if pd.api.types.is_numeric_dtype(outcome) else outcome == "yes"
    columns = frame["prediction"].to_numpy(), outcome.to_numpy(), days
    first, last = date.fromordinal(days.min()), date.fromordinal(days.max())
    periods = []
    for window in windows_between(first, window_of(last, rule.cadence).end, rule.cadence):
        inside = (days >= window.start.toordinal()) & (days < window.end.toordinal())
        periods.append(Period(window, stored(*(column[inside] for column in columns), rule.kind)))
    return periods


def judge_stream(rule, periods, start=None, before=None):
    span = Window(start, before) if start else choose_reference(rule, periods)
    reference = [period for period in periods if span.start <= period.window.start < span.end]
    later = [period for period in periods if period.window.start >= span.end]
    return judge_all(Timeline(rule, OVERALL, Reference(reference), later))


def simulate(truths, rows=3000, *, cadence="week", seed=0, draw=None, kind="binary"):
    """A window for each truth: a shift of the logit, a function of it, or None for no rows.

    `draw(rng, rows, truth)` gives predictions and outcomes instead.
    """
    rng = np.random.default_rng(seed)
    windows = islice(windows_between(date(2024, 1, 1), date(2200, 1, 1), cadence), len(truths))
    periods = []
    for window, truth in zip(windows, truths, strict=True):
        size = 0 if truth is None else rows
        day = rng.integers(window.start.toordinal(), window.end.toordinal(), size)
        periods.append(Period(window, stored(*(draw or _risks)(rng, size, truth or 0), day, kind)))
    return periods


def _risks(rng, rows, truth):
    score = rng.normal(-2.682, 1.166, rows)
    return expit(score), rng.random(rows) < expit(
        truth(score) if callable(truth) else score + truth
    )


def amounts(rng, rows, truth):
    """Skewed errors that grow with the prediction; `truth` is a relative change."""
    prediction = rng.lognormal(4.6, 0.4, rows)
    return prediction, (1 + truth) * prediction * rng.gamma(4, 1 / 4, rows)


def judge(periods, reference=8, *, rule=RULE, segment="all", metrics=None, switches=()):
    """The verdicts after the reference, and the incidents."""
    series = OVERALL if segment == "all" else Series.of(*segment.split("="))
    first = Reference(periods[:reference], metrics=metrics or {})
    return judge_timeline(
        Timeline(rule, series, first, periods[reference:], in_force(first, switches))
    )


def judge_all(timeline):
    """The verdicts of the reference and of the later windows, and the incidents."""
    verdicts, incidents = judge_timeline(timeline)
    return judge_reference(timeline) + verdicts, incidents


def in_force(first, switches):
    """A recalibration that is withdrawn brings the first reference back."""
    return [
        replace(first, start=day, periods=own, kind="map", set_by="map_live")
        if own
        else replace(first, start=day, set_by="map_withdrawn")
        for day, own in switches
    ]


def switch(day, periods):
    """A recalibration that went live with these windows or, with none, was withdrawn."""
    return day, periods


def statuses(verdicts):
    return [verdict.status for verdict in verdicts]


def spoiled(period):
    return replace(period, problems=["31% of predictions have no outcome."])
