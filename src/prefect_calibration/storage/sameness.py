"""Whether a window that is read again is the one that is stored, apart from rounding."""

from collections.abc import Callable, Mapping, Sequence
from math import isclose, sqrt
from typing import Any

from prefect_calibration.core.readings import FeatureSums, Profile, Reading
from prefect_calibration.core.series import Series
from prefect_calibration.stats.repeats import Repeats

SUMS = 7
"""The first numbers of a signature, which no setting changes."""


def signature_of(reading: Reading, series: Series, thresholds: Sequence[float]) -> list[float]:
    """Numbers that change when any score, outcome or day does, or repeats, or a threshold."""
    tally, sums = reading.tallies[series], []
    day = tally.day - reading.window.start.toordinal() + 1
    for weight in (tally.weight, tally.total):
        sums += [weight.sum(), weight @ day, weight @ tally.prediction]
    sums += [tally.weight @ tally.prediction**2, reading.profile.missing_in(series)]
    sums += filter(None, Repeats.of(tally))
    return [*map(float, sums), *thresholds]


NO_FEATURES = FeatureSums(sums=[], too_varied=[])


def counts_of(profile: Mapping[str, Any]) -> Profile:
    """Without the sums whose last digits vary from read to read. The signatures cover those."""
    pairs: dict[str, Any] = {name: {} for name in profile.get("pairs", ())}
    return Profile(**{**profile, "days": (), "pairs": pairs})


def only_features(features: FeatureSums | None, is_wanted: Callable[[str], bool]) -> FeatureSums:
    features = features or NO_FEATURES
    return FeatureSums(
        sums=[item for item in features["sums"] if is_wanted(item["feature"])],
        too_varied=[name for name in features["too_varied"] if is_wanted(name)],
    )


def has_like_features(stored: FeatureSums, read: FeatureSums | None) -> bool:
    read = read or NO_FEATURES
    before, now = (
        {(i["feature"], i["level"]): _steady(*i["top"]) + _steady(*i["rest"]) for i in each["sums"]}
        for each in (stored, read)
    )
    if before.keys() != now.keys() or set(stored["too_varied"]) != set(read["too_varied"]):
        return False
    return all(is_close(before[key], sums) for key, sums in now.items())


def _steady(count: float, total: float, squares: float) -> list[float]:
    """With the total moved away from 0, where it would be all rounding."""
    return [count, total + 2 * sqrt(count * squares), squares]


def is_close(stored: Sequence[float] | None, read: Sequence[float]) -> bool:
    """A database may add in another order each time."""
    if stored is None or len(stored) != len(read):
        return False
    return all(isclose(a, b, rel_tol=1e-10) for a, b in zip(stored, read, strict=True))
