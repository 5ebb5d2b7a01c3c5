"""Ending a run soon after Ctrl-C or SIGTERM. The next run finishes what it left."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

from prefect_calibration.server import has_temporary_server, stop_temporary_server

GRACE_SECONDS = 5
"""For Prefect to record the crash. Python would then wait for every query to end."""


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    before = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> None:
    code = 128 + number
    children = multiprocessing.active_children()
    if has_temporary_server():
        # Ctrl-C ends the server too. The flows would take that for a failure, and alert.
        for child in children:
            child.kill()
        stop_temporary_server()
        os._exit(code)
    for child in children:
        child.terminate()
    deadline = Timer(GRACE_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    sys.exit(code)
