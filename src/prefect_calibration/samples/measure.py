"""Measures one sample that is held in memory, with its segments and challengers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.assessment.gate import SampleLimit, sample_verdict
from prefect_calibration.core.columns import as_column, as_numbers, columns_by_name, numbers_or_text
from prefect_calibration.core.panel import Comparison, Panel
from prefect_calibration.core.row_states import MAX_BAD_ROWS, are_predicted_classes, only_bad_rows
from prefect_calibration.core.series import MIN_GROUP_SIZE, printable_text
from prefect_calibration.core.tally import Floats
from prefect_calibration.errors import InputError, suggest
from prefect_calibration.families import FAMILIES
from prefect_calibration.families.base import Family
from prefect_calibration.samples.bad_rows import BadRows, describe_invalid_scores
from prefect_calibration.samples.bands import in_bands
from prefect_calibration.samples.frames import FrameColumns
from prefect_calibration.samples.reference import (
    naming_reference,
    score_distribution,
    with_reference,
)
from prefect_calibration.samples.sample import (
    FollowUp,
    Sample,
    SampleRows,
    class_columns,
    class_tally,
    normalised_label,
    sample_tally,
    segment_row_indices,
    unchecked_rows,
    valid_numeric_mask,
)
from prefect_calibration.stats.censoring import is_horizon_unreached
from prefect_calibration.stats.discrimination import DEFAULT_THRESHOLDS
from prefect_calibration.stats.goodness_of_fit import as_segment_panel
from prefect_calibration.stats.paired import (
    auc_difference,
    independent_difference,
    row_differences,
    with_variance_products,
)
from prefect_calibration.stats.panel_builder import CHART_DIGITS, round_column
from prefect_calibration.stats.patterns import looks_like_totals
from prefect_calibration.text.calibration import EXPOSURE_NOTE
from prefect_calibration.text.left_out import HORIZON_NOT_REACHED_MESSAGE, PREDICTED_CLASSES_MESSAGE
from prefect_calibration.text.models import challenger_conclusion

MAX_THRESHOLDS = 20
MAX_POINTS = 500
"""The panel of a regression keeps up to this many rows, so that a chart can show each one."""

MAX_CHALLENGERS = 10
_MANY_MISSING = 0.1
"""The number of rows without an outcome, per row with one, from which a note points them out."""
_MAX_HORIZONS = 1000
"""The median follow-up, in horizons, beyond which the two must be in different units."""
_BLOCK_ROWS = 32_768


def measure(
    y_true: Any,
    y_pred: Any = None,
    *,
    prediction: str | Sequence[str] | Mapping[Any, str] | None = None,
    outcome: str | None = None,
    kind: str = "binary",
    thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
    event: object = None,
    scale: str = "probability",
    weight: Any = None,
    count: Any = None,
    exposure: Any = None,
    follow_up: Any = None,
    horizon: float | None = None,
    competing: Any = None,
    segment: Any = None,
    challenger: Any = None,
    fitted: bool = False,
    exact: bool = False,
    reference: Any = None,
    limits: str | Sequence[str] = (),
    max_bad_rows: float = MAX_BAD_ROWS,
    names: tuple[str, str] | None = None,
    lines: Sequence[int] | None = None,
) -> Panel:
    """Measure the calibration and discrimination of one sample of predictions.

    Pass a data frame and the names of its columns, or pass the outcomes and then the scores as two
    columns. A column can be a list, a NumPy array, or a pandas or Polars series, and columns are
    paired by position. If you pass a frame, then `weight`, `count`, `exposure`, `follow_up`,
    `segment` and `challenger` also accept the names of its columns.

    Args:
        y_true: A pandas or Polars data frame, or else the outcomes. Binary outcomes can be 0/1,
            true/false, t/f, yes/no or y/n. Rows with a missing outcome are counted and left out.
        y_pred: The scores, unless you passed a frame. For a multiclass model, give a dictionary or
            data frame with a column for each class label, or the array from `predict_proba`.
        prediction: The frame's column of scores, by default `prediction`. For a multiclass model,
            give a list of columns, or a dictionary from each label to its column.
        outcome: The frame's column of outcomes, by default `outcome`.
        kind: `binary` for risks, `regression` for amounts, `rate` for counts and costs, or
            `multiclass`.
        thresholds: Up to 20 decision thresholds, as probabilities.
        event: The label of the event, if outcomes have labels such as `died` and `alive`.
        scale: How the scores are written: `probability`, `percent` or `logit`.
        weight: Each row's sampling weight, which is the inverse of its chance of being sampled.
        count: The number of cases in each row, if a row stands for several cases. The row's outcome
            is then the number of those cases that had the event.
        exposure: Each row's exposure, for a rate. The score is the rate per unit of exposure.
        follow_up: The time to each row's event, or to its last contact if it had no event.
        horizon: The time within which the scores predict the event, in the unit of `follow_up`.
        competing: The label of a competing event, or a list of such labels.
        segment: A column to group by, or a dictionary of several. Each group gets a panel in
            `Panel.segments`. A numeric column with over 25 values is cut into five bands.
        challenger: Another model's scores, or a dictionary of up to ten. Each gets a paired
            comparison in `Panel.challengers`.
        fitted: Whether the model was fitted on these rows. If so, the Hosmer-Lemeshow test has two
            fewer degrees of freedom.
        exact: Whether to compute on every row of a large sample, which is slower. By default, a
            sample of over 50,000 rows is grouped on a fine grid of scores.
        reference: Another sample to compare with, such as the model's validation set. Give a data
            frame with the same columns as this one, or a `Panel` that `measure` returned.
        limits: Bounds that the sample must meet, such as `"auc>=0.7"`. With a reference, you can
            also bound the PSI or a metric's change, as in `"psi<=0.25"` or `"auc.change>=-0.02"`.
        max_bad_rows: The largest share of bad rows that may be left out.
        names: The names that error messages use for the outcomes and the scores.
        lines: Each row's line number in a file, for error messages.

    Returns:
        The metrics and tables of the sample, with its verdict.

    Raises:
        InputError: If a column or option cannot be used, or too many rows are bad. It is a
            subclass of `ValueError`.

    Examples:
        >>> import pandas as pd
        >>> measure(pd.read_csv("scores.csv"), prediction="risk", outcome="readmitted")
        <Panel (binary): 39,000 rows, 6,135 events, citl -0.0833, slope 0.97, auc 0.743>
        >>> panel = measure([0, 0, 1, 0, 1, None], [0.1, 0.3, 0.4, 0.5, 0.7, 0.2])
        >>> panel.rows, panel.events, panel.missing_outcomes
        (5, 2, 1)
        >>> round(panel.metrics["auc"].value, 3)
        0.833
    """
    if reference is not None and not isinstance(reference, Panel):
        if y_pred is not None:
            raise InputError("reference: give a Panel, or give both samples as data frames.")
        columns_and_options: dict[str, Any] = {
            **{"prediction": prediction, "outcome": outcome, "kind": kind, "event": event},
            **{"scale": scale, "thresholds": thresholds, "weight": weight, "count": count},
            **{"exposure": exposure, "follow_up": follow_up, "horizon": horizon},
            **{"competing": competing, "exact": exact, "max_bad_rows": max_bad_rows},
        }
        with naming_reference():
            reference = measure(reference, **columns_and_options)
    if y_pred is None:
        frame = FrameColumns(y_true)
        y_true = frame.column("outcome", "outcome" if outcome is None else outcome)
        y_pred = frame.scores("prediction" if prediction is None else prediction)
        weight, count = frame.optional("weight", weight), frame.optional("count", count)
        exposure = frame.optional("exposure", exposure)
        follow_up = frame.optional("follow_up", follow_up)
        segment = frame.several("segment", segment)
        challenger = frame.several("challenger", challenger)
        score_name = prediction if isinstance(prediction, str) else "prediction"
        names = names or (outcome or "outcome", score_name)
    elif prediction is not None or outcome is not None:
        raise InputError(
            "prediction and outcome name the columns of a data frame. Call either "
            "measure(frame, prediction=NAME, outcome=NAME) or measure(outcomes, scores)."
        )
    names = names or ("y_true", "y_pred")
    family = family_for(kind, scale, event)
    has_events, score_scale = family.has_events, family.scales[scale]
    thresholds = _checked_thresholds(thresholds) if has_events else ()
    metric_names = family.metric_names(thresholds)
    parsed_limits = [
        SampleLimit.parse(each, metric_names, has_reference=reference is not None)
        for each in ([limits] if isinstance(limits, str) else limits)
    ]
    _check_index_order(
        {names[0]: y_true, names[1]: y_pred, "weight": weight, "count": count}
        | {"exposure": exposure, "follow_up": follow_up}
        | columns_by_name(challenger, "challenger")
        | columns_by_name(segment, "segment")
    )
    outcomes = as_column(y_true, names[0])
    if not (isinstance(max_bad_rows, Real) and 0 <= max_bad_rows <= 1):
        raise InputError(f"max_bad_rows: {max_bad_rows!r} is not a share. Write 5% as 0.05.")
    options = {"weight": weight, "count": count, "exposure": exposure}
    sizes = _size_columns(family, y_true, **options)
    challenger_inputs = _challenger_columns(challenger)
    columns, labels = [y_pred], []
    if family.has_classes:
        options |= {"event": event, "follow_up": follow_up, "horizon": horizon}
        options |= {"competing": competing or None, "challenger": challenger_inputs or None}
        options["thresholds"] = None if thresholds == [*DEFAULT_THRESHOLDS] else thresholds
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{given[0]} does not apply to a {kind} model. Remove it.")
        by_class = class_columns(y_pred, outcomes, names[1])
        columns, labels, thresholds = list(by_class.values()), list(by_class), ()
    elif isinstance(y_pred, Mapping):
        raise InputError(
            f"{names[1]}: for a column of risks for each class, set kind='multiclass'."
        )
    follow_up_columns = _follow_up(family, y_true, follow_up, horizon, competing, event)
    if "count" in sizes and (follow_up_columns or event is not None):
        raise InputError(
            f"count cannot be combined with {'follow_up' if follow_up_columns else 'event'}, which "
            "describes one case. Remove it, or use the rows before they are summed."
        )
    scores = [_paired_column(y_true, column, "y_pred", names[1]) for column in columns]
    challengers = {
        name: _paired_column(y_true, column, name) for name, column in challenger_inputs.items()
    }
    sample = Sample(
        family,
        score_scale,
        numbers_or_text(outcomes),
        [numbers_or_text(column) for column in scores],
        labels,
        event,
        sizes,
        follow_up_columns,
        {name: numbers_or_text(column) for name, column in challengers.items()},
    )

    all_rows = _classify_rows(sample)
    bad_rows = BadRows(sample, all_rows, names, lines)
    bad_rows.check_limit(max_bad_rows)
    kept = all_rows.state == 0
    rows = all_rows if kept.all() else all_rows[kept]
    _require_measurable(sample, rows, kept, names[1])
    if scores[0].dtype == np.float32:
        rows = replace(
            rows, predictions=_snap_to_thresholds(thresholds, rows.predictions, score_scale.unit)
        )
    for name, column in challengers.items():
        _check_challenger_scores(name, sample, kept, rows, max_bad_rows)
        if column.dtype == np.float32:
            moved = _snap_to_thresholds(thresholds, rows.challengers[name], score_scale.unit)
            rows = replace(rows, challengers={**rows.challengers, name: moved})
    segment_columns = columns_by_name(segment, "segment")
    segment_columns = {name: in_bands(name, each) for name, each in segment_columns.items()}
    segments = segment_row_indices(segment_columns, kept)
    panel = _build_panel(sample, rows, segments, thresholds, fitted, exact)
    if not kept.all():
        _count_left_out_by_segment(panel, all_rows, segment_columns)

    notes, missing = list(panel.notes), bad_rows.counts.get("no_outcome", 0)
    if labels:
        notes += bad_rows.describe_problems()
    elif missing and panel.events == panel.rows:
        notes.append("Every known outcome is an event. If empty means no event, fill in 0 there.")
    elif missing > _MANY_MISSING * panel.rows:
        notes.append(
            "Many rows have no outcome, as rejected applicants do. The results describe only the "
            "other rows."
        )
    if "exposure" in sizes and looks_like_totals(sample_tally(family, rows, (), exact=exact)):
        notes.append(EXPOSURE_NOTE)
    if scale == "percent" and rows.predictions.max() <= 0.01:
        notes.append("No risk is above 1%. If the scores are probabilities, do not set scale.")
    panel = replace(_with_left_out(panel, bad_rows.counts), notes=tuple(notes))
    if reference is not None:
        panel = with_reference(panel, reference)
    return replace(panel, verdict=sample_verdict(panel, parsed_limits))


def _with_left_out(panel: Panel, counts: Mapping[str, int]) -> Panel:
    """Return a copy of a panel that records how many cases were left out of it.

    Args:
        counts: The number of cases that were left out for each reason, such as `no_outcome`.
    """
    left_out = {state: count for state, count in counts.items() if state != "no_outcome"}
    return replace(
        panel,
        missing_outcomes=counts.get("no_outcome", 0),
        bad_rows=sum(only_bad_rows(left_out).values()),
        left_out=left_out,
    )


def _count_left_out_by_segment(panel: Panel, rows: SampleRows, columns: Mapping[str, Any]) -> None:
    """Add to the panel of each segment the numbers of its cases that were left out.

    Args:
        rows: All of the sample's rows, usable or not.
        columns: The segment columns, by name.
    """
    for name, indices in segment_row_indices(columns, np.ones(len(rows.state), bool)).items():
        if name in panel.segments:
            panel.segments[name] = _with_left_out(panel.segments[name], rows[indices].unusable)


def _classify_rows(sample: Sample) -> SampleRows:
    """Mark each row as usable, or with the reason why it is left out.

    The row rules run in DuckDB, which is slow to load. They are skipped if a check in NumPy shows
    that every score, outcome and other value is a valid number.
    """
    if not len(sample.outcomes):
        return SampleRows(np.empty(0), np.empty(0), np.empty((1, 0)))
    is_plain, outcomes = valid_numeric_mask(sample), sample.outcomes
    is_clean = is_plain.all() and outcomes.dtype != object and sample.event is None
    if is_clean and (not sample.family.has_events or ((outcomes == 0) | (outcomes == 1)).all()):
        return unchecked_rows(sample, outcomes)
    # This import loads DuckDB and SQLAlchemy, which a sample of valid numbers does not need.
    from prefect_calibration.samples.rules import apply_row_rules

    return apply_row_rules(sample, is_plain)


def _require_measurable(
    sample: Sample, rows: SampleRows, kept: NDArray[np.bool_], name: str
) -> None:
    """Raise an `InputError` if the sample's calibration cannot be measured.

    This happens in two cases:

    - The scores are all 0 or 1, which means that they are predicted classes and not risks.
    - Some rows are censored, and no row was followed up as far as the horizon.

    Args:
        rows: The sample's usable rows.
        kept: A mask that selects the usable rows from the whole sample.
        name: The name by which error messages refer to the scores.
    """
    if sample.family.has_events and are_predicted_classes(rows.predictions.ravel()):
        raise InputError(f"{name}: {PREDICTED_CLASSES_MESSAGE}")
    follow_up, ended, is_censored = sample.follow_up, rows.end_time, rows.is_censored
    if (
        follow_up
        and ended is not None
        and is_censored is not None
        and is_horizon_unreached(ended, is_censored)
    ):
        longest = follow_up.time[kept].max()
        evidence = f"it is {follow_up.horizon:g}, and the longest follow-up is {longest:g}"
        raise InputError(f"horizon: {evidence}: {HORIZON_NOT_REACHED_MESSAGE}")


def _build_panel(
    sample: Sample,
    rows: SampleRows,
    segments: Mapping[str, NDArray[np.intp]],
    thresholds: Sequence[float],
    fitted: bool,
    exact: bool,
) -> Panel:
    """Return the panel of the usable rows, including its segments and challengers."""
    family = sample.family
    tally_of = partial(sample_tally, family, thresholds=thresholds, exact=exact)
    if sample.classes:
        tally_of = partial(class_tally, family, names=sample.classes, exact=exact)
    tallies = [tally_of(rows), *(tally_of(rows[indexes]) for indexes in segments.values())]
    panel, *parts = family.panels(tallies, thresholds, fitted=fitted)
    panel = replace(
        panel, scores=[score_distribution(each) for each in family.split_by_class(tallies[0])]
    )
    panel.segments.update(zip(segments, map(as_segment_panel, parts), strict=True))
    for name in rows.challengers:
        panel.challengers[name] = _compare_challenger(name, family, rows, thresholds, exact=exact)
    if family.has_units and len(rows.outcome) <= MAX_POINTS:
        order = np.lexsort((rows.outcome, rows.prediction))
        points = {
            "predicted": round_column(rows.prediction[order], CHART_DIGITS),
            "observed": round_column(rows.outcome[order], CHART_DIGITS),
        }
        return replace(panel, tables={**panel.tables, "points": points})
    return panel


def _size_columns(family: Family, y_true: Any, **given: Any) -> dict[str, Floats]:
    """Return the weight, count and exposure columns that were given, by name."""
    applies = {"weight": True, "count": family.has_events, "exposure": family.has_exposure}
    given = {name: size for name, size in given.items() if size is not None}
    sizes = {
        name: numbers_or_text(_paired_column(y_true, size, name)) for name, size in given.items()
    }
    for name in sizes:
        if not applies[name]:
            raise InputError(f"{name} does not apply to a {family.name} model. Remove it.")
    return sizes


def _follow_up(
    family: Family, y_true: Any, time: Any, horizon: float | None, competing: Any, event: object
) -> FollowUp | None:
    """Check the arguments about censoring, and return them as a `FollowUp`, or None if absent."""
    labels = [] if competing is None else np.ravel(competing).tolist()
    if time is None and horizon is None and not labels:
        return None
    if not family.has_events:
        raise InputError(f"follow_up does not apply to a {family.name} model. Remove it.")
    if time is None or horizon is None:
        raise InputError(
            "Censoring and competing events need both follow_up, the time to each row's event or "
            "last contact, and horizon, the time by which the risk applies, in the same unit."
        )
    if not (isinstance(horizon, Real) and 0 < horizon < np.inf):
        raise InputError(f"horizon: give a number above 0, in follow_up's unit, not {horizon!r}.")
    if normalised_label(named := 1 if event is None else event) in map(normalised_label, labels):
        raise InputError(f"competing lists {named!r}, which is the event.")
    times = as_numbers(_paired_column(y_true, time, "follow_up"))
    positive = times[(times > 0) & (times < np.inf)]
    if len(positive) and (median := np.median(positive)) > _MAX_HORIZONS * horizon:
        raise InputError(
            f"follow_up: its median is {median:,.0f} and the horizon is {horizon:g}, so their "
            "units differ. A duration in a Parquet file is read as a count of its smallest unit, "
            "such as microseconds. Convert it to a number in the horizon's unit, such as days."
        )
    return FollowUp(times, float(horizon), labels)


def _paired_column(
    y_true: Any, given: Any, name: str, display_name: str | None = None
) -> NDArray[Any]:
    """Convert a column to an array, after checking that its rows pair up with the outcomes.

    Args:
        y_true: The outcomes.
        given: The column to convert.
        name: The argument of `measure` that supplied the column, such as "weight", for errors.
        display_name: The column's name in a file or data frame, if it has one.
    """
    column = as_column(given, display_name or name)
    if len(y_true) != len(column):
        raise InputError(
            f"y_true has {len(y_true):,} values and {name} has {len(column):,}. They must pair up."
        )
    return column


def family_for(kind: str, scale: str, event: object) -> Family:
    """Return the family of a kind of model, after checking that the scale and event suit it."""
    scales = dict.fromkeys(name for family in FAMILIES.values() for name in family.scales)
    for key, given, known in (("kind", kind, tuple(FAMILIES)), ("scale", scale, tuple(scales))):
        if given not in known:
            raise InputError(f"{key}: {given!r} is unknown. {suggest(str(given), known)}")
    family = FAMILIES[kind]
    if scale not in family.scales or (event is not None and not family.has_events):
        given = "event" if scale in family.scales else f"scale {scale!r}"
        raise InputError(f"{given} does not apply to a {kind} model. Remove it.")
    return family


def _checked_thresholds(given: Sequence[float]) -> list[float]:
    thresholds = np.unique(as_numbers(np.ravel(list(given) if isinstance(given, Set) else given)))
    if len(thresholds) > MAX_THRESHOLDS:
        raise InputError(f"thresholds: give at most {MAX_THRESHOLDS}, not {len(thresholds):,}.")
    for threshold in thresholds:
        if not 0 <= threshold < 1:
            raise InputError(
                f"thresholds: {threshold:g} is not a risk between 0 and 1. Write 20% as 0.2."
            )
    return [float(threshold) for threshold in thresholds]


def _check_index_order(columns: Mapping[str, Any]) -> None:
    """Raise an error if two pandas columns have the same index in different orders."""
    indexes = {
        name: column.index
        for name, column in columns.items()
        if hasattr(getattr(column, "index", None), "isin")
    }
    for (first_name, first), (name, index) in combinations(indexes.items(), 2):
        if not first.equals(index) and first.isin(index).all():
            raise InputError(
                f"{first_name} and {name} have the same index in different orders. Pair them by "
                f"label with {name}.loc[{first_name}.index], or by position with {name}.to_numpy()."
            )


def _snap_to_thresholds(thresholds: Sequence[float], scores: Floats, unit: float) -> Floats:
    """Undo float32 rounding in the scores that were meant to equal a decision threshold.

    In float32, a score of 0.7 is stored as 0.69999999, so its case would not be flagged at a
    threshold of 0.7. This function sets such a score back to 0.7.

    Args:
        unit: The value that meant a risk of 1 in the user's column, such as 100 for percentages.
    """
    scores = scores.copy()
    for threshold in thresholds:
        scores[scores == float(np.float32(threshold * unit)) / unit] = threshold
    return scores


def _challenger_columns(given: Any) -> dict[str, Any]:
    columns = {
        printable_text(name): each for name, each in columns_by_name(given, "challenger").items()
    }
    if len(columns) > MAX_CHALLENGERS:
        raise InputError(f"challenger: give at most {MAX_CHALLENGERS}, not {len(columns):,}.")
    return columns


def _check_challenger_scores(
    name: str, sample: Sample, kept: NDArray[np.bool_], rows: SampleRows, max_bad_rows: float
) -> None:
    """Raise an error if too many of a challenger's scores are invalid, or almost all are missing.

    Args:
        kept: A mask of the sample's usable rows.
        rows: The usable rows themselves.
    """
    written, is_valid = sample.challengers[name][kept], ~np.isnan(rows.challengers[name])
    is_given = ~np.isnan(as_numbers(written))
    if (bad := int((is_given & ~is_valid).sum())) > max_bad_rows * is_given.sum():
        fault = describe_invalid_scores(written, sample.scale)
        raise InputError(f"{name}: {bad:,} of {is_given.sum():,} values {fault}")
    if is_valid.sum() < 2:
        raise InputError(f"{name}: it scores {is_valid.sum()} of the rows that have an outcome.")


def _compare_challenger(
    name: str,
    family: Family,
    usable: SampleRows,
    thresholds: Sequence[float],
    *,
    exact: bool,
) -> Comparison:
    """Compare a challenger with the champion, on the rows that both scored."""
    is_scored = ~np.isnan(usable.challengers[name])
    both = usable[is_scored]
    other = both.challengers[name]
    if family.has_events and len(other) >= MIN_GROUP_SIZE and are_predicted_classes(other):
        raise InputError(f"{name}: {PREDICTED_CLASSES_MESSAGE}")
    champion, challenger = (
        family.panel(sample_tally(family, each, thresholds, exact=exact), thresholds)
        for each in (both, replace(both, predictions=other[None]))
    )
    if not len(rows := sample_tally(family, both, thresholds, exact=True)):
        raise InputError(f"{name}: none of the rows that it scores was followed to the horizon.")
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros(1))
    # Each row has about fifty terms and products, so blocks of rows keep the memory bounded.
    for block in (slice(i, i + _BLOCK_ROWS) for i in range(0, len(rows), _BLOCK_ROWS)):
        terms = family.paired_differences(rows.prediction[block], other[block], thresholds)
        products = with_variance_products(row_differences(terms, rows[block].columns))
        for key, column in (products | {"units": np.ones(len(other[block]))}).items():
            sums[key] += np.sum(column)
    difference = {metric: independent_difference(sums, metric) for metric in terms}
    if family.has_events:
        difference["auc"] = auc_difference(rows, other)
    loss, verdict = next(iter(difference.values())), "unknown"
    if (
        loss.lower is not None
        and loss.upper is not None
        and family.tally_sample_size(rows) >= MIN_GROUP_SIZE
    ):
        verdict = "better" if loss.upper < 0 else "worse" if loss.lower > 0 else verdict
    skipped = round(usable.counts[~is_scored].sum())
    sentence = challenger_conclusion(name, family, loss, verdict)
    return Comparison(
        challenger.rows,
        skipped,
        challenger.metrics,
        difference,
        verdict,
        sentence,
        champion.metrics,
    )
