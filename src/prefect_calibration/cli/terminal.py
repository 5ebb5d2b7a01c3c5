"""Provides what all commands share: process set-up, common options and terminal output."""

import atexit
import gc
import json
import multiprocessing
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date
from io import TextIOWrapper
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.cli.progress import RunLog
from prefect_calibration.core.windows import Window
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.client import checked_server, configured_url, disable_telemetry

if TYPE_CHECKING:
    from rich.console import Console

    from prefect_calibration.config import Monitor
    from prefect_calibration.results.store import Store
    from prefect_calibration.results.tables import Table


GRACE_SECONDS = 5
"""The time that Prefect gets to record an interrupted run, before the process is forced to exit.

Without a forced exit, Python would wait for every running query to finish.
"""

config_argument = click.argument("config", type=click.Path(path_type=Path))
configs_argument = click.argument(
    "configs",
    nargs=-1,
    required=True,
    metavar="CONFIG...",
    type=click.Path(path_type=Path),
    callback=lambda _context, _parameter, paths: _find_monitors(paths),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prefect_option = click.option(
    "--prefect", is_flag=True, help="Run as a flow, on a temporary server if none is configured."
)
_STYLES = {
    "ok": "green",
    **dict.fromkeys(("watch", "early", "shift"), "yellow"),
    **dict.fromkeys(("drift", "miscalibrated"), "bold red"),
    **dict.fromkeys(("no_data", "bad_data"), "magenta"),
    **dict.fromkeys(("unreadable", "failed", "stopped"), "bold reverse"),
}


def _find_monitors(paths: Sequence[Path]) -> list[Path]:
    from prefect_calibration.config.locations import find_monitors

    return find_monitors(paths)


def prepare_process() -> None:
    """Configure garbage collection, Prefect's telemetry and output encoding for a command."""
    # The libraries create millions of objects on import. Scanning them for garbage, during import
    # and at exit, would take a quarter of a short run's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    disable_telemetry()
    if isinstance(sys.stdout, TextIOWrapper):
        # A character that the locale cannot encode must not crash a run that has done its work.
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def hosting_context(monitor: "Monitor", prefect: bool, *, verbose: bool = False) -> Iterator[Any]:
    """Decide whether a monitor runs through Prefect, and show the run's progress.

    Prefect is used if `prefect` is true, if the monitor's settings need it, or if a Prefect server
    is configured. Warnings go to standard error for as long as the `with` block lasts.

    Args:
        verbose: Whether to print every step of the run, in place of a progress bar.

    Yields:
        The module `prefect_calibration.flows` if Prefect is used, or else None.
    """
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with closing(RunLog(monitor.name, verbose=verbose)) as log:
        if prefect or monitor.needs_prefect or configured_url():
            # Prefect configures its loggers on import, so the import must precede adding a handler.
            from prefect_calibration import flows

            with log.attached(), checked_server():
                yield flows
        else:
            with log.attached():
                yield None


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Make Ctrl-C or SIGTERM end the process promptly inside the `with` block.

    It is safe to stop a run in this way, because the next run completes any unfinished work.
    """
    previous_handlers = {
        number: signal.signal(number, handle_stop_signal)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def handle_stop_signal(number: int, frame: object) -> None:
    """Terminate the child processes and exit, forcing the exit after `GRACE_SECONDS` if needed."""
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = Timer(GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    sys.exit(128 + number)


class _Date(click.DateTime):
    """A Click parameter type that gives a `date` rather than a `datetime`."""

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "DATE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx).date()


DATE = _Date(["%Y-%m-%d"])


def open_store(config: Path) -> "Store":
    """Open the store of the monitor that a YAML file describes.

    Raise an `InputError` if a different monitor has already stored results there under the same
    name.
    """
    from prefect_calibration.engine.source_identity import open_verified_store

    return open_verified_store(config)


def write_new_file(file: Path, text: str) -> None:
    """Write text to a new file, or raise an `InputError` if the file exists or cannot be written.

    An existing file is never overwritten, because it may hold someone's edits.
    """
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Name another file with -o.") from None


def print_error(error: CalibrationError, prefix: str = "") -> int:
    """Print an error to standard error after an optional prefix, and return its exit code."""
    click.echo(f"Error: {prefix}{error}", err=True)
    return exit_code(error)


def exit_code(error: CalibrationError) -> int:
    """Return 2 for invalid settings or input, and 1 for any other error."""
    return 2 if isinstance(error, InputError) else 1


def period_between(start: date | None, before: date | None) -> Window | None:
    """Return the span that the options `--from` and `--before` give, or None if neither is set."""
    if not (start or before):
        return None
    period = Window(start or date.min, before or date.max)
    if period.start >= period.end:
        raise click.UsageError("--from must be earlier than --before.")
    return period


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_json_list(items: Iterable[Any]) -> None:
    """Print items as an indented JSON array, one at a time, without holding them all in memory."""
    opening = "["
    for item in items:
        click.echo(opening + json.dumps([item], indent=2, allow_nan=False)[1:-2], nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def console() -> "Console":
    """Return a Rich console that prints text literally, without markup, emoji or highlighting.

    Output to a file or a pipe gets a width of 200 columns, so that tables are rarely wrapped.
    """
    from rich.console import Console

    out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = 200
    return out


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, one_line: bool = False
) -> None:
    """Print rows of text as a table, with status words in colour.

    Args:
        headings: The column headings. A leading `>` is not shown, and right-aligns the column.
        one_line: Whether to keep each row on one line, even if it is wider than the terminal.
    """
    from rich import box
    from rich.table import Table as RichTable
    from rich.text import Text

    table = RichTable(
        box=None if one_line else box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
        collapse_padding=True,
    )
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        table.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    out = console()
    if one_line:
        out.width = 10_000
        for line in out.render_lines(table, pad=False):
            text = Text.assemble(*((part.text, part.style or "") for part in line))
            text.rstrip()
            out.print(text)
    else:
        out.print(table, soft_wrap=False)


def print_captioned_table(table: "Table") -> None:
    """Print a `Table` in the terminal, followed by its caption."""
    print_table(table.headings, table.rows)
    if table.caption:
        console().print(table.caption)


def shell_quote(path: object) -> str:
    """Quote a path for the user's shell. On Windows, `cmd.exe` knows only double quotes."""
    text = str(path)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
