"""The thread that publishes tasks, each after its ticket is in Redis."""

import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
from kombu.exceptions import OperationalError
from redis import RedisError

from eventbus.executors.celery import messages
from eventbus.executors.celery.board import Board, Detail
from eventbus.executors.celery.link import Outage, logger
from eventbus.executors.celery.resends import Resends
from eventbus.executors.celery.routes import Route
from eventbus.executors.celery.runs import OpenRun, OpenRuns
from eventbus.executors.failures import failure_of

_PAUSE = 0.5


class Sender:
    """It alone talks to Celery's broker, so a broker that hangs delays no outcome or recall."""

    def __init__(
        self,
        *,
        name: str,
        alias: str,
        group: str,
        lease: float,
        routes: Mapping[str, Route],
        board: Board,
        runs: OpenRuns,
        redis_outage: Outage,
        closing: threading.Event,
    ) -> None:
        self.name = name
        self.resends = {handler: Resends(lease) for handler in routes}
        self._alias, self._group, self._lease = alias, group, lease
        self._routes, self._board, self._runs = routes, board, runs
        self._redis_outage, self._closing = redis_outage, closing
        self.broker_outage = Outage("Celery's broker", f"The tasks of {group} wait for it.")
        self._unsent: deque[OpenRun] = deque()
        self._waiting: list[OpenRun] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._producers: dict[Any, Any] = {}

    def send(self, entries: Iterable[OpenRun]) -> None:
        self._unsent.extend(entries)
        self.wake()

    def review(self, waiting: list[OpenRun]) -> None:
        """These have a ticket and have not started: the lost ones are sent again."""
        self._waiting = waiting
        self.wake()

    def wake(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def run(self) -> None:
        while not self._closing.is_set():
            if not self._unsent:
                self._wake.get()
            try:
                self._send_all()
                self._resend_lost()
            except RedisError as error:
                self._redis_outage.failed(error)
                self._closing.wait(_PAUSE)
            except Exception:
                logger.exception("Sending the tasks of %s failed, and goes on.", self._group)
                self._closing.wait(_PAUSE)
        self._disconnect()

    def _send_all(self) -> None:
        entries = list(self._unsent.copy())
        if fresh := [entry for entry in entries if not (entry.has_ticket or entry.recalled)]:
            self._board.issue(self.name, [entry.task_id for entry in fresh])
            for entry in fresh:
                entry.has_ticket = True
        for entry in entries:
            if self._closing.is_set():
                return
            if self._runs.may_publish(entry) and not self._publish(entry):
                # To the back, in case it is only this message that the broker refuses.
                self._unsent.rotate(-1)
                self._disconnect()
                self._closing.wait(_PAUSE)
                return
            self._unsent.popleft()

    def _publish(self, entry: OpenRun) -> bool:
        """False if the broker is away."""
        route = self._routes[entry.run.handler]
        sent = time.monotonic()
        try:
            route.task.apply_async(
                (self._argument(entry, sent),),
                task_id=entry.task_id,
                producer=self._producer(route.task.app),
                retries=entry.retries,
                argsrepr=messages.describe(entry.run.deliveries),
                **route.options,
            )
        except (OperationalError, RedisError, OSError) as error:
            self.broker_outage.failed(error)
            return False
        except Exception as error:
            failure = failure_of(error, route.handler.rules.retry)
            self._board.turn_away(entry.task_id, entry.retries, "failed", Detail(failure=failure))
        else:
            self.broker_outage.over()
        if entry.queued_at is None:
            entry.queued_at = time.monotonic()
        return True

    def _argument(self, entry: OpenRun, sent: float) -> dict[str, Any]:
        order = messages.Order(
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
        return msgspec.structs.asdict(order)

    def _resend_lost(self) -> None:
        if self._unsent or not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        by_handler = defaultdict(list)
        for entry in waiting:
            if self._runs.get(entry.task_id) and not entry.recalled:
                by_handler[entry.run.handler].append(entry)
        for handler, entries in by_handler.items():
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
            self._unsent.extend(lost)

    def _queue_is_empty(self, route: Route, entry: OpenRun) -> bool:
        return route.queue_is_empty(self._argument(entry, 0.0))

    def _producer(self, app: Any) -> Any:
        if app not in self._producers:
            connection = app.connection_for_write()
            self._producers[app] = app.amqp.Producer(connection, auto_declare=False)
        return self._producers[app]

    def _disconnect(self) -> None:
        while self._producers:
            with contextlib.suppress(Exception):
                self._producers.popitem()[1].connection.release()
