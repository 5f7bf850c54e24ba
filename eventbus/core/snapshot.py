"""A copy of the engine's state, for reports, metrics and probes.

Its cost grows with partitions, handlers and active runs, but not with waiting events.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import chain, islice

from eventbus.core.acks import AckCounters
from eventbus.core.breaker import BreakerState
from eventbus.core.dispatch import ActiveRun, Dispatcher, HandlerQueue
from eventbus.core.lanes import Lane, LaneState, PartitionState, Pause, Phase
from eventbus.core.records import Partition, Record, key_text
from eventbus.core.work import WHOLE_PARTITION, Delivery, Failure, Run

__all__ = [
    "EngineSnapshot",
    "HandlerSnapshot",
    "LaneSnapshot",
    "LaneState",
    "PartitionSnapshot",
    "Pause",
    "Phase",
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
    oldest: Record | None
    """The unfinished record that holds the commit back."""
    oldest_lane: LaneSnapshot | None
    """None also while that record is on its way to the database."""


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
    outage_failure: Failure | None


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


def take_snapshot(
    owners: Collection[PartitionState],
    dispatcher: Dispatcher,
    acks: AckCounters,
    stale_outcomes: int,
    now: float,
) -> EngineSnapshot:
    active_runs = dispatcher.active_runs.values()
    run_of = {lane: active for active in active_runs for lane in active.lanes}
    run_counts = Counter(active.run.handler for active in active_runs)
    # A long queue will be among a partition's oldest lanes, and so will its oldest record.
    share = max(1, _MOST_LANES_SEEN // max(1, sum(bool(owner.lanes) for owner in owners)))
    lengths: Counter[str] = Counter()
    for owner in owners:
        for lane in islice(owner.lanes.values(), share):
            if isinstance(lane.key, str):
                lengths[lane.key] += _length(lane)
    stuck = islice((lane for owner in owners for lane in owner.stuck.values()), _MOST_NAMED)
    return EngineSnapshot(
        now=now,
        partitions=[_partition(owner, run_of, share, now) for owner in owners],
        handlers={name: _handler(q, run_counts[name]) for name, q in dispatcher.queues.items()},
        stuck_lanes=[
            _lane(lane, run_of.get(lane), now)
            for lane in stuck
            if lane.queue and (lane.failure or lane.running)
        ],
        longest_lanes={key: count for key, count in lengths.most_common(_MOST_NAMED) if count},
        acks=replace(acks),
        stale_outcomes=stale_outcomes,
    )


def _partition(
    owner: PartitionState, run_of: dict[Lane, ActiveRun], lanes_to_search: int, now: float
) -> PartitionSnapshot:
    acks, oldest = owner.acks, owner.acks.oldest
    lane = _lane_of(owner, oldest, max(lanes_to_search, _MOST_NAMED)) if oldest else None
    return PartitionSnapshot(
        partition=owner.partition,
        epoch=owner.epoch,
        phase=owner.phase,
        pauses=frozenset(owner.pauses),
        level=acks.level,
        next_offset=acks.next,
        pending=len(acks),
        pending_bytes=acks.bytes,
        stuck_lanes=len(owner.stuck),
        oldest=oldest,
        oldest_lane=_lane(lane, run_of.get(lane), now) if lane else None,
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


def _lane(lane: Lane, active: ActiveRun | None, now: float) -> LaneSnapshot:
    retry_at = math.inf if lane.retry_at is None else lane.retry_at
    return LaneSnapshot(
        state=lane.state,
        head=next(iter(lane.queue or lane.after_rows or ()), None),
        length=_length(lane),
        failure=lane.failure,
        stuck_for=0.0 if lane.stuck_since is None else now - lane.stuck_since,
        retry_in=None if retry_at == math.inf else max(0.0, retry_at - now),
        run=active.run if active else None,
        running_for=now - active.started_at if active else 0.0,
    )


def _handler(queue: HandlerQueue, active_runs: int) -> HandlerSnapshot:
    recent = chain(islice(reversed(queue.breaker.waiting_lanes), 5), islice(queue.ready, 5))
    return HandlerSnapshot(
        attempts=queue.policy.retry.attempts,
        succeeded=queue.succeeded,
        failed=queue.failed,
        dead_lettered=queue.dead_lettered,
        seconds=queue.seconds,
        active_runs=active_runs,
        ready_lanes=len(queue.ready),
        in_outage=queue.breaker.state is BreakerState.OPEN,
        outage_failure=next((lane.failure for lane in recent if lane.failure), None),
    )


def _length(lane: Lane) -> int:
    return len(lane.queue) + len(lane.after_rows or ())
