"""Holds the safety checks that can decline a recalibration even though it reduces the loss."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import LoggedScores
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Floats, Tally
from prefect_calibration.core.windows import Window
from prefect_calibration.families.base import Family
from prefect_calibration.recalibration.history import ModelHistory, maturity_date
from prefect_calibration.recalibration.selection import (
    LossReduction,
    loss_reduction,
    residual_sum_variance,
)
from prefect_calibration.registry.recalibration import Recalibration
from prefect_calibration.registry.records import RecalibrationRecord
from prefect_calibration.stats.patterns import (
    MIN_DEVIANCE_GAIN,
    find_treatment_threshold,
    looks_like_totals,
    looks_reversed,
)
from prefect_calibration.stats.sampling import RepeatEffects
from prefect_calibration.stats.stability import (
    SMALL_PSI,
    debiased_psi,
    decile_edges,
    score_histogram,
)
from prefect_calibration.stats.stack import quantiles
from prefect_calibration.text.calibration import (
    EXPOSURE_NOTE,
    HINDSIGHT_NOTE,
    REVERSED_SCORES_NOTE,
    treatment_hint,
)

MIN_GROUP_SHARE = 0.1
"""The smallest share of the rows that a group needs in order to block a recalibration.

Harm to a smaller group does not hold back a recalibration that everyone else needs.
"""
ALPHA = 0.01
"""The probability of wrongly finding that some group is harmed, split equally among the groups."""

SEGMENT_ADVICE = (
    "To correct some rows alone, list the column that tells them apart in recalibration.by."
)

_RECENT_DAYS, _MIN_RECENT_ROWS = 7, 500
_PSI_STANDARD_ERRORS = 2.5
_MIN_NOTICEABLE_PSI = 0.02


class _Group(NamedTuple):
    """The effect of a recalibration on the rows inside, or outside, one segment.

    Attributes:
        where: The group's description in messages, such as "outside hospital=East".
        share: The group's share of all rows.
        gain: The reduction in the group's loss.
    """

    where: str
    share: float
    gain: LossReduction


def alternative_explanation(
    family: Family, tally: Tally, thresholds: Sequence[float]
) -> str | None:
    """Return a message if a tally's calibration error seems not to be the model's fault.

    A recalibration would only hide such an error. The result is None unless one of these holds:

    - The `repeats` setting picks one of each person's scores with hindsight, such as the highest.
      That makes even a perfect model look miscalibrated.
    - A rate model's scores seem to include the exposure already.
    - The scores look like the risks of the opposite outcome.
    - There are fewer events than predicted, but only among the scores above some cut-off. That
      suggests that flagged people are being treated, which prevents their events.
    """
    if RepeatEffects.of(tally).has_selection_bias:
        return HINDSIGHT_NOTE
    if family.has_exposure and looks_like_totals(tally):
        return EXPOSURE_NOTE
    if not family.threshold_metrics:
        return None
    if looks_reversed(family.pooled_discrimination(tally), *tally.means):
        return REVERSED_SCORES_NOTE
    step_risk = _find_treatment_step(family, tally, thresholds, MIN_DEVIANCE_GAIN)
    if step_risk is None:
        return None
    return (
        f"{treatment_hint(step_risk)} A recalibration would then stop flagging the people whom "
        "the treatment helps. If nobody is treated, `recalibration propose --force` fits one."
    )


def may_be_treatment(family: Family, tally: Tally, thresholds: Sequence[float]) -> bool:
    """Return whether treatment of high-risk people could explain the calibration error.

    Treatment prevents events among the people whose score is above some cut-off, so the calibration
    curve steps down there. The result is true if such a step is significant, unless a plain change
    of intercept and slope fits the data clearly better.
    """
    return (
        bool(family.threshold_metrics)
        and _find_treatment_step(family, tally, thresholds, -MIN_DEVIANCE_GAIN) is not None
    )


def _find_treatment_step(
    family: Family, tally: Tally, thresholds: Sequence[float], margin: float
) -> float | None:
    """Return the score above which there are abruptly fewer events than predicted, or None.

    Such a step in the calibration curve suggests that people above that score are being treated.

    Args:
        margin: The amount of deviance by which the step must fit better than a change of intercept
            and slope. A negative margin also accepts a step that fits slightly worse.
    """
    information = max(float(tally.weight @ family.unit_information(tally)), 1e-200)
    inflation = max(residual_sum_variance(family, tally, np.ones(len(tally))) / information, 1e-200)
    cells = tally.by_prediction()
    linear = family.linear_predictor(cells)
    return find_treatment_threshold(cells, linear, cells.prediction, thresholds, inflation, margin)


def describe_harmed_group(
    family: Family, segments: Mapping[Series, Tally], live: Recalibration, new: Recalibration
) -> str | None:
    """Return a message if `new` would clearly harm a large group of rows, or else None.

    Each segment gives two groups: the rows inside it, and the rows outside it. A group is large if
    it has at least `MIN_GROUP_SHARE` of the rows. It is harmed if both of these hold:

    - The group's loss is higher with `new` than with the `live` recalibration.
    - The group's scores are significantly miscalibrated with `new`. The test is a one-sided
      z-test, with a Bonferroni adjustment for the number of large groups.

    The message names the harmed group whose loss increases most.
    """
    by_column: dict[str | None, dict[str, tuple[Tally, Tally]]] = defaultdict(dict)
    for series, tally in segments.items():
        if len(tally):
            before, after = live.applied_to(family, tally), new.applied_to(family, tally)
            by_column[series.column][series.name] = before, after
    groups = [group for column in by_column.values() for group in _compare_groups(family, column)]
    large = [group for group in groups if group.share >= MIN_GROUP_SHARE]
    critical = ndtri(ALPHA / max(len(large), 1))
    harmed = [
        g for g in large if g.gain.value < 0 and g.gain.excess_over_expected < critical * g.gain.se
    ]
    if not harmed:
        return None
    worst = min(harmed, key=lambda group: (group.gain.value, group.where))
    return (
        "The error does not affect everyone: one recalibration for all rows would make the "
        f"predictions {worst.where} ({worst.share:.0%} of the rows) worse. {SEGMENT_ADVICE}"
    )


def _compare_groups(
    family: Family, segments: Mapping[str, tuple[Tally, Tally]]
) -> Iterator[_Group]:
    """Yield the effect of a correction inside and outside each segment of one segment column.

    The rows outside a segment are pooled because many small segments may be harmed together,
    although none shows it alone. Each segment has a tally before the correction and one after it.
    """
    gains = {name: loss_reduction(family, *pair) for name, pair in segments.items()}
    rows = sum(tally.rows.sum() for tally, _ in segments.values())
    value = sum(each.value for each in gains.values())
    variance = sum(each.se**2 for each in gains.values())
    surprise = sum(each.excess_over_expected for each in gains.values())
    for name, inside in gains.items():
        share = segments[name][0].rows.sum() / rows
        outside = LossReduction(
            value - inside.value,
            sqrt(max(variance - inside.se**2, 0)),
            surprise - inside.excess_over_expected,
        )
        yield _Group(f"outside {name}", 1 - share, outside)
        # With two segments, the inside of one is the outside of the other.
        if len(segments) > 2:
            yield _Group(f"in {name}", share, inside)


def describe_wrong_direction(
    monitor: Monitor, raw: Tally, live: Recalibration, new: Recalibration, tolerance: float
) -> str | None:
    """Return a message if a recalibration goes against `drift.direction`, or else None.

    It must move the mean score in that direction. It must also keep any deliberate margin, so it
    may move at most a tenth of the raw scores the other way by more than half the `tolerance`.
    """
    family, sign = monitor.family, monitor.drift.sign
    before, after = live.applied_to(family, raw), new.applied_to(family, raw)
    moved = sign * (family.linear_predictor(after) - family.linear_predictor(raw))
    share_against = raw.weight @ (moved < -tolerance / 2) / raw.weight.sum()
    if not sign or (
        sign * (after.means[0] - before.means[0]) > 0 and share_against <= MIN_GROUP_SHARE
    ):
        return None
    return (
        f"drift.direction is {monitor.drift.direction}, and the recalibration that fits would "
        f"{'lower' if sign > 0 else 'raise'} many scores."
    )


def describe_logging_mismatch(
    family: Family,
    live: RecalibrationRecord,
    logged: LoggedScores | None,
    original: Tally,
    current: Tally,
    new: Recalibration,
) -> str | None:
    """Return a message if the setting `recalibration.logged` seems to be wrong, or else None.

    The setting says whether the source holds raw or corrected scores. If it wrongly says `raw`, the
    monitor applies the live recalibration twice. If it wrongly says `corrected`, the recalibration
    is never applied. The setting seems wrong if the deciles of `current` are where such a mistake
    would put them, and `new` would merely undo that mistake.

    Args:
        live: The live recalibration.
        logged: The value of the setting when `live` was approved.
        original: The raw scores on which `live` was fitted and tested.
        current: The scores since `live` went live, which the monitor takes to be the raw ones.
        new: The recalibration that is to replace `live`.
    """
    if not (len(original) and len(current)):
        return None
    served = live.map.applied_to(family, original)
    mislogged = live.map.applied_to(family, served) if logged == "raw" else original
    now = (each.applied_to(family, current) for each in (live.map, new))
    expected, mistaken, observed, updated = (
        _deciles(family, tally) for tally in (served, mislogged, *now)
    )
    # The current scores must match the mistake, and the new correction must undo it. Both must hold
    # to within a third of the mistake's size.
    tolerance = np.abs(mistaken - expected).mean() / 3
    if max(np.abs(observed - mistaken).mean(), np.abs(updated - expected).mean()) >= tolerance:
        return None
    if logged == "raw":
        return (
            "recalibration.logged is raw, but the table's scores look as if recalibration "
            f"{live.number} had already been applied. Log the model's own scores."
        )
    return (
        "recalibration.logged is corrected, but the table's scores look as they did before "
        f"recalibration {live.number}, so a new one would correct them twice. Serve that "
        "recalibration, or roll it back."
    )


def _deciles(family: Family, tally: Tally) -> Floats:
    """Return the nine deciles of the scores on the link scale, with the axes (class, decile).

    A model without classes has one row.
    """
    parts = (part[np.argsort(part.prediction)] for part in family.split_by_class(tally))
    return np.array(
        [quantiles(family.linear_predictor(p), p.rows, np.arange(1, 10) / 10) for p in parts]
    )


def newest_scores(monitor: Monitor, history: ModelHistory, window: Window) -> Tally:
    """Return a tally of the last week of raw scores before `window` became mature.

    If that week has fewer than 500 rows, earlier weeks are added until there are 500, but nothing
    from before the start of `window`. For the latest judged window, the week ends with the newest
    stored score, even if that came after the window became mature.
    """
    known = Tally.sum(
        [*history.window_tallies(Window(window.start, date.max)).values(), history.recent_scores]
    )
    if window != history.windows[-1]:
        known = known[known.day < maturity_date(monitor, window).toordinal()]
    start = int(known.day.max(initial=0)) + 1 - _RECENT_DAYS
    while known.rows[known.day >= start].sum() < _MIN_RECENT_ROWS and np.any(known.day < start):
        start -= _RECENT_DAYS
    return known[known.day >= start]


def scores_have_shifted(scores: Tally, tested: Tally, reference: Tally) -> bool:
    """Return whether new scores no longer resemble the scores on which a candidate was tested.

    The distributions are compared by the PSI, less the part that sampling noise explains. The
    result is true in either of two cases:

    - The PSI between `scores` and `tested` is significantly above 0.1.
    - The candidate was tested during a temporary shift. That is, `tested` differs noticeably from
      `reference`, and `scores` resembles `reference` again.

    Args:
        scores: The new scores.
        tested: The scores on which the candidate was tested.
        reference: The scores in the reference.
    """
    edges = decile_edges(tested)
    new_counts, tested_counts, reference_counts = (
        score_histogram(tally, edges) for tally in (scores, tested, reference)
    )
    psi_from_trial = debiased_psi(new_counts, tested_counts, _PSI_STANDARD_ERRORS)
    trial_psi_from_reference = (
        debiased_psi(tested_counts, reference_counts) if len(reference) else 0.0
    )
    is_back = (
        trial_psi_from_reference >= _MIN_NOTICEABLE_PSI
        and debiased_psi(new_counts, reference_counts)
        < trial_psi_from_reference / 4
        < psi_from_trial
    )
    return bool(psi_from_trial >= SMALL_PSI or is_back)
