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
from eventbus.core.commands import Failed, Fetch, OutageChanged, Recall, Stop
from eventbus.core.engine import Engine
from eventbus.core.lanes import Limits
from eventbus.core.records import Partition
from eventbus.core.work import Outcome, Progress, Run
from eventbus.models import DeadLetter
from eventbus.ports.broker import Assignment, Fetched
from eventbus.runtime.feeder import IDLE_POLL, RELEASE_GRACE, Checkpoints, Feeder
from eventbus.runtime.handover import Handovers
from eventbus.runtime.keeper import Keeper
from eventbus.runtime.notices import Notices, describe, one_line
from eventbus.runtime.plan import Plan
from eventbus.runtime.router import Router
from eventbus.runtime.workers import Workers, pool_sizes
from eventbus.store.claims import Claim

logger = logging.getLogger("eventbus")

_WATCH_EVERY = 0.025
_BUSY_POLL = 0.02
_ACK_EACH_EVERY = 0.005
_BROKER_PATIENCE = 8.0
"""Seconds that a stop waits for one answer from the broker."""


@dataclass
class _Farewell:
    """Partitions on their way out: first they drain, then the database is told."""

    partitions: Sequence[Partition]
    deadline: float
    then: Callable[[Checkpoints], None]
    checkpoints: Checkpoints | None = None
    unreleased: int = 0


