"""Recognises the grades of a rating scale, and gives each one a traffic light."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import TypeVar

from prefect_calibration.core.panel import Panel
from prefect_calibration.core.small_groups import is_small

T = TypeVar("T")
AMBER_BELOW, RED_BELOW = 0.05, 0.01
"""The p-values of the one-sided Jeffreys test below which a grade's light is amber, and red."""


def traffic_light(p_value: float | None) -> str:
    """Return the traffic light for the Jeffreys test of whether a grade's risk is understated.

    >>> [traffic_light(p) for p in (0.001, 0.03, 0.4, 0.999, None)]
    ['Red', 'Amber', 'Green', 'Green (overstated)', '-']
    """
    if p_value is None:
        return "-"
    if p_value < AMBER_BELOW:
        return "Red" if p_value < RED_BELOW else "Amber"
    return "Green (overstated)" if p_value > 1 - RED_BELOW else "Green"


def by_column(segments: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Group segments by their column. The segments of one column add up to the whole sample."""
    columns: dict[str, dict[str, T]] = defaultdict(dict)
    for name, each in segments.items():
        columns[name.rpartition("=")[0].partition("=")[0]][name] = each
    return dict(columns)


def as_rating_scale(segments: Mapping[str, Panel]) -> dict[str, Panel]:
    """Return the segments of one column in order of risk if they are grades, or else nothing.

    They are grades if their ranges of predicted risk do not overlap.
    """
    filled = {name: each for name, each in segments.items() if each.rows}
    if len(filled) < 2 or any("jeffreys_p" not in each.metrics for each in filled.values()):
        return {}
    ranges = {name: _score_range(each) for name, each in filled.items()}
    ordered = sorted(ranges, key=ranges.__getitem__)
    is_scale = all(ranges[low][1] <= ranges[high][0] for low, high in pairwise(ordered))
    is_scale &= ranges[ordered[0]] != ranges[ordered[-1]]
    return {name: filled[name] for name in ordered} if is_scale else {}


def grade_lights(panel: Panel) -> dict[str, str]:
    """Return the traffic light of each grade that is large enough to name, in order of risk."""
    for segments in by_column(panel.segments).values():
        if grades := as_rating_scale(segments):
            return {
                name: traffic_light(each.metrics["jeffreys_p"].value)
                for name, each in grades.items()
                if not is_small(each.rows)
            }
    table = panel.tables.get("scores", {})
    if len(table.get("jeffreys_p", ())) < 2:
        return {}
    scores = zip(table["predicted"], table["rows"], table["jeffreys_p"], strict=True)
    return {f"{risk:.6g}": traffic_light(p) for risk, rows, p in scores if not is_small(rows or 0)}


def is_graded(panel: Panel) -> bool:
    """Return whether a sample has only a few distinct scores, or segments that are grades."""
    has_few_scores = len(panel.tables.get("scores", {}).get("rows", ())) > 1
    return has_few_scores or any(map(as_rating_scale, by_column(panel.segments).values()))


def _score_range(panel: Panel) -> tuple[float, float]:
    mean = panel.metrics["mean_prediction"].value or 0
    deciles = panel.tables.get("deciles", {"lowest": [mean], "highest": [mean]})
    return deciles["lowest"][0] or 0, deciles["highest"][-1] or 0
