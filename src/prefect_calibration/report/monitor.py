"""A monitor's report, section by section."""

from datetime import timedelta

from prefect_calibration.report.blocks import Section
from prefect_calibration.report.figures import cases
from prefect_calibration.report.kinds import VIEWS
from prefect_calibration.report.labels import days
from prefect_calibration.report.over_time import over_time
from prefect_calibration.report.page import Page
from prefect_calibration.report.provenance import provenance
from prefect_calibration.report.recalibration import recalibration
from prefect_calibration.report.record import Record
from prefect_calibration.report.segments import segments
from prefect_calibration.report.verdict import summarise


def monitor_page(record: Record, stamp: str = "") -> Page:
    sections = []
    if record.history:
        sections = [over_time(record), *_now(record), segments(record)]
    if record.history or record.recalibrations.versions:
        sections.append(recalibration(record))
    sections.append(provenance(record))
    return Page(record.monitor.name, summarise(record), sections, stamp)


def _now(record: Record) -> list[Section]:
    now, reference = record.now, record.reference
    if now is None:
        return []
    lead = f"Now is {days(now.span)}: {cases(now.panel)}."
    if reference:
        lead += f" The reference is {days(reference.span)}: {cases(reference.panel)}."
    if version := record.recalibrations.live_on(now.span.end - timedelta(days=1)):
        lead += (
            f" Predictions are as corrected by recalibration {version.number}, while it was live."
        )
    title = "Calibration now, against the reference" if reference else "Calibration now"
    return VIEWS[now.panel.kind].sections(now.panel, record.reference_panel, title, lead)
