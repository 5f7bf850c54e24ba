"""Tells a task that the broker has lost from one that is waiting in a long queue."""

import math
from collections.abc import Callable, Sequence

from eventbus.core.retry import backoff
from eventbus.executors.celery.runs import OpenRun

_MOST_LEASES = 32
_LEASES_BEFORE_A_PROBE = 10


class ResendPolicy:
    """For one handler. A task is sent again only on evidence, so copies cannot pile up.

    The evidence is that a worker took a later task, or that the queue is empty. Without either,
    one task is sent again as a probe, ever more rarely: if its copy is taken, it was a later task.
    """

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._newest_taken = 0.0
        self._overtaken_below = self._noted = self._noted_at = 0.0
        self._probes = 0
        self._probed_at = 0.0

    def taken(self, sent: float) -> None:
        if sent > self._newest_taken:
            self._newest_taken = sent
            self._probes = 0

    def choose(
        self, waiting: Sequence[OpenRun], now: float, queue_is_empty: Callable[[OpenRun], bool]
    ) -> list[OpenRun]:
        # Workers side by side finish out of order, so being overtaken counts only once it lasts.
        if now - self._noted_at >= self._lease / 2:
            self._overtaken_below = self._noted
            self._noted, self._noted_at = self._newest_taken, now
        overdue = {
            entry: since
            for entry in waiting
            if (since := entry.queued_at) is not None
            and now - since >= self._lease * backoff(entry.resends + 1, 1, _MOST_LEASES)
        }
        if not overdue:
            return []
        oldest = min(overdue, key=overdue.__getitem__)
        if overtaken := [each for each, since in overdue.items() if since < self._overtaken_below]:
            return overtaken
        if queue_is_empty(oldest):
            return list(overdue)
        quiet = now - max(overdue[oldest], self._probed_at)
        if quiet < self._lease * backoff(self._probes + 1, _LEASES_BEFORE_A_PROBE, math.inf):
            return []
        self._probes += 1
        self._probed_at = now
        return [oldest]
