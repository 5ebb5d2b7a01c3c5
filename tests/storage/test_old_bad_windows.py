"""A window that release 0.1.0 failed for one bad row."""

from datetime import date

import pytest

from prefect_calibration import Store
from tests.site import run
from tests.storage.test_frozen import folder  # noqa: F401


@pytest.mark.long
def test_it_stands_until_it_is_read_again_on_request(folder):  # noqa: F811
    config, start = folder / "mortality.yml", date(2024, 1, 29)

    def voided():
        (result,) = (r for r in Store(config).history("all") if r.verdict.window.start == start)
        return result.verdict.status == "bad_data", result.panel.rows

    run(config)
    assert voided() == (True, 699)
    run(config, since=start)
    assert voided() == (False, 699)
