"""Recognises the names of a database driver's arguments that hold secrets."""

import re


def is_secret_argument(name: str) -> bool:
    """Return whether a driver's argument holds a secret, judging by its name.

    >>> [is_secret_argument(each) for each in ("private_key_file_pwd", "private_key_file", "role")]
    [True, False, False]
    """
    return bool(re.search(r"(password|passcode|passphrase|pwd|token|secret|key)$", name, re.I))
