"""People who are scored again and again, and people who are treated."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from benchmarks.coverage import ward
from prefect_calibration import backtest
from prefect_calibration.core.series import OVERALL
from prefect_calibration.stats.logistic import logit
from prefect_calibration.stats.sampling import RepeatEffects
from tests.site import stream, week
from tests.sources.reading import read


def one_table(site, frame, **predictions):
    site.write("scores", frame)
    site.set(predictions={"id": None, **predictions}, outcomes={"table": None, "delay": "1 day"})


@pytest.mark.parametrize("whose", [{"person": "patient"}, {"id": "patient", "repeats": "all"}])
def test_errors_are_those_of_a_cluster_robust_fit(any_site, whose):
    frame = ward(1, 600, np.random.default_rng(0))
    frame = frame[frame["at"] < str(week(1))]
    one_table(any_site, frame, **whose)
    (reading,) = read(any_site, 1)
    metrics = any_site.monitor.family.panel(reading.tallies[OVERALL], ()).metrics
    x, by_patient = logit(frame.risk.to_numpy()), {"groups": frame.patient}
    for name, design, offset in (("citl", x * 0 + 1, x), ("slope", sm.add_constant(x), None)):
        model = sm.GLM(frame.died, design, sm.families.Binomial(), offset=offset)
        robust = model.fit(cov_type="cluster", cov_kwds=by_patient).bse.iloc[-1]
        assert robust > 1.4 * model.fit().bse.iloc[-1]
        assert metrics[name].se == pytest.approx(robust, rel=0.15)


def test_monthly_scores_of_a_yearly_risk_count_each_event_twelve_times(any_site):
    months = pd.date_range("2023-01-01", periods=4, freq="MS")
    frame = pd.DataFrame([(n, at, 0.1, 0) for n in range(20) for at in months])
    one_table(any_site, frame.set_axis(["account", "at", "risk", "died"], axis=1), person="account")
    any_site.set(window="month", reference=None, outcomes={"delay": "12 months"})
    first, *_, last = read(any_site, start=date(2023, 1, 1), before=date(2023, 5, 1))
    (alone,) = read(any_site, start=date(2023, 4, 1), before=date(2023, 5, 1))
    assert RepeatEffects.of(first.tallies[OVERALL]) == RepeatEffects()
    for reading in (last, alone):
        found = RepeatEffects.of(reading.tallies[OVERALL])
        assert found == pytest.approx(RepeatEffects(lasting_repeats=366 / 31 - 1, gap=31), abs=1e-3)


def test_a_persons_passed_over_scores_are_no_repeats(any_site):
    frame = ward(1, 50, np.random.default_rng(0))
    one_table(any_site, frame, id="patient", repeats="first", person="patient")
    assert RepeatEffects.of(read(any_site, 1)[0].tallies[OVERALL]) == RepeatEffects()


@pytest.mark.long
@pytest.mark.parametrize("repeats", ["last", "highest"])
def test_scores_that_are_chosen_by_the_outcome_open_nothing(site, repeats):
    frame = ward(10, 600, np.random.default_rng(0))
    # Scores that rise by a hair make the last one the highest.
    frame["risk"] += 1e-6 * frame.groupby("patient").cumcount()
    one_table(site, frame, id="patient", repeats=repeats)
    site.set(until=week(10))
    assert "with hindsight" in site.command("validate", "CONFIG").output
    status = site.run()
    found = status.latest[0].verdict
    assert found.details["observed"] > 2 * found.details["predicted"]
    assert "with hindsight" in " ".join(found.reasons)
    assert (site.store.incidents(), status.recalibrations.records) == ([], [])
    site.command("recalibration", "propose", "CONFIG")
    assert "with hindsight" in site.store.recalibrations().note


@pytest.mark.parametrize(
    ("yes", "no"), [(1, 0), (True, False), ("Yes", " no"), ("statin", ""), ("2024-01-02", None)]
)
def test_the_treated_are_counted_however_they_are_marked(any_site, yes, no):
    frame = stream(1, 100)
    is_treated = frame.risk > 0.3
    any_site.load(frame.assign(care=[yes if each else no for each in is_treated]))
    any_site.set(predictions={"treated": "care"})
    (reading,) = read(any_site, 1)
    assert (reading.row_counts.treated, reading.row_counts.predictions) == (is_treated.sum(), 100)
    assert reading.tallies[OVERALL].total.sum() == frame.died[~is_treated].sum()


def test_the_untreated_are_judged(site):
    frame = stream(10, 2000)
    frame["care"] = (frame["at"] >= str(week(5))) & (frame.risk >= 0.12)
    frame["died"] = frame.died.mask(frame.care & (frame.id % 2 == 0), 0)
    site.load(frame)
    site.set(predictions={"treated": "care"}, segments=["site"])
    site.run()
    assert site.store.incidents() == []
    last = frame[(frame["at"] >= str(week(9))) & frame.care]
    counts = {each.segment: each.to_dict()["treated"] for each in site.store.status().latest}
    assert counts == {"all": len(last), **last.groupby("site=" + last.site).size()}


def test_people_are_never_segments(site):
    site.set(predictions={"person": "patient"}, segments=["patient"])
    assert "never stored" in site.command("status", "CONFIG").output


@pytest.mark.long
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_gaps_are_the_same_in_every_unit_of_time(tmp_path, zone):
    frame, errors = ward(1, 300, np.random.default_rng(0)), []
    for unit in ("us", "ms", "ns"):
        path = tmp_path / f"{unit}.parquet"
        frame.assign(at=frame["at"].dt.as_unit(unit).dt.tz_localize(zone)).to_parquet(path)
        columns = {"time": "at", "prediction": "risk", "outcome": "died"}
        result = backtest(path, **columns, predictions={"person": "patient"})
        errors.append(result.history()[0].panel.metrics["citl"].se)
    assert errors == [errors[0]] * 3
