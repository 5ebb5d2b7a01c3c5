"""A message's text, whole or shortened for a service that takes only so much."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefect_calibration.text.figures import first_sentence

_LEAST_NEWS = 200


@dataclass(frozen=True)
class AlertText:
    """Plain text. `origin` names the monitor and the time, and `ids` what can be looked up."""

    news: Sequence[str]
    advice: Sequence[str]
    link: str | None
    origin: str
    ids: str

    @property
    def whole(self) -> str:
        return _joined(*self.news, *self.advice, self._link_line, f"{self.origin}, {self.ids}")

    @property
    def _link_line(self) -> str:
        return f"Report: {self.link}" if self.link else ""

    def within(self, fits: Callable[[str], bool]) -> str:
        """The findings give way first, then the advice down to its first sentence. The ids stay."""
        if fits(self.whole):
            return self.whole
        news, ids = _joined(*self.news), self.ids
        gist = first_sentence(self.advice[0]) if self.advice else ""
        for advice in (self.advice, self.advice[:1], [gist]):
            end = _joined(*advice, self._link_line, ids)
            if fits(_joined(_cut(news, _LEAST_NEWS), end)):
                return _longest(news, end, fits)
        for end in (_joined(gist, self._link_line, ids), _joined(gist, ids)):
            if fits(end):
                return _longest(news, end, fits)
        return _longest(gist, ids, fits)


def _longest(text: str, end: str, fits: Callable[[str], bool]) -> str:
    sizes = range(1, len(text) + 1)
    size = bisect_left(sizes, True, key=lambda size: not fits(_joined(_cut(text, size), end)))
    return _joined(_cut(text, size), end)


def _cut(text: str, size: int) -> str:
    """Between words, since half a number would be another number.

    >>> _cut("on 4,321 rows", 6)
    'on...'
    """
    if len(text) <= size:
        return text
    kept = text[: size + 1].rpartition(" ")[0]
    return f"{kept}..." if kept else ""


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
