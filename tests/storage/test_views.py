"""The SQL views, and the figures at each threshold as stored metrics."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import proportion_confint

from prefect_calibration import Monitor, Store, measure
from prefect_calibration.core.windows import Window
from prefect_calibration.errors import InputError
from tests.site import shift, stream, week
from tests.storage.test_frozen import folder  # noqa: F401
from tests.storage.test_migration import old  # noqa: F401


def select(store, query):
    with store.database.connector.connect() as connection:
        found = connection.exec_driver_sql(query).mappings().all()
    return [dict(row) for row in found]


@pytest.mark.long
def test_the_views_hold_the_present_results_once(any_site):
    data = stream(7, 900, truth=shift(-1.2, 4))
    data.loc[::200, "site"] = "tiny"
    any_site.load(data[:-5])
    any_site.set(segments=["site"], reference={"from": week(0), "before": week(3)})
    any_site.run()
    any_site.load(data)
    any_site.set(reference={"from": week(0), "before": week(4)})
    any_site.run()
    store = any_site.store
    rows = select(store, "SELECT * FROM calibration_results")
    found = {(str(row["window_start"]), row["segment"]): row for row in rows}
    assert len(rows) == len(found) == len(store.history()) == 28
    for result in store.history():
        row = found[str(result.verdict.window.start), result.segment]
        slope = result.panel.metrics["slope"]
        figures = [row[key] for key in ("row_count", "slope", "slope_lower", "slope_upper")]
        assert (row["status"], row["rmse"]) == (result.verdict.status, None)
        if result.segment == "site=tiny":
            assert [*figures, row["events"], row["mean_prediction"]] == [None] * 6
        else:
            assert figures == [result.panel.rows, slope.value, slope.lower, slope.upper]
            assert float(row["psi"]) == pytest.approx(result.metrics["psi"].value, abs=1e-9)
    incidents = select(store, "SELECT id, summary FROM calibration_open_incidents")
    expected = {each.id: each.summary for each in store.status().open_incidents}
    assert {row["id"]: row["summary"] for row in incidents} == expected != {}
    assert len(incidents) == len(expected)


def test_an_old_store_gains_the_views_and_the_threshold_metrics(old):  # noqa: F811
    store = Store(old / "mortality.yml")
    last = store.history("all")[-1]
    start = last.verdict.window.start
    where = f"monitor = 'mortality' AND segment = 'all' AND window_start = '{start}'"
    (row,) = select(store, f"SELECT citl, is_corrected FROM calibration_results WHERE {where}")
    assert row == {"citl": last.corrected.metrics["citl"].value, "is_corrected": 1}
    fresh = store.pooled(last.verdict.window).metrics
    for name in store.monitor.family.metric_names(store.monitor.thresholds):
        if "_at_" in name:
            assert vars(last.corrected.metrics[name]) == pytest.approx(vars(fresh[name]), abs=1e-7)
            assert name in last.panel.metrics and name in store.reference()["all"].metrics
    query = f"SELECT value FROM calibration_metrics WHERE {where} AND is_current"
    (row,) = select(store, f"{query} AND metric = 'ppv_at_0.2'")
    assert row["value"] == last.panel.metrics["ppv_at_0.2"].value


def test_threshold_metrics_equal_those_of_the_rows():
    data = stream(1, 3000)
    metrics = measure(data.died, data.risk).metrics
    flagged, died = data.risk >= 0.2, data.died == 1
    for name, hits in {
        "share_flagged": flagged,
        "sensitivity": flagged[died],
        "specificity": ~flagged[~died],
        "ppv": died[flagged],
    }.items():
        found = metrics[f"{name}_at_0.2"]
        bounds = proportion_confint(hits.sum(), len(hits), method="wilson")
        assert [found.value, found.lower, found.upper] == pytest.approx([hits.mean(), *bounds])
    gain, found = pd.Series(np.where(died, 1, -0.25) * flagged), metrics["net_benefit_at_0.2"]
    assert [found.value, found.se] == pytest.approx([gain.mean(), gain.sem(ddof=0)])
    nobody = measure(data.died, data.risk / 10).metrics["ppv_at_0.3"]
    assert (nobody.value, nobody.reason) == (None, "nobody is flagged")


def test_a_limit_bounds_the_alert_burden(site):
    data = stream(6, 900)
    data.loc[4500:, "risk"] = data.risk[4500:] ** 0.9
    site.load(data)
    site.set(drift={"limits": {"share_flagged_at_0.2": {"max": 0.4}}})
    (incident,) = site.run().open_incidents
    assert (incident.indicator, incident.opened) == ("limit:share_flagged_at_0.2", week(5))
    assert incident.details["value"] == pytest.approx((data.risk[4500:] >= 0.2).mean())
    site.set(decision_thresholds=[0.25])
    with pytest.raises(InputError, match=r"share_flagged_at_0\.25"):
        Monitor.from_file(site.config)


def test_a_segment_is_pooled_from_its_own_rows(site):
    data = stream(5, 400)
    site.load(data)
    site.set(segments=["site"])
    site.run()
    span, own = Window(week(2), week(5)), data[800:].query("site == 'north'")
    pooled, exact = site.store.pooled(span, "site=north"), measure(own.died, own.risk)
    assert (pooled.rows, pooled.events) == (len(own), own.died.sum())
    assert pooled.metrics["ppv_at_0.2"] == exact.metrics["ppv_at_0.2"]
    assert pooled.metrics["auc"].value == pytest.approx(exact.metrics["auc"].value, abs=0.002)
    with pytest.raises(InputError, match="site=north"):
        site.store.pooled(span, "site=nort")
