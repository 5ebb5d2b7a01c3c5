import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from prefect_calibration import Recalibration
from prefect_calibration.core.series import printable_text
from prefect_calibration.errors import InputError
from prefect_calibration.sources.export import MAX_SQL_STEPS, as_sql
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.logistic import RecalibrationStep

CUBIC = RecalibrationStep(-0.2, 0.9, 0.11, -0.003, -1.9, 1.2)
STEPS = [
    (RecalibrationStep(-1 / 3),),
    (RecalibrationStep(0.4, 0.05),),
    (RecalibrationStep(1e-7, 40.0),),
    (CUBIC,),
    (CUBIC,) * MAX_SQL_STEPS,
]
SCORES = {
    "probability": [
        0,
        1,
        None,
        1e-15,
        1e-12,
        1e-5,
        0.1,
        0.123456789,
        0.5,
        1 - 1e-9,
        1.0000001,
        -1e-7,
    ],
    "percent": [0, 100, None, 0.001, 12.3, 50, 99.99, 100.00001],
    "logit": [0, 1, None, -300, -28, -2.5, 27, 300],
    "amount": [0, 1, None, -12.5, 1234.56789],
}


def source(site, scores, holds, scale="probability", column="risk"):
    frame = pd.DataFrame({"id": range(len(scores)), "at": pd.Timestamp("2024-01-01"), "died": 0})
    site.write(
        "scores", frame.assign(**{column: pd.Series(scores, dtype=object)}), **{column: holds}
    )
    is_amount = scale == "amount"
    site.set(
        kind="regression" if is_amount else "binary",
        predictions={"value": column, "scale": None if is_amount else scale},
        outcomes={"table": None},
    )
    return Source(site.monitor)


def in_database(site, expression):
    """Through the bare driver, as when the expression is pasted into a query."""
    with site.engine.connect() as connection:
        cursor = connection.connection.cursor()
        cursor.execute(f"SELECT {expression} FROM scores ORDER BY id")
        return np.array([value for (value,) in cursor.fetchall()], dtype=float)


def test_sql_python_and_json_agree_on_every_scale(any_site):
    for scale, scores in SCORES.items():
        table = source(any_site, scores, sa.Double, scale)
        for steps in STEPS[:3] if scale == "amount" else STEPS:
            python = Recalibration(steps, scale, 1)
            expected = python.apply(scores)
            assert np.isnan(expected).sum() == 1
            found = in_database(any_site, as_sql(python, table))
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)
            np.testing.assert_equal(
                Recalibration.from_json(python.to_json()).apply(scores), expected
            )


def test_the_column_is_read_as_the_monitor_reads_it(any_site):
    python = Recalibration((CUBIC,), "percent", 1)
    for holds, scores, meant in [
        (sa.Float(24), [0.1, 12.3, None], [0.1, 12.3, None]),
        (sa.Numeric(6, 3), [0.125, 100, 0], [0.125, 100, 0]),
        (sa.Integer, [0, 7, 100, 101, -1], [0, 7, 100, None, None]),
        (sa.Text, ["12.3", " 7", "1e-2", "n/a", "", None], [12.3, 7, 0.01, None, None, None]),
    ]:
        found = in_database(any_site, as_sql(python, source(any_site, scores, holds, "percent")))
        np.testing.assert_allclose(found, python.apply(meant), rtol=0, atol=1e-9)


def test_an_awkward_column_name_is_quoted(any_site):
    python = Recalibration((CUBIC,), version=1)
    table = source(any_site, [0.2], sa.Double, column='Risk % "of" `x`')
    assert in_database(any_site, as_sql(python, table)) == pytest.approx(python.apply([0.2]))


def test_too_long_a_chain_is_refused(site):
    chain = Recalibration((CUBIC,) * (MAX_SQL_STEPS + 1), version=9)
    with pytest.raises(InputError, match="Export it as JSON"):
        as_sql(chain, source(site, [0.2], sa.Double))


@pytest.mark.parametrize("label", ["v2\nfinal", "v2\n", "v\t2", "v" * 300, "v\\n2"])
def test_a_version_with_an_awkward_label_is_corrected(db, label):
    frame = pd.DataFrame({"id": [1, 2], "at": pd.Timestamp("2024-01-01"), "died": 0, "risk": 0.5})
    db.write("scores", frame.assign(model=["v1", label]))
    db.set(predictions={"version": "model"}, outcomes={"table": None})
    halved = Recalibration((RecalibrationStep(-np.log(3)),))
    sql = as_sql(halved, Source(db.monitor), printable_text(label))
    with db.engine.connect() as connection:
        found = connection.exec_driver_sql(f"SELECT {sql} FROM scores ORDER BY id").scalars().all()
    assert found == pytest.approx([0.5, 0.25])
