"""The consumer's thread that publishes tasks, each after its ticket is in Redis."""

import contextlib
import itertools
import queue
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from redis import RedisError

from eventbus.conf import Connection
from eventbus.declare.handlers import Handler
from eventbus.executors.celery import messages
from eventbus.executors.celery.broker import BrokerConnection, is_outage
from eventbus.executors.celery.internals import queue_of, task_of
from eventbus.executors.celery.redis_connection import ServerStatus, logger
from eventbus.executors.celery.redis_state import RedisState, ReportDetail
from eventbus.executors.celery.runs import OpenRun, OpenRuns, ResendPolicy
from eventbus.executors.failures import failure_of

_PAUSE = 0.5
_CHECK_EVERY = 5.0
"""Seconds between checks of the broker, so that an outage shows before a task needs it."""


def time_limits(task: Any, timeout: float | None) -> dict[str, float]:
    """`timeout` as a soft limit with a hard one behind it. The task's own hold if shorter."""
    if timeout is None:
        return {}
    conf = task.app.conf
    hard = timeout + min(max(timeout, 1), 10)
    hard = min(hard, task.time_limit or conf.task_time_limit or hard)
    soft = min(timeout, task.soft_time_limit or conf.task_soft_time_limit or timeout, hard)
    return {"soft_time_limit": soft, "time_limit": hard}


class TaskRoute:
    """One handler's unsent tasks. Each has its own, so a queue that refuses them stops no other."""

    def __init__(self, handler: Handler, broker: BrokerConnection | None, lease: float) -> None:
        self.handler, self.task = handler, task_of(handler)
        self.broker = broker
        """None with `task_always_eager`."""
        self.time_limits = time_limits(self.task, handler.timeout)
        self.resends = ResendPolicy(lease)
        self.unsent: deque[OpenRun] = deque()
        self.paused_until = 0.0
        self.was_refused = False
        """Then its tasks go one at a time, which shows which of them the broker refuses."""


