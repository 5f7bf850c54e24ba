"""Makes a subscriber's reports from counters that its engine keeps anyway."""

import os
import socket
import time
from collections import Counter, deque
from itertools import islice
from typing import NamedTuple

from eventbus.clock import uptime
from eventbus.consumer.loop import EngineLoop
from eventbus.consumer.router import UNREADABLE
from eventbus.core.dispatch import HandlerQueue
from eventbus.core.lanes import PartitionState
from eventbus.core.records import Partition
from eventbus.operations.reporting.blockers import busiest_aggregates, find_blockers, last_error
from eventbus.operations.reporting.reports import HandlerStats, PartitionReport, ProcessReport
from eventbus.text import printable

_MOST_TROUBLES = 10
_RATES_OVER = 30.0


class _Mark(NamedTuple):
    epoch: int
    active_since: float
    oldest: int | None
    oldest_since: float


class _Counts(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    seconds: float = 0.0


class ReportBuilder:
    """`report` is for the loop's thread. Its cost grows with partitions, but not with events."""

    def __init__(self) -> None:
        self._started = uptime()
        self._process = f"{socket.gethostname()}:{os.getpid()}"
        self._marks: dict[Partition, _Mark] = {}
        self._past: deque[tuple[float, dict[str, _Counts]]] = deque([(self._started, {})])

    def report(self, loop: EngineLoop) -> ProcessReport:
        now, owned = uptime(), loop.engine.owned
        self._marks = {partition: self._mark(owner, now) for partition, owner in owned.items()}
        holdings = [self._holding(owner, now) for owner in owned.values()]
        pinned = {each.partition: each.pinned_for for each in holdings if each.pending}
        return ProcessReport(
            group=loop.config.group,
            process=self._process,
            at=time.time(),
            uptime=now - self._started,
            partitions=holdings,
            blockers=find_blockers(loop, pinned, now),
            handlers=self._handlers(loop, now),
            busiest=busiest_aggregates(loop),
            troubles=[printable(each, 500) for each in loop.troubles()[:_MOST_TROUBLES]],
            unknown_types=[(*key, count) for key, count in list(loop.router.unknown_types.items())],
        )

    def _mark(self, owner: PartitionState, now: float) -> _Mark:
        mark = self._marks.get(owner.partition)
        oldest = owner.acks.level if owner.acks else None
        if mark is None or mark.epoch != owner.epoch or owner.suspended:
            return _Mark(owner.epoch, now, oldest, now)
        return mark if mark.oldest == oldest else mark._replace(oldest=oldest, oldest_since=now)

    def _holding(self, owner: PartitionState, now: float) -> PartitionReport:
        mark, acks, oldest = self._marks[owner.partition], owner.acks, owner.acks.oldest
        return PartitionReport(
            *owner.partition,
            level=acks.level,
            pending=len(acks),
            finished=acks.next - len(acks),
            oldest_written_at=oldest.timestamp / 1000 if oldest and oldest.timestamp >= 0 else None,
            active_for=round(now - mark.active_since, 1),
            pinned_for=round(now - mark.oldest_since, 1) if oldest else 0,
            paused=owner.suspended,
            full=owner.full,
        )

    def _handlers(self, loop: EngineLoop, now: float) -> list[HandlerStats]:
        dispatcher = loop.engine.dispatcher
        counts = {
            name: _Counts(line.succeeded, line.failed, line.seconds)
            for name, line in dispatcher.lines.items()
        }
        while len(self._past) > 1 and now - self._past[1][0] >= _RATES_OVER:
            self._past.popleft()
        then, before = self._past[0]
        self._past.append((now, counts))
        elapsed = max(now - then, 1.0)
        running = Counter(flight.run.handler for flight in dispatcher.flights.values())
        return [
            HandlerStats(
                name=name,
                rate=(count.succeeded - earlier.succeeded) / elapsed,
                error_rate=(count.failed - earlier.failed) / elapsed,
                busy=(count.seconds - earlier.seconds) / elapsed,
                running=running[name],
                succeeded=count.succeeded,
                failed=count.failed,
                outage=_outage(dispatcher.lines[name]),
            )
            for name, count in counts.items()
            if name != UNREADABLE or count.failed
            for earlier in [before.get(name, _Counts())]
        ]


def _outage(line: HandlerQueue) -> str | None:
    if not (line.outage.open and line.outage.confirmed):
        return None
    lanes = [*islice(reversed(line.outage.sleepers), 5), *islice(line.ready, 5)]
    return next(filter(None, map(last_error, lanes)), "")
