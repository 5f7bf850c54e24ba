"""Moves lanes to the database and back, keeping their order.

To *park* deliveries is to write rows for them, after which their offsets can be committed. A lane
is parked when a dead letter *holds* it, or is *spilled* because its backlog is in others' way.
It is *released* once no dead letter holds it. Its rows are then loaded and run, a page at a time.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from eventbus.core.commands import Command, DeleteRows, FinalFailure, LoadRows, Park
from eventbus.core.dispatch import Dispatcher
from eventbus.core.evictions import lanes_to_evict
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Pause, Phase
from eventbus.core.rows import DelayedRelease, Usage
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, LaneKey, Tenant

_MAX_PAGE = 500
_PAGES_IN_MEMORY = 4
"""All pages together may have this many times `max_pending` rows."""
_LEAST_LOADS = 64
"""So many lanes may be loading at once, however large their rows."""
_ROWS_A_PARK = 1_000
"""A large spill is acked in parts, so that the fetch goes on while the rest is written."""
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
        self._add_to_queue = {name: queue.add for name, queue in dispatcher.queues.items()}
        self._timers = timers
        self._commands = commands
        self._swept: set[PartitionState] = set()

    def move_on(self, lane: Lane) -> None:
        """For a lane whose wait has ended: queues its next delivery, loads more, or deletes it."""
        if lane.queue:
            self._add_to_queue[lane.queue[0].handler](lane)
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
        owner.leave_backlog(unacked)
        owner.rows.largest = max([owner.rows.largest, *(each.record.size for each in unacked)])
        owner.rows.parks_under_way += 1
        offsets = [delivery.record.offset for delivery in unacked]
        self._commands.append(Park(owner.partition, owner.epoch, waiting, failed, offsets))

    def add_to_parked_lanes(self, owner: PartitionState, deliveries: list[Delivery]) -> None:
        """They become rows, unless that would take their backlog past the limit.

        Then their lanes come back into memory, where they fill the partition until it pauses.
        """
        rows, may_move = owner.rows, self.may_move_more(owner)
        to_park: list[Delivery] = []
        returning: dict[LaneKey, list[Delivery]] = {}
        for delivery in deliveries:
            key = delivery.lane
            # One that may have a row already is always parked, which merges the two.
            must_park = delivery.record.offset < rows.below or key in owner.running_elsewhere
            if may_move or must_park or not rows.is_backlog(key):
                to_park.append(delivery)
            else:
                returning.setdefault(key, []).append(delivery)
        rows.count_moved(
            each
            for each in to_park
            if each.record.offset >= rows.below and rows.is_backlog(each.lane)
        )
        self.park(owner, to_park)
        for key, waiting in returning.items():
            rows.released.discard(key)
            self._end_delay(owner, key)
            self._bring_back(owner, key, waiting[0].tenant).after_rows = waiting

    def may_move_more(self, owner: PartitionState) -> bool:
        moved, most = owner.rows.moved, self._limits.max_moved
        return moved.count < most.count and moved.size < most.size

    def drop(self, owner: PartitionState) -> None:
        """For an assignment that has ended."""
        for key in list(owner.rows.delayed):
            self._end_delay(owner, key)

    def delete_rows(self, owner: PartitionState, deliveries: Sequence[Delivery]) -> None:
        owner.rows.count_deleted(deliveries)
        self._commands.append(DeleteRows(owner.partition, owner.epoch, deliveries))

    def dead_letter(self, lane: Lane, failed: FinalFailure) -> None:
        """Stores one of the lane's deliveries as a dead letter: the first, unless debounced."""
        lane.queue.remove(failed.delivery)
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
        self._release_parked(owner, key, None)

    def reload(self, lane: Lane) -> None:
        """Drops the loaded rows that are not running, since an operator may have discarded one."""
        if lane.running:
            del lane.queue[lane.running :]
        elif lane.retry_at != math.inf:
            self._dispatcher.withdraw(lane.owner, [lane])
            for breaker in self._dispatcher.breakers_of(lane):
                breaker.forget(lane)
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
        most_loads = max(_LEAST_LOADS, self._limits.max_pending_bytes // rows.largest)
        while rows.released and len(rows.loading) < most_loads:
            lanes = len(owner.stuck)
            if not self._has_room(owner, lanes):
                return
            if (found := rows.released.take(partial(self._has_share, owner, lanes))) is None:
                return
            key, tenant = found
            if key not in owner.running_elsewhere:
                self._bring_back(owner, key, tenant)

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
            owner.rows.set_head(key, page[0].tenant, page[0].record.size)
        elif not outdated:
            lane.queue, lane.after_rows = lane.after_rows or [], None
            owner.rows.clear_head(key)
            lane.clear_stuck()
        self.move_on(lane)
        self.load_released(owner)

    def spill_if_full(self, owner: PartitionState, hot: Sequence[Lane] = ()) -> None:
        """For a full partition: spills its stuck and `hot` lanes, if they take up half its room."""
        lanes = [*owner.stuck.values(), *hot]
        if not self.may_move_more(owner):
            lanes = [lane for lane in lanes if lane.is_in_trouble]
        sizes = {each.record.offset: each.record.size for lane in lanes for each in lane.unstored()}
        if (
            2 * len(sizes) >= self._limits.max_pending
            or 2 * sum(sizes.values()) >= self._limits.max_pending_bytes
        ):
            self.spill(owner, lanes)

    def spill(self, owner: PartitionState, lanes: Sequence[Lane], *, evict: bool = False) -> None:
        """While there is room, a lane keeps a page in memory, and with it its attempts.

        With `evict` none does.
        """
        rows = owner.rows
        count, size = self._page_size(owner, sum(lane.stuck_since is None for lane in lanes))
        waiting: list[Delivery] = []
        evicted: list[Lane] = []
        for lane in lanes:
            if not ((unstored := lane.unstored()) or evict):
                continue
            tenant = (unstored or lane.queue)[0].tenant
            if not evict and self._may_stay(lane, tenant):
                del lane.queue[max(lane.running, _count_fitting(lane.queue[:count], size)) :]
                lane.after_rows = []
                rows.set_head(lane.key, tenant, lane.queue[0].record.size if lane.queue else 0)
                self._expect_rows(lane)
            elif lane.running or not lane.queue:
                continue
            else:
                evicted.append(lane)
                self._evict(lane, tenant)
            if not lane.is_in_trouble:
                rows.count_moved(unstored)
            waiting += unstored
            while len(waiting) > _ROWS_A_PARK:
                self.park(owner, waiting[:_ROWS_A_PARK])
                del waiting[:_ROWS_A_PARK]
        self.park(owner, waiting)
        if evicted:
            self._dispatcher.withdraw(owner, evicted)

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
            self.spill(owner, overdue)
        self.load_released(owner)
        if owner.rows.released and owner.may_begin:
            self._make_room(owner)

    def _make_room(self, owner: PartitionState) -> None:
        """For released lanes that have not found any."""
        lanes = list(lanes_to_evict(owner, self._limits, self._dispatcher))
        if not self.may_move_more(owner):
            lanes = [lane for lane in lanes if lane.is_in_trouble or not lane.unstored()]
        if lanes:
            self.spill(owner, lanes, evict=True)
            self.load_released(owner)

    def _evict(self, lane: Lane, tenant: Tenant) -> None:
        """A lane that waits for a time by choice is released only when that comes."""
        owner, key, failure = lane.owner, lane.key, lane.failure
        self._drop_from_memory(lane)
        if lane.retry_at is None or (failure and not failure.requested):
            owner.rows.release(key, tenant)
            return
        timer = self._timers.at(lane.retry_at, partial(self._release_parked, owner, key, tenant))
        deferred_by = lane.queue[0].handler if failure else None
        owner.rows.delayed[key] = DelayedRelease(timer, lane.retry_at, deferred_by)
        if deferred_by:
            owner.rows.deferred[deferred_by] += 1

    def _end_delay(self, owner: PartitionState, key: LaneKey) -> None:
        if delay := owner.rows.delayed.pop(key, None):
            self._timers.cancel(delay.timer)
            if delay.deferred_by:
                owner.rows.deferred[delay.deferred_by] -= 1

    def _release_parked(self, owner: PartitionState, key: LaneKey, tenant: Tenant) -> None:
        self._end_delay(owner, key)
        owner.rows.release(key, tenant)
        self.load_released(owner)

    def _bring_back(self, owner: PartitionState, key: LaneKey, tenant: Tenant) -> Lane:
        """Makes a parked lane a lane in memory again, and loads its first page."""
        owner.rows.parked.remove(key)
        owner.lanes[key] = lane = Lane(key, owner, [])
        owner.rows.set_head(key, tenant, 0)
        self._expect_rows(lane)
        self._load(lane)
        return lane

    def _may_stay(self, lane: Lane, tenant: Tenant) -> bool:
        """Whether a lane that is being spilled has a place in memory."""
        owner, in_memory = lane.owner, lane.owner.rows.in_memory.count
        return lane.key in owner.rows.heads or (
            self._has_room(owner, in_memory) and self._has_share(owner, in_memory, tenant)
        )

    def _has_room(self, owner: PartitionState, lanes: int) -> bool:
        limits = self._limits
        return lanes < limits.max_pending and owner.rows.in_memory.size < limits.max_pending_bytes

    def _has_share(self, owner: PartitionState, lanes: int, tenant: Tenant) -> bool:
        """A tenant gets less than the room that is left, so that there is some for the next."""
        if not self._dispatcher.has_tenants:
            return True
        rows, limits = owner.rows, self._limits
        own = rows.in_memory_by_tenant.get(tenant) or Usage()
        return (
            own.count < limits.max_pending - lanes
            and own.size < limits.max_pending_bytes - rows.in_memory.size
        )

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
        lane.owner.rows.clear_head(lane.key)
        lane.clear_stuck()
        del lane.owner.lanes[lane.key]
        lane.owner.rows.parked.add(lane.key)

    def _load(self, lane: Lane) -> None:
        owner = lane.owner
        owner.rows.loading.add(lane.key)
        owner.rows.outdated_pages.discard(lane.key)
        count, size = self._page_size(owner)
        self._commands.append(LoadRows(owner.partition, owner.epoch, lane.key, count, size))

    def _page_size(self, owner: PartitionState, more_lanes: int = 0) -> tuple[int, int]:
        """In rows and in bytes. The lanes that have rows share the room."""
        limits = self._limits
        sharers = len(owner.stuck) + len(owner.rows.released) + more_lanes
        sharers = max(1, min(sharers, limits.max_pending))
        count = min(_MAX_PAGE, limits.max_pending, _PAGES_IN_MEMORY * limits.max_pending // sharers)
        return count, limits.max_pending_bytes // sharers


def _count_fitting(deliveries: Sequence[Delivery], size: int) -> int:
    """How many of the first fit in that size. The first always does."""
    sizes = accumulate(each.record.size for each in deliveries)
    return max(1, sum(total <= size for total in sizes))
