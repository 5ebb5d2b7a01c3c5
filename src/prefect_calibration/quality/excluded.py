"""A window's counts without an excluded segment, whose faults must not fail the others."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from prefect_calibration.core.readings import Profile
from prefect_calibration.core.series import ALL, Series


def without(profile: Profile, gone: Iterable[Series]) -> Profile:
    """`gone` are segments of one column."""
    segments, stakes = dict(profile.segments), dict(profile.at_stake)
    faults = {name: Counter(counts) for name, counts in profile.segment_faults.items()}
    own: Counter[str] = Counter()
    for series in gone:
        name, whole = series.name, series.whole.name
        (scored, missing), bad = segments.pop(name), faults.pop(name, Counter())
        if whole == ALL:
            own.update(bad, no_outcome=missing, usable=scored - missing - bad.total())
        else:
            segments[whole] = [segments[whole][0] - scored, segments[whole][1] - missing]
            faults[whole] = faults.get(whole, Counter()) - bad
        if (stake := stakes.pop(name, None)) and whole in stakes:
            stakes[whole] = [a - b for a, b in zip(stakes[whole], stake, strict=True)]
    counts: dict[str, Any] = {key: getattr(profile, key) - count for key, count in own.items()}
    return replace(profile, segments=segments, segment_faults=faults, at_stake=stakes, **counts)
