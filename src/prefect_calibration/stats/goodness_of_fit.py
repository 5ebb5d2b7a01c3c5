"""Tests goodness of fit with Hosmer-Lemeshow tests, and with back-tests of rating grades."""

from dataclasses import replace

import numpy as np

from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.tally import Floats, Ints, Tally
from prefect_calibration.stats.discrimination import DISCRIMINATION_METRICS
from prefect_calibration.stats.grid import MAX_GRADES
from prefect_calibration.stats.logistic import expit, fit_stack
from prefect_calibration.stats.panel_builder import PanelBuilders
from prefect_calibration.stats.sampling import (
    effective_rows,
    expected_event_variance,
    is_weighted,
    weight_design_effect,
    weighted_squares,
)
from prefect_calibration.stats.stack import (
    GROUP_COUNT,
    decile_bounds,
    extract_sample,
    group_ranges,
    group_sums,
    search_sorted,
    standardised,
    sum_cells,
    take_cells,
    wilson_interval,
)

LARGE_SAMPLE = 1_000_000
"""The sample size that defines an acceptable misfit in the large-sample Hosmer-Lemeshow test.

A misfit is acceptable if, on average, it would be just significant with this many rows.
"""

Groups = dict[str, Floats]
"""The columns of a Hosmer-Lemeshow table by name, each with axes (group, sample).

Each sample has ten groups, but tied scores can leave some groups empty.
"""

_WEIGHTED_REASON = "the Jeffreys and binomial tests count events, and these rows are weighted"


def add_decile_test(builders: PanelBuilders, cells: Tally, *, fitted: bool) -> None:
    """Add the decile table and the Hosmer-Lemeshow test on deciles of the score to each panel.

    Also add the test's large-sample variant, which tolerates a small misfit by using a noncentral
    chi-squared distribution. Set `fitted` if the model was trained on these rows. The tests then
    have two fewer degrees of freedom.
    """
    # SciPy is imported here, so that serving a recalibration or reading a store does not need it.
    from scipy.special import chdtrc, chdtri, chndtr

    population = cells.population
    edges = decile_bounds(cells.prediction, population)
    groups = _summarise_groups(cells, edges)
    rows, is_filled = group_sums(population, edges), groups["rows"] > 0
    # With censoring, each decile shows its own Kaplan-Meier risk.
    observed = np.minimum(group_sums(cells.sums.get("decile_total", cells.total), edges) / rows, 1)
    effective_size = np.nan_to_num(groups.get("effective_rows", rows))
    lower, upper = wilson_interval(observed * effective_size, effective_size)
    builders.add_table(
        "deciles",
        is_filled,
        **groups,
        predicted=group_sums(population * cells.prediction, edges) / rows,
        observed=np.where(effective_size > 0, observed, np.nan),
        lower=np.where(effective_size > 0, lower, np.nan),
        upper=np.where(effective_size > 0, upper, np.nan),
    )
    statistic, df = _add_hosmer_lemeshow(builders, "hl", groups, fitted=fitted)
    noncentrality = (
        sum_cells(rows) / weight_design_effect(cells) * (chdtri(df, 0.05) - df) / LARGE_SAMPLE
    )
    # The subtraction loses p-values below 1e-16, so the central test's p-value serves as a lower
    # bound.
    p = np.maximum(1 - chndtr(statistic, df, noncentrality), chdtrc(df, statistic))
    builders.add_metric("hl_large_sample_p", p)
    expected = np.where(is_filled, groups["expected"] / groups.get("design_effect", 1), np.inf)
    for builder, smallest in zip(builders, expected.min(axis=0).tolist(), strict=True):
        if builder.metrics["hl_statistic"].value is None:
            builder.metrics["hl_large_sample_p"] = builder.metrics["hl_p"]
        elif smallest < 1:
            builder.notes.append(
                f"One decile expects only {smallest:.2g} events, so the Hosmer-Lemeshow p-value "
                "by deciles is rough."
            )


def add_equal_events_test(builders: PanelBuilders, cells: Tally, *, fitted: bool) -> None:
    """Add the Hosmer-Lemeshow test on ten groups with equal expected events to each panel.

    Set `fitted` if the model was trained on these rows. The test then has two fewer degrees of
    freedom.
    """
    _add_equal_events(builders, cells, "equal_events", fitted=fitted)


