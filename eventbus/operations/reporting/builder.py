"""Turns a running subscriber's snapshots into reports, with rates and what is blocking it."""

import heapq
import os
import socket
import time
from collections import deque
from typing import NamedTuple

from eventbus.clock import uptime
from eventbus.consumer.router import UNREADABLE
from eventbus.consumer.snapshot import ConsumerSnapshot
from eventbus.core.records import Partition, Record
from eventbus.core.snapshot import (
    EngineSnapshot,
    HandlerSnapshot,
    LaneSnapshot,
    LaneState,
    PartitionSnapshot,
    Pause,
)
from eventbus.core.work import Failure
from eventbus.formats.keys import likely_id
from eventbus.operations.reporting.event_times import oldest_published_at
from eventbus.operations.reporting.reports import (
    Activity,
    Blocker,
    HandlerStats,
    PartitionReport,
    ProcessReport,
    WaitCause,
)
from eventbus.text import printable

_MOST_LISTED = 10
_RATES_OVER = 30.0


class _PartitionTimes(NamedTuple):
    """Since when a partition has been running, and its commit has stood at `oldest`."""

    epoch: int
    active_since: float
    oldest: int | None
    oldest_since: float
    waited_at: float | None = None
    """When its oldest record was last seen to have a `WaitCause`."""


class ReportBuilder:
    """Remembers enough of the earlier snapshots to tell rates and durations."""

    def __init__(self) -> None:
        self._started = uptime()
        self._process = f"{socket.gethostname()}:{os.getpid()}"
        self._times: dict[Partition, _PartitionTimes] = {}
        self._past: deque[tuple[float, dict[str, HandlerSnapshot]]] = deque([(self._started, {})])
        self._paused: set[Partition] = set()
        self._pauses_changed_at: float | None = None

    def report(self, snapshot: ConsumerSnapshot) -> ProcessReport:
        engine = snapshot.engine
        self._times = {p.partition: self._times_of(p, engine.now) for p in engine.partitions}
        for each in engine.partitions:
            if wait_cause(each.oldest_lane):
                self._times[each.partition] = self._times[each.partition]._replace(
                    waited_at=engine.now
                )
        paused = {p.partition for p in engine.partitions if Pause.OPERATOR in p.pauses}
        if paused != self._paused:
            self._paused, self._pauses_changed_at = paused, time.time()
        return ProcessReport(
            group=snapshot.group,
            process=self._process,
            does_repairs=True,
            at=time.time(),
            uptime=engine.now - self._started,
            partitions=[self._partition(each, engine.now) for each in engine.partitions],
            blockers=self._blockers(snapshot),
            handlers=self._handlers(engine),
            busiest={printable(key, 255): count for key, count in engine.longest_lanes.items()},
            troubles=[printable(each, 500) for each in snapshot.troubles[:_MOST_LISTED]],
            unknown_types=[(*key, count) for key, count in snapshot.unknown_types.items()],
            pauses_changed_at=self._pauses_changed_at,
            deferred=[
                _blocker(snapshot, lane.head.record, lane, pinned_for=None)
                for lane in engine.deferred_lanes
                if lane.head
            ],
            tenants={printable(name or "", 255): count for name, count in engine.largest_tenants},
        )

    def _times_of(self, state: PartitionSnapshot, now: float) -> _PartitionTimes:
        times = self._times.get(state.partition)
        oldest = state.level if state.pending else None
        if times is None or times.epoch != state.epoch or Pause.OPERATOR in state.pauses:
            return _PartitionTimes(state.epoch, now, oldest, now)
        return times if times.oldest == oldest else times._replace(oldest=oldest, oldest_since=now)

    def _pinned_for(self, state: PartitionSnapshot, now: float) -> float:
        return round(now - self._times[state.partition].oldest_since, 1) if state.oldest else 0

    def _partition(self, state: PartitionSnapshot, now: float) -> PartitionReport:
        waited_at = self._times[state.partition].waited_at
        return PartitionReport(
            *state.partition,
            level=state.level,
            pending=state.pending,
            finished=state.next_offset - state.pending,
            oldest_written_at=oldest_published_at(state),
            active_for=round(now - self._times[state.partition].active_since, 1),
            pinned_for=self._pinned_for(state, now),
            paused=Pause.OPERATOR in state.pauses,
            full=Pause.FULL in state.pauses,
            waits_for=wait_cause(state.oldest_lane) or "",
            waited_ago=None if waited_at is None else round(now - waited_at, 1),
        )

    def _handlers(self, engine: EngineSnapshot) -> list[HandlerStats]:
        while len(self._past) > 1 and engine.now - self._past[1][0] >= _RATES_OVER:
            self._past.popleft()
        then, before = self._past[0]
        self._past.append((engine.now, engine.handlers))
        elapsed = max(engine.now - then, 1.0)
        return [
            _handler_stats(name, handler, before.get(name), elapsed)
            for name, handler in engine.handlers.items()
            if name != UNREADABLE or handler.failed
        ]

    def _blockers(self, snapshot: ConsumerSnapshot) -> list[Blocker]:
        """The oldest record of the longest-pinned partitions, then other lanes that are stuck."""
        engine = snapshot.engine
        pinned = [(self._pinned_for(p, engine.now), p) for p in engine.partitions if p.oldest]
        blockers, named = [], []
        for age, state in heapq.nlargest(_MOST_LISTED, pinned, key=lambda pair: pair[0]):
            assert state.oldest is not None
            blockers.append(_blocker(snapshot, state.oldest, state.oldest_lane, pinned_for=age))
            named.append(state.oldest_lane)
        for lane in engine.stuck_lanes:
            if lane.head and lane not in named:
                blockers.append(_blocker(snapshot, lane.head.record, lane, pinned_for=None))
        return blockers


