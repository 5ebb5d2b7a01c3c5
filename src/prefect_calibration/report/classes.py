"""The section on each class against the rest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from prefect_calibration.assessment import privacy
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.verdicts import Result
from prefect_calibration.report import timeline
from prefect_calibration.report.back_test import grade_table
from prefect_calibration.report.figures import both_means, cases
from prefect_calibration.report.page import Block, Chart, Section
from prefect_calibration.report.sketches import curves_of_each
from prefect_calibration.text.grades import by_class


def class_sections(panel: Panel, history: Sequence[Result] = ()) -> list[Section]:
    if not panel.classes or privacy.is_withheld(panel):
        return []
    blocks: list[Block] = [
        *grade_table("Each class against the rest", "Class", by_class(panel), set()),
        curves_of_each(panel.classes, "class"),
    ]
    for name, each in panel.classes.items() if history else ():
        own = [_of_class(result, name) for result in history]
        draw = partial(timeline.plot_means, own)
        caption = "The two lines should move together."
        blocks.append(Chart(f"The share of {name}", caption, f"Now {both_means(each)}.", draw, 2.2))
    lead = (
        f"From {cases(panel)}. Each class is judged against the rest. The risks sum to 1, so a "
        "fault in one class shows in the others too, with the sign reversed."
    )
    return [Section("classes", "Classes", lead, blocks)]


def _of_class(result: Result, name: str) -> Result:
    corrected = result.corrected and result.corrected.classes.get(name)
    return replace(result, panel=result.panel.classes.get(name, result.panel), corrected=corrected)
