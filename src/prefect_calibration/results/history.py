"""Results put together from the stored readings, verdicts and maps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import date, timedelta

from prefect_calibration.core.faults import bad_only
from prefect_calibration.core.panel import Estimate
from prefect_calibration.core.readings import Check
from prefect_calibration.core.series import ALL, LEAST_GROUP, Series, natural
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import Result
from prefect_calibration.core.windows import Window
from prefect_calibration.stats.grades import as_segment
from prefect_calibration.storage.database import Stored


def results_in(stored: Stored, span: Window, segment: str | None = None) -> list[Result]:
    readings, judgements = stored.readings, stored.judgements
    verdicts = judgements.verdicts(span, segment)
    windows, panels = readings.windows(span), readings.panels(span, segment)
    references, corrected = judgements.reference_panels(), judgements.corrected(span)
    register = stored.decisions.register()
    empty = stored.monitor.family.panel(Tally.of([], []), stored.monitor.thresholds)
    empty = replace(empty, metrics=dict.fromkeys(empty.metrics, Estimate(reason="no rows")))
    results = []
    for name in verdicts:
        reference = references.get(name, empty).metrics
        series = readings.series.get(name) or Series(name)
        for verdict in verdicts[name]:
            panel = panels[name].get(verdict.window.start, empty)
            served = corrected.get(name, {}).get(verdict.window.start)
            change = {
                metric: estimate.change_from(reference[metric])
                for metric, estimate in (served or panel).metrics.items()
                if metric in reference and verdict.status != "reference"
                if verdict.window.start >= judgements.since
            }
            item = windows[verdict.window.start]
            revision, left_out = item.revision, item.profile.left_out_of(name)
            panel = replace(panel, bad_rows=sum(bad_only(left_out).values()), left_out=left_out)
            panel = panel if series.is_whole else as_segment(panel)
            live = register.live_on(verdict.window.end - timedelta(days=1))
            number = live.number if live and series.version in (None, live.model) else None
            results.append(Result(series, verdict, panel, change, revision, served, number))
    return sorted(results, key=lambda r: (r.verdict.window, r.segment != ALL, natural(r.segment)))


def without_small_segments(stored: Stored, results: list[Result]) -> list[Result]:
    """Without those that so few people have ever been in that their name is a disclosure."""
    if all(result.segment == ALL or result.cases >= LEAST_GROUP for result in results):
        return results
    cases: Counter[str] = Counter()
    for (name, _), size in stored.readings.sizes().items():
        cases[name] += sum(size)
    return [each for each in results if each.segment == ALL or cases[each.segment] >= LEAST_GROUP]


def sound_starts(checks: Mapping[date, Check], segment: str) -> set[date]:
    """Of the windows in which a series passed the quality gate."""
    return {k for k, check in checks.items() if check.problems.keys().isdisjoint({ALL, segment})}
