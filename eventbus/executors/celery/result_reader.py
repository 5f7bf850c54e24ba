"""The consumer's thread that turns the workers' reports and leases into outcomes."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace
from redis import RedisError

from eventbus.core.work import Failure
from eventbus.executors.base import HUNG_AFTER
from eventbus.executors.celery.claims import RedisClaims
from eventbus.executors.celery.redis_connection import logger
from eventbus.executors.celery.redis_state import (
    RedisSnapshot,
    RedisState,
    TaskLease,
    TaskReport,
    beat_interval,
)
from eventbus.executors.celery.runs import REFUSAL_PAUSE, OpenRun, OpenRuns
from eventbus.executors.celery.sender import TaskSender
from eventbus.executors.timing import stamp

_LONGEST_READ = 0.25
"""Bounds how long a cancelled run waits for this thread."""
_MANY_RUNS = 50
_PAUSE_PER_RUN = 0.000_05
_LONGEST_PAUSE = 0.02


class ResultReader:
    """A lease runs out only while Redis answers, so an outage fails no task."""

    def __init__(
        self,
        state: RedisState,
        runs: OpenRuns,
        claims: RedisClaims,
        sender: TaskSender,
        closing: threading.Event,
    ) -> None:
        self.to_withdraw: deque[OpenRun] = deque()
        self._state, self._runs, self._claims, self._sender = state, runs, claims, sender
        self._closing = closing
        self._interval = beat_interval(sender.lease)
        self._position = b"0-0"
        self._checked_at = 0.0
        self._unchanged_for: dict[str, tuple[TaskLease, float]] = {}

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                self._step()
            except Exception as error:
                if isinstance(error, RedisError):
                    self._sender.redis_status.failed(error)
                else:
                    logger.exception("Watching Celery tasks failed, and goes on.")
                self._unchanged_for.clear()
                self._closing.wait(min(self._interval, 0.5))
        with contextlib.suppress(RedisError):
            self._state.delete_sender(self._sender.name)
        self._state.redis.close()

    def _step(self) -> None:
        while self.to_withdraw:
            self._state.withdraw(self.to_withdraw[0].task_id)
            self.to_withdraw.popleft()
        wait = min(self._interval, _LONGEST_READ)
        self._position, reports = self._state.read(self._sender.name, self._position, wait)
        now = time.monotonic()
        for report in reports:
            if entry := self._runs.get(report.task_id):
                self._apply(entry, report, now)
        if now - self._checked_at >= self._interval:
            self._check_leases()
        if reports and (open_runs := len(self._runs)) >= _MANY_RUNS:
            # The workers have plenty to do, so let reports gather, for fewer reads and writes.
            self._closing.wait(min(open_runs * _PAUSE_PER_RUN, _LONGEST_PAUSE))

    def _apply(self, entry: OpenRun, report: TaskReport, now: float) -> None:
        detail = report.detail
        self._sender.routes[entry.run.handler].resends.taken(detail.sent)
        stamp(entry.run.deliveries, detail.seconds)
        if report.kind == "done":
            for place, delivery in enumerate(entry.run.deliveries):
                delivery.is_duplicate = place in detail.duplicates
            self._runs.finish(entry, len(entry.run.deliveries), None, detail.seconds)
        elif report.kind == "failed":
            self._runs.finish(entry, 0, detail.failure, detail.seconds)
        elif report.kind == "retry":
            entry.retries = max(entry.retries, detail.retries)
            entry.queued_at, entry.resends = now + detail.countdown, 0
            entry.started_at = entry.started_at or now - detail.seconds
            cause = detail.failure or Failure("Retry", "The task has sent a retry of itself.")
            self._runs.retried(entry, replace(cause, retry_after=detail.countdown))
        elif entry.cancelled and now >= self._claims.recovered_at:
            self._runs.finish(entry, 0)
        else:
            entry.return_at = now + REFUSAL_PAUSE

    def _check_leases(self) -> None:
        # Only what was true before the snapshot may be judged by it.
        entries = [e for e in self._runs.all() if e.has_ticket or e.return_at is not None]
        found = self._claims.verified_snapshot(self._sender.name, self._position)
        now = time.monotonic()
        elapsed, self._checked_at = now - self._checked_at, now
        if waiting := [entry for entry in entries if self._is_waiting(entry, found, now)]:
            self._sender.resend_if_lost(waiting)
        self._fail_expired(found.leases, min(elapsed, 2 * self._interval))
        closed = [task_id for task_id in found.tickets if not self._runs.get(task_id)]
        self._state.discard(self._sender.name, closed)
        self._sender.redis_status.succeeded()

    def _is_waiting(self, entry: OpenRun, found: RedisSnapshot, now: float) -> bool:
        """Whether the task can still start. A run that cannot goes back to the engine."""
        running = entry.task_id in found.leases
        if running:
            entry.started_at = entry.started_at or now
            entry.return_at = None
        hung_after = self._sender.routes[entry.run.handler].handler.timeout or HUNG_AFTER
        if entry.started_at and now - entry.started_at >= hung_after:
            self._runs.mark_hung(entry)
        if running:
            return False
        if entry.task_id not in found.tickets:
            if entry.return_at is None:
                # Either its report is about to be read, or Redis has lost it.
                entry.return_at = now + self._sender.lease
            elif now >= max(entry.return_at, self._claims.recovered_at):
                self._runs.finish(entry, 0)
            return False
        if entry.cancelled or not self._state.claims_are_valid(found, entry.claims):
            self.to_withdraw.append(entry)
            return False
        return True

    def _fail_expired(self, leases: Mapping[str, TaskLease], elapsed: float) -> None:
        """Fails the tasks whose beat has stopped, whoever sent them: the sender may be dead too."""
        before, self._unchanged_for = self._unchanged_for, {}
        for task_id, lease in leases.items():
            seen, unchanged_for = before.get(task_id, (None, 0.0))
            unchanged_for = unchanged_for + elapsed if seen == lease else 0.0
            self._unchanged_for[task_id] = lease, unchanged_for
            if unchanged_for >= lease.seconds:
                text = (
                    f"Process {lease.pid} of the worker {lease.worker} died while running the "
                    f"task, or could not renew its lease for {lease.seconds:g} s."
                )
                self._state.fail_lost(task_id, lease, Failure("WorkerLostError", text))
