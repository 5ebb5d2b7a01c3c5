"""Sets up Prefect before anything imports it, and gives the docstrings their example files."""

import atexit
import gc
import os
import re
import shutil
import tempfile

import pytest

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")

# A decision is recorded under the name of the user, unless that is a shared account such as root.
os.environ["LOGNAME"] = "tester"

# The tests never touch the developer's own Prefect profile or server.
os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="prefect-home-")
# Prefect allows 20 s, which a busy machine can need for the imports alone.
os.environ["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "120"
os.environ.pop("PREFECT_API_URL", None)
os.environ.pop("PREFECT_API_KEY", None)
atexit.register(shutil.rmtree, os.environ["PREFECT_HOME"], ignore_errors=True)


def pytest_sessionstart():
    # What the imports make is never garbage, and there is much of it to search.
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def built_examples(tmp_path_factory):
    from tests.manual import build_examples

    folder = tmp_path_factory.mktemp("examples")
    build_examples(folder)
    return folder


@pytest.fixture
def examples(built_examples, tmp_path, monkeypatch):
    """Work in a copy of the folder that the manual's first tutorial leaves behind."""
    folder = shutil.copytree(built_examples, tmp_path / "tutorial")
    monkeypatch.chdir(folder)
    return folder


def _uses_example_files(item):
    return isinstance(item, pytest.DoctestItem) and any(
        name in item.dtest.docstring for name in ("monitor.yml", "scores.csv")
    )


@pytest.fixture(autouse=True)
def _examples_for_docstrings(request):
    if _uses_example_files(request.node):
        request.getfixturevalue("examples")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The examples of the flows and tasks start a Prefect server.
        if _uses_example_files(item) and re.search(
            r"\.(flows\.(entry|decisions)|tasks)\.", item.name
        ):
            item.add_marker(pytest.mark.slow)
        if re.search(r"\[.*\b(postgresql|mariadb)\b", item.name):
            item.add_marker(pytest.mark.long)
