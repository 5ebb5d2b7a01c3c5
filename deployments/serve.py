"""Serve every monitor in monitors/, as `prefect-calibration serve monitors/*.yml` does.

To serve flows of your own in the same process, pass their deployments to `prefect.serve` along
with those of `prefect_calibration.flows.serve.monitor_deployments(paths)`.
"""

from pathlib import Path

from prefect_calibration.flows.serve import serve_monitors

if __name__ == "__main__":
    serve_monitors(sorted(Path(__file__).parent.glob("monitors/*.yml")))
