"""The databases of the source tests."""

from tests.sources.conftest import database_url, db  # noqa: F401
