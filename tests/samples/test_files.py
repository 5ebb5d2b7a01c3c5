"""Files as people and spreadsheets save them: the same values, or the cause named."""

import csv
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow.parquet import write_table

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from prefect_calibration.samples import files as sample
from prefect_calibration.samples.files import read_sample

CLEAN = "prediction,outcome\n0.123,1\n0.5,0\n0.07,\n"
FROM_R = '"ward" "prediction" "outcome"\n"1" "A, east" 0.123 1\n"2" "B" 0.5 0\n"9" "B" 0.07 NA\n'
EXPECTED = measure([1, 0, None], [0.123, 0.5, 0.07])


@pytest.fixture
def read(tmp_path):
    def read(content, name="scores.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sample(tmp_path / name, **options)

    return read


def panel(sample):
    return measure(sample.outcomes, sample.predictions, lines=sample.lines)


def workbook(path, **sheets):
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        ('"A title\nof two lines"\n\n\n' + CLEAN).replace("\n", "\r\n"),
        ("\n\nTitle\n\n" + CLEAN).replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,\n  \n"),
        CLEAN.replace("0.07,", "0.07"),
        CLEAN.replace("0.07,", "0.07,NULL"),
        CLEAN.replace("0.5", "\ufeffprediction,outcome\n0.5"),
        "\ufeff" + CLEAN,
        'Audit; of "prediction, and outcome\n\n' + CLEAN,
        "sep=;\n Prediction ;OUT COME\n12,3 %;1,0\n50%;0,0\n7%;\n",
        'outcome, prediction\nYes, "0,123"\nno , "0,5"\n, "7,0E-2"\n',
        'note,prediction,outcome\n"a,\nb",0.123,TRUE,\nc,.5,FALSE,\nd,7e-2,,\n',
        CLEAN.replace("0.07,", "0.07,NA").replace(",", "   "),
        FROM_R,
        FROM_R.replace(".", ","),
        FROM_R.replace('" ', '"\t').replace("3 ", "3\t").replace("5 ", "5\t").replace("7 ", "7\t"),
        '"prediction","outcome"\n"1",0.123,1\n"2",0.5,0\n"3",0.07,\n',
        '"id","prediction","outcome"\n"1",0.123,1,\n"2",0.5,0,\n"3",0.07,,\n',
        "name,prediction,outcome\nZoë,0.123,1\nRené,0.5,0\nÅsa,0.07,\n".encode("cp1252"),
    ],
)
def test_text_gives_the_clean_result(read, content):
    assert panel(read(content)) == EXPECTED


@pytest.mark.parametrize("score", ["", "NA", "#DIV/0!"])
def test_a_bad_row_is_passed_on_with_its_line(read, score):
    top = f'Audit\nprediction,outcome,note\n0.1,1,"a\nb"\n\n{score},0\n'
    with pytest.raises(InputError, match="on line 6"):
        panel(read(top))
    assert panel(read(top + "0.2,0\n0.3,1\n" * 100)).bad_rows == 1


@pytest.mark.parametrize("seed", range(20))
def test_any_table_that_the_csv_module_writes(read, seed):
    random = np.random.default_rng(seed)
    notes = ["", "a", 'say "b"', "c,d;e|f\tg", "two\nlines", " ", "Zoë"]
    risk, died = random.random(30), random.integers(2, size=30)
    rows = [["Title"], []] * random.integers(3) + [["note", "outcome", "prediction"]]
    for row in zip(random.choice(notes[: 2 + seed % 6], 30), died, risk, strict=True):
        rows += [row, *[[]] * random.integers(2)]
    csv.writer(
        text := io.StringIO(),
        delimiter=random.choice([*",;|\t"]),
        lineterminator=random.choice(["\n", "\r\n"]),
        quoting=seed % 2,
    ).writerows(rows)
    sample = read(text.getvalue(), "it's [a]*.csv")
    assert np.array_equal([sample.predictions, sample.outcomes], [risk, died])


def test_gzip(read):
    packed = gzip.compress(CLEAN.encode())
    assert panel(read(packed, "scores.csv.GZ")) == EXPECTED
    with pytest.raises(InputError, match="cannot be read"):
        read(packed[:-12], "scores.csv.gz")


@pytest.mark.parametrize(
    "outcome",
    [
        pa.array([1, 0, None]),
        pa.array([True, False, None]),
        pa.array(["yes", "no", None]).dictionary_encode(),
    ],
)
def test_parquet(tmp_path, outcome):
    write_table(
        pa.table({"Prediction": [0.123, 0.5, 0.07], "outcome": outcome}), tmp_path / "a.parquet"
    )
    assert panel(read_sample(tmp_path / "a.parquet")) == EXPECTED
    with pytest.raises(InputError, match="no column 'risk'"):
        read_sample(tmp_path / "a.parquet", "risk")


def test_parquet_columns_that_differ_only_in_case_are_not_confused(tmp_path):
    columns = {"Risk": [0.5] * 3, "risk": [0.123, 0.5, 0.07], "outcome": [1, 0, None]}
    write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="'risk' could be 'Risk' or 'risk_1'"):
        read_sample(tmp_path / "a.parquet", "risk")
    assert panel(read_sample(tmp_path / "a.parquet", "risk_1")) == EXPECTED
    assert list(read_sample(tmp_path / "a.parquet", "Risk").predictions) == [0.5] * 3


