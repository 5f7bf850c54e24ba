"""One subscriber's state machine: time and inputs go in, commands come out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from random import Random

from eventbus.core.acks import AckCounters, AckManager
from eventbus.core.commands import CancelRun, Command, LoadRows, Park, ReportProof
from eventbus.core.dispatch import Dispatcher, PoolSize, finishes_an_event
from eventbus.core.intake import Intake
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, RecoveredState, Route
from eventbus.core.outcomes import OutcomeHandler
from eventbus.core.parking import Parking
from eventbus.core.records import Checkpoint, Partition, Record
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, HandlerPolicy, LaneKey, Outcome, Progress, Run

_FIRST_PROOF_WITHIN = 5.0


class Engine:
    """Call `tick`, then give it any inputs, then do what `step` returns.

    An input that names an epoch is dropped if that assignment has ended.
    """

    def __init__(
        self,
        policy: Iterable[HandlerPolicy],
        pools: Mapping[str, PoolSize],
        route: Route,
        limits: EngineLimits,
        random: Random,
        *,
        acks_each: bool = False,
    ) -> None:
        self.owned: dict[Partition, PartitionState] = {}
        self.ack_counters = AckCounters()
        self._limits = limits
        self._acks_each = acks_each
        self._latest: PartitionState | None = None
        self._review_proofs_at = math.inf
        self._commands: list[Command] = []
        self._timers = Timers()
        shared = self._timers, self._commands
        self.dispatcher = Dispatcher(policy, pools, *shared, random)
        self._parking = Parking(limits, self.dispatcher, *shared)
        self._intake = Intake(route, limits, self.owned, self.dispatcher, self._parking, *shared)
        self.settler = OutcomeHandler(self.dispatcher, self._parking, self._intake, *shared, random)

    def tick(self, now: float) -> None:
        self._timers.now = now

    def step(self) -> list[Command]:
        self._timers.fire()
        if self._timers.now >= self._review_proofs_at:
            self._review_proofs()
        if self._intake.buffer:
            self._intake.admit()
        self.dispatcher.dispatch()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    @property
    def deadline(self) -> float | None:
        """When `step` has more to do without any input."""
        if self._intake.buffer:
            return self._timers.now
        timer = self._timers.deadline
        soonest = min(self._review_proofs_at, math.inf if timer is None else timer)
        return None if soonest == math.inf else soonest

    # From the broker

    def assign(self, partition: Partition, epoch: int, offset: int, metadata: str = "") -> None:
        """Records are buffered from now on, and handled after `confirm` and `inherit`."""
        acks = AckManager(
            offset,
            metadata,
            max_records=self._limits.max_pending,
            max_bytes=self._limits.max_pending_bytes,
            journal=self._acks_each,
            counters=self.ack_counters,
        )
        self.owned[partition] = owner = PartitionState(partition, epoch, acks)
        self._intake.review(owner)
        self._timers.after(_FIRST_PROOF_WITHIN, lambda: self._report_lapse(owner))

    def confirm(self, proofs: Mapping[Partition, float]) -> None:
        """Until these times, the broker will give the partitions to no other member.

        An event begins only before its partition's time, so a member that is frozen or cut off
        stops by itself, without being told to.
        """
        for partition, until in proofs.items():
            if (owner := self.owned.get(partition)) is None or until <= self._timers.now:
                continue
            had_proof, owner.owned_until = owner.owned_until is not None, until
            if owner.lapsed:
                owner.lapsed = False
                self._commands.append(ReportProof(partition, owner.epoch, lapsed=False))
            if not had_proof:
                self._review(owner)
        self._review_proofs()

    def fetched(self, partition: Partition, records: Sequence[Record], end: int | None) -> None:
        if owner := self.owned.get(partition):
            self._latest = owner
            self._intake.receive(owner, records, end)

    def checkpoint(self, partition: Partition, metadata_limit: int) -> Checkpoint:
        return self.owned[partition].acks.checkpoint(metadata_limit)

    def drain(self, partition: Partition) -> None:
        """Begins no more of the partition's events. Those already begun get all their handlers."""
        owner = self.owned[partition]
        if not owner.draining:
            owner.draining = True
            self._review(owner)

    def is_drained(self, partition: Partition) -> bool:
        owner = self.owned[partition]
        return not owner.parks_under_way and not any(
            lane.running or self._is_about_to_run(lane) for lane in owner.lanes.values()
        )

    def revoke(self, partition: Partition) -> dict[LaneKey, Run]:
        """Ends the assignment. Returns the lanes whose runs are still open."""
        self.drain(partition)
        running = self.running_lanes(partition)
        owner = self.owned.pop(partition)
        owner.closed = True
        self.dispatcher.forbid(owner)
        self._intake.buffer.drop(partition)
        return running

    def running_lanes(self, partition: Partition) -> dict[LaneKey, Run]:
        owner = self.owned[partition]
        return {
            lane.key: flight.run
            for flight in self.dispatcher.flights.values()
            for lane in flight.lanes
            if lane.owner is owner
        }

    # From executors

    def outcome(self, outcome: Outcome) -> None:
        self.settler.outcome(outcome)

    def progress(self, progress: Progress) -> None:
        self.settler.progress(progress)

    # From the database

    def inherit(self, partition: Partition, epoch: int, left: RecoveredState) -> None:
        if not (owner := self._owner(partition, epoch)):
            return
        owner.claimed = True
        owner.parked.update(left.held, left.released)
        owner.released = dict.fromkeys(left.released)
        owner.stored_below = left.stored_below
        owner.foreign.update(left.busy)
        for key in left.busy:
            if key not in owner.parked:
                owner.lanes[key] = lane = Lane(key, owner, [])
                self._parking.stick(lane)
        if left.suspects_below:
            owner.suspects_below = left.suspects_below
            self._timers.after(self._limits.probation, lambda: setattr(owner, "suspects_below", 0))
        self._intake.review(owner)

    def freed(self, partition: Partition, epoch: int, key: LaneKey) -> None:
        """The earlier owner's code in this lane has ended."""
        if not (owner := self._owner(partition, epoch)) or key not in owner.foreign:
            return
        owner.foreign.remove(key)
        if (lane := owner.lanes.get(key)) is None:
            self._parking.release(owner, key)
            return
        if lane.behind is None:
            lane.unstick()
            self._parking.revive(owner)
        self._parking.move_on(lane)

    def parked(self, command: Park) -> None:
        if owner := self._owner(command.partition, command.epoch):
            owner.parks_under_way -= 1
            for offset in command.offsets:
                owner.acks.nack(offset)
            if owner.full:
                self._intake.eased(owner)

    def loaded(self, command: LoadRows, rows: Sequence[Delivery] | None) -> None:
        """`rows` is None if a dead letter holds the lane."""
        if owner := self._owner(command.partition, command.epoch):
            self._parking.loaded(owner, command.lane, rows)

    def released(self, partition: Partition, epoch: int, key: LaneKey) -> None:
        """An operator has replayed or discarded a dead letter of this lane."""
        if owner := self._owner(partition, epoch):
            self._parking.release(owner, key)

    # From operators

    def suspend(self, partition: Partition, suspended: bool) -> None:
        owner = self.owned[partition]
        if owner.suspended != suspended:
            owner.suspended = suspended
            self._review(owner)

    # Questions

    @property
    def is_idle(self) -> bool:
        """Nothing that it has been given is left to do; held lanes do not count."""
        return all(
            owner.claimed
            and not (owner.lanes or owner.released or owner.foreign or owner.acks)
            and not (owner.parks_under_way or self._intake.buffer.waiting(owner.partition))
            for owner in self.owned.values()
        )

    @property
    def is_saturated(self) -> bool:
        """More records would only wait, and soon cost a pause and a refetch."""
        owner = self._latest
        return bool(self._intake.buffer) or (
            owner is not None
            and not (owner.paused or owner.closed)
            and (not owner.claimed or (owner.acks.load >= 0.5 and self._workers_are_busy))
        )

    @property
    def _workers_are_busy(self) -> bool:
        return any(not pool.free for pool in self.dispatcher.pools.values())

    def _owner(self, partition: Partition, epoch: int) -> PartitionState | None:
        owner = self.owned.get(partition)
        return owner if owner is not None and owner.epoch == epoch else None

    def _review_proofs(self) -> None:
        """Halts the partitions whose proofs have run out, and notes when the next one will."""
        soonest = math.inf
        for owner in self.owned.values():
            if owner.owned_until is None:
                continue
            if owner.owned_until > self._timers.now:
                soonest = min(soonest, owner.owned_until)
                continue
            owner.owned_until = None
            self.dispatcher.forbid(owner)
            self._review(owner)
            self._report_lapse(owner)
        self._review_proofs_at = soonest
        self.dispatcher.allow_until(soonest)

    def _report_lapse(self, owner: PartitionState) -> None:
        if owner.owned_until is None and not (owner.lapsed or owner.closed):
            owner.lapsed = True
            self._commands.append(ReportProof(owner.partition, owner.epoch, lapsed=True))

    def _review(self, owner: PartitionState) -> None:
        owner.halted = owner.suspended or owner.draining or owner.owned_until is None
        if owner.halted:
            self._commands += [
                CancelRun(flight.run) for flight in self.dispatcher.flights_of(owner)
            ]
        # Those that still may not run are shelved again when their turn comes.
        for lane in owner.shelved:
            self.dispatcher.enqueue(lane)
        owner.shelved.clear()
        self._intake.review(owner)

    def _is_about_to_run(self, lane: Lane) -> bool:
        return (
            bool(lane.queue)
            and lane.owner.owned_until is not None
            and finishes_an_event(lane.queue[0])
            and lane.alarm is None
            and not self.dispatcher.lines[lane.queue[0].handler].outage.open
        )
