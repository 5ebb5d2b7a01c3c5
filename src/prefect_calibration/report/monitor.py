"""A monitor's report, section by section."""

from datetime import timedelta

from prefect_calibration.report.back_test import monitor_back_tests
from prefect_calibration.report.cause import cause_sections
from prefect_calibration.report.challengers import model_sections
from prefect_calibration.report.classes import class_sections
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.fairness import fairness
from prefect_calibration.report.figures import cases
from prefect_calibration.report.over_time import over_time
from prefect_calibration.report.page import Page, Section
from prefect_calibration.report.provenance import provenance
from prefect_calibration.report.recalibration import recalibration
from prefect_calibration.report.recent import recent_sections
from prefect_calibration.report.review import period_name, record
from prefect_calibration.report.sample import panel_sections
from prefect_calibration.report.segments import segments
from prefect_calibration.report.verdict import summarise
from prefect_calibration.text.figures import day, days


def monitor_page(contents: Contents, stamp: str = "", home: str | None = None) -> Page:
    sections = []
    if contents.history:
        sections = [*cause_sections(contents), over_time(contents), *_now(contents)]
        sections += [segments(contents), *fairness(contents)]
        sections += model_sections(contents.monitor.family, contents.field)
        sections += monitor_back_tests(contents)
    name, family = contents.monitor.name, contents.monitor.family
    if contents.period:
        sections = [record(contents), *sections, provenance(contents)]
        subject = f"Review {period_name(contents.period)}"
        return Page(name, family, summarise(contents), sections, stamp, subject, home)
    # What is open there is the news, and otherwise the verdicts come first.
    is_news = any(incident.is_recent for incident in contents.open_incidents)
    place = 0 if is_news else len(sections)
    sections[place:place] = recent_sections(contents)
    if contents.history or contents.recalibrations.versions:
        sections.append(recalibration(contents))
    sections.append(provenance(contents))
    subject = f"As of {day(contents.as_of)}" if contents.as_of else Page.subject
    return Page(name, family, summarise(contents), sections, stamp, subject, home)


def _now(contents: Contents) -> list[Section]:
    now, reference = contents.now, contents.reference
    if now is None:
        return []
    when = "in the period" if contents.period else "now"
    lead = f"{'The period' if contents.period else 'Now'} is {days(now.span)}: {cases(now.panel)}."
    if reference:
        lead += f" The reference is {days(reference.span)}: {cases(reference.panel)}."
    if version := contents.recalibrations.live_on(now.span.end - timedelta(days=1)):
        lead += (
            f" Predictions are as corrected by recalibration {version.number}, while it was live."
        )
    title = f"Calibration {when}{', against the reference' if reference else ''}"
    sections = panel_sections(now.panel, contents.reference_panel, title, lead)
    return [*sections, *class_sections(now.panel, contents.history)]
