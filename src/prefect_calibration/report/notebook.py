"""A panel as a notebook shows it: the verdict, the measures and the two main charts."""

from prefect_calibration.report.blocks import Chart
from prefect_calibration.report.labels import undefined
from prefect_calibration.report.one_sample import sections, summarise
from prefect_calibration.report.page import TEMPLATES
from prefect_calibration.report.sample import metrics_table
from prefect_calibration.stats.panel import Panel


def notebook_html(panel: Panel) -> str:
    first = sections(panel)[0]
    return TEMPLATES.get_template("notebook.html").render(
        summary=summarise(panel),
        lead=first.lead,
        charts=[block for block in first.blocks if isinstance(block, Chart)][:2],
        measures=metrics_table(panel),
        notes=undefined(panel),
    )
