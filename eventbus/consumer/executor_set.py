"""A subscriber's executors, behind one door."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.crash_isolator import CrashIsolator
from eventbus.core.dispatch import PoolSize
from eventbus.core.records import Partition
from eventbus.core.work import Outcome, Run
from eventbus.declare.handlers import Handler
from eventbus.executors.base import Executor, Report
from eventbus.executors.celery import CeleryExecutor
from eventbus.executors.coroutines import CoroutineExecutor
from eventbus.executors.threads import ThreadExecutor


def pool_sizes(config: SubscriberConfig) -> dict[str, PoolSize]:
    subscriber = config.subscriber
    return {
        # A run waits behind each thread, so that a thread never waits for the loop.
        "thread": PoolSize(2 * subscriber.concurrency),
        "async": PoolSize(subscriber.async_concurrency),
        "celery": PoolSize(subscriber.celery_concurrency, chunks=False),
    }


class ExecutorSet:
    def __init__(
        self,
        config: SubscriberConfig,
        handlers: Sequence[Handler],
        report: Report,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        def of_kind(kind: str) -> list[Handler]:
            return [handler for handler in handlers if handler.policy.pool == kind]

        connection, concurrency = config.connection, config.subscriber.concurrency
        self._executors: dict[str, Executor] = {
            "thread": ThreadExecutor(of_kind("thread"), connection, report, concurrency)
        }
        if coroutines := of_kind("async"):
            self._executors["async"] = CoroutineExecutor(
                coroutines, connection, report, concurrency
            )
        self.celery: CeleryExecutor | None = None
        if tasks := of_kind("celery"):
            self.celery = CeleryExecutor(tasks, connection, config.group, report)
            self._executors["celery"] = self.celery
        self._of_handler = {each.name: self._executors[each.policy.pool] for each in handlers}
        self._report = report
        self._probation = CrashIsolator(
            config.name, lambda run: post(partial(self._try, run)), report
        )

    def is_in_process(self, run: Run) -> bool:
        return self._of_handler[run.handler] is not self.celery

    def submit(self, runs: Sequence[Run], tenures: Mapping[Partition, ClaimedPartition]) -> None:
        grouped: dict[Executor, list[Run]] = {}
        for run in runs:
            if run.suspect and self.is_in_process(run):
                record = run.deliveries[0].record
                self._probation.submit(
                    run, tenures[Partition(record.topic, record.partition)].claim
                )
            else:
                grouped.setdefault(self._of_handler[run.handler], []).append(run)
        for executor, group in grouped.items():
            executor.submit(group)

    def recall(self, run: Run) -> None:
        self._probation.recall(run)
        self._of_handler[run.handler].recall(run)

    def fenced_out(self) -> set[Partition]:
        return set() if self.celery is None else self.celery.fenced_out()

    def suspect_ended(self, run: Run) -> None:
        self._probation.ended(run)

    def watch(self, now: float) -> None:
        for executor in self._executors.values():
            executor.watch(now)

    def close(self) -> None:
        self._probation.close()
        for executor in self._executors.values():
            executor.close()

    def _try(self, run: Run) -> None:
        if self._probation.is_recalled(run):
            self._report(Outcome(run, 0))
        else:
            self._of_handler[run.handler].submit([run])
