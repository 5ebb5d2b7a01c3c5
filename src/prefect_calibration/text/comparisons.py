"""What is said of a challenger."""

from prefect_calibration.core.panel import Comparison, Estimate
from prefect_calibration.families.base import Family
from prefect_calibration.text.figures import interval, number, people

_LABELS = {
    "log_loss": "Log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "mse": "Mean squared error",
    "deviance": "Mean deviance",
}
HEADINGS = ("Challenger minus champion", "Difference", "95% interval", "Better is")


def signed(value: float | None) -> str:
    return f"{'+' if value and value > 0 else ''}{number(value)}"


def difference_rows(comparison: Comparison) -> list[list[str]]:
    return [
        [
            _LABELS.get(name) or f"Net benefit at {name.rpartition('_')[2]}",
            signed(estimate.value),
            interval(estimate, signed),
            "higher" if name.startswith(("auc", "net_benefit")) else "lower",
        ]
        for name, estimate in comparison.difference.items()
    ]


def rows_compared(comparison: Comparison) -> str:
    said = f"Compared on {people(comparison.rows)} rows."
    if comparison.not_scored:
        said += f" Left out of both sides, for want of its score: {people(comparison.not_scored)}."
    return said


def conclusion(name: str, family: Family, loss: Estimate, verdict: str, doubt: str = "") -> str:
    """One sentence. `doubt` says why nothing can be concluded yet."""
    if loss.value is None or (verdict == "unknown" and not loss.value):
        why = loss.reason or "so far its scores do exactly as well"
        return f"Whether {name} is better is not yet known: {why}."
    figure = f"its {family.words.loss} is {number(abs(loss.value))} "
    figure += "lower" if loss.value < 0 else "higher"
    if loss.lower is not None:
        figure += f" (95% interval of the difference: {interval(loss, signed)})"
    if verdict != "unknown":
        return f"{name} is {verdict} than the champion: {figure}."
    return f"Whether {name} is better is not yet known: {figure}, {doubt or 'which may be chance'}."
