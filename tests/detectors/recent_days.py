"""A site whose events come in over 30 days, replayed one day at a time."""

from datetime import timedelta

import numpy as np
import pandas as pd

from tests.site import START, stream, week

CHANGE = week(14)
"""The reference is then mature."""


def day(number):
    """Counted from `CHANGE`."""
    return CHANGE + timedelta(days=number)


def patients(weeks=24, rows=1400, *, seed=0, **options):
    frame = stream(weeks, rows, seed=seed, **options)
    random = np.random.default_rng(seed + 100)
    frame["lab"] = random.normal(1, 0.2, len(frame)).round(3)
    waited = pd.to_timedelta((29 * random.beta(1, 1.5, len(frame)) * 86_400).round(), unit="s")
    frame["died_at"] = frame["at"] + waited
    frame["loaded_at"] = frame["died_at"] + pd.Timedelta(days=2)
    return frame


def between(frame, first, before=10_000):
    return frame["at"].between(*(pd.Timestamp(day(n)) for n in (first, before)), inclusive="left")


def load(site, frame, **settings):
    site.write("scores", frame.drop(columns=["died", "died_at", "loaded_at"]))
    site.write("results", frame.loc[frame.died == 1, ["id", "died_at", "loaded_at"]])
    outcomes = {"value": None, "missing": "no_event", "time": "died_at", "within": "30 days"}
    site.set(outcomes={**outcomes, "delay": "32 days", "recorded": "loaded_at"})
    site.set(reference={"from": START, "before": week(8)})
    site.set(**settings)


def replay(site, *numbers):
    """Run as of each day. Returns the incidents."""
    for number in numbers:
        site.run(as_of=day(number))
    return site.store.incidents()


def told(site):
    findings = site.stored("findings").sort_values("sequence")
    return [(each.details["kind"], each.event) for each in findings.itertuples()]


def kinds(incidents):
    return [(each.kind, each.segment) for each in incidents]
