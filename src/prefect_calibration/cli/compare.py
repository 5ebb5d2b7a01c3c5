"""The `compare` command."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prefect_calibration.cli.terminal import (
    DATE,
    config_argument,
    console,
    json_option,
    open_store,
    period_between,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from prefect_calibration.core.model_comparison import ModelComparison
    from prefect_calibration.families.base import Family


@click.command()
@config_argument
@click.option("--from", "start", type=DATE, help="Only from this day on.")
@click.option("--before", type=DATE, help="Only up to the day before this.")
@json_option
def compare(config: Path, start: date | None, before: date | None, as_json: bool) -> None:
    """Compare the model's versions and challengers.

    It says whether a new version mended a fault, and whether a challenger is better.
    """
    from prefect_calibration.engine.reporting.report import require_whole_windows
    from prefect_calibration.results.comparison import compare as compare_stored

    store = open_store(config)
    if period := period_between(start, before):
        require_whole_windows(store.monitor, period)
    with store.open() as stored:
        field = compare_stored(stored, period)
    if as_json:
        print_json(_plain(field))
    elif field.versions:
        _print(store.monitor.family, field)
    else:
        where = "in this period" if period else "with these settings yet. Run the monitor first"
        click.echo(f"No window has been judged {where}.", err=True)


def _plain(field: "ModelComparison") -> dict[str, Any]:
    from prefect_calibration.core.plain import to_plain
    from prefect_calibration.core.windows import span_json

    return {
        "versions": {
            name: {**span_json(each.span), **to_plain(each, {"span"})}
            for name, each in field.versions.items()
            if name
        },
        "answers": [to_plain(each) for each in field.answers],
        "champion": None
        if (own := field.versions.get(None)) is None
        else {**span_json(own.span), **to_plain(own, {"span"})},
        "challengers": {
            name: {
                **(span_json(each.span) if each.span else {"from": None, "before": None}),
                **to_plain(each.comparison, {"champion"}),
            }
            for name, each in field.challengers.items()
        },
    }


def _print(family: "Family", field: "ModelComparison") -> None:
    from prefect_calibration.text import comparisons
    from prefect_calibration.text.figures import days

    out = console()
    print_table(*comparisons.models_table(family, field))
    for name, trial in field.challengers.items():
        if trial.span:
            out.print(
                f"\n{name}, {days(trial.span)}. {comparisons.rows_compared(trial.comparison)}"
            )
            print_table(comparisons.HEADINGS, comparisons.difference_rows(trial.comparison))
    out.print()
    for sentence in comparisons.conclusions(field):
        out.print(sentence, style="bold")
