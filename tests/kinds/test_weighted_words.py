"""What people are told of weighted rows."""

import numpy as np

from prefect_calibration import measure
from prefect_calibration.report.back_test import back_tests
from tests.site import shift, stream


def weighted_panel():
    random = np.random.default_rng(1)
    risk, weight = random.uniform(0.06, 0.5, 600), random.uniform(1, 3, 600)
    return measure(random.random(600) < risk, risk, weight=weight, segment=np.arange(600) % 2)


def test_a_threshold_that_flags_everyone_has_a_specificity_of_0():
    assert weighted_panel().tables["thresholds"]["specificity"][0] == 0


def test_a_back_test_says_why_it_has_no_p_values():
    (section,) = back_tests(weighted_panel())
    assert "There are no p-values" in section.lead
    assert "these rows are weighted" in section.lead


def test_a_map_counts_the_events_of_the_sample_and_not_their_weights(site):
    site.load(stream(12, 600, truth=shift(1.0, 6)).assign(w=1000.0))
    site.set(predictions={"weight": "w"})
    site.run()
    version = site.store.recalibrations().versions[0]
    assert 0 < version.events < version.rows