class TaskSender:
    """It alone talks to Celery's broker, so a broker that hangs delays no outcome."""

    def __init__(
        self,
        handlers: Sequence[Handler],
        connection: Connection,
        group: str,
        state: RedisState,
        runs: OpenRuns,
        closing: threading.Event,
    ) -> None:
        self.name = messages.TASK_ID_PREFIX + uuid.uuid4().hex[:16]
        """The ids of its tasks are this, a dash and a number."""
        self.lease = connection.celery_lease
        meanwhile = f"The tasks of {group} wait for it."
        self.redis_status = ServerStatus(f"Redis at {state.redis.address}", meanwhile)
        self.broker_status = ServerStatus("Celery's broker", meanwhile)
        self._alias, self._group = connection.alias, group
        self._state, self._runs, self._closing = state, runs, closing
        self._checked_at = time.monotonic()
        self._waiting: list[OpenRun] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        apps = {task_of(handler).app for handler in handlers}
        self._brokers = {
            app: BrokerConnection(app) for app in apps if not app.conf.task_always_eager
        }
        self.routes = {
            handler.name: TaskRoute(handler, self._brokers.get(task_of(handler).app), self.lease)
            for handler in handlers
        }

    def send(self, entries: Iterable[OpenRun]) -> None:
        for entry in entries:
            self.routes[entry.run.handler].unsent.append(entry)
        self.wake()

    def resend_if_lost(self, waiting: list[OpenRun]) -> None:
        """These have a ticket and have not started: the lost ones are sent again."""
        self._waiting = waiting
        self.wake()

    def wake(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                self._send_all()
                self.redis_status.succeeded("sender")
                self._resend_lost()
                self._check_brokers()
            except RedisError as error:
                self.redis_status.failed(error, "sender")
                self._closing.wait(_PAUSE)
            except Exception:
                logger.exception("Sending the tasks of %s failed, and goes on.", self._group)
                self._closing.wait(_PAUSE)
            self._wait_for_work()
        for broker in self._brokers.values():
            broker.close()

    def _wait_for_work(self) -> None:
        due = [route.paused_until for route in self.routes.values() if route.unsent]
        wait = min([self._next_check(), *due]) - time.monotonic()
        if wait > 0:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=wait)

    def _send_all(self) -> None:
        now = time.monotonic()
        ready = {
            route: list(route.unsent.copy())
            for route in self.routes.values()
            if route.unsent and now >= route.paused_until
        }
        entries = itertools.chain(*ready.values())
        if fresh := [entry for entry in entries if not (entry.has_ticket or entry.cancelled)]:
            self._state.issue_tickets(self.name, [entry.task_id for entry in fresh])
            for entry in fresh:
                entry.has_ticket = True
        for route, unsent in ready.items():
            self._send_in_batches(route, unsent)

    def _send_in_batches(self, route: TaskRoute, entries: list[OpenRun]) -> None:
        while entries and not self._closing.is_set():
            size = route.broker.batch_size if route.broker and not route.was_refused else 1
            batch, entries = entries[:size], entries[size:]
            wanted = [entry for entry in batch if self._runs.may_publish(entry)]
            if wanted and not self._publish(route, wanted):
                # To the back, in case it is only this message that the broker refuses.
                route.unsent.rotate(-1)
                route.was_refused, route.paused_until = True, time.monotonic() + _PAUSE
                return
            for _ in batch:
                route.unsent.popleft()
        route.was_refused = False

    def _publish(self, route: TaskRoute, entries: Sequence[OpenRun]) -> bool:
        """False if they must be sent again."""
        broker = route.broker
        try:
            producer = broker.producer() if broker else None
            for entry in entries:
                route.task.apply_async(
                    (self._argument(entry, time.monotonic()),),
                    task_id=entry.task_id,
                    producer=producer,
                    retries=entry.retries,
                    argsrepr=messages.describe(entry.run.deliveries),
                    kwargsrepr="{}",
                    # Else the sender would subscribe to every task's result, and never read one.
                    ignore_result=True,
                    retry=False,
                    **route.time_limits,
                )
            if broker:
                broker.confirm()
        except BaseException as error:  # An eager task may raise SystemExit here.
            if broker:
                broker.drop()
            if broker and is_outage(error):
                self.broker_status.failed(error, route.handler.name)
                return False
            if len(entries) > 1:
                return False
            detail = ReportDetail(failure=failure_of(error, route.handler.policy.retry))
            self._state.end_unstarted(entries[0].task_id, entries[0].retries, "failed", detail)
        else:
            self.broker_status.succeeded(route.handler.name)
        for entry in entries:
            if entry.queued_at is None:
                entry.queued_at = time.monotonic()
        return True

    def _argument(self, entry: OpenRun, sent: float) -> dict[str, Any]:
        message = messages.TaskMessage(
            eventbus=messages.VERSION,
            connection=self._alias,
            group=self._group,
            subscriber=self.routes[entry.run.handler].handler.subscriber.name,
            handler=entry.run.handler,
            claims=entry.claims,
            lease=self.lease,
            sent=sent,
            deliveries=messages.pack(entry.run.deliveries),
        )
        return msgspec.structs.asdict(message)

    def _resend_lost(self) -> None:
        waiting, self._waiting = self._waiting, []
        by_route = defaultdict(list)
        for entry in waiting:
            route = self.routes[entry.run.handler]
            if self._runs.get(entry.task_id) and not (entry.cancelled or route.unsent):
                by_route[route].append(entry)
        for route, entries in by_route.items():
            if lost := route.resends.choose(entries, time.monotonic(), self._queue_is_empty):
                logger.warning(
                    "%d task(s) of %s have not started, and may be lost: sending them again. "
                    "Is a worker reading their queue?",
                    len(lost),
                    route.handler.name,
                )
            for entry in lost:
                entry.resends += 1
                entry.queued_at = None
            route.unsent.extend(lost)

    def _queue_is_empty(self, entry: OpenRun) -> bool:
        route = self.routes[entry.run.handler]
        if route.broker is None:
            return True
        name = queue_of(route.task, self._argument(entry, 0.0))
        return name is not None and route.broker.queue_is_empty(name, sent_ago=self.lease)

    def _next_check(self) -> float:
        return self._checked_at + (_PAUSE if self.broker_status.trouble else _CHECK_EVERY)

    def _check_brokers(self) -> None:
        """Only for idle handlers. For the others, nothing but a publish shows that it works."""
        if time.monotonic() < self._next_check():
            return
        for broker in self._brokers.values():
            idle = [name for name, r in self.routes.items() if r.broker is broker and not r.unsent]
            if not idle or self._closing.is_set():
                continue
            try:
                broker.check()
            except Exception as error:
                broker.drop()
                for handler in idle:
                    self.broker_status.failed(error, handler)
            else:
                for handler in idle:
                    self.broker_status.succeeded(handler)
        self._checked_at = time.monotonic()
