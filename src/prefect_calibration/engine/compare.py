"""Tells people, once, whether a new model version fixed a fault, and of a better challenger."""

from prefect_calibration.engine.job import Job
from prefect_calibration.results.comparison import comparison_news


def compare_models(job: Job) -> None:
    """Tell people, once, whether a new version mended a fault, and of a better challenger."""
    with job.writing() as stored:
        found = list(comparison_news(stored, stored.outbox.told()))
        stored.outbox.add(found, muted=not job.alerts)
    for each in found:
        job.host.log.info(each.text)
