"""What the commands share: their monitor argument, and how they print."""

import json
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.core.windows import Window
from prefect_calibration.errors import CalibrationError, InputError

if TYPE_CHECKING:
    from rich.console import Console

    from prefect_calibration.results.store import Store

config_argument = click.argument("config", type=click.Path(path_type=Path))
configs_argument = click.argument(
    "configs", nargs=-1, required=True, metavar="CONFIG...", type=click.Path(path_type=Path)
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

prefect_option = click.option(
    "--prefect", is_flag=True, help="Run as a flow, on a temporary server if none is configured."
)


class _Date(click.DateTime):
    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "DATE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value, param, ctx).date()


DATE = _Date(["%Y-%m-%d"])

_STYLES = {"ok": "green", "watch": "yellow", "drift": "bold red", "miscalibrated": "bold red"}
_STYLES |= dict.fromkeys(("early", "shift"), "yellow")
_STYLES |= dict.fromkeys(("no_data", "bad_data"), "magenta")
_STYLES |= dict.fromkeys(("unreadable", "failed", "stopped"), "bold reverse")


def open_store(config: Path) -> "Store":
    from prefect_calibration.engine.namesakes import own_store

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
    from rich.table import Table
    from rich.text import Text

    table = Table(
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
