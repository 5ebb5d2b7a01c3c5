"""Opens alert destinations: Apprise URLs, webhooks, Prefect blocks and Prefect deployments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefect_calibration.alerts.message import Message
from prefect_calibration.alerts.sending import (
    RESPONSE_TIMEOUT_SECONDS,
    Sender,
    SendError,
    attempt_send,
    note_retry_after,
    run_redacted,
)
from prefect_calibration.config.routes import DestinationType, Route
from prefect_calibration.config.secrets import resolve_secret
from prefect_calibration.server.blocks import load_block, result_of
from prefect_calibration.server.client import api_client


@dataclass(frozen=True)
class Channel:
    """Holds the function that sends to one destination, or the reason why there is none.

    Attributes:
        sender: The function that sends one message, or None if the destination could not be opened.
        open_error: The reason why the destination could not be opened.
        is_pager: Whether the destination is a paging service, such as PagerDuty.
    """

    sender: Sender | None
    open_error: str | None = None
    is_pager: bool = False

    def messages_for(self, message: Message) -> Sequence[Message]:
        """Return the messages to send for one alert, each of which takes one request.

        A paging service, such as PagerDuty, gets a separate message for each incident, because it
        tracks each incident separately. Any other destination gets the whole alert as one message.
        """
        return (self.is_pager and message.pager_messages) or [message]

    def send(self, message: Message) -> str | None:
        """Send an alert, and return the reason why it did not arrive, or None if it did."""
        if not (sender := self.sender):
            return self.open_error
        return next(
            filter(None, (attempt_send(sender, part) for part in self.messages_for(message))), None
        )


def open_channel(route: Route) -> Channel:
    """Return a `Channel`, which holds the function that sends messages to one destination.

    Slow work, such as importing libraries and reading secrets and Prefect blocks, is done here so
    that it does not count towards the time limit for sending a message. If that work fails, no
    error is raised, and the channel's `open_error` holds the reason.
    """
    opened: list[Channel] = []

    def prepare() -> None:
        address = route.address
        resolved_address = (
            address if isinstance(address, str) else resolve_secret(address, route.setting)
        )
        opened.append(_OPENERS[route.destination_type](resolved_address))

    if error := run_redacted(prepare):
        return Channel(None, error.removeprefix(f"{route.setting}: "))
    return opened[0]


def _open_apprise_url(url: str) -> Channel:
    from prefect_calibration.alerts.services import open_service

    sender, is_pager = open_service(url)
    return Channel(sender, is_pager=is_pager)


def _open_webhook(url: str) -> Channel:
    """Return a channel that posts each alert's JSON payload to a URL."""
    if not url.lower().startswith(("http://", "https://")):
        raise SendError("give a URL that starts with https:// or http://.")

    def send(message: Message) -> None:
        headers = {"Idempotency-Key": message.id, "User-Agent": "prefect-calibration"}
        # The status code confirms delivery, so the response is streamed and its body is not read.
        import httpx

        with httpx.stream(
            "POST", url, json=message.payload, headers=headers, timeout=RESPONSE_TIMEOUT_SECONDS
        ) as response:
            note_retry_after(response.status_code, response.headers)
            if not response.is_success:
                raise SendError(f"it answered with status {response.status_code}.")

    return Channel(send)


def _open_block(name: str) -> Channel:
    """Return a channel that sends through the Prefect notification block of this name."""
    from prefect.blocks.abstract import NotificationBlock

    from prefect_calibration.alerts.services import BLOCK_URL_BUILDERS

    block = load_block(name)
    if not isinstance(block, NotificationBlock):
        raise SendError(
            f"{name} is not a notification block. For a secret that holds an Apprise URL, "
            f"write url: {{block: {name}}}."
        )
    if to_url := BLOCK_URL_BUILDERS.get(block.get_block_type_slug()):
        return _open_apprise_url(to_url(block))

    def send(message: Message) -> None:
        with block.raise_on_failure():
            result_of(block.notify(message.body, message.title))

    return Channel(send)


def _open_deployment(name: str) -> Channel:
    """Return a channel that starts a flow run of the named Prefect deployment for each alert.

    If the deployment's flow has a parameter named `alert`, it receives the alert as JSON. A test
    message starts no flow run.
    """
    from prefect.exceptions import ObjectNotFound

    try:
        with api_client() as client:
            deployment = client.read_deployment_by_name(name)
    except (ObjectNotFound, ValueError):
        raise SendError(
            "the Prefect server has no deployment of this name. Give it as flow/deployment, as "
            "`prefect deployment ls` shows it."
        ) from None
    schema = deployment.parameter_openapi_schema or {}
    takes_alert = "alert" in schema.get("properties", {})
    if missing_parameters := sorted(
        {*schema.get("required", ())} - {*deployment.parameters, "alert"}
    ):
        raise SendError(
            f"it cannot start without a value for {', '.join(missing_parameters)}. Give one in the "
            "deployment's parameters."
        )

    def send(message: Message) -> None:
        if message.payload["test"]:
            return
        with api_client() as client:
            client.create_flow_run_from_deployment(
                deployment.id,
                parameters={"alert": message.payload} if takes_alert else {},
                # Prefect scopes idempotency keys by flow, and several deployments may share a flow,
                # so the key includes the deployment's id.
                idempotency_key=f"{message.id}:{deployment.id}",
            )

    return Channel(send)


_OPENERS: dict[DestinationType, Callable[[str], Channel]] = {
    "url": _open_apprise_url,
    "webhook": _open_webhook,
    "block": _open_block,
    "deployment": _open_deployment,
}
