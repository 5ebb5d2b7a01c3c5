"""`backtest`, `Store.to_frame` and the example notebook."""

import html
import subprocess
import sys
from datetime import date, timedelta
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pandas as pd
import polars as pl
import pytest
from nbclient import NotebookClient

from prefect_calibration import backtest
from prefect_calibration.errors import InputError
from tests.site import START, shift, stream, week

FRAME = stream(7, 400, truth=shift(-1.5, 4))
NAMES = {"time": "at", "prediction": "risk", "outcome": "died"}
SETTINGS = {"reference": {"from": START, "before": week(4)}}


@pytest.fixture(scope="module")
def result():
    return backtest(FRAME, **NAMES, **SETTINGS)


def test_it_finds_what_a_monitor_finds(site, result):
    site.load(FRAME)
    site.run()
    found = result.to_frame()
    pd.testing.assert_frame_equal(found, site.store.to_frame(), rtol=1e-9)
    assert result.status().has_drift
    assert "overstates" in repr(result)
    assert not found.duplicated(["window_start", "segment", "metric"]).any()
    means = found.query("metric == 'mean_outcome'")
    assert list(means.value) == pytest.approx(list(FRAME.groupby(FRAME.index // 400).died.mean()))
    assert list(means.rows) == [400] * 7


def test_an_empty_store_gives_the_same_columns(site, result):
    assert site.store.to_frame().dtypes.equals(result.to_frame().dtypes)


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.from_pandas(FRAME).lazy(),
        lambda: FRAME.set_index("at").assign(died=FRAME.died.astype("boolean").array),
        lambda: FRAME.assign(at=FRAME["at"].dt.to_period("D"), band=pd.cut(FRAME.risk, 3)),
        lambda: FRAME.to_csv("scores.csv") or "scores.csv",
        lambda: FRAME.to_parquet("parts", partition_cols=["site"]) or Path("parts"),
    ],
    ids=["polars", "index", "periods", "csv", "folder"],
)
def test_any_frame_or_path_and_no_file_left(tmp_path, monkeypatch, result, make):
    monkeypatch.chdir(tmp_path)
    data = make()
    before = set(tmp_path.rglob("*"))
    found = backtest(data, **NAMES, **SETTINGS).to_frame()
    pd.testing.assert_frame_equal(found, result.to_frame(), rtol=1e-9)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("days", "windows"), [(1, 6), (4, 7)])
def test_a_last_window_is_judged_unless_it_has_barely_begun(days, windows):
    some = FRAME[FRAME["at"] < pd.Timestamp(week(6)) + pd.Timedelta(days=days)]
    statuses = [each.verdict.status for each in backtest(some, **NAMES, **SETTINGS).history()]
    assert (len(statuses), "bad_data" in statuses) == (windows, False)


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (FRAME, {"prediction": "rsik"}, "^prediction: .*no column 'rsik'. Did you mean 'risk'"),
        (FRAME, {"outcome": "site"}, "2024-01-01: outcome: 400 of 400 .* set outcomes.event"),
        (FRAME, {"delay": "soon"}, "^delay: give a number"),
        (FRAME, {"windw": "day"}, "Did you mean 'window'"),
        (FRAME, {"outcomes": "died"}, "outcomes: .*dictionary"),
        (FRAME[:0], {}, "no rows"),
        (FRAME.assign(at="soon"), {}, "^time: "),
        (FRAME.rename(columns={"id": "risk"}), {}, "several columns are named 'risk'"),
        (FRAME.rename(columns={"id": "Risk"}), {}, "'risk' could be 'Risk' or 'risk_1'"),
        (pl.from_pandas(FRAME).rename({"id": "Risk"}), {}, "'risk' could be 'Risk' or 'risk_1'"),
        ([1, 2], {}, "not list"),
        ("absent.csv", {}, "^data: there is no file"),
    ],
)
def test_bad_input(data, changes, message):
    with pytest.raises(InputError, match=message):
        backtest(data, **NAMES | changes)


@pytest.mark.slow
def test_it_needs_neither_prefect_nor_pyarrow(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    code = (
        "import sys; sys.modules['prefect'] = sys.modules['pyarrow'] = None\n"
        "import pandas, polars; from prefect_calibration import backtest\n"
        "for data in pandas.read_csv('a.csv'), polars.read_csv('a.csv', try_parse_dates=True):\n"
        f"    assert len(backtest(data, **{NAMES}, segments='site').history()) == 21"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.long
def test_the_notebook_runs_in_a_kernel_without_widgets_and_shows_the_report(tmp_path):
    assert find_spec("ipywidgets") is None
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/backtest.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    pages = [each["data"].get("text/html", "") for each in outputs if "data" in each]
    (shown,) = [page for page in pages if page.startswith("<iframe")]
    assert shown.count("<") == 2
    assert "overstates" in html.unescape(shown)
    assert "<svg" in html.unescape(shown)
    assert not list(tmp_path.iterdir())


def test_a_delay_leaves_out_the_windows_that_are_not_mature():
    delay = date.today() - week(5) - timedelta(days=3)
    assert backtest(FRAME, **NAMES, delay=delay).to_frame().window_start.nunique() == 5


def test_rows_in_no_window_are_warned_of():
    frame = FRAME.assign(at=["03/01/2024", *FRAME["at"][1:].astype(str)])
    with pytest.warns(UserWarning, match="^time: 1 time is missing or unreadable"):
        backtest(frame, **NAMES, **SETTINGS)


def test_classes_and_versions_have_columns_of_their_own():
    frame = FRAME.assign(rest=1 - FRAME.risk, died=FRAME.died.map({0: "no", 1: "yes"}))
    names = NAMES | {"prediction": {"yes": "risk", "no": "rest"}}
    found = backtest(frame, **names, **SETTINGS, kind="multiclass").to_frame()
    assert set(found["class"].dropna()) == {"yes", "no"}
    found = backtest(FRAME, **NAMES, **SETTINGS, predictions={"version": "site"}).to_frame()
    assert (set(found.version.dropna()), set(found.segment)) == ({"north", "south"}, {"all"})
