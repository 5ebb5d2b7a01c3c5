"""Suppresses statistics about small groups of people in tables, charts and sentences.

A count is small if it is above zero and below `privacy.min_group`. The docstrings here use that
setting's default, ten.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import TypeVar

import numpy as np

from prefect_calibration.assessment.grades import as_rating_scale, by_column, traffic_light
from prefect_calibration.core.evidence import CalibrationEvidence, Evidence
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.series import ALL, Series
from prefect_calibration.core.small_groups import is_small, min_group, too_few
from prefect_calibration.core.tally import Floats, Ints
from prefect_calibration.core.verdicts import CALIBRATION_KINDS, Incident, WindowResult
from prefect_calibration.core.window_data import RowCounts
from prefect_calibration.families import FAMILIES
from prefect_calibration.stats.discrimination import threshold_metric_name
from prefect_calibration.stats.features import Contrast
from prefect_calibration.stats.stack import wilson_interval
from prefect_calibration.text.calibration import with_cause
from prefect_calibration.text.formatting import format_day

SMALL_SEGMENT = "a small segment"

K = TypeVar("K")
Columns = dict[str, Floats]
"""A table, as one array of values for each column name."""


def must_suppress(panel: Panel) -> bool:
    """Return whether a panel's statistics must be suppressed to protect a small group.

    They must be if its rows, events or non-events number one to nine, or if they would reveal such
    a count in another group.
    """
    return panel.is_withheld or _any_small(counts_of(panel))


def counts_of(panel: Panel) -> Floats:
    """Return a panel's numbers of rows, events and non-events. A claim counts as an event."""
    if panel.events is None:
        return np.array([panel.rows, FAMILIES[panel.kind].panel_sample_size(panel), 0], float)
    return np.array([panel.rows, panel.events, panel.rows - panel.events], float)


def reveals_rest(part: Panel, whole: Panel) -> bool:
    """Return whether subtracting a part's counts from the whole's would leave a small count."""
    return _any_small(counts_of(whole) - counts_of(part))


def groups_to_withhold(counts: Mapping[K, Floats], importance: Mapping[K, int]) -> set[K]:
    """Return which groups to hide, among groups that add up to a total that is shown.

    Every small group is hidden. A reader could still find its count by subtracting the others from
    the total, so more groups are hidden until the hidden ones add up to no small count. This is
    complementary suppression.

    Args:
        counts: Each group's counts, such as its rows, events and non-events.
        importance: A positive number for each group that should be hidden only as a last resort.
            Among equally important groups, the one with the fewest events is hidden first.

    >>> events = {"A": 0, "B": 3, "C": 25, "D": 40}
    >>> counts = {grade: np.array([500, n, 500 - n]) for grade, n in events.items()}
    >>> sorted(groups_to_withhold(counts, {})), sorted(groups_to_withhold(counts, {"C": 1}))
    (['B', 'C'], ['B', 'D'])
    """
    hidden = {name for name, each in counts.items() if _any_small(each)}
    for name in sorted(counts, key=lambda name: (importance.get(name, 0), *counts[name][1::-1])):
        total = np.sum([0 * counts[name], *(counts[each] for each in hidden)], axis=0)
        if any(is_small(round(n)) and own for n, own in zip(total, counts[name], strict=True)):
            hidden.add(name)
    return hidden


def protect(panel: Panel, *leading: str | None) -> Panel:
    """Decide what a page withholds, and return the panel with those segments and classes marked.

    Every part of the page must use the result, so that none prints what another hides.

    Args:
        leading: The segment and the class that the page's verdict is about. They are the last to
            be hidden, and the grades that fail the back-test come next.
    """

    def marked(groups: Mapping[str, Panel]) -> dict[str, Panel]:
        importance = {
            name: 3
            if name in leading
            else _failure_rank(each.metrics.get("jeffreys_p", Estimate()).value)
            for name, each in groups.items()
        }
        hidden = groups_to_withhold({k: counts_of(v) for k, v in groups.items()}, importance)
        return {name: replace(each, is_withheld=name in hidden) for name, each in groups.items()}

    segments, cuts = dict(panel.segments), set[int]()
    for groups in by_column(panel.segments).values():
        segments |= marked(groups)
        if grades := as_rating_scale({name: segments[name] for name in groups}):
            counts = np.array([counts_of(each) for each in grades.values()])
            cuts |= _revealing_cuts(counts, [each.is_withheld for each in grades.values()])
    return replace(
        panel, segments=segments, classes=marked(panel.classes), withheld_cuts=frozenset(cuts)
    )


