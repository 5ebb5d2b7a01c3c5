"""One attempt to send: bounded in time, and with nothing of the address in what it reports."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context
from threading import Thread

from prefect_calibration.alerts.message import Message
from prefect_calibration.errors import CalibrationError

SEND_SECONDS = 15.0
REPLY_SECONDS = SEND_SECONDS - 1

Sender = Callable[[Message], None]

# These log URLs, tokens and replies. During a send, their lines are held back.
_TALKATIVE = ("apprise", "httpx", "urllib3.connectionpool", "urllib3.connection")
_held_back: ContextVar[list[str] | None] = ContextVar("held_back", default=None)

_STATUS = re.compile(r"error=(\d{3})\b|\b([45]\d\d) [A-Z][a-z]+")
_CAUSES = {
    "timed ?out|timeout": "it did not answer in time.",
    "certificate|ssl": "its TLS connection or certificate was not accepted.",
    "authenticat": "it refused the user or password.",
    "connect|socket|protocol": "the connection failed.",
}


class SendError(CalibrationError):
    """A send failed. The text is safe to store and show."""


def attempt(send: Sender, message: Message) -> str | None:
    """Returns why the message did not arrive, or None if it did."""
    outcome: Future[str | None] = Future()

    def work() -> None:
        outcome.set_result(guarded(lambda: send(message)))

    # A library's own timeout starts anew with every byte, so a slow peer could outlast it.
    Thread(target=copy_context().run, args=(work,), daemon=True).start()
    wait([outcome], SEND_SECONDS)
    return outcome.result() if outcome.done() else "it did not answer in time."


def guarded(action: Callable[[], object]) -> str | None:
    """Run code that handles an address. Returns why it failed, in our words alone."""
    for name in _TALKATIVE:
        logging.getLogger(name).addFilter(_hold_back)
    lines: list[str] = []
    token = _held_back.set(lines)
    try:
        action()
    except CalibrationError as error:
        return str(error)
    except Exception as error:
        return _cause(" ".join([*lines, type(error).__name__, str(error)]), error)
    finally:
        _held_back.reset(token)
    return None


def _hold_back(record: logging.LogRecord) -> bool:
    lines = _held_back.get()
    if lines is not None and record.levelno >= logging.WARNING:
        lines.append(record.getMessage())
    return lines is None


def _cause(evidence: str, error: Exception) -> str:
    if status := _STATUS.search(evidence):
        return f"it answered with status {status[1] or status[2]}."
    found = (cause for sign, cause in _CAUSES.items() if re.search(sign, evidence, re.I))
    return next(found, f"it did not take the message ({type(error).__name__}).")
