"""The quality gate: which windows are fit to be judged."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import date

import pandas as pd
from great_expectations.expectations import ExpectColumnPairValuesAToBeGreaterThanB

from prefect_calibration.config import Monitor
from prefect_calibration.quality.expect import quiet_context
from prefect_calibration.quality.limits import limits
from prefect_calibration.readings import Profile
from prefect_calibration.windows import Window


def find_problems(
    monitor: Monitor, profiles: Mapping[Window, Profile], last_event: date | None = None
) -> dict[date, dict[str, list[str]]]:
    """Reasons by window start and segment. It sees counts that the database made, not rows."""
    checked = list(limits(monitor, profiles, last_event))
    if not checked:
        return {}
    frame = pd.DataFrame([(limit.allowed, limit.found) for limit in checked], dtype=float)
    frame.columns = pd.Index(["allowed", "found"])
    within_limit = ExpectColumnPairValuesAToBeGreaterThanB(
        column_A="allowed", column_B="found", or_equal=True
    )
    with quiet_context() as context:
        batch = context.data_sources.pandas_default.read_dataframe(frame)
        result = batch.validate(within_limit, result_format="COMPLETE")
    problems: dict[date, dict[str, list[str]]] = defaultdict(dict)
    for i in result.result["unexpected_index_list"]:
        problems[checked[i].start].setdefault(checked[i].segment, []).append(checked[i].reason)
    return dict(problems)
