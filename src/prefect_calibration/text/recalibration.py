"""What is said about a recalibration."""

from collections.abc import Iterator

from prefect_calibration.core.decisions import TrialResult
from prefect_calibration.families import FAMILIES
from prefect_calibration.maps.register import Version
from prefect_calibration.text.figures import side_by_side
from prefect_calibration.text.labels import method_label


def title(version: Version) -> str:
    return f"Recalibration {version.number} ({method_label(version.method, version.map.scale)})"


def announcement(version: Version) -> str:
    """What people are told when a version is ready or withdrawn, or starts or ends by itself."""
    name = title(version)
    evidence, last = version.evidence, version.decisions[-1]
    if version.state not in ("ready", "active") or evidence is None:
        return f"{name} is {version.state}. {version.reason}"
    proof = next(decision.reason for decision in version.decisions if decision.evidence)
    news = "is ready for approval" if version.state == "ready" else f"is live from {last.day}"
    sentences = [f"{name} {news}.", proof, _means(evidence), *_decisions(evidence)]
    return " ".join(sentences)


def _means(evidence: TrialResult) -> str:
    before, after = evidence.before.metrics, evidence.after.metrics
    values = (before["mean_prediction"], after["mean_prediction"], after["mean_outcome"])
    was, now, observed = side_by_side(
        FAMILIES[evidence.after.kind], *(each.value or 0 for each in values)
    )
    return f"The mean prediction goes from {was} to {now}, and {observed} was observed."


def _decisions(evidence: TrialResult) -> Iterator[str]:
    rows = {f"{row['threshold'] * 100:g}%": row for row in evidence.thresholds}
    crossing = {at: row["up"] + row["down"] for at, row in rows.items()}
    if moved := [f"{share:.1%} at {at}" for at, share in crossing.items() if share]:
        yield f"The share who would cross a decision threshold is {', '.join(moved)}."
    if warning := lost_benefit(evidence):
        yield warning


def lost_benefit(evidence: TrialResult) -> str | None:
    """The loss alone decides, so whoever approves must be told where decisions got worse."""
    fell = [
        f"{row['threshold'] * 100:g}%"
        for row in evidence.thresholds
        if row["net_benefit_after"] < row["net_benefit_before"]
    ]
    return f"It lowered net benefit at a threshold of {' or '.join(fell)}." if fell else None
