"""Dates in files, as spreadsheets and statistical packages write them."""

import pandas as pd
import pytest

from prefect_calibration.errors import InputError
from tests.site import stream
from tests.sources.reading import cells, read
from tests.sources.test_file_sources import save

CLEAN = stream(2, 60)
EXPECTED = sorted(zip(CLEAN["at"].dt.date, CLEAN.risk, CLEAN.died, strict=True))


def written(site, times, name="scores.csv"):
    save(CLEAN.assign(at=times), site.folder / name)
    site.set(source=name, predictions={"table": None}, outcomes={"table": None})
    return site


@pytest.mark.long
@pytest.mark.parametrize(
    "form",
    [
        *("%d.%m.%Y", "%d %b %Y", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%-d.%-m.%Y"),
        *("%d-%b-%Y", "%B %d, %Y", "%d%^b%Y:%H:%M:%S", "%Y/%m/%d", "%d-%m-%Y %H:%M:%S.%f"),
    ],
)
def test_a_column_that_can_mean_only_one_thing_is_read(site, form):
    assert cells(read(written(site, [each.strftime(form) for each in CLEAN["at"]]))) == EXPECTED


def test_parquet_and_a_mixture_with_iso_dates_are_read(site):
    times = CLEAN["at"].dt.strftime("%d.%m.%Y").where(CLEAN.id % 2 == 0, CLEAN["at"].astype(str))
    assert cells(read(written(site, times, "scores.parquet"))) == EXPECTED


def test_a_swappable_day_and_month_need_a_format(site):
    early = CLEAN["at"].clip(upper=pd.Timestamp("2024-01-12"))
    written(site, early.dt.strftime("%d/%m/%Y"))
    with pytest.raises(
        InputError, match=r"line \d+: at is .* predictions.time_format to '%d/%m/%Y'"
    ):
        read(site)
    site.set(predictions={"time_format": "%d/%m/%Y"})
    assert [day for day, *_ in cells(read(site))] == sorted(early.dt.date)


def test_both_orders_in_one_column_are_refused(site):
    times = ["13.01.2024", "01.14.2024", *["02.01.2024"] * (len(CLEAN) - 2)]
    with pytest.raises(InputError, match=r"line 3: .* another order"):
        read(written(site, times))


def test_a_year_of_two_digits_is_read_only_with_a_format(site):
    written(site, CLEAN["at"].dt.strftime("%d.%m.%y"))
    with pytest.raises(InputError, match="unreadable"):
        read(site)
    site.set(predictions={"time_format": "%d.%m.%y"})
    assert cells(read(site)) == EXPECTED


def test_a_format_for_a_database_is_refused(site):
    site.load(CLEAN)
    site.set(predictions={"time_format": "%d.%m.%Y"})
    with pytest.raises(InputError, match="time_format applies only"):
        read(site)
