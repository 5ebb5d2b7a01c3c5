"""What an undisturbed run leaves, to compare disturbed ones with."""

import pytest

from tests.alerts.conftest import receiver  # noqa: F401
from tests.alerts.receivers import http_receiver
from tests.faults.processes import completed, results, set_up
from tests.site import Site


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    site = Site(folder, f"sqlite:///{folder}/source.db", f"sqlite:///{folder}/store.db")
    with http_receiver() as hook:
        set_up(site, hook)
        completed(site)
        return results(site, hook)
