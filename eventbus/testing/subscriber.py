"""One subscriber's engine, with every command carried out on the caller's thread."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from random import Random
from typing import Any, NamedTuple, Protocol

import msgspec

from eventbus.brokers.base import Assignment, Broker, Membership
from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.consumer.router import Router
from eventbus.core.commands import (
    Command,
    DeleteRows,
    LoadRows,
    Park,
    RecordFailure,
    ReportFailure,
    ReportOutage,
    SetPaused,
    Stop,
)
from eventbus.core.engine import Engine, EngineLimits, RecoveredState
from eventbus.core.records import Partition
from eventbus.core.retry import Defer
from eventbus.core.work import HandlerPolicy, Outcome, PoolSize, Progress, Run
from eventbus.declare.handlers import Handler
from eventbus.declare.options import Rate
from eventbus.executors import executor_for
from eventbus.executors.base import InlineCall, RetryScheduled
from eventbus.executors.failures import failure_of
from eventbus.testing.clock import Clock
from eventbus.testing.transactions import as_if_autocommit
from eventbus.tracing.context import Unit

_EPOCH = 1
_ONE_AT_A_TIME = PoolSize(1, chunks=False)


class BusOptions(Protocol):
    production: bool
    twice: bool


class _ExecutorRetry(NamedTuple):
    due: float
    run: Run
    retries: int


class _InlineReporter(FailureReporter):
    def _later(self, action: Callable[[], Any]) -> None:
        action()


def _policy_in_tests(handler: Handler) -> HandlerPolicy:
    """A rate given as text is ignored. A `Rate` holds, in the test's one process."""
    if isinstance(handler.rate, Rate):
        return msgspec.structs.replace(handler.policy, rate_is_shared=False)
    return msgspec.structs.replace(handler.policy, rate=None)


class InlineSubscriber:
    """If `work` raises a handler's exception, the next call goes on from there."""

    def __init__(
        self, config: SubscriberConfig, broker: Broker, clock: Clock, options: BusOptions
    ) -> None:
        self._config = config
        self._clock = clock
        self._options = options
        self._router = router = Router(config)
        self._handlers = {handler.name: handler for handler in router.handlers}
        self._inline: dict[str, InlineCall] = {}
        self._engine = Engine(
            [_policy_in_tests(each) for each in router.handlers],
            {each.policy.pool: _ONE_AT_A_TIME for each in router.handlers},
            router.route,
            EngineLimits(),
            Random(0),
            has_tenants=config.connection.tenant_header is not None,
        )
        self._reporter = _InlineReporter(config.subscriber)
        self._claimed: dict[Partition, ClaimedPartition] = {}
        self._commands: deque[Command] = deque()
        self._retries: list[_ExecutorRetry] = []
        self._consumer = broker.consumer(
            Membership(group=config.group, topics=[*config.topics]), self
        )

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        for each in assignments:
            claimed = ClaimedPartition(self._config, self._router, each, _EPOCH)
            self._claimed[each.partition] = claimed
            self._engine.assign(each.partition, _EPOCH, each.offset)
            self._engine.confirm({each.partition: math.inf})
            self._engine.claimed(each.partition, _EPOCH, RecoveredState())

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        """Never called: it is its group's only member."""

    def next_retry_at(self) -> float:
        """By the bus's clock; infinite if there is none."""
        later = [retry.due for retry in self._retries if retry.due > self._clock.skipped]
        return min([self._engine.next_attempt_at(), *later])

    def work(self) -> bool:
        """Does what is ready. Returns whether there was anything."""
        __tracebackhide__ = True
        engine, now = self._engine, self._clock.skipped
        engine.tick(now)
        worked = self._poll()
        for retry in [each for each in self._retries if each.due <= now]:
            self._retries.remove(retry)
            self._run(retry.run, retry.retries)
            worked = True
        while True:
            self._commands += engine.step()
            if not self._commands and engine.deadline > now:
                return worked
            while self._commands:
                self._carry_out(self._commands.popleft())
                worked = True

    def _poll(self) -> bool:
        batches = self._consumer.poll(0)
        for batch in batches:
            self._engine.fetched(batch.partition, batch.records, batch.end)
        has_news = any(batch.records for batch in batches)
        for partition, claimed in self._claimed.items():
            for lane in claimed.store.apply_operator_requests() if claimed.may_have_rows else ():
                self._engine.lane_released(partition, _EPOCH, lane)
                has_news = True
        return has_news

    def _carry_out(self, command: Command) -> None:
        __tracebackhide__ = True
        match command:
            case Run():
                self._run(command)
            case SetPaused(paused=True):
                self._consumer.pause(command.partition)
            case SetPaused():
                self._consumer.resume(command.partition)
            case Park() | DeleteRows() | LoadRows() | RecordFailure():
                claimed = self._claimed[command.partition]
                replies, deferred = claimed.execute([command], self._engine, self._reporter)
                assert not deferred, "A stored event cannot be decoded: its format is unavailable."
                for reply in replies:
                    reply()
            case ReportFailure():
                self._reporter.failed(command)
            case ReportOutage():
                self._reporter.outage(command)
            case Stop(failure=failure) if self._options.production and failure.exception:
                raise failure.exception

    def _run(self, run: Run, retries: int = 0) -> None:
        __tracebackhide__ = True
        handler = self._handlers[run.handler]
        if run.handler not in self._inline:
            executor = executor_for(handler)
            self._inline[run.handler] = executor.inline(handler, self._config.connection)
        unit = run.deliveries if handler.policy.batch else run.deliveries[0]
        try:
            for _ in range(2 if self._options.twice else 1):
                as_if_autocommit(partial(self._call, self._inline[run.handler], unit, retries))
        except RetryScheduled as retry:
            self._retry_later(run, retry.when, retries + 1)
            raised = retry.error
        except Exception as error:
            self._engine.outcome(Outcome(run, 0, failure_of(error, handler.policy.retry)))
            raised = error
        else:
            self._engine.outcome(Outcome(run, len(run.deliveries)))
            return
        if not (self._options.production or isinstance(raised, Defer)):
            raise raised

    @staticmethod
    def _call(call: InlineCall, unit: Unit, retries: int) -> None:
        __tracebackhide__ = True
        if isinstance(result := call(unit, retries), Future):
            result.result()

    def _retry_later(self, run: Run, when: datetime | float, retries: int) -> None:
        """An executor's own retries keep the delivery open, and use up none of its attempts."""
        wait = (when - self._clock.now()).total_seconds() if isinstance(when, datetime) else when
        self._retries.append(_ExecutorRetry(self._clock.skipped + wait, run, retries))
        self._engine.progress(Progress(run, frees_slot=True))
