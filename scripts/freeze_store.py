"""Freeze a small store of the present format, for the test that every later release opens it.

    python -m scripts.freeze_store

It writes tests/storage/frozen/FORMAT: the source, the monitors, the store, and what it read as.
"""

import json
import lzma
import shutil
import sqlite3
import sys
from contextlib import closing
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from prefect_calibration.server.client import disable_telemetry
from prefect_calibration.storage.tables import FORMAT
from tests.site import Site, shift, stream, week
from tests.storage.test_frozen import FROZEN, FROZEN_AT, contents

OTHERS = [
    ("versions", "binary", {"version": "model", "challengers": ["rival"], "weight": "size"}),
    ("rate", "rate", {"exposure": "size"}),
    ("classes", "multiclass", {"value": {"1": "risk", "0": "rest"}}),
]


def fill(folder):
    """Run monitors of each kind until the store holds something in every table, and return them."""
    site = Site(folder, f"sqlite:///{folder}/source.db", "sqlite:///store.db")
    frame = stream(FROZEN_AT + 2, 700, truth=shift(-0.9, 5), seed=1)
    frame["risk"] = frame.risk.round(2).clip(0.01)
    frame["at"] = frame["at"].dt.floor("D")
    frame.loc[4 * 700, "risk"] = -1
    frame["model"] = np.where(frame["at"] < pd.Timestamp(week(10)), "v1", "v2")
    frame = frame.assign(rival=(frame.risk / 2).round(2), rest=1 - frame.risk)
    frame["size"] = 1 + frame.id % 2
    is_mended = (frame.site == "north") & (frame["at"] >= pd.Timestamp(week(5)))
    frame["mended"] = (
        expit(logit(frame.risk.clip(0.01, 0.99)) - 0.9 * is_mended).round(2).clip(0.01)
    )
    site.load(frame)
    site.set(source="sqlite:///source.db", segments=["site"], features=["site", "risk"])
    site.set(recalibration={"approval": "auto", "logged": "raw"})
    site.sql("UPDATE results SET died = NULL WHERE id BETWEEN 3600 AND 3610")
    site.run(as_of=week(7))
    site.load(frame)
    site.run(as_of=week(FROZEN_AT))
    configs, plain = [site.config], site.settings["predictions"]
    site.set(recalibration=None, segments=None, features=["site"])
    for name, kind, settings in OTHERS:
        site.settings["predictions"] = plain | settings
        site.set(name=name, kind=kind)
        site.run(as_of=week(FROZEN_AT))
        configs.append(site.config)
    incident = site.store.status().open_incidents[0]
    owned = site.command("acknowledge", "CONFIG", incident.id, "--note", "Known", "--by", "on-call")
    assert owned.exit_code == 0
    configs.append(correct_one_site(site, plain))
    site.settings["predictions"] = plain
    site.set(name="regression", kind="regression")
    site.set(alerts=[{"webhook": "${FROZEN_STORE_HOOK}"}], features=None)
    # The variable is unset, so the alert stays in the outbox.
    assert site.command("run", "CONFIG", "--as-of", week(FROZEN_AT)).exit_code != 0
    return [*configs, site.config]


def correct_one_site(site, predictions):
    """Run a monitor with a validation set, approve offsets for its faulty site, and return it."""
    site = copy(site)
    site.settings = site.settings | {"predictions": predictions | {"value": "mended"}}
    validation_set = stream(1, 3000, seed=2).rename(columns={"risk": "mended"})
    validation_set[["mended", "died", "site"]].to_csv(site.folder / "validation.csv", index=False)
    site.set(name="offsets", kind="binary", segments=["site"], reference={"file": "validation.csv"})
    site.set(recalibration={"by": ["site"], "logged": "raw"})
    site.run(as_of=week(FROZEN_AT))
    decision = ("--by", "on-call", "--note", "Reviewed")
    assert site.command("recalibration", "approve", "CONFIG", *decision).exit_code == 0
    assert site.store.recalibrations().active.method == "offsets"
    return site.config


def main():
    disable_telemetry()
    target = FROZEN / FORMAT
    if target.exists():
        sys.exit(f"{target} exists, and a frozen store is never rewritten.")
    with TemporaryDirectory() as scratch:
        configs = fill(Path(scratch))
        with closing(sqlite3.connect(Path(scratch, "store.db"))) as store:
            moved = f"replace(file, '{scratch}', '/monitors')"
            store.executescript(f"UPDATE calibration_monitors SET file = {moved}; VACUUM")
        Path(scratch, "contents.json").write_text(
            json.dumps({c.name: contents(c) for c in configs})
        )
        target.mkdir(parents=True)
        for config in configs:
            shutil.copy(config, target)
        for name in ("source.db", "store.db", "contents.json"):
            (target / f"{name}.xz").write_bytes(lzma.compress(Path(scratch, name).read_bytes()))


if __name__ == "__main__":
    main()
