"""The services behind Apprise's URLs. One that pages keeps one page for each key."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import apprise
import httpx
from apprise.conversion import convert_between
from apprise.plugins import jira, opsgenie, pagerduty

from prefect_calibration.alerts.message import Message
from prefect_calibration.alerts.sending import REPLY_SECONDS, Sender, SendError
from prefect_calibration.config.routes import PAGING

_APP = "prefect-calibration"
# Apprise closes their alerts only by the ids of requests that the same process made.
_CLOSED_BY_ALIAS = {"opsgenie": opsgenie.OPSGENIE_API_LOOKUP, "jira": jira.JIRA_API_LOOKUP}


def open_service(url: str) -> tuple[Sender, bool]:
    """How to send to it, and whether it pages."""
    scheme = _service(url).url().partition("://")[0]

    def send(message: Message) -> None:
        # A service remembers its last send, and would wait seconds before the next.
        service = _service(url)
        if scheme in _CLOSED_BY_ALIAS and message.is_ending:
            _close(service, _CLOSED_BY_ALIAS[scheme][service.region_name], message)
            return
        if scheme in PAGING:
            _key_page(service, scheme, message)
        services = apprise.Apprise(service)
        body = _fitted(service, message)
        if not services.notify(body, message.title, message.severity, body_format="text"):
            raise RuntimeError

    return send, scheme in PAGING


def _service(url: str) -> Any:
    # Without these, messages would load pictures from Apprise's own site.
    asset = apprise.AppriseAsset(
        app_id=_APP, app_desc=_APP, app_url="", image_url_mask="", image_url_logo=""
    )
    services = apprise.Apprise(asset=asset)
    if not services.add(url):
        raise SendError(
            "not a URL that Apprise knows, such as slack://... or mailto://... "
            "For Teams, give the URL of a Workflows webhook."
        )
    if len(services) > 1:
        raise SendError("this holds several URLs. Give each its own entry under alerts.")
    service = services[0]
    # Apprise gives up after four seconds, so a slower service would get an alert over and over.
    service.socket_connect_timeout = service.socket_read_timeout = REPLY_SECONDS
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        # A service that refuses a long message would refuse it for ever.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return service


def _key_page(service: Any, scheme: str, page: Message) -> None:
    setattr(service, PAGING[scheme], page.id)
    if page.is_ending:
        service.action = "close" if scheme == "goalert" else "resolve"
    if scheme in _CLOSED_BY_ALIAS:
        service.action = "new"
        # A second request with the same alias would be dropped, and its responders with it.
        service.batch_size = service.default_batch_size
    if hasattr(service, "click"):
        service.click = service.click or page.wording.link


def _close(service: Any, alerts: str, page: Message) -> None:
    reply = httpx.post(
        f"{alerts}/{quote(page.id, safe='')}/close",
        params={"identifierType": "alias"},
        json={"source": _APP, "note": page.body},
        headers={"Authorization": f"GenieKey {service.apikey}", "User-Agent": _APP},
        timeout=REPLY_SECONDS,
        verify=service.verify_certificate,
    )
    if not reply.is_success:
        raise SendError(f"it answered with status {reply.status_code}.")


def _fitted(service: Any, message: Message) -> str:
    """Apprise would cut the end off, which has what to do and the ids."""
    if service.overflow_mode == apprise.OverflowMode.SPLIT:
        return message.body
    shares_room = service.title_maxlen <= 0 or service.overflow_amalgamate_title
    # Apprise may mark the title up, or keep room in it for a counter.
    title = f"{message.title}{'x' * 16}" if shares_room else ""
    form = service.resolve_format("text")

    def fits(body: str) -> bool:
        sent = convert_between("text", form, title + body)  # type: ignore[no-untyped-call]
        return bool(len(sent) <= service.body_maxlen)

    return message.wording.within(fits)


def _pagerduty_url(block: Any) -> str:
    return str(
        pagerduty.NotifyPagerDuty(
            block.api_key.get_secret_value(),
            block.integration_key.get_secret_value(),
            click=block.clickable_url,
            details=block.custom_details,
            **_fields(block, "source", "component", "group", "class_id", "region_name"),
        ).url()
    )


def _opsgenie_url(block: Any) -> str:
    marks = {"user": "@", "team": "#", "schedule": "*", "escalation": "^"}
    targets = [
        mark + name
        for kind, mark in marks.items()
        for name in getattr(block, f"target_{kind}") or ()
    ]
    options = _fields(block, "region_name", "details", "priority", "entity", "tags")
    plugin: Any = opsgenie.NotifyOpsgenie
    return str(plugin(block.apikey.get_secret_value(), targets, **options).url())


def _fields(block: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(block, name) for name in names}


BLOCK_URLS: dict[str, Callable[[Any], str]] = {
    "pager-duty-webhook": _pagerduty_url,
    "opsgenie-webhook": _opsgenie_url,
}
"""Prefect's blocks for these take no key for a page, and never resolve one."""
