"""One thread in each worker process keeps its leases alive, and delivers its late reports."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from celery.exceptions import Ignore
from redis import RedisError

from eventbus.clock import TRUSTED_SHARE, uptime
from eventbus.core.records import Partition
from eventbus.core.work import Delivery, Failure, LaneKey
from eventbus.executors.celery.messages import TaskMessage
from eventbus.executors.celery.outages import Outage, logger
from eventbus.executors.celery.redis_state import (
    RedisState,
    ReportDetail,
    ReportKind,
    TaskLease,
    beat_interval,
)

_PAUSE = 0.05


class Stale(Ignore):
    """This copy of the task must not run. Celery logs it as ignored."""


class TaskAttempt:
    """Its lease is renewed from a successful `start` until `end`."""

    def __init__(self, state: RedisState, message: TaskMessage, request: Any) -> None:
        self.countdown: float | None = None
        """Set once the task has sent a retry of itself."""
        self.ignore: Ignore | None = None
        """What the task's body raised, kept until its transaction has committed."""
        self.lapsed = False
        """The lease was lost before the task's body began."""
        self.argsrepr = request.get("argsrepr")
        self.task_id: str = request.id
        self.retries: int = request.retries or 0
        self._state, self._message = state, message
        self._hostname = request.hostname or ""
        self._renewed: RenewedLease | None = None
        self._began = 0.0
        self._valid_until = 0.0
        self._result: tuple[ReportKind, ReportDetail] | None = None

    def start(self, deliveries: Sequence[Delivery], worker_id: str) -> bool:
        """False if this copy must not run. If that is for want of an answer, another is sent."""
        message, state = self._message, self._state
        lanes: dict[tuple[str, int], set[LaneKey]] = defaultdict(set)
        for delivery in deliveries:
            lanes[delivery.record.topic, delivery.record.partition].add(delivery.lane)
        lease = TaskLease(
            holder=f"{worker_id}.{os.urandom(6).hex()}",
            beat=0,
            seconds=message.lease,
            worker=self._hostname,
            pid=os.getpid(),
            lanes={str(Partition(*location)): list(keys) for location, keys in lanes.items()},
        )
        asked_at = uptime()
        while True:
            try:
                result = state.start(self.task_id, self.retries, lease, message.claims)
                renewer.outage.over()
                if result == "fenced":
                    state.end_unstarted(
                        self.task_id, self.retries, "refused", ReportDetail(message.sent)
                    )
                if result != "early":
                    break
            except RedisError as error:
                renewer.outage.failed(error)
            if uptime() >= asked_at + message.lease:
                return False
            time.sleep(_PAUSE)
        if result != "start":
            return False
        self._began = time.monotonic()
        self._valid_until = asked_at + message.lease * TRUSTED_SHARE
        self._renewed = RenewedLease(state, self.task_id, lease, self._began)
        renewer.add(self._renewed)
        if not self._claims_are_current():
            self.conclude("refused")
            return False
        return True

    def require_lease(self) -> None:
        """Raises `Stale` unless no one can have given the task up for dead yet.

        Call it just before the user's code: the process may have been frozen since `start`. Only
        then does it ask Redis, once.
        """
        if uptime() < self._valid_until:
            return
        renewed, asked_at = self._renewed, uptime()
        assert renewed is not None
        try:
            with renewed.writing:
                kept = self._state.confirm(self.task_id, renewed.next_beat(), self._message.claims)
            if kept and self._claims_are_current():
                self._valid_until = asked_at + self._message.lease * TRUSTED_SHARE
        except RedisError as error:
            renewer.outage.failed(error)
        if uptime() >= self._valid_until:
            self.lapsed = True
            raise Stale("eventbus: the task's lease lapsed before it began")

    def _claims_are_current(self) -> bool:
        return all(map(self._state.is_current, self._message.claims.values()))

    def conclude(self, kind: ReportKind, failure: Failure | None = None) -> None:
        detail = ReportDetail(
            sent=self._message.sent,
            seconds=time.monotonic() - self._began,
            failure=failure,
            retries=self.retries + 1 if kind == "retry" else 0,
            countdown=self.countdown or 0.0,
        )
        self._result = kind, detail

    def end(self) -> None:
        """Reports the conclusion. With none, the process is exiting, and its parent says why."""
        renewed, result = self._renewed, self._result
        if renewed is None:
            return

        def report() -> bool:
            renewer.remove(renewed)
            if result is not None:
                self._state.finish(self.task_id, renewed.lease, *result)
            return True

        try:
            report()
        except Exception:
            # Redis is away, or a soft time limit has struck just now.
            renewer.report_later(report)


LateReport = Callable[[], bool]
"""Called until it returns True. It may raise `RedisError`."""

_REPORT_INTERVAL = 0.1


@dataclass(eq=False, slots=True)
class RenewedLease:
    state: RedisState
    task_id: str
    lease: TaskLease
    renewed_at: float
    writing: threading.Lock = field(default_factory=threading.Lock)

    def next_beat(self) -> TaskLease:
        """Call it with `writing` held."""
        self.lease = msgspec.structs.replace(self.lease, beat=self.lease.beat + 1)
        return self.lease


class LeaseRenewer:
    """A task shorter than a beat costs no renewal, and an idle process does not wake."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.outage = Outage("Redis", "Running tasks go on, and report when it is back.")
        self._renewed: set[RenewedLease] = set()
        self._late_reports: list[LateReport] = []
        self._starting = threading.Lock()
        self._needed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, renewed: RenewedLease) -> None:
        self._renewed.add(renewed)
        self._wake()

    def remove(self, renewed: RenewedLease) -> None:
        """Once this returns, no renewal can bring the lease back."""
        self._renewed.discard(renewed)
        with renewed.writing:
            pass

    def report_later(self, report: LateReport) -> None:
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
            if not (self._renewed or self._late_reports):
                self._needed.wait()
            pauses = [beat_interval(renewed.lease.seconds) / 2 for renewed in self._renewed.copy()]
            time.sleep(_REPORT_INTERVAL if self._late_reports else min(pauses, default=0.1))
            for renewed in self._renewed.copy():
                self._attempt(self._renew, renewed)
            for report in self._late_reports.copy():
                self._attempt(self._do, report)

    def _attempt(self, step: Callable[..., None], subject: object) -> None:
        try:
            step(subject)
        except RedisError as error:
            self.outage.failed(error)
        except Exception:
            logger.exception("Keeping a task's lease failed.")

    def _renew(self, renewed: RenewedLease) -> None:
        now = time.monotonic()
        if now - renewed.renewed_at < beat_interval(renewed.lease.seconds) / 2:
            return
        with renewed.writing:
            if renewed in self._renewed:
                renewed.state.renew(renewed.task_id, renewed.next_beat())
                renewed.renewed_at = now
                self.outage.over()

    def _do(self, report: LateReport) -> None:
        if report():
            self._late_reports.remove(report)
            self.outage.over()


renewer = LeaseRenewer()
