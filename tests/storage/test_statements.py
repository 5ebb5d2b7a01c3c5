import sqlalchemy as sa

from prefect_calibration.engine.job import Job
from tests.site import stream


def test_another_store_compiles_nothing_again_and_shows_its_own_rows(site):
    for name, rows in (("first", 400), ("second", 500)):
        site.load(stream(5, rows))
        site.set(name=name, store=f"sqlite:///{site.folder}/{name}.db")
        assert site.run().latest[0].panel.rows == rows
    found = []

    def note(connection, cursor, statement, parameters, context, many):
        found.append(context.cache_hit.name)

    with Job(site.monitor) as job:
        sa.event.listen(job.database.connector.engine, "after_cursor_execute", note)
        assert job.store.status().latest[0].panel.rows == 500
    assert "CACHE_HIT" in found
    assert "CACHE_MISS" not in found
