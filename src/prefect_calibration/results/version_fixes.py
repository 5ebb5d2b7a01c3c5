"""Whether a new version has mended the fault that ended with the version before it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from prefect_calibration.config.alarm_rule import AlarmRule
from prefect_calibration.core.evidence import (
    CalibrationEvidence,
    LimitEvidence,
    RankingEvidence,
)
from prefect_calibration.core.model_comparison import VersionFix
from prefect_calibration.core.series import Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.tuning import TUNING
from prefect_calibration.core.verdicts import ALARMS, Incident, Verdict
from prefect_calibration.text.evidence import beyond_limit
from prefect_calibration.text.figures import number, side_by_side, window_name
from prefect_calibration.timeline.reference import LEAST_WINDOWS


def questions(
    incidents: Sequence[Incident], named: Mapping[str, Series]
) -> Iterator[tuple[Incident, Series]]:
    """For each version and its successor, the incident to answer and the series that can."""
    alarms = [i for i in incidents if i.kind in ALARMS and not i.withdrawn and i.segment in named]
    ended = [each for each in alarms if each.evidence.replaced_by]
    asked = set()
    for each in sorted(ended, key=lambda i: (i.closed, not named[i.segment].is_whole, i.opened)):
        series, successor = named[each.segment], each.evidence.replaced_by
        # One hospital cannot answer for a fault that all of them have.
        is_wider = any(
            other.segment == series.whole.name != each.segment
            and other.opened <= (each.closed or date.max) < (other.closed or date.max)
            and each.segment not in _confined_to(other)
            for other in alarms
        )
        if not is_wider and (series.version, successor) not in asked:
            asked.add((series.version, successor))
            yield each, series.within(Series(model=successor, target=series.target))


def answer(
    rule: AlarmRule,
    incident: Incident,
    series: Series,
    verdicts: Sequence[Verdict],
    tallies: Mapping[date, Tally],
) -> VersionFix:
    """Say whether the new model version fixed the incident, by the first window that can tell."""
    old, new = str(incident.evidence.version), str(series.version)
    where = "" if series.is_whole else f" in {series.segment}"
    fault = f"the fault of {old}{where}, found for {window_name(incident.opened, rule.cadence)}"
    seen: list[Tally] = []
    for verdict in verdicts:
        start = verdict.window.start
        if start < (incident.closed or start) or start not in tallies:
            continue
        seen.append(tallies[start])
        if found := _finding(rule, incident, verdict, Tally.sum(seen), len(seen)):
            is_mended, evidence = found
            said = f"Version {new} has {'' if is_mended else 'not '}mended {fault}. {evidence}"
            return VersionFix(incident.id, new, old, is_mended, start, said)
    said = f"Whether version {new} has mended {fault}, is not yet known: it needs more outcomes."
    return VersionFix(incident.id, new, old, None, None, said)


def _finding(
    rule: AlarmRule, incident: Incident, verdict: Verdict, rows: Tally, windows: int
) -> tuple[bool, str] | None:
    family, found = rule.family, incident.evidence
    if verdict.status in ALARMS:
        return False, f"It has an incident of its own. {verdict.reasons[0]}"
    is_ample, on = family.size_of(rows) >= family.least, f"On {rows.rows.sum():,.0f} rows"
    if isinstance(found, RankingEvidence):
        if not is_ample or (now := family.ranks(rows.by_prediction()).value) is None:
            return None
        before = found.reference_ranking or 0.5
        evidence = (
            f"{on} its {family.words.ranking} is {now:.2f}; the reference's was {before:.2f}."
        )
        return now - 0.5 >= TUNING.ranking_kept * (before - 0.5), evidence
    if isinstance(found, LimitEvidence) and (limit := rule.limits.get(metric := found.metric)):
        now = family.panel(rows, rule.thresholds).metrics[metric].value if is_ample else None
        if now is None:
            return None
        crossed = limit.crossed_by(now, found.reference)
        where = beyond_limit(*crossed, found.reference) if crossed else "within its limit"
        return not crossed, f"{on} its {metric} is {number(now)}, {where}."
    # No sign of a fault says little, until one of half the size would have shown.
    smallest = verdict.evidence.detectable.get(incident.indicator)
    change = found.change if isinstance(found, CalibrationEvidence) else None
    would_show = windows > 1 and smallest and smallest <= abs(change or 0) / 2
    is_long = is_ample and windows >= LEAST_WINDOWS[rule.cadence]
    if verdict.status != "ok" or not (would_show or is_long):
        return None
    said, seen = side_by_side(family, *rows.means)
    return True, f"{on} it predicts {said} and {seen} is observed, with no sign of a fault."


def _confined_to(incident: Incident) -> list[str]:
    evidence = incident.evidence
    return evidence.confined_to if isinstance(evidence, CalibrationEvidence) else []
