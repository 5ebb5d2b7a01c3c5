"""A panel's figures as text, with small groups withheld."""

from prefect_calibration.assessment import privacy
from prefect_calibration.core.panel import Panel
from prefect_calibration.families import FAMILIES
from prefect_calibration.text.figures import Show, counted, outcome_format, people, ratio


def value(panel: Panel, metric: str, show: Show = ratio) -> str:
    return show(privacy.metrics(panel)[metric].value)


def means(panel: Panel) -> list[str]:
    """The mean prediction and the mean outcome."""
    show = outcome_format(FAMILIES[panel.kind])
    return [value(panel, name, show) for name in ("mean_prediction", "mean_outcome")]


def both_means(panel: Panel) -> str:
    return "{} predicted, {} observed".format(*means(panel))


def cases(panel: Panel) -> str:
    has_events = panel.events is not None and not privacy.is_withheld(panel)
    events = f" with {counted(panel.events or 0, 'event')}" if has_events else ""
    return f"{people(panel.rows)} cases{events}"