def withheld_scores(panel: Panel) -> set[int]:
    """Return the positions, in the panel's table of distinct scores, of the grades to hide."""
    table = panel.tables.get("scores", {})
    importance = dict(enumerate(map(_failure_rank, table.get("jeffreys_p", ()))))
    return groups_to_withhold(dict(enumerate(_table_counts(panel, "scores"))), importance)


def _failure_rank(p_value: float | None) -> int:
    """Return 2 for a grade whose traffic light is red, 1 if it is amber, and 0 otherwise."""
    return {"Red": 2, "Amber": 1}.get(traffic_light(p_value), 0)


def _table_counts(panel: Panel, name: str) -> Floats:
    """Return the rows, events and non-events in each band of one of a panel's tables."""
    table = panel.tables.get(name, {})
    events = np.array(table["events"], float) if "events" in table else None
    return _counts_by_outcome(np.array(table.get("rows", ()), float), events)


def _revealing_cuts(counts: Floats, is_hidden: Sequence[bool]) -> set[int]:
    """Return the places between bands of scores at which a cut would reveal a hidden band.

    A table that is cut between two bands gives the totals on each side. Subtracting the bands that
    are shown then gives the totals of the hidden ones on each side, which must not be small.

    Args:
        counts: The counts of each band, from the lowest scores to the highest.

    Returns:
        Each place as the number of rows below it.
    """
    if not any(is_hidden):
        return set()
    allowed = set(merged_group_starts(counts * np.array(is_hidden)[:, None]).tolist())
    rows_below = np.cumsum(counts[:, 0]) - counts[:, 0]
    return {round(rows) for index, rows in enumerate(rows_below) if index not in allowed}


def _forbidden_cuts(panel: Panel) -> set[int]:
    """Return the numbers of lowest-scoring rows whose outcomes no table or chart may add up."""
    grades, deciles = _table_counts(panel, "scores"), _table_counts(panel, "deciles")
    hidden = withheld_scores(panel)
    return {
        *panel.withheld_cuts,
        *_revealing_cuts(grades, [index in hidden for index in range(len(grades))]),
        *_revealing_cuts(deciles, [True] * len(deciles)),
    }


def suppression_notice(claim: str = "") -> str:
    """Return the sentence that stands in for figures, after an optional claim without figures."""
    notice = f"figures are withheld, because they would describe {too_few()}."
    return f"{claim}. The {notice}" if claim else f"The {notice}"


def safe_metrics(panel: Panel) -> dict[str, Estimate]:
    """Return the panel's metrics, with each left undefined if the panel describes a small group."""
    if must_suppress(panel):
        return dict.fromkeys(panel.metrics, Estimate(reason=f"it would single out {too_few()}"))
    return panel.metrics


def safe_trend_metric(panel: Panel, metric: str) -> Estimate:
    """Return one metric of a window's panel for a chart over time, suppressed if necessary.

    Every metric is suppressed if the panel has fewer than ten rows. If only its events or its
    non-events are a small group, only the event rate, the O/E ratio and the intercept are, because
    their number follows from each of those.
    """
    is_safe = metric not in ("mean_outcome", "oe_ratio", "citl") and not is_small(panel.rows)
    return (panel.metrics if is_safe else safe_metrics(panel)).get(metric, Estimate())


def safe_table(panel: Panel, name: str) -> Columns:
    """Return one of a panel's tables, with small groups merged or removed so that it can be shown.

    The result is empty if the panel has no such table or if none of it may be shown. An undefined
    value is NaN.
    """
    if not panel.rows or must_suppress(panel) or name not in panel.tables:
        return {}
    columns = {key: np.array(column, dtype=float) for key, column in panel.tables[name].items()}
    return _SUPPRESSION_BY_TABLE[name](columns, panel) if name in _SUPPRESSION_BY_TABLE else columns


def safe_estimate(panel: Panel, metric: str, threshold: float | None = None) -> Estimate:
    """Return a panel's metric, or an undefined estimate if the metric would reveal a small group.

    Args:
        threshold: The decision threshold, for a metric such as sensitivity that needs one.
    """
    if threshold is None:
        return safe_metrics(panel)[metric]
    # The share of flagged cases reveals no outcomes, so the number of events is ignored for it.
    shown = safe_table(
        replace(panel, events=None) if metric == "share_flagged" else panel, "thresholds"
    )
    if (
        not shown
        or np.isnan(shown[metric][np.isclose(shown["threshold"], threshold, atol=0)]).all()
    ):
        return Estimate(reason=f"it would single out {too_few()}")
    return panel.metrics.get(
        threshold_metric_name(metric, threshold), Estimate(reason="it was not measured")
    )