def add_adjusted_test(
    builders: PanelBuilders, cells: Tally, logits: Floats, line_logits: Floats
) -> None:
    """Add to each panel a Hosmer-Lemeshow test of the misfit that a recalibration would leave.

    The scores are recalibrated by a logistic regression on a cubic in their logit. They are then
    tested in ten groups with equal expected events.

    Call `add_equal_events_test` first. This function adds the column `adjusted` to the table
    `equal_events`, which that function creates.

    Args:
        line_logits: Each cell's logit under the fitted intercept and slope, to start the cubic fit.
    """
    z = standardised(logits, cells.weight)[0]
    fit = fit_stack([np.ones_like(z), z, z * z, z * z * z], cells.weight, cells.total, line_logits)
    builders.record_fit_failures(fit.failure)
    if not (is_fitted := fit.failure == "").any():
        return
    builders = builders.where(is_fitted)
    cells = cells[:, is_fitted]
    risk = expit(fit.linear_predictor[:, is_fitted])
    edges = _equal_event_edges(cells)
    is_filled = group_sums(cells.rows, edges) > 0
    builders.add_table("equal_events", is_filled, adjusted=group_sums(cells.weight * risk, edges))
    # The cubic need not be increasing, so the cells are sorted again by fitted risk.
    order = np.argsort(np.where(cells.rows, risk, np.inf), axis=0, kind="stable")
    ranked = Tally.from_columns(
        {name: take_cells(column, order) for name, column in cells.columns.items()}
    )
    ranked = replace(ranked, prediction=np.maximum.accumulate(take_cells(risk, order)))
    _add_equal_events(builders, ranked, "adjusted", fitted=True)


def _add_equal_events(builders: PanelBuilders, cells: Tally, name: str, *, fitted: bool) -> None:
    """Add the table `name` of groups with equal expected events, and its Hosmer-Lemeshow test."""
    groups = _summarise_groups(cells, _equal_event_edges(cells))
    builders.add_table(name, groups["rows"] > 0, **groups)
    _add_hosmer_lemeshow(builders, f"hl_{name}", groups, fitted=fitted)


def _equal_event_edges(cells: Tally) -> Ints:
    """Return the cell indices that divide each sample into ten groups of equal expected events.

    Rows with the same score are never split. If they straddle the boundary between two groups, they
    all join the group in which most of their expected events fall.
    """
    expected = cells.expected
    midpoints = expected.cumsum(axis=0) - expected / 2
    # Round scores can put a midpoint exactly on a cut. The margin stops rounding errors from
    # deciding its group.
    cuts = np.multiply.outer(np.arange(GROUP_COUNT + 1) / GROUP_COUNT + 1e-10, sum_cells(expected))
    edges = search_sorted(midpoints, cuts, "right")
    edges[0], edges[-1] = 0, len(cells)
    return edges


def _summarise_groups(cells: Tally, edges: Ints) -> Groups:
    """Sum the cells between consecutive edges into the columns of a Hosmer-Lemeshow table.

    If the tally is weighted, compare the column `expected` with the column `weighted_events`. The
    columns `rows` and `events` are always unweighted counts.
    """
    columns = {"rows": cells.rows, "events": cells.events, "expected": cells.expected}
    if is_weighted(cells):
        columns |= {"weight": cells.weight, "weighted_events": cells.total}
    groups = {name: group_sums(column, edges) for name, column in columns.items()}
    if is_weighted(cells):
        weight, events = groups["weight"], groups["weighted_events"]
        squared_weights = (
            group_sums(weighted_squares(cells, *indicators), edges)
            for indicators in ((1, 0), (0, 1))
        )
        groups["effective_rows"] = effective_rows(events / weight, weight, *squared_weights)
        risk = cells.prediction
        binomial_variance = cells.weight * risk * (1 - risk)
        weighted_variance = expected_event_variance(cells, risk)
        ratio = group_sums(weighted_variance, edges) / group_sums(binomial_variance, edges)
        groups["design_effect"] = np.where(ratio > 0, ratio, 1.0)
    return group_ranges(cells.prediction, edges[:-1]) | groups


