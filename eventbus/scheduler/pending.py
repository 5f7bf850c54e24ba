"""Finds the schedules that have yet to fire, by replaying their topic as a scheduler would.

It needs no running scheduler and moves no group. What still waits in the outbox counts too.
"""

import contextlib
import heapq
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import groupby, islice
from typing import TypeVar

from django.db.models import Q

from eventbus import clock
from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerUnavailable, OffsetRange, OutgoingRecord
from eventbus.conf import Connection
from eventbus.core.records import Partition, Record, key_text
from eventbus.outbox.journal import outgoing_facts
from eventbus.outbox.status import find_rows
from eventbus.outbox.topics import schedule_topics
from eventbus.scheduler.index import ScheduleIndex
from eventbus.scheduler.records import from_microseconds, read_record, write_cancellation
from eventbus.store.journal.entries import NOT_STORED, EventFacts

T = TypeVar("T")

_RECORDS_A_READ = 20_000
_ANSWER_WITHIN = 15.0
"""Seconds for one request, so that a long search does not wait long for a dead broker."""
_MOST_OUTBOX_ROWS = 50_000
_SENT_WITHIN = timedelta(seconds=3)
_PLAIN = re.compile(r"[\w.:@+=, -]+", re.ASCII)
"""Text that JSON need not escape."""


@dataclass(frozen=True, kw_only=True)
class PendingSchedule:
    connection: Connection
    topic: str
    """The schedule topic's full name."""
    partition: int | None
    """None while it waits in the outbox."""
    raw_id: bytes
    at: datetime
    record: OutgoingRecord
    event: EventFacts

    @property
    def id(self) -> str:
        return key_text(self.raw_id) or ""


@dataclass(frozen=True)
class ScheduleFilter:
    accepts: Callable[[PendingSchedule], bool]
    hints: Collection[str]
    """It accepts no schedule whose record lacks all of these, so the others are not decoded."""


@dataclass
class ScheduleScan:
    schedules: list[PendingSchedule] = field(default_factory=list)
    """The soonest first."""
    total: int = 0
    is_complete: bool = True
    """Otherwise time ran out: some may be missing, and some may have been cancelled or fired."""
    cancelling: int = 0
    """Cancellations that linger in the outbox. Their schedules are left out, but can still fire."""


def pending_schedules(
    connection: Connection,
    timeout: float,
    only: ScheduleFilter | None = None,
    *,
    skip: int = 0,
    most: int | None = None,
) -> ScheduleScan:
    """Reads for about `timeout` at most. Raises `BrokerError` if the broker fails before that."""
    scan = ScheduleScan()
    with contextlib.closing(_Replay(only.hints if only else None)) as replay:
        # The outbox first, or a row could leave it for the topic between the two reads.
        scan.is_complete = replay.read_outbox(connection)
        scan.is_complete &= replay.read_topics(connection, time.monotonic() + timeout)
        scan.cancelling = replay.cancelling
        end = None if most is None else skip + most
        if only is None:
            rows = islice(replay.soonest(), skip, end)
            scan.schedules = [_schedule(connection, *row) for row in rows]
            scan.total = replay.count()
        else:
            found = (_schedule(connection, *row) for row in replay.soonest())
            accepted = list(filter(only.accepts, found))
            scan.schedules, scan.total = accepted[skip:end], len(accepted)
    return scan