class Loop:
    """It never waits for a handler, the broker or the database: all of them post to its inbox.

    `post` is for any thread. Everything else is for the thread that calls `turn`.
    """

    def __init__(self, plan: Plan) -> None:
        subscriber, broker = plan.subscriber, broker_for(plan.connection)
        self.plan = plan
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
        self.router = Router(plan)
        self.engine = Engine(
            [handler.rules for handler in self.router.handlers],
            pool_sizes(plan),
            self.router.route,
            Limits(
                max_pending=subscriber.max_pending, max_pending_bytes=subscriber.max_pending_bytes
            ),
            Random(),
            acks_each=self._acks_each,
        )
        self.workers = Workers(plan, self.router.handlers, self._inbox.put, self.post)
        self.feeder = Feeder(plan, broker, self)
        self.keeper = Keeper(plan, self.router, self.workers.celery, self)
        self._notices = Notices(plan.name)
        self._handovers = Handovers(plan.connection.database)
        self._claims: dict[Partition, Claim] = {}
        self._farewells: list[_Farewell] = []
        self._restarts: dict[Partition, Future[None]] = {}
        self._superseded: dict[Partition, int] = {}
        self._owes_more = False
        self._next_commit = self._next_watch = self._stopped_at = 0.0

    def post(self, action: Callable[[], object]) -> None:
        self._inbox.put(action)

    def turn(self) -> None:
        engine, inbox = self.engine, self._inbox
        try:
            items = [inbox.get(timeout=max(0.0, self._wake_at() - time.monotonic()))]
        except queue.Empty:
            items = []
        items += [inbox.get() for _ in range(inbox.qsize())]
        engine.tick(now := time.monotonic())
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
        self._stopped_at = self._stopped_at or time.monotonic()
        for partition in self.engine.owned:
            self.engine.drain(partition)
        self.feeder.close()

    def close(self) -> None:
        self.keeper.close()
        self.workers.close()
        self._notices.close(RELEASE_GRACE)
        if self._handovers.are_open:
            threading.Thread(target=self._see_out_handovers, daemon=True).start()

    # From the feeder

    def assigned(self, assignments: Mapping[int, Assignment]) -> None:
        self.joined = True
        self._cut_farewells_short({each.partition for each in assignments.values()})
        for epoch, each in assignments.items():
            self.engine.assign(each.partition, epoch, each.offset, each.metadata)
            if self.stopping:
                self.engine.drain(each.partition)
                continue
            self._claims[each.partition] = self.keeper.claim(each, epoch)
            for listener in self.on_assigned:
                listener(each.partition)
        if history := sum(each.end - each.offset for each in assignments.values() if each.fresh):
            logger.info(
                "%s has no commits yet, so it starts with %s records of history.",
                *(self.plan.name, f"{history:,}"),
            )

    def fetched(self, batches: Sequence[Fetched]) -> None:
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
        # Long enough for the recalls, or every lane of a chunk would pass for running.
        deadline = time.monotonic() + max(patience, _WATCH_EVERY)
        self._farewells.append(_Farewell(partitions, deadline, then))
        self._next_watch = 0.0

    # From the keeper

    def superseded(self, partition: Partition, epoch: int) -> None:
        """Another process has claimed it. Only the broker knows which of us is right."""
        if (owner := self.engine.owned.get(partition)) and owner.epoch == epoch:
            self.engine.drain(partition)
            self._superseded[partition] = epoch

    def buried(self, dead_letter: DeadLetter) -> None:
        self._notices.buried(dead_letter)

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
                case Recall():
                    self.workers.recall(command.run)
                case Fetch():
                    self.feeder.fetch(command)
                case Failed():
                    self._notices.failed(command)
                case OutageChanged():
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
            self.workers.submit(runs, self._claims)

    def _watch(self, now: float) -> None:
        self.workers.watch(now)
        if self.stopping and not self._farewells:
            self._give_up_on_a_silent_broker(now)
        self._farewells = [each for each in self._farewells if not self._is_over(each, now)]

    def _give_up_on_a_silent_broker(self, now: float) -> None:
        """The database still has to hear of a clean exit, and of lanes that are running."""
        away_since, owned = self.feeder.away_since, list(self.engine.owned)
        if away_since is None or now < max(away_since, self._stopped_at) + _BROKER_PATIENCE:
            return
        drain_ends_at = self._stopped_at + self.plan.connection.drain_timeout
        if now < drain_ends_at and not all(map(self.engine.is_drained, owned)):
            return
        logger.warning(
            "%s stops without an answer from its broker. What it could not commit will be "
            "delivered again.",
            self.plan.name,
        )
        self.let_go(owned, 0, lambda _: setattr(self, "gave_up", True))
        self._end_assignments(self._farewells[-1], now)

    def _cut_farewells_short(self, returning: set[Partition]) -> None:
        """The feeder stops waiting for a stalled loop, and may be given the partitions again."""
        for farewell in self._farewells:
            if farewell.checkpoints is None and not returning.isdisjoint(farewell.partitions):
                self._end_assignments(farewell, time.monotonic())

    def _is_over(self, farewell: _Farewell, now: float) -> bool:
        if farewell.checkpoints is None:
            if now < farewell.deadline and not all(
                map(self.engine.is_drained, farewell.partitions)
            ):
                return False
            self._end_assignments(farewell, now)
        if farewell.unreleased and now < farewell.deadline:
            return False
        farewell.then(farewell.checkpoints or {})
        return True

    def _end_assignments(self, farewell: _Farewell, now: float) -> None:
        farewell.deadline = now + RELEASE_GRACE
        limit = self.feeder.committer.metadata_limit
        farewell.checkpoints = {p: self.engine.checkpoint(p, limit) for p in farewell.partitions}
        for partition in farewell.partitions:
            self._release(partition, farewell)

    def _release(self, partition: Partition, farewell: _Farewell) -> None:
        epoch = self.engine.owned[partition].epoch
        open_runs = self.engine.revoke(partition)
        self._superseded.pop(partition, None)
        if (claim := self._claims.pop(partition, None)) is None:
            return
        running = {lane: run for lane, run in open_runs.items() if self.workers.is_in_process(run)}
        if running:
            logger.warning(
                "%s lets %s go with %d aggregates still being handled. Its next owner will wait "
                "for those.",
                *(self.plan.name, partition, len(running)),
            )
        self._handovers.expect(running)

        def released() -> None:
            farewell.unreleased -= 1

        farewell.unreleased += 1
        self.keeper.release(epoch, partial(self._handovers.release, claim, running))
        self.keeper.put(partial(self.post, released))

    def _commit(self, now: float) -> None:
        engine, limit = self.engine, self.feeder.committer.metadata_limit
        busy = any(owner.acks or owner.paused for owner in engine.owned.values())
        self._set_pace(busy=busy)
        self._next_commit = now + self.plan.connection.commit_interval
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
            self._next_commit = min(self._next_commit, time.monotonic() + _ACK_EACH_EVERY)
