"""Timers on a clock that is passed in."""

import heapq
import itertools
import math
from collections.abc import Callable

Timer = int

_CANCELLED_KEPT = 64


class Timers:
    """Actions run in the order of their times, and never before them."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, Timer]] = []
        self._actions: dict[Timer, Callable[[], None]] = {}
        self._numbers = itertools.count()

    @property
    def deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def at(self, time: float, action: Callable[[], None]) -> Timer:
        timer = next(self._numbers)
        self._actions[timer] = action
        heapq.heappush(self._heap, (time, timer))
        return timer

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        return self.at(self.now + seconds, action)

    def cancel(self, timer: Timer | None) -> None:
        """It may have fired already."""
        if timer is not None:
            self._actions.pop(timer, None)
        if len(self._heap) > 2 * len(self._actions) + _CANCELLED_KEPT:
            self._heap = sorted(each for each in self._heap if each[1] in self._actions)

    def fire(self) -> None:
        while self._heap and self._heap[0][0] <= self.now:
            if action := self._actions.pop(heapq.heappop(self._heap)[1], None):
                action()
