"""How the report differs between a model of risks and a model of amounts."""

from collections.abc import Callable
from dataclasses import dataclass

from prefect_calibration.report.blocks import Section
from prefect_calibration.report.labels import Show, number, percent
from prefect_calibration.report.sample import amount_sections, risk_sections
from prefect_calibration.stats.kinds import KindName
from prefect_calibration.stats.panel import Panel


@dataclass(frozen=True)
class View:
    """
    Attributes:
        show: writes a prediction or a mean outcome.
        level, ranking: the metrics that stand for these.
        tracks: the title and caption of each metric that is drawn over time.
    """

    sections: Callable[[Panel, Panel | None, str, str], list[Section]]
    show: Show
    level: str
    ranking: str
    means: str
    top_tenth: str
    tracks: dict[str, tuple[str, str]]


_SLOPE = (
    "Spread: the calibration slope",
    "Below 1 the predictions are too extreme; above 1, not extreme enough.",
)

VIEWS: dict[KindName, View] = {
    "binary": View(
        risk_sections,
        percent,
        level="citl",
        ranking="auc",
        means="Event rate",
        top_tenth="the highest-risk tenth",
        tracks={
            "citl": (
                "Level: calibration-in-the-large",
                "In log odds. Below 0 the model overstates risk; above 0 it understates it.",
            ),
            "slope": _SLOPE,
            "hl_p": (
                "Fit: the Hosmer-Lemeshow test",
                "Below the dotted line the misfit is more than chance. Even a perfect model "
                "dips there one time in twenty. The lowest row is 1e-6 or less.",
            ),
            "auc": (
                "Ranking: the AUC",
                "1 is a perfect ranking and 0.5 a coin toss. Recalibration cannot raise it.",
            ),
        },
    ),
    "regression": View(
        amount_sections,
        number,
        level="bias",
        ranking="r2",
        means="Mean outcome",
        top_tenth="the tenth with the highest predictions",
        tracks={
            "bias": (
                "Level: the bias",
                "Above 0 the model predicts too much on average; below 0, too little.",
            ),
            "slope": _SLOPE,
            "r2": (
                "Variation explained: R²",
                "1 is perfect; 0 is no better than predicting the window's mean for everyone.",
            ),
            "rmse": ("Typical error: the RMSE", "In the outcome's own units. Lower is better."),
        },
    ),
}
