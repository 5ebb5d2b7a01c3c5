import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.assessment import privacy
from prefect_calibration.core.evidence import CalibrationEvidence
from prefect_calibration.stats.features import Contrast


def samples():
    random = np.random.default_rng(0)
    for rows in [*range(10, 130, 7), 400, 3000]:
        risk = random.beta(1, random.choice([1, 5, 30]), rows).round(random.choice([1, 6]))
        yield measure(random.random(rows) < risk, risk)


def has_no_small(counts):
    counts = np.asarray(counts)
    return not ((counts > 0) & (counts < 10)).any()


@pytest.mark.parametrize("panel", list(samples()), ids=lambda panel: str(panel.rows))
def test_no_table_has_a_small_group_and_none_loses_a_row(panel):
    if not has_no_small([panel.events, panel.rows - panel.events]):
        assert not any(privacy.safe_table(panel, name) for name in panel.tables)
        assert {estimate.value for estimate in privacy.safe_metrics(panel).values()} == {None}
        assert privacy.safe_trend_metric(panel, "mean_outcome").value is None
        return
    cuts = privacy.safe_table(panel, "thresholds").get("true_positives", [])
    assert has_no_small(np.diff(sorted([0, *cuts, panel.events])))
    for name in {"deciles", "equal_events", "adjusted"} & panel.tables.keys():
        groups = privacy.safe_table(panel, name)
        assert groups["rows"].min() >= 10
        assert has_no_small([groups["events"], groups["rows"] - groups["events"]])
        assert (groups["rows"].sum(), groups["events"].sum()) == (panel.rows, panel.events)
    deciles = privacy.safe_table(panel, "deciles")
    assert deciles["observed"] == pytest.approx(deciles["events"] / deciles["rows"])
    assert (deciles["lower"] <= deciles["observed"] + 1e-9).all()
    assert (deciles["observed"] <= deciles["upper"] + 1e-9).all()
    for name in ("ranking", "thresholds", "decision_curve"):
        flagged = privacy.safe_table(panel, name).get("flagged", [])
        assert has_no_small(np.diff(sorted([0, *flagged, panel.rows])))
    for outcome, total in (("events", panel.events), ("non_events", panel.rows - panel.events)):
        found = privacy.safe_score_histogram(panel, outcome)
        assert (found is None) == (total < 10)
        assert found is None or (has_no_small(found[1]) and found[1].sum() == total)


def test_large_groups_are_left_as_they_are():
    risk = np.linspace(0.1, 0.9, 3000)
    panel = measure(np.random.default_rng(0).random(3000) < risk, risk)
    shown = privacy.safe_table(panel, "deciles")
    assert all(shown[key] == pytest.approx(was) for key, was in panel.tables["deciles"].items())


def test_a_finding_does_not_give_a_few_events_away():
    said = ["The model predicts 10% where 1% occur."]
    assert privacy.safe_sentences(said, CalibrationEvidence(rows=300, observed=0.01), 300) == [
        privacy.suppression_notice()
    ]
    assert privacy.safe_sentences(said, CalibrationEvidence(rows=3000, observed=0.01), 300) == said


def test_nine_people_show_nothing():
    panel = measure([0, 1] * 4 + [1], np.linspace(0.1, 0.9, 9))
    assert not any(privacy.safe_table(panel, name) for name in panel.tables)
    assert {estimate.value for estimate in privacy.safe_metrics(panel).values()} == {None}


@pytest.mark.parametrize(("rows", "squares"), [(600, 11), (20_000, 22)])
def test_a_density_grows_its_squares_before_it_loses_many_rows(rows, squares):
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    edges, shown = privacy.safe_density(measure(x + 0.6 * noise, x, kind="regression"))
    assert shown.shape == (len(edges) - 1,) * 2 == (squares,) * 2
    assert has_no_small(shown)
    assert shown.sum() > 0.8 * rows


@pytest.mark.parametrize(
    ("level", "top", "rows", "is_shown"),
    [
        ("a", 0.1, 100, True),
        ("a", 0.09, 100, False),
        ("a", 0.95, 100, False),
        (None, 0.03, 100, False),
        (None, 71.5, 9, False),
        (None, 0.0312, 100, True),
    ],
)
def test_features(level, top, rows, is_shown):
    assert (
        bool(privacy.safe_contrasts([Contrast("x", level, top, 0.5, rows, 900, 1.0)])) == is_shown
    )
