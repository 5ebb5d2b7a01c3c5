"""The table of a monitor's incidents."""

from prefect_calibration.core.series import ALL
from prefect_calibration.report import privacy
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.page import Table
from prefect_calibration.text.figures import day, first_sentence
from prefect_calibration.text.incidents import ownership
from prefect_calibration.text.labels import STATUSES


def incident_table(contents: Contents, most: int) -> list[Table]:
    ordered = sorted(
        contents.incidents,
        key=lambda i: (i.closed is None, i.segment == ALL, i.opened),
        reverse=True,
    )
    rows = []
    for incident in ordered[:most]:
        finding = contents.finding(incident)
        if incident.segment != ALL:
            finding = first_sentence(finding)
        elif incident.ending and finding != privacy.WITHHELD:
            finding += f" {incident.ending}"
        if incident.withdrawn and incident.withdrawn not in finding:
            finding += f" {incident.withdrawn}"
        if incident.found_at:
            finding += f" A run found it on {day(incident.found_at.date())}."
        if incident.acknowledged:
            finding += f" {ownership(incident.acknowledged)}"
        state = f"Closed {day(incident.closed)}" if incident.closed else "Still open"
        state = "Withdrawn" if incident.withdrawn else state
        kind = STATUSES[incident.kind]
        where = contents.whom(incident.segment)
        rows.append([day(incident.since), day(incident.opened), state, f"{kind}: {where}", finding])
    caption = ""
    if len(ordered) > len(rows):
        caption = f"{len(rows)} of {len(ordered):,}. The command “incidents” lists them all."
    headings = ["Began", "Found in", "State", "Incident", "What was found at the time"]
    return [Table("Incidents", headings, rows, caption, is_wide=True)] if rows else []
