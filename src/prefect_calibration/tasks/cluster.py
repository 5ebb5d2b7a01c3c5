"""The Dask cluster that `reads.dask` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from prefect.task_runners import TaskRunner

from prefect_calibration.config.secrets import reveal
from prefect_calibration.config.values import Secret
from prefect_calibration.connections import CONNECT_SECONDS
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server import configured_url

_PACKAGE = "prefect-calibration"


@contextmanager
def dask_runner(scheduler: Secret) -> Iterator[TaskRunner[Any]]:
    """A task runner on the cluster. Leaving it cancels what has not started."""
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise InputError(f"reads.dask: Dask is missing: pip install '{_PACKAGE}[dask]'.") from None
    if not configured_url():
        raise InputError(
            "reads.dask: the workers need a Prefect server, and none is configured. "
            "Set PREFECT_API_URL to one that they can reach."
        )
    address = reveal(scheduler, "reads.dask")
    with DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS}) as runner:
        try:
            client = runner.client
        except (OSError, ValueError):
            raise CalibrationError(
                "reads.dask: no Dask scheduler answers at this address. Check that it is running, "
                "and that the address is like tcp://host:8786."
            ) from None
        _require_this_release(client)
        yield runner


def _require_this_release(client: Any) -> None:
    """The workers write to the store, whose format differs between releases."""
    ours = version(_PACKAGE)
    try:
        theirs = set(client.run(version, _PACKAGE).values())
    except PackageNotFoundError:
        theirs = {"none"}
    if others := theirs - {ours}:
        raise InputError(
            f"reads.dask: every worker needs {_PACKAGE} {ours}, and one has {min(others)}."
        )
