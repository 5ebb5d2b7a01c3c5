"""Finds the secrets among a database driver's arguments, by their names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(password|passcode|passphrase|pwd|token|secret|key|authorization)$", re.I
)


def secret_arguments(arguments: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each argument that holds a secret, at any depth.

    >>> list(secret_arguments({"private_key_file": "key.p8", "login": {"password": 1234}}))
    [('login.password', '1234')]
    """
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", text) for inner, text in secret_arguments(value))
        elif value and _SECRET_NAME.search(str(name)):
            yield str(name), str(value)
