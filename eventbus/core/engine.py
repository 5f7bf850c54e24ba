"""One subscriber's state machine: time and inputs go in, and commands come out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from random import Random

from eventbus.core.acks import AckCounters, AckManager
from eventbus.core.backlogs import BacklogWatcher
from eventbus.core.breaker import BreakerState
from eventbus.core.commands import (
    Booking,
    BookRate,
    CancelRun,
    Command,
    LoadRows,
    Park,
    ReportProof,
)
from eventbus.core.dispatch import Dispatcher, may_finish_event
from eventbus.core.intake import Intake
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Pause, Phase, RecoveredState
from eventbus.core.outcomes import OutcomeHandler
from eventbus.core.parking import Parking
from eventbus.core.queues import Wait
from eventbus.core.records import Checkpoint, Partition, Record
from eventbus.core.snapshot import EngineSnapshot, take_snapshot
from eventbus.core.stretches import Stretches
from eventbus.core.timers import Timers
from eventbus.core.work import (
    Delivery,
    HandlerPolicy,
    LaneKey,
    Outcome,
    PoolSize,
    Progress,
    RawEvent,
    Route,
    Run,
    Tenant,
)

__all__ = ["Engine", "EngineLimits", "RecoveredState"]

_FIRST_PROOF_WITHIN = 5.0


class Engine:
    """Call `tick`, give it any inputs, and carry out what `step` returns. One thread uses it.

    Each assignment of a partition has a number, its epoch. An input that names an epoch is dropped
    if that assignment has ended.
    """

    def __init__(
        self,
        policies: Iterable[HandlerPolicy],
        pools: Mapping[str, PoolSize],
        route: Route,
        limits: EngineLimits,
        random: Random,
        *,
        acks_each: bool = False,
        has_tenants: bool = False,
    ) -> None:
        self._partitions: dict[Partition, PartitionState] = {}
        self._ack_counters = AckCounters()
        self._limits = limits
        self._acks_each = acks_each
        self._last_fetched: PartitionState | None = None
        self._next_lapse_at = math.inf
        self._reported_lapses: set[PartitionState] = set()
        self._commands = commands = list[Command]()
        self._timers = timers = Timers()
        self._dispatcher = dispatcher = Dispatcher(
            policies, pools, self._partitions, timers, commands, random, has_tenants=has_tenants
        )
        self._parking = parking = Parking(limits, dispatcher, timers, commands)
        self._watcher = watcher = BacklogWatcher(limits, dispatcher, parking, timers)
        self._intake = Intake(
            route, limits, self._partitions, dispatcher, parking, watcher, timers, commands
        )
        self._stretches = stretches = Stretches(limits, dispatcher, self._intake, timers)
        self._outcomes = OutcomeHandler(
            dispatcher, parking, self._intake, stretches, timers, commands, random
        )

    def tick(self, now: float) -> None:
        self._timers.now = now

    def step(self) -> list[Command]:
        self._timers.fire()
        if self._timers.now >= self._next_lapse_at:
            self._expire_proofs()
        if self._intake.buffer:
            self._intake.admit()
        self._dispatcher.dispatch()
        self._stretches.dispatch()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    @property
    def deadline(self) -> float:
        """When `step` has more to do without any input; infinite if never."""
        if self._intake.buffer:
            return self._timers.now
        return min(self._next_lapse_at, self._timers.deadline)

    # From the broker

    def assign(self, partition: Partition, epoch: int, offset: int, metadata: str = "") -> None:
        """Records are buffered from now on, and handled after `confirm` and `claimed`."""
        acks = AckManager(
            offset,
            metadata,
            max_records=self._limits.max_pending,
            max_bytes=self._limits.max_pending_bytes,
            lists_finished=self._acks_each,
            counters=self._ack_counters,
        )
        self._partitions[partition] = owner = PartitionState(partition, epoch, acks)
        self._intake.update_flow(owner)
        self._timers.after(_FIRST_PROOF_WITHIN, lambda: self._report_lapse(owner))

    def confirm(self, proofs: Mapping[Partition, float]) -> None:
        """Until these times, the broker will give the partitions to no other member.

        An event begins only before its partition's time, so a member that is frozen or cut off
        stops by itself, without being told to.
        """
        for partition, until in proofs.items():
            owner = self._partitions.get(partition)
            if owner is None or until <= self._timers.now:
                continue
            owner.owned_until = until
            if owner in self._reported_lapses:
                self._reported_lapses.remove(owner)
                self._commands.append(ReportProof(partition, owner.epoch, lapsed=False))
            self._set_pause(owner, Pause.NO_PROOF, False)
        self._expire_proofs()

    def fetched(self, partition: Partition, records: Sequence[Record], end: int | None) -> None:
        """With `end`, the broker has no other record to give below that offset."""
        if owner := self._partitions.get(partition):
            self._last_fetched = owner
            if records:
                self._stretches.split(owner)
            self._intake.receive(owner, records, end)

    def fetched_raw(
        self, partition: Partition, events: Sequence[RawEvent], end: int | None
    ) -> None:
        """Like `fetched`. It is right at any time, but quicker only if `wants_raw`."""
        if owner := self._partitions.get(partition):
            is_taken = self._stretches.add(owner, events)
            self.fetched(partition, [] if is_taken else [each.record for each in events], end)

    def left_out(self, partition: Partition, records: int) -> None:
        """The broker leaves so many unwanted records out of what it gives next."""
        if owner := self._partitions.get(partition):
            owner.acks.left_out += records

    def drain(self, partition: Partition) -> None:
        """Begins no more of the partition's events. Those already begun get all their handlers."""
        owner = self._partitions[partition]
        if owner.phase is not Phase.DRAINING:
            owner.phase = owner.phase.to(Phase.DRAINING)
            self._apply_state(owner)

    def revoke(self, partition: Partition) -> None:
        """Ends the assignment. Whatever is still running is no longer its concern."""
        self.drain(partition)
        owner = self._partitions.pop(partition)
        owner.phase = owner.phase.to(Phase.CLOSED)
        self._reported_lapses.discard(owner)
        self._dispatcher.drop(owner)
        self._parking.drop(owner)
        self._watcher.drop(owner)
        self._intake.buffer.drop(partition)

    # From executors

    def outcome(self, outcome: Outcome) -> None:
        self._outcomes.outcome(outcome)

    def progress(self, progress: Progress) -> None:
        self._outcomes.progress(progress)

    # From the database

    def claimed(self, partition: Partition, epoch: int, found: RecoveredState) -> None:
        """The partition is claimed in the database, where earlier owners have left `found`."""
        if not (owner := self._owner(partition, epoch)):
            return
        owner.rows.parked.update(found.held)
        for key, tenant in found.released.items():
            owner.rows.release(key, tenant)
        # Any more were stored while their lanes were broken, and must not stop the partition now.
        most = self._limits.max_moved
        owner.rows.moved.add(min(found.rows, most.count), min(found.size, most.size))
        owner.rows.largest = max(1, found.largest)
        owner.rows.below = found.stored_below
        owner.running_elsewhere.update(found.running_elsewhere)
        for key in found.running_elsewhere:
            if key not in owner.rows.parked:
                owner.lanes[key] = lane = Lane(key, owner, [])
                self._parking.mark_stuck(lane)
        if found.suspects_below:
            owner.suspects_below = found.suspects_below
            self._timers.after(self._limits.isolation_seconds, lambda: _clear_suspects(owner))
        if owner.phase is Phase.CLAIMING:
            owner.phase = owner.phase.to(Phase.ACTIVE)
        self._apply_state(owner)

    def ended_elsewhere(self, partition: Partition, epoch: int, key: LaneKey) -> None:
        """An earlier owner's handler in this lane has ended."""
        owner = self._owner(partition, epoch)
        if owner is None or key not in owner.running_elsewhere:
            return
        owner.running_elsewhere.remove(key)
        if (lane := owner.lanes.get(key)) is None:
            self._parking.release(owner, key)
            return
        if lane.after_rows is None:
            lane.clear_stuck()
            self._parking.load_released(owner)
        self._parking.move_on(lane)

    def parked(self, command: Park) -> None:
        """The rows are durable, so their offsets may be committed."""
        if owner := self._owner(command.partition, command.epoch):
            owner.rows.parks_under_way -= 1
            for offset in command.offsets:
                owner.acks.ack_stored(offset)
            self._intake.resume_if_room(owner)

    def loaded(self, command: LoadRows, rows: Sequence[Delivery] | None) -> None:
        """`rows` is None if a dead letter holds the lane."""
        if owner := self._owner(command.partition, command.epoch):
            self._parking.loaded(owner, command.lane, rows)

    def rate_booked(self, command: BookRate, bookings: Mapping[Tenant, Booking]) -> None:
        self._dispatcher.rate_booked(command, bookings)

    # From operators

    def lane_released(self, partition: Partition, epoch: int, key: LaneKey) -> None:
        """A dead letter of this lane has been replayed or discarded."""
        if owner := self._owner(partition, epoch):
            self._stretches.split(owner)
            self._parking.release(owner, key)

    def suspend(self, partition: Partition, suspended: bool) -> None:
        self._set_pause(self._partitions[partition], Pause.OPERATOR, suspended)

    # Questions

    def snapshot(self) -> EngineSnapshot:
        owners, stale = self._partitions.values(), self._outcomes.stale
        return take_snapshot(owners, self._dispatcher, self._ack_counters, stale, self._timers.now)

    def checkpoint(self, partition: Partition, metadata_limit: int) -> Checkpoint:
        """What may be committed now."""
        return self._partitions[partition].acks.checkpoint(metadata_limit)

    def wants_raw(self, partition: Partition) -> bool:
        owner = self._partitions.get(partition)
        return owner is not None and self._stretches.are_wanted(owner)

    def phase(self, partition: Partition) -> Phase:
        return self._partitions[partition].phase

    def running_lanes(self, partition: Partition) -> dict[LaneKey, Run]:
        owner = self._partitions[partition]
        self._stretches.split(owner)
        runs = self._dispatcher.active_runs.values()
        return {lane.key: each.run for each in runs for lane in each.lanes if lane.owner is owner}

    def waiting_in_stuck_lanes(self) -> list[Delivery]:
        """The deliveries in memory that have never been tried, and wait behind a stuck one."""
        return [
            delivery
            for owner in self._partitions.values()
            for lane in owner.stuck.values()
            for delivery in (*lane.queue[lane.running or 1 :], *(lane.after_rows or ()))
            if not delivery.stored
        ]

    def is_drained(self, partition: Partition) -> bool:
        """Whether letting the partition go now would leave nothing half done."""
        owner = self._partitions[partition]
        if owner.stretch or owner.rows.parks_under_way:
            return False
        return not any(map(self._runs_on, owner.lanes.values()))

    def is_parked(self, partition: Partition, key: LaneKey, through: int = -1) -> bool:
        """Whether the lane runs nowhere, and its unfinished events up to an offset are parked."""
        owner = self._partitions[partition]
        is_stopped = key in owner.rows.parked and key not in owner.running_elsewhere
        return is_stopped and owner.acks.next > through

    def runs_elsewhere(self, partition: Partition) -> bool:
        """Whether an earlier owner is still running a handler in one of its lanes."""
        return bool(self._partitions[partition].running_elsewhere)

    def is_idle(self, partition: Partition) -> bool:
        """Whether all that has been fetched is done. Held lanes do not count."""
        owner = self._partitions[partition]
        return owner.phase is not Phase.CLAIMING and not (
            owner.lanes
            or owner.stretch
            or owner.acks.has_unfinished
            or owner.running_elsewhere
            or owner.rows.released
            or owner.rows.delayed
            or owner.rows.parks_under_way
            or self._intake.buffer.waiting(partition)
        )

    @property
    def has_active_runs(self) -> bool:
        return bool(self._dispatcher.active_runs)

    @property
    def has_pending(self) -> bool:
        """Whether a commit or a resume may soon be due."""
        return any(
            each.acks.has_unfinished
            or each.is_fetch_paused
            or each.stretch
            or self._intake.buffer.waiting(each.partition)
            for each in self._partitions.values()
        )

    @property
    def is_saturated(self) -> bool:
        """Whether more records would only wait, and soon cost a pause and a refetch."""
        if self._intake.buffer:
            return True
        owner = self._last_fetched
        if owner is None or owner.is_fetch_paused or owner.phase is Phase.CLOSED:
            return False
        if owner.phase is Phase.CLAIMING or (owner.stretch and owner.stretch.has_waiting):
            return True
        return owner.acks.load >= 0.5 and not all(p.free for p in self._dispatcher.pools.values())

    def next_attempt_at(self) -> float:
        """When the next wait ends. It looks at every lane, so it is for the test bus only."""
        queues = self._dispatcher.queues.values()
        times = [queue.wait_ends_at for queue in queues]
        times += [own.wait_ends_at for queue in queues for own in queue.by_tenant.values()]
        for owner in self._partitions.values():
            times += [lane.retry_at or 0.0 for lane in owner.lanes.values()]
            times += [delay.until for delay in owner.rows.delayed.values()]
        return min((each for each in times if each > self._timers.now), default=math.inf)

    def _owner(self, partition: Partition, epoch: int) -> PartitionState | None:
        owner = self._partitions.get(partition)
        return owner if owner is not None and owner.epoch == epoch else None

    def _expire_proofs(self) -> None:
        """Halts the partitions whose proofs have run out, and notes when the next one will."""
        self._next_lapse_at = math.inf
        for owner in self._partitions.values():
            if owner.owned_until > self._timers.now:
                self._next_lapse_at = min(self._next_lapse_at, owner.owned_until)
            elif Pause.NO_PROOF not in owner.pauses:
                self._stretches.split(owner)
                self._dispatcher.forbid(owner)
                self._set_pause(owner, Pause.NO_PROOF, True)
                self._report_lapse(owner)
        self._dispatcher.allow_until(self._next_lapse_at)

    def _report_lapse(self, owner: PartitionState) -> None:
        is_news = owner.phase is not Phase.CLOSED and owner not in self._reported_lapses
        if is_news and Pause.NO_PROOF in owner.pauses:
            self._reported_lapses.add(owner)
            self._commands.append(ReportProof(owner.partition, owner.epoch, lapsed=True))

    def _set_pause(self, owner: PartitionState, reason: Pause, applies: bool) -> None:
        if (reason in owner.pauses) != applies:
            owner.set_pause(reason, applies)
            self._apply_state(owner)

    def _apply_state(self, owner: PartitionState) -> None:
        """Stops or restarts a partition's lanes and its fetch, after a change of phase or pause."""
        is_stopped = Pause.OPERATOR in owner.pauses or Pause.NO_PROOF in owner.pauses
        owner.may_begin = owner.phase is Phase.ACTIVE and not is_stopped
        if not owner.may_begin:
            self._stretches.split(owner)
            self._commands += [CancelRun(a.run) for a in self._dispatcher.active_runs_of(owner)]
            self._dispatcher.stop_waiting_for_events(owner)
        # Those that still may not run are halted again when their turn comes.
        for lane in owner.halted_lanes:
            self._dispatcher.queue_of(lane).add(lane)
        owner.halted_lanes.clear()
        self._intake.update_flow(owner)

    def _runs_on(self, lane: Lane) -> bool:
        """Whether the lane is running, or is about to although its partition is draining."""
        if lane.running:
            return True
        if not lane.queue or lane.retry_at is not None or not may_finish_event(lane):
            return False
        own = self._dispatcher.tenant_queue_of(lane)
        if own is not None and own.wait is Wait.RATE:
            return False
        return all(each.state is BreakerState.CLOSED for each in self._dispatcher.breakers_of(lane))


def _clear_suspects(owner: PartitionState) -> None:
    owner.suspects_below = 0
