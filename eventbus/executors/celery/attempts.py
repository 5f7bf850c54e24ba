"""One copy of a task in a worker, from the fence to its report."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from celery.exceptions import Ignore
from redis import RedisError

from eventbus.clock import TRUSTED_SHARE, uptime
from eventbus.core.records import Partition
from eventbus.core.work import Delivery, Failure, LaneKey
from eventbus.executors.celery.leases import RenewedLease, renewer
from eventbus.executors.celery.messages import TaskMessage
from eventbus.executors.celery.redis_state import RedisState, ReportDetail, ReportKind, TaskLease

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
