"""The heart of a monitoring run: plan, read, check, judge."""

from datetime import date, datetime

from prefect_calibration.config import Monitor
from prefect_calibration.flows.reads import read_batches
from prefect_calibration.tasks.check import check_quality
from prefect_calibration.tasks.common import logger
from prefect_calibration.tasks.judge import judge_windows
from prefect_calibration.tasks.plan import plan_reads


def catch_up(monitor: Monitor, as_of: datetime, since: date | None, *, muted: bool) -> list[str]:
    """Bring the store up to `as_of`. Returns what the user should know about the source."""
    plan = plan_reads(monitor, as_of, since)
    outcomes = read_batches(monitor, plan, since)
    notes = list(plan.extent.notes())
    if purged := sorted(start for each in outcomes for start in each.purged):
        notes.append(
            f"The source has lost rows of windows from {purged[0]} to {purged[-1]}, so their "
            f"stored results are kept. If that was a correction, run with --since {purged[0]}."
        )
    for note in notes:
        logger().warning(note)
    logger().info(f"New or changed windows: {sum(len(each.saved) for each in outcomes)}.")
    # Once is enough, unless another run changes a window between the check and the verdict.
    while plan.start and (checks := check_quality(monitor, plan.start, plan.extent.last_event)):
        findings = judge_windows(monitor, checks, muted)
        for finding in findings or ():
            details = finding.details
            logger().warning(f"Incident {finding.event} ({details['segment']}): {details['text']}")
        if findings is not None:
            break
    return notes
