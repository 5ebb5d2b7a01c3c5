"""What sets the top tenth apart, against pandas."""

import numpy as np
import pandas as pd
import pytest

from prefect_calibration.core.windows import Window
from prefect_calibration.sources import survey
from prefect_calibration.stats.features import top_decile_contrasts
from tests.site import stream, week
from tests.sources.reading import read


def patients(weeks):
    frame, random = stream(weeks, 300), np.random.default_rng(1)
    frame["risk"] = frame.risk.round(2)
    frame["age"] = (50 + 60 * frame.risk + random.normal(0, 9, len(frame))).where(frame.id % 9 > 0)
    is_intensive = random.random(len(frame)) < frame.risk
    frame["ward"] = pd.Series(np.where(is_intensive, "ICU", "general")).where(frame.id % 7 > 0)
    frame.loc[frame.id % 20 == 0, "died"] = None
    frame.loc[:30, "ward"] = "closed"
    return frame


def assert_equal_pandas(found, frame):
    frame = frame.dropna(subset="died")
    cut = frame.groupby((frame.id - 1) // 300).risk.transform(
        lambda risk: risk.nlargest(-(-len(risk) // 10)).min()
    )
    is_top, ward = frame.risk >= cut, frame.ward.fillna("(missing)")
    columns = {("ward", level): (ward == level, 0) for level in set(ward)}
    expected = {}
    for key, (column, ddof) in {("age", None): (frame.age, 1), **columns}.items():
        top, rest = column[is_top], column[~is_top]
        spread = np.sqrt((top.var(ddof=ddof) + rest.var(ddof=ddof)) / 2)
        expected[key] = [top.mean(), rest.mean(), top.count(), (top.mean() - rest.mean()) / spread]
    ranked = sorted(expected, key=lambda key: -abs(expected[key][-1]))
    assert [(c.feature, c.level) for c in found] == ranked
    for c in found:
        assert [c.top, c.rest, c.top_rows, c.difference] == pytest.approx(
            expected[c.feature, c.level]
        )


def test_each_window_and_both_together(db):
    frame = patients(2)
    db.load(frame)
    db.set(features=["age", "ward"])
    sums = [reading.features for reading in read(db)]
    assert_equal_pandas(top_decile_contrasts(sums[1:]), frame[300:])
    assert_equal_pandas(top_decile_contrasts(sums), frame)


def test_pooled_over_the_stored_reference(site):
    frame = patients(5)
    site.load(frame)
    site.set(features=["age", "ward"])
    site.run()
    assert_equal_pandas(site.store.features(Window(week(0), week(4))), frame[:1200])


@pytest.mark.long
def test_each_segment_has_its_own_top_tenth(any_site):
    frame = patients(5)
    frame.loc[frame.id % 30 == 1, "site"] = "tiny"
    frame.loc[frame.site == "south", "risk"] /= 2
    any_site.load(frame)
    any_site.set(features=["age", "ward"], segments=["site"], report="report.html")
    any_site.run()
    found = any_site.store.features_by_segment(Window(week(1), week(5)))
    assert found.keys() == {"all", "site=north", "site=south"}
    assert_equal_pandas(found["site=south"], frame[300:].query("site == 'south'"))
    assert "apart, in each segment" in (any_site.folder / "report.html").read_text("utf-8")


def test_features_that_cannot_be_compared_say_why(db):
    frame = stream(1, 300)
    db.load(frame.assign(name=frame.id.map("patient {}".format), dose=2.5, blank=np.nan))
    db.set(features=["name", "dose", "blank"])
    sums = read(db, weeks=1)[0].features
    assert "patient" not in str(sums)
    why = {c.feature: c.reason for c in top_decile_contrasts([sums]) if c.difference is None}
    assert (why["name"], why["dose"]) == ("more than 50 values", "constant within each group")
    assert why["blank"]


@pytest.mark.parametrize("case", ["one row", "one row in the top tenth", "one row by subtraction"])
def test_no_sum_gives_away_one_persons_value(site, case):
    frame = stream(1, 600).assign(age=50.0)
    if case == "one row by subtraction":
        frame.loc[0, "site"] = "isle"
    else:
        is_top = frame.risk.rank(ascending=False) <= 60
        frame.loc[is_top | (case == "one row"), "age"] = None
        frame.loc[frame.risk.idxmax(), "age"] = 87.25
    site.load(frame)
    site.set(features=["age"], segments=["site"])
    features = read(site, 1)[0].features
    counts = [
        [side[0] for each in group["sums"] for side in (each["top"], each["rest"])]
        for group in (features, *features.get("segments", {}).values())
    ]
    assert all(count == 0 or count >= 10 for group in counts for count in group)
    assert not 0 < sum(counts[0]) - sum(map(sum, counts[1:])) < 10
    assert bool(counts[0]) == (case == "one row by subtraction")


@pytest.mark.parametrize("exact_limit", [survey.EXACT_LIMIT, 100], ids=["exact", "on a grid"])
def test_a_segments_top_tenth_spans_its_spellings(any_site, monkeypatch, exact_limit):
    monkeypatch.setattr(survey, "EXACT_LIMIT", exact_limit)
    frame = stream(2, 900).assign(age=lambda rows: rows.id % 70 + rows.risk)
    spelt = frame.site.mask(frame.id % 3 == 0, frame.site.str.upper()).mask(frame.id % 5 == 0)
    any_site.load(frame.assign(site=spelt.mask(frame.id % 10 == 0, "")))
    any_site.set(segments=["site"], features=["age"])
    for number, data in enumerate(read(any_site)):
        rows = frame[number * 900 :][:900]
        for name, segment in rows.groupby(rows.site.mask(rows.id % 5 == 0, "(missing)")):
            top = segment.nlargest(-(-len(segment) // 10), "risk", keep="all").age
            (sums,) = data.features["segments"][f"site={name}"]["sums"]
            assert sums["top"] == pytest.approx([len(top), top.sum(), top @ top])
            assert sums["rest"][0] == len(segment) - len(top)


def top_sizes(site, segment):
    (sums,) = read(site)[0].features["segments"][segment]["sums"]
    return sums["top"][0], sums["rest"][0]


def test_a_segment_within_a_few_cells_of_the_grid_still_has_a_tenth_on_top(site):
    frame = stream(1, 60_000).assign(age=lambda rows: rows.id % 70)
    is_narrow = frame.id % 10 == 0
    frame.loc[is_narrow, "site"] = "narrow"
    frame.loc[is_narrow, "risk"] = np.linspace(0.050, 0.052, 6000)
    site.load(frame)
    site.set(segments=["site"], features=["age"])
    assert top_sizes(site, "site=narrow") == (600, 5400)


def test_a_segment_whose_name_is_not_utf8_has_a_top_tenth(site):
    frame = stream(1, 1000).assign(age=lambda rows: rows.id % 70, risk=np.linspace(0.1, 0.5, 1000))
    site.load(frame)
    site.sql("UPDATE scores SET site = CAST(x'5afc72696368' AS TEXT) WHERE id % 2 = 0")
    site.set(segments=["site"], features=["age"])
    assert top_sizes(site, r"site=Z\xfcrich") == (50, 450)


def test_a_segments_top_tenth_is_of_table_rows_if_each_has_a_count(site):
    frame = stream(1, 1000).assign(age=lambda rows: rows.id % 70, risk=np.linspace(0.1, 0.5, 1000))
    site.load(frame.assign(site="north", cases=np.where(frame.id < 500, 9, 1)))
    site.settings["predictions"]["count"] = "cases"
    site.set(segments=["site"], features=["age"])
    assert top_sizes(site, "site=north") == (100, 900)
