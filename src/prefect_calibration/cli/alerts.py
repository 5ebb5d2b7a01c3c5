"""`alerts test`: trying each destination."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import click

from prefect_calibration.cli.terminal import config_argument
from prefect_calibration.errors import InputError


@click.group()
def alerts() -> None:
    """Work with a monitor's alert destinations."""


@alerts.command("test")
@config_argument
def try_destinations(config: Path) -> None:
    """Send a test message to each destination. A deployment is looked up, not started."""
    from prefect_calibration.alerts.destinations import open_channel
    from prefect_calibration.alerts.message import trial_message
    from prefect_calibration.config import Monitor
    from prefect_calibration.routes import Alert, routes

    monitor = Monitor.from_file(config)
    if not monitor.alerts:
        raise InputError(f"{config}: alerts: there is none. Add one, such as `- url: ${{SLACK}}`.")
    alert = Alert(str(uuid4()), datetime.now(UTC).replace(tzinfo=None), [])
    code = 0
    for route in routes(monitor):
        ending = "found, and not started." if route.kind == "deployment" else "sent."
        if error := open_channel(route).send(trial_message(monitor, alert)):
            ending, code = f"failed: {error}", 1
        click.echo(f"{route.setting}: {ending}")
    sys.exit(code)
