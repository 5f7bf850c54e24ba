"""Simulated time."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now = 0.0
        self._agenda = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def run_for(self, seconds):
        agenda, end = self._agenda, self.now + seconds
        for _ in range(200_000):
            if not agenda or agenda[0][0] > end:
                self.now = end
                return
            self.now, _, action, arguments = heapq.heappop(agenda)
            action(*arguments)
        raise AssertionError(f"Something spins without waiting, at {self.now:.3f} s.")
