"""A long history is read a few windows at a time."""

import pytest

from prefect_calibration.errors import InputError
from prefect_calibration.results import store
from tests.site import stream


def test_the_stream_is_the_history(site, monkeypatch):
    frame = stream(7)
    frame.loc[frame.index >= 2000, "site"] = "east"
    site.load(frame)
    site.set(segments=["site"])
    site.run()
    monkeypatch.setattr(store, "_RESULTS_AT_ONCE", 8)
    for segment in (None, "all", "site=east"):
        assert list(site.store.stream(segment)) == site.store.history(segment) != []
    with pytest.raises(InputError, match="site=east"):
        next(site.store.stream("site=easy"))
