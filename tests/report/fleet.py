"""A team's monitors, of mixed kinds and in every state."""

from datetime import date
from pathlib import Path

import numpy as np

from tests.site import Site, shift, stream, week

SUBJECTS = ["readmission", "sepsis", "falls", "no-show", "kidney injury", "length of stay"]
STATES = ["ok", "drift", "segment", "amount", "stopped", "bad data", "new", "ok", "failed", "ok"]


def fleet(folder: Path, size: int, weeks: int = 12, rows: int = 900) -> list[Path]:
    """The files of `size` monitors that share a store. Their states go round `STATES`."""
    return [_member(folder, number, weeks, rows) for number in range(size)]


def _member(folder, number, weeks, rows):
    state = STATES[number % len(STATES)]
    site = Site(folder, f"sqlite:///{folder}/source-{number}.db", f"sqlite:///{folder}/store.db")
    truth = shift(-0.8 * (state == "drift"), max(weeks - 6, 4))
    data = stream(weeks, rows, truth=truth, seed=number)
    random = np.random.default_rng(number)
    data["site"] = random.choice(
        ["north", "south", "east", "isle"], len(data), p=[0.5, 0.3, 0.19, 0.01]
    )
    if state == "segment":
        is_spared = (data.site == "south") & (data.id > rows * 5) & (random.random(len(data)) < 0.6)
        data.loc[is_spared, "died"] = 0
    elif state == "amount":
        data["risk"] *= 30
        data["died"] = data.risk + random.normal(0, 2, len(data))
        site.set(kind="regression")
    elif state == "bad data":
        data.loc[data.id > rows * (weeks - 1.5), "risk"] *= 100
    site.load(data)
    site.set(
        name=f"{SUBJECTS[number % len(SUBJECTS)]} {number + 1}", recalibration={"logged": "raw"}
    )
    if number % 2 == 0 or state == "amount":
        site.set(segments=["site"])
    if state == "stopped":
        site.set(until=date(2100, 1, 4))
    if state != "new":
        site.run(as_of=week(weeks))
    if state == "failed":
        site.sql("DROP TABLE results")
        site.command("run", "CONFIG")
    return site.config
