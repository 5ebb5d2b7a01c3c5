"""Every query compiles for SQL Server and Oracle. No such server runs them here."""

import re
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
from sqlalchemy.dialects import mssql, oracle

from prefect_calibration.core.readings import Profile, Reading
from prefect_calibration.core.series import EVERYONE
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.dialects import dialect_for
from prefect_calibration.sources import survey
from prefect_calibration.sources.extent import find_extent
from prefect_calibration.sources.features import with_features
from prefect_calibration.sources.layout import Layout, SourceTable
from prefect_calibration.sources.rows import Rows
from prefect_calibration.sources.tally_query import tally_query
from tests.site import week

SCORES = {"id": "integer", "at": "aware", "risk": "decimal", "site": "text", "ward": "integer"}
RESULTS = {"id": "text", "died": "text", "noted": "date"}
SETTINGS = {
    "plain": {},
    "regression": {"kind": "regression", "segments": ["site"]},
    "everything": {
        "predictions": {"repeats": "highest", "scale": "logit"},
        "outcomes": {"time": "noted", "within": "1 day", "delay": "1 day", "event": "died"},
        "segments": ["site", "ward"],
        "features": ["site", "ward"],
    },
    "events": {"outcomes": {"value": None, "missing": "no_event", "time": "noted"}},
}
# What either database would refuse, although SQLAlchemy writes it.
FOREIGN = re.compile(r"\bLIMIT\b|\btrue\b|\bfalse\b|REGEXP|::|epoch|GROUP BY [^)]*CASE")


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("database", [mssql, oracle], ids=["mssql", "oracle"])
def test_queries_compile(site, database, name):
    site.set(**SETTINGS[name])
    monitor, target = site.monitor, database.dialect()
    layout = Layout(
        *(
            SourceTable({column: (column, holds) for column, holds in columns.items()}, table, "ml")
            for table, columns in (("scores", SCORES), ("results", RESULTS))
        )
    )
    rows = Rows(monitor, dialect_for(target.name, monitor.zone), layout)
    windows = [Window(week(i), week(i + 1)) for i in range(2)]
    connection = MagicMock()
    connection.scalar.side_effect = lambda query: 0 if "count(" in str(query) else None
    find_extent(connection, rows)
    small, large = survey.find_sizes(connection, rows, windows)
    large = replace(large, grids=monitor.family.grids(1e6, 0.1, 0.1))
    tallies = {EVERYONE: Tally.of([0.1], [1])}
    with_features(connection, rows, [Reading(w, Profile(usable=1), tallies) for w in windows])
    calls = connection.scalar.call_args_list + connection.execute.call_args_list
    for query in (tally_query(rows, [small, large]), *(call.args[0] for call in calls)):
        text = str(query.compile(dialect=target))
        assert "FROM ml." in text
        assert not FOREIGN.search(text)
