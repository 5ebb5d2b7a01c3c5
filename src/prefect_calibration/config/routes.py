"""Lists a monitor's alert destinations, and selects the findings that each one receives.

It can also recover the destinations from a broken monitor file, so that the failure is reported.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr, ValidationError

from prefect_calibration.config import Monitor
from prefect_calibration.config.locations import recover_settings
from prefect_calibration.config.sections import Destination
from prefect_calibration.config.values import Secret, expand_env_vars
from prefect_calibration.core.findings import Alert, Assessment, Finding
from prefect_calibration.errors import InputError

DestinationType = Literal["url", "webhook", "block", "deployment"]
DESTINATION_TYPES: tuple[DestinationType, ...] = ("url", "webhook", "block", "deployment")
"""The keys with which an entry of `alerts` can give its address."""

# This is a deployment's default `when`. A retraining job should not start because a feed was late,
# or because drift has ended.
_RETRAINING_KINDS = ("drift", "miscalibrated")

PAGING_KEY_PARAMETERS = {
    **dict.fromkeys(("pagerduty", "goalert", "goalerts", "incidentio", "squadcast"), "dedup"),
    **dict.fromkeys(("opsimate", "opsimates"), "dedup"),
    **dict.fromkeys(("opsgenie", "jira"), "alias"),
    **dict.fromkeys(("splunk", "victorops"), "entity_id"),
    "signl4": "external_id",
    "pagertree": "thirdparty",
}
"""Maps the URL scheme of each paging service to the Apprise parameter that identifies a page.

These services keep a page open until they are told that its problem has ended.
"""
_PAGING_BLOCKS = ("pager-duty-webhook/", "opsgenie-webhook/")

# These settings are recovered from a broken file. `source` and `reads` are never used to connect,
# but they decide whether the monitor's runs need Prefect.
_RECOVERED_KEYS = ("name", "owner", "store", "source", "reads", "report_url")
_PLACEHOLDER_SETTINGS = {
    "source": "sqlite://",
    "predictions": {"table": "none", "time": "none", "value": "none"},
    "outcomes": {"value": "none", "delay": 0},
}


@dataclass(frozen=True)
class Subscription:
    """Holds the filters with which one entry of `alerts` selects findings.

    An empty filter accepts every finding.

    Attributes:
        when: The types of finding to send, such as `drift` or `closed`.
        segments: The segments whose findings to send.
    """

    when: tuple[str, ...]
    segments: tuple[str, ...]

    def covers(self, finding: Finding) -> bool:
        """Return whether a finding is of a wanted type, and about a wanted segment."""
        return self._covers_segment(finding) and _matches_when(self.when, finding)

    def _covers_segment(self, finding: Finding) -> bool:
        """Return whether a finding passes the `segments` filter.

        An empty filter passes every finding. Otherwise the finding must be about one of the listed
        segments. A finding that is about no segment, such as a failed run, passes only if `when`
        lists its type explicitly.
        """
        if not self.segments:
            return True
        if finding.segment is None:
            return finding.subject in self.when
        return any(is_in_segment(each, finding.segment) for each in self.segments)


@dataclass(frozen=True)
class Route:
    """Describes one alert destination, and the findings that it should receive.

    Attributes:
        key: The identifier of the destination in the store, which does not reveal its address.
        setting: The first setting that names the destination, such as `alerts.0.url`.
        destination_type: The type of destination.
        subscriptions: The filters of each entry of `alerts` that names this destination. A finding
            is sent if it passes the filters of any entry.
    """

    key: str
    setting: str
    destination_type: DestinationType
    address: Secret | str
    subscriptions: tuple[Subscription, ...]

    def filter_alert(self, alert: Alert, latest: Mapping[str, Finding]) -> Alert | None:
        """Return the alert with only the findings for this destination, or None if there are none.

        Args:
            latest: The newest finding on each topic. If the destination is a deployment, outdated
                findings are dropped, so that no flow starts for an incident that has since closed.
        """
        wanted = [f for f in alert.findings if self._wants(f, latest.get(f.topic, f))]
        if not wanted:
            return None
        return replace(alert, findings=wanted, assessment=self._filter_assessment(alert.assessment))

    def _filter_assessment(self, assessment: Assessment | None) -> Assessment | None:
        """Return the part of an assessment that this destination may see.

        Most destinations see all of it. A destination with a `segments` filter must be told nothing
        about other segments. So if the assessment is about another segment, the result is None. If
        it is about one of the destination's segments, only its first reason is kept, because the
        later reasons may mention other segments.
        """
        if assessment is None or not all(each.segments for each in self.subscriptions):
            return assessment
        segments = (name for each in self.subscriptions for name in each.segments)
        is_subscribed = any(is_in_segment(name, assessment.segment) for name in segments)
        return (
            replace(assessment, reasons=assessment.reasons[:1], context=())
            if is_subscribed
            else None
        )

    def _wants(self, finding: Finding, latest: Finding) -> bool:
        # People get every finding, but a job must not start for one that is already superseded.
        if self.destination_type == "deployment" and not finding.is_ending and finding != latest:
            return False
        return any(interest.covers(finding) for interest in self.subscriptions)


def routes(monitor: Monitor) -> list[Route]:
    """Return the monitor's distinct destinations.

    Entries of `alerts` with the same address are merged, so that the address gets one message.
    """
    by_key: dict[str, Route] = {}
    for number, destination in enumerate(monitor.alerts):
        destination_type, raw_address, key = _identify_destination(destination, monitor.name)
        address = getattr(destination, destination_type)
        when = destination.when or (_RETRAINING_KINDS if destination_type == "deployment" else ())
        if when and _is_paging_service(raw_address):
            when = (*when, "closed")
        subscription = Subscription(when, destination.segments)
        route = by_key.get(key) or Route(
            key, f"alerts.{number}.{destination_type}", destination_type, address, ()
        )
        by_key[key] = replace(route, subscriptions=(*route.subscriptions, subscription))
    return list(by_key.values())


def describe_destinations(monitor: Monitor) -> list[str]:
    """Describe each entry of `alerts` for the audit trail, with a hash in place of its address."""
    descriptions = []
    for destination in monitor.alerts:
        destination_type, _, key = _identify_destination(destination, monitor.name)
        when = f" when {', '.join(destination.when)}" if destination.when else ""
        where = f" in {', '.join(destination.segments)}" if destination.segments else ""
        descriptions.append(f"{destination_type} {key[-8:]}{when}{where}")
    return descriptions


def _identify_destination(
    destination: Destination, salt: str
) -> tuple[DestinationType, object, str]:
    """Return a destination's type, its address as the user wrote it, and its key in the store."""
    destination_type = next(
        destination_type
        for destination_type in DESTINATION_TYPES
        if getattr(destination, destination_type) is not None
    )
    address = getattr(destination, destination_type)
    raw_address = address.get_secret_value() if isinstance(address, SecretStr) else address
    return (
        destination_type,
        raw_address,
        f"{destination_type}:{_hash_address(getattr(raw_address, 'block', raw_address), salt)}",
    )


