"""Recalibrations with offsets for groups, from the source's rows to the served scores."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from prefect_calibration.errors import InputError
from tests.recalibration.sites import drifting, load
from tests.report.pages import report_of
from tests.site import shift, week

AUTO = {"approval": "auto", "logged": "raw"}
SITES = ["north", "south", "east", "O'west"]


def with_fault(is_faulty, weeks=12, size=1.2):
    """Patients whose true logit rises from the sixth week, in the rows that `is_faulty` marks."""
    frame, drifted = (drifting(weeks, shift(each, 5), 3000) for each in (0, size))
    random = np.random.default_rng(1)
    frame = frame.assign(
        site=random.choice(SITES, len(frame)), age=random.integers(20, 90, len(frame))
    )
    return frame.assign(died=frame.died.where(~is_faulty(frame), drifted.died))


def in_one_site(frame):
    return frame.site == "O'west"


def among_the_old(frame):
    return frame.age > 69


def served_by_sql(site):
    sql = site.command("recalibration", "export", "CONFIG", "--format", "sql").stdout
    with site.engine.connect() as connection:
        return connection.exec_driver_sql(f"SELECT {sql} FROM scores ORDER BY id").scalars().all()


def change(recalibration, **row):
    return logit(recalibration.apply([0.2], {k: [v] for k, v in row.items()})[0]) - logit(0.2)


@pytest.mark.long
def test_a_fault_in_one_site_is_corrected_there_alone(any_site):
    frame = with_fault(in_one_site)
    load(any_site, frame)
    any_site.set(segments=["site"], recalibration={**AUTO, "by": ["site"]})
    live = any_site.run().recalibrations.active
    assert live.method == "offsets"
    assert change(live.map, site="O'west") == pytest.approx(1.2, abs=0.2)
    for other in ("north", "unseen", None):
        assert change(live.map, site=other) == pytest.approx(0, abs=1e-12)
    assert all(each.closed for each in any_site.store.incidents())

    last = frame[in_one_site(frame) & (frame["at"] >= pd.Timestamp(week(11)))]
    judged = any_site.store.history("site=O'west")[-1].judged.metrics["mean_prediction"].value
    assert judged == pytest.approx(live.map.apply(last.risk, last).mean(), abs=1e-6)

    assert served_by_sql(any_site) == pytest.approx(live.map.apply(frame.risk, frame), abs=1e-9)


@pytest.mark.long
def test_a_fault_in_a_range_gets_an_offset_for_that_range(site):
    load(site, with_fault(among_the_old))
    site.set(features=["age", "site"], recalibration={"by": ["age"]})
    ready = site.run().recalibrations.candidate
    assert change(ready.map, age=85) == pytest.approx(1.2, abs=0.25)
    assert change(ready.map, age=120) == change(ready.map, age=85)
    assert [change(ready.map, age=x) for x in (30, None)] == pytest.approx([0, 0], abs=0.1)
    assert "Each offset is added" in site.command("recalibration", "list", "CONFIG").stdout
    assert "Each offset is added" in report_of(site).text
    assert "recalibration.by" not in site.command("status", "CONFIG").stdout


@pytest.mark.long
def test_an_unlisted_column_is_not_used_and_the_advice_says_what_it_would_gain(site):
    load(site, with_fault(among_the_old))
    site.set(features=["age"], segments=["site"], recalibration={"by": ["site"]})
    assert not any(each.map.offsets for each in site.run().recalibrations.records)
    cause = next(each for each in site.store.incidents() if each.segment == "all").evidence.cause
    # Two sevenths of the rows are at fault, so one intercept gets about that share of the gain.
    assert cause.ungrouped_gain == pytest.approx(0.35, abs=0.12)
    assert "list age in recalibration.by" in " ".join(site.store.status().assessment.advice)


@pytest.mark.long
def test_a_change_for_everyone_gets_no_offsets(site):
    load(site, with_fault(lambda frame: frame.age > 0))
    site.set(features=["age"], segments=["site"], recalibration={"by": ["site", "age"]})
    assert site.run().recalibrations.candidate.method == "intercept"


@pytest.mark.long
def test_a_column_can_be_listed_after_the_incident_has_opened(site):
    load(site, with_fault(in_one_site))
    site.set(segments=["site"])
    assert not site.run(as_of=week(10)).recalibrations.records
    site.set(recalibration={"by": ["site"]})
    assert site.run().recalibrations.candidate.map.columns == ["site"]


@pytest.mark.long
def test_served_scores_with_offsets_are_judged_and_corrected_again(site):
    frame = with_fault(in_one_site, 16)
    load(site, frame)
    site.set(segments=["site"], recalibration={**AUTO, "logged": "corrected", "by": ["site"]})
    first = site.run(as_of=week(9)).recalibrations.active
    is_later = frame["at"] >= pd.Timestamp(week(9))
    worse = with_fault(in_one_site, 16, 2.2)
    frame["died"] = frame.died.where(frame["at"] < pd.Timestamp(week(11)), worse.died)
    frame.loc[is_later, "risk"] = first.map.apply(frame.risk[is_later], frame[is_later])
    load(site, frame)
    second = site.run(as_of=week(15)).recalibrations.active
    assert second.parent == first.number
    assert change(second.map, site="O'west") == pytest.approx(2.2, abs=0.3)
    assert change(second.map, site="north") == pytest.approx(0, abs=0.1)


@pytest.mark.long
def test_a_cause_is_found_while_offsets_are_live(site):
    frame, later = with_fault(in_one_site, 16), with_fault(among_the_old, 16, 1.5)
    is_new_fault = (frame["at"] >= pd.Timestamp(week(12))) & ~in_one_site(frame)
    load(site, frame.assign(died=frame.died.where(~is_new_fault, later.died)))
    site.set(segments=["site"], features=["age"], recalibration={**AUTO, "by": ["site"]})
    site.run()
    newest = max((x for x in site.store.incidents() if x.segment == "all"), key=lambda x: x.opened)
    assert (newest.opened >= week(12), newest.evidence.cause.column) == (True, "age")


@pytest.mark.long
def test_censored_rows_get_the_same_offset(site):
    frame, random = with_fault(in_one_site), np.random.default_rng(2)
    event, exit_ = random.uniform(0, 72, len(frame)), random.exponential(300, len(frame))
    hours = np.minimum(np.where(frame.died, event, 100), exit_)
    frame["died"] &= event < exit_
    load(site, frame.assign(last=frame["at"] + pd.to_timedelta(hours, unit="h").round("s")))
    follow_up = {"time": "last", "followed_until": "last", "within": "3 days", "delay": "3 days"}
    site.set(segments=["site"], outcomes=follow_up, recalibration={"by": ["site"]})
    ready = site.run().recalibrations.candidate
    assert change(ready.map, site="O'west") == pytest.approx(1.2, abs=0.25)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["rate", "regression"])
def test_amounts_get_offsets_on_their_own_scale(site, kind):
    frame, random = with_fault(in_one_site), np.random.default_rng(3)
    is_off = in_one_site(frame) & (frame["at"] >= pd.Timestamp(week(5)))
    risk = 1 + 5 * frame.risk
    mean = risk * np.where(is_off, 1.5, 1) if kind == "rate" else risk + is_off
    load(site, frame.assign(risk=risk, died=random.poisson(mean)))
    site.set(kind=kind, segments=["site"], recalibration={**AUTO, "by": ["site"]})
    corrected = site.run().recalibrations.active.map.apply([2, 2], {"site": ["O'west", "east"]})
    assert corrected[0] == pytest.approx(3, abs=0.12)
    assert corrected[1] == pytest.approx(2, abs=1e-12)


@pytest.mark.long
def test_a_column_that_is_in_use_cannot_be_unlisted(site):
    load(site, with_fault(in_one_site, 10))
    site.set(segments=["site"], recalibration={**AUTO, "by": ["site"]})
    site.run()
    site.set(recalibration={"by": None})
    with pytest.raises(InputError, match="has offsets by 'site'"):
        site.run()


def test_a_column_must_be_a_segment_or_a_feature(site):
    site.set(segments=["site"], recalibration={"by": ["sight"]})
    with pytest.raises(InputError, match="list 'sight' under segments or features"):
        site.run()


@pytest.mark.long
@pytest.mark.parametrize("faulty", [SITES[:2], SITES[1:3], SITES[:3]])
def test_an_unseen_site_is_left_alone_if_some_sites_are_right(site, faulty):
    load(site, with_fault(lambda frame: frame.site.isin(faulty)))
    site.set(segments=["site"], recalibration={"by": ["site"]})
    ready = site.run().recalibrations.candidate
    assert sorted(each.value for each in ready.map.offsets) == sorted(faulty)
    assert change(ready.map, site="unseen") == pytest.approx(0, abs=1e-12)


def test_one_site_is_raised_while_the_others_keep_their_margin(site):
    frame, random = with_fault(in_one_site), np.random.default_rng(4)
    is_off = in_one_site(frame) & (frame["at"] >= pd.Timestamp(week(5)))
    died = random.binomial(1, expit(logit(frame.risk) - 0.5 + 1.3 * is_off))
    load(site, frame.assign(died=died))
    site.set(segments=["site"], drift={"direction": "understated"}, recalibration={"by": ["site"]})
    ready = site.run().recalibrations.candidate
    assert change(ready.map, site="O'west") == pytest.approx(0.8, abs=0.2)
    assert change(ready.map, site="north") == pytest.approx(0, abs=1e-12)


@pytest.mark.long
def test_a_fraction_stays_a_fraction_with_offsets(site):
    frame, random = with_fault(in_one_site), np.random.default_rng(5)
    risk = random.beta(2, 3, len(frame))
    is_off = in_one_site(frame) & (frame["at"] >= pd.Timestamp(week(5)))
    died = (risk + 0.25 * is_off + random.normal(0, 0.05, len(frame))).clip(0, 1)
    load(site, frame.assign(risk=risk, died=died))
    site.set(kind="regression", segments=["site"], recalibration={"by": ["site"]})
    ready = site.run().recalibrations.candidate
    assert ready.map.apply([0.4, 0.95], {"site": ["O'west"] * 2}) == pytest.approx([0.65, 1], 0.03)


@pytest.mark.long
def test_serving_offsets_is_not_taken_for_a_shift(site):
    frame = with_fault(in_one_site, 13)
    load(site, frame)
    site.set(segments=["site"], until=None, outcomes={"delay": "7 days"})
    site.set(recalibration={**AUTO, "logged": "corrected", "by": ["site"]})
    live = site.run(as_of=week(11)).recalibrations.active
    is_later = frame["at"] >= pd.Timestamp(week(11))
    site.write(
        "scores", frame.assign(risk=frame.risk.mask(is_later, live.map.apply(frame.risk, frame)))
    )
    site.run(as_of=week(12))
    assert "shift" not in [each.kind for each in site.store.incidents()]


@pytest.mark.long
def test_the_sql_knows_every_spelling_in_the_source(any_site):
    frame = with_fault(in_one_site, 9)
    spellings = np.take(["Évry", "ÉVRY", "Évry\t", "évry\xa0"], frame.id % 4)
    load(any_site, frame := frame.assign(site=frame.site.mask(in_one_site(frame), spellings)))
    any_site.set(segments=["site"], recalibration={**AUTO, "by": ["site"]})
    live = any_site.run().recalibrations.active
    assert len(live.map.offsets) == 1
    assert served_by_sql(any_site) == pytest.approx(live.map.apply(frame.risk, frame), abs=1e-9)
