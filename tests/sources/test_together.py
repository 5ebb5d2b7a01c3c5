"""Settings that each deepen the query, all at once."""

import numpy as np
import pytest

from tests.engines import cases
from tests.site import START, week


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
