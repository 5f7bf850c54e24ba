"""The one thread that owns a subscriber's engine, and carries out its commands."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from random import Random

from eventbus.brokers import broker_for
from eventbus.brokers.base import Assignment, FetchResult
from eventbus.brokers.shortcuts import Shortcuts, ShortFetchResult
from eventbus.clock import uptime
from eventbus.consumer.broker_thread import IDLE_POLL, RELEASE_GRACE, BrokerThread, Checkpoints
from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.executor_set import ExecutorSet
from eventbus.consumer.failure_reporter import FailureReporter, describe
from eventbus.consumer.fencing import FenceThread
from eventbus.consumer.handover import Handovers
from eventbus.consumer.journal import DeliveryRecorder
from eventbus.consumer.repair_access import RepairAccess
from eventbus.consumer.router import Router
from eventbus.consumer.snapshot import ConsumerSnapshot, SubscriberState
from eventbus.consumer.store_thread import StoreThread
from eventbus.core.commands import (
    BookRate,
    CancelRun,
    ReportFailure,
    ReportOutage,
    ReportProof,
    ReportSuperseded,
    SetPaused,
    Stop,
)
from eventbus.core.engine import Engine, EngineLimits
from eventbus.core.lifecycle import Lifecycle, followed_by
from eventbus.core.records import Partition
from eventbus.core.snapshot import Phase
from eventbus.core.work import Outcome, Progress, Run
from eventbus.executors import executor_for
from eventbus.text import one_line

logger = logging.getLogger("eventbus")

Action = Callable[[], object]

_WATCH_EVERY = 0.025
_BUSY_POLL = 0.02
_ACK_EACH_EVERY = 0.005
_QUIET_COMMIT_SLACK = 2.0
_BROKER_TIMEOUT = 8.0
"""Seconds that a stop waits for one answer from the broker."""
_NO_PROOF = "has no recent proof that it still owns its partitions, so it begins no event."


class RevocationState(Lifecycle):
    # Until the running handlers have ended, or the deadline has passed.
    DRAINING = followed_by("RELEASING")
    # The engine has let go. Until the database has the leases, and has heard of the clean exit.
    RELEASING = followed_by("DONE")
    # The broker thread has the checkpoints for its last commit.
    DONE = followed_by()


@dataclass
class Revocation:
    """Partitions that are being given up, in a rebalance, a seek or a stop."""

    partitions: Sequence[Partition]
    deadline: float
    """Of the present state."""
    on_done: Callable[[Checkpoints], None]
    state: RevocationState = RevocationState.DRAINING
    checkpoints: Checkpoints = field(default_factory=dict)
    released: threading.Event = field(default_factory=threading.Event)


class EngineLoop:
    """It never waits for a handler, the broker or the database: all of them post to its inbox.

    `post` is for any thread. The other methods are for the thread that calls `turn`.
    """

    def __init__(self, config: SubscriberConfig) -> None:
        subscriber, broker = config.subscriber, broker_for(config.connection)
        self.config = config
        self.state = SubscriberState.JOINING
        self.stopped_by: str | None = None
        """The failure of a handler with on_failure="stop"."""
        self.on_assigned: list[Callable[[Partition], None]] = []
        """Called before anything of a new partition can run."""
        self.epochs: dict[Partition, int] = {}
        """Of the partitions that it owns."""
        self._inbox: queue.SimpleQueue[Outcome | Progress | Action] = queue.SimpleQueue()
        self._acks_each = broker.capabilities.acks_each
        self._router = router = Router(config)
        self._engine = Engine(
            [handler.policy for handler in router.handlers],
            {h.policy.pool: executor_for(h).pool_size(subscriber) for h in router.handlers},
            router.route,
            EngineLimits(
                max_pending=subscriber.max_pending, max_pending_bytes=subscriber.max_pending_bytes
            ),
            Random(),
            acks_each=self._acks_each,
            has_tenants=config.connection.tenant_header is not None,
        )
        self._reporter = FailureReporter(subscriber)
        self._executors = ExecutorSet(config, router.handlers, self._inbox.put, self.post)
        self.shortcuts = Shortcuts(router.unwanted)
        self._route_finders = router.route_finders(self._executors.direct_handlers)
        self._handovers = Handovers(config.name, config.connection.database)
        self.store = StoreThread(config, self, self._engine, self._reporter, self._handovers)
        self.broker = BrokerThread(config, broker, self, self.store)
        self._fencing = FenceThread(config.name, self._executors.fences, self.store.wake)
        self._recorder: DeliveryRecorder | None = None
        self._claimed: dict[Partition, ClaimedPartition] = {}
        self.repairs = RepairAccess(self._engine, self._claimed, self.post, self.store.wake)
        self._without_proof: set[Partition] = set()
        self._revocations: list[Revocation] = []
        self._superseded: set[Partition] = set()
        self._restarts: dict[Partition, Future[None]] = {}
        self._is_poll_due = self._is_all_committed = False
        self._next_commit = self._next_watch = self._stopped_at = 0.0

    def post(self, action: Action) -> None:
        self._inbox.put(action)

    def open_journal(self) -> None:
        """Call it before the first turn. `close` closes the journal."""
        if self.config.connection.journal_days:
            self._recorder = DeliveryRecorder(self.config)
            self._router.on_passed_over = self._recorder.passed_over

    def turn(self) -> None:
        """Waits for news or a timer, tells the engine, and does what it then asks for."""
        engine, inbox = self._engine, self._inbox
        try:
            items = [inbox.get(timeout=max(0.0, self._wake_at() - uptime()))]
        except queue.Empty:
            items = []
        items += [inbox.get() for _ in range(inbox.qsize())]
        now = uptime()
        engine.tick(now)
        if self._recorder:
            self._recorder.reported(each for each in items if isinstance(each, Outcome | Progress))
        for item in items:
            if isinstance(item, Outcome):
                engine.outcome(item)
                if item.run.suspect:
                    self._executors.suspect_ended(item.run)
                self._handovers.ended(item.run)
            elif isinstance(item, Progress):
                engine.progress(item)
            else:
                item()
        self._carry_out_commands()
        if now >= self._next_watch:
            self._next_watch = now + _WATCH_EVERY
            self._watch(now)
        if now >= self._next_commit:
            self._commit(now)
        if self._is_poll_due and not engine.is_saturated:
            self._is_poll_due = False
            self.broker.poll_again()

    def stop(self) -> None:
        if not self.state.is_stopping:
            self.state = self.state.to(SubscriberState.DRAINING)
            self._stopped_at = uptime()
        for partition in self.epochs:
            self._engine.drain(partition)
        self._next_watch = 0.0

    def close(self) -> None:
        self.broker.has_loop = False
        self.broker.close()
        self.store.close(RELEASE_GRACE)
        self._executors.close()
        self._reporter.close(RELEASE_GRACE)
        if self._recorder:
            self._recorder.close()
        if self._handovers.are_open:
            threading.Thread(target=self._end_handovers, daemon=True).start()

    # For operators

    def snapshot(self) -> ConsumerSnapshot:
        engine = self._engine.snapshot()
        lanes = [*engine.stuck_lanes, *(each.oldest_lane for each in engine.partitions)]
        runs = [lane.run for lane in lanes if lane and lane.run]
        troubles = [
            *self.store.troubles,
            *self._handovers.troubles,
            _NO_PROOF if self._without_proof else None,
            *self._executors.troubles(),
        ]
        return ConsumerSnapshot(
            name=self.config.name,
            group=self.config.group,
            state=self.state,
            engine=engine,
            troubles=[each for each in troubles if each],
            task_ids={run: self._executors.task_id(run) for run in runs},
            passed_over=self._router.passed_over,
            unknown_types=dict(self._router.unknown_types),
        )

    def suspend(self, partition: Partition, suspended: bool) -> None:
        self._engine.suspend(partition, suspended)

    def seek(
        self, partition: Partition, offset: int, *, forward_only: bool = False
    ) -> Future[None] | None:
        """None if the partition is being given up."""
        if self._engine.phase(partition) is Phase.DRAINING:
            return None
        return self.broker.restart(
            partition, self.epochs[partition], offset, forward_only=forward_only
        )

    def commit_if_idle(self, is_paused: Callable[[Partition], bool]) -> bool:
        """Returns whether all that has been fetched is done, except in paused partitions."""
        engine = self._engine
        is_idle = self.state is not SubscriberState.JOINING and all(
            engine.is_drained(each) if is_paused(each) else engine.is_idle(each)
            for each in self.epochs
        )
        if is_idle:
            self._next_commit = 0.0
        return is_idle

    # From the broker thread

    def assigned(self, assignments: Mapping[int, Assignment]) -> None:
        """`assignments` is by epoch."""
        if self.state is SubscriberState.JOINING:
            self.state = self.state.to(SubscriberState.RUNNING)
        self._end_overtaken_revocations({each.partition for each in assignments.values()})
        to_claim = []
        for epoch, each in assignments.items():
            self.epochs[each.partition] = epoch
            self._engine.assign(each.partition, epoch, each.offset, each.metadata)
            if self.state.is_stopping:
                self._engine.drain(each.partition)
                continue
            claimed = ClaimedPartition(self.config, self._router, each, epoch)
            if not self._executors.fences:
                claimed.running_in_workers = set()
            self._claimed[each.partition] = claimed
            to_claim.append(claimed)
            for listener in self.on_assigned:
                listener(each.partition)
        self.store.claim(to_claim)
        if history := sum(each.end - each.offset for each in assignments.values() if each.fresh):
            text = "%s has no commits yet, so it starts with %s records of history."
            logger.info(text, self.config.name, f"{history:,}")

    def confirmed(self, proofs: Mapping[Partition, float]) -> None:
        """Nothing is claimed in the database or in a fence before its first proof."""
        self._engine.confirm(proofs)
        first_proved = []
        for partition, until in proofs.items():
            if claimed := self._claimed.get(partition):
                if not claimed.owned_until:
                    first_proved.append(claimed)
                claimed.owned_until = until
        if first_proved:
            self.store.wake()
            if self._executors.fences:
                self._fencing.add(first_proved)

    def fetched(self, batches: Sequence[FetchResult]) -> None:
        for batch in batches:
            self._take(batch)
        self._is_poll_due, self._is_all_committed = True, False
        self._set_pace(busy=True)

    def _take(self, batch: FetchResult) -> None:
        engine, partition = self._engine, batch.partition
        if not isinstance(batch, ShortFetchResult):
            engine.fetched(partition, batch.records, batch.end)
        else:
            self._router.count_left_out(partition.topic, batch.left_out)
            engine.left_out(partition, len(batch.left_out))
            if batch.events:
                engine.fetched_raw(partition, batch.events, batch.next_offset)
            else:
                engine.fetched(partition, batch.records, batch.next_offset)
        finder = self._route_finders.get(partition.topic)
        if finder and engine.wants_raw(partition):
            self.shortcuts.route_finders[partition] = finder
        else:
            self.shortcuts.route_finders.pop(partition, None)

    def revoke(
        self,
        partitions: Sequence[Partition],
        timeout: float,
        on_done: Callable[[Checkpoints], None],
    ) -> None:
        """Gives the partitions up, after waiting up to `timeout` for their running handlers."""
        partitions = [each for each in partitions if each in self.epochs]
        for partition in partitions:
            self._engine.drain(partition)
        if self.state.is_stopping:
            timeout = min(timeout, self._drain_ends_at - uptime())
        # Long enough for executors to answer the cancels, or unstarted lanes would seem to run.
        deadline = uptime() + max(timeout, _WATCH_EVERY)
        self._revocations.append(Revocation(partitions, deadline, on_done))
        self._next_watch = 0.0

    def left(self) -> None:
        """The broker thread has ended, or will be waited for no longer."""
        self.state = self.state.to(SubscriberState.STOPPED)

    # From the store thread

    def superseded(self, partition: Partition, epoch: int) -> None:
        """Another process has claimed it. A restart asks the broker which of us is the owner."""
        if self.epochs.get(partition) == epoch:
            self._engine.drain(partition)
            self._superseded.add(partition)

    # Each turn

    def _wake_at(self) -> float:
        # With nothing to commit, the next round waits for a turn that is made anyway, for a proof.
        slack = _QUIET_COMMIT_SLACK if self._is_all_committed and not self._superseded else 0.0
        wake_at = min(self._next_commit + slack, self._engine.deadline)
        if self._engine.has_active_runs or self._revocations or self.state.is_stopping:
            return min(wake_at, self._next_watch)
        return wake_at

    def _carry_out_commands(self) -> None:
        runs: list[Run] = []
        for command in self._engine.step():
            if self._recorder:
                self._recorder.commanded(command)
            match command:
                case Run():
                    runs.append(command)
                case CancelRun():
                    self._executors.cancel(command.run)
                case SetPaused():
                    self.broker.set_paused(command)
                case ReportProof():
                    self._proof_changed(command)
                case ReportFailure():
                    self._reporter.failed(command)
                case ReportOutage():
                    self._reporter.outage(command)
                case BookRate():
                    self.store.book(command)
                case ReportSuperseded():
                    pass  # Only the journal wants it.
                case Stop(delivery, failure):
                    self.stopped_by = self.stopped_by or (
                        f'{delivery.handler} has on_failure="stop", and failed on '
                        f"{describe(delivery)}: {one_line(failure)}"
                    )
                    self.post(self.stop)
                case _:
                    self.store.put(command)
        if runs:
            self._executors.submit(runs, self._claimed)

    def _proof_changed(self, report: ReportProof) -> None:
        lacked_proof = bool(self._without_proof)
        if report.lapsed:
            self._without_proof.add(report.partition)
            # Posted, to come after the answers to the cancels, which say what is really running.
            self.post(partial(self._hand_over, report.partition))
            if not lacked_proof:
                self._reporter.warn(f"{self.config.name} {_NO_PROOF}")
        else:
            self._without_proof.discard(report.partition)
            if lacked_proof and not self._without_proof:
                self._reporter.warn(f"{self.config.name} is confirmed, and goes on.")

    def _commit(self, now: float) -> None:
        engine, limit = self._engine, self.broker.committer.metadata_limit
        self._next_commit = now + self.config.connection.commit_interval
        self._set_pace(busy=engine.has_pending)
        checkpoints = [(p, e, engine.checkpoint(p, limit)) for p, e in self.epochs.items()]
        committed = self.broker.committer.committed
        self._is_all_committed = not engine.has_pending and all(
            checkpoint == committed.get(partition) for partition, _, checkpoint in checkpoints
        )
        if not self._is_all_committed:
            self.broker.commit(checkpoints)
        if self._recorder:
            self._recorder.waiting(engine.waiting_in_stuck_lanes)
        for fence in self._executors.fences:
            for partition in fence.fenced_out() & self.epochs.keys():
                if engine.phase(partition) is Phase.ACTIVE:
                    self.superseded(partition, self.epochs[partition])
        for partition in self._superseded:
            if partition not in self._restarts or self._restarts[partition].done():
                self._restarts[partition] = self.broker.restart(partition, self.epochs[partition])

    def _set_pace(self, *, busy: bool) -> None:
        """The broker thread takes requests only between polls, so a busy one polls briefly."""
        busy_poll = _ACK_EACH_EVERY if self._acks_each else _BUSY_POLL
        self.broker.poll_timeout = busy_poll if busy else IDLE_POLL
        if busy and self._acks_each:
            self._next_commit = min(self._next_commit, uptime() + _ACK_EACH_EVERY)

    def _watch(self, now: float) -> None:
        self._executors.watch(time.monotonic())
        # The broker thread goes on polling during the drain, or the group would take us for dead.
        is_draining = self.state is SubscriberState.DRAINING
        if is_draining and self._has_drained(self.epochs, self._drain_ends_at, now):
            self.state = self.state.to(SubscriberState.LEAVING)
            self.broker.close()
        if self.state is SubscriberState.LEAVING and not self._revocations:
            self._leave_if_broker_is_silent(now)
        for revocation in self._revocations:
            self._advance(revocation, now)
        self._revocations = [r for r in self._revocations if r.state is not RevocationState.DONE]

    # Giving partitions up

    @property
    def _drain_ends_at(self) -> float:
        return self._stopped_at + self.config.connection.drain_timeout

    def _has_drained(self, partitions: Collection[Partition], deadline: float, now: float) -> bool:
        return now >= deadline or all(map(self._engine.is_drained, partitions))

    def _advance(self, revocation: Revocation, now: float) -> None:
        if revocation.state is RevocationState.DRAINING:
            # Without a proof, the group is about to go on without us.
            is_late = not self._without_proof.isdisjoint(revocation.partitions)
            if is_late or self._has_drained(revocation.partitions, revocation.deadline, now):
                self._release(revocation, now)
        # A claim that is left behind only looks like a crash, but a missing lease breaks order.
        if revocation.state is not RevocationState.RELEASING or not self._handovers.are_written:
            return
        if revocation.released.is_set() or now >= revocation.deadline:
            revocation.state = revocation.state.to(RevocationState.DONE)
            revocation.on_done(revocation.checkpoints)

    def _release(self, revocation: Revocation, now: float) -> None:
        revocation.state = revocation.state.to(RevocationState.RELEASING)
        revocation.deadline = now + RELEASE_GRACE
        limit = self.broker.committer.metadata_limit
        partitions = [each for each in revocation.partitions if each in self.epochs]
        revocation.checkpoints = {each: self._engine.checkpoint(each, limit) for each in partitions}
        claimed = [self._claimed[each] for each in partitions if each in self._claimed]
        for partition in partitions:
            self._end_assignment(partition)
        self.store.release(claimed, revocation.released)

    def _end_assignment(self, partition: Partition) -> None:
        if running := self._hand_over(partition):
            self._reporter.warn(
                f"{self.config.name} lets {partition} go with {running} aggregates still being "
                "handled. Its next owner will wait for those."
            )
        self._engine.revoke(partition)
        del self.epochs[partition]
        self._superseded.discard(partition)
        self._without_proof.discard(partition)
        if claimed := self._claimed.pop(partition, None):
            claimed.has_ended = True

    def _end_overtaken_revocations(self, assigned: set[Partition]) -> None:
        """The broker thread stops waiting for a stalled loop, and may get the partitions again."""
        for revocation in self._revocations:
            is_draining = revocation.state is RevocationState.DRAINING
            if is_draining and not assigned.isdisjoint(revocation.partitions):
                self._release(revocation, uptime())

    def _leave_if_broker_is_silent(self, now: float) -> None:
        """The database still has to hear of a clean exit, and of the lanes that are running."""
        since = self.broker.in_call_since
        if since is None or now < max(since, self._stopped_at) + _BROKER_TIMEOUT:
            return
        self._reporter.warn(
            f"{self.config.name} stops without an answer from its broker. What it could not "
            "commit will be delivered again."
        )
        self.revoke(list(self.epochs), 0, lambda _: self.left())
        self._release(self._revocations[-1], now)

    def _hand_over(self, partition: Partition) -> int:
        """Makes the partition's next owner wait for the lanes running here. Returns how many."""
        if partition not in self._claimed:
            return 0
        lanes = self._engine.running_lanes(partition).items()
        running = {lane: run for lane, run in lanes if self._executors.is_in_process(run)}
        self._handovers.add(self._claimed[partition].claim, running)
        return len(running)

    def _end_handovers(self) -> None:
        """Ends each lease when its handler does, although the loop has been closed."""
        while self._handovers.are_open:
            if isinstance(item := self._inbox.get(), Outcome):
                self._handovers.ended(item.run)
