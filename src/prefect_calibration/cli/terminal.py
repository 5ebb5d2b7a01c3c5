"""What all commands share: their process, their monitor argument, and how they print."""

import atexit
import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from io import TextIOWrapper
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.core.windows import Window
from prefect_calibration.errors import CalibrationError, InputError
from prefect_calibration.server.client import configured_url, connected, stop_usage_reports

if TYPE_CHECKING:
    from rich.console import Console

    from prefect_calibration.config import Monitor
    from prefect_calibration.results.store import Store
    from prefect_calibration.results.tables import Table


LOGGERS = ("prefect_calibration", "prefect.flow_runs.calibration", "prefect.task_runs.calibration")
GRACE_SECONDS = 5
"""After Ctrl-C, for Prefect to record the crash. Python would then wait for every query to end."""

config_argument = click.argument("config", type=click.Path(path_type=Path))
configs_argument = click.argument(
    "configs", nargs=-1, required=True, metavar="CONFIG...", type=click.Path(path_type=Path)
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prefect_option = click.option(
    "--prefect", is_flag=True, help="Run as a flow, on a temporary server if none is configured."
)
_STYLES = {"ok": "green", "watch": "yellow", "drift": "bold red", "miscalibrated": "bold red"}


def prepare_process() -> None:
    # The libraries make millions of objects as they load. Looking among them for garbage, then
    # and at exit, would take a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    stop_usage_reports()
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the locale cannot spell must not end a run that has done its work.
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def hosted(monitor: "Monitor", prefect: bool) -> Iterator[Any]:
    """Show a run's progress. Gives the module of the flows if Prefect is to run it, or None."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    prefix = f"{monitor.name}: "
    click.echo(f"{prefix}Starting.", err=True)
    if prefect or monitor.needs_prefect or configured_url():
        # Before any handler is added, since Prefect sets its loggers up as it is imported.
        from prefect_calibration import flows

        with _shown(prefix), connected():
            yield flows
    else:
        with _shown(prefix):
            yield None


@contextmanager
def _shown(prefix: str) -> Iterator[None]:
    """Our own log lines, on standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    logging.getLogger(LOGGERS[0]).setLevel(logging.INFO)
    for name in LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeHandler(handler)


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """End soon after Ctrl-C or SIGTERM. The next run finishes what this one left."""
    before = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> None:
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = Timer(GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    sys.exit(128 + number)


class _Date(click.DateTime):
    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "DATE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx).date()


DATE = _Date(["%Y-%m-%d"])

_STYLES |= dict.fromkeys(("early", "shift"), "yellow")
_STYLES |= dict.fromkeys(("no_data", "bad_data"), "magenta")
_STYLES |= dict.fromkeys(("unreadable", "failed", "stopped"), "bold reverse")


def open_store(config: Path) -> "Store":
    from prefect_calibration.engine.source_identity import own_store

    return own_store(config)


def write_new(file: Path, text: str) -> None:
    """A file that exists may hold someone's edits."""
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(text)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Name another file with -o.") from None


def complain(error: CalibrationError, about: str = "") -> int:
    """Print the error, and return the exit code that it calls for."""
    click.echo(f"Error: {about}{error}", err=True)
    return exit_code(error)


def exit_code(error: CalibrationError) -> int:
    return 2 if isinstance(error, InputError) else 1


def period_between(start: date | None, before: date | None) -> Window | None:
    """What `--from` and `--before` name, if either is given."""
    if not (start or before):
        return None
    period = Window(start or date.min, before or date.max)
    if period.start >= period.end:
        raise click.UsageError("--from must be earlier than --before.")
    return period


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_json_list(items: Iterable[Any]) -> None:
    """As `print_json` prints a list, without holding it."""
    opening = "["
    for item in items:
        click.echo(opening + json.dumps([item], indent=2, allow_nan=False)[1:-2], nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def console() -> "Console":
    """Prints users' text as it is, and does not cut lines that go to a file or a pipe."""
    from rich.console import Console

    plain = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not plain.is_terminal:
        plain.width = 200
    return plain


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, one_line: bool = False
) -> None:
    """A heading that starts with `>` is set to the right. `one_line` leaves long rows unfolded."""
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


def show(table: "Table") -> None:
    """Print one of the tables that the report shows too, and then its caption."""
    print_table(table.headings, table.rows)
    if table.caption:
        console().print(table.caption)
