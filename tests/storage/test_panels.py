"""A panel comes back from the store as it was measured, though less of it is kept."""

import json
import pickle
import zlib

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.core.serialization import to_plain
from tests.site import stream
from tests.storage.test_frozen import assert_holds


def test_tables_that_were_not_stored_are_those_of_the_rows(site):
    frame = stream(1)
    frame["site"] = np.where(frame.index % 40 == 0, "small", "large")
    site.load(frame)
    site.set(segments=["site"])
    site.run()
    blobs = site.stored("tallies").set_index("segment").panel
    is_kept = {name: "tables" in json.loads(zlib.decompress(blob)) for name, blob in blobs.items()}
    assert is_kept == {"all": True, "site=large": True, "site=small": False}
    for name, rows in frame.groupby("site"):
        (result,) = site.store.history(f"site={name}")
        wanted = measure(rows.died, rows.risk).to_dict()
        del wanted["verdict"]
        assert list(result.panel.metrics) == list(wanted["metrics"])
        assert_holds(result.panel.to_dict(), wanted)
        assert pickle.loads(pickle.dumps(result)) == result
        assert repr(result.panel.tables).startswith("{'deciles': {")


def test_a_panel_within_another_record_has_only_its_documented_keys():
    panel = measure([0, 1, 0], [0.2] * 3)
    assert panel.has_one_score
    assert "has_one_score" not in to_plain(panel) | panel.to_dict()


@pytest.mark.parametrize("view", ["metrics", "reference_metrics"])
def test_monitors_that_share_a_store_keep_their_own_metrics(any_site, view):
    any_site.load(stream(6))
    for name, thresholds in (("one", [0.1]), ("other", [0.05, 0.2])):
        any_site.set(name=name, decision_thresholds=thresholds)
        any_site.run()
    found = any_site.stored(view).query("metric.str.startswith('ppv')").groupby("monitor").metric
    assert found.agg(set).to_dict() == {
        "one": {"ppv_at_0.1"},
        "other": {"ppv_at_0.05", "ppv_at_0.2"},
    }


def test_a_reference_that_is_measured_again_leaves_no_estimates_behind(site):
    site.load(stream(6))
    site.run()
    with site.store.database.writing(site.monitor) as stored:
        verdicts = stored.verdicts
        verdicts.save_reference(verdicts.reference(), verdicts.reference_panels())
    named = len(site.stored("metrics")) + len(site.stored("reference_metrics"))
    assert len(site.stored("estimates")) == named > 0
