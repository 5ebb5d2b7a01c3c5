"""The section that sets the segments side by side, over a span of windows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from prefect_calibration.assessment import privacy
from prefect_calibration.config import Monitor
from prefect_calibration.core.panel import Estimate, Panel
from prefect_calibration.core.series import EVERYONE, LEAST_GROUP, Series
from prefect_calibration.families import FAMILIES
from prefect_calibration.report.contents import Contents
from prefect_calibration.report.figures import cases
from prefect_calibration.report.page import Block, Legend, Note, Section
from prefect_calibration.report.sketches import Forest, Mark, Ruler, Tree, curves_of_each
from prefect_calibration.stats.differences import outliers
from prefect_calibration.text.figures import amount, counted, days, interval, listed, percent
from prefect_calibration.text.labels import AT_THRESHOLD

MOST_SEGMENTS = 60
_FLAGS = ("share_flagged", "sensitivity", "ppv")
_REPEATED = (
    "The intervals and tests allow for people who are scored more than once. The share flagged "
    "has none, since a person's scores can be alike however far apart they are."
)
_KEY = {
    "dot": "Estimate and 95% interval",
    "diamond apart": "Differs beyond chance",
    "hollow": "Too small to tell",
    "upright dashed": "All cases",
    "upright dotted": "Ideal",
}


class Measure(NamedTuple):
    metric: str
    threshold: float | None = None
    of_class: str | None = None

    def part(self, panel: Panel) -> Panel:
        return panel if self.of_class is None else panel.classes[self.of_class]

    def of(self, panel: Panel, *, people_repeat: bool) -> Estimate:
        found = privacy.estimate(self.part(panel), self.metric, self.threshold)
        if people_repeat and self.metric == "share_flagged":
            # The design effect is that of the outcomes, and says nothing of how scores go together.
            return replace(found, se=None, lower=None, upper=None)
        return found


Estimates = Mapping[Series, Mapping[Measure, Estimate]]
Apart = set[tuple[Series, Measure]]


def fairness(contents: Contents) -> list[Section]:
    if not contents.compared:
        return []
    monitor, (span, every) = contents.monitor, contents.compared
    panels = {s: panel for s, panel in every.items() if panel.rows >= LEAST_GROUP}
    if EVERYONE not in panels or len(panels) < 2:
        return []
    estimates, apart = compare(monitor, panels)
    differing = {series for series, _ in apart}
    ranked = sorted(
        panels.keys() - {EVERYONE}, key=lambda s: (s not in differing, -panels[s].rows, s.name)
    )
    shown = [EVERYONE, *sorted(ranked[:MOST_SEGMENTS], key=lambda series: series.name)]
    drawn = {series: panels[series] for series in shown}
    # The threshold nearest to the event rate stands for the others, until they are opened.
    rate = panels[EVERYONE].metrics["mean_outcome"].value or 0
    unmet = [at for at in monitor.thresholds if _flags_nobody(panels[EVERYONE], at)]
    met = [at for at in monitor.thresholds if at not in unmet]
    main = min(met, key=lambda at: abs(at - rate), default=None)
    blocks: list[Block] = [Legend(_KEY)]
    groups = [group for group in _measures(monitor, panels) if group[0].threshold not in unmet]
    for measures in sorted(groups, key=lambda group: group[0].threshold not in (None, main)):
        is_open = measures[0].threshold in (None, main)
        if measures[0].of_class is not None:
            is_open = any(each in measures for _, each in apart)
        blocks.append(_forest(measures, drawn, estimates, apart, not (is_open or contents.period)))
    notes = [
        "Each segment is compared with the others of its column, and a 5% chance of any false "
        "finding is shared between all the comparisons.",
        _REPEATED if monitor.predictions.people else "The cases are taken as independent.",
    ]
    if any(group[0].threshold for group in groups):
        notes.append(
            "Segments with different risks are flagged at different rates even by a perfect "
            f"model. A threshold that sets apart {privacy.TOO_FEW} is withheld."
        )
    if unmet:
        notes.append(f"Nobody is flagged at a risk of {min(unmet) * 100:g}% or more.")
    if hidden := sum(privacy.is_small(panel.rows) for panel in every.values()):
        notes.append(f"Not shown: {counted(hidden, 'segment')} of {privacy.TOO_FEW}.")
    if empty := sum(not panel.rows for panel in every.values()):
        notes.append(f"Not shown: {counted(empty, 'segment')} with no sound data in this span.")
    if len(ranked) > MOST_SEGMENTS:
        notes.append(
            f"Shown: {MOST_SEGMENTS} of {len(ranked):,}; those that differ, then the largest."
        )
    named = {_name(series): panel for series, panel in drawn.items()}
    blocks += [Note(" ".join(notes)), curves_of_each(named, "segment")]
    small = [s for s in ranked if s not in differing and not _suffices(panels[s])]
    lead = f"{days(span)}: {cases(panels[EVERYONE])}. {_findings(panels, apart)}"
    lead += f" Too small to tell: {_listed(small)}." if small else ""
    return [Section("fairness", "Segments compared", lead, blocks)]


def compare(monitor: Monitor, panels: Mapping[Series, Panel]) -> tuple[Estimates, Apart]:
    """Each segment's estimates, and those that differ from the rest of its column."""
    measures = [each for group in _measures(monitor, panels) for each in group]
    people_repeat = bool(monitor.predictions.people)
    estimates = {
        series: {each: each.of(panel, people_repeat=people_repeat) for each in measures}
        for series, panel in panels.items()
    }
    # With fewer events than this, the intervals are too rough to test with.
    tested = {
        each: [s for s, panel in panels.items() if s.column and _suffices(each.part(panel), 0.25)]
        for each in measures
    }
    level, apart = 0.05 / max(sum(map(len, tested.values())), 1), set()
    for column, each in product({series.column for series in panels}, measures):
        peers = {
            s: (estimates[s][each], panels[s].rows) for s in tested[each] if s.column == column
        }
        apart |= {(series, each) for series in outliers(peers, level)}
    return estimates, apart


