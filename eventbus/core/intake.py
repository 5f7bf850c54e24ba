"""Takes fetched records from the buffer into lanes, and pauses the fetch when there is no room."""

from collections.abc import Mapping, Sequence

from eventbus.core.acks import LogRewound
from eventbus.core.backlogs import BacklogWatcher
from eventbus.core.buffer import RecordBuffer
from eventbus.core.commands import Command, SetPaused
from eventbus.core.dispatch import ActiveRun, Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Pause, Phase
from eventbus.core.parking import Parking
from eventbus.core.records import Partition, Record
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, Route, RoutingDeferred

_RECORDS_A_STEP = 500
_RESUME_BELOW = 0.75


class Intake:
    """A record is tracked before any of it runs, so no commit passes one that is unfinished."""

    def __init__(
        self,
        route: Route,
        limits: EngineLimits,
        partitions: Mapping[Partition, PartitionState],
        dispatcher: Dispatcher,
        parking: Parking,
        watcher: BacklogWatcher,
        timers: Timers,
        commands: list[Command],
    ) -> None:
        self.buffer = RecordBuffer()
        self._route = route
        self._limits = limits
        self._partitions = partitions
        self._dispatcher = dispatcher
        self._queues = dispatcher.queues
        self._add_to_queue = {name: queue.add for name, queue in dispatcher.queues.items()}
        self._notes_arrivals = dispatcher.has_tenants or any(
            queue.policy.wait or queue.policy.debounce for queue in dispatcher.queues.values()
        )
        self._watcher = watcher
        self._parking = parking
        self._timers = timers
        self._commands = commands

    def receive(self, owner: PartitionState, records: Sequence[Record], end: int | None) -> None:
        self.buffer.put(owner.partition, records)
        owner.log_end = end
        self.update_flow(owner)

    def admit(self) -> None:
        """Moves some of the buffered records into lanes."""
        taken = self.buffer.take(_RECORDS_A_STEP, lambda each: self._partitions[each].acks.room)
        for partition, records, _ in taken.slices:
            owner = self._partitions[partition]
            before = len(owner.acks)
            self.buffer.put_back(partition, self._admit(owner, records))
            self._pause_if_full(owner, len(owner.acks) - before)
            self.update_flow(owner)

    def admit_running(self, owner: PartitionState, active: ActiveRun) -> None:
        """Tracks a split stretch's running deliveries, whose aggregates have no lanes yet."""
        for delivery in active.run.deliveries:
            owner.acks.track(delivery.record)
            if (lane := owner.lanes.get(delivery.lane)) is None:
                lane = owner.lanes[delivery.lane] = Lane(delivery.lane, owner, [])
                active.lanes.append(lane)
            lane.queue.append(delivery)
            lane.running += 1
        self._pause_if_full(owner, len(active.run.deliveries))

    def resume_if_room(self, owner: PartitionState) -> None:
        """Call it when some of a paused partition's records have finished."""
        if Pause.FULL not in owner.pauses or owner.phase is Phase.CLOSED:
            return
        if Pause.LOG_REWOUND in owner.pauses:
            has_room = not owner.acks.has_unfinished
        else:
            has_room = owner.acks.load <= _RESUME_BELOW
        if has_room:
            owner.pauses.remove(Pause.FULL)
            self.update_flow(owner)

    def update_flow(self, owner: PartitionState) -> None:
        """Makes the buffer and the fetch agree with the partition's phase and pauses."""
        partition, limits, pauses = owner.partition, self._limits, owner.pauses
        waiting = self.buffer.waiting(partition)
        if Pause.LOG_REWOUND in pauses:
            start = waiting[0].offset if waiting else owner.log_end
            must_wait = start is None or not owner.acks.reset(start)
            owner.set_pause(Pause.LOG_REWOUND, must_wait)
            owner.set_pause(Pause.FULL, must_wait)
            # The rows are of the old log: the fetch will not come by them again.
            owner.rows.below = 0
        if pauses or owner.phase is not Phase.ACTIVE:
            self.buffer.block(partition)
            # A short wait is buffered, since a pause throws away what the client has prefetched.
            pause_fetch = (
                Pause.OPERATOR in pauses
                or Pause.FULL in pauses
                or (owner.is_fetch_paused and bool(waiting))
                or len(waiting) >= limits.max_pending
                or sum(record.size for record in waiting) >= limits.max_pending_bytes
            )
        else:
            self.buffer.unblock(partition)
            pause_fetch = len(waiting) >= (1 if owner.is_fetch_paused else limits.max_pending)
            if not (waiting or owner.stretch) and owner.log_end is not None:
                try:
                    owner.acks.reach(owner.log_end)
                except LogRewound:
                    pauses.add(Pause.LOG_REWOUND)
                    self.update_flow(owner)
                    return
            self._parking.load_released(owner)
        if pause_fetch != owner.is_fetch_paused:
            owner.is_fetch_paused = pause_fetch
            self._commands.append(SetPaused(partition, owner.epoch, pause_fetch))

    def _pause_if_full(self, owner: PartitionState, admitted: int) -> None:
        if owner.acks.room <= 0:
            owner.pauses.add(Pause.FULL)
            self._dispatcher.stop_waiting_for_events(owner)
            self._parking.spill_if_full(owner)
        self._watcher.admitted(owner, admitted)

    def _admit(self, owner: PartitionState, records: list[Record]) -> list[Record]:
        """Routes each record, and adds its deliveries to lanes. Returns those that have to wait."""
        route, track, add_to_queue = self._route, owner.acks.track, self._add_to_queue
        lanes, parked, notes_arrivals = owner.lanes, owner.rows.parked, self._notes_arrivals
        to_park: list[Delivery] = []
        rest = iter(records)
        try:
            for record in rest:
                deliveries = route(record)
                count = len(deliveries)
                spans_lanes = count > 1 and deliveries[-1].index != deliveries[0].index
                if not track(record, count, spans_lanes):
                    continue
                if notes_arrivals:
                    self._note_arrival(owner, deliveries)
                for delivery in deliveries:
                    key = delivery.lane
                    lane = lanes.get(key)
                    if lane is None:
                        if key in parked:
                            to_park.append(delivery)
                        else:
                            lanes[key] = lane = Lane(key, owner, [delivery])
                            add_to_queue[delivery.handler](lane)
                    elif lane.after_rows is None:
                        lane.queue.append(delivery)
                    else:
                        lane.after_rows.append(delivery)
        except LogRewound:
            owner.pauses.add(Pause.LOG_REWOUND)
        except RoutingDeferred as wait:
            owner.pauses.add(Pause.ROUTING_DEFERRED)
            self._timers.after(wait.seconds, lambda: self._route_again(owner))
        else:
            return []
        finally:
            if to_park:
                self._parking.add_to_parked_lanes(owner, to_park)
        return [record, *rest]

    def _note_arrival(self, owner: PartitionState, deliveries: Sequence[Delivery]) -> None:
        """For tenants, `wait` and `debounce`. It comes just before they are added to lanes."""
        for delivery in deliveries:
            delivery.arrived_at = self._timers.now
            tenant, key, queue = delivery.tenant, delivery.lane, self._queues[delivery.handler]
            if queue.filling and (own := queue.by_tenant.get(tenant)) in queue.filling:
                queue.add_to_batch(own, 1)
            if self._dispatcher.has_tenants:
                owner.backlog[tenant] = owner.backlog.get(tenant, 0) + 1
                rows = owner.rows
                if tenant in rows.moved_tenants and not (key in owner.lanes or key in rows.parked):
                    rows.release(key, tenant)

    def _route_again(self, owner: PartitionState) -> None:
        owner.pauses.discard(Pause.ROUTING_DEFERRED)
        if owner.phase is not Phase.CLOSED:
            self.update_flow(owner)
