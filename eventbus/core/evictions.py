"""Chooses the lanes that give up their places in memory to lanes that wait in the database.

Only so many stuck lanes fit in memory. A failing one leaves when its attempts run out, but one that
is deferred, or waits for a rate or for its tenant's breaker, may stay for any length of time.
"""

from collections import defaultdict
from collections.abc import Iterator

from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import EngineLimits, Lane, PartitionState
from eventbus.core.queues import Wait
from eventbus.core.rows import Usage
from eventbus.core.work import WHOLE_DEFERRALS, Tenant

_NEARLY_FULL = 7 / 8


def lanes_to_evict(
    owner: PartitionState, limits: EngineLimits, dispatcher: Dispatcher
) -> Iterator[Lane]:
    """Of each tenant, those that have been stuck for the shortest time. None is running."""
    rows = owner.rows
    is_nearly_full = (
        len(owner.stuck) >= _NEARLY_FULL * limits.max_pending
        or rows.in_memory.size >= _NEARLY_FULL * limits.max_pending_bytes
    )
    delayed: dict[Tenant, list[Lane]] = defaultdict(list)
    blocked: dict[Tenant, list[Lane]] = defaultdict(list)
    for lane in owner.stuck.values():
        if lane.retry_at is not None:
            if _waits_by_choice(lane, dispatcher):
                delayed[lane.queue[0].tenant].append(lane)
        elif is_nearly_full and _waits_for_its_tenant(lane, dispatcher):
            blocked[lane.queue[0].tenant].append(lane)
    for tenant, lanes in delayed.items():
        own = rows.in_memory_by_tenant.get(tenant) or Usage()
        if 2 * len(lanes) >= own.count and (is_nearly_full or rows.released.has_any_of(tenant)):
            yield from lanes[len(lanes) // 2 :]
    yield from _beyond_shares(owner, limits, blocked)


def _waits_by_choice(lane: Lane, dispatcher: Dispatcher) -> bool:
    """For a lane on a timer. A batch stays until it is split, which its rows would not record."""
    if lane.failure is None:
        return lane in lane.owner.waiting
    batch = dispatcher.queue_of(lane).policy.batch
    is_alone = not batch or lane.queue[0].deferrals > WHOLE_DEFERRALS + batch.bit_length()
    return lane.failure.requested and is_alone


def _waits_for_its_tenant(lane: Lane, dispatcher: Dispatcher) -> bool:
    if lane.running or not lane.queue or lane.key not in lane.owner.rows.heads:
        return False
    own = dispatcher.tenant_queue_of(lane)
    wait = own.wait if own else None
    # A lane that has failed keeps its attempts, except in an outage, which uses none.
    return wait is Wait.OUTAGE or (wait is Wait.RATE and lane.failure is None)


def _beyond_shares(
    owner: PartitionState, limits: EngineLimits, blocked: dict[Tenant, list[Lane]]
) -> Iterator[Lane]:
    """A tenant that came early has more than the room that is left now. It gives some back."""
    rows = owner.rows
    free_lanes = limits.max_pending - len(owner.stuck)
    free_bytes = limits.max_pending_bytes - rows.in_memory.size
    for tenant, lanes in sorted(blocked.items(), key=lambda each: -len(each[1])):
        own = rows.in_memory_by_tenant.get(tenant) or Usage()
        own_lanes, own_bytes = own.count, own.size
        for lane in reversed(lanes):
            size = rows.heads[lane.key][1]
            own_lanes, own_bytes = own_lanes - 1, own_bytes - size
            if own_lanes <= free_lanes and own_bytes <= free_bytes:
                break
            free_lanes, free_bytes = free_lanes + 1, free_bytes + size
            yield lane
