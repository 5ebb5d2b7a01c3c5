"""Running Great Expectations quietly, one validation at a time."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import great_expectations as gx
from great_expectations.data_context import EphemeralDataContext
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)

# Its context is one for the whole process, and threads that share it get each other's results.
_ONE_AT_A_TIME = Lock()


@contextmanager
def quiet_context() -> Iterator[EphemeralDataContext]:
    """A context in memory that shows no progress bar, logs nothing and reports no usage."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    # Its log repeats the database's errors, which may show a row's value.
    log = logging.getLogger("great_expectations")
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using a generic SQLDatasource")
        level = log.level
        log.setLevel(logging.CRITICAL + 1)
        try:
            yield gx.get_context(project_config=config, mode="ephemeral")
        finally:
            log.setLevel(level)
