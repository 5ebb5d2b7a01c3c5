"""Running a few things at once, with their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Pending(Protocol[R_co]):
    def result(self, timeout: float | None = None) -> R_co: ...


def in_turn(
    futures: Iterator[Pending[R]], at_once: int, seconds: float | None = None
) -> Iterator[R]:
    """Take a future, which starts its work, only while fewer than `at_once` are running."""
    running = deque(islice(futures, at_once))
    while running:
        result = running.popleft().result(seconds)
        running.extend(islice(futures, 1))
        yield result


def in_threads(
    work: Callable[[T], R], items: Iterable[T], at_once: int
) -> Generator[R, None, None]:
    pool = ThreadPoolExecutor(at_once)
    try:
        yield from in_turn((pool.submit(work, item) for item in items), at_once)
    finally:
        pool.shutdown(wait=False)