def safe_score_histogram(panel: Panel, outcome: str) -> tuple[Floats, Floats] | None:
    """Return a histogram of the scores of the events, or of the non-events.

    A bar with one to nine people is merged into its neighbours.

    Args:
        outcome: Either `events` or `non_events`.

    Returns:
        The bin edges and the count in each bin, or None if the histogram must be suppressed.
    """
    bins = safe_table(panel, "distribution")
    if not bins or bins[outcome].sum() < max(min_group(), 1):
        return None
    starts = _safe_starts(bins[outcome][:, None], bins["events"] + bins["non_events"], panel)
    edges = np.append(bins["lowest"][starts], bins["highest"][-1])
    return edges, np.add.reduceat(bins[outcome], starts)


def safe_density(panel: Panel) -> tuple[Floats, Floats]:
    """Return a 2-D histogram of actual against predicted values, with small counts set to zero.

    Each square of the histogram that has fewer than ten rows is set to zero. If that would hide
    more than 20% of the rows, the squares are made two or, failing that, three times as wide.

    Returns:
        The bin edges, which both axes share, and the row counts with axes (actual, predicted).
    """
    squares = safe_table(panel, "density")
    if not squares:
        return np.zeros(1), np.zeros((0, 0))
    edges = safe_table(panel, "density_edges")["edge"]
    for bins_per_side in (1, 2, 3):
        cuts = np.append(np.arange(0, len(edges) - 1, bins_per_side), len(edges) - 1)
        observed_bins, predicted_bins = squares["observed_bin"], squares["predicted_bin"]
        rows = np.histogram2d(observed_bins, predicted_bins, [cuts, cuts], weights=squares["rows"])[
            0
        ]
        rows[rows < min_group()] = 0
        if rows.sum() >= 0.8 * panel.rows:
            break
    return edges[cuts], rows


def safe_contrasts(candidates: Sequence[Contrast]) -> list[Contrast]:
    """Return the feature contrasts that reveal no small group.

    A contrast compares a feature between the highest-scoring tenth of the rows and the other rows.
    """
    return [each for each in candidates if not _reveals_small_group(each)]


def safe_sentences(texts: Sequence[str], evidence: Evidence, people: int) -> list[str]:
    """Return `texts`, or a notice of suppression if those sentences describe a small group.

    Args:
        texts: The sentences of a verdict or incident.
        evidence: The evidence behind the sentences. Its row count and event rate are checked.
        people: The row count to use if the evidence has none.
    """
    return [notice_for(evidence)] if describes_small_group(evidence, people) else list(texts)


def describes_small_group(evidence: Evidence, people: int) -> bool:
    """Return whether evidence is about a small group. `people` stands in for a missing count."""
    rows = evidence.rows or people
    observed = evidence.observed if isinstance(evidence, CalibrationEvidence) else 0.0
    return is_small(rows) or _is_small_share(observed, rows)


def notice_for(evidence: Evidence) -> str:
    """Return the notice of suppression, with the direction of the error if there clearly is one."""
    if isinstance(evidence, CalibrationEvidence) and evidence.indicator == "level":
        is_clear = (evidence.lower or 0) * (evidence.upper or 0) > 0
        if is_clear and not is_small(evidence.rows):
            direction = "low" if evidence.observed > evidence.predicted else "high"
            return suppression_notice(
                f"The predictions made since {format_day(evidence.since)} are too {direction}"
            )
    return suppression_notice()


def safe_reasons(result: WindowResult) -> list[str]:
    """Return a verdict's sentences, or a notice of suppression if they describe a small group.

    The size of the group is normally the number of rows that were judged. A `bad_data` verdict also
    describes the rows that were left out, so for it those are counted too.
    """
    verdict = result.verdict
    left_out = sum(result.panel.left_out.values()) if verdict.status == "bad_data" else 0
    evidence = verdict.evidence
    if verdict.status == "too_few_events":
        # These sentences give the number of rows, and nothing about their outcomes.
        evidence = Evidence(rows=evidence.rows)
    return safe_sentences(verdict.reasons, evidence, result.cases + left_out)


