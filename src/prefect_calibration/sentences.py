"""Shortening a finding, in the same way for commands, alerts and reports."""


def first_sentence(text: str) -> str:
    """
    >>> first_sentence("It predicts 8.3%. The tolerance is 0.20.")
    'It predicts 8.3%.'
    """
    return text.partition(". ")[0].removesuffix(".") + "."
