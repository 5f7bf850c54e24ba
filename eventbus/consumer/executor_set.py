"""Gives each of a subscriber's runs to the executor of its handler."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.crash_isolator import CrashIsolator
from eventbus.core.records import Partition
from eventbus.core.work import Outcome, Run
from eventbus.declare.handlers import Handler
from eventbus.executors import by_executor
from eventbus.executors.base import Executor, Report


class ExecutorSet:
    """Only the loop calls it. A run that may crash this process goes by way of the isolator."""

    def __init__(
        self,
        config: SubscriberConfig,
        handlers: Sequence[Handler],
        report: Report,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._executors: list[Executor] = []
        self._of_handler: dict[str, Executor] = {}
        for executor_class, own in by_executor(handlers).items():
            executor = executor_class(own, config.connection, config.group, report)
            self._executors.append(executor)
            self._of_handler |= {handler.name: executor for handler in own}
        self.fences = [each.fence for each in self._executors if each.fence]
        self.direct_handlers = {name for each in self._executors for name in each.direct_handlers}
        self._report = report
        self._isolator = CrashIsolator(
            config.name, lambda run: post(partial(self._start_suspect, run)), report
        )

    def is_in_process(self, run: Run) -> bool:
        return self._of_handler[run.handler].fence is None

    def submit(self, runs: Sequence[Run], claimed: Mapping[Partition, ClaimedPartition]) -> None:
        grouped: dict[Executor, list[Run]] = {}
        for run in runs:
            if run.suspect and self.is_in_process(run):
                record = run.deliveries[0].record
                self._isolator.submit(run, claimed[Partition(record.topic, record.partition)].claim)
            else:
                grouped.setdefault(self._of_handler[run.handler], []).append(run)
        for executor, group in grouped.items():
            executor.submit(group)

    def cancel(self, run: Run) -> None:
        self._isolator.cancel(run)
        self._of_handler[run.handler].cancel(run)

    def suspect_ended(self, run: Run) -> None:
        self._isolator.ended(run)

    def task_id(self, run: Run) -> str | None:
        return self._of_handler[run.handler].task_id(run)

    def troubles(self) -> list[str | None]:
        return [executor.trouble() for executor in self._executors]

    def watch(self, now: float) -> None:
        for executor in self._executors:
            executor.watch(now)

    def close(self) -> None:
        self._isolator.close()
        for executor in self._executors:
            executor.close()

    def _start_suspect(self, run: Run) -> None:
        if self._isolator.is_cancelled(run):
            self._report(Outcome(run, 0))
        else:
            self._of_handler[run.handler].submit([run])
