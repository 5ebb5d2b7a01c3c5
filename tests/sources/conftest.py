"""One database of each kind for a whole file of tests, which replace its tables."""

import pytest

from tests.conftest import new_database
from tests.site import Site


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mariadb"])
def database_url(request, tmp_path_factory):
    with new_database(request.param, tmp_path_factory.mktemp("source")) as url:
        yield url


@pytest.fixture
def db(database_url, tmp_path):
    """A site whose source is in each supported database. Its store is in SQLite."""
    return Site(tmp_path, database_url, f"sqlite:///{tmp_path}/store.db")