def _add_hosmer_lemeshow(
    builders: PanelBuilders, name: str, groups: Groups, *, fitted: bool
) -> tuple[Floats, Ints]:
    """Add a Hosmer-Lemeshow test to each panel, and return (statistic, degrees of freedom).

    For groups of size n, with O observed and E expected events:

        statistic = sum((O - E)² / (E * (1 - E / n)) / the group's design effect)

    There is one degree of freedom per non-empty group, minus two if `fitted` says that the model
    was trained on these rows.
    """
    from scipy.special import chdtrc

    rows, expected = groups.get("weight", groups["rows"]), groups["expected"]
    events = groups.get("weighted_events", groups["events"])
    group_count = sum_cells(groups["rows"] > 0)
    terms = (events - expected) ** 2 / (expected * (1 - expected / rows))
    statistic = sum_cells(np.where(events != expected, terms / groups.get("design_effect", 1), 0))
    df, names = group_count - (2 if fitted else 0), [f"{name}_statistic", f"{name}_p"]
    builders.add_metric(names[0], statistic)
    builders.add_metric(names[1], chdtrc(df, statistic))
    reason = "it is infinite: a group with a risk of exactly 0 or 1 had the other outcome"
    builders.where(np.isinf(statistic)).mark_undefined(names[:1], reason)
    for too_few in range(1, 3 if fitted else 2):
        builders.where(group_count == too_few).mark_undefined(
            names, f"the predictions form too few groups ({too_few})"
        )
    return statistic, df


def grade_tests(risk: Floats, rows: Floats, events: Floats) -> dict[str, Floats]:
    """Test each grade's number of events against its predicted risk, returning one-sided p-values.

    The result has the keys `jeffreys_p` and `binomial_p`. Both p-values are small if the risk is
    understated. The Jeffreys p-value is P(X <= risk), where X follows Beta(events + 1/2, non-events
    + 1/2). The binomial p-value is the probability of at least the observed number of events.

    >>> found = grade_tests(np.array([0.1]), np.array([2.0]), np.array([1.0]))
    >>> found["binomial_p"].round(9)
    array([0.19])
    """
    from scipy.special import betainc

    non_events = np.maximum(rows - events, 0)
    upper_tail = betainc(np.where(events > 0, events, 1), non_events + 1, risk)
    return {
        "jeffreys_p": betainc(events + 0.5, non_events + 0.5, risk),
        "binomial_p": np.where(events > 0, upper_tail, 1.0),
    }


def add_grade_tests(builders: PanelBuilders, cells: Tally) -> None:
    """Add the Jeffreys and binomial tests of the whole sample to each panel.

    Both test whether there are more events than predicted, and are undefined for weighted rows. If
    a sample has at most `MAX_GRADES` distinct scores, each score is also tested as a grade.
    """
    rows = sum_cells(cells.weight)
    risk = np.clip(sum_cells(cells.expected) / rows, cells.prediction[0], cells.prediction[-1])
    is_weighted = sum_cells(~np.isclose(cells.squared_weight, cells.rows)) > 0
    for name, p in grade_tests(risk, rows, sum_cells(cells.total)).items():
        builders.add_metric(name, p)
        builders.where(is_weighted).mark_undefined([name], _WEIGHTED_REASON)
    for builder in builders.where(cells.prediction[0] == cells.prediction[-1]):
        builder.has_one_score = True
    for index, builder in builders.with_tables():
        if len(grades := extract_sample(cells, index)) <= MAX_GRADES:
            builder.add_table(
                "scores",
                10,
                predicted=grades.prediction,
                rows=grades.rows,
                events=grades.events,
                observed=grades.outcome,
                **{}
                if is_weighted[index]
                else grade_tests(grades.prediction, grades.weight, grades.total),
            )


def as_segment_panel(panel: Panel) -> Panel:
    """Return a segment's panel, with its discrimination metrics undefined if all scores are equal.

    Such a segment is typically one rating grade, and its AUC of 0.5 would wrongly look like a
    defect of the model. Any other panel is returned unchanged.
    """
    if not panel.has_one_score:
        return panel
    undefined_metrics = dict.fromkeys(
        DISCRIMINATION_METRICS, Estimate(reason="the score does not vary")
    )
    notes = tuple(note for note in panel.notes if not note.startswith("The ranking"))
    return replace(panel, metrics=panel.metrics | undefined_metrics, auc_band=None, notes=notes)
