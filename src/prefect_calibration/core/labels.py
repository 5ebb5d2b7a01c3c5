"""How outcomes are written."""

from contextlib import suppress

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "."})
"""How a missing value is written, in lower case."""

YES = ("1", "1.0", "true", "t", "yes", "y")
NO = ("0", "0.0", "false", "f", "no", "n")
"""How an event and its absence are written, in lower case. The SQL reads the same lists."""


def plain_label(text: str) -> str:
    """One spelling for lower-case labels that mean the same.

    >>> [plain_label(text) for text in ("2.0", "no", "t", "alive")]
    ['2', '0', '1', 'alive']
    """
    with suppress(ValueError):
        return f"{float(text) + 0.0:.15g}"  # Adding 0 turns -0 into 0.
    return "1" if text in YES else "0" if text in NO else text
