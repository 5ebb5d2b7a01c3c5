"""Whether a new version has fixed a fault that no calibration verdict speaks of."""

import numpy as np
import pytest

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.config.sections import Limit
from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Incident, Verdict
from prefect_calibration.core.windows import Window
from prefect_calibration.results.comparison import assess_version_fix
from tests.site import stream, week


@pytest.mark.parametrize("indicator", ["ranking", "limit:auc"])
@pytest.mark.parametrize(
    ("ranks", "weeks", "is_mended"), [(True, 4, True), (False, 4, False), (True, 1, None)]
)
def test_a_ranking_is_measured_again_once_there_are_enough_events(
    indicator, ranks, weeks, is_mended
):
    frame = stream(weeks, 300)
    risk = (
        frame["risk"].to_numpy() if ranks else np.random.default_rng(0).permutation(frame["risk"])
    )
    rows = Tally.of(risk, frame["died"])
    tallies = {week(n): rows[300 * n : 300 * (n + 1)] for n in range(weeks)}
    verdicts = [Verdict(Window(week(n), week(n + 1)), "ok", [""]) for n in range(weeks)]
    details = {"version": "v1", "reference_ranking": 0.76, "reference": 0.76}
    evidence = Evidence.from_dict({"indicator": indicator, **details})
    incident = Incident("drift", "v1 / all", indicator, week(-3), week(-3), [], evidence, week(0))
    rule = AlarmRule(limits={"auc": Limit(max_drop=0.08)})
    assert (
        assess_version_fix(rule, incident, Series(model="v2"), verdicts, tallies).is_mended
        is is_mended
    )
