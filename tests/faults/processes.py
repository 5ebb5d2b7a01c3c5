"""Runs in real processes of their own, to which something happens at a chosen statement."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import sqlalchemy as sa

from prefect_calibration.engine.job import RETRY_SECONDS
from prefect_calibration.errors import CalibrationError
from tests.live.server import PATIENCE
from tests.site import run, shift, stream

# Each process is a copy of one that has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "alembic.command"])


def set_up(site, receiver):
    """A drifting model whose alerts go to `receiver`."""
    site.load(stream(8, 600, truth=shift(1.5, 5)))
    site.set(segments=["site"], alerts=[{"webhook": receiver.url()}])


def results(site, receiver):
    """All that a run leaves, apart from its own record. Every finding must have been sent."""
    store, findings = site.store, site.stored("findings").sort_values("sequence")
    assert all(alert_id in str(receiver.got()) for alert_id in findings.alert_id)
    return {
        "history": [result.to_dict() for result in store.history()],
        "incidents": [replace(incident, found_at=None, id="") for incident in store.incidents()],
        "recalibrations": [(v.number, v.state, v.method) for v in store.recalibrations().records],
        "findings": list(zip(findings.topic, findings.event, strict=True)),
        "metrics": len(site.stored("metrics")),
    }


def without_failures(found):
    """A failed run is news of its own, and so is the recovery."""
    return {**found, "findings": [f for f in found["findings"] if f[0] != "monitor"]}


class Run:
    """A run in its own process, which calls `first()`, then `before_each(number, statement)`."""

    def __init__(self, site, before_each=None, first=None):
        self._said, says = PROCESSES.Pipe(duplex=False)
        self.process = PROCESSES.Process(
            target=_run, args=(site.monitor, before_each, first, says), daemon=True
        )
        self.process.start()

    def end(self):
        """The exit code, and the error's message or else the number of statements."""
        self.process.join(PATIENCE)
        try:
            return self.process.exitcode, self._said.recv() if self._said.poll() else None
        except EOFError:
            return self.process.exitcode, None
        finally:
            self.process.kill()


def completed(site):
    """Run to the end. Returns the number of statements."""
    code, said = Run(site).end()
    assert code == 0, said
    return said


def _run(monitor, before_each, first, says):

    logging.disable()
    # Each fault is to end the run, so that the next has to finish its work.
    RETRY_SECONDS.clear()
    if first:
        first()
    numbers = count()

    def hook(statement="COMMIT", **_):
        number = next(numbers)
        if before_each:
            before_each(number, statement)

    for event in ("before_cursor_execute", "commit"):
        sa.event.listen(sa.Engine, event, hook, named=True)
    try:
        run(monitor)
    except CalibrationError as error:
        says.send(str(error))
        sys.exit(1)
    says.send(next(numbers))


def kill_at(chosen, pause, number, statement):
    """`kill -9`, `pause` seconds after the chosen statement began, or at the next one."""
    kill = (os.getpid(), signal.SIGKILL)
    if number == chosen:
        threading.Timer(pause, os.kill, kill).start()
    elif number > chosen:
        os.kill(*kill)


def kill_on(text, number, statement):
    if text in statement:
        os.kill(os.getpid(), signal.SIGKILL)


class Pause:
    """Holds a run before its first statement with `text` in it."""

    def __init__(self, text):
        self.text, self.reached, self.over = text, PROCESSES.Event(), PROCESSES.Event()

    def __call__(self, number, statement):
        if self.text in statement:
            self.reached.set()
            self.over.wait(PATIENCE)

    @contextmanager
    def held(self):
        assert self.reached.wait(PATIENCE)
        try:
            yield
        finally:
            self.over.set()
