"""Writes the reports of many monitors, and their index, to a folder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from prefect_calibration.config import Monitor
from prefect_calibration.core.serialization import content_hash, slug
from prefect_calibration.core.windows import Window
from prefect_calibration.engine.overview import MonitorOverview, failed_overview
from prefect_calibration.engine.report import (
    gather_summary_data,
    report_hash,
    require_whole_windows,
    save_report,
)
from prefect_calibration.errors import InputError
from prefect_calibration.report.file import ReportPath, has_content_hash, holds_non_report, save
from prefect_calibration.report.index import IndexEntry, index_entry, index_html
from prefect_calibration.results.store import Store

INDEX = "index.html"


class PageJob(NamedTuple):
    """Describes one report page to render, in a form that can be sent to another process."""

    monitor: Monitor
    path: ReportPath
    period: Window | None

    def render(self) -> Exception | None:
        """Render and save the page, and return the exception if that fails, or else None."""
        try:
            save_report(Store(self.monitor), self.path, self.period, home=INDEX)
        except Exception as error:
            return error
        return None


def save_site(
    overviews: Sequence[MonitorOverview],
    folder: ReportPath,
    period: Window | None,
    render_pages: Callable[[Sequence[PageJob]], Iterable[Exception | None]],
) -> tuple[int, list[MonitorOverview]]:
    """Write each monitor's report to `folder` unless it is up to date, and then write the index.

    Args:
        period: The span that the reports review, or None for the current state.
        render_pages: A function that renders a list of pages. For each page, in order, it returns
            None on success or else the exception.

    Returns:
        The number of reports written, and the overviews of the monitors that failed.
    """
    pages = _page_names(overviews)
    for name in (INDEX, *pages.values()):
        if holds_non_report(folder / name):
            raise InputError(f"report: {folder / name} is not a report. Choose another folder.")
    for overview in overviews:
        if overview.store and period:
            require_whole_windows(overview.store.monitor, period)
    entries: dict[Path, IndexEntry] = {}
    stale: list[tuple[MonitorOverview, PageJob]] = []
    failed = [overview for overview in overviews if overview.error]
    for overview in overviews:
        store, status, page = overview.store, overview.status, pages[overview.config]
        if store and status:
            try:
                with store.monitor.privacy.applied():
                    contents = gather_summary_data(store, status, period)
                    entries[overview.config] = index_entry(
                        overview.name, overview.last_run, page, contents
                    )
                if not has_content_hash(folder / page, report_hash(store, status, period, INDEX)):
                    stale.append((overview, PageJob(store.monitor, folder / page, period)))
            except Exception as error:
                failed.append(failed_overview(overview.config, overview.name, error))
    errors = list(render_pages([page_job for _, page_job in stale]))
    for (overview, _), render_error in zip(stale, errors, strict=True):
        if render_error:
            failed.append(failed_overview(overview.config, overview.name, render_error))
    entries |= {
        overview.config: IndexEntry(overview.name, overview.assessment) for overview in failed
    }
    for overview in overviews:
        entries[overview.config] = replace(entries[overview.config], owner=overview.owner)
    index_contents = version("prefect-calibration"), period, list(entries.values())
    index_hash = content_hash(index_contents)
    if not has_content_hash(folder / INDEX, index_hash):
        save(index_html(list(entries.values()), period, index_hash), folder / INDEX)
    return errors.count(None), failed


def _page_names(overviews: Sequence[MonitorOverview]) -> dict[Path, str]:
    """Return the file name of each monitor's report page, by the path of the monitor's file.

    A page is named after its monitor, so adding or removing other monitors does not rename it. The
    exception is a clash of names, which is resolved by appending underscores.
    """
    names: dict[Path, str] = {}
    for overview in sorted(overviews, key=lambda overview: overview.name):
        stem = slug(overview.name)[-120:]
        while f"{stem}.html" in (INDEX, *names.values()):
            stem += "_"
        names[overview.config] = f"{stem}.html"
    return names
