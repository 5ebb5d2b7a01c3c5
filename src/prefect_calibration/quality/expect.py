"""Running Great Expectations quietly, one validation at a time."""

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
    """A context in memory that shows no progress bar and reports no usage."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    with _ONE_AT_A_TIME:
        yield gx.get_context(project_config=config, mode="ephemeral")