@dataclass(frozen=True)
class DisclosureControl:
    """Decides which segment names and incident descriptions may be shown, given their row counts.

    Attributes:
        row_counts: The row counts of each judged window, by the window's first day.
        withheld: The segments whose outcomes the page hides, to protect a small group.
    """

    row_counts: Mapping[date, RowCounts]
    withheld: frozenset[str] = frozenset()

    def is_small_segment(self, segment: str) -> bool:
        """Return whether the segment is a small group even over all windows together.

        Rows that were left out of the statistics are counted too.
        """
        return is_small(
            sum(each.predictions_in(Series(segment)) for each in self.row_counts.values())
        )

    def safe_name(self, segment: str) -> str:
        """Return the segment's name, or "a small segment" if the name could identify someone."""
        return SMALL_SEGMENT if segment != ALL and self.is_small_segment(segment) else segment

    def name_in_sentence(self, segment: str) -> str:
        """Return the segment's name for use within a sentence.

        The segment `all` is called "all cases", and a small group is called "a small segment".
        """
        return "all cases" if segment == ALL else self.safe_name(segment)

    def describe_incident(self, incident: Incident) -> list[str]:
        """Return the sentences that describe an incident and its cause.

        If they describe a small group, return a notice of suppression instead.
        """
        if self.is_withheld(incident):
            return [notice_for(incident.evidence)]
        return with_cause(incident.reasons, incident.evidence)

    def is_withheld(self, incident: Incident) -> bool:
        """Return whether the figures of an incident must be hidden."""
        if incident.segment in self.withheld and incident.kind in CALIBRATION_KINDS:
            return True
        row_counts, cases = self.row_counts.get(incident.opened), 0
        if row_counts and not incident.is_recent:
            cases = row_counts.predictions_in(Series(incident.segment))
            cases -= sum(row_counts.left_out_of(incident.segment).values())
        return describes_small_group(incident.evidence, cases)


def _any_small(counts: Floats) -> bool:
    return any(map(is_small, counts.round()))


def _counts_by_outcome(rows: Floats, events: Floats | None) -> Floats:
    """Return each group's numbers of rows, events and non-events, with axes (group, count).

    These are the counts to check for small groups. If `events` is None, only the number of rows is
    returned for each group.
    """
    return rows[:, None] if events is None else np.column_stack([rows, events, rows - events])


def merged_group_starts(group_counts: Floats) -> Ints:
    """Merge adjacent groups until no count is from one to nine, and return where each starts.

    A count of zero reveals nobody, so an empty group needs no merging.

    Args:
        group_counts: Each group's counts, such as its rows, events and non-events, with axes
            (group, count).

    Returns:
        The index of the first original group in each merged group.
    """
    starts, running_total = [], np.zeros(group_counts.shape[1])
    for index, counts in enumerate(group_counts):
        if not _any_small(running_total):
            starts.append(index)
            running_total = np.zeros_like(running_total)
        running_total += counts
    while len(starts) > 1 and _any_small(group_counts[starts[-1] :].sum(axis=0)):
        starts.pop()
    return np.array(starts)


def _safe_starts(counts: Floats, rows: Floats, panel: Panel) -> Ints:
    """Merge bands of scores like `merged_group_starts`, but never cut at a forbidden place."""
    rows_below = (np.cumsum(rows) - rows).round()
    allowed = np.flatnonzero(~np.isin(rows_below, list(_forbidden_cuts(panel) - {0})))
    starts: Ints = allowed[merged_group_starts(np.add.reduceat(counts, allowed))]
    return starts


def _merge_small_groups(groups: Columns, panel: Panel) -> Columns:
    """Return a table of score bands, such as deciles, with small ones merged into their neighbours.

    Merely hiding a small band would not protect its people, because its counts could be recovered
    by subtracting the other bands from the total.
    """
    counts = _counts_by_outcome(groups["rows"], groups.get("events"))
    counts = np.column_stack([counts, groups.get("nonzero_rows", groups["rows"])])
    return _merge_bands(groups, _safe_starts(counts, groups["rows"], panel))


def _merge_adjusted_groups(groups: Columns, panel: Panel) -> Columns:
    """Return the table of bands of adjusted risk, as one band if any grade is hidden.

    The adjustment can change the order of the grades, so any of its bands might single one out.
    """
    if panel.withheld_cuts or withheld_scores(panel):
        return _merge_bands(groups, np.array([0]))
    return _merge_small_groups(groups, panel)


