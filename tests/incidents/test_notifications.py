"""Which findings are due, given what people were last told."""

from datetime import date, timedelta

from prefect_calibration.incidents.notifications import incident_findings
from tests.alerts.samples import finding


def test_an_incident_is_withdrawn_only_once_its_window_has_been_judged_anew():
    opening = finding()
    told, day = {opening.topic: opening}, date.fromisoformat(opening.details["opened"])
    assert incident_findings([], told, date.max, judged_up_to=day - timedelta(weeks=1)) == []
    assert [each.event for each in incident_findings([], told, date.max, judged_up_to=day)] == [
        "closed"
    ]
