import pytest

from tests.report.pages import eventful
from tests.site import Site


@pytest.fixture(scope="session")
def eventful_site(tmp_path_factory):
    """Shared, so tests only read it."""
    folder = tmp_path_factory.mktemp("eventful")
    return eventful(Site(folder, f"sqlite:///{folder}/source.db", f"sqlite:///{folder}/store.db"))
