"""The one thing to say first about a monitor, wherever it is shown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from prefect_calibration.core.series import ALL
from prefect_calibration.core.verdicts import Call, Incident, IncidentKind, Result
from prefect_calibration.core.windows import Cadence
from prefect_calibration.text.figures import in_window
from prefect_calibration.text.labels import STATUSES


class Headline(NamedTuple):
    """The worst of the open incidents, and of the latest verdict on all cases together."""

    status: Call | IncidentKind
    segment: str = ALL

    @property
    def rank(self) -> tuple[int, bool, str]:
        return list(STATUSES).index(self.status), self.segment != ALL, self.segment


def rank(incident: Incident) -> tuple[int, bool, str]:
    """Lower is worse."""
    return Headline(incident.kind, incident.segment).rank


def worst_open(incidents: Iterable[Incident]) -> Headline | None:
    worst = leading_incident(None, incidents)
    return Headline(worst.kind, worst.segment) if worst else None


def leading_incident(whole: Result | None, incidents: Iterable[Incident]) -> Incident | None:
    """The worst open one, unless the latest verdict on all cases together is worse."""
    worst = min((each for each in incidents if each.closed is None), key=rank, default=None)
    is_outranked = worst and whole and Headline(whole.verdict.status).rank < rank(worst)
    return None if is_outranked else worst


def headline_of(whole: Result, incidents: Iterable[Incident]) -> Headline:
    worst = leading_incident(whole, incidents)
    return Headline(worst.kind, worst.segment) if worst else Headline(whole.verdict.status)


def in_segment(segment: str) -> str:
    """To follow a status."""
    return "" if segment == ALL else f" in {segment}"


def under_a_label(reason: str) -> str:
    """A verdict's first sentence, for a place where its status has been said.

    >>> under_a_label("Version v2: No evidence of drift: since May it predicts 5%.")
    'Version v2: since May it predicts 5%.'
    """
    reason = reason.replace("No evidence of drift: ", "", 1)
    return reason[0].upper() + reason[1:]


def opening_lines(
    name: str, cadence: Cadence, latest: Sequence[Result], incidents: Iterable[Incident]
) -> tuple[str, str]:
    """A title, and the sentences under it. `latest` has each segment's result, `all` first."""
    whole, incidents = latest[0], list(incidents)
    status, segment = headline_of(whole, incidents)
    alike = [i for i in incidents if (i.kind, i.segment) == (status, segment) and not i.closed]
    if alike and all(each.is_recent for each in alike):
        mature = f"The latest mature {cadence}: {whole.verdict.status}."
        return (
            f"{name}: {status}{in_segment(segment)} since {alike[0].since}",
            f"{alike[0].summary} {mature}",
        )
    when, reasons = in_window(whole.verdict.window.start, cadence), " ".join(whole.verdict.reasons)
    if segment == ALL:
        return f"{name}: {status} {when}", reasons
    own = [text for each in latest if each.segment == segment for text in each.verdict.reasons]
    return (
        f"{name}: {status} in {segment} {when}",
        " ".join([*own, f"All cases together: {whole.verdict.status}.", whole.verdict.reasons[0]]),
    )
