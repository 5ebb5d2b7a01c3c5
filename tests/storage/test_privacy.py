"""The store holds no identifier and no credential."""

import zlib

from prefect_calibration.storage.tables import metadata
from tests.site import stream


def test_no_identifier_or_password_is_stored(site):
    frame = stream(5)
    frame["id"] = frame.id.map("MRN{:05}".format)
    frame["died"] = frame.died.map({0: "alive", 1: "died"})
    frame.loc[1600:, "died"] = frame.id
    site.load(frame.assign(name=frame.id))
    query = "SELECT * FROM scores WHERE 's3cret' <> ''"
    site.set(predictions={"table": None, "query": query}, outcomes={"event": "died"})
    site.set(segments=["site"], features=["name", "site"])
    site.run()
    assert site.statuses()[-1] == "bad_data"
    with site.store.database.connector.connect() as connection:
        rows = [row for t in metadata.sorted_tables for row in connection.execute(t.select())]
    text = " ".join(str(zlib.decompress(v) if isinstance(v, bytes) else v) for r in rows for v in r)
    assert "site=north" in text
    for secret in ("mrn0", "s3cret", "://"):
        assert secret not in text.lower()
