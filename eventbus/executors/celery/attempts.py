"""One copy of a task in a worker: it takes a lease, keeps it alive, and reports how it ended."""

import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from celery.exceptions import Ignore
from redis import RedisError

from eventbus.clock import TRUSTED_SHARE, uptime
from eventbus.core.records import Partition
from eventbus.core.work import Delivery, Failure, LaneKey
from eventbus.executors.celery.messages import TaskMessage
from eventbus.executors.celery.redis_connection import ServerStatus, logger
from eventbus.executors.celery.redis_state import (
    RedisState,
    ReportDetail,
    ReportKind,
    TaskLease,
    beat_interval,
)

WORKER_ID = uuid.uuid4().hex[:12]
"""Shared by a worker's main process and the children that it forks."""

_START_INTERVAL = 0.05
_REPORT_INTERVAL = 0.1


class Stale(Ignore):
    """This copy of the task must not run. Celery logs it as ignored."""


class TaskAttempt:
    """Its lease is renewed from a successful `start` until `end`."""

    def __init__(
        self, state: RedisState, message: TaskMessage, deliveries: Sequence[Delivery], request: Any
    ) -> None:
        self.countdown: float | None = None
        """Set once the task has sent a retry of itself."""
        self.ignore: Ignore | None = None
        """What the task's body raised, kept until its transaction has committed."""
        self.lapsed = False
        """The lease was lost before the task's body began."""
        self.argsrepr = request.get("argsrepr")
        self.task_id: str = request.id
        self.retries: int = request.retries or 0
        self.renew_every = beat_interval(message.lease) / 2
        self._state, self._message = state, message
        self._deliveries = deliveries
        self._began = self._renewed_at = self._valid_until = 0.0
        self._result: tuple[ReportKind, ReportDetail] | None = None
        self._writing = threading.Lock()
        lanes: dict[tuple[str, int], set[LaneKey]] = defaultdict(set)
        for delivery in deliveries:
            lanes[delivery.record.topic, delivery.record.partition].add(delivery.lane)
        self._lease = TaskLease(
            holder=f"{WORKER_ID}.{os.urandom(6).hex()}",
            beat=0,
            seconds=message.lease,
            worker=request.hostname or "",
            pid=os.getpid(),
            lanes={str(Partition(*place)): list(keys) for place, keys in lanes.items()},
        )

    def start(self) -> bool:
        """False if this copy must not run. If Redis gave no answer, the consumer sends another."""
        message, state, asked_at = self._message, self._state, uptime()
        while True:
            try:
                result = state.start(self.task_id, self.retries, self._lease, message.claims)
                renewer.redis_status.succeeded()
                if result == "fenced":
                    detail = ReportDetail(message.sent)
                    state.end_unstarted(self.task_id, self.retries, "refused", detail)
                if result != "early":
                    break
            except RedisError as error:
                renewer.redis_status.failed(error)
            if uptime() >= asked_at + message.lease:
                return False
            time.sleep(_START_INTERVAL)
        if result != "start":
            return False
        self._began = self._renewed_at = time.monotonic()
        self._valid_until = asked_at + message.lease * TRUSTED_SHARE
        renewer.add(self)
        if not self._claims_are_current():
            self.conclude("refused")
            return False
        return True

    def require_lease(self) -> None:
        """Raises `Stale` if a consumer may have failed the task as lost.

        Call it just before the user's code: the process may have been frozen since `start`. Only
        then does it ask Redis, once.
        """
        if (asked_at := uptime()) < self._valid_until:
            return
        try:
            with self._writing:
                kept = self._state.confirm(self.task_id, self._next_beat(), self._message.claims)
            if kept and self._claims_are_current():
                self._valid_until = asked_at + self._message.lease * TRUSTED_SHARE
        except RedisError as error:
            renewer.redis_status.failed(error)
        if uptime() >= self._valid_until:
            self.lapsed = True
            raise Stale("eventbus: the task's lease lapsed before it began")

    def renew_if_due(self) -> bool:
        """The renewer's thread calls it. Returns whether it wrote to Redis."""
        now = time.monotonic()
        with self._writing:
            if now - self._renewed_at < self.renew_every or self not in renewer.running:
                return False
            self._state.renew(self.task_id, self._next_beat())
        self._renewed_at = now
        return True

    def conclude(self, kind: ReportKind, failure: Failure | None = None) -> None:
        detail = ReportDetail(
            sent=self._message.sent,
            seconds=time.monotonic() - self._began,
            failure=failure,
            retries=self.retries + 1 if kind == "retry" else 0,
            countdown=self.countdown or 0.0,
            duplicates=tuple(n for n, each in enumerate(self._deliveries) if each.is_duplicate),
        )
        self._result = kind, detail

    def end(self) -> None:
        """Reports what `conclude` was told. If the process is exiting instead, its parent does."""
        try:
            self._report()
        except Exception:
            # Redis is away, or a soft time limit has struck just now.
            renewer.report_later(self._report)

    def _report(self) -> bool:
        renewer.running.discard(self)
        # Waits for a renewal that is under way, which could otherwise bring the lease back.
        with self._writing:
            pass
        if self._result is not None:
            self._state.finish(self.task_id, self._lease, *self._result)
        return True

    def _next_beat(self) -> TaskLease:
        self._lease = msgspec.structs.replace(self._lease, beat=self._lease.beat + 1)
        return self._lease

    def _claims_are_current(self) -> bool:
        return all(map(self._state.is_current, self._message.claims.values()))


class LeaseRenewer:
    """One thread in each worker process, which renews its leases and delivers its late reports.

    A task shorter than a beat costs no renewal, and an idle process does not wake.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.redis_status = ServerStatus(
            "Redis", "Running tasks go on, and report when it is back."
        )
        self.running: set[TaskAttempt] = set()
        self._late_reports: list[Callable[[], bool]] = []
        self._starting = threading.Lock()
        self._needed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, attempt: TaskAttempt) -> None:
        self.running.add(attempt)
        self._wake()

    def report_later(self, report: Callable[[], bool]) -> None:
        """Calls `report` until it returns True. It may raise `RedisError`."""
        self._late_reports.append(report)
        self._wake()

    def _wake(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="eventbus-leases", daemon=True)
                    thread.start()
                    self._thread = thread
        if not self._needed.is_set():
            self._needed.set()

    def _run(self) -> None:
        while True:
            self._needed.clear()
            if not (self.running or self._late_reports):
                self._needed.wait()
            pause = min((attempt.renew_every for attempt in self.running.copy()), default=0.1)
            time.sleep(_REPORT_INTERVAL if self._late_reports else pause)
            for attempt in self.running.copy():
                self._try(attempt.renew_if_due)
            for report in self._late_reports.copy():
                if self._try(report):
                    self._late_reports.remove(report)

    def _try(self, write: Callable[[], bool]) -> bool:
        try:
            if write():
                self.redis_status.succeeded()
                return True
        except RedisError as error:
            self.redis_status.failed(error)
        except Exception:
            logger.exception("Keeping a task's lease failed.")
        return False


renewer = LeaseRenewer()
