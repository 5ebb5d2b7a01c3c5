"""`suite` writes what healthy later data pass, and a broken feed fails."""

import json

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.window_data import FIRST_BIN, MISSING_BIN, Bins
from prefect_calibration.quality.suite_file import draft_expectations
from tests.site import stream


def patients(weeks):
    frame, random = stream(weeks, 300), np.random.default_rng(2)
    size = len(frame)
    frame["lab"] = pd.Series(random.lognormal(0, 0.5, size)).where(random.random(size) > 0.1)
    frame["ward"] = random.choice(["ICU", "general", "it's 5%"], size)
    frame["serial"], frame["padded"] = frame.id * 3, random.choice(["a ", "b "], size)
    frame.loc[:8, "ward"] = "Jane Doe"
    return frame


@pytest.mark.long
def test_healthy_weeks_pass_and_each_fault_fails(any_site):
    frame = patients(9)
    number, is_hit = (frame.id - 1) // 300, frame.id % 3 == 0
    frame.loc[number >= 4, "lab"] *= 1.2
    frame.loc[(number == 6) & is_hit, "lab"] *= 88.4
    frame.loc[(number == 7) & is_hit, "lab"] = None
    frame.loc[(number == 8) & is_hit, "ward"] = "icu_2"
    any_site.load(frame)
    result = any_site.command("suite", "CONFIG")
    assert result.exit_code == 0, result.output
    text = (any_site.folder / "mortality.suite.json").read_text()
    assert "Jane" not in text
    named = {each["kwargs"]["column"] for each in json.loads(text)["expectations"]}
    assert named == {"site", "lab", "ward", "serial", "padded"}
    any_site.set(quality={"suite": "mortality.suite.json"})
    any_site.run()
    verdicts = [each.verdict for each in any_site.store.history("all")]
    assert [each.status == "bad_data" for each in verdicts] == [False] * 6 + [True] * 3
    faults = ("be_between on lab", "not_be_null on lab", "be_in_set on ward")
    assert all(f in " ".join(v.reasons) for f, v in zip(faults, verdicts[6:], strict=True))


def test_it_keeps_a_file_that_exists(site):
    site.load(patients(1))
    (site.folder / "mortality.suite.json").write_text("mine")
    result = site.command("suite", "CONFIG")
    assert (result.exit_code, (site.folder / "mortality.suite.json").read_text()) == (2, "mine")


@pytest.mark.parametrize("share", [0, 0.002, 0.05, 0.2])
@pytest.mark.parametrize("rows", [50, 2000])
def test_chance_hardly_ever_exceeds_the_share_that_may_be_missing(share, rows):
    random, counts = np.random.default_rng(0), np.zeros((12, FIRST_BIN + 1))
    counts[:, MISSING_BIN] = random.binomial(rows, share, 12)
    counts[:, FIRST_BIN] = rows - counts[:, MISSING_BIN]
    mostly = draft_expectations("lab", Bins((0, 1)), counts, rows)[0]["kwargs"]["mostly"]
    assert (1 - random.binomial(rows, share, 100_000) / rows < mostly).mean() < 1e-3
    assert mostly > (0.95 - 2.5 * share if rows == 2000 else 0.25)
