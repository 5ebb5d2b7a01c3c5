"""Roll a recalibration out whenever one goes live, or is rolled back.

    RECALIBRATIONS=/srv/model python roll_out.py

This serves `roll-out/prod`, which starts on any monitor's event `recalibration.switched`. It writes
the live recalibration to MONITOR.json, which scoring code loads with `Recalibration.from_json`.
Replace that step with your own, such as an upload or a call to your model server.
"""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from prefect import flow, get_run_logger
from prefect.events import DeploymentEventTrigger

FOLDER = Path(os.environ.get("RECALIBRATIONS", "recalibrations"))

ON_SWITCH = DeploymentEventTrigger(
    expect={"prefect-calibration.recalibration.switched"},
    # To roll out one model only, put its monitor's name in place of the star.
    match={"prefect.resource.id": "prefect-calibration.monitor.*"},
    parameters={
        "switch": {
            "__prefect_kind": "json",
            "value": {"__prefect_kind": "jinja", "template": "{{ event.payload | tojson }}"},
        }
    },
)


@flow
def roll_out(switch: dict[str, Any]) -> None:
    """Publish the recalibration that is live. `switch` is the payload of the event."""
    live, name = switch["live"], quote(switch["monitor"], safe="")
    target, as_of = FOLDER / f"{name}.json", FOLDER / f"{name}.as-of"
    # Runs can start out of order, as when this deployment has been down.
    if as_of.exists() and as_of.read_text() > live["as_of"]:
        get_run_logger().info("A later decision has already been rolled out.")
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    temporary = FOLDER / f"{name}.tmp"
    # After a rollback to the raw scores, this is a recalibration that changes nothing.
    temporary.write_text(json.dumps(live["recalibration"]))
    temporary.replace(target)
    as_of.write_text(live["as_of"])
    get_run_logger().info(f"Wrote {target}, with recalibration {live['version'] or 'none'}.")


if __name__ == "__main__":
    roll_out.serve("prod", triggers=[ON_SWITCH], global_limit=1, pause_on_shutdown=False)
