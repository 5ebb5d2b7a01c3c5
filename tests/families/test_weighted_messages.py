"""What people are told of weighted rows."""

import numpy as np
import pytest

from prefect_calibration import measure
from prefect_calibration.errors import InputError
from prefect_calibration.report.grades import back_test_sections
from tests.site import shift, stream


def weighted_panel():
    random = np.random.default_rng(1)
    risk, weight = random.uniform(0.06, 0.5, 600), random.uniform(1, 3, 600)
    return measure(random.random(600) < risk, risk, weight=weight, segment=np.arange(600) % 2)


def test_a_threshold_that_flags_everyone_has_a_specificity_of_0():
    assert weighted_panel().tables["thresholds"]["specificity"][0] == 0


def test_a_back_test_says_why_it_has_no_p_values():
    (section,) = back_test_sections(weighted_panel())
    assert "There are no p-values" in section.lead
    assert "these rows are weighted" in section.lead


def test_a_recalibration_counts_the_events_of_the_sample_and_not_their_weights(site):
    site.load(stream(12, 600, truth=shift(1.0, 6)).assign(w=1000.0))
    site.set(predictions={"weight": "w"})
    site.run()
    version = site.store.recalibrations().records[0]
    assert 0 < version.events < version.rows


def test_large_weights_do_not_hide_that_bad_rows_hold_the_events(site):
    frame = stream(1, 2000).assign(w=1000.0, ward=["a", "A "] * 1000)
    frame.loc[100:, "died"] = 0
    frame.loc[frame.index[frame.died == 1][:8], "w"] = -1
    site.load(frame)
    site.set(predictions={"weight": "w"}, segments=["ward"], reference="perfect")
    with pytest.raises(InputError, match="enough of the events"):
        site.run()
