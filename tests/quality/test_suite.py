"""The user's own Great Expectations suite, run inside the source."""

import json
from unittest.mock import patch

import great_expectations as gx
import pandas as pd
import pytest

from prefect_calibration.core.windows import Window
from prefect_calibration.engine import checks
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.quality.suite import quiet_context
from prefect_calibration.sources.source import Source
from tests.site import stream, week
from tests.sources.reading import HANGS, assert_reads_as, query

PLAUSIBLE_AGE = ("column_values_to_be_between", {"column": "Age (%)", "max_value": 120})


def patients(weeks=2, rows=50):
    return stream(weeks, rows).assign(**{"Age (%)": 60})


def expect(site, *expectations):
    listed = [
        {"type": kind if kind.startswith("unexpected") else f"expect_{kind}", "kwargs": settings}
        for kind, settings in expectations
    ]
    (site.folder / "suite.json").write_text(json.dumps({"name": "ours", "expectations": listed}))
    site.set(quality={"suite": "suite.json"})


def failures(site):
    windows = [Window(week(i), week(i + 1)) for i in range(2)]
    source = Source(site.monitor)
    return list(checks.run_suite(source, checks.load_suite(site.monitor), windows).values())


def test_each_window_is_checked_and_no_value_comes_back(db):
    frame = patients()
    frame.loc[[60, 61], ["Age (%)", "site"]] = 987, "Lovelace"
    db.load(frame)
    db.write("results", pd.concat([frame, frame]).query("id != 70")[["id", "died"]])
    query(db, "SELECT * FROM scores WHERE site NOT LIKE 'x%' AND site <> ':a';")
    sites = {"column": "site", "value_set": ["north", "south"], "result_format": "COMPLETE"}
    expect(
        db,
        PLAUSIBLE_AGE,
        ("column_values_to_be_in_set", sites),
        ("column_values_to_match_regex", {"column": "site", "regex": "th$", "mostly": 0.9}),
        ("column_max_to_be_between", {"column": "Age (%)", "max_value": 120}),
        ("column_values_to_not_be_null", {"column": "died"}),
        ("column_values_to_be_unique", {"column": "id"}),
        ("table_row_count_to_equal", {"value": 50}),
        (
            "unexpected_rows_expectation",
            {"unexpected_rows_query": "SELECT * FROM {batch} WHERE site LIKE 'L%'"},
        ),
    )
    assert failures(db) == [
        [],
        [
            "quality.suite: expect_column_max_to_be_between on Age (%) failed.",
            "quality.suite: expect_column_values_to_be_between on Age (%) failed for 2 of 50 rows.",
            "quality.suite: expect_column_values_to_be_in_set on site failed for 2 of 50 rows.",
            "quality.suite: expect_column_values_to_not_be_null on died failed for 1 of 50 rows.",
            "quality.suite: unexpected_rows_expectation failed.",
        ],
    ]


def test_a_suite_as_great_expectations_saves_it_and_a_clash_of_names(site):
    frame = patients()
    site.load(frame)
    site.write("results", pd.DataFrame({"id": frame.id, "risk": frame.died}))
    site.set(outcomes={"value": "risk"}, quality={"suite": "saved.json"})
    expectations = [
        gx.expectations.ExpectColumnValuesToBeInSet(column=name, value_set=[0, 1])
        for name in ("risk", "outcome_risk")
    ]
    with quiet_context():
        saved = gx.ExpectationSuite("ours", expectations).to_json_dict()
    (site.folder / "saved.json").write_text(json.dumps(saved), encoding="utf-8-sig")
    reason = "quality.suite: expect_column_values_to_be_in_set on risk failed for 50 of 50 rows."
    assert failures(site) == [[reason]] * 2


def test_a_suite_cannot_write(db):
    db.load(patients())
    count = ("table_row_count_to_equal", {"value": 50})
    delete = "DELETE FROM results WHERE id IN (SELECT id FROM {batch}) RETURNING id"
    expect(db, count, ("unexpected_rows_expectation", {"unexpected_rows_query": delete}))
    with pytest.raises(InputError, match=r"quality\.suite"):
        failures(db)
    assert_reads_as(db, patients())


