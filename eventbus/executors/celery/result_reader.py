"""The thread that turns what Redis shows into outcomes."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping

from redis import RedisError

from eventbus.core.work import Failure
from eventbus.executors.celery.claims import RedisClaims
from eventbus.executors.celery.outages import Outage, logger
from eventbus.executors.celery.redis_state import (
    RedisSnapshot,
    RedisState,
    TaskLease,
    TaskReport,
    beat_interval,
)
from eventbus.executors.celery.runs import REFUSAL_PAUSE, OpenRun, OpenRuns
from eventbus.executors.celery.sender import TaskSender

_LONGEST_READ = 0.25
"""Bounds how long a recall waits for this thread."""
_CROWD = 50
_PAUSE_A_RUN = 0.000_05
_LONGEST_PAUSE = 0.02


class ResultReader:
    """Silence counts against a lease only while Redis answers, so an outage fails no task."""

    def __init__(
        self,
        *,
        lease: float,
        hung_after: Mapping[str, float],
        board: RedisState,
        runs: OpenRuns,
        claims: RedisClaims,
        sender: TaskSender,
        outage: Outage,
        closing: threading.Event,
    ) -> None:
        self.recalls: deque[OpenRun] = deque()
        self._lease, self._hung_after = lease, hung_after
        self._board, self._runs, self._claims, self._sender = board, runs, claims, sender
        self._outage, self._closing = outage, closing
        self._interval = beat_interval(lease)
        self._position = b"0-0"
        self._looked_at = 0.0
        self._silences: dict[str, tuple[TaskLease, float]] = {}

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                self._step()
            except Exception as error:
                if isinstance(error, RedisError):
                    self._outage.failed(error)
                else:
                    logger.exception("Watching Celery tasks failed, and goes on.")
                self._silences.clear()
                self._closing.wait(min(self._interval, 0.5))
        with contextlib.suppress(RedisError):
            self._board.leave(self._sender.name)
        self._board.link.close()

    def _step(self) -> None:
        while self.recalls:
            self._board.withdraw(self.recalls[0].task_id)
            self.recalls.popleft()
        wait = min(self._interval, _LONGEST_READ)
        self._position, news = self._board.read(self._sender.name, self._position, wait)
        now = time.monotonic()
        for item in news:
            if entry := self._runs.get(item.task_id):
                self._hear(entry, item, now)
        if now - self._looked_at >= self._interval:
            self._look()
        if news and (open_runs := len(self._runs)) >= _CROWD:
            # The workers have plenty to do, so let news gather: one read, and one write of tickets.
            self._closing.wait(min(open_runs * _PAUSE_A_RUN, _LONGEST_PAUSE))

    def _hear(self, entry: OpenRun, news: TaskReport, now: float) -> None:
        detail = news.detail
        self._sender.resends[entry.run.handler].taken(detail.sent)
        if news.kind == "done":
            self._runs.settle(entry, len(entry.run.deliveries), None, detail.seconds)
        elif news.kind == "failed":
            self._runs.settle(entry, 0, detail.failure, detail.seconds)
        elif news.kind == "retry":
            entry.retries = max(entry.retries, detail.retries)
            entry.queued_at, entry.resends = now + detail.countdown, 0
            entry.started_at = entry.started_at or now - detail.seconds
        elif entry.recalled and now >= self._claims.settled_at:
            self._runs.settle(entry, 0)
        else:
            entry.give_back_at = now + REFUSAL_PAUSE

    def _look(self) -> None:
        # Only what was true before the snapshot may be judged by it.
        era, held = self._claims.remember()
        entries = [e for e in self._runs.all() if e.has_ticket or e.give_back_at is not None]
        found = self._board.look(self._sender.name, self._position)
        now = time.monotonic()
        elapsed, self._looked_at = now - self._looked_at, now
        self._claims.verify(era, held, found)
        if waiting := [entry for entry in entries if self._is_waiting(entry, found, now)]:
            self._sender.review(waiting)
        self._bury_silent(found.leases, min(elapsed, 2 * self._interval))
        closed = [task_id for task_id in found.tickets if not self._runs.get(task_id)]
        self._board.discard(self._sender.name, closed)
        self._outage.over()

    def _is_waiting(self, entry: OpenRun, found: RedisSnapshot, now: float) -> bool:
        running = entry.task_id in found.leases
        if running:
            entry.started_at = entry.started_at or now
            entry.give_back_at = None
        if entry.started_at and now - entry.started_at >= self._hung_after[entry.run.handler]:
            self._runs.mark_hung(entry)
        if running:
            return False
        if entry.task_id not in found.tickets:
            if entry.give_back_at is None:
                # Either its news is about to be read, or Redis has lost it.
                entry.give_back_at = now + self._lease
            elif now >= max(entry.give_back_at, self._claims.settled_at):
                self._runs.settle(entry, 0)
            return False
        if entry.recalled or not self._board.shows(found, entry.claims):
            self.recalls.append(entry)
            return False
        return True

    def _bury_silent(self, leases: Mapping[str, TaskLease], elapsed: float) -> None:
        """Any consumer's tasks: the one that sent them may be dead too."""
        before, self._silences = self._silences, {}
        for task_id, lease in leases.items():
            seen, silence = before.get(task_id, (None, 0.0))
            silence = silence + elapsed if seen == lease else 0.0
            self._silences[task_id] = lease, silence
            if silence >= lease.seconds:
                text = (
                    f"Process {lease.pid} of the worker {lease.worker} died while running the "
                    f"task, or could not renew its lease for {lease.seconds:g} s."
                )
                self._board.bury(task_id, lease, Failure("WorkerLostError", text))
