"""`measure`, a monitor and a recalibration give the same meaning to the same rows."""

import numpy as np
import pandas as pd
import pytest

from prefect_calibration import Recalibration, measure
from prefect_calibration.errors import InputError
from prefect_calibration.stats.logistic import Step
from tests.site import START, stream


def first_window(site, frame, source):
    """Each segment's result for the first week, read from a database or from a CSV file."""
    site.load(frame)
    site.set(outcomes={"table": None}, segments=["site"])
    site.write("scores", frame)
    if source == "csv":
        frame.to_csv(site.folder / "scores.csv", index=False)
        site.set(source="scores.csv", predictions={"table": None})
    site.run()
    return {
        each.segment: each for each in site.store.history() if each.verdict.window.start == START
    }


def first_week(frame):
    return frame[frame.id <= 400]


@pytest.mark.parametrize("source", ["database", "csv"])
def test_spellings_are_one_segment_and_the_label_none_is_a_label(site, source):
    frame = stream(5)
    written = ["East", "East", "East", "EAST", "east ", "None", "None", None]
    frame["site"] = np.resize(np.array(written, object), len(frame))
    results, sample = first_window(site, frame, source), first_week(frame)
    panel = measure(sample.died, sample.risk, segment=sample[["site"]])
    expected = {"site=East": 250, "site=None": 100, "site=(missing)": 50}
    assert {name: each.rows for name, each in panel.segments.items()} == expected
    for name, each in panel.segments.items():
        found = results[name].panel
        assert found.rows == each.rows
        assert found.metrics["brier"].value == pytest.approx(each.metrics["brier"].value)


@pytest.mark.parametrize("source", ["database", "csv"])
def test_a_row_with_neither_score_nor_outcome_is_bad(site, source):
    frame = stream(5).astype({"died": float})
    frame.loc[:1, ["risk", "died"]] = np.nan
    frame.loc[2:4, "died"] = np.nan
    found, sample = first_window(site, frame, source)["all"].panel, first_week(frame)
    panel = measure(sample.died, sample.risk)
    assert (panel.rows, panel.missing_outcomes, panel.left_out) == (395, 3, {"no_score": 2})
    assert (found.rows, found.missing_outcomes, found.left_out) == (395, 3, {"no_score": 2})


@pytest.mark.parametrize(("score", "is_valid"), [(1.0000001, True), (-1e-7, True), (1.001, False)])
def test_a_recalibration_takes_the_scores_that_measure_takes(score, is_valid):
    sample = stream(1)
    risks = pd.concat([pd.Series([score]), sample.risk[1:]])
    assert measure(sample.died, risks).rows == 399 + is_valid
    line = Recalibration((Step(-0.5),))
    if is_valid:
        assert line.apply(score) == line.apply(round(score))
        assert Recalibration().apply(score) == round(score)
    else:
        with pytest.raises(InputError, match="outside 0 to 1"):
            line.apply(score)