@pytest.mark.slow
def test_a_suite_runs_under_the_timeout(db):
    db.load(patients())
    db.set(reads={"timeout": "2 seconds"})
    hangs = f"SELECT * FROM {{batch}} WHERE id > ({HANGS})"
    expect(db, ("unexpected_rows_expectation", {"unexpected_rows_query": hangs}))
    with pytest.raises(CalibrationError, match=r"quality\.suite: .*reads\.timeout"):
        failures(db)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_an_error_shows_no_row_value(db, caplog):
    db.load(patients().assign(site="Lovelace"))
    cast = "SELECT * FROM {batch} WHERE CAST(site AS int) > 0"
    expect(db, ("unexpected_rows_expectation", {"unexpected_rows_query": cast}))
    with pytest.raises(InputError, match="22P02") as error:
        failures(db)
    assert "Lovelace" not in f"{error.value} {caplog.text}"


@pytest.mark.parametrize(
    ("expectation", "message"),
    [
        (("column_values_to_be_null", {"column": "sight"}), "'sight'.*Did you mean 'site'"),
        (("miracles", {}), "expect_miracles cannot be used"),
        (("column_values_to_be_between", {"colum": "id"}), "cannot be used.*colum"),
        (("column_values_to_be_of_type", {"column": "id", "type_": "INT"}), "cannot run"),
    ],
)
def test_an_expectation_that_cannot_run_is_named(site, expectation, message):
    site.load(patients())
    expect(site, expectation)
    with pytest.raises(InputError, match=f"quality.suite: .*{message}"):
        failures(site)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("name: ours", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        (" " * 2_000_000, "larger than 1 MB"),
        ('{"expectations": []}', "needs a list"),
        ('{"expectations": [{"expectation_type": "old", "kwargs": {}}]}', "1.x"),
    ],
    ids=["missing", "yaml", "nested", "large", "empty", "old"],
)
def test_a_file_that_is_no_suite(site, text, message):
    site.set(quality={"suite": "suite.json"})
    if text:
        (site.folder / "suite.json").write_text(text)
    with pytest.raises(InputError, match=f"quality.suite: .*{message}"):
        checks.load_suite(site.monitor)


@pytest.mark.long
def test_only_new_changed_and_failing_windows_are_run_again(site):
    def run(**options):
        with patch.object(checks, "run_suite", wraps=checks.run_suite) as spy:
            site.run(**options)
        return [(w.start - week(0)).days // 7 for c in spy.call_args_list for w in c.args[2]]

    frame = patients(7, 300)
    frame.loc[[1300, 1600], "Age (%)"] = 987
    site.load(frame)
    expect(site, PLAUSIBLE_AGE)
    assert run(as_of=week(6)) == [0, 1, 2, 3, 4, 5]
    assert site.statuses()[4:] == ["bad_data"] * 2
    assert "1 of 300 rows" in " ".join(site.store.history()[-1].verdict.reasons)
    site.sql('UPDATE scores SET "Age (%)" = 60')
    site.sql("UPDATE results SET died = 1 - died WHERE id = 1000")
    assert run() == [3, 4, 5, 6]
    assert site.statuses()[4:] == ["inconclusive", "inconclusive", "ok"]
    with patch.dict("sys.modules", {"prefect_calibration.quality.suite": None}):
        assert run() == []

    # The purged weeks would fail the edited suite, and take the reference with them.
    site.sql("DELETE FROM scores WHERE id <= 700")
    site.sql("UPDATE scores SET site = NULL WHERE id = 2000")
    count = ("table_row_count_to_equal", {"value": 300})
    expect(site, count, ("column_values_to_not_be_null", {"column": "site"}))
    assert run() == list(range(7))
    assert site.statuses() == ["reference"] * 4 + ["inconclusive", "inconclusive", "bad_data"]
