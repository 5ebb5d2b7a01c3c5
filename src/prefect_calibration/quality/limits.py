"""What the gate allows in each window, and what it says when a window goes beyond that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from math import sqrt
from statistics import median

from prefect_calibration.config import Monitor
from prefect_calibration.drift.records import ALL
from prefect_calibration.quality.feed import stalled_windows, unmatched_windows
from prefect_calibration.readings import Profile
from prefect_calibration.windows import Window

_RECENT_WINDOWS = 5
_FIRST_WINDOWS = 8
# Below this, chance alone can take a window under a quarter of the usual volume.
_STEADY_VOLUME = 30
# Below this, chance alone often doubles the share of missing outcomes.
_STEADY_SHARE = 100


@dataclass(frozen=True)
class Limit:
    """A figure of one window that should be at most `allowed`, and the reason if it is not."""

    start: date
    segment: str
    found: float
    allowed: float
    reason: str


def limits(
    monitor: Monitor, profiles: Mapping[Window, Profile], last_event: date | None
) -> Iterator[Limit]:
    """`profiles` are consecutive windows in order. Empty ones have nothing to check."""
    filled = {window: profile for window, profile in profiles.items() if profile.predictions}
    usual_label = _usual_label(filled)
    for window, profile in filled.items():
        for count, reason in _faulty_rows(monitor, profile):
            yield Limit(window.start, ALL, count, 0, reason)
        yield from _missing_outcomes(monitor, window, profile)
        labels = sorted({*profile.labels, *usual_label})
        yield Limit(
            window.start,
            ALL,
            len(labels),
            1,
            f"outcomes.event: beside {monitor.outcomes.event!r} there should be one other label, "
            f"but there are {', '.join(map(repr, labels))}. Check the event's spelling, or turn "
            "the extra label into NULL in a query.",
        )
    yield from _volumes(monitor, filled)
    if monitor.outcomes.missing == "no_event":
        for window, reason in [
            *unmatched_windows(filled),
            *stalled_windows(monitor, filled, last_event),
        ]:
            yield Limit(window.start, ALL, 1, 0, reason)


def _faulty_rows(monitor: Monitor, profile: Profile) -> Iterator[tuple[int, str]]:
    valid_score = {
        "probability": "a probability from 0 to 1. If scores are percentages or logits, set "
        "predictions.scale; if they are amounts, set kind: regression; otherwise correct these "
        "rows",
        "percent": "a percentage from 0 to 100, as predictions.scale says. Correct these rows",
        "logit": "a finite logit, as predictions.scale says. Correct these rows",
    }[monitor.predictions.scale]
    valid_outcome = (
        "0/1, true/false or yes/no. For other labels, such as 1/2 or died/alive, set "
        "outcomes.event to the one that is the event"
    )
    if monitor.kind == "regression":
        valid_score = valid_outcome = "a finite number. Correct these rows"
    tie_break = "with the same time" if monitor.outcomes.time else "and nothing says which is later"
    reasons = {
        "no_id": ("predictions.id", "have no id. Fill it in, or leave them out in a query"),
        "repeated": (
            "predictions.repeats",
            "repeat an earlier id. If an id can be scored more than once, set repeats to first, "
            "last, highest or all",
        ),
        "no_score": (
            "predictions.value",
            "have no score. Fill it in, or leave them out in a query",
        ),
        "bad_score": ("predictions.value", f"have a score that is not {valid_score}"),
        "conflicting": (
            "outcomes.time",
            f"have outcome rows that disagree, {tie_break}. Correct them, or set outcomes.time "
            "to a column that orders them",
        ),
        "bad_outcome": ("outcomes.value", f"have an outcome that is not {valid_outcome}"),
        "untimed": (
            "outcomes.time",
            "have an event without a readable time, so outcomes.within cannot place it",
        ),
    }
    for fault, (key, text) in reasons.items():
        count = getattr(profile, fault)
        yield count, f"{key}: {count:,} of {profile.predictions:,} predictions {text}."


def _missing_outcomes(monitor: Monitor, window: Window, profile: Profile) -> Iterator[Limit]:
    share = monitor.quality.max_missing_outcomes
    cure = "If outcomes are only late, lengthen outcomes.delay."
    if monitor.outcomes.is_set:
        cure += " Check that the ids of both tables match."
    if monitor.kind == "binary":
        cure += " If only events are recorded, set missing: no_event."
    whole = {ALL: (profile.predictions, profile.no_outcome)}
    for segment, (scored, missing) in {**whole, **profile.segments}.items():
        # A segment is smaller, so it gets room for chance. So does a small window, but it may
        # lack no more than one of steady size, and never all.
        room = 3 * sqrt(scored * share * (1 - share))
        if segment == ALL:
            room = max(min(room, (_STEADY_SHARE - scored) * share, scored * (1 - share) - 1), 0)
        yield Limit(
            window.start,
            segment,
            missing,
            scored * share + room + 1e-9,
            f"outcomes.missing: {missing:,} of {scored:,} predictions ({missing / scored:.0%}) "
            f"have no outcome, and quality.max_missing_outcomes allows {share * 100:g}%. {cure}",
        )


def _usual_label(profiles: Mapping[Window, Profile]) -> list[str]:
    """The label of non-events in the first windows, so that a renamed one is noticed."""
    single = [profile.labels[0] for profile in profiles.values() if len(profile.labels) == 1]
    return [label for label, _ in Counter(single[:_FIRST_WINDOWS]).most_common(1)]


def _volumes(monitor: Monitor, profiles: Mapping[Window, Profile]) -> Iterator[Limit]:
    """Volume against the reference. A lasting drop becomes the new normal."""
    alike: dict[int, dict[Window, int]] = {}
    for window, profile in profiles.items():
        weekday = window.start.weekday() if monitor.window == "day" else 0
        alike.setdefault(weekday, {})[window] = profile.predictions
    for volumes in alike.values():
        counts = list(volumes.values())
        before = monitor.reference.before if monitor.reference else None
        first = sum(window.end <= before for window in volumes) if before else _FIRST_WINDOWS
        for i, (window, count) in enumerate(volumes.items()):
            recent = counts[max(i - _RECENT_WINDOWS, 0) : i]
            if not (recent and first):
                continue
            usual = min(median(counts[: min(first, i)]), median(recent))
            if usual >= _STEADY_VOLUME:
                yield Limit(
                    window.start,
                    ALL,
                    usual * monitor.quality.min_volume,
                    count,
                    f"quality.min_volume: {count:,} predictions where about {usual:,.0f} are "
                    "usual. Check that the table is fully loaded.",
                )
