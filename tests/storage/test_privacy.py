"""The store holds no identifier and no credential."""

from tests.site import stream, week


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
    text = site.stored_text()
    assert "site=north" in text
    for secret in ("mrn0", "s3cret", "://"):
        assert secret not in text.lower()


def test_a_version_is_named_only_once_ten_rows_share_it(any_site):
    site, frame = any_site, stream(7)
    frame["model"] = "v1"
    # Stray text in two windows and on an event of the latest days, and a version that trickles in.
    frame.loc[[5, 1700, frame.index[frame.died == 1][-1]], "model"] = "MRN00017"
    frame.loc[range(1601, 2800, 100), "model"] = "v2"
    site.load(frame)
    site.set(predictions={"version": "model"}, segments=["site"], features=["site"], until=None)
    site.set(outcomes={"delay": "7 days"})
    site.run(as_of=week(7))
    assert "mrn0" not in site.stored_text().lower()
    rows = (
        site.stored("tallies").query("segment.str.endswith('/ all')").groupby("segment").row_count
    )
    assert rows.sum().to_dict() == {"(rare) / all": 2, "v1 / all": 2390, "v2 / all": 8}
    assert len(site.stored("days")) > 7
