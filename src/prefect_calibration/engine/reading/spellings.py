"""A new spelling of a segment's value is that value."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from unicodedata import normalize

import numpy as np

from prefect_calibration.core.readings import Reading
from prefect_calibration.core.series import EVERYONE, RARE, Series
from prefect_calibration.core.tally import Tally

# A series' name has its unprintable characters escaped.
_BLANKS = re.compile(r"(\s|\\[tnr]|\\xa0|\\u200[0-9a]|\\u202f|\\u3000)+")
_INVISIBLE = re.compile(r"\\u200[b-f]|\\ufeff|\\xad")
_WHOLE_FLOAT = re.compile(r"(?<==)(-?\d+)\.0$")


def respelled(readings: Sequence[Reading], known: Iterable[Series]) -> Iterator[Reading]:
    """Each segment under its `known` name, or else the commonest in its first window."""
    # Series that the store already keeps apart stay apart.
    names = {series: series for series in known}
    first = {_plain(series): series for series in sorted(names, key=lambda each: each.name)}
    for reading in readings:
        for series, _ in sorted(reading.tallies.items(), key=lambda item: -item[1].rows.sum()):
            if series not in names and not series.version:
                names[series] = first.setdefault(_plain(series), series)
        for series in filter(lambda each: each.version, reading.tallies):
            names[series] = names[series.served].within(series.whole)
        is_as_known = all(names[series] == series for series in reading.tallies)
        yield reading if is_as_known else _renamed(reading, names)


def name_among(known: Iterable[Series]) -> Callable[[Series], str]:
    """Gives a series the name of its `known` spelling. A version that is not known is rare."""
    names = {series: series.name for series in sorted(known, key=lambda each: each.name)}
    first = {_plain(series): name for series, name in names.items()}
    versions = {None, *(series.version for series in names)}

    def name_of(series: Series) -> str:
        series = series if series.version in versions else replace(series, model=RARE)
        return names.get(series) or first.get(_plain(series), series.name)

    return name_of


@lru_cache(maxsize=10_000)
def _plain(series: Series) -> Series:
    """The same for values that differ in case, spacing or Unicode form, and for 3 and 3.0."""
    text = _BLANKS.sub(" ", _INVISIBLE.sub("", series.segment))
    text = normalize("NFKC", text).casefold().strip()
    return replace(series, segment=_WHOLE_FLOAT.sub(r"\1", text))


def _renamed(reading: Reading, names: dict[Series, Series]) -> Reading:
    spellings: dict[Series, list[Series]] = {}
    for series in reading.tallies:
        spellings.setdefault(names[series], []).append(series)
    profile, tallies = reading.profile, {}
    segments, faults, at_stake = {}, {}, {}
    for series, alike in spellings.items():
        name, written = series.name, [each.name for each in alike]
        tallies[series] = Tally.sum(reading.tallies[each] for each in alike)
        if series != EVERYONE:
            segments[name] = np.sum([profile.segments[each] for each in written], axis=0).tolist()
        counts = (Counter(profile.segment_faults.get(each, {})) for each in written)
        if left_out := sum(counts, Counter[str]()):
            faults[name] = dict(left_out)
        if stakes := [profile.at_stake[each] for each in written if each in profile.at_stake]:
            kept = tallies[series]
            lost = np.sum(stakes, axis=0)[:2].tolist()
            at_stake[name] = [*lost, float(kept.rows.sum()), float(kept.events.sum())]
    profile = replace(profile, segments=segments, segment_faults=faults, at_stake=at_stake)
    return replace(reading, profile=profile, tallies=tallies)
