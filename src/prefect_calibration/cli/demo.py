"""`demo`: the whole job on real data."""

import shlex
import sys
from pathlib import Path

import click

from prefect_calibration.cli.run import DRIFT, run_monitors


@click.command()
@click.argument("folder", default="calibration-demo", metavar="[DIR]", type=Path)
def demo(folder: Path) -> None:
    """Build three monitors on real data in DIR, and run them."""
    from prefect_calibration.cli.versions import print_recalibration
    from prefect_calibration.demo.build import build_demo
    from prefect_calibration.storage.store import Store

    configs = build_demo(folder)
    if failures := run_monitors(configs, None, None, alerts=True) - {0, DRIFT}:
        sys.exit(min(failures))
    print_recalibration(configs[0], Store(configs[0]).recalibrations())
    covid = shlex.quote(str(configs[0]))
    reports = "\n  ".join(str(config.with_suffix(".html")) for config in configs)
    click.echo(f"""
Open the reports:
  {reports}

Look closer:
  prefect-calibration history {covid}
  prefect-calibration incidents {covid}

Do the same on your own data:
  prefect-calibration init monitor.yml       # then name your tables and columns in it
  prefect-calibration validate monitor.yml
  prefect-calibration run monitor.yml""")