def is_in_segment(segment: str, series: str) -> bool:
    """Return whether a series belongs to a segment, given their names and ignoring letter case.

    The name of a series ends with the name of its segment. For example, the series `v2 / ward=3` is
    model version `v2` in the segment `ward=3`.
    """
    return f" / {series}".casefold().endswith(f" / {segment}".casefold())


def _is_paging_service(address: object) -> bool:
    """Return whether an address is that of a paging service, such as PagerDuty.

    Only the text of the address is examined, and no Prefect server is contacted. So the result is
    false for a paging service whose URL is kept in a Prefect secret block.
    """
    with suppress(InputError):
        text = expand_env_vars(str(address), "alerts").strip().lower()
        return text.partition("://")[0] in PAGING_KEY_PARAMETERS or text.startswith(_PAGING_BLOCKS)
    return False


def _matches_when(when: Sequence[str], finding: Finding) -> bool:
    """Return whether a destination's `when` setting selects a finding."""
    if not when:
        return True
    if not finding.is_ending:
        return finding.subject in when
    # A destination hears that a problem has ended only if it subscribes to that type of problem,
    # or to nothing but endings.
    return "closed" in when and (finding.subject in when or set(when) == {"closed"})


@lru_cache(maxsize=256)
def _hash_address(address: str, salt: str) -> str:
    """Hash a destination's address, so that it can be identified without being revealed.

    The address may contain a weak password. The hash is scrypt, which is deliberately slow, so that
    the password is hard to recover by guessing.
    """
    return hashlib.scrypt(address.encode(), salt=salt.encode(), n=2**13, r=8, p=1, dklen=8).hex()


@dataclass(frozen=True)
class FallbackMonitor:
    """Holds the settings recovered from an invalid monitor file, to send an alert about that file.

    Attributes:
        monitor: The monitor, which can send alerts but cannot read a source.
        is_complete: Whether the monitor's name, store and destinations were all recovered.
    """

    monitor: Monitor
    is_complete: bool


def recover_monitor(path: Path) -> FallbackMonitor | None:
    """Recover enough settings from a broken monitor file to send an alert about the failure.

    Returns:
        The recovered monitor, or None if no destination can be read.
    """
    settings, folders = recover_settings(path, (*_RECOVERED_KEYS, "folder", "alerts"))
    valid: dict[str, Any] = {}
    base = {**_PLACEHOLDER_SETTINGS, "name": "monitor", "folder": settings["folder"]}
    # The file name serves as the monitor's name if the `name` setting cannot be read.
    for key, value in [("name", path.stem), *((key, settings.get(key)) for key in _RECOVERED_KEYS)]:
        with suppress(ValidationError):
            if value is not None:
                Monitor.model_validate({**base, key: value})
                valid[key] = value
    entries = settings.get("alerts") or []
    entries, alerts = entries if isinstance(entries, list) else [entries], []
    for entry in entries:
        with suppress(ValidationError):
            alerts.append(Destination.model_validate(entry))
    if not alerts:
        return None
    monitor = Monitor.model_validate(base | valid).model_copy(update={"alerts": tuple(alerts)})
    monitor._folders = folders
    is_store_known = all(key in valid for key in settings.keys() & {"store"}) and "name" in settings
    is_name_valid = valid.get("name") == settings.get("name")
    return FallbackMonitor(
        monitor, is_store_known and is_name_valid and len(alerts) == len(entries)
    )
