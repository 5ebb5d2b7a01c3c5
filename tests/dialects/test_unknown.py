"""A database that has no dialect here. MariaDB stands for one, with its own taken away."""

import pytest

from prefect_calibration import dialects
from prefect_calibration.errors import InputError
from tests.site import stream
from tests.sources.reading import assert_reads_as, read


@pytest.mark.parametrize("any_site", ["mariadb"], indirect=True)
def test_only_the_setting_that_it_cannot_serve_is_refused(any_site, monkeypatch):
    monkeypatch.delitem(dialects._DIALECTS, "mysql")
    frame = stream(2, 50)
    any_site.write("scores", frame)
    any_site.set(outcomes={"table": None})
    assert_reads_as(any_site, frame)
    any_site.set(outcomes={"time": "at", "within": "3 days", "delay": "3 days"})
    with pytest.raises(InputError, match=r"^outcomes\.within: mysql does not take the standard"):
        read(any_site)
