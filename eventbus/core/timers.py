"""Timers on a clock that is passed in."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timers:
    """Actions run in the order of their times, and never before them."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    @property
    def deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time, next(self._order), action))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.at(self.now + seconds, action)

    def fire(self) -> None:
        while self._heap and self._heap[0][0] <= self.now:
            heapq.heappop(self._heap)[2]()
