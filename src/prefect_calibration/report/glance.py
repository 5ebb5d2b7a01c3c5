"""One monitor in a line, as `status` and a site's index give it. This module is cheap to import."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime

from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import Incident, Result
from prefect_calibration.core.windows import Window
from prefect_calibration.report import privacy
from prefect_calibration.text.figures import labelled
from prefect_calibration.text.labels import STATES

SMALL_SEGMENT = "a small segment"


@dataclass(frozen=True)
class Glance:
    """
    Attributes:
        name: the monitor's, with its file's where two share one.
        state: a key of `STATES`.
        cause: a sentence that is fit to publish.
        error: why it cannot be read or run. It may name hosts, so it stays out of pages.
        latest: the latest window that was judged.
        ready: the recalibration that awaits a decision.
        acknowledged_by: who owns its open incidents, and how many of them if not all.
        is_owned: all that is wrong with it has been acknowledged.
    """

    name: str
    state: str
    cause: str
    since: date | None = None
    error: str | None = None
    latest: Window | None = None
    last_run: datetime | None = None
    ready: int | None = None
    acknowledged_by: str | None = None
    is_owned: bool = False

    @property
    def order(self) -> tuple[object, ...]:
        """Worst first, then those that nobody owns, then the one that has waited longest."""
        rank = list(STATES).index(self.state)
        return (
            rank,
            self.is_owned,
            not self.ready,
            self.since or date.max,
            self.name.casefold(),
        )


def placed(finding: str, segment: str) -> str:
    return finding if segment == ALL else labelled(f"In {segment}", finding)


def latest_word(incident: Incident, latest: Iterable[Result]) -> str | None:
    """What the latest verdict says of an open incident, if it is about that."""
    own = (r for r in latest if (r.segment, r.verdict.status) == (incident.segment, incident.kind))
    return next((privacy.reasons(result)[0] for result in own), None)
