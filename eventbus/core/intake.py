"""From the buffer into lanes, as far as there is room: back-pressure lives here."""

from collections.abc import Mapping, Sequence

from eventbus.core.acks import LogRewound
from eventbus.core.buffer import RecordBuffer
from eventbus.core.commands import Command, SetPaused
from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Route, RoutingDeferred
from eventbus.core.parking import Parking
from eventbus.core.records import Partition, Record
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery

_RECORDS_A_STEP = 2_000
_RESUME_BELOW = 0.75


class Intake:
    """A record is tracked before any of it runs, so the level never passes one that is fetched."""

    def __init__(
        self,
        route: Route,
        limits: EngineLimits,
        owned: Mapping[Partition, PartitionState],
        dispatcher: Dispatcher,
        parking: Parking,
        timers: Timers,
        commands: list[Command],
    ) -> None:
        self.buffer = RecordBuffer()
        self._route = route
        self._limits = limits
        self._owned = owned
        self._lines = dispatcher.lines
        self._parking = parking
        self._timers = timers
        self._commands = commands

    def receive(self, owner: PartitionState, records: Sequence[Record], end: int | None) -> None:
        self.buffer.put(owner.partition, records)
        owner.end = end
        self.review(owner)

    def admit(self) -> None:
        taken = self.buffer.take(_RECORDS_A_STEP, lambda each: self._owned[each].acks.room)
        for partition, records, _ in taken.slices:
            owner = self._owned[partition]
            self.buffer.put_back(partition, self._admit(owner, records))
            if owner.acks.room <= 0:
                owner.full = True
                self._parking.relieve(owner)
            self.review(owner)

    def eased(self, owner: PartitionState) -> None:
        """For a full partition, when some of its records have finished."""
        if not owner.acks if owner.rewound else owner.acks.load <= _RESUME_BELOW:
            owner.full = False
            self.review(owner)

    def review(self, owner: PartitionState) -> None:
        """Makes the buffer and the fetch agree with the partition's state."""
        partition, limits = owner.partition, self._limits
        waiting = self.buffer.waiting(partition)
        if owner.rewound:
            start = waiting[0].offset if waiting else owner.end
            owner.rewound = owner.full = start is None or not owner.acks.reset(start)
            # The rows are of the old log: the fetch will not come by them again.
            owner.stored_below = 0
        if owner.halted or owner.full or owner.unroutable or not owner.claimed:
            self.buffer.block(partition)
            paused = (
                owner.suspended
                or owner.full
                or (owner.paused and bool(waiting))
                or len(waiting) >= limits.max_pending
                or sum(record.size for record in waiting) >= limits.max_pending_bytes
            )
        else:
            self.buffer.unblock(partition)
            paused = len(waiting) >= (1 if owner.paused else limits.max_pending)
            if not waiting and owner.end is not None:
                try:
                    owner.acks.reach(owner.end)
                except LogRewound:
                    owner.rewound = True
                    self.review(owner)
                    return
            self._parking.revive(owner)
        if paused != owner.paused:
            owner.paused = paused
            self._commands.append(SetPaused(partition, owner.epoch, paused))

    def _admit(self, owner: PartitionState, records: list[Record]) -> list[Record]:
        """Returns the records that have to wait."""
        route, track, lines = self._route, owner.acks.track, self._lines
        lanes, parked = owner.lanes, owner.parked
        to_park: list[Delivery] = []
        rest = iter(records)
        try:
            for record in rest:
                deliveries = route(record)
                count = len(deliveries)
                spans_lanes = count > 1 and deliveries[-1].index != deliveries[0].index
                if not track(record, count, spans_lanes):
                    continue
                for delivery in deliveries:
                    key = delivery.lane
                    lane = lanes.get(key)
                    if lane is not None:
                        (lane.queue if lane.behind is None else lane.behind).append(delivery)
                    elif key in parked:
                        to_park.append(delivery)
                    else:
                        lanes[key] = lane = Lane(key, owner, [delivery])
                        lines[delivery.handler].ready.append(lane)
        except LogRewound:
            owner.rewound = True
        except RoutingDeferred as wait:
            owner.unroutable = True
            self._timers.after(wait.seconds, lambda: self._try_again(owner))
        else:
            return []
        finally:
            self._parking.park(owner, to_park)
        return [record, *rest]

    def _try_again(self, owner: PartitionState) -> None:
        owner.unroutable = False
        if not owner.closed:
            self.review(owner)
