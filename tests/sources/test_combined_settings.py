"""Settings taken together."""

import numpy as np
import pytest

from tests.dialects import cases
from tests.site import START, stream, week


@pytest.mark.long
@pytest.mark.parametrize("repeats", ["first", "all"])
def test_the_deepest_queries_can_be_parsed(db, repeats):
    """SQLite before 3.46 parses only so many levels of subqueries and expressions."""
    scores, results = cases.tables().values()
    results.loc[::700, "label"] = "stray"
    results["label"] = results.label.replace("moved", "home")
    db.write("scores", scores.assign(ward=np.where(scores.age > 50, "old", "young")))
    db.write("results", results)
    db.set(
        predictions={
            "table": None,
            "query": "WITH every AS (SELECT * FROM scores) SELECT * FROM every",
            "repeats": repeats,
            **{"version": "model", "treated": "treated", "person": "person", "weight": "weight"},
        },
        outcomes={**cases.WITHIN, "value": "label", "event": "Died", "delay": "7 days"},
        reference={"from": START, "before": week(3)},
        segments=["site"],
        features=["age", "ward"],
    )
    status = db.run(as_of=week(cases.WEEKS))
    first = db.store.history("all")[0].panel
    assert (first.rows, first.left_out) == (379, {"treated": 20, "bad_outcome": 1})
    assert {each.feature for each in db.store.features(status.reference)} == {"age", "ward"}


def test_a_version_that_few_rows_hold_is_not_named(site):
    site.load(stream(6).assign(model=lambda rows: np.where(rows.id == 2300, "lonely", "v1")))
    site.set(predictions={"version": "model"}, report="report.html")
    shown = [site.command(name, "CONFIG").output for name in ("run", "status", "compare")]
    shown.append((site.folder / "report.html").read_text())
    assert all("v1" in each and "lonely" not in each for each in shown)
