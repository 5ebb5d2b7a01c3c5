"""Reasons not to trust an update, however much it lowers the loss."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri

from prefect_calibration.recalibration.comparison import Gain, gain
from prefect_calibration.recalibration.losses import Loss
from prefect_calibration.recalibration.map import Step
from prefect_calibration.recalibration.versions import Logged, Version
from prefect_calibration.stats.tally import Floats, Tally
from prefect_calibration.stats.weighted import quantiles

LEAST_SHARE = 0.1
"""Of the rows. A smaller group does not hold back an update that everyone else needs."""
ALPHA = 0.01


def harmed_group(loss: Loss, segments: Mapping[str, Tally], update: Step) -> str | None:
    """Sentences on a large group that the update clearly does not suit, and makes worse.

    The groups are each segment, and everyone outside it: many small segments that have not
    drifted show nothing one by one.
    """
    by_column = defaultdict(list)
    for name, tally in segments.items():
        if len(tally):
            by_column[name.partition("=")[0]].append((name, tally))
    groups = []
    for members in by_column.values():
        names, tallies = zip(*members, strict=True)
        shares = np.array([tally.rows.sum() for tally in tallies])
        shares /= shares.sum()
        gains = np.array([gain(loss, tally, update) for tally in tallies])
        for name, share, own in zip(names, shares, gains, strict=True):
            value, _, surprise = gains.sum(axis=0) - own
            se = np.sqrt(max((gains[:, 1] ** 2).sum() - own[1] ** 2, 0))
            groups.append((f"outside {name}", 1 - share, Gain(value, se, surprise)))
            if len(members) > 2:
                groups.append((f"in {name}", share, Gain(*own)))
    groups = [group for group in groups if group[1] >= LEAST_SHARE]
    critical = ndtri(ALPHA / max(len(groups), 1))
    harmed = [(g.value, where, share) for where, share, g in groups if _is_harm(g, critical)]
    if not harmed:
        return None
    _, where, share = min(harmed)
    return (
        f"The fault is not shared by all: one map for everyone would make the predictions "
        f"{where} ({share:.0%} of the rows) worse. To recalibrate a segment, give it a monitor "
        "of its own with predictions.query."
    )


def _is_harm(found: Gain, critical: float) -> bool:
    return found.value < 0 and found.surprise < critical * found.se


def wrongly_logged(
    loss: Loss, live: Version, logged: Logged | None, then: Tally, now: Tally, update: Step
) -> str | None:
    """Sentences, if the update only makes up for a table that does not hold what `logged` says.

    Args:
        then: the scores on which the live map was fitted.
        now: the scores that are taken for the served ones.
    """
    if not len(then):
        return None
    before, seen = _deciles(loss, then), _deciles(loss, now)
    expected = live.update(before)
    mistaken = live.update(expected) if logged == "raw" else before
    near = np.abs(mistaken - expected).mean() / 3
    if max(np.abs(seen - mistaken).mean(), np.abs(update(seen) - expected).mean()) >= near:
        return None
    if logged == "raw":
        return (
            f"recalibration.logged is raw, but the table's scores look as if they had been "
            f"through version {live.number} already. Log the model's own scores."
        )
    return (
        f"recalibration.logged is corrected, but the table's scores look as they did before "
        f"version {live.number}, and another map would correct them twice. Serve that version, "
        "or roll it back."
    )


def _deciles(loss: Loss, tally: Tally) -> Floats:
    order = np.argsort(tally.prediction)
    return quantiles(loss.line(tally)[order], tally.rows[order], np.arange(1, 10) / 10)
