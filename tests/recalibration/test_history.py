from types import SimpleNamespace

from prefect_calibration.core.evidence import Evidence
from prefect_calibration.core.verdicts import Incident
from prefect_calibration.core.windows import Window
from prefect_calibration.recalibration.history import open_calibration_incidents
from tests.site import week


def test_a_limit_on_the_ranking_calls_for_no_recalibration():
    metrics = ("auc", "gini", "average_precision", "brier")
    found = [
        Incident("drift", "all", f"limit:{each}", week(1), week(1), [], Evidence())
        for each in metrics
    ]
    assert (
        open_calibration_incidents(SimpleNamespace(incidents=found), Window(week(2), week(3)))
        == found[-1:]
    )
