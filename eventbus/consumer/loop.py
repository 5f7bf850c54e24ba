"""The one thread that owns a subscriber's engine, and joins it to the adapters."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from random import Random

from eventbus.brokers import broker_for
from eventbus.brokers.base import Assignment, FetchResult
from eventbus.clock import uptime
from eventbus.consumer.broker_thread import IDLE_POLL, RELEASE_GRACE, BrokerThread, Checkpoints
from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.executor_set import ExecutorSet, pool_sizes
from eventbus.consumer.failure_reporter import FailureReporter, describe
from eventbus.consumer.fencing import FenceThread
from eventbus.consumer.handover import Handovers
from eventbus.consumer.router import Router
from eventbus.consumer.store_thread import StoreThread
from eventbus.core.commands import (
    CancelRun,
    ReportFailure,
    ReportOutage,
    ReportProof,
    SetPaused,
    Stop,
)
from eventbus.core.engine import Engine
from eventbus.core.lanes import EngineLimits
from eventbus.core.records import Partition
from eventbus.core.work import Outcome, Progress, Run
from eventbus.models import DeadLetter
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore
from eventbus.text import one_line

logger = logging.getLogger("eventbus")

_WATCH_EVERY = 0.025
_BUSY_POLL = 0.02
_ACK_EACH_EVERY = 0.005
_BROKER_PATIENCE = 8.0
"""Seconds that a stop waits for one answer from the broker."""
_NO_PROOF = "has no recent proof that it still owns its partitions, so it begins no event."


@dataclass
class Revocation:
    """Partitions on their way out: they drain, the database is told, and then the feeder."""

    partitions: Sequence[Partition]
    deadline: float
    then: Callable[[Checkpoints], None]
    checkpoints: Checkpoints | None = None
    is_released: bool = True


class EngineLoop:
    """It never waits for a handler, the broker or the database: all of them post to its inbox.

    `post` is for any thread. Everything else is for the thread that calls `turn`.
    """

    def __init__(self, config: SubscriberConfig) -> None:
        subscriber, broker = config.subscriber, broker_for(config.connection)
        self.config = config
        self.joined = False
        self.stopping = False
        self.gave_up = False
        """It has stopped without its feeder, which is stuck in a call to the broker."""
        self.stopped_by: str | None = None
        """The failure of a handler with on_failure="stop"."""
        self.on_assigned: list[Callable[[Partition], None]] = []
        """Called before anything of a new partition can run."""
        self._inbox: queue.SimpleQueue[Outcome | Progress | Callable[[], object]] = (
            queue.SimpleQueue()
        )
        self._acks_each = broker.capabilities.acks_each
        self.router = Router(config)
        self.engine = Engine(
            [handler.policy for handler in self.router.handlers],
            pool_sizes(config),
            self.router.route,
            EngineLimits(
                max_pending=subscriber.max_pending, max_pending_bytes=subscriber.max_pending_bytes
            ),
            Random(),
            acks_each=self._acks_each,
        )
        self.workers = ExecutorSet(config, self.router.handlers, self._inbox.put, self.post)
        self._handovers = Handovers(config.name, config.connection.database)
        self.keeper = StoreThread(config, self._handovers, self)
        self.feeder = BrokerThread(config, broker, self, self.keeper)
        fence = self.workers.celery
        self._fencing = None if fence is None else FenceThread(config.name, fence, self.keeper.wake)
        self._notices = FailureReporter(config.name)
        self._tenures: dict[Partition, ClaimedPartition] = {}
        self._lapsed: set[Partition] = set()
        self._farewells: list[Revocation] = []
        self._restarts: dict[Partition, Future[None]] = {}
        self._superseded: dict[Partition, int] = {}
        self._owes_more = self._is_closing = False
        self._next_commit = self._next_watch = self._stopped_at = 0.0

    def post(self, action: Callable[[], object]) -> None:
        self._inbox.put(action)

    def turn(self) -> None:
        engine, inbox = self.engine, self._inbox
        try:
            items = [inbox.get(timeout=max(0.0, self._wake_at() - uptime()))]
        except queue.Empty:
            items = []
        items += [inbox.get() for _ in range(inbox.qsize())]
        engine.tick(now := uptime())
        for item in items:
            if isinstance(item, Outcome):
                engine.outcome(item)
                if item.run.suspect:
                    self.workers.suspect_ended(item.run)
                self._handovers.ended(item.run)
            elif isinstance(item, Progress):
                engine.progress(item)
            else:
                item()
        self._carry_out()
        if now >= self._next_watch:
            self._next_watch = now + _WATCH_EVERY
            self._watch(now)
        if now >= self._next_commit:
            self._commit(now)
        if self._owes_more and not engine.is_saturated:
            self._owes_more = False
            self.feeder.more()

    def commit_soon(self) -> None:
        self._next_commit = 0.0

    def stop(self) -> None:
        self.stopping = True
        self._stopped_at = self._stopped_at or uptime()
        for partition in self.engine.owned:
            self.engine.drain(partition)
        self._next_watch = 0.0

    def troubles(self) -> list[str]:
        """What it is waiting for, each as the rest of a sentence about the subscriber."""
        found = [*self.keeper.attempts.troubles, *filter(None, [self._handovers.trouble])]
        if self._lapsed:
            found.append(_NO_PROOF)
        if self.workers.celery is not None and (line := self.workers.celery.trouble()):
            found.append(f"cannot run its Celery tasks: {line}")
        return found

    def close(self) -> None:
        self.feeder.is_abandoned = True
        self.feeder.close()
        self.keeper.close(RELEASE_GRACE)
        self.workers.close()
        self._notices.close(RELEASE_GRACE)
        if self._handovers.are_open:
            threading.Thread(target=self._see_out_handovers, daemon=True).start()

    # From the feeder

    def assigned(self, assignments: Mapping[int, Assignment]) -> None:
        self.joined = True
        self._cut_farewells_short({each.partition for each in assignments.values()})
        tenures = []
        for epoch, each in assignments.items():
            self.engine.assign(each.partition, epoch, each.offset, each.metadata)
            if self.stopping:
                self.engine.drain(each.partition)
                continue
            tenures.append(self._begin_tenure(each, epoch))
            for listener in self.on_assigned:
                listener(each.partition)
        self.keeper.claim(tenures)
        if history := sum(each.end - each.offset for each in assignments.values() if each.fresh):
            logger.info(
                "%s has no commits yet, so it starts with %s records of history.",
                *(self.config.name, f"{history:,}"),
            )

    def confirmed(self, proofs: Mapping[Partition, float]) -> None:
        self.engine.confirm(proofs)
        claimable = []
        for partition, until in proofs.items():
            if tenure := self._tenures.get(partition):
                if not tenure.owned_until:
                    claimable.append(tenure)
                tenure.owned_until = until
        if claimable:
            self.keeper.wake()
            if self._fencing is not None:
                self._fencing.add(claimable)

    def fetched(self, batches: Sequence[FetchResult]) -> None:
        for batch in batches:
            self.engine.fetched(batch.partition, batch.records, batch.end)
        self._owes_more = True
        self._set_pace(busy=True)

    def let_go(
        self, partitions: Sequence[Partition], patience: float, then: Callable[[Checkpoints], None]
    ) -> None:
        partitions = [each for each in partitions if each in self.engine.owned]
        for partition in partitions:
            self.engine.drain(partition)
        if self.stopping:
            patience = min(patience, self._drain_ends_at - uptime())
        # Long enough for the recalls, or every lane of a chunk would pass for running.
        deadline = uptime() + max(patience, _WATCH_EVERY)
        self._farewells.append(Revocation(partitions, deadline, then))
        self._next_watch = 0.0

    # From the keeper

    def superseded(self, partition: Partition, epoch: int) -> None:
        """Another process has claimed it. Only the broker knows which of us is right."""
        if (owner := self.engine.owned.get(partition)) and owner.epoch == epoch:
            self.engine.drain(partition)
            self._superseded[partition] = epoch

    def buried(self, dead_letter: DeadLetter) -> None:
        self._notices.buried(dead_letter)

    @property
    def _drain_ends_at(self) -> float:
        return self._stopped_at + self.config.connection.drain_timeout

    def _begin_tenure(self, assignment: Assignment, epoch: int) -> ClaimedPartition:
        config = self.config
        claim = Claim(config.name, config.group, assignment.partition, config.connection.database)
        tenure = ClaimedPartition(epoch, assignment, claim, DeadLetterStore(claim, self.router))
        if self._fencing is None:
            tenure.fenced = set()
        self._tenures[assignment.partition] = tenure
        return tenure

    def _proof_changed(self, news: ReportProof) -> None:
        had_lapsed = bool(self._lapsed)
        if news.lapsed:
            self._lapsed.add(news.partition)
            # After the answers to the recalls, which say what is really running.
            self.post(partial(self._hand_over, news.partition))
            if not had_lapsed:
                self._notices.say(logging.WARNING, f"{self.config.name} {_NO_PROOF}")
        else:
            self._lapsed.discard(news.partition)
            if had_lapsed and not self._lapsed:
                self._notices.say(logging.WARNING, f"{self.config.name} is confirmed, and goes on.")

    def _hand_over(self, partition: Partition) -> int:
        """Has the partition's next owner wait for the lanes running here. Returns their number."""
        if (tenure := self._tenures.get(partition)) is None:
            return 0
        lanes = self.engine.running_lanes(partition).items()
        running = {lane: run for lane, run in lanes if self.workers.is_in_process(run)}
        self._handovers.add(tenure.claim, running)
        return len(running)

    def _see_out_handovers(self) -> None:
        while self._handovers.are_open:
            if isinstance(item := self._inbox.get(), Outcome):
                self._handovers.ended(item.run)

    def _wake_at(self) -> float:
        wake_at = self._next_commit
        if self.engine.dispatcher.flights or self._farewells or self.stopping:
            wake_at = min(wake_at, self._next_watch)
        deadline = self.engine.deadline
        return wake_at if deadline is None else min(wake_at, deadline)

    def _carry_out(self) -> None:
        runs: list[Run] = []
        for command in self.engine.step():
            match command:
                case Run():
                    runs.append(command)
                case CancelRun():
                    self.workers.recall(command.run)
                case SetPaused():
                    self.feeder.fetch(command)
                case ReportProof():
                    self._proof_changed(command)
                case ReportFailure():
                    self._notices.failed(command)
                case ReportOutage():
                    self._notices.outage(command)
                case Stop(delivery, failure):
                    self.stopped_by = self.stopped_by or (
                        f'{delivery.handler} has on_failure="stop", and failed on '
                        f"{describe(delivery)}: {one_line(failure)}"
                    )
                    self.post(self.stop)
                case _:
                    self.keeper.put(command)
        if runs:
            self.workers.submit(runs, self._tenures)

    def _watch(self, now: float) -> None:
        self.workers.watch(time.monotonic())
        # The feeder polls during the drain, or the group would take it for dead.
        if self.stopping and self._has_drained(list(self.engine.owned), self._drain_ends_at, now):
            if not self._is_closing:
                self._is_closing = True
                self.feeder.close()
            if not self._farewells:
                self._give_up_on_a_silent_broker(now)
        self._farewells = [each for each in self._farewells if not self._is_over(each, now)]

    def _give_up_on_a_silent_broker(self, now: float) -> None:
        """The database still has to hear of a clean exit, and of lanes that are running."""
        away_since, owned = self.feeder.away_since, list(self.engine.owned)
        if away_since is None or now < max(away_since, self._stopped_at) + _BROKER_PATIENCE:
            return
        logger.warning(
            "%s stops without an answer from its broker. What it could not commit will be "
            "delivered again.",
            self.config.name,
        )
        self.let_go(owned, 0, lambda _: setattr(self, "gave_up", True))
        self._end_assignments(self._farewells[-1], now)

    def _cut_farewells_short(self, returning: set[Partition]) -> None:
        """The feeder stops waiting for a stalled loop, and may be given the partitions again."""
        for farewell in self._farewells:
            if farewell.checkpoints is None and not returning.isdisjoint(farewell.partitions):
                self._end_assignments(farewell, uptime())

    def _has_drained(self, partitions: Sequence[Partition], deadline: float, now: float) -> bool:
        return now >= deadline or all(map(self.engine.is_drained, partitions))

    def _is_over(self, farewell: Revocation, now: float) -> bool:
        if farewell.checkpoints is None:
            # Without a proof, the group is about to go on without us.
            is_late = not self._lapsed.isdisjoint(farewell.partitions)
            if not (is_late or self._has_drained(farewell.partitions, farewell.deadline, now)):
                return False
            self._end_assignments(farewell, now)
        # A claim that is left behind only looks like a crash, but a missing lease breaks order.
        if not self._handovers.are_written or (
            now < farewell.deadline and not farewell.is_released
        ):
            return False
        farewell.then(farewell.checkpoints or {})
        return True

    def _end_assignments(self, farewell: Revocation, now: float) -> None:
        farewell.deadline = now + RELEASE_GRACE
        limit = self.feeder.committer.metadata_limit
        partitions = [each for each in farewell.partitions if each in self.engine.owned]
        farewell.checkpoints = {each: self.engine.checkpoint(each, limit) for each in partitions}
        if tenures := list(filter(None, map(self._end_assignment, partitions))):
            farewell.is_released = False
            self.keeper.release(tenures, partial(setattr, farewell, "is_released", True))

    def _end_assignment(self, partition: Partition) -> ClaimedPartition | None:
        if running := self._hand_over(partition):
            logger.warning(
                "%s lets %s go with %d aggregates still being handled. Its next owner will wait "
                "for those.",
                *(self.config.name, partition, running),
            )
        self.engine.revoke(partition)
        self._superseded.pop(partition, None)
        self._lapsed.discard(partition)
        if tenure := self._tenures.pop(partition, None):
            tenure.ended = True
        return tenure

    def _commit(self, now: float) -> None:
        engine, limit = self.engine, self.feeder.committer.metadata_limit
        busy = any(owner.acks or owner.paused for owner in engine.owned.values())
        self._set_pace(busy=busy)
        self._next_commit = now + self.config.connection.commit_interval
        if self._acks_each and busy:
            self._next_commit = now + _ACK_EACH_EVERY
        self.feeder.commit(
            [(p, owner.epoch, engine.checkpoint(p, limit)) for p, owner in engine.owned.items()]
        )
        for partition in self.workers.fenced_out():
            if (owner := engine.owned.get(partition)) and owner.claimed:
                self.superseded(partition, owner.epoch)
        for partition, epoch in self._superseded.items():
            if partition not in self._restarts or self._restarts[partition].done():
                self._restarts[partition] = self.feeder.restart(partition, epoch)

    def _set_pace(self, *, busy: bool) -> None:
        """The feeder hears orders only between polls."""
        busy_poll = _ACK_EACH_EVERY if self._acks_each else _BUSY_POLL
        self.feeder.poll_timeout = busy_poll if busy else IDLE_POLL
        if busy and self._acks_each:
            self._next_commit = min(self._next_commit, uptime() + _ACK_EACH_EVERY)
