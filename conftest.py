"""Settings that must be in place before anything imports Prefect."""

import atexit
import gc
import os
import shutil
import tempfile

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")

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
