"""Further score columns on the same rows, each read as if it were the only one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import ALL, EVERYONE, Series

T = TypeVar("T")


def with_further(reading: Reading, whole: Series, other: Reading) -> Reading:
    """The reading, with the series of `other` as those of `whole`."""
    own, profile = reading.profile, other.profile
    if not profile.predictions:
        return reading
    series = {each.name: each.within(whole) for each in other.tallies}

    def renamed(by_name: Mapping[str, T]) -> dict[str, T]:
        return {series[name].name: item for name, item in by_name.items() if item}

    counts = {ALL: [profile.predictions, profile.missing_in(EVERYONE)], **profile.segments}
    faults = {ALL: profile.left_out_of(ALL), **profile.segment_faults}
    merged = replace(
        own,
        segments={**own.segments, **renamed(counts)},
        segment_faults={**own.segment_faults, **renamed(faults)},
        at_stake={**own.at_stake, **renamed(profile.at_stake)},
    )
    tallies = {series[each.name]: tally for each, tally in other.tallies.items()}
    return replace(reading, profile=merged, tallies={**reading.tallies, **tallies})
