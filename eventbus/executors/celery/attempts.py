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
from eventbus.executors.celery.redis_state import Kind, RedisState, ReportDetail, TaskLease

_PAUSE = 0.05


class Stale(Ignore):
    """This copy of the task must not run. Celery logs it as ignored."""


class TaskAttempt:
    """Its lease is renewed from a successful `start` until `end`."""

    def __init__(self, board: RedisState, order: TaskMessage, request: Any) -> None:
        self.countdown: float | None = None
        """Set once the task has sent a retry of itself."""
        self.ignore: Ignore | None = None
        """What the task's body raised, kept until its transaction has committed."""
        self.lapsed = False
        """The lease was lost before the task's body began."""
        self.argsrepr = request.get("argsrepr")
        self.task_id: str = request.id
        self.retries: int = request.retries or 0
        self._board, self._order = board, order
        self._hostname = request.hostname or ""
        self._held: RenewedLease | None = None
        self._began = 0.0
        self._sure_until = 0.0
        self._result: tuple[Kind, ReportDetail] | None = None

    def start(self, deliveries: Sequence[Delivery], family: str) -> bool:
        """False if this copy must not run. If that is for want of an answer, another is sent."""
        order, board = self._order, self._board
        lanes: dict[tuple[str, int], set[LaneKey]] = defaultdict(set)
        for delivery in deliveries:
            lanes[delivery.record.topic, delivery.record.partition].add(delivery.lane)
        lease = TaskLease(
            holder=f"{family}.{os.urandom(6).hex()}",
            beat=0,
            seconds=order.lease,
            worker=self._hostname,
            pid=os.getpid(),
            lanes={str(Partition(*place)): list(keys) for place, keys in lanes.items()},
        )
        asked_at = uptime()
        while True:
            try:
                verdict = board.start(self.task_id, self.retries, lease, order.claims)
                renewer.outage.over()
                if verdict == "fenced":
                    board.turn_away(self.task_id, self.retries, "refused", ReportDetail(order.sent))
                if verdict != "early":
                    break
            except RedisError as error:
                renewer.outage.failed(error)
            if uptime() >= asked_at + order.lease:
                return False
            time.sleep(_PAUSE)
        if verdict != "start":
            return False
        self._began = time.monotonic()
        self._sure_until = asked_at + order.lease * TRUSTED_SHARE
        self._held = RenewedLease(board, self.task_id, lease, self._began)
        renewer.hold(self._held)
        if not self._claims_are_current():
            self.conclude("refused")
            return False
        return True

    def require_lease(self) -> None:
        """Raises `Stale` unless no one can have given the task up for dead yet.

        Call it just before the user's code: the process may have been frozen since `start`. Only
        then does it ask Redis, once.
        """
        if uptime() < self._sure_until:
            return
        held, asked_at = self._held, uptime()
        assert held is not None
        try:
            with held.writing:
                kept = self._board.confirm(self.task_id, held.next_beat(), self._order.claims)
            if kept and self._claims_are_current():
                self._sure_until = asked_at + self._order.lease * TRUSTED_SHARE
        except RedisError as error:
            renewer.outage.failed(error)
        if uptime() >= self._sure_until:
            self.lapsed = True
            raise Stale("eventbus: the task's lease lapsed before it began")

    def _claims_are_current(self) -> bool:
        return all(map(self._board.is_current, self._order.claims.values()))

    def conclude(self, kind: Kind, failure: Failure | None = None) -> None:
        detail = ReportDetail(
            sent=self._order.sent,
            seconds=time.monotonic() - self._began,
            failure=failure,
            retries=self.retries + 1 if kind == "retry" else 0,
            countdown=self.countdown or 0.0,
        )
        self._result = kind, detail

    def end(self) -> None:
        """Reports the conclusion. With none, the process is exiting, and its parent says why."""
        held, result = self._held, self._result
        if held is None:
            return

        def report() -> bool:
            renewer.release(held)
            if result is not None:
                self._board.finish(self.task_id, held.lease, *result)
            return True

        try:
            report()
        except Exception:
            # Redis is away, or a soft time limit has struck just now.
            renewer.insist(report)
