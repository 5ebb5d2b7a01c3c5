"""The four kinds of destination."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from prefect_calibration.alerts.message import Message
from prefect_calibration.alerts.sending import SEND_SECONDS, Sender, SendError, attempt, guarded
from prefect_calibration.config.routes import Medium, Route
from prefect_calibration.config.secrets import reveal
from prefect_calibration.server.client import api

_REPLY_SECONDS = SEND_SECONDS - 1


@dataclass(frozen=True)
class Channel:
    """A destination that is ready to be sent to, or the reason why it is not."""

    sender: Sender | None
    fault: str | None

    def send(self, message: Message) -> str | None:
        """Returns why the message did not arrive, or None if it did."""
        return attempt(self.sender, message) if self.sender else self.fault


def open_channel(route: Route) -> Channel:
    """Do beforehand whatever is slow: imports, and reading secrets and blocks."""
    senders: list[Sender] = []

    def prepare() -> None:
        address = route.address
        text = address if isinstance(address, str) else reveal(address, route.setting)
        senders.append(_MEDIA[route.medium](text))

    fault = guarded(prepare)
    return Channel(
        senders[0] if senders else None, fault and fault.removeprefix(f"{route.setting}: ")
    )


def _apprise(url: str) -> Sender:
    import apprise

    # Without these, messages would load pictures from Apprise's own site.
    asset = apprise.AppriseAsset(
        app_id="prefect-calibration",
        app_desc="prefect-calibration",
        app_url="",
        image_url_mask="",
        image_url_logo="",
    )
    services = apprise.Apprise(asset=asset)
    if not services.add(url):
        raise SendError("not a URL that Apprise knows, such as slack://... or mailto://...")
    if len(services) > 1:
        raise SendError("this holds several URLs. Give each its own entry under alerts.")
    service = services[0]
    # Apprise gives up after four seconds, so a slower service would get an alert over and over.
    service.socket_connect_timeout = service.socket_read_timeout = _REPLY_SECONDS
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        # A service that refuses a long message would refuse it for ever.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE

    def send(message: Message) -> None:
        if not services.notify(message.body, message.title, message.severity, body_format="text"):
            raise RuntimeError

    return send


def _webhook(url: str) -> Sender:
    if not url.lower().startswith(("http://", "https://")):
        raise SendError("give a URL that starts with https:// or http://.")

    def send(message: Message) -> None:
        headers = {"Idempotency-Key": message.id, "User-Agent": "prefect-calibration"}
        # The status is the receipt, so the reply's body is not waited for.
        with httpx.stream(
            "POST", url, json=message.payload, headers=headers, timeout=_REPLY_SECONDS
        ) as reply:
            if not reply.is_success:
                raise SendError(f"it answered with status {reply.status_code}.")

    return send


def _block(name: str) -> Sender:
    from prefect.blocks.abstract import NotificationBlock
    from prefect.blocks.core import Block

    try:
        with api():
            block = Block.load(name)
    except ValueError:
        raise SendError(
            "the Prefect server has no usable block of this name. Give it as type/name, the "
            "slug that `prefect block ls` shows."
        ) from None
    except KeyError:
        raise SendError("the package that defines this type of block is not installed.") from None
    if not isinstance(block, NotificationBlock):
        raise SendError(
            f"{name} is not a notification block. For a secret that holds an Apprise URL, "
            f"write url: {{block: {name}}}."
        )

    def send(message: Message) -> None:
        with block.raise_on_failure():
            sending = block.notify(message.body, message.title)
            if inspect.iscoroutine(sending):
                asyncio.run(sending)

    return send


def _deployment(name: str) -> Sender:
    from prefect.exceptions import ObjectNotFound

    try:
        with api() as client:
            deployment = client.read_deployment_by_name(name)
    except (ObjectNotFound, ValueError):
        raise SendError(
            "the Prefect server has no deployment of this name. Give it as flow/deployment, as "
            "`prefect deployment ls` shows it."
        ) from None
    schema = deployment.parameter_openapi_schema or {}
    takes_alert = "alert" in schema.get("properties", {})
    if unset := sorted({*schema.get("required", ())} - {*deployment.parameters, "alert"}):
        raise SendError(
            f"it cannot start without a value for {', '.join(unset)}. Give one in the "
            "deployment's parameters."
        )

    def send(message: Message) -> None:
        if message.payload["test"]:
            return
        with api() as client:
            client.create_flow_run_from_deployment(
                deployment.id,
                parameters={"alert": message.payload} if takes_alert else {},
                # Prefect keeps these keys by flow, which several deployments may share.
                idempotency_key=f"{message.id}:{deployment.id}",
            )

    return send


_MEDIA: dict[Medium, Callable[[str], Sender]] = {
    "url": _apprise,
    "webhook": _webhook,
    "block": _block,
    "deployment": _deployment,
}
