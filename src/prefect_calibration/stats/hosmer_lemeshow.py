"""Hosmer-Lemeshow tests: by decile, for large samples, for rare outcomes, and after a cubic."""

from dataclasses import replace

import numpy as np

from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.draft import Draft
from prefect_calibration.stats.logistic import expit, fit_logistic
from prefect_calibration.stats.sampling import by_chance, effective_rows, heft, is_weighted, squares
from prefect_calibration.stats.weighted import (
    GROUPS,
    decile_starts,
    group_ranges,
    standardised,
    wilson,
)

LARGE_SAMPLE = 1_000_000
"""A misfit is tolerated if it would be just significant, on average, with this many rows."""

Groups = dict[str, Floats]


def add_deciles(draft: Draft, cells: Tally, *, fitted: bool) -> None:
    """The usual test, and its large-sample version."""
    # Imported here, so that serving a map or reading a store needs no SciPy.
    from scipy.special import chdtrc, chdtri, chndtr

    population = cells.column("population")
    starts = decile_starts(cells.prediction, population)
    groups = _groups(cells, starts)
    rows = np.add.reduceat(population, starts)
    # With censoring, each decile shows its own Kaplan-Meier risk.
    events = np.add.reduceat(cells.sums.get("decile_total", cells.total), starts)
    observed = np.minimum(events / rows, 1)
    size = np.nan_to_num(groups.get("effective_rows", rows))
    lower, upper = wilson(observed * size, size)
    draft.table(
        "deciles",
        **groups,
        predicted=np.add.reduceat(population * cells.prediction, starts) / rows,
        observed=np.where(size > 0, observed, np.nan),
        lower=np.where(size > 0, lower, np.nan),
        upper=np.where(size > 0, upper, np.nan),
    )
    df = _degrees_of_freedom(groups, fitted=fitted)
    _add_test(draft, "hl", groups, df)
    statistic = draft.metrics["hl_statistic"].value
    if statistic is None:
        draft.metric("hl_large_sample_p", draft.metrics["hl_p"])
        return
    noncentrality = rows.sum() / heft(cells) * (chdtri(df, 0.05) - df) / LARGE_SAMPLE
    # The subtraction loses what is below 1e-16, where the central test is a lower bound.
    p = max(1 - chndtr(statistic, df, noncentrality), chdtrc(df, statistic))
    draft.metric("hl_large_sample_p", p)
    if (fewest := (groups["expected"] / groups.get("design_effect", 1)).min()) < 1:
        draft.notes.append(
            f"One decile expects only {fewest:.2g} events, so the Hosmer-Lemeshow p-value "
            "by deciles is rough."
        )


def cubic_adjustment(cells: Tally, logits: Floats, line: Floats) -> Floats:
    """Each cell's risk after a logistic fit on a cubic in the logit. May raise `FitError`."""
    z = standardised(logits, cells.weight)[0]
    design = np.array([np.ones_like(z), z, z * z, z * z * z]).T
    return expit(fit_logistic(design, cells.weight, cells.total, offset=line).linear)


def add_equal_events(draft: Draft, cells: Tally, adjusted: Floats | None, *, fitted: bool) -> None:
    """The test on groups of equal expected events, before and after the cubic adjustment."""
    starts = _equal_event_starts(cells)
    groups = _groups(cells, starts)
    _add_test(draft, "hl_equal_events", groups, _degrees_of_freedom(groups, fitted=fitted))
    if adjusted is None:
        draft.table("equal_events", **groups)
        return
    draft.table("equal_events", **groups, adjusted=np.add.reduceat(cells.weight * adjusted, starts))
    # The cubic need not be increasing, so the rows are ranked afresh.
    ranked = replace(cells, prediction=adjusted)[np.argsort(adjusted, kind="stable")]
    groups = _groups(ranked, _equal_event_starts(ranked))
    draft.table("adjusted", **groups)
    _add_test(draft, "hl_adjusted", groups, _degrees_of_freedom(groups, fitted=True))


def _equal_event_starts(cells: Tally) -> Ints:
    """Tied rows stay together, in the group that holds the middle of their expected events."""
    expected = cells.expected
    middles = np.cumsum(expected) - expected / 2
    # Round scores put a middle exactly on a cut; the margin keeps rounding from deciding.
    cuts = expected.sum() * (np.arange(1, GROUPS) / GROUPS + 1e-10)
    starts = np.unique(np.append(0, np.searchsorted(middles, cuts, "right")))
    return starts[starts < len(cells)]


def _groups(cells: Tally, starts: Ints) -> Groups:
    """`rows` and `events` are people. `expected` is weighted, and goes with `weighted_events`."""
    columns = {"rows": cells.rows, "events": cells.events, "expected": cells.expected}
    if is_weighted(cells):
        columns |= {"weight": cells.weight, "weighted_events": cells.total}
    groups = {name: np.add.reduceat(column, starts) for name, column in columns.items()}
    if is_weighted(cells):
        weight, events = groups["weight"], groups["weighted_events"]
        parts = (np.add.reduceat(squares(cells, *on), starts) for on in ((1, 0), (0, 1)))
        groups["effective_rows"] = effective_rows(events / weight, weight, *parts)
        risk = cells.prediction
        plain, weighted = cells.weight * risk * (1 - risk), by_chance(cells, risk)
        ratio = np.add.reduceat(weighted, starts) / np.add.reduceat(plain, starts)
        groups["design_effect"] = np.where(ratio > 0, ratio, 1.0)
    return group_ranges(cells.prediction, starts) | groups


def _degrees_of_freedom(groups: Groups, *, fitted: bool) -> int:
    return len(groups["rows"]) - (2 if fitted else 0)


def _add_test(draft: Draft, name: str, groups: Groups, df: int) -> None:
    from scipy.special import chdtrc

    rows, expected = groups.get("weight", groups["rows"]), groups["expected"]
    events = groups.get("weighted_events", groups["events"])
    if len(rows) < 2 or df < 1:
        reason = f"the predictions form too few groups ({len(rows)})"
        draft.undefined([f"{name}_statistic", f"{name}_p"], reason)
        return
    terms = (events - expected) ** 2 / (expected * (1 - expected / rows))
    if "design_effect" in groups:
        terms /= groups["design_effect"]
    statistic = terms[events != expected].sum()
    draft.metric(f"{name}_p", chdtrc(df, statistic))
    draft.metric(f"{name}_statistic", statistic)
    if np.isinf(statistic):
        reason = "it is infinite: a group with a risk of exactly 0 or 1 had the other outcome"
        draft.undefined([f"{name}_statistic"], reason)
