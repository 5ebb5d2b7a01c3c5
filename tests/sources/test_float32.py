"""A value that passes through single precision is still the same value."""

import numpy as np
import pytest

from tests.detectors.recent_days import between, load, patients, replay


@pytest.mark.long
@pytest.mark.parametrize("single_from", [0, -70, -200])
@pytest.mark.parametrize("doses", [[0.1, 0.2, 0.3], [0.7], [0.7, 12.1, 250.3]])
def test_a_feature_opens_no_shift_and_a_segment_keeps_its_name(site, doses, single_from):
    frame = patients(16, 700)
    dose = np.resize(doses, len(frame))
    # The last case is single precision until the change, and double precision after it.
    is_single = between(frame, single_from) ^ ((single_from == -200) & between(frame, 0))
    frame["dose"] = frame["band"] = np.where(is_single, dose.astype("float32"), dose)
    load(site, frame, features=["dose"], segments=["band"])
    assert replay(site, 0, 10) == []
    assert len({each.segment for each in site.store.history()}) == 1 + len(doses)
