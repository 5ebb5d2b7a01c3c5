"""One step of a run on its own, and what runs have told."""

from datetime import UTC, datetime

from prefect_calibration.flows.reads import read_batches
from prefect_calibration.tasks.plan import plan_reads
from tests.site import below_prefect


def read_without_judging(site):
    """Store what has changed, as a run does that has yet to check and judge it."""
    monitor = site.monitor
    with below_prefect():
        read_batches(monitor, plan_reads(monitor, datetime.now(UTC), None), None)


def told(site):
    """The topic and event of each finding, in order."""
    findings = site.stored("findings").sort_values("sequence")
    return list(zip(findings.topic, findings.event, strict=True))
