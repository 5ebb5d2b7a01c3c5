"""A version in sentences."""

from collections.abc import Iterator

from prefect_calibration.recalibration.versions import Evidence, Method, Version
from prefect_calibration.stats.kinds import KindName

METHODS: dict[Method, str] = {
    "intercept": "a new intercept",
    "intercept_and_slope": "a new intercept and slope",
    "cubic": "an increasing cubic",
}


def title(version: Version) -> str:
    return f"Recalibration {version.number} ({METHODS[version.method]})"


def announcement(version: Version, kind: KindName) -> str:
    """What people are told when a version becomes ready, goes live by itself, or is withdrawn."""
    name = title(version)
    evidence, last = version.evidence, version.changes[-1]
    if version.state not in ("ready", "active") or evidence is None:
        return f"{name} is {version.state}. {version.reason}"
    proof = next(change.reason for change in version.changes if change.evidence)
    news = "is ready for approval" if version.state == "ready" else f"is live from {last.day}"
    sentences = [f"{name} {news}.", proof, _means(evidence, kind), *_decisions(evidence)]
    return " ".join(sentences)


def _means(evidence: Evidence, kind: KindName) -> str:
    before, after = evidence.before.metrics, evidence.after.metrics
    values = (before["mean_prediction"], after["mean_prediction"], after["mean_outcome"])
    was, now, observed = (
        f"{(each.value or 0) * 100:.3g}%" if kind == "binary" else f"{each.value:,.5g}"
        for each in values
    )
    return f"The mean prediction goes from {was} to {now}, and {observed} was observed."


def _decisions(evidence: Evidence) -> Iterator[str]:
    rows = {f"{row['threshold'] * 100:g}%": row for row in evidence.thresholds}
    crossing = {at: row["up"] + row["down"] for at, row in rows.items()}
    if moved := [f"{share:.1%} at {at}" for at, share in crossing.items() if share]:
        yield f"The share who would cross a decision threshold is {', '.join(moved)}."
    if warning := lost_benefit(evidence):
        yield warning


def lost_benefit(evidence: Evidence) -> str | None:
    """The loss alone decides, so whoever approves must be told where decisions got worse."""
    fell = [
        f"{row['threshold'] * 100:g}%"
        for row in evidence.thresholds
        if row["net_benefit_after"] < row["net_benefit_before"]
    ]
    return f"It lowered net benefit at a threshold of {' or '.join(fell)}." if fell else None
