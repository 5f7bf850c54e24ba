"""Finds what keeps a partition full while others could run, and has it spilled.

That is a hot aggregate, or a big tenant. An even backlog stays where it is: its partition pauses.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from eventbus.core.breaker import BreakerState
from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState, Pause, Phase
from eventbus.core.parking import Parking
from eventbus.core.queues import Wait
from eventbus.core.timers import Timers
from eventbus.core.work import WHOLE_PARTITION, Tenant

_CHECK_EVERY = 0.2
_QUICK = 2_500
"""Deliveries a second. A backlog that drains faster would only be slowed by the database."""

_BIG_TENANT = 0.3
"""Its share of the partition's waiting deliveries."""
_LONG_LANE = 1 / 32
_DOMINANT_LANE = 0.75
_LEAST_HOT_LENGTH = 8
_OTHERS_FINISHED = 0.1
"""The share of the newest records that is finished if only a few lanes are behind."""
_LEAST_OTHERS_FINISHED = 16

_MOST_PARKED_LANES = 20
"""In multiples of `max_pending`. Past it, no more backlogs move."""


@dataclass(eq=False)
class _Watch:
    """One partition's last sample. A pace is measured between two of them."""

    newest: deque[int]
    """The offsets of the last records admitted."""
    timer_is_set: bool = False
    sampled_at: float = 0.0
    next_offset: int = 0
    lanes: dict[Lane, int] = field(default_factory=dict)
    """The lanes that might be hot, and their lengths."""
    tenants: dict[Tenant, int] = field(default_factory=dict)
    """The tenants that might be moved, and how many of their deliveries had succeeded."""