def test_workbook(tmp_path):
    rows = [["Audit"], [], ["Prediction", "Outcome"], [0.123, True, "note"], [], ["0.5", 0], [0.07]]
    assert panel(read_sample(workbook(tmp_path / "a.xlsx", cover=[["Hi"]], data=rows))) == EXPECTED
    two = workbook(tmp_path / "b.xlsx", old=rows[:4], new=rows)
    with pytest.raises(InputError, match="--sheet"):
        read_sample(two)
    assert panel(read_sample(two, sheet="new")) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1.250,5", "-3"], None, [1250.5, -3]),
        (["$1,250.50", "\u22123"], None, [1250.5, -3]),
        (["1\u202f250,5 €", "1'000"], None, [1250.5, 1000]),
        (["1.250", "2.5"], None, [1.25, 2.5]),
        (["1.250", "1.000.000"], None, [1250, 1e6]),
        (["1.250", "980"], ",", [1250, 980]),
        (["1,250", "980"], ",", [1.25, 980]),
        (["1,250", "980"], ".", [1250, 980]),
    ],
)
def test_quantities(read, cells, decimal, expected):
    content = "prediction;outcome\n" + "".join(f"{cell};{cell}\n" for cell in cells)
    sample = read(content, has_events=False, decimal=decimal)
    assert np.array_equal([sample.predictions, sample.outcomes], [expected, expected])


def test_a_point_beside_decimal_commas_is_not_taken_for_the_decimal_mark(read):
    content = 'prediction,outcome\n"1.310,5",1.250\n"975,25",980\n'
    with pytest.raises(InputError, match=r"line 2: outcome .* 1\.25 or 1250.*--decimal"):
        read(content, has_events=False)
    assert read(content, has_events=False, decimal=",").outcomes.tolist() == [1250, 980]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("0.1,1\n0.2,0\n", "no header"),
        ("prediction,outcome\n", "no rows"),
        ("id;predicton;outcome\n1;0,1;1\n", "Did you mean 'predicton'"),
        ("prediction,outcome,outcome\n0.1,1,0\n", "2 columns are named"),
        ("prediction,outcome\n0,1,1\n", "line 2 has 3 fields"),
        ("prediction outcome\n1 0.1 1\n", "line 2 has 3 fields.*row.names = FALSE"),
        ('"id","prediction","outcome"\n"1","0.1","1","0"\n', "line 2 has 4 fields"),
        (FROM_R.replace('"B" 0.5', " 0.5"), "line 3 has 3 fields.*Write it as NA"),
        (FROM_R.replace('"B"', "2024-01-01 10:00"), "line 3 has 5 fields.*date and time"),
        (FROM_R.replace("prediction", "predicted"), "Did you mean 'predicted'"),
        ("Audit of prediction and outcome\npredicton,outcome\n", "Did you mean 'predicton'"),
        ("prediction;outcome\n0,1;1\n0.2;0\n", "line 3"),
        ("prediction;outcome\n12%;1\n0,2;0\n", "line 3.*percent sign"),
        ("prediction;outcome\n1.250;1\n", "1.25 or 1250.*--decimal"),
        ('prediction,outcome\n"1,250",1\n', "1250 or 1.25.*--decimal"),
        ('prediction,outcome,note\n0.1,1,"open\n0.2,0,b\n', "line 2.*quotation"),
        ("id,prediction,outcome\n1,0.1,1\n2,0.2,0\nTotal,0.3,1\n", "line 4 is a summary"),
        ('prediction,outcome,note\r\n0.1,1,5" "\n0.2,0,"open\n0.3,0,b\n', "line 3.*quotation"),
        ('prediction,outcome,a,b\n0.1,1,5" pipe,"open\n0.3,0,a,b\n', "line 2.*quot"),
        ("prediction,outcome\r\n0.1,1\n\n0,2,0\n", "line 4 has 3 fields"),
        ("prediction,outcome\n0.1,1\n0.2,0,,,,,x\n", "line 3.*more fields"),
        ("prediction,outcome\n0.1,décès\n".encode("cp1252"), "line 2.*not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        pytest.param("x" * 2_000_000, "a line has", id="endless line"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"scores\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.gz"])
def test_a_file_that_is_not_what_its_name_says(read, name):
    with pytest.raises(InputError, match="read"):
        read(CLEAN, name)


def test_too_many_rows(read, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="over 2 rows"):
        read(CLEAN)


def test_the_command_reads_a_workbook(tmp_path):
    """DuckDB's progress bar is off in such a process, which then takes another path."""
    rows = [["prediction", "outcome"], [0.2, 0], [0.4, 1], [0.7, 1]]
    command = [sys.executable, "-m", "prefect_calibration", "measure", "--json"]
    printed = subprocess.check_output([*command, workbook(tmp_path / "a.xlsx", data=rows)])
    assert json.loads(printed)["rows"] == 3
