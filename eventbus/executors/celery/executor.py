"""The consumer's side of Celery handlers."""

import itertools
import threading
import time
from collections.abc import Mapping, Sequence

from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.core.work import LaneKey, PoolSize, Run
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.executors.base import HUNG_AFTER, Executor, InlineCall, Report
from eventbus.executors.celery import worker
from eventbus.executors.celery.claims import RedisClaims
from eventbus.executors.celery.eager import InlineTask
from eventbus.executors.celery.outages import Outage
from eventbus.executors.celery.redis_state import RedisState, new_sender_name
from eventbus.executors.celery.result_reader import ResultReader
from eventbus.executors.celery.routes import TaskRoute
from eventbus.executors.celery.runs import REFUSAL_PAUSE, OpenRun, OpenRuns
from eventbus.executors.celery.sender import TaskSender
from eventbus.executors.celery.settings import configuration_errors, redis_for

_CLOSE_TIMEOUT = 1.0
"""Seconds that `close` waits for the tickets to be withdrawn. The next claim voids them anyway."""


class CeleryExecutor(Executor):
    """It is its own `Fence`. However often a run is sent, one copy of it starts."""

    def __init__(
        self, handlers: Sequence[Handler], connection: Connection, group: str, report: Report
    ) -> None:
        routes = {handler.name: TaskRoute(handler) for handler in handlers}
        state = RedisState(redis_for(handlers, connection), connection, group)
        lease = connection.celery_lease
        outage = Outage(f"Redis at {state.redis.address}", f"The tasks of {group} wait for it.")
        if eager := [h for h in handlers if routes[h.name].task.app.conf.task_always_eager]:
            worker.register_handlers(eager)
        self.fence = self
        self._redis_outage = outage
        self._closing = threading.Event()
        self._numbers = itertools.count(1)
        self._runs = OpenRuns(report)
        self._claims = RedisClaims(state, lease, self._closing)
        self._sender = TaskSender(
            name=new_sender_name(),
            alias=connection.alias,
            group=group,
            lease=lease,
            routes=routes,
            state=state,
            runs=self._runs,
            redis_outage=outage,
            closing=self._closing,
        )
        self._reader = ResultReader(
            lease=lease,
            hung_after={handler.name: handler.timeout or HUNG_AFTER for handler in handlers},
            state=state,
            runs=self._runs,
            claims=self._claims,
            sender=self._sender,
            outage=outage,
            closing=self._closing,
        )
        self._reader_thread = threading.Thread(
            target=self._reader.run, name=f"eventbus-{group}-celery-reader", daemon=True
        )
        self._reader_thread.start()
        threading.Thread(
            target=self._sender.run, name=f"eventbus-{group}-celery-sender", daemon=True
        ).start()

    @staticmethod
    def pool_size(subscriber: SubscriberOptions) -> PoolSize:
        return PoolSize(subscriber.celery_concurrency, chunks=False)

    @staticmethod
    def inline(handler: Handler, connection: Connection) -> InlineCall:
        return InlineTask(handler, connection)

    @staticmethod
    def check(handlers: Sequence[Handler], connection: Connection) -> list[ConfigurationError]:
        return configuration_errors(handlers, connection)

    def submit(self, runs: Sequence[Run]) -> None:
        entries = []
        for run in runs:
            locations = {(d.record.topic, d.record.partition) for d in run.deliveries}
            claims = self._claims.current(Partition(*location) for location in locations)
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

    def watch(self, now: float) -> None:
        """Nothing to do: the monitor keeps its own time."""

    def close(self) -> None:
        """Tasks that have not started never will. Those running go on, and report to no one."""
        self._closing.set()
        self._sender.wake()
        self._reader_thread.join(_CLOSE_TIMEOUT)

    def claim_all(self, partitions: Sequence[Partition]) -> dict[Partition, set[LaneKey]]:
        """Stops earlier owners' tasks from starting. Returns each partition's running lanes.

        It takes three round trips to Redis, however many partitions there are, and may wait
        `RECOVERY_WAIT` seconds more. If it raises, none of them is claimed: call it again.
        """
        return self._claims.claim_all(partitions)

    def still_running(
        self, lanes: Mapping[Partition, set[LaneKey]]
    ) -> dict[Partition, set[LaneKey]]:
        """Which of the lanes that `claim_all` returned are still running, for each partition.

        It takes one round trip to Redis, and raises if Redis does not answer.
        """
        return self._claims.still_running(lanes)

    def trouble(self) -> str | None:
        line = self._redis_outage.trouble or self._sender.broker_outage.trouble
        return line and f"cannot run its Celery tasks: {line}"

    def fenced_out(self) -> set[Partition]:
        """Partitions whose claim was overwritten or lost, until they are claimed again.

        It includes those that have rightly moved on, so ask the broker before claiming one again.
        It never waits.
        """
        return self._claims.fenced_out()

    def task_id(self, run: Run) -> str | None:
        entry = self._runs.of(run)
        return entry.task_id if entry and entry.published else None
