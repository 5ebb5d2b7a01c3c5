"""Connects a flow to the Dask cluster that runs a monitor's queries."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from prefect.task_runners import TaskRunner

from prefect_calibration.config.secrets import resolve_secret
from prefect_calibration.config.values import Secret
from prefect_calibration.dialects.standard import CONNECT_SECONDS
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.client import configured_url

_PACKAGE = "prefect-calibration"


@contextmanager
def dask_runner(scheduler: Secret) -> Iterator[TaskRunner[Any]]:
    """Yield a Prefect task runner that is connected to a Dask cluster.

    Leaving the `with` block cancels the tasks that have not started.

    Args:
        scheduler: The address of the Dask scheduler, from the setting `reads.dask`.
    """
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise InputError(f"reads.dask: Dask is missing: pip install '{_PACKAGE}[dask]'.") from None
    if not configured_url():
        raise InputError(
            "reads.dask: the workers need a Prefect server, and none is configured. "
            "Set PREFECT_API_URL to one that they can reach."
        )
    address = resolve_secret(scheduler, "reads.dask")
    with DaskTaskRunner(address=address, client_kwargs={"timeout": CONNECT_SECONDS}) as runner:
        try:
            client = runner.client
        except (OSError, ValueError):
            raise CalibrationError(
                "reads.dask: no Dask scheduler answers at this address. Check that it is running, "
                "and that the address is like tcp://host:8786."
            ) from None
        _require_same_release(client)
        with _translate_dask_errors():
            yield runner


@contextmanager
def _translate_dask_errors() -> Iterator[None]:
    """Convert Dask's errors inside the `with` block into errors that tell users what to check."""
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


def _require_same_release(client: Any) -> None:
    """Raise an `InputError` unless every Dask worker has the same release of this package.

    A different release might compute different results from the same rows.
    """
    release = version(_PACKAGE)
    try:
        worker_releases = set(client.run(version, _PACKAGE).values())
    except PackageNotFoundError:
        worker_releases = {"none"}
    if mismatched := worker_releases - {release}:
        raise InputError(
            f"reads.dask: every worker needs {_PACKAGE} {release}, and one has {min(mismatched)}."
        )
