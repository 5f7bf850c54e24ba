"""One subscriber's engine, with every command carried out on the caller's thread."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from datetime import datetime
from random import Random
from typing import Any, NamedTuple, Protocol

import msgspec
from celery.exceptions import Retry

from eventbus.brokers.base import Assignment, Broker, Membership
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.consumer.router import Router
from eventbus.core.commands import (
    Command,
    DeleteRows,
    LoadRows,
    Park,
    ReportFailure,
    ReportOutage,
    SetPaused,
    Stop,
)
from eventbus.core.dispatch import PoolSize
from eventbus.core.engine import Engine
from eventbus.core.lanes import EngineLimits, RecoveredState
from eventbus.core.records import Partition
from eventbus.core.work import Outcome, Progress, Run
from eventbus.executors.failures import failure_of
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore
from eventbus.testing.clock import Clock
from eventbus.testing.inline import InlineHandler

_EPOCH = 1
_ONE_AT_A_TIME = PoolSize(1, chunks=False)


class Options(Protocol):
    production: bool
    twice: bool


class _CeleryRetry(NamedTuple):
    due: float
    run: Run
    retries: int


class _InlineNotices(FailureReporter):
    def _later(self, action: Callable[[], Any]) -> None:
        action()


class InlineSubscriber:
    """An exception leaves it whole: the next `work` goes on from there."""

    def __init__(
        self, config: SubscriberConfig, broker: Broker, clock: Clock, options: Options
    ) -> None:
        self._config = config
        self._clock = clock
        self._options = options
        self._router = router = Router(config)
        self._handlers = {handler.name: handler for handler in router.handlers}
        self._inline: dict[str, InlineHandler] = {}
        self._engine = Engine(
            # A rate would only make a test wait for its second event.
            [msgspec.structs.replace(each.policy, rate=None) for each in router.handlers],
            {each.policy.pool: _ONE_AT_A_TIME for each in router.handlers},
            router.route,
            EngineLimits(),
            Random(0),
        )
        self._notices = _InlineNotices(config.name)
        self._letters: dict[Partition, DeadLetterStore] = {}
        self._with_rows: set[Partition] = set()
        self._commands: deque[Command] = deque()
        self._celery_retries: list[_CeleryRetry] = []
        self._consumer = broker.consumer(
            Membership(group=config.group, topics=[*config.topics]), self
        )

    def assigned(self, assignments: Sequence[Assignment]) -> None:
        config = self._config
        for each in assignments:
            claim = Claim(config.name, config.group, each.partition, config.connection.database)
            self._letters[each.partition] = DeadLetterStore(claim, self._router)
            self._engine.assign(each.partition, _EPOCH, each.offset)
            self._engine.confirm({each.partition: math.inf})
            self._engine.inherit(each.partition, _EPOCH, RecoveredState())

    def revoked(self, partitions: Sequence[Partition], *, lost: bool) -> None:
        """It is its group's only member."""

    @property
    def wakes_at(self) -> float | None:
        """The time of the next retry. The engine's own deadline also counts its housekeeping."""
        engine = self._engine
        times = [
            *(lane.alarm for owner in engine.owned.values() for lane in owner.lanes.values()),
            *(line.wakes_at for line in engine.dispatcher.lines.values()),
            *(retry.due for retry in self._celery_retries),
        ]
        return min((at for at in times if at and at > self._clock.skipped), default=None)

    def work(self) -> bool:
        """Does what is ready. Returns whether there was anything."""
        __tracebackhide__ = True
        engine, now = self._engine, self._clock.skipped
        engine.tick(now)
        worked = self._take_news()
        for retry in [each for each in self._celery_retries if each.due <= now]:
            self._celery_retries.remove(retry)
            self._run(retry.run, retry.retries)
            worked = True
        while True:
            self._commands += engine.step()
            if not self._commands and (engine.deadline is None or engine.deadline > now):
                return worked
            while self._commands:
                self._carry_out(self._commands.popleft())
                worked = True

    def _take_news(self) -> bool:
        batches = self._consumer.poll(0)
        for batch in batches:
            self._engine.fetched(batch.partition, batch.records, batch.end)
        wishes = [(p, lane) for p in self._with_rows for lane in self._letters[p].take_wishes()]
        for partition, lane in wishes:
            self._engine.released(partition, _EPOCH, lane)
        return bool(wishes) or any(batch.records for batch in batches)

    def _carry_out(self, command: Command) -> None:
        __tracebackhide__ = True
        match command:
            case Run():
                self._run(command)
            case SetPaused(paused=True):
                self._consumer.pause(command.partition)
            case SetPaused():
                self._consumer.resume(command.partition)
            case Park():
                self._park(command)
            case DeleteRows():
                self._letters[command.partition].forget(command.deliveries)
            case LoadRows():
                letters = self._letters[command.partition]
                rows = letters.load(command.lane, command.count, command.size)
                self._engine.loaded(command, rows)
            case ReportFailure():
                self._notices.failed(command)
            case ReportOutage():
                self._notices.outage(command)
            case Stop(failure=failure) if self._options.production and failure.exception:
                raise failure.exception

    def _park(self, command: Park) -> None:
        letters = self._letters[command.partition]
        self._with_rows.add(command.partition)
        if command.verdict is not None:
            self._notices.buried(letters.bury(command.verdict))
        letters.park(command.waiting)
        self._engine.parked(command)

    def _run(self, run: Run, retries: int = 0) -> None:
        __tracebackhide__ = True
        handler = self._handlers[run.handler]
        if run.handler not in self._inline:
            self._inline[run.handler] = InlineHandler(handler, self._config.connection)
        unit = run.deliveries if handler.policy.batch else run.deliveries[0]
        try:
            for _ in range(2 if self._options.twice else 1):
                self._inline[run.handler](unit, retries)
        except Exception as error:
            if isinstance(error, Retry) and handler.policy.pool == "celery":
                self._retry_later(run, error, retries + 1)
                raised = error.exc if isinstance(error.exc, BaseException) else error
            else:
                self._engine.outcome(Outcome(run, 0, failure_of(error, handler.policy.retry)))
                raised = error
        else:
            self._engine.outcome(Outcome(run, len(run.deliveries)))
            return
        if not self._options.production:
            raise raised

    def _retry_later(self, run: Run, retry: Retry, retries: int) -> None:
        """Celery's own retries keep the delivery open, and use up none of its attempts."""
        when: Any = retry.when or 0
        wait = (when - self._clock.now()).total_seconds() if isinstance(when, datetime) else when
        self._celery_retries.append(_CeleryRetry(self._clock.skipped + wait, run, retries))
        self._engine.progress(Progress(run, frees_slot=True))
