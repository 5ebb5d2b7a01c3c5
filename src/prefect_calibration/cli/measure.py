"""Defines the `measure` command, which reports on the predictions in one file."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import click

GATE_EXIT_CODE = 3
"""The exit code of a sample that does not pass, which is the same as that of a run with drift."""


@click.command("measure")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--prediction",
    default="prediction",
    show_default=True,
    metavar="COL",
    help="The column of predictions. For classes, a pattern such as 'p_*', where * is the label.",
)
@click.option(
    "--outcome", default="outcome", show_default=True, metavar="COL", help="The column of outcomes."
)
@click.option(
    "--kind",
    metavar="KIND",
    default="binary",
    show_default=True,
    help="binary, regression, rate or multiclass.",
)
@click.option("--event", metavar="LABEL", help="The outcome that is the event, such as died.")
@click.option(
    "--scale",
    type=click.Choice(["probability", "percent", "logit"]),
    default="probability",
    show_default=True,
    help="The scale on which the risks are written.",
)
@click.option(
    "--threshold",
    "thresholds",
    type=float,
    multiple=True,
    metavar="RISK",
    help="A decision threshold; repeat for more.  [default: 0.05, 0.1, 0.2, 0.3]",
)
@click.option("--weight", metavar="COL", help="Sampling weights.")
@click.option(
    "--count",
    metavar="COL",
    help=(
        "The column with the number of cases in an aggregated row. The outcome is then a number "
        "of events."
    ),
)
@click.option("--exposure", metavar="COL", help="The column of exposures, for a rate.")
@click.option(
    "--follow-up",
    metavar="COL",
    help="The column with the time to the event, or to the last contact.",
)
@click.option(
    "--horizon",
    type=float,
    metavar="N",
    help="The time within which the risks apply, in the unit of --follow-up.",
)
@click.option(
    "--competing",
    multiple=True,
    metavar="LABEL",
    help="The label of a competing event; repeat for more.",
)
@click.option(
    "--segment",
    "segments",
    multiple=True,
    metavar="COL",
    help="A column whose values, or bands of values, each get a row; repeat for more.",
)
@click.option(
    "--challenger",
    "challengers",
    multiple=True,
    metavar="COL",
    help="Another model's predictions, to compare row by row; repeat for more.",
)
@click.option(
    "--reference",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="A sample with the same columns to compare with, such as the validation set.",
)
@click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="BOUND",
    help="Exit with 3 unless a metric meets a bound, such as 'auc>=0.7'; repeat for more.",
)
@click.option(
    "--fail-unless-calibrated",
    is_flag=True,
    help="Exit with 3 if the verdict is miscalibrated or inconclusive.",
)
@click.option("--fitted", is_flag=True, help="Say that the model was fitted on these rows.")
@click.option("--exact", is_flag=True, help="Do not group a large sample on a fine grid.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if ambiguous.")
@click.option("--sheet", metavar="NAME", help="The workbook's sheet, if several have the columns.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every table.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write an HTML report.",
)
@click.option(
    "--min-group",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="The smallest number of people whose figures the report shows.",
)
def measure(
    file: Path,
    prediction: str,
    outcome: str,
    kind: str,
    event: str | None,
    scale: Literal["probability", "percent", "logit"],
    thresholds: tuple[float, ...],
    weight: str | None,
    count: str | None,
    exposure: str | None,
    follow_up: str | None,
    horizon: float | None,
    competing: tuple[str, ...],
    segments: tuple[str, ...],
    challengers: tuple[str, ...],
    reference: Path | None,
    limits: tuple[str, ...],
    fail_unless_calibrated: bool,
    fitted: bool,
    exact: bool,
    decimal: str | None,
    sheet: str | None,
    as_json: bool,
    report: Path | None,
    min_group: int,
) -> None:
    """Measure the calibration of the predictions in one file.

    No monitor is needed. FILE has one row for each prediction. It can be CSV or TSV (either may be
    gzipped), Parquet, or an Excel workbook (.xlsx).
    """
    from prefect_calibration.core.panel import Panel
    from prefect_calibration.samples.files import read_sample
    from prefect_calibration.samples.measure import family_for
    from prefect_calibration.samples.measure import measure as measure_sample
    from prefect_calibration.samples.reference import naming_reference
    from prefect_calibration.stats.discrimination import DEFAULT_THRESHOLDS

    family = family_for(kind, scale, event)
    columns_by_option = {
        "--weight": weight,
        "--count": count,
        "--exposure": exposure,
        "--follow-up": follow_up,
    }

    def measure_file(
        path: Path, segments: Sequence[str] = (), challengers: Sequence[str] = (), **options: Any
    ) -> Panel:
        challenger_options = {f"--challenger {name}": name for name in challengers}
        named = columns_by_option | challenger_options
        sample = read_sample(
            path,
            prediction,
            outcome,
            has_events=family.has_events,
            has_classes=family.has_classes,
            numeric_columns=[(option, name) for option, name in named.items() if name],
            segment_names=segments,
            decimal=decimal,
            sheet=sheet,
        )
        for option in challenger_options:
            is_alike = (option in sample.percent_options) == sample.had_percent_signs
            if not is_alike and scale != "probability":
                raise click.UsageError(f"{option}: only one of the two scores has percent signs.")
        return measure_sample(
            sample.outcomes,
            sample.predictions,
            kind=kind,
            thresholds=thresholds or DEFAULT_THRESHOLDS,
            event=event,
            # Percent signs have been applied already.
            scale="probability" if sample.had_percent_signs else scale,
            weight=sample.columns.get("--weight"),
            count=sample.columns.get("--count"),
            exposure=sample.columns.get("--exposure"),
            follow_up=sample.columns.get("--follow-up"),
            horizon=horizon,
            competing=competing,
            segment=sample.segment_columns,
            challenger={name: sample.columns[key] for key, name in challenger_options.items()},
            exact=exact,
            names=(outcome, prediction),
            lines=sample.lines,
            **options,
        )

    with naming_reference():
        reference_panel = measure_file(reference) if reference else None
    panel = measure_file(
        file, segments, challengers, fitted=fitted, reference=reference_panel, limits=limits
    )
    if report:
        from prefect_calibration.core.small_groups import using_min_group
        from prefect_calibration.report.file import save
        from prefect_calibration.report.one_sample import sample_page

        with using_min_group(min_group):
            save(sample_page(panel, file.name).html(), report)
        click.echo(f"Wrote {report}", err=True)
    if as_json:
        click.echo(json.dumps(panel.to_dict(), allow_nan=False))
    else:
        from prefect_calibration.cli.panel import print_panel

        print_panel(panel)
    verdict = panel.verdict
    if verdict and (verdict.broken_limits or (fail_unless_calibrated and not verdict.passed)):
        sys.exit(GATE_EXIT_CODE)
