"""Inputs that `measure` must read rightly, or refuse by naming the true cause."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from prefect_calibration import Recalibration, measure
from prefect_calibration.assessment.sample import judge_sample
from prefect_calibration.cli import main
from prefect_calibration.errors import InputError
from prefect_calibration.text.calibration import EXPOSURE_NOTE
from tests.site import stream
from tests.stats.samples import binary_sample


def classes(count, rows=2000, seed=0):
    """Calibrated risks, and the index of each row's class."""
    random = np.random.default_rng(seed)
    risks = random.dirichlet(np.full(count, 3.0), rows)
    return risks, (risks.cumsum(axis=1) < random.random((rows, 1))).sum(axis=1)


def command(tmp_path, frame, name, *words):
    path = tmp_path / name
    {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](
        path, index=False
    )
    return CliRunner().invoke(main, ["measure", str(path), *words])


@pytest.mark.parametrize(
    ("labels", "absent", "is_clear"),
    [
        ([str(n) for n in range(12)], None, False),
        ([str(n) for n in range(8, 12)], None, False),
        ([str(n) for n in range(4)], None, True),
        (range(12), None, True),
        (range(1, 5), None, True),
        (range(1, 5), 4, False),
        (range(4), 2, True),
        (["low", "mid", "high"], None, True),
        (["low", "mid", "high"], "mid", False),
    ],
)
def test_predict_proba_gives_scikit_learns_loss_or_a_question(labels, absent, is_clear):
    x, index = classes(len(labels))
    y = np.array(list(labels))[index]
    model = LogisticRegression().fit(x, y)
    x, y = x[y != absent], y[y != absent]
    risks = model.predict_proba(x)
    if not is_clear:
        with pytest.raises(InputError, match="Say which is which"):
            measure(y, risks, kind="multiclass")
    given = risks if is_clear else dict(zip(model.classes_, risks.T, strict=True))
    found = measure(y, given, kind="multiclass").metrics["log_loss"].value
    assert found == pytest.approx(log_loss(y, risks, labels=model.classes_))


def test_a_binary_recalibration_refuses_both_columns_of_predict_proba():
    halved = Recalibration.from_json('{"version": 1, "scale": "probability", "steps": [{}]}')
    with pytest.raises(InputError, match=r"pass \[:, 1\]"):
        halved.apply([[0.9, 0.1], [0.6, 0.4]])
    assert halved.apply([[0.2, 0.1], [0.6, 0.3]]).shape == (2, 2)
    assert halved.apply([0.9, 0.1]).shape == (2,)


def test_a_duration_in_parquet_is_refused(tmp_path):
    outcome, risk = binary_sample(0, 300)
    days = np.random.default_rng(0).integers(1, 3000, 300)
    frame = pd.DataFrame({"prediction": risk, "outcome": outcome, "days": days})
    frame["followed"] = pd.to_timedelta(days, unit="D")
    words = tmp_path, frame, "a.parquet", "--horizon", "1825", "--follow-up"
    assert "A duration in a Parquet file" in command(*words, "followed").stderr
    assert command(*words, "days").exit_code == 0


def test_the_notebook_shows_segments_challengers_and_classes():
    frame = stream(2)
    html = measure(
        frame.died, frame.risk, segment=frame.site, challenger={"rival": frame.risk / 2}
    )._repr_html_()
    assert "site=north" in html and "rival" in html
    risks, index = classes(3)
    named = dict(zip(["low", "mid", "top"], risks.T, strict=True))
    assert "mid" in measure(np.array([*named])[index], named, kind="multiclass")._repr_html_()


@pytest.mark.long
@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize("labels", [["low", "mid", "high"], [1, 2, 3]])
def test_the_predicted_class_is_not_taken_for_a_class(tmp_path, name, labels):
    risks, index = classes(3, 300)
    frame = pd.DataFrame(risks, columns=[f".pred_{label}" for label in labels])
    frame.insert(0, ".pred_class", np.array(labels)[risks.argmax(axis=1)])
    frame["outcome"] = np.array(labels)[index]
    result = command(tmp_path, frame, name, "--kind", "multiclass", "--prediction", ".pred_*")
    assert result.stdout.startswith("Rows: 300.\n")
    panel = measure(frame.outcome, frame.drop(columns="outcome"), kind="multiclass")
    assert list(panel.classes) == list(map(str, labels))


def test_twenty_risks_rounded_to_percents_are_all_judged():
    risks, index = classes(20)
    assert np.abs(risks.round(2).sum(axis=1) - 1).max() > 0.03
    assert measure(index, risks.round(2), kind="multiclass").rows == 2000
    with pytest.raises(InputError, match="sum to 1"):
        measure(index, 0.8 * risks, kind="multiclass")


def test_a_few_zeros_are_named_as_the_cause_of_a_classs_slope():
    risks, index = classes(3, 10_000)
    risks[np.flatnonzero(index == 1)[:8]] = 0.5, 0, 0.5
    panel = measure(index, risks, kind="multiclass")
    (reason,) = judge_sample(panel)[1]
    assert "because of 8 rows with a risk of exactly 0" in reason and "extreme" not in reason
    assert panel.classes["1"].unclipped_slope.value == pytest.approx(1, abs=0.08)


def policies(rows=8000):
    random, frame = np.random.default_rng(0), stream(8, rows // 8)
    frame["rate"] = np.exp(random.normal(-1.6, 0.5, rows))
    frame["years"] = random.uniform(0.05, 1, rows)
    return frame.assign(died=random.poisson(frame.rate * frame.years))


def test_predictions_that_include_the_exposure_are_named():
    frame = policies()

    def notes(scores):
        return measure(frame.died, scores, kind="rate", exposure=frame.years).notes

    assert EXPOSURE_NOTE in notes(frame.rate * frame.years)
    assert EXPOSURE_NOTE not in notes(frame.rate)
    assert EXPOSURE_NOTE not in notes(frame.rate * frame.years.mean())


@pytest.mark.long
def test_a_monitor_names_them_too_and_does_not_recalibrate(site):
    frame = policies(16_000)
    site.load(frame.assign(risk=frame.rate * frame.years))
    site.set(kind="rate", predictions={"exposure": "years"})
    assert EXPOSURE_NOTE in " ".join(site.command("validate", "CONFIG").stdout.split())
    site.run()
    assert EXPOSURE_NOTE in site.store.status().assessment.reasons
    assert site.store.recalibrations().records == []


@pytest.mark.parametrize("only_events", [False, True])
def test_no_event_is_advised_only_if_nothing_but_events_is_recorded(site, only_events):
    frame = stream(6)
    is_missing = frame.died == 0 if only_events else frame.risk > frame.risk.quantile(0.6)
    site.load(frame.assign(died=frame.died.mask(is_missing)))
    error = " ".join(site.command("run", "CONFIG").stderr.split())
    assert ("missing: no_event" in error, "rejected" in error) == (only_events, not only_events)
