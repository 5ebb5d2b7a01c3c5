"""`measure` as a gate before deployment."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import expit

from prefect_calibration import measure
from prefect_calibration.cli import main
from prefect_calibration.errors import InputError

COLUMNS = {"prediction": "risk", "outcome": "died"}


def sample(rows=20_000, *, truth=lambda x: x, spread=1.2, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(-2, spread, rows)
    died = (random.random(rows) < expit(truth(x))).astype(int)
    return pd.DataFrame({"risk": expit(x), "died": died, "age": random.integers(20, 90, rows)})


def command(folder, frame, *options):
    frame.to_csv(folder / "s.csv", index=False)
    words = ["measure", folder / "s.csv", "--prediction", "risk", "--outcome", "died", *options]
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


SAMPLES = {
    "calibrated": ({}, "ok"),
    "a trivial error in a large sample": ({"rows": 300_000, "truth": lambda x: x + 0.04}, "ok"),
    "the wrong level": ({"truth": lambda x: x + 0.5}, "miscalibrated"),
    "the wrong slope": ({"truth": lambda x: 0.6 * x - 0.6}, "miscalibrated"),
    "the wrong shape": ({"truth": lambda x: x + 0.7 * np.cos(3 * x)}, "miscalibrated"),
    "too few events": ({"rows": 300}, "inconclusive"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_only_a_calibrated_sample_passes(tmp_path, name):
    options, status = SAMPLES[name]
    verdict = measure(sample(**options), **COLUMNS).verdict
    assert (verdict.status, verdict.passed) == (status, status == "ok")
    result = command(tmp_path, sample(**options), "--fail-unless-calibrated", "--json")
    assert result.exit_code == (0 if status == "ok" else 3)
    assert json.loads(result.stdout)["verdict"]["status"] == status


def test_without_the_option_a_miscalibrated_sample_exits_with_0(tmp_path):
    assert command(tmp_path, sample(truth=lambda x: x + 1)).exit_code == 0


@pytest.mark.long
def test_a_bad_model_seldom_passes_at_any_size_and_a_good_one_usually_does():
    def share_passed(rows, offset):
        frames = (sample(rows, truth=lambda x: x + offset, seed=seed) for seed in range(40))
        return np.mean([measure(each, **COLUMNS).verdict.passed for each in frames])

    assert max(share_passed(rows, 0.5) for rows in (200, 600, 1000, 3000)) <= 0.05
    assert share_passed(3000, 0) >= 0.9


@pytest.mark.long
@pytest.mark.parametrize(
    ("limit", "code"),
    [("auc>=0.7", 0), ("auc >= 0.9", 3), ("auc.change>=-0.02", 3), ("psi<=0.25", 3), ("psi<9", 0)],
)
def test_limits(tmp_path, limit, code):
    sample(spread=2.2, seed=1).to_csv(tmp_path / "old.csv", index=False)
    result = command(tmp_path, sample(), "--reference", tmp_path / "old.csv", "--limit", limit)
    assert result.exit_code == code
    assert ("is not met" in result.output) == bool(code)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("auc", "write a metric and a bound"), ("acu>0.7", "no metric"), ("psi<0.1", "a reference")],
)
def test_a_limit_that_cannot_be_checked_is_refused(limit, message):
    with pytest.raises(InputError, match=message):
        measure(sample(500), **COLUMNS, limits=limit)


def test_an_undefined_metric_does_not_meet_its_limit():
    panel = measure(sample(500).assign(died=0), **COLUMNS, limits="auc>=0.5")
    assert "it is undefined" in panel.verdict.broken_limits[0]


def test_a_reference_is_a_frame_or_a_panel():
    old, new = sample(seed=1), sample(truth=lambda x: x + 0.5)
    by_frame = measure(new, **COLUMNS, reference=old)
    by_panel = measure(new.died, new.risk, reference=measure(old, **COLUMNS))
    assert by_frame.to_dict() == by_panel.to_dict()
    assert by_frame.change["citl"].lower < 0.5 < by_frame.change["citl"].upper
    assert by_frame.metrics["psi"].value < 0.01
    with pytest.raises(InputError, match=r"^reference: .*'risk'"):
        measure(new, **COLUMNS, reference=old.drop(columns="risk"))


def test_a_numeric_segment_with_many_values_is_cut_into_bands(tmp_path):
    frame = sample().assign(grade=lambda f: f.age // 5)
    panel = measure(frame, **COLUMNS, segment="age")
    for name, part in panel.segments.items():
        lowest, highest = map(int, name.removeprefix("age=").split(" to "))
        assert part.rows == frame.age.between(lowest, highest).sum()
    assert len(panel.segments) == 5
    assert len(measure(frame, **COLUMNS, segment="grade").segments) == 14
    from_file = json.loads(command(tmp_path, frame, "--segment", "age", "--json").stdout)
    assert list(from_file["segments"]) == list(panel.segments)


def test_the_table_of_a_rate_shows_exposure_and_the_interval(tmp_path):
    frame = sample().assign(years=1.0, region=lambda f: np.where(f.age > 50, "east", "west"))
    options = "--kind", "rate", "--exposure", "years", "--segment", "region"
    lines = command(tmp_path, frame, *options).output.splitlines()
    east = frame[frame.region == "east"]
    ratio = measure(east.died, east.risk, kind="rate", exposure=east.years).metrics["oe_ratio"]
    assert any("Exposure" in line and "95% interval" in line for line in lines)
    assert f"{ratio.lower:.2f} to {ratio.upper:.2f}" in next(x for x in lines if "east" in x)


def test_constant_scores_do_not_pass_and_are_not_like_varied_ones():
    varied = sample()
    constant = varied.assign(risk=varied.died.mean())
    assert measure(constant, **COLUMNS).verdict.status == "inconclusive"
    for one, other in ((constant, varied), (varied, constant)):
        panel = measure(one, **COLUMNS, reference=other)
        assert panel.metrics["psi"].value > 1
        assert "Neither calibration nor" not in panel.verdict.text
