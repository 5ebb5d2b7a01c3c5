"""One step of a run on its own, and what runs have told."""

from datetime import UTC, datetime

from prefect_calibration.engine.pipeline import read_planned
from prefect_calibration.engine.plan import plan_reads
from tests.site import created


def read_without_judging(site):
    """Store what has changed, as a run does that has yet to check and judge it."""
    with created(site.monitor) as job:
        read_planned(job, plan_reads(job, datetime.now(UTC), None))


def told(site):
    """The topic and event of each finding, in order."""
    findings = site.stored("findings").sort_values("sequence")
    return list(zip(findings.topic, findings.event, strict=True))
