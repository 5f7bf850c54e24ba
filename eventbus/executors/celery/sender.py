"""The thread that publishes tasks, each after its ticket is in Redis."""

import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from redis import RedisError

from eventbus.executors.celery import messages
from eventbus.executors.celery.broker import BrokerConnection, is_outage
from eventbus.executors.celery.outages import Outage, logger
from eventbus.executors.celery.redis_state import RedisState, ReportDetail
from eventbus.executors.celery.routes import TaskRoute
from eventbus.executors.celery.runs import OpenRun, OpenRuns, ResendPolicy
from eventbus.executors.failures import failure_of

_PAUSE = 0.5
_CHECK_EVERY = 5.0
"""Seconds between checks of the broker, so that an outage shows before a task needs it."""


class TaskSender:
    """It alone talks to Celery's broker, so a broker that hangs delays no outcome or recall.

    Each handler has its own line of unsent tasks, so a queue that refuses them stops no other.
    """

    def __init__(
        self,
        *,
        name: str,
        alias: str,
        group: str,
        lease: float,
        routes: Mapping[str, TaskRoute],
        state: RedisState,
        runs: OpenRuns,
        redis_outage: Outage,
        closing: threading.Event,
    ) -> None:
        self.name = name
        self.resends = {handler: ResendPolicy(lease) for handler in routes}
        self._alias, self._group, self._lease = alias, group, lease
        self._routes, self._state, self._runs = routes, state, runs
        self._redis_outage, self._closing = redis_outage, closing
        self.broker_outage = Outage("Celery's broker", f"The tasks of {group} wait for it.")
        self._unsent: dict[str, deque[OpenRun]] = {handler: deque() for handler in routes}
        self._paused_until = dict.fromkeys(routes, 0.0)
        self._refused: set[str] = set()
        """Handlers whose tasks go one at a time, which shows which of them the broker refuses."""
        self._checked_at = time.monotonic()
        self._waiting: list[OpenRun] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        apps = {route.task.app for route in routes.values()}
        self._brokers = {
            app: BrokerConnection(app) for app in apps if not app.conf.task_always_eager
        }

    def send(self, entries: Iterable[OpenRun]) -> None:
        for entry in entries:
            self._unsent[entry.run.handler].append(entry)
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
                self._redis_outage.over("sender")
                self._resend_lost()
                self._check_brokers()
            except RedisError as error:
                self._redis_outage.failed(error, "sender")
                self._closing.wait(_PAUSE)
            except Exception:
                logger.exception("Sending the tasks of %s failed, and goes on.", self._group)
                self._closing.wait(_PAUSE)
            self._wait_for_work()
        for broker in self._brokers.values():
            broker.close()

    def _wait_for_work(self) -> None:
        due = [self._paused_until[handler] for handler, unsent in self._unsent.items() if unsent]
        wait = min([self._next_check(), *due]) - time.monotonic()
        if wait > 0:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=wait)

    def _send_all(self) -> None:
        now = time.monotonic()
        ready = {
            handler: list(unsent.copy())
            for handler, unsent in self._unsent.items()
            if unsent and now >= self._paused_until[handler]
        }
        entries = [entry for unsent in ready.values() for entry in unsent]
        if fresh := [entry for entry in entries if not (entry.has_ticket or entry.cancelled)]:
            self._state.issue_tickets(self.name, [entry.task_id for entry in fresh])
            for entry in fresh:
                entry.has_ticket = True
        for handler, unsent in ready.items():
            self._send_for_handler(handler, unsent)

    def _send_for_handler(self, handler: str, entries: list[OpenRun]) -> None:
        route, unsent = self._routes[handler], self._unsent[handler]
        broker = self._brokers.get(route.task.app)
        while entries and not self._closing.is_set():
            size = broker.batch_size if broker and handler not in self._refused else 1
            batch, entries = entries[:size], entries[size:]
            wanted = [entry for entry in batch if self._runs.may_publish(entry)]
            if wanted and not self._publish(route, broker, wanted):
                # To the back, in case it is only this message that the broker refuses.
                unsent.rotate(-1)
                self._refused.add(handler)
                self._paused_until[handler] = time.monotonic() + _PAUSE
                return
            for _ in batch:
                unsent.popleft()
        self._refused.discard(handler)

    def _publish(
        self, route: TaskRoute, broker: BrokerConnection | None, entries: Sequence[OpenRun]
    ) -> bool:
        """False if they must be sent again. With `task_always_eager`, there is no broker."""
        try:
            producer = broker.producer() if broker else None
            for entry in entries:
                route.task.apply_async(
                    (self._argument(entry, time.monotonic()),),
                    task_id=entry.task_id,
                    producer=producer,
                    retries=entry.retries,
                    argsrepr=messages.describe(entry.run.deliveries),
                    **route.options,
                )
            if broker:
                broker.confirm()
        except BaseException as error:  # An eager task may raise SystemExit here.
            if broker:
                broker.drop()
            if broker and is_outage(error):
                self.broker_outage.failed(error, route.handler.name)
                return False
            if len(entries) > 1:
                return False
            detail = ReportDetail(failure=failure_of(error, route.handler.policy.retry))
            self._state.end_unstarted(entries[0].task_id, entries[0].retries, "failed", detail)
        else:
            self.broker_outage.over(route.handler.name)
        for entry in entries:
            if entry.queued_at is None:
                entry.queued_at = time.monotonic()
        return True

    def _argument(self, entry: OpenRun, sent: float) -> dict[str, Any]:
        message = messages.TaskMessage(
            eventbus=messages.VERSION,
            connection=self._alias,
            group=self._group,
            subscriber=self._routes[entry.run.handler].handler.subscriber.name,
            handler=entry.run.handler,
            claims=entry.claims,
            lease=self._lease,
            sent=sent,
            deliveries=messages.pack(entry.run.deliveries),
        )
        return msgspec.structs.asdict(message)

    def _resend_lost(self) -> None:
        waiting, self._waiting = self._waiting, []
        by_handler = defaultdict(list)
        for entry in waiting:
            if self._runs.get(entry.task_id) and not entry.cancelled:
                by_handler[entry.run.handler].append(entry)
        for handler, entries in by_handler.items():
            if self._unsent[handler]:
                continue
            is_empty = partial(self._queue_is_empty, self._routes[handler])
            if lost := self.resends[handler].choose(entries, time.monotonic(), is_empty):
                logger.warning(
                    "%d task(s) of %s have not started, and may be lost: sending them again. "
                    "Is a worker reading their queue?",
                    len(lost),
                    handler,
                )
            for entry in lost:
                entry.resends += 1
                entry.queued_at = None
            self._unsent[handler].extend(lost)

    def _queue_is_empty(self, route: TaskRoute, entry: OpenRun) -> bool:
        broker = self._brokers.get(route.task.app)
        if broker is None:
            return True
        name = route.queue(self._argument(entry, 0.0))
        return name is not None and broker.queue_is_empty(name, sent_ago=self._lease)

    def _next_check(self) -> float:
        return self._checked_at + (_PAUSE if self.broker_outage.trouble else _CHECK_EVERY)

    def _check_brokers(self) -> None:
        """Only for idle handlers. For the others, nothing but a publish shows that it works."""
        if time.monotonic() < self._next_check():
            return
        for app, broker in self._brokers.items():
            idle = [
                handler
                for handler, route in self._routes.items()
                if route.task.app is app and not self._unsent[handler]
            ]
            if not idle or self._closing.is_set():
                continue
            try:
                broker.check()
            except Exception as error:
                broker.drop()
                for handler in idle:
                    self.broker_outage.failed(error, handler)
            else:
                for handler in idle:
                    self.broker_outage.over(handler)
        self._checked_at = time.monotonic()
