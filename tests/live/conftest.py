"""Tests here share one Prefect server, so each gives its monitor a name of its own."""

import pytest

from tests.alerts.conftest import mailbox, receiver  # noqa: F401
from tests.live.server import Server
from tests.site import shift, stream


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("prefect")).running() as server:
        yield server


@pytest.fixture
def drifting(site):
    """A site whose model overstates risk in its last two weeks."""
    site.load(stream(8, 1000, truth=shift(-1.2, 6)))
    site.set(recalibration={"propose": "manual"})
    return site