class _Replay:
    """A `ScheduleIndex` for each partition, and one for each topic's rows in the outbox."""

    def __init__(self, hints: Collection[str] | None) -> None:
        self.cancelling = 0
        self._indexes: dict[Partition, ScheduleIndex] = {}
        self._in_outbox: set[tuple[str, bytes]] = set()
        self._hinted: set[bytes] = set()
        """Ids whose later revisions matter, whatever those hold."""
        self._hints = None
        if hints is not None and all(map(_PLAIN.fullmatch, hints)):
            # Another writer may escape any character, or give a key as base64.
            self._hints = [each.encode() for each in (*hints, "\\u", '"base64"')]

    def read_outbox(self, connection: Connection) -> bool:
        """Returns whether it has read all."""
        rows, is_complete = find_rows(connection, Q(schedule_id__isnull=False), _MOST_OUTBOX_ROWS)
        records = [
            Record(row.topic, NOT_STORED, number, bytes(row.key or b""), bytes(row.value or b""))
            for number, row in enumerate(rows)
        ]
        self._take(records)
        last = {(each.topic, _id_of(each)): rows[each.offset] for each in records}
        self._in_outbox = set(last)
        cancellations = [
            row for row in last.values() if bytes(row.value or b"") == write_cancellation()
        ]
        self.cancelling = sum(clock.since(row.created_at) > _SENT_WITHIN for row in cancellations)
        return is_complete

    def read_topics(self, connection: Connection, deadline: float) -> bool:
        """Returns whether it has reached the end of every partition."""
        admin = broker_for(connection).admin()
        topics = [topic.name for topic in schedule_topics(connection).values()]
        if (unread := _ask_before(deadline, partial(admin.offset_ranges, topics))) is None:
            return False
        depth, deepest = _RECORDS_A_READ // max(len(unread), 1) + 1, sys.maxsize
        while unread := {each: span for each, span in unread.items() if span.start < span.end}:
            ranges = {
                each: OffsetRange(span.start, min(span.end, span.start + depth))
                for each, span in unread.items()
            }
            try:
                records = _ask_before(deadline, partial(admin.read, ranges))
            except BrokerUnavailable:
                # If it answers this, it was only too slow for so long a read.
                if _ask_before(deadline, partial(admin.offset_ranges, topics)) is None:
                    return False
                depth = deepest = max(span.end - span.start for span in ranges.values()) // 4
                if not depth:
                    raise
                continue
            if records is None:
                return False
            self._take([r for r in records if (r.topic, _id_of(r)) not in self._in_outbox])
            unread = {each: OffsetRange(ranges[each].end, unread[each].end) for each in unread}
            # Compaction leaves long stretches with few records.
            if 2 * len(records) < _RECORDS_A_READ:
                depth = min(2 * depth, deepest)
            elif len(records) > 2 * _RECORDS_A_READ:
                depth = depth * _RECORDS_A_READ // len(records) + 1
        return True

    def soonest(self) -> Iterator[tuple[int, Partition, bytes, bytes]]:
        """The due time, the partition, the id and the value of each pending schedule."""

        def of(partition: Partition) -> Iterator[tuple[int, Partition, bytes, bytes]]:
            for due, id, value in self._indexes[partition].pending():
                yield due, partition, id, value

        return heapq.merge(*map(of, self._indexes))

    def count(self) -> int:
        return sum(sum(index.days().values()) for index in self._indexes.values())

    def close(self) -> None:
        for index in self._indexes.values():
            index.close()

    def _take(self, records: Sequence[Record]) -> None:
        wanted = filter(self._may_match, records)
        for partition, own in groupby(wanted, lambda r: Partition(r.topic, r.partition)):
            if partition not in self._indexes:
                self._indexes[partition] = ScheduleIndex(0, 0)
            self._indexes[partition].read(list(own))

    def _may_match(self, record: Record) -> bool:
        if self._hints is None or (id := _id_of(record)) in self._hinted:
            return True
        text = id + (record.value or b"")
        if is_hinted := any(hint in text for hint in self._hints):
            self._hinted.add(id)
        return is_hinted


def _ask_before(deadline: float, ask: Callable[[float], T]) -> T | None:
    """None if time has run out, which on a busy host does not mean that the broker is down."""
    if (left := deadline - time.monotonic()) <= 0:
        return None
    try:
        return ask(min(left, _ANSWER_WITHIN))
    except BrokerUnavailable:
        if time.monotonic() < deadline - 0.05:
            raise
        return None


def _id_of(record: Record) -> bytes:
    return (record.key or b"").rpartition(b"/")[0]


def _schedule(
    connection: Connection, due: int, partition: Partition, id: bytes, value: bytes
) -> PendingSchedule:
    record = read_record(value)
    return PendingSchedule(
        connection=connection,
        topic=partition.topic,
        partition=None if partition.number == NOT_STORED else partition.number,
        raw_id=id,
        at=from_microseconds(due),
        record=record,
        event=outgoing_facts(connection, record),
    )
