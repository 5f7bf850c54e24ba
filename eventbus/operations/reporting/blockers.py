"""Finds the events that hold a subscriber up. It runs on the loop's thread, in bounded time."""

import heapq
from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice

from eventbus.consumer.loop import EngineLoop
from eventbus.core.lanes import Lane, PartitionState
from eventbus.core.records import Partition, Record
from eventbus.core.work import Failure
from eventbus.formats.context import key_text
from eventbus.operations.reporting.reports import Activity, Blocker
from eventbus.text import printable

_MOST_NAMED = 10
_MOST_LANES_SEEN = 2000


def find_blockers(
    loop: EngineLoop, pinned_for: Mapping[Partition, float], now: float
) -> list[Blocker]:
    """The oldest record of the longest-pinned partitions, then other lanes that are stuck."""
    owned = loop.engine.owned
    found: list[Blocker] = []
    named: set[Lane | None] = set()
    for partition in heapq.nlargest(_MOST_NAMED, pinned_for, key=pinned_for.__getitem__):
        if (record := owned[partition].acks.oldest) is not None:
            named.add(lane := _lane_of(owned[partition], record))
            found.append(_describe(loop, record, lane, pinned_for[partition], now, pins=True))
    stuck = (lane for owner in owned.values() for lane in owner.stuck.values())
    for lane in islice(stuck, _MOST_NAMED):
        if lane.queue and lane not in named and (lane.failure or lane.running):
            found.append(_describe(loop, lane.queue[0].record, lane, 0, now, pins=False))
    return found


def busiest_aggregates(loop: EngineLoop) -> dict[str, int]:
    """Of each partition's oldest lanes, which is where a long queue will be."""
    owners = [owner for owner in loop.engine.owned.values() if owner.lanes]
    share = max(1, _MOST_LANES_SEEN // max(1, len(owners)))
    counts: Counter[str] = Counter()
    for owner in owners:
        for lane in islice(owner.lanes.values(), share):
            if isinstance(lane.key, str):
                counts[lane.key] += _length(lane)
    return {printable(key, 255): n for key, n in counts.most_common(_MOST_NAMED) if n}


def last_error(lane: Lane | None) -> str:
    failure: Failure | None = lane.failure if lane else None
    return printable(str(failure), 500) if failure else ""


def _length(lane: Lane) -> int:
    return len(lane.queue) + len(lane.behind or ())


def _lane_of(owner: PartitionState, record: Record) -> Lane | None:
    key = key_text(record.key)
    by_key = None if key is None else owner.lanes.get(key)
    # An aggregate id may come from the data, but the oldest record's lane is among the oldest.
    for lane in chain(
        filter(None, (by_key, owner.lanes.get(-1), owner.lanes.get(record.offset))),
        islice(owner.stuck.values(), _MOST_LANES_SEEN // _MOST_NAMED),
        islice(owner.lanes.values(), _MOST_LANES_SEEN // _MOST_NAMED),
    ):
        if lane.queue and lane.queue[0].record.offset == record.offset:
            return lane
    return by_key


def _describe(
    loop: EngineLoop, record: Record, lane: Lane | None, age: float, now: float, *, pins: bool
) -> Blocker:
    head = lane.queue[0] if lane and lane.queue else None
    delivery = head or (lane.behind[0] if lane and lane.behind else None)
    message = delivery.message if delivery else None
    aggregate_id = message.aggregate_id if message else key_text(record.key)
    activity: Activity = "queued" if head else "storing"
    task_id, running_for = None, 0.0
    if lane is not None:
        if lane.stuck_since is not None:
            age = max(age, now - lane.stuck_since)
        if lane.key in lane.owner.foreign:
            activity = "elsewhere"
        elif lane.running:
            activity = "running"
            flights = loop.engine.dispatcher.flights.values()
            if flight := next((each for each in flights if lane in each.lanes), None):
                running_for = now - flight.started_at
                celery = loop.workers.celery
                task_id = celery.task_id(flight.run) if celery else None
        elif lane.failure is not None:
            activity = "retrying"
    line = loop.engine.dispatcher.lines[delivery.handler] if delivery else None
    return Blocker(
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        activity=activity,
        age=max(age, running_for),
        running_for=running_for,
        pins_commit=pins,
        aggregate_id=None if aggregate_id is None else printable(aggregate_id, 255),
        event_type=printable(message.type, 255) if message else "",
        handler=delivery.handler if delivery else "",
        attempt=delivery.attempt if delivery else 1,
        attempts=line.policy.retry.attempts if line else 1,
        retry_in=None if lane is None or lane.alarm is None else max(0.0, lane.alarm - now),
        error=last_error(lane),
        task_id=task_id,
        behind=max(0, _length(lane) - 1) if lane else 0,
    )
