"""`serve`: monitors on their schedules."""

from collections.abc import Sequence
from pathlib import Path

import click

from prefect_calibration.cli.terminal import configs_argument


@click.command()
@configs_argument
def serve(configs: Sequence[Path]) -> None:
    """Run each monitor on its schedule, until stopped. Needs a Prefect server."""
    from prefect_calibration.flows.serve import serve_monitors

    serve_monitors(configs)