def _measures(monitor: Monitor, panels: Mapping[Series, Panel]) -> list[list[Measure]]:
    """A group for each plot. Faults in two classes can cancel overall, so each has its own."""
    family = monitor.family
    flags = [name for name in _FLAGS if name in family.at_thresholds]
    names = dict.fromkeys((family.level, "slope", family.ranking))
    classes = dict.fromkeys(label for panel in panels.values() for label in panel.classes)
    return [
        *([Measure(name, of_class=label) for name in names] for label in (None, *classes)),
        *([Measure(name, at) for name in flags] for at in monitor.thresholds if flags),
    ]


def _flags_nobody(panel: Panel, threshold: float) -> bool:
    has_flags = "share_flagged" in FAMILIES[panel.kind].at_thresholds
    return has_flags and privacy.estimate(panel, "share_flagged", threshold).value == 0


def _suffices(panel: Panel, share: float = 1) -> bool:
    family = FAMILIES[panel.kind]
    return family.size_in(panel) >= family.least * share


def _label(panel: Panel, measure: Measure) -> str:
    family = FAMILIES[measure.part(panel).kind]
    return AT_THRESHOLD[measure.metric] if measure.threshold else family.shown[measure.metric].label


def _forest(
    measures: Sequence[Measure],
    panels: Mapping[Series, Panel],
    estimates: Estimates,
    apart: Apart,
    is_folded: bool,
) -> Forest:
    _, at, of_class = measures[0]
    whole = panels[EVERYONE]
    family = FAMILIES[measures[0].part(whole).kind]

    def show(figure: float | None) -> str:
        return percent(figure) if at or figure is None else amount(figure)

    trees = []
    for series, panel in panels.items():
        own, part = estimates[series], measures[0].part(panel)
        marks = [
            Mark(own[m], show(own[m].value), interval(own[m], show), (series, m) in apart)
            for m in measures
        ]
        finding, tone = "No clear difference", ""
        if series.is_whole:
            finding, tone = "", "whole"
        elif any(mark.is_apart for mark in marks):
            finding, tone = "Differs beyond chance", "apart"
        elif not _suffices(part) or not any(mark.interval for mark in marks):
            finding, tone = "Too small to tell", "small"
        trees.append(Tree(_name(series), cases(part), finding, tone, marks))
    columns = []
    for index, measure in enumerate(measures):
        ideal = None if at else family.shown[measure.metric].ideal
        # A small segment's interval must not flatten all the others.
        found = [(tree.marks[index].estimate, tree.tone == "small") for tree in trees]
        shown = [
            v for e, is_small in found for v in (e.value, *([] if is_small else [e.lower, e.upper]))
        ]
        ruler = Ruler.over([v for v in (*shown, ideal) if v is not None], bool(at))
        columns.append((_label(whole, measure), ruler, ideal))
    title = f"Flagged at a risk of {at * 100:g}% or more" if at else "Calibration and ranking"
    if of_class is not None:
        title = f"The class {of_class}, against the rest"
    return Forest(title, columns, trees, is_folded)


def _findings(panels: Mapping[Series, Panel], apart: Apart) -> str:
    by_label: dict[str, set[Series]] = {}
    for series, measure in sorted(
        apart, key=lambda each: (bool(each[1].threshold), each[1].of_class or "", each[1].metric)
    ):
        label = _label(panels[series], measure)
        label += "" if measure.of_class is None else f" of the class {measure.of_class}"
        by_label.setdefault(label, set()).add(series)
    said = [f"{label} differs beyond chance in {_listed([*of])}." for label, of in by_label.items()]
    return " ".join(said) or "No segment was found to differ from the others beyond chance."


def _listed(segments: Sequence[Series]) -> str:
    return listed(sorted(series.name for series in segments), 3)


def _name(series: Series) -> str:
    return "All cases" if series == EVERYONE else series.name
