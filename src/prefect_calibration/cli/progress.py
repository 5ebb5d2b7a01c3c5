"""Shows a run's progress on standard error, as a bar on a terminal or as lines of log."""

import logging
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

LOGGERS = ("prefect_calibration", "prefect.flow_runs.calibration", "prefect.task_runs.calibration")
"""The names of the loggers whose messages are shown as a run's progress."""


class RunLog(logging.Handler):
    """Prints a run's warnings, and shows its other messages as a progress bar or as lines.

    The bar is shown only on a terminal, and is removed when the handler is closed.

    Args:
        verbose: Whether to print every message as a line, in place of the bar.
    """

    def __init__(self, monitor: str, *, verbose: bool) -> None:
        super().__init__()
        self.prefix, self.verbose, self.bar = f"{monitor}: ", verbose, None
        if verbose:
            click.echo(f"{self.prefix}Starting.", err=True)
        # The bars of several processes would overwrite each other.
        elif sys.stderr.isatty() and multiprocessing.parent_process() is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TimeElapsedColumn(),
            )
            self.bar = Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self.task = self.bar.add_task(monitor, total=None)
            self.bar.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self.verbose or record.levelno >= logging.WARNING:
            print(self.prefix + self.format(record), file=sys.stderr)
        elif self.bar and (progress := getattr(record, "progress", None)):
            self.bar.update(self.task, completed=progress[0], total=progress[1])

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
        super().close()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Receive this package's log messages inside the `with` block."""
        logging.getLogger(LOGGERS[0]).setLevel(logging.INFO)
        for name in LOGGERS:
            logging.getLogger(name).addHandler(self)
        try:
            yield
        finally:
            for name in LOGGERS:
                logging.getLogger(name).removeHandler(self)
