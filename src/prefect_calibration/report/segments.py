"""The section on segments, and on who is in the highest-risk group."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import groupby

from prefect_calibration.assessment import privacy
from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import ALARMS, Standing
from prefect_calibration.core.windows import Window
from prefect_calibration.report.charts import feature_name, plot_features
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.page import (
    Block,
    Chart,
    Legend,
    Note,
    Section,
    Strip,
    Strips,
    Table,
)
from prefect_calibration.stats.features import Contrast
from prefect_calibration.text.figures import counted, day, days, number, percent, ratio
from prefect_calibration.text.labels import STATUSES

MOST_SEGMENTS = 60
MOST_FEATURES = 8
FEATURES_OF_A_SEGMENT = 3


def segments(contents: Contents) -> Section:
    others = {name: standings for name, standings in contents.standings.items() if name != ALL}
    ranked = sorted(
        (name for name in others if not contents.disclosure.has_few(name)),
        key=lambda name: (*_badness(others[name]), name),
    )
    shown = ranked[:MOST_SEGMENTS]
    windows = [standing.window for standing in contents.standings[ALL]]
    strips = [strip(name, contents.standings[name], windows) for name in (ALL, *shown)]
    used = {status for each in strips for status, _, _ in each.runs}
    blocks: list[Block] = [
        Legend({f"cell {status}": label for status, label in STATUSES.items() if status in used}),
        Strips(
            strips, len(windows), day(windows[0].start), day(windows[-1].end - timedelta(days=1))
        ),
    ]
    if hidden := len(others) - len(ranked):
        blocks.append(Note(f"Not shown: {counted(hidden, 'segment')} of {privacy.TOO_FEW}."))
    if len(ranked) > len(shown):
        blocks.append(Note(f"These are the worst {len(shown)} of {len(ranked):,} segments."))
    lead = "This monitor has no segments, so a fault in one group could be hidden by the others."
    # Each class has a strip beside each segment's, but no incident of its own.
    count = len(contents.standings) // (len(contents.monitor.predictions.classes) + 1) - 1
    if count > 0:
        found = contents.incidents if contents.period else contents.open_incidents
        alarmed = len({i.segment for i in found if i.kind in ALARMS and not i.withdrawn} - {ALL})
        lead = (
            f"Each segment is judged on its own, {contents.monitor.window} by "
            f"{contents.monitor.window}; the worst come first. Drift or miscalibration "
            f"{'was' if contents.period else 'is'} open in {alarmed or 'none'} "
            f"of the {count:,}."
        )
    return Section(
        "segments", "Segments", lead, [*blocks, *_features(contents), *_by_segment(contents, shown)]
    )


def _badness(standings: Sequence[Standing]) -> tuple[int, ...]:
    """The latest status first, then how often it was bad before. Lower is worse."""
    counts = Counter(standing.status for standing in standings)
    alarms = counts["drift"] + counts["miscalibrated"]
    return list(STATUSES).index(standings[-1].status), -alarms, -counts["watch"]


def strip(name: str, standings: Sequence[Standing], windows: Sequence[Window]) -> Strip:
    statuses: dict[Window, str] = {standing.window: standing.status for standing in standings}
    runs = []
    for status, group in groupby(windows, lambda window: statuses.get(window, "absent")):
        run = list(group)
        label = STATUSES.get(status, "Not seen yet")
        runs.append((status, len(run), f"{label}: {days(Window(run[0].start, run[-1].end))}"))
    counts = Counter(statuses.values())
    summary = "; ".join(f"{STATUSES[s]} in {counted(n, 'window')}" for s, n in counts.items())
    return Strip("All cases" if name == ALL else name, standings[-1].status, summary, runs)


def _by_segment(contents: Contents, names: Sequence[str]) -> list[Block]:
    def described(each: Contrast) -> str:
        show = number if each.level is None else percent
        return f"{feature_name(each)}: {show(each.top)} against {show(each.rest)}"

    rows = []
    for name in names:
        safe = privacy.contrasts(contents.segment_features.get(name, ()))
        first: dict[str, Contrast] = {}
        for each in (each for each in safe if each.top is not None and each.top != each.rest):
            first.setdefault(each.feature, each)
        if first:
            rows.append(
                [name, "; ".join(map(described, [*first.values()][:FEATURES_OF_A_SEGMENT]))]
            )
    caption = (
        "Each segment's own highest tenth against its other rows, the largest difference first. "
        "Only windows in which it had 100 rows count."
    )
    title = f"What sets {contents.monitor.family.words.top_tenth} apart, in each segment"
    return [Table(title, ["Segment", "Features"], rows, caption, is_wide=True)] if rows else []


def _features(contents: Contents) -> list[Block]:
    if not contents.features or not contents.now:
        return []
    safe = privacy.contrasts(contents.features)
    shown = [each for each in safe if each.top is not None][:MOST_FEATURES]
    notes = [
        f"{feature_name(c)} is not described: {c.reason}."
        for c in safe
        if c.level is None and c.top is None
    ]
    if hidden := len(contents.features) - len(safe):
        notes.append(f"Withheld: {counted(hidden, 'value')} held by {privacy.TOO_FEW} in a group.")
    if not shown:
        return [Note(" ".join(notes))]
    before = {
        (each.feature, each.level): each.difference
        for each in privacy.contrasts(contents.reference_features)
    }
    rows = [
        [
            feature_name(each),
            *map(number if each.level is None else percent, (each.top, each.rest)),
            ratio(each.difference),
            ratio(before.get((each.feature, each.level))),
        ]
        for each in shown
    ]
    chart = Chart(
        f"What sets {contents.monitor.family.words.top_tenth} apart",
        "A longer bar is a larger difference. It describes the group; it does not show a cause.",
        f"The largest difference is in {rows[0][0]}: {rows[0][1]} against {rows[0][2]}.",
        partial(plot_features, shown),
        height=0.7 + 0.34 * len(shown),
        left=0.2,
    )
    caption = (
        f"Means and shares, {days(contents.now.span)}. The last two columns give their "
        "standardised difference, now and in the reference."
    )
    table = Table(
        "The same in figures",
        ["Feature", ">Highest tenth", ">The rest", ">Std. diff.", ">In the reference"],
        rows,
        " ".join([caption, *notes]),
    )
    return [chart, table]
