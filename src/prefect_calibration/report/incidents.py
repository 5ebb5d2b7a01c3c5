"""The table of a monitor's incidents."""

from prefect_calibration.assessment import privacy
from prefect_calibration.core.series import ALL
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.page import Table
from prefect_calibration.text.figures import day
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
        said = contents.disclosure.finding(incident)
        if incident.segment != ALL:
            said = said[:1]
        elif incident.ending and said != [privacy.WITHHELD]:
            said.append(incident.ending)
        if incident.withdrawn and incident.withdrawn not in said:
            said.append(incident.withdrawn)
        if incident.found_at:
            said.append(f"A run found it on {day(incident.found_at.date())}.")
        if incident.acknowledged:
            said.append(ownership(incident.acknowledged))
        finding = " ".join(said)
        state = f"Closed {day(incident.closed)}" if incident.closed else "Still open"
        state = "Withdrawn" if incident.withdrawn else state
        kind = STATUSES[incident.kind]
        where = contents.disclosure.whom(incident.segment)
        rows.append([day(incident.since), day(incident.opened), state, f"{kind}: {where}", finding])
    caption = ""
    if len(ordered) > len(rows):
        caption = f"{len(rows)} of {len(ordered):,}. The command “incidents” lists them all."
    headings = ["Began", "Found in", "State", "Incident", "What was found at the time"]
    return [Table("Incidents", headings, rows, caption, is_wide=True)] if rows else []
