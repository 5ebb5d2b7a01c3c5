"""Keeping names and segment values from being read as markup, mentions or headers."""

import re

from prefect_calibration.core.plain import digest

# Chat services differ in how they escape, and a notification block hides which one it is. So a
# character that could begin markup gives way to one that looks the same and means nothing.
_MARKUP = re.compile(
    r"""
      @ (?=[^\s\d])            # @channel
    | < (?=[^\s\d=]) | < (?=\S*[|@:])   # <!channel> and <a href>, but not <65
    | & (?=\#?\w+;)            # &#64;
    | \* | ~ (?=\S) | (?<![^\W_]) _     # emphasis, but not age_band
    | \[ | \]                  # links and images
    | \{ (?=\{)                # a webhook block's placeholders
    | = (?=\?)                 # an encoded word in an e-mail header
    """,
    re.VERBOSE,
)
_TO_FULL_WIDTH = 0xFEE0


def inert(text: str) -> str:
    """`text` on one line, such that no service takes any of it for an instruction.

    >>> inert("age_band=<65, 5% or more")
    'age_band=<65, 5% or more'
    >>> "@channel" in inert("ward=@channel")
    False
    """
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return _MARKUP.sub(lambda found: chr(ord(found[0]) + _TO_FULL_WIDTH), line.replace("`", "'"))


def slug(name: str) -> str:
    """A monitor's name as Prefect takes it for a key. Different names stay different.

    >>> slug("covid-test"), slug("Sepsis / ICU")
    ('covid-test', 'sepsis-icu-ccc98bd8')
    """
    plain = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    if plain == name:
        return name
    return f"{plain}-{digest(name, 8)}".lstrip("-")
