"""Alerts, and which destination is owed which part of one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

from pydantic import SecretStr

from prefect_calibration.config import Monitor
from prefect_calibration.config.values import Secret
from prefect_calibration.drift.findings import Finding

Kind = Literal["url", "webhook", "block", "deployment"]
KINDS: tuple[Kind, ...] = ("url", "webhook", "block", "deployment")

# A retraining job should not start because a feed was late, or because drift has ended.
_WORTH_RETRAINING = ("drift", "miscalibrated")


@dataclass(frozen=True)
class Alert:
    """The findings of one run. `created_at` is UTC."""

    id: str
    created_at: datetime
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Route:
    """One destination.

    Attributes:
        key: stands for it in the store, without giving its address away.
        setting: where the monitor names it, such as `alerts.0.url`.
        whens: a `when` for each time that the monitor lists it.
    """

    key: str
    setting: str
    kind: Kind
    address: Secret | str
    whens: tuple[tuple[str, ...], ...]

    def share_of(self, alert: Alert, latest: Mapping[str, Finding]) -> Alert | None:
        """The alert with only the findings that this destination wants, if it wants any.

        `latest` is the newest finding on each topic, which may be newer than the alert.
        """
        wanted = [f for f in alert.findings if self._wants(f, latest.get(f.topic, f))]
        return replace(alert, findings=wanted) if wanted else None

    def _wants(self, finding: Finding, latest: Finding) -> bool:
        # People get the whole story. A job is not started for what is over by now.
        if self.kind == "deployment" and not finding.is_ending and finding != latest:
            return False
        return any(_covers(when, finding) for when in self.whens)


@dataclass(frozen=True)
class Waiting:
    """An alert that a destination has yet to get. Findings of a killed run have no id yet."""

    alert_id: str | None
    created_at: datetime
    destination: str
    attempts: int = 0
    last_error: str | None = None

    @property
    def sentence(self) -> str:
        tried = f": {self.last_error} Attempts: {self.attempts}." if self.last_error else "."
        when = f"{self.created_at:%Y-%m-%d %H:%M} UTC"
        return f"The alert of {when} is waiting for {self.destination}{tried}"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "created_at": self.created_at.isoformat() + "Z"}


def routes(monitor: Monitor) -> list[Route]:
    """The monitor's destinations. One that is listed twice is sent one message."""
    found: dict[str, Route] = {}
    for number, destination in enumerate(monitor.alerts):
        kind = next(kind for kind in KINDS if getattr(destination, kind) is not None)
        address = getattr(destination, kind)
        written = address.get_secret_value() if isinstance(address, SecretStr) else address
        key = f"{kind}:{_digest(getattr(written, 'block', written), monitor.name)}"
        when = destination.when or (_WORTH_RETRAINING if kind == "deployment" else ())
        route = found.get(key) or Route(key, f"alerts.{number}.{kind}", kind, address, ())
        found[key] = replace(route, whens=(*route.whens, when))
    return list(found.values())


def _covers(when: Sequence[str], finding: Finding) -> bool:
    if not when:
        return True
    if not finding.is_ending:
        return finding.subject in when
    # Nobody is told of the end of something whose start was kept from them.
    return "closed" in when and (finding.subject in when or set(when) == {"closed"})


@lru_cache(maxsize=256)
def _digest(address: str, salt: str) -> str:
    """A slow hash, because an address may hold a password that could be guessed."""
    return hashlib.scrypt(address.encode(), salt=salt.encode(), n=2**13, r=8, p=1, dklen=8).hex()
