"""Sends alerts to the services that the Apprise library supports, such as Slack and PagerDuty.

Paging services, such as PagerDuty, call the person on duty. They keep each problem open, as a
"page", until they get a message with the same key that resolves it. Each incident has its own key,
so that the message about its end resolves the right page.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any
from urllib.parse import quote

import apprise
import httpx
import requests
from apprise.conversion import convert_between
from apprise.plugins import jira, opsgenie, pagerduty, workflows

from prefect_calibration.alerts.message import Message
from prefect_calibration.alerts.sending import (
    RESPONSE_TIMEOUT_SECONDS,
    Sender,
    SendError,
    note_retry_after,
)
from prefect_calibration.config.routes import PAGING_KEY_PARAMETERS

_APP = "prefect-calibration"
# Apprise can close an alert in these services only if the same process opened it. So their APIs are
# called directly, to close an alert by its alias.
_CLOSE_BY_ALIAS_URLS = {"opsgenie": opsgenie.OPSGENIE_API_LOOKUP, "jira": jira.JIRA_API_LOOKUP}
_MARKDOWN_LINKS = {"workflow": "[{label}]({url})", "gchat": "{label}: {url}"}
"""How a link is written for Teams and Google Chat, to which Apprise sends only Markdown."""
_TEAMS_CHARACTERS = 4000
"""The limit for Teams, which takes 28 KB. A character can take six bytes in JSON."""


def open_service(url: str) -> tuple[Sender, bool]:
    """Return a function that sends to an Apprise URL, and whether the URL is a paging service's.

    A paging service, such as PagerDuty, keeps each problem open until it is told that it has ended.
    """
    scheme = _create_service(url).url().partition("://")[0]
    _watch_responses()

    def send(message: Message) -> None:
        # Each send uses a new service object, because a reused one would throttle itself for
        # seconds.
        service = _create_service(url)
        if scheme in _CLOSE_BY_ALIAS_URLS and message.is_ending:
            _close_by_alias(service, _CLOSE_BY_ALIAS_URLS[scheme][service.region_name], message)
            return
        if scheme in PAGING_KEY_PARAMETERS:
            _configure_page(service, scheme, message)
        services = apprise.Apprise(service)
        body_format = "text"
        if scheme in _MARKDOWN_LINKS:
            # The text holds no markup, and Apprise's escapes would show as backslashes.
            message = replace(
                message, text=replace(message.text, link_format=_MARKDOWN_LINKS[scheme])
            )
            body_format = "markdown"
        body = _body_within_limit(service, message, body_format)
        if not services.notify(body, message.title, message.severity, body_format=body_format):
            raise RuntimeError

    return send, scheme in PAGING_KEY_PARAMETERS


@cache
def _watch_responses() -> None:
    """Make the library `requests` report `Retry-After` while an alert is being sent.

    Apprise discards a response's headers, and offers no hook. Other requests are not affected.
    """
    send = requests.Session.send

    @wraps(send)
    def send_and_watch(*arguments: Any, **options: Any) -> requests.Response:
        response = send(*arguments, **options)
        note_retry_after(response.status_code, response.headers)
        return response

    requests.Session.send = send_and_watch  # type: ignore[method-assign]


def _create_service(url: str) -> Any:
    """Create the Apprise service object for a URL, which must name exactly one destination."""
    # The image URLs are blank so that messages do not load pictures from Apprise's website.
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
    # Apprise's default timeout is four seconds. A slower service would seem to have failed, and
    # would be sent the same alert repeatedly.
    service.socket_connect_timeout = service.socket_read_timeout = RESPONSE_TIMEOUT_SECONDS
    if isinstance(service, workflows.NotifyWorkflows):
        service.body_maxlen = _TEAMS_CHARACTERS
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        # A service that rejects a long message would reject every retry too, so it is truncated.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return service


def _configure_page(service: Any, scheme: str, page: Message) -> None:
    """Prepare the Apprise object of a paging service, such as PagerDuty, to send one message.

    This sets the key that identifies the incident, whether the message opens or resolves it, and
    the link to the report.
    """
    setattr(service, PAGING_KEY_PARAMETERS[scheme], page.id)
    if page.is_ending:
        service.action = "close" if scheme == "goalert" else "resolve"
    if scheme in _CLOSE_BY_ALIAS_URLS:
        service.action = "new"
        # All responders go in one request, because the service would drop a second request with the
        # same alias.
        service.batch_size = service.default_batch_size
    if hasattr(service, "click"):
        service.click = service.click or page.text.link


def _close_by_alias(service: Any, alerts_url: str, page: Message) -> None:
    """Mark a problem as resolved in Opsgenie or Jira, by calling the service's API directly.

    The service identifies the problem by `page.id`, which it calls an alias. The Apprise library is
    not used, because it can resolve only the problems that the same process reported.
    """
    response = httpx.post(
        f"{alerts_url}/{quote(page.id, safe='')}/close",
        params={"identifierType": "alias"},
        json={"source": _APP, "note": page.body},
        headers={"Authorization": f"GenieKey {service.apikey}", "User-Agent": _APP},
        timeout=RESPONSE_TIMEOUT_SECONDS,
        verify=service.verify_certificate,
    )
    note_retry_after(response.status_code, response.headers)
    if not response.is_success:
        raise SendError(f"it answered with status {response.status_code}.")


def _body_within_limit(service: Any, message: Message, given_format: str) -> str:
    """Return the message's body, shortened to fit the service's length limit.

    Apprise's own truncation would cut off the end, which holds the advice and the ids.
    """
    if service.overflow_mode == apprise.OverflowMode.SPLIT:
        return message.body
    title_counts = service.title_maxlen <= 0 or service.overflow_amalgamate_title
    # The padding allows for markup or a counter that Apprise may add to the title.
    title = f"{message.title}{'x' * 16}" if title_counts else ""
    body_format = service.resolve_format(given_format)

    def fits(body: str) -> bool:
        sent = convert_between(given_format, body_format, title + body)  # type: ignore[no-untyped-call]
        return bool(len(sent) <= service.body_maxlen)

    return message.text.shortened_to_fit(fits)


def _pagerduty_url(block: Any) -> str:
    """Return the Apprise URL that is equivalent to a Prefect PagerDuty block."""
    return str(
        pagerduty.NotifyPagerDuty(
            block.api_key.get_secret_value(),
            block.integration_key.get_secret_value(),
            click=block.clickable_url,
            details=block.custom_details,
            **_block_fields(block, "source", "component", "group", "class_id", "region_name"),
        ).url()
    )


def _opsgenie_url(block: Any) -> str:
    """Return the Apprise URL that is equivalent to a Prefect Opsgenie block."""
    prefixes = {"user": "@", "team": "#", "schedule": "*", "escalation": "^"}
    targets = [
        prefix + name
        for kind, prefix in prefixes.items()
        for name in getattr(block, f"target_{kind}") or ()
    ]
    options = _block_fields(block, "region_name", "details", "priority", "entity", "tags")
    plugin: Any = opsgenie.NotifyOpsgenie
    return str(plugin(block.apikey.get_secret_value(), targets, **options).url())


def _block_fields(block: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(block, name) for name in names}


BLOCK_URL_BUILDERS: dict[str, Callable[[Any], str]] = {
    "pager-duty-webhook": _pagerduty_url,
    "opsgenie-webhook": _opsgenie_url,
}
"""The functions that convert a Prefect paging block to an Apprise URL, by the block's type.

These blocks are not used directly, because they take no deduplication key and never resolve a page.
"""
