"""Prints the statuses of many monitors as a table, as JSON or in Prometheus's format."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, get_args

import click
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from prefect_calibration.assessment import privacy
from prefect_calibration.cli.terminal import exit_code, print_json, print_table
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.small_groups import min_group
from prefect_calibration.core.verdicts import UNUSABLE_STATUSES, IncidentKind
from prefect_calibration.core.windows import midnight
from prefect_calibration.engine.overview import MonitorOverview, open_overviews
from prefect_calibration.stats.discrimination import threshold_metric_name
from prefect_calibration.text.labels import STATE_LABELS
from prefect_calibration.text.status import describe_served

_GAUGES = {
    "state": ("1 for the state that the monitor is in, and 0 for the others.", "state"),
    "open_incidents": ("Incidents that are open, in any segment.", "kind"),
    "acknowledged_incidents": ("Open incidents that someone has acknowledged.", "kind"),
    "recalibration_ready": ("1 while a recalibration awaits a decision.",),
    "recalibration_assumed": ("1 while the metrics assume that a recalibration is served.",),
    "served_version": ("1 for each model version that is being served.", "version"),
    "waiting_alerts": ("Alerts that have not reached every destination.",),
    "last_run_timestamp_seconds": ("When the last run began.",),
    "window_end_timestamp_seconds": ("When the latest judged window ended.",),
    "rows": ("Rows with an outcome in the latest judged window.", "segment"),
    "metric": ("A metric of the served scores in the latest judged window.", "segment", "metric"),
}
"""The Prometheus gauges by name, each with its help text and then its additional label names."""


def print_overview(configs: Sequence[Path], as_json: bool) -> int:
    """Print the status of several monitors as a table or as JSON, and return the exit code.

    The exit code is 0 unless a monitor could not be read.
    """
    with open_overviews(configs) as overviews:
        if as_json:
            print_json([_as_dict(overview) for overview in overviews])
        else:
            _print_summary_table(overviews)
    return min((exit_code(overview.error) for overview in overviews if overview.error), default=0)


def _print_summary_table(overviews: Sequence[MonitorOverview]) -> None:
    headings = [
        "Monitor",
        "Status",
        "Since",
        "Judged to",
        "Last run (UTC)",
        "Acknowledged by",
        "Cause",
    ]
    print_table(headings, map(_summary_row, overviews), one_line=True)


def _summary_row(overview: MonitorOverview) -> list[str]:
    """Return the cells of one monitor's row in the table of statuses."""
    assessment = overview.assessment
    cause = " ".join(_main_reason(assessment).split())
    if assessment.versions:
        cause += f" {describe_served(assessment.versions)}."
    if assessment.ready:
        cause += f" Recalibration {assessment.ready} awaits a decision."
    return [
        overview.name,
        assessment.state,
        str(assessment.since or "-"),
        str(assessment.window.end - timedelta(days=1)) if assessment.window else "-",
        f"{overview.last_run:%Y-%m-%d %H:%M}" if overview.last_run else "-",
        assessment.acknowledged_by or "-",
        cause,
    ]


def _as_dict(overview: MonitorOverview) -> dict[str, Any]:
    """Return one monitor's status as the JSON-compatible data that `status --json` prints."""
    assessment = overview.assessment
    return {
        "monitor": overview.store.monitor.name if overview.store else overview.name,
        "owner": overview.owner,
        "config": str(overview.config),
        "state": assessment.state,
        "since": assessment.since and assessment.since.isoformat(),
        "cause": _main_reason(assessment),
        "acknowledged_by": assessment.acknowledged_by,
        "assessment": assessment.to_dict(),
        **(overview.status.to_dict() if overview.status else {"status": None}),
    }


def _main_reason(assessment: Assessment) -> str:
    """Return an assessment's error message if it has one, or else its first reason."""
    return assessment.error or assessment.reasons[0]


def print_gauges(configs: Sequence[Path]) -> None:
    """Print the status and latest metrics of several monitors in Prometheus's text format.

    A monitor that cannot be read raises no error, so that the other monitors' values still reach
    Prometheus. Its gauge `calibration_state` reports the state `unreadable`.
    """
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(f"calibration_{name}", help_text, ["monitor", *labels], registry=registry)
        for name, (help_text, *labels) in _GAUGES.items()
    }
    with open_overviews(configs) as overviews:
        for overview in overviews:
            with overview.store.monitor.privacy.applied() if overview.store else nullcontext():
                values = _gauge_values(overview)
            for name, *labels, value in values:
                if value is not None:
                    gauges[name].labels(overview.name, *labels).set(value)
    click.echo(generate_latest(registry), nl=False)


def _gauge_values(overview: MonitorOverview) -> list[tuple[Any, ...]]:
    """Return one monitor's Prometheus values, each as (gauge name, *label values, value).

    A value is None if it is undefined, or if it is suppressed to protect a small group. A segment
    gets no row count and no metrics if its latest window is a small group or is not usable.
    """
    assessment, status = overview.assessment, overview.status
    values: list[tuple[Any, ...]] = [
        ("state", state, state == assessment.state) for state in STATE_LABELS
    ]
    if not (status and overview.store):
        return values
    monitor, run, window = overview.store.monitor, overview.last_run, assessment.window
    family, kinds = monitor.family, Counter(each.kind for each in status.open_incidents)
    values += [("open_incidents", kind, kinds[kind]) for kind in get_args(IncidentKind)]
    acknowledged = Counter(each.kind for each in status.open_incidents if each.acknowledged)
    values += [
        ("acknowledged_incidents", kind, acknowledged[kind]) for kind in get_args(IncidentKind)
    ]
    values += [
        ("recalibration_ready", bool(assessment.ready)),
        ("recalibration_assumed", bool(assessment.assumed_recalibration)),
        ("waiting_alerts", len(status.waiting)),
        ("last_run_timestamp_seconds", run and run.replace(tzinfo=UTC).timestamp()),
        ("window_end_timestamp_seconds", window and midnight(window.end, monitor.zone).timestamp()),
    ]
    values += [("served_version", name, 1) for name in assessment.versions]
    for result in status.latest:
        panel, name = result.judged, result.segment
        if panel.rows < max(min_group(), 1) or result.verdict.status in UNUSABLE_STATUSES:
            continue
        values.append(("rows", name, panel.rows))
        for metric in family.headline_metrics:
            values.append(("metric", name, metric, privacy.safe_estimate(panel, metric).value))
        for threshold in monitor.thresholds:
            for statistic in family.threshold_metrics:
                value = privacy.safe_estimate(panel, statistic, threshold).value
                values.append(("metric", name, threshold_metric_name(statistic, threshold), value))
    return values
