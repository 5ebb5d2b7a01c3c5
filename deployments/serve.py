"""Serve every monitor in monitors/, as `prefect-calibration serve monitors/*.yml` does.

To serve flows of your own in the same process, pass their deployments to `prefect.serve` along
with those of `prefect_calibration.flows.serve.monitor_deployments(paths)`.
"""

import sys
from pathlib import Path

from prefect_calibration.errors import CalibrationError
from prefect_calibration.flows.serve import serve_monitors

if __name__ == "__main__":
    try:
        serve_monitors(sorted(Path(__file__).parent.glob("monitors/*.yml")))
    except CalibrationError as error:
        sys.exit(f"Error: {error}")
