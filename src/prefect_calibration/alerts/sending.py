"""Sends one message within a time limit, keeping the destination's URL out of errors and logs."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from email.utils import parsedate_to_datetime
from threading import Thread
from time import time

from prefect_calibration.alerts.message import Message
from prefect_calibration.errors import CalibrationError

SEND_TIMEOUT_SECONDS = 15.0
"""The time limit of one attempt to send a message."""
RESPONSE_TIMEOUT_SECONDS = SEND_TIMEOUT_SECONDS - 1
"""The network timeout given to libraries, which expires just before the attempt's time limit."""

Sender = Callable[[Message], None]

# These loggers write URLs, tokens and responses, so their output is suppressed during a send.
_SENSITIVE_LOGGERS = ("apprise", "httpx", "urllib3.connectionpool", "urllib3.connection")
_captured_warnings: ContextVar[list[str] | None] = ContextVar("captured_warnings", default=None)

_requested_pauses: ContextVar[list[float] | None] = ContextVar("requested_pauses", default=None)

_HTTP_STATUS = re.compile(r"error=(\d{3})\b|\b([45]\d\d) [A-Z][a-z]+")
_REASON_BY_PATTERN = {
    "timed ?out|timeout": "it did not answer in time.",
    "certificate|ssl": "its TLS connection or certificate was not accepted.",
    "authenticat": "it refused the user or password.",
    "connect|socket|protocol": "the connection failed.",
}


class SendError(CalibrationError):
    """Reports a failure to reach a destination, with a message that contains no secret."""


@contextmanager
def requested_pauses() -> Iterator[list[float]]:
    """Yield a list that collects the seconds for which destinations ask a sender to wait."""
    pauses: list[float] = []
    token = _requested_pauses.set(pauses)
    try:
        yield pauses
    finally:
        _requested_pauses.reset(token)


def note_retry_after(status: int, headers: Mapping[str, str]) -> None:
    """Pass a response's `Retry-After`, in seconds or as a date, to `requested_pauses`."""
    pauses, text = _requested_pauses.get(), headers.get("Retry-After")
    if pauses is None or not text or status not in (429, 503):
        return
    with suppress(ValueError):
        is_number = text.replace(".", "", 1).isdecimal()
        pauses.append(
            float(text) if is_number else parsedate_to_datetime(text).timestamp() - time()
        )


def attempt_send(send: Sender, message: Message) -> str | None:
    """Try once to send a message, and return the reason why it failed, or None if it arrived.

    The attempt is abandoned after `SEND_TIMEOUT_SECONDS`.
    """
    outcome: Future[str | None] = Future()

    def send_in_thread() -> None:
        outcome.set_result(run_redacted(lambda: send(message)))

    # A library's timeout restarts with every byte received, so a slow server could outlast it.
    # Waiting on a thread limits the total time.
    Thread(target=copy_context().run, args=(send_in_thread,), daemon=True).start()
    wait([outcome], SEND_TIMEOUT_SECONDS)
    return outcome.result() if outcome.done() else "it did not answer in time."


def run_redacted(action: Callable[[], object]) -> str | None:
    """Run `action`, and return the reason why it failed, or None if it succeeded.

    Use this for code that handles a destination's address, which may contain a secret. The logs of
    the network libraries are suppressed meanwhile, and the reason never quotes a library's error
    message.
    """
    for name in _SENSITIVE_LOGGERS:
        logging.getLogger(name).addFilter(_capture_log_record)
    log_lines: list[str] = []
    token = _captured_warnings.set(log_lines)
    try:
        action()
    except CalibrationError as error:
        return str(error)
    except Exception as error:
        return _safe_failure_reason(" ".join([*log_lines, type(error).__name__, str(error)]), error)
    finally:
        _captured_warnings.reset(token)
    return None


def _capture_log_record(record: logging.LogRecord) -> bool:
    """Return False for a log record that is emitted inside `run_redacted`, and True otherwise.

    This is a logging filter. If it blocks a warning or an error, it saves the text in memory, so
    that `run_redacted` can work out why its action failed.
    """
    log_lines = _captured_warnings.get()
    if log_lines is not None and record.levelno >= logging.WARNING:
        log_lines.append(record.getMessage())
    return log_lines is None


def _safe_failure_reason(error_text: str, error: Exception) -> str:
    """Return a sentence that says why a message could not be sent, without revealing any secret.

    The function searches `error_text` for an HTTP status, or for words such as "timeout", and
    returns a fixed sentence for what it finds.

    Args:
        error_text: The captured log lines and the exception's text, which may contain secrets.
    """
    if status := _HTTP_STATUS.search(error_text):
        return f"it answered with status {status[1] or status[2]}."
    reasons = (
        reason
        for pattern, reason in _REASON_BY_PATTERN.items()
        if re.search(pattern, error_text, re.I)
    )
    return next(reasons, f"it did not accept the message ({type(error).__name__}).")
