"""The bins of the monitor's features, which are cut once and then kept."""

from prefect_calibration.core.bins import Bins
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.job import Job
from prefect_calibration.sources.bins import cut_bins


def feature_bins(job: Job, reference: Window) -> dict[str, Bins]:
    """By feature. It may read the source, so no transaction of the store must be open."""
    features = job.monitor.features
    if not features:
        return {}
    with job.reading() as stored:
        known = stored.binned.bins(reference)
    if lacking := [name for name in features if name not in known]:
        rows = job.source.rows
        with job.source.connect() as connection:
            cut = cut_bins(connection, rows, reference, lacking)
        with job.writing() as stored:
            known = stored.binned.add_bins(reference, cut)
    return {name: known[name] for name in features}
