import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from prefect_calibration import measure
from prefect_calibration.cli import main
from prefect_calibration.core.tally import Tally
from prefect_calibration.errors import InputError
from prefect_calibration.stats.regression import fit_poisson
from tests.real_data import real_data
from tests.site import START, stream, week
from tests.sources.reading import reasons

AUTO = {"approval": "auto", "logged": "raw"}


def policies(weeks=12, rows=600, *, rise=1.0, unit=1.0, seed=0):
    """A stream whose `died` holds claims. They rise by a factor from the sixth week."""
    random, frame = np.random.default_rng(seed), stream(weeks, rows, seed=seed)
    frame["risk"] = np.round(np.exp(random.normal(-0.3, 0.5, len(frame))), 5)
    frame["years"] = random.uniform(0.1, 1, len(frame)).round(3)
    factor = np.where(frame.id > 5 * rows, rise, 1)
    frame["died"] = random.poisson(frame.risk * frame.years * factor) * unit
    return frame.assign(risk=frame.risk * unit)


def monitored(site, frame, **settings):
    site.load(frame)
    site.set(kind="rate", predictions={"exposure": "years"}, **settings)
    return site


def assert_as_in_r(panel):
    r = json.loads(real_data("motor_counts.json").read_text())
    names = {"oe_ratio": "ae_ratio", "joint_intercept": "slope_intercept", "citl": "citl"}
    names |= {"slope": "slope", "deviance": "mean_poisson_deviance", "exposure": "total_exposure"}
    for ours, theirs in names.items():
        assert panel["metrics"][ours]["value"] == pytest.approx(r[theirs], abs=1e-6)
        if f"{theirs}_se" in r:
            assert panel["metrics"][ours]["se"] == pytest.approx(r[f"{theirs}_se"], rel=1e-6)
    for ours, theirs in (("rows", "n"), *((x, x) for x in ("exposure", "actual", "expected"))):
        assert panel["tables"]["deciles"][ours] == pytest.approx(r[f"decile_{theirs}"], rel=1e-6)


def test_measure_matches_r():
    words = [str(real_data("motor_counts.csv.gz")), "--kind", "rate", "--exposure", "exposure"]
    assert_as_in_r(json.loads(CliRunner().invoke(main, ["measure", *words, "--json"]).stdout))


def test_sql_matches_r(any_site):
    frame = pd.read_csv(real_data("motor_counts.csv.gz"))
    frame.columns = ["risk", "years", "died"]
    frame = frame.assign(id=frame.index, at=pd.Timestamp(START))
    monitored(any_site, frame, reference=None).run()
    assert_as_in_r(any_site.store.history()[0].to_dict(tables=True))


def test_a_grid_gives_the_same_as_exact_values(site):
    frame = policies(1, 52_000)
    exact = measure(frame.died, frame.risk, kind="rate", exposure=frame.years, exact=True)
    monitored(site, frame, reference=None).run()
    in_memory = measure(frame.died, frame.risk, kind="rate", exposure=frame.years)
    for panel in (in_memory, site.store.history()[0].panel):
        for name, estimate in exact.metrics.items():
            assert panel.metrics[name].value == pytest.approx(estimate.value, abs=1e-4)
            assert (panel.metrics[name].se or 0) == pytest.approx(estimate.se or 0, rel=1e-3)


def test_the_gini_index_has_the_error_that_resampling_shows():
    frame, random = policies(1, 2000), np.random.default_rng(1)

    def gini(rows):
        return measure(rows.died, rows.risk, kind="rate", exposure=rows.years).metrics["gini"]

    again = [
        gini(frame.sample(frac=1, replace=True, random_state=random)).value for _ in range(200)
    ]
    assert gini(frame).se == pytest.approx(np.std(again), rel=0.15)


@pytest.mark.long
def test_a_rise_becomes_a_live_recalibration_that_multiplies(any_site):
    site = monitored(any_site, policies(14, 1500, rise=1.3), recalibration=AUTO, report="r.html")
    assert "A/E" in site.command("run", "CONFIG", "--verbose").stdout
    (incident,) = site.store.incidents()
    assert (incident.kind, incident.indicator) == ("drift", "level")
    assert incident.details["observed"] / incident.details["predicted"] > 1.2
    live = site.store.active_map()
    assert live.apply([0.1, 4]) == pytest.approx([0.13, 5.2], rel=0.05)
    assert site.statuses()[-1] == "inconclusive"
    sql = site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    with site.engine.connect() as connection:
        scores, mapped = np.array(
            connection.exec_driver_sql(f"SELECT risk, {sql} FROM scores").all()
        ).T
    assert mapped == pytest.approx(live.apply(scores), rel=1e-9)
    assert "Actual / expected" in (site.folder / "r.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize("unit", [1e-7, 2500])
def test_the_unit_of_money_changes_no_verdict(site, unit):
    found = []
    for name, each in (("counts", 1.0), ("money", unit)):
        monitored(site, policies(rise=1.3, unit=each), name=name, recalibration=AUTO).run()
        found.append((site.statuses(), site.store.active_map().apply(each) / each))
    assert found[0][0] == found[1][0]
    assert {"inconclusive", "drift"} <= {*found[0][0]}
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-3)


@pytest.mark.parametrize("value", ["cost", None])
def test_a_table_of_claims_alone_is_added_up(any_site, value):
    frame = policies(2, 200)
    site = monitored(any_site, frame, reference=None)
    claims = pd.DataFrame({"id": frame.id.repeat(frame.died.astype(int)), "cost": 7.0})
    site.write("results", claims)
    site.set(outcomes={"missing": "no_event", "value": value})
    site.run()
    found = site.store.history()[0].panel.metrics["mean_outcome"].value
    assert found == pytest.approx(
        (7 if value else 1) * frame.died[:200].sum() / frame.years[:200].sum()
    )


