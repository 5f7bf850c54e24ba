"""Moves lanes to the database and back, keeping their order.

To *park* deliveries is to write rows for them, after which their offsets can be committed. A lane
is parked when a dead letter *holds* it, or when it is stuck for long and is *spilled*. It is
*released* once no dead letter holds it, and its rows are then loaded and run, a page at a time.
"""

import math
from collections.abc import Sequence

from eventbus.core.commands import Command, DeleteRows, FinalFailure, LoadRows, Park
from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Pause, Phase
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, LaneKey

_MAX_PAGE = 500
_MAX_LOADS = 64
"""Lanes are loaded a few at a time, since a row's size is known only once it is loaded."""
_SWEEP_EVERY = 0.25


class Parking:
    """A lane with rows finishes what it has begun, and then runs only rows until none is left.

    The database carries out commands in order, so a load sees every park that came before it.
    """

    def __init__(
        self, limits: EngineLimits, dispatcher: Dispatcher, timers: Timers, commands: list[Command]
    ) -> None:
        self._limits = limits
        self._dispatcher = dispatcher
        self._queues = dispatcher.queues
        self._timers = timers
        self._commands = commands
        self._swept: set[PartitionState] = set()

    def move_on(self, lane: Lane) -> None:
        """For a lane whose wait has ended: queues its next delivery, loads more, or deletes it."""
        if lane.queue:
            self._queues[lane.queue[0].handler].ready.append(lane)
        elif lane.after_rows is None:
            del lane.owner.lanes[lane.key]
        else:
            self._load(lane)

    def mark_stuck(self, lane: Lane) -> None:
        """Also sees to it that the lane is spilled if it stays stuck."""
        lane.mark_stuck(self._timers.now)
        if (owner := lane.owner) not in self._swept:
            self._swept.add(owner)
            self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))

    def park(
        self, owner: PartitionState, waiting: list[Delivery], failed: FinalFailure | None = None
    ) -> None:
        """`waiting` are deliveries that have no rows yet."""
        if not (waiting or failed):
            return
        unacked = waiting
        if failed is not None and not failed.delivery.stored:
            unacked = [failed.delivery, *waiting]
        for delivery in unacked:
            delivery.stored = True
        owner.rows.parks_under_way += 1
        offsets = [delivery.record.offset for delivery in unacked]
        self._commands.append(Park(owner.partition, owner.epoch, waiting, failed, offsets))

    def delete_rows(self, owner: PartitionState, deliveries: Sequence[Delivery]) -> None:
        self._commands.append(DeleteRows(owner.partition, owner.epoch, deliveries))

    def dead_letter(self, lane: Lane, failed: FinalFailure) -> None:
        """Stores the lane's first delivery as a dead letter."""
        del lane.queue[0]
        lane.failure = None
        if failed.holds_lane:
            self._hold(lane, failed)
            return
        # The lane goes on through a load, which waits for the row. Otherwise a crash could make
        # the skipped event run again after later ones.
        self.park(lane.owner, [], failed)
        lane.queue, lane.after_rows = [], lane.unstored()
        self.move_on(lane)

    def release(self, owner: PartitionState, key: LaneKey) -> None:
        """The lane has rows that may run now."""
        if (lane := owner.lanes.get(key)) is not None:
            self._expect_rows(lane)
            owner.rows.outdated_pages.add(key)
            if lane.queue and lane.queue[0].stored:
                self.reload(lane)
            return
        owner.rows.parked.add(key)
        owner.rows.released[key] = None
        self.load_released(owner)

    def reload(self, lane: Lane) -> None:
        """Drops the loaded rows that are not running, since an operator may have discarded one."""
        if lane.running:
            del lane.queue[lane.running :]
        elif lane.retry_at != math.inf:
            self._dispatcher.withdraw(lane.owner, [lane])
            self._dispatcher.queue_of(lane).breaker.forget(lane)
            lane.queue, lane.failure = [], None
            if lane.key not in lane.owner.running_elsewhere:
                self._load(lane)

    def load_released(self, owner: PartitionState) -> None:
        """Brings released lanes back into memory, as many as fit.

        It waits until the fetch has passed every row. A record that comes again is therefore
        parked, which merges it with its row, and does not run a second time out of order.
        """
        rows = owner.rows
        if not owner.may_begin or owner.acks.next < rows.below:
            return
        while (
            rows.released
            and len(rows.loading) < _MAX_LOADS
            and self._has_room(owner, len(owner.stuck))
        ):
            key, _ = rows.released.popitem()
            if key not in owner.running_elsewhere:
                rows.parked.remove(key)
                owner.lanes[key] = lane = Lane(key, owner, [])
                self._expect_rows(lane)
                self._load(lane)

    def loaded(self, owner: PartitionState, key: LaneKey, page: Sequence[Delivery] | None) -> None:
        """`page` is None if a dead letter holds the lane."""
        lane, outdated = owner.lanes[key], key in owner.rows.outdated_loads
        owner.rows.loading.remove(key)
        owner.rows.outdated_loads.discard(key)
        if page is None and not outdated:
            self._hold(lane)
            return
        if page and key not in owner.rows.outdated_pages:
            for delivery in page:
                delivery.stored = True
            lane.queue = list(page)
            owner.rows.set_head_size(key, page[0].record.size)
        elif not outdated:
            lane.queue, lane.after_rows = lane.after_rows or [], None
            owner.rows.set_head_size(key, None)
            lane.clear_stuck()
        self.move_on(lane)
        self.load_released(owner)

    def spill_if_full(self, owner: PartitionState) -> None:
        """For a full partition: spills its stuck lanes, if they take up half of its room."""
        backlog = [delivery for lane in owner.stuck.values() for delivery in lane.unstored()]
        sizes = {delivery.record.offset: delivery.record.size for delivery in backlog}
        if (
            2 * len(sizes) >= self._limits.max_pending
            or 2 * sum(sizes.values()) >= self._limits.max_pending_bytes
        ):
            self._spill(owner, list(owner.stuck.values()))

    def _sweep(self, owner: PartitionState) -> None:
        if owner.phase is Phase.CLOSED or not owner.stuck:
            self._swept.remove(owner)
            return
        self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))
        if Pause.FULL in owner.pauses:
            self.spill_if_full(owner)
        now, overdue = self._timers.now, []
        # The lanes are in the order in which they got stuck.
        for lane in owner.stuck.values():
            if lane.stuck_since is None or now - lane.stuck_since < self._limits.max_stuck_seconds:
                break
            overdue.append(lane)
        for lane in overdue:
            lane.clear_stuck()
            lane.mark_stuck(now)
        if overdue:
            self._spill(owner, overdue)

    def _spill(self, owner: PartitionState, lanes: Sequence[Lane]) -> None:
        """A lane keeps its first delivery in memory, and so its attempts, while there is room."""
        rows = owner.rows
        waiting: list[Delivery] = []
        evicted: list[Lane] = []
        for lane in lanes:
            if not (unstored := lane.unstored()):
                continue
            if lane.key in rows.head_sizes or self._has_room(owner, len(rows.head_sizes)):
                del lane.queue[lane.running or 1 :]
                lane.after_rows = []
                rows.set_head_size(lane.key, lane.queue[0].record.size if lane.queue else 0)
                self._expect_rows(lane)
            elif lane.running or not lane.queue:
                continue
            else:
                evicted.append(lane)
                self._drop_from_memory(lane)
                rows.released[lane.key] = None
            waiting += unstored
        self.park(owner, waiting)
        if evicted:
            self._dispatcher.withdraw(owner, evicted)

    def _has_room(self, owner: PartitionState, lanes: int) -> bool:
        limits = self._limits
        return lanes < limits.max_pending and owner.rows.head_bytes < limits.max_pending_bytes

    def _expect_rows(self, lane: Lane) -> None:
        """Puts what the lane has not started behind its rows."""
        if lane.after_rows is None:
            kept = lane.running or 1
            lane.queue, lane.after_rows = lane.queue[:kept], lane.queue[kept:]
        if lane.key in lane.owner.rows.loading:
            lane.owner.rows.outdated_loads.add(lane.key)
        self.mark_stuck(lane)

    def _hold(self, lane: Lane, failed: FinalFailure | None = None) -> None:
        self.park(lane.owner, lane.unstored(), failed)
        self._drop_from_memory(lane)
        self.load_released(lane.owner)

    def _drop_from_memory(self, lane: Lane) -> None:
        lane.owner.rows.set_head_size(lane.key, None)
        lane.clear_stuck()
        del lane.owner.lanes[lane.key]
        lane.owner.rows.parked.add(lane.key)

    def _load(self, lane: Lane) -> None:
        owner, limits = lane.owner, self._limits
        sharers = len(owner.stuck) + len(owner.rows.released) or 1
        count = max(1, min(_MAX_PAGE, limits.max_pending // sharers))
        size = limits.max_pending_bytes // sharers
        owner.rows.loading.add(lane.key)
        owner.rows.outdated_pages.discard(lane.key)
        self._commands.append(LoadRows(owner.partition, owner.epoch, lane.key, count, size))
