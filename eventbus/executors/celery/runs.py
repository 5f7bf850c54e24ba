"""The runs that have no outcome yet, and the rule for sending their tasks again."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eventbus.core.retry import backoff
from eventbus.core.work import Failure, Outcome, Progress, Run
from eventbus.executors.base import Report

REFUSAL_PAUSE = 1.0
"""Seconds before a refused run goes back to the engine, which submits it again at once."""


@dataclass(eq=False, slots=True)
class OpenRun:
    run: Run
    task_id: str
    claims: dict[str, str]
    has_ticket: bool = False
    published: bool = False
    """A copy may have reached the broker."""
    queued_at: float | None = None
    """When the newest copy became ready to start; None while one is waiting to be sent."""
    resends: int = 0
    retries: int = 0
    """Celery's own count."""
    started_at: float | None = None
    hung: bool = False
    cancelled: bool = False
    return_at: float | None = None
    """It cannot start. Unless it turns out to be running, it goes back to the engine then."""


class OpenRuns:
    """Each run leaves once, with its outcome, and nothing is reported of it afterwards."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.RLock()
        self._by_id: dict[str, OpenRun] = {}
        self._by_run: dict[Run, OpenRun] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def add(self, entry: OpenRun) -> None:
        with self._lock:
            self._by_id[entry.task_id] = self._by_run[entry.run] = entry

    def get(self, task_id: str) -> OpenRun | None:
        return self._by_id.get(task_id)

    def of(self, run: Run) -> OpenRun | None:
        return self._by_run.get(run)

    def all(self) -> list[OpenRun]:
        with self._lock:
            return list(self._by_id.values())

    def may_publish(self, entry: OpenRun) -> bool:
        with self._lock:
            if entry.cancelled or entry.task_id not in self._by_id:
                return False
            entry.published = True
            return True

    def cancel(self, entry: OpenRun) -> bool:
        """Returns whether a copy was published, in which case its ticket must be withdrawn."""
        with self._lock:
            entry.cancelled = True
            if not entry.published:
                self.finish(entry, 0)
            return entry.published

    def mark_hung(self, entry: OpenRun) -> None:
        with self._lock:
            if not entry.hung and entry.task_id in self._by_id:
                entry.hung = True
                self._report(Progress(entry.run, hung=True))

    def retried(self, entry: OpenRun, failure: Failure) -> None:
        with self._lock:
            if entry.task_id in self._by_id:
                self._report(Progress(entry.run, retried=failure))

    def finish(
        self, entry: OpenRun, done: int, failure: Failure | None = None, seconds: float = 0.0
    ) -> None:
        with self._lock:
            if self._by_id.pop(entry.task_id, None):
                del self._by_run[entry.run]
                self._report(Outcome(entry.run, done, failure, seconds))


_MOST_LEASES = 32
_LEASES_BEFORE_A_PROBE = 10


class ResendPolicy:
    """Tells one handler's lost tasks from those that wait in a long queue.

    A task counts as lost if a worker took a later one, or if the queue is empty. Otherwise one task
    is sent again as a probe, ever more rarely: if that copy is taken, it has overtaken the rest.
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