def _handler_stats(
    name: str, now: HandlerSnapshot, before: HandlerSnapshot | None, elapsed: float
) -> HandlerStats:
    return HandlerStats(
        name=name,
        rate=(now.succeeded - (before.succeeded if before else 0)) / elapsed,
        error_rate=(now.failed - (before.failed if before else 0)) / elapsed,
        busy=(now.seconds - (before.seconds if before else 0)) / elapsed,
        running=now.active_runs,
        succeeded=now.succeeded,
        failed=now.failed,
        outage=_error(now.outage_failure) if now.in_outage else None,
        ready=now.ready_lanes,
        deferred=now.deferred_lanes,
        tenants_in_outage=now.tenants_in_outage,
        tenant_outages={
            printable(each.tenant, 255): _error(each.failure) for each in now.tenant_outages
        },
    )


def _blocker(
    snapshot: ConsumerSnapshot, record: Record, lane: LaneSnapshot | None, pinned_for: float | None
) -> Blocker:
    head = lane.head if lane else None
    message = head.message if head else None
    aggregate_id = message.aggregate_id if message else likely_id(record.key)
    running_for = lane.running_for if lane else 0.0
    age = max(pinned_for or 0.0, running_for, lane.stuck_for if lane else 0.0)
    ends_in = None
    if lane is not None:
        age = age if lane.deferred_for is None else lane.deferred_for
        ends_in = lane.wait_ends_in if lane.retry_in is None else lane.retry_in
    return Blocker(
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        activity=_activity(lane),
        age=age,
        running_for=running_for,
        pins_commit=pinned_for is not None,
        aggregate_id=None if aggregate_id is None else printable(aggregate_id, 255),
        event_type=printable(message.type, 255) if message else "",
        handler=head.handler if head else "",
        attempt=head.attempt if head else 1,
        attempts=snapshot.engine.handlers[head.handler].attempts if head else 1,
        retry_in=ends_in,
        error=_error(lane.failure if lane else None),
        task_id=snapshot.task_ids[lane.run] if lane and lane.run else None,
        behind=max(0, lane.length - 1) if lane else 0,
        waits_for=wait_cause(lane) or "",
        tenant=printable(head.tenant, 255) if head and head.tenant else None,
    )


def wait_cause(lane: LaneSnapshot | None) -> WaitCause | None:
    if lane is None:
        return None
    if lane.deferred_for is not None:
        return WaitCause.DEFER
    if lane.state is LaneState.RETRYING:
        return WaitCause.RETRY
    return None if lane.wait is None else WaitCause(lane.wait.value)


def _activity(lane: LaneSnapshot | None) -> Activity:
    if lane is None or lane.state is LaneState.LOADING:
        return "storing"
    if lane.state is LaneState.RUNNING_ELSEWHERE:
        return "elsewhere"
    if lane.state is LaneState.RUNNING:
        return "running"
    return "retrying" if _error(lane.failure) else "queued"


def _error(failure: Failure | None) -> str:
    """`Defer` is no error."""
    return printable(str(failure), 500) if failure and not failure.requested else ""
