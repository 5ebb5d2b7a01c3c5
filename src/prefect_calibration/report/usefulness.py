"""The section on ranking, and on whether acting on the model does good."""

from functools import partial

import numpy as np

from prefect_calibration.core.panel import Panel
from prefect_calibration.report import charts, privacy
from prefect_calibration.report.blocks import Block, Chart, Section
from prefect_calibration.report.figures import column_table, tenths, value
from prefect_calibration.text.figures import percent
from prefect_calibration.text.labels import RIVALS


def usefulness(panel: Panel, reference: Panel | None) -> Section:
    auc = privacy.metrics(panel)["auc"].value
    lead = "The ranking cannot be measured on these cases."
    if auc is not None:
        before = f", against {value(reference, 'auc')} in the reference" if reference else ""
        lead = (
            f"Given one case with the event and one without, the model ranks them rightly "
            f"{auc:.0%} of the time: an AUC of {auc:.2f} ({panel.auc_band}){before}."
        )
    worse = _rivals(panel)
    blocks: list[Block] = [
        Chart(
            "ROC curve",
            "The nearer to the top left corner, the better the ranking.",
            lead,
            partial(charts.plot_roc, panel, reference),
        ),
        Chart(
            "Precision and recall",
            "Higher is better. It also falls when the event becomes rarer.",
            f"Average precision is {value(panel, 'average_precision')}.",
            partial(charts.plot_precision_recall, panel, reference),
        ),
        Chart(
            "Decision curve",
            "The model is worth acting on at thresholds where its line is above both others.",
            " ".join(worse) or "No blanket policy was found to beat the model at any threshold.",
            partial(charts.plot_decision_curve, panel),
        ),
        *column_table(
            "At the decision thresholds",
            privacy.table(panel, "thresholds"),
            {
                "threshold": ("Threshold", percent),
                "share_flagged": ("Flagged", percent),
                "sensitivity": ("Sens.", percent),
                "specificity": ("Spec.", percent),
                "ppv": ("PPV", percent),
                "net_benefit": ("Benefit", lambda share: tenths(share and share * 1000)),
            },
            "Benefit is true positives per 1,000 cases, net of the harm of false ones. "
            f"A threshold that sets apart {privacy.TOO_FEW} is left out. " + " ".join(worse),
        ),
    ]
    return Section("ranking", "Ranking and usefulness", lead, blocks)


def _rivals(panel: Panel) -> list[str]:
    """Where a blanket policy beats the model, among the thresholds that are drawn."""
    drawn = privacy.table(panel, "decision_curve").get("threshold", np.empty(0))
    said = []
    for name, rival in RIVALS.items():
        spans = privacy.table(panel, name)
        listed = [
            " to ".join(f"{at * 100:g}%" for at in np.unique(inside[[0, -1]]))
            for low, high in zip(spans.get("lowest", ()), spans.get("highest", ()), strict=True)
            if len(inside := drawn[(drawn >= low) & (drawn <= high)])
        ]
        if listed:
            said.append(f"On these cases the model does worse than {rival} at {', '.join(listed)}.")
    return said
