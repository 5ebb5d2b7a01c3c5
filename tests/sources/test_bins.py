"""Bins, and sums by bin, against pandas."""

from datetime import timedelta

import numpy as np
import pandas as pd

from prefect_calibration.core.series import OVERALL, Series
from prefect_calibration.core.window_data import (
    ABOVE_BIN,
    BELOW_BIN,
    FIRST_BIN,
    MISSING_BIN,
    OTHER_BIN,
)
from prefect_calibration.core.windows import Window
from prefect_calibration.sources.bins import choose_bins, count_bins
from prefect_calibration.sources.source import Source
from tests.site import START, stream, week

FEATURES = ["lab", "ward", "smokes", "blank"]


def patients():
    frame, random = stream(2, 400), np.random.default_rng(1)
    later = frame.id > 400
    frame["lab"] = pd.Series(random.lognormal(0, 0.4, 800)).where(frame.id % 9 > 0)
    frame.loc[later & (frame.id % 4 == 0), "lab"] *= 88.4
    frame.loc[later & (frame.id % 4 == 1), "lab"] *= -1
    frame["ward"] = random.choice(["ICU", "icu", "it's 50%", " ", None], 800)
    frame.loc[:8, "ward"] = "Jane Doe"
    frame["smokes"] = (frame.id % 25 > 0).astype(int)
    frame["blank"] = np.where(later, 1.5, np.nan)
    frame.loc[frame.id % 3 == 0, "died"] = None
    return frame


def bin_of(bins, values):
    if bins.levels is not None:
        text = values.str.strip().replace("", None)
        places = {level: place for place, level in enumerate(bins.levels, FIRST_BIN)}
        return np.where(text.isna(), MISSING_BIN, text.map(places).fillna(OTHER_BIN)).astype(int)
    if not bins.edges:
        return np.where(values.isna(), MISSING_BIN, OTHER_BIN)
    outside = [values.isna(), values < bins.edges[0], values > bins.edges[-1]]
    inside = FIRST_BIN + np.searchsorted(bins.edges[1:], values)
    return np.select(outside, [MISSING_BIN, BELOW_BIN, ABOVE_BIN], inside)


def cut(site, frame, **settings):
    site.load(frame)
    site.set(features=FEATURES, segments=["site", "smokes"], **settings)
    source = Source(site.monitor)
    rows = source.row_query
    with source.connect() as connection:
        return source, choose_bins(connection, rows, Window(START, week(1)), FEATURES)


def test_bins_are_deciles_and_shared_levels(db):
    frame = patients()
    _, bins = cut(db, frame)
    lab = frame.lab[:400].dropna()
    shares = np.bincount(bin_of(bins["lab"], lab), minlength=len(bins["lab"])) / len(lab)
    assert len(shares[FIRST_BIN:]) == 10
    assert np.abs(shares[FIRST_BIN:] - 0.1).max() < 0.04
    assert not set(bins["lab"].edges) & set(lab)
    assert bins["ward"].levels == ("ICU", "icu", "it's 50%")
    assert [bins["smokes"].label(place) for place in (FIRST_BIN, FIRST_BIN + 1)] == ["0", "1"]
    assert bins["blank"].edges == ()


def test_a_category_needs_ten_people_and_not_ten_rows(db):
    frame = patients().assign(patient=lambda frame: frame.id.where(frame.ward != "icu", 0))
    _, bins = cut(db, frame, predictions={"person": "patient"})
    assert bins["ward"].levels == ("ICU", "it's 50%")


def test_counts_by_day_segment_and_bin_include_rows_without_outcomes(db):
    frame = patients()
    source, bins = cut(db, frame)
    days = [START + timedelta(days=i) for i in range(15)]
    with source.connect() as connection:
        counts = count_bins(connection, source.row_query, bins, list(map(Window, days, days[1:])))
    parts = {
        OVERALL: frame,
        **{Series.of(c, str(v)): rows for c in ("site", "smokes") for v, rows in frame.groupby(c)},
    }
    assert counts.keys() == parts.keys()
    for series, rows in parts.items():
        for name, own in bins.items():
            expected = np.zeros((14, len(own)))
            day = (rows["at"] - pd.Timestamp(START)).dt.days
            np.add.at(expected, (day, bin_of(own, rows[name])), 1)
            assert (counts[series][name] == expected).all()