class BacklogWatcher:
    """It samples a partition only while that is full, or has a tenant in the database."""

    def __init__(
        self, limits: EngineLimits, dispatcher: Dispatcher, parking: Parking, timers: Timers
    ) -> None:
        self._limits = limits
        self._dispatcher = dispatcher
        self._parking = parking
        self._timers = timers
        self._watches: dict[PartitionState, _Watch] = {}

    def admitted(self, owner: PartitionState, records: int) -> None:
        """The partition has just opened so many records."""
        watch = self._watches.get(owner)
        if owner.acks.load < 0.5:
            if watch is not None:
                watch.newest.clear()
            return
        if watch is None:
            watch = self._watches[owner] = _Watch(deque(maxlen=self._limits.max_pending // 4))
        watch.newest.extend(owner.acks.newest_offsets(records))
        if Pause.FULL in owner.pauses and not watch.timer_is_set:
            self._check(owner, watch)

    def drop(self, owner: PartitionState) -> None:
        self._watches.pop(owner, None)

    def _check(self, owner: PartitionState, watch: _Watch) -> None:
        watch.timer_is_set = False
        if owner.phase is Phase.CLOSED:
            return
        lanes, tenants = self._slow_lanes(watch), self._slow_tenants(watch)
        rows, is_crowded = owner.rows, owner.acks.load >= 0.7
        may_store = owner.may_begin and self._may_store_more(owner)
        rows.moved_tenants = {
            each
            for each in rows.moved_tenants
            if may_store and each in tenants and rows.released.has_any_of(each)
        }
        hot = self._hot_lanes(owner, watch) if is_crowded else []
        big = self._big_tenants(owner) if is_crowded else []
        if may_store and (moving := {each for each in big if each in tenants}):
            self._move_tenants(owner, moving)
        elif may_store and hot and not lanes.isdisjoint(hot):
            self._parking.spill_if_full(owner, hot)
        watch.sampled_at, watch.next_offset = self._timers.now, owner.acks.next
        watch.lanes = {lane: len(lane.queue) for lane in hot if lane.after_rows is None}
        watch.tenants = {each: self._succeeded(each) for each in (*big, *rows.moved_tenants)}
        if is_crowded or rows.moved_tenants:
            watch.timer_is_set = True
            self._timers.after(_CHECK_EVERY, partial(self._check, owner, watch))
        else:
            watch.lanes, watch.tenants = {}, {}

    def _may_store_more(self, owner: PartitionState) -> bool:
        most_lanes = _MOST_PARKED_LANES * self._limits.max_pending
        return self._parking.may_move_more(owner) and len(owner.rows.parked) < most_lanes

    # Aggregates

    def _hot_lanes(self, owner: PartitionState, watch: _Watch) -> list[Lane]:
        """The lanes that idle workers cannot help, unless all lanes are as far behind."""
        limited = filter(self._dispatcher.waits_for_own_rate, owner.waiting)
        pending = len(owner.acks)
        least = max(_LEAST_HOT_LENGTH, _LONG_LANE * pending)
        long = [
            lane
            for active in self._dispatcher.active_runs.values()
            if active.queue.slots.free
            for lane in active.lanes
            if lane.owner is owner and isinstance(lane.key, str) and len(lane.queue) >= least
        ]
        if long and not self._others_finish(owner, watch):
            long = [lane for lane in long if lane.count_records() >= _DOMINANT_LANE * pending]
        return [lane for lane in (*long, *limited) if lane.stuck_since is None]

    def _others_finish(self, owner: PartitionState, watch: _Watch) -> bool:
        """In an even backlog the newest records all wait, each at the end of a long lane."""
        newest = list(watch.newest)[-max(1, len(owner.acks) // 3) :]
        finished = sum(not owner.acks.is_open(offset) for offset in newest)
        return finished >= max(_LEAST_OTHERS_FINISHED, _OTHERS_FINISHED * len(newest))

    def _slow_lanes(self, watch: _Watch) -> set[Lane]:
        """Those of the last sample that have not finished what they had then, unless together
        they are quick.
        """
        left = {
            lane: sum(each.record.offset < watch.next_offset for each in lane.queue)
            for lane in watch.lanes
        }
        if self._is_quick(sum(watch.lanes.values()) - sum(left.values()), watch):
            return set()
        return {lane for lane, count in left.items() if count}

    # Tenants

    def _big_tenants(self, owner: PartitionState) -> list[Tenant]:
        """Those with a large share, and those that cannot use workers if they hold half."""
        queues = self._dispatcher.queues.values()
        if not owner.backlog or any(q.breaker.state is not BreakerState.CLOSED for q in queues):
            return []
        if WHOLE_PARTITION in owner.lanes:
            # No other tenant's event could overtake what was moved.
            return []
        total = max(sum(owner.backlog.values()), len(owner.acks))
        big = [tenant for tenant, count in owner.backlog.items() if count >= _BIG_TENANT * total]
        blocked = dict.fromkeys(
            tenant
            for queue in queues
            for tenant, own in queue.by_tenant.items()
            if own.wait in (Wait.RATE, Wait.OUTAGE) and tenant in owner.backlog
        )
        if 2 * sum(owner.backlog[tenant] for tenant in blocked) >= total:
            return [*dict.fromkeys([*big, *blocked])]
        return big

    def _slow_tenants(self, watch: _Watch) -> set[Tenant]:
        """Those of the last sample, unless together they are quick."""
        done = sum(self._succeeded(tenant) - before for tenant, before in watch.tenants.items())
        return set() if self._is_quick(done, watch) else set(watch.tenants)

    def _succeeded(self, tenant: Tenant) -> int:
        queues = (queue.by_tenant.get(tenant) for queue in self._dispatcher.queues.values())
        return sum(own.succeeded for own in queues if own)

    def _move_tenants(self, owner: PartitionState, tenants: set[Tenant]) -> None:
        owner.rows.moved_tenants |= tenants
        lanes = [
            lane
            for lane in owner.lanes.values()
            # A lane that has stopped its consumer keeps its event in the log.
            if lane.retry_at != math.inf and any(d.tenant in tenants for d in lane.unstored())
        ]
        self._parking.spill(owner, lanes)

    def _is_quick(self, finished: int, watch: _Watch) -> bool:
        return finished >= _QUICK * (self._timers.now - watch.sampled_at)