def _merge_bands(groups: Columns, starts: Ints) -> Columns:
    """Merge a table's bands into wider ones, which begin at the given positions.

    A merged band has the summed counts and the weighted means. It also has a Wilson interval for
    its event rate, if the table counts events.
    """
    sizes = np.diff(starts, append=len(groups["rows"]))
    merged = {key: np.add.reduceat(column, starts) for key, column in groups.items()}
    merged["lowest"] = groups["lowest"][starts]
    merged["highest"] = groups["highest"][starts + sizes - 1]
    if "observed" in groups:
        weight_column = next(name for name in ("exposure", "weight", "rows") if name in groups)
        for key in ("predicted", "observed"):
            merged[key] = np.add.reduceat(
                np.nan_to_num(groups[key]) * groups[weight_column], starts
            )
            merged[key] = np.where(
                sizes > 1,
                merged[key] / np.maximum(merged[weight_column], 1e-300),
                groups[key][starts],
            )
        unknown = np.full((2, len(starts)), np.nan)
        size = merged.get("effective_rows", merged["rows"])
        successes = merged["observed"] * size if "weight" in groups else merged.get("events", size)
        bounds = wilson_interval(successes, size) if "events" in groups else tuple(unknown)
        for key, bound in zip(("lower", "upper"), bounds, strict=True):
            merged[key] = np.where(sizes > 1, bound, merged[key])
    return merged


def _safe_threshold_indices(flagged: Floats, totals: Floats) -> list[int]:
    """Return the indices of the decision thresholds that can be shown together.

    The thresholds that are shown divide the scores into bands, and a reader can work out each
    band's numbers of rows, events and non-events by subtraction. Thresholds are left out until none
    of those numbers is from one to nine.

    Args:
        flagged: For each threshold, the numbers of rows, events and non-events that it flags.
        totals: The same three numbers for the whole sample.
    """
    kept, last_kept = [], np.zeros_like(totals)
    for index in np.argsort(flagged[:, 0], kind="stable"):
        if not _any_small(flagged[index] - last_kept) and not _any_small(totals - flagged[index]):
            kept.append(int(index))
            last_kept = flagged[index]
    return sorted(kept)


def _drop_unsafe_thresholds(points: Columns, panel: Panel) -> Columns:
    """Return a table of metrics by threshold, without the thresholds that reveal a small group."""
    rows, events, flagged = panel.rows, panel.events or 0, points["flagged"]
    # The true positives can be derived from the sensitivity or the net benefit, so a table without
    # that column reveals them too.
    if "true_positives" in points:
        true_positives = points["true_positives"]
    elif "sensitivity" in points:
        true_positives = np.nan_to_num(points["sensitivity"]) * events
    else:
        thresholds = points["threshold"]
        true_positives = points["net_benefit"] * rows * (1 - thresholds) + flagged * thresholds
    allowed = np.flatnonzero(~np.isin((rows - flagged).round(), list(_forbidden_cuts(panel))))
    counts = _counts_by_outcome(flagged, true_positives.round())[allowed]
    totals = np.array([rows, events, rows - events])
    kept = allowed[_safe_threshold_indices(counts, totals)].tolist()
    return {key: column[kept] for key, column in points.items()} if kept else {}


def _is_small_share(mean: float, rows: int) -> bool:
    """Return whether a mean over `rows` rows could reveal a small group.

    A mean of zeros and ones gives away how many there are of each. For example, 0.03 over 100 rows
    reveals a group of three. A mean is assumed to be of this type if it lies between 0 and 1, and
    mean * rows is a whole number.
    """
    ones = round(mean * rows)
    is_share = 0 <= mean <= 1 and abs(mean * rows - ones) < 1e-6
    return is_share and (is_small(ones) or is_small(rows - ones))


def _reveals_small_group(contrast: Contrast) -> bool:
    """Return whether a contrast reveals a small group.

    A contrast gives a feature's mean in two sets of rows: the highest-scoring tenth, and the rest.
    It reveals a small group if either set has one to nine rows, or if either mean is a proportion
    that implies a count from one to nine.
    """
    groups = (contrast.top, contrast.top_rows), (contrast.rest, contrast.rest_rows)
    return any(is_small(n) or _is_small_share(mean, n) for mean, n in groups if mean is not None)


_SUPPRESSION_BY_TABLE: dict[str, Callable[[Columns, Panel], Columns]] = {
    **dict.fromkeys(("deciles", "equal_events"), _merge_small_groups),
    "adjusted": _merge_adjusted_groups,
    **dict.fromkeys(("ranking", "thresholds", "decision_curve"), _drop_unsafe_thresholds),
}
