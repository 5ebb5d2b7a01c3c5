"""A message's text, whole or shortened for a service that takes only so much."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_LEAST_NEWS = 200


@dataclass(frozen=True)
class AlertText:
    """The parts of a message, in plain text.

    Attributes:
        advice: The steps to take, grouped into paragraphs.
        origin, ids: The monitor and the time, and what can be looked up.
    """

    news: Sequence[str]
    advice: Sequence[Sequence[str]]
    link: str | None
    origin: str
    ids: str

    @property
    def whole(self) -> str:
        return _joined(*self.news, *self._to_do, self._link_line, f"{self.origin}, {self.ids}")

    @property
    def _to_do(self) -> list[str]:
        return [f"What to do: {' '.join(steps)}" for steps in self.advice]

    @property
    def _link_line(self) -> str:
        return f"Report: {self.link}" if self.link else ""

    def within(self, fits: Callable[[str], bool]) -> str:
        """The findings give way first, then the advice down to its first step. The ids stay."""
        if fits(self.whole):
            return self.whole
        news, ids = _joined(*self.news), self.ids
        gist = f"What to do: {self.advice[0][0]}" if self.advice else ""
        for advice in (self._to_do, self._to_do[:1], [gist]):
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
