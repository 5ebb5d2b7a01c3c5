"""`Store`, and the commands that print from it."""

import csv
import io
import json
import subprocess
import sys

import pandas as pd
import pytest

from prefect_calibration import Store, measure
from prefect_calibration.core.windows import DAY, Window
from tests.site import REFERENCE_WEEKS, stream, week


def test_history_has_raw_and_corrected_side_by_side(eventful_site):
    rows = json.loads(
        eventful_site.command("history", "CONFIG", "--segment", "all", "--json").stdout
    )
    assert (rows[0]["recalibration"], rows[0]["corrected"]) == (None, None)
    raw, corrected = (
        each["metrics"]["citl"]["value"] for each in (rows[-1], rows[-1]["corrected"])
    )
    assert rows[-1]["recalibration"] == 1
    assert raw < -0.5 < corrected
    assert f"{corrected:.2f} ({raw:.2f})" in eventful_site.command("history", "CONFIG").stdout


def test_csv_holds_what_json_does(eventful_site):
    rows = json.loads(eventful_site.command("history", "CONFIG", "--json").stdout)
    table = csv.DictReader(io.StringIO(eventful_site.command("history", "CONFIG", "--csv").stdout))
    for line, row in zip(table, rows, strict=True):
        assert (line["segment"], line["status"]) == (row["segment"], row["status"])
        corrected = row["corrected"] and row["corrected"]["metrics"]["citl"]["value"]
        figures = {"citl_lower": row["metrics"]["citl"]["lower"], "corrected_citl": corrected}
        assert {key: float(line[key]) if line[key] else None for key in figures} == figures


def test_no_csv_cell_is_a_formula_however_a_spreadsheet_splits_it(site):
    data = stream(1, 60).rename(columns={"site": "=site"})
    data["=site"] = ["a;=1+1", 'b;"@x', "c\t+1", "d\n-2+3"] * 15
    site.load(data)
    site.set(segments=["=site"])
    site.run()
    text = site.command("history", "CONFIG", "--csv").stdout
    segments = [row["segment"] for row in csv.DictReader(io.StringIO(text))]
    assert len(segments) == 5
    for segment in segments:
        cells = segment.replace("\t", ";").replace("\n", ";").split(";")
        assert not any(cell.lstrip('" ').startswith(tuple("=+-@")) for cell in cells)


def test_status_and_incidents(eventful_site):
    status = json.loads(eventful_site.command("status", "CONFIG", "--json").stdout)
    assert status["window_start"] == str(week(13))
    assert (status["recalibration"]["active"]["version"], status["waiting_alerts"]) == (1, [])
    assert "Recalibration 1 (a new intercept" in eventful_site.command("status", "CONFIG").stdout
    found = json.loads(eventful_site.command("incidents", "CONFIG", "--json").stdout)
    kinds = [each["kind"] for each in found if each["segment"] == "all"]
    assert kinds == ["no_data", "drift"]


def test_status_loads_nothing_slow(eventful_site):
    code = f"""
import sys
from prefect_calibration.cli import main
main(["status", {str(eventful_site.config)!r}], standalone_mode=False)
assert not {{"prefect", "matplotlib", "pandas", "alembic", "scipy.stats"}} & set(sys.modules)
"""
    assert b"mortality: " in subprocess.check_output([sys.executable, "-c", code])


def test_the_change_is_that_of_the_served_scores(eventful_site):
    store = eventful_site.store
    last, reference = store.history("all")[-1], store.reference()["all"]
    now, then = (panel.metrics["citl"].value for panel in (last.corrected, reference))
    assert last.change["citl"].value == pytest.approx(now - then)


def test_the_active_map_on_a_day(eventful_site):
    store = eventful_site.store
    assert store.active_map(on=week(5)).apply(0.2) == 0.2
    assert store.active_map().apply(0.2) == pytest.approx(0.1, abs=0.025)


def test_an_empty_store_answers_everything(site):
    assert json.loads(site.command("status", "CONFIG", "--json").stdout)["status"] is None
    assert site.command("history", "CONFIG", "--csv").stdout.count("\n") == 1
    store = site.store
    assert store.recalibrations().active_map().apply(0.2) == 0.2
    assert store.pooled(Window(week(0), week(1))).rows == 0


def test_pooling_and_statuses_agree_with_the_rows_after_a_correction(any_site):
    data = stream(5, 300)
    any_site.load(data[:-5])
    any_site.set(segments=["site"])
    any_site.run()
    any_site.load(data)
    any_site.run()
    store = any_site.store
    assert {
        (segment, each.window, each.status, each.rows)
        for segment, statuses in store.status_history().items()
        for each in statuses
    } == {(r.segment, r.verdict.window, r.verdict.status, r.panel.rows) for r in store.history()}
    pooled, exact = (
        store.pooled(Window(week(3), week(5))),
        measure(data.died[900:], data.risk[900:]),
    )
    assert (pooled.rows, pooled.events) == (600, exact.events)
    assert pooled.metrics["slope"].value == pytest.approx(exact.metrics["slope"].value, abs=0.005)


def test_history_and_validate_sum_up_the_rows_that_were_left_out(site):
    data = stream(6)
    data.loc[::200, "risk"] = None
    site.load(data)
    site.run()
    lines = site.command("history", "CONFIG").stdout.splitlines()
    said = ["In 6 windows (--json has each): Left out: 12 with no score."]
    assert [line for line in lines if "Left out" in line] == said
    assert f"{week(5)}: Left out: 2 with no score." in site.command("status", "CONFIG").stdout
    expected = f"Left out: {2 * REFERENCE_WEEKS} with no score."
    assert expected in site.command("validate", "CONFIG").stdout


def test_days_may_be_text_or_times_and_a_span_a_pair(eventful_site):
    store, span = eventful_site.store, Window(week(5), week(8))
    for form in (str, pd.Timestamp):
        pair = form(span.start), form(span.end)
        assert store.pooled(pair).rows == store.pooled(span).rows > 0
        assert store.features(pair) == store.features(span) != []
        assert [store.active_map(form(week(n))).version for n in (1, 14)] == [None, 1]
        assert Store(store.monitor, as_of=form(week(8))).history()[-1].verdict.window.end == week(8)
    assert (
        store.pooled((week(5) + DAY, week(6) + DAY)).rows == store.pooled((week(6), week(7))).rows
    )
    with pytest.raises(ValueError, match=r"on: '1\.3\.2025' is not a date"):
        store.active_map("1.3.2025")
    with pytest.raises(ValueError, match="span: give two days"):
        store.pooled("2025")
