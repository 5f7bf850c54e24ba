"""A copy of the engine's state, for reports, metrics and probes.

Its cost grows with partitions, handlers, active runs, stuck lanes and tenants, but not
with waiting events.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice

from eventbus.core.acks import AckCounters
from eventbus.core.breaker import BreakerState, CircuitBreaker
from eventbus.core.dispatch import ActiveRun, Dispatcher
from eventbus.core.lanes import Lane, LaneState, PartitionState, Pause, Phase
from eventbus.core.queues import HandlerQueue, TenantQueue, Wait
from eventbus.core.records import Partition, Record, key_text
from eventbus.core.work import WHOLE_PARTITION, Delivery, Failure, Run, Tenant

__all__ = [
    "EngineSnapshot",
    "HandlerSnapshot",
    "LaneSnapshot",
    "LaneState",
    "PartitionSnapshot",
    "Pause",
    "Phase",
    "TenantOutage",
    "Wait",
    "take_snapshot",
]

_MOST_NAMED = 10
_MOST_LANES_SEEN = 2000


@dataclass(frozen=True, kw_only=True)
class LaneSnapshot:
    state: LaneState
    head: Delivery | None
    """Its next delivery in memory."""
    length: int
    """Of its deliveries in memory."""
    failure: Failure | None
    stuck_for: float
    retry_in: float | None
    run: Run | None
    running_for: float
    wait: Wait | None = None
    """Why it gets no free worker, although it is not waiting to be retried."""
    wait_ends_in: float | None = None
    """None also while a shared rate is being booked."""
    deferred_for: float | None = None
    """Seconds since its handler first raised `Defer` for it. None unless that was its last word."""


@dataclass(frozen=True, kw_only=True)
class TenantOutage:
    """A circuit breaker that is open for one tenant."""

    tenant: str
    failure: Failure | None


@dataclass(frozen=True, kw_only=True)
class PartitionSnapshot:
    partition: Partition
    epoch: int
    phase: Phase
    pauses: frozenset[Pause]
    level: int
    next_offset: int
    pending: int
    pending_bytes: int
    stuck_lanes: int
    """Failing, deferred or hung. One that only works off rows does not count."""
    oldest: Record | None
    """The unfinished record that holds the commit back."""
    oldest_lane: LaneSnapshot | None
    """None also while that record is in a stretch, or on its way to the database."""


@dataclass(frozen=True, kw_only=True)
class HandlerSnapshot:
    attempts: int
    succeeded: int
    failed: int
    dead_lettered: int
    seconds: float
    active_runs: int
    ready_lanes: int
    in_outage: bool
    """The breaker is open for all tenants, or for the events that have none."""
    outage_failure: Failure | None
    deferred_lanes: int = 0
    tenants_in_outage: int = 0
    tenant_outages: tuple[TenantOutage, ...] = ()
    """A few of those."""


@dataclass(frozen=True, kw_only=True)
class EngineSnapshot:
    now: float
    partitions: list[PartitionSnapshot]
    handlers: dict[str, HandlerSnapshot]
    stuck_lanes: list[LaneSnapshot]
    """A few that are failing or hung."""
    longest_lanes: dict[str, int]
    """A few aggregate ids, each with its number of deliveries in memory."""
    acks: AckCounters
    stale_outcomes: int
    deferred_lanes: tuple[LaneSnapshot, ...] = ()
    """The few that have been deferred for longest."""
    largest_tenants: tuple[tuple[Tenant, int], ...] = ()
    """A few, each with its number of fetched deliveries that are unfinished and have no row."""


def take_snapshot(
    owners: Collection[PartitionState],
    dispatcher: Dispatcher,
    acks: AckCounters,
    stale_outcomes: int,
    now: float,
) -> EngineSnapshot:
    active_runs = dispatcher.active_runs.values()
    run_of = {lane: active for active in active_runs for lane in active.lanes}
    run_counts = Counter(active.queue.policy.name for active in active_runs)
    # A long queue will be among a partition's oldest lanes, and so will its oldest record.
    share = max(1, _MOST_LANES_SEEN // max(1, sum(bool(owner.lanes) for owner in owners)))
    lengths: Counter[str] = Counter()
    for owner in owners:
        for lane in islice(owner.lanes.values(), share):
            if isinstance(lane.key, str):
                lengths[lane.key] += _length(lane)
        keys = (each.lane for each in owner.stretch.events[:share]) if owner.stretch else ()
        lengths.update(key for key in keys if isinstance(key, str))

    def describe(lane: Lane) -> LaneSnapshot:
        return _lane(lane, run_of.get(lane), dispatcher, now)

    stuck = {
        owner: [each for each in owner.stuck.values() if each.is_in_trouble] for owner in owners
    }
    deferred = [lane for lanes in stuck.values() for lane in lanes if _is_deferred(lane)]
    deferred_counts = Counter(lane.queue[0].handler for lane in deferred)
    failing = (lane for lanes in stuck.values() for lane in lanes if not _is_deferred(lane))
    tenants: Counter[Tenant] = Counter()
    for owner in owners:
        tenants.update(owner.backlog)
        deferred_counts.update(owner.rows.deferred)
    return EngineSnapshot(
        now=now,
        partitions=[_partition(owner, len(stuck[owner]), share, describe) for owner in owners],
        handlers={
            name: _handler(queue, run_counts[name], deferred_counts[name])
            for name, queue in dispatcher.queues.items()
        },
        stuck_lanes=[describe(lane) for lane in islice(failing, _MOST_NAMED) if lane.queue],
        longest_lanes={key: count for key, count in lengths.most_common(_MOST_NAMED) if count},
        acks=replace(acks),
        stale_outcomes=stale_outcomes,
        deferred_lanes=tuple(
            map(describe, heapq.nsmallest(_MOST_NAMED, deferred, _deferred_since))
        ),
        largest_tenants=tuple(tenants.most_common(_MOST_NAMED)),
    )


def _is_deferred(lane: Lane) -> bool:
    return bool(lane.queue and lane.failure and lane.failure.requested and not lane.is_hung)


def _deferred_since(lane: Lane) -> float:
    return lane.queue[0].deferred_since or 0.0


def _partition(
    owner: PartitionState,
    stuck_lanes: int,
    lanes_to_search: int,
    describe: Callable[[Lane], LaneSnapshot],
) -> PartitionSnapshot:
    acks, oldest = owner.acks, owner.acks.oldest
    lane = _lane_of(owner, oldest, max(lanes_to_search, _MOST_NAMED)) if oldest else None
    stretch = owner.stretch.events if owner.stretch else []
    if oldest is None and stretch:
        oldest = stretch[0].record
    return PartitionSnapshot(
        partition=owner.partition,
        epoch=owner.epoch,
        phase=owner.phase,
        pauses=frozenset(owner.pauses),
        level=acks.level,
        next_offset=stretch[-1].offset + 1 if stretch else acks.next,
        pending=len(acks) + len(stretch),
        pending_bytes=acks.bytes + sum(each.size for each in stretch),
        stuck_lanes=stuck_lanes,
        oldest=oldest,
        oldest_lane=describe(lane) if lane else None,
    )


def _lane_of(owner: PartitionState, record: Record, most: int) -> Lane | None:
    key = key_text(record.key)
    by_key = None if key is None else owner.lanes.get(key)
    # The aggregate id may have come from the data, which the engine cannot read.
    for lane in chain(
        filter(None, (by_key, owner.lanes.get(WHOLE_PARTITION), owner.lanes.get(record.offset))),
        islice(owner.stuck.values(), most),
        islice(owner.lanes.values(), most),
    ):
        if lane.queue and lane.queue[0].record.offset == record.offset:
            return lane
    return by_key


def _lane(lane: Lane, active: ActiveRun | None, dispatcher: Dispatcher, now: float) -> LaneSnapshot:
    is_retrying = lane.state is LaneState.RETRYING
    wait, wait_ends_at = dispatcher.wait_of(lane) or (None, math.inf)
    return LaneSnapshot(
        state=lane.state,
        head=next(iter(lane.queue or lane.after_rows or ()), None),
        length=_length(lane),
        failure=lane.failure,
        stuck_for=0.0 if lane.stuck_since is None else now - lane.stuck_since,
        retry_in=max(0.0, (lane.retry_at or 0.0) - now) if is_retrying else None,
        run=active.run if active else None,
        running_for=now - active.started_at if active else 0.0,
        wait=wait,
        wait_ends_in=None if wait_ends_at == math.inf else max(0.0, wait_ends_at - now),
        deferred_for=now - _deferred_since(lane) if _is_deferred(lane) else None,
    )


def _handler(queue: HandlerQueue, active_runs: int, deferred_lanes: int) -> HandlerSnapshot:
    in_outage = {tenant: own for tenant, own in queue.by_tenant.items() if _is_in_outage(own)}
    untenanted = in_outage.pop(None, None)
    failure = _recent_failure(queue.breaker, queue.lanes())
    if untenanted is not None:
        failure = _recent_failure(untenanted.breaker, untenanted.ready)
    return HandlerSnapshot(
        attempts=queue.policy.retry.attempts,
        succeeded=queue.succeeded,
        failed=queue.failed,
        dead_lettered=queue.dead_lettered,
        seconds=queue.seconds,
        active_runs=active_runs,
        ready_lanes=sum(len(own.ready) for own in queue.by_tenant.values()),
        in_outage=queue.breaker.state is BreakerState.OPEN or untenanted is not None,
        outage_failure=failure,
        deferred_lanes=deferred_lanes,
        tenants_in_outage=len(in_outage),
        tenant_outages=tuple(
            TenantOutage(tenant=str(tenant), failure=_recent_failure(own.breaker, own.ready))
            for tenant, own in islice(in_outage.items(), _MOST_NAMED)
        ),
    )


def _is_in_outage(own: TenantQueue) -> bool:
    """A breaker stays open after its lanes have gone to another process, but means nothing then."""
    if own.breaker is None or own.breaker.state is not BreakerState.OPEN:
        return False
    return bool(own.ready or own.breaker.waiting_lanes)


def _recent_failure(breaker: CircuitBreaker | None, ready: Iterable[Lane]) -> Failure | None:
    waiting = reversed(breaker.waiting_lanes) if breaker else ()
    recent = chain(islice(waiting, 5), islice(ready, 5))
    return next((lane.failure for lane in recent if lane.failure), None)


def _length(lane: Lane) -> int:
    return len(lane.queue) + len(lane.after_rows or ())
