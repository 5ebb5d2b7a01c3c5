"""The Dask cluster that `reads.dask` names."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from prefect.task_runners import TaskRunner

from prefect_calibration.config.secrets import reveal
from prefect_calibration.config.values import Secret
from prefect_calibration.dialects.standard import CONNECT_SECONDS
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.client import configured_url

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
        with _explained():
            yield runner


@contextmanager
def _explained() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield
    except CalibrationError as error:
        raise type(error)(f"{error} This was on a Dask worker.") from None
    except TimeoutError:
        raise CalibrationError(
            "reads.dask: the cluster did not finish a read within reads.timeout. "
            "Check that it has a free worker, or raise reads.timeout."
        ) from None
    except KilledWorker:
        raise CalibrationError(
            "reads.dask: each worker that took a read died. Check their memory limit and logs."
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError):
        raise CalibrationError(
            "reads.dask: the scheduler was lost during a read. Check that it is running."
        ) from None


def _require_this_release(client: Any) -> None:
    """What the workers read must be what this release would have read."""
    ours = version(_PACKAGE)
    try:
        theirs = set(client.run(version, _PACKAGE).values())
    except PackageNotFoundError:
        theirs = {"none"}
    if others := theirs - {ours}:
        raise InputError(
            f"reads.dask: every worker needs {_PACKAGE} {ours}, and one has {min(others)}."
        )