def test_zero_exposures_are_counted_and_left_out_and_impossible_ones_are_bad(any_site):
    frame = policies(2, 400)
    frame.loc[:49, ["years", "died"]] = 0
    frame.loc[[60, 61], "years"] = -1, np.nan
    frame.loc[62, "died"] = -5
    frame.loc[400:439, "years"] = -0.5
    monitored(any_site, frame, reference=None).run()
    first, second = any_site.store.history()
    rows = frame[:400]
    in_memory = measure(rows.died, rows.risk, kind="rate", exposure=rows.years, max_bad_rows=0.01)
    for panel in (first.panel, in_memory):
        assert panel.left_out == {"zero_weight": 50, "bad_exposure": 2, "bad_outcome": 1}
        assert (panel.rows, panel.bad_rows) == (347, 3)
    assert first.panel.metrics["citl"].se == pytest.approx(in_memory.metrics["citl"].se)
    assert (first.verdict.status, second.verdict.status) == ("too_few_events", "bad_data")
    assert "predictions.exposure: 40 of 400" in second.verdict.reasons[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"exposure": [1, -1, 1]}, "exposure: 1 of 3 values are missing, negative"),
        ({"exposure": [1, np.inf, 1]}, "The first is in row 2"),
        ({"exposure": [0, 0, 0], "y_true": [0, 0, 0]}, "No row is left"),
        ({"exposure": [1, 1]}, "and exposure has 2"),
        ({"y_true": [0, -3, 1]}, "Net off refunds"),
        ({"y_pred": [1, -3, 1]}, "set kind: regression"),
        ({"kind": "regression", "exposure": [1, 1, 1]}, "exposure does not apply"),
    ],
)
def test_bad_input_gets_its_cause(given, message):
    with pytest.raises(InputError, match=message):
        measure(**{"y_true": [0, 2, 1], "y_pred": [1, 2, 3], "kind": "rate", **given})


@pytest.mark.parametrize(
    ("outcomes", "predictions"),
    [
        ([0, 0, 0], [1, 2, 3]),
        ([0, 1, 2], [0, 0, 0]),
        ([1, 0, 2], [0, 1, 2]),
        ([0, 0, 5], [1, 2, 3]),
    ],
)
def test_degenerate_samples_give_reasons(outcomes, predictions):
    panel = measure(np.repeat(outcomes, 20), np.repeat(predictions, 20), kind="rate")
    assert panel.metrics["slope"].reason
    json.dumps(panel.to_dict(), allow_nan=False)
    assert "Actual / expected" in panel._repr_html_()


@pytest.mark.parametrize("members", [[0, 1, 1], [1, 1, 0]])
def test_a_groups_offset_is_fitted_without_an_intercept_in_any_order_of_cells(members):
    members, expected = np.array(members, float), np.array([1.0, 2.0, 3.0])
    cells = Tally.of(expected, expected * (1 + members / 2))
    (offset,) = fit_poisson(members[:, None], cells, np.log(expected))
    assert offset == pytest.approx(np.log(1.5))


def test_exposure_is_refused_for_other_kinds(site):
    site.set(predictions={"exposure": "years"})
    with pytest.raises(InputError, match=r"predictions\.exposure does not apply to a binary"):
        site.run()


@pytest.mark.parametrize(("less", "is_suggested"), [(0, True), (-1, False)])
def test_validate_suggests_a_rate_for_values_that_are_mostly_zero(site, less, is_suggested):
    frame = policies(5, 300)
    site.load(frame.assign(died=frame.died - less))
    site.set(kind="regression", reference={"from": START, "before": week(4)})
    assert (
        "kind: rate" in " ".join(site.command("validate", "CONFIG").stdout.split())
    ) == is_suggested


def test_a_few_huge_claims_widen_the_interval_and_leave_the_standard_error():
    frame = policies(1, 3000)
    costs = frame.died * np.random.default_rng(0).pareto(1.5, len(frame))
    plain, heavy = (
        measure(each, frame.risk, kind="rate", exposure=frame.years).metrics["citl"]
        for each in (frame.died, costs)
    )
    assert (plain.upper - plain.value) / plain.se < 2
    assert (heavy.upper - heavy.value) / heavy.se > 2.4


def test_a_claim_without_exposure_is_a_bad_row(any_site):
    frame = policies(1, 400)
    frame.loc[frame.index[frame.died > 0][:40], "years"] = 0
    said = reasons(monitored(any_site, frame), weeks=1)
    assert "exposure: 40 of 400" in said
    assert "0 with an outcome above 0" in said
    with pytest.raises(InputError, match="exposure: 40 of 400"):
        measure(frame.died, frame.risk, kind="rate", exposure=frame.years)


@pytest.mark.parametrize("holds_claims", [True, False])
def test_a_few_bad_rows_may_not_hold_many_of_the_claims(site, holds_claims):
    frame = policies(1, 2000)
    frame.loc[200:, "died"] = 0
    frame.loc[frame.index[(frame.died > 0) == holds_claims][:15], "risk"] = np.nan
    said = reasons(monitored(site, frame), weeks=1)
    assert ("enough of the non-zero outcomes" in said) == holds_claims
    with pytest.raises(InputError, match="enough of") if holds_claims else nullcontext():
        measure(frame.died, frame.risk, kind="rate", exposure=frame.years)
