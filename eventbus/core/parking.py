"""Moves lanes to the database and back, keeping their order."""

from collections.abc import Sequence

from eventbus.core.commands import Command, DeleteRows, FinalFailure, LoadRows, Park
from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, LaneKey

_MAX_PAGE = 500
_MAX_LOADS = 64
"""Lanes are revived a few at a time, since a row's size is known only once it is loaded."""
_SWEEP_EVERY = 0.25


class Parking:
    """The database is the truth about a lane with rows, and sees commands in the order given.

    So such a lane runs nothing live until a load, asked for after its last park, finds no rows.
    """

    def __init__(
        self, limits: EngineLimits, dispatcher: Dispatcher, timers: Timers, commands: list[Command]
    ) -> None:
        self._limits = limits
        self._enqueue = dispatcher.enqueue
        self._withdraw = dispatcher.withdraw
        self._timers = timers
        self._commands = commands
        self._watched: set[PartitionState] = set()

    def move_on(self, lane: Lane) -> None:
        """For a lane that has just left its place."""
        if lane.queue:
            self._enqueue(lane)
        elif lane.behind is None:
            del lane.owner.lanes[lane.key]
        else:
            self._load(lane)

    def stick(self, lane: Lane) -> None:
        lane.stick(self._timers.now)
        if (owner := lane.owner) not in self._watched:
            self._watched.add(owner)
            self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))

    def park(
        self, owner: PartitionState, waiting: list[Delivery], verdict: FinalFailure | None = None
    ) -> None:
        """`waiting` are deliveries that have no rows yet."""
        owed = (
            waiting if verdict is None or verdict.delivery.stored else [verdict.delivery, *waiting]
        )
        if not (waiting or verdict):
            return
        for delivery in owed:
            delivery.stored = True
        owner.parks_under_way += 1
        offsets = [delivery.record.offset for delivery in owed]
        self._commands.append(Park(owner.partition, owner.epoch, waiting, verdict, offsets))

    def forget(self, owner: PartitionState, deliveries: Sequence[Delivery]) -> None:
        self._commands.append(DeleteRows(owner.partition, owner.epoch, deliveries))

    def bury(self, lane: Lane, verdict: FinalFailure) -> None:
        """Stores the lane's head as a dead letter."""
        del lane.queue[0]
        lane.failure = None
        if verdict.holds_lane:
            self._hold(lane, verdict)
            return
        # Loading waits for the row. Else a crash could have this run again after later events.
        self.park(lane.owner, [], verdict)
        lane.queue, lane.behind = [], lane.unstored()
        self.move_on(lane)

    def release(self, owner: PartitionState, key: LaneKey) -> None:
        """The lane has rows that may run now."""
        lane = owner.lanes.get(key)
        if lane is None:
            owner.parked.add(key)
            owner.released[key] = None
            self.revive(owner)
        else:
            self._expect_rows(lane)

    def revive(self, owner: PartitionState) -> None:
        """Starts on released lanes, as many as fit in memory.

        Not before the fetch has passed every row: records that come again are parked, which
        merges them with their rows, rather than run a second time out of order.
        """
        if owner.halted or owner.acks.next < owner.stored_below:
            return
        while (
            owner.released
            and len(owner.loading) < _MAX_LOADS
            and self._has_room(owner, len(owner.stuck))
        ):
            key, _ = owner.released.popitem()
            if key not in owner.foreign:
                owner.parked.remove(key)
                owner.lanes[key] = lane = Lane(key, owner, [])
                self._expect_rows(lane)
                self._load(lane)

    def loaded(self, owner: PartitionState, key: LaneKey, rows: Sequence[Delivery] | None) -> None:
        lane = owner.lanes[key]
        outdated = owner.loading.pop(key)
        if rows is None and not outdated:
            self._hold(lane)
            return
        if rows:
            for delivery in rows:
                delivery.stored = True
            lane.queue = list(rows)
            lane.weigh(rows[0].record.size)
        elif not outdated:
            lane.queue, lane.behind = lane.behind or [], None
            lane.weigh(None)
            lane.unstick()
        self.move_on(lane)
        self.revive(owner)

    def relieve(self, owner: PartitionState) -> None:
        """If stuck lanes are what fills the partition, moves them to the database."""
        backlog = [delivery for lane in owner.stuck.values() for delivery in lane.unstored()]
        sizes = {delivery.record.offset: delivery.record.size for delivery in backlog}
        if (
            2 * len(sizes) >= self._limits.max_pending
            or 2 * sum(sizes.values()) >= self._limits.max_pending_bytes
        ):
            self._spill(owner, list(owner.stuck.values()))

    def _sweep(self, owner: PartitionState) -> None:
        if owner.closed or not owner.stuck:
            self._watched.remove(owner)
            return
        self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))
        if owner.full:
            self.relieve(owner)
        now, overdue = self._timers.now, []
        # The lanes are in the order in which they got stuck.
        for lane in owner.stuck.values():
            if lane.stuck_since is None or now - lane.stuck_since < self._limits.max_pinned:
                break
            overdue.append(lane)
        for lane in overdue:
            lane.unstick()
            lane.stick(now)
        if overdue:
            self._spill(owner, overdue)

    def _spill(self, owner: PartitionState, lanes: Sequence[Lane]) -> None:
        """A lane keeps its head in memory, and so its attempts, while there is room for that."""
        waiting: list[Delivery] = []
        evicted: list[Lane] = []
        for lane in lanes:
            if not (unstored := lane.unstored()):
                continue
            if lane.key in owner.weights or self._has_room(owner, len(owner.weights)):
                del lane.queue[lane.running or 1 :]
                lane.behind = []
                lane.weigh(lane.queue[0].record.size if lane.queue else 0)
                self._expect_rows(lane)
            elif lane.running or not lane.queue:
                continue
            else:
                evicted.append(lane)
                self._leave_to_rows(lane)
                owner.released[lane.key] = None
            waiting += unstored
        self.park(owner, waiting)
        if evicted:
            self._withdraw(owner, evicted)

    def _has_room(self, owner: PartitionState, lanes: int) -> bool:
        limits = self._limits
        return lanes < limits.max_pending and owner.stored_bytes < limits.max_pending_bytes

    def _expect_rows(self, lane: Lane) -> None:
        if lane.behind is None:
            kept = lane.running or 1
            lane.queue, lane.behind = lane.queue[:kept], lane.queue[kept:]
        if lane.key in lane.owner.loading:
            lane.owner.loading[lane.key] = True
        self.stick(lane)

    def _hold(self, lane: Lane, verdict: FinalFailure | None = None) -> None:
        self.park(lane.owner, lane.unstored(), verdict)
        self._leave_to_rows(lane)
        self.revive(lane.owner)

    def _leave_to_rows(self, lane: Lane) -> None:
        lane.weigh(None)
        lane.unstick()
        del lane.owner.lanes[lane.key]
        lane.owner.parked.add(lane.key)

    def _load(self, lane: Lane) -> None:
        owner, limits = lane.owner, self._limits
        sharers = len(owner.stuck) + len(owner.released) or 1
        count = max(1, min(_MAX_PAGE, limits.max_pending // sharers))
        owner.loading[lane.key] = False
        self._commands.append(
            LoadRows(
                owner.partition, owner.epoch, lane.key, count, limits.max_pending_bytes // sharers
            )
        )
