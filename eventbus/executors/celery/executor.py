"""The consumer's side of Celery handlers."""

import itertools
import threading
import time
from collections.abc import Iterable, Sequence

from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.core.work import PoolSize, Run
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.executors.base import Executor, InlineCall, Report
from eventbus.executors.celery import worker
from eventbus.executors.celery.claims import RedisClaims
from eventbus.executors.celery.eager import InlineTask
from eventbus.executors.celery.internals import task_of
from eventbus.executors.celery.redis_state import RedisState
from eventbus.executors.celery.result_reader import ResultReader
from eventbus.executors.celery.runs import REFUSAL_PAUSE, OpenRun, OpenRuns
from eventbus.executors.celery.sender import TaskSender
from eventbus.executors.celery.settings import configuration_errors, redis_for

_CLOSE_TIMEOUT = 1.0
"""Seconds that `close` waits for the tickets to be deleted. The next claim voids them anyway."""


class CeleryExecutor(Executor):
    """Sends each run as one task. However often it is sent, one copy of it starts."""

    fence: RedisClaims

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        state = RedisState(redis_for(handlers, connection), connection, group)
        if eager := [each for each in handlers if task_of(each).app.conf.task_always_eager]:
            worker.register_handlers(eager)
        self._closing = threading.Event()
        self._numbers = itertools.count(1)
        self._runs = OpenRuns(report)
        self.fence = RedisClaims(state, connection.celery_lease, self._closing)
        self._sender = TaskSender(handlers, connection, group, state, self._runs, self._closing)
        self._reader = ResultReader(state, self._runs, self.fence, self._sender, self._closing)
        name = f"eventbus-{group}-celery"
        self._reading = threading.Thread(
            target=self._reader.run, name=f"{name}-reader", daemon=True
        )
        self._reading.start()
        threading.Thread(target=self._sender.run, name=f"{name}-sender", daemon=True).start()

    @staticmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize:
        return PoolSize(subscriber.celery_concurrency, chunks=False)

    @staticmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        return InlineTask(handler, connection)

    @staticmethod
    def check(handlers: Sequence[Handler], connection: Connection) -> Iterable[ConfigurationError]:
        return configuration_errors(handlers, connection)

    def submit(self, runs: Sequence[Run]) -> None:
        entries = []
        for run in runs:
            places = {(d.record.topic, d.record.partition) for d in run.deliveries}
            claims = self.fence.current(Partition(*place) for place in places)
            entry = OpenRun(run, f"{self._sender.name}-{next(self._numbers)}", claims or {})
            if claims is None:
                entry.return_at = time.monotonic() + REFUSAL_PAUSE
            else:
                entries.append(entry)
            self._runs.add(entry)
        self._sender.send(entries)

    def cancel(self, run: Run) -> None:
        if (entry := self._runs.of(run)) and self._runs.cancel(entry):
            self._reader.to_withdraw.append(entry)

    def close(self) -> None:
        """Tasks that have not started never will. Those running go on, and report to no one."""
        self._closing.set()
        self._sender.wake()
        self._reading.join(_CLOSE_TIMEOUT)

    def trouble(self) -> str | None:
        line = self._sender.redis_status.trouble or self._sender.broker_status.trouble
        return line and f"cannot run its Celery tasks: {line}"

    def task_id(self, run: Run) -> str | None:
        entry = self._runs.of(run)
        return entry.task_id if entry and entry.published else None
