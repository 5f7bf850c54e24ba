"""Fetches the payload of a story's event, since the journal holds none."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import Q

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, OffsetRange
from eventbus.brokers.offsets import known_offset_ranges
from eventbus.conf import Connection
from eventbus.core.records import Partition, Record
from eventbus.formats.context import event_id
from eventbus.operations.actions import schedules
from eventbus.operations.actions.events import EventSource, ShownEvent, shown_events, source_named
from eventbus.operations.health import dead_letters
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.timeline.search import record_of
from eventbus.outbox.journal import unplaced
from eventbus.outbox.status import find_rows
from eventbus.store.journal.entries import aggregate_type_of, shown_id
from eventbus.store.journal.table import JournalTable

_MOST_SEARCHED = 20_000
_CLOCKS_DIFFER_BY = 5.0


@dataclass(frozen=True, kw_only=True)
class EventAddress:
    """What a story knows of where an event is."""

    connection: Connection
    topic: str
    id: str
    partition: int | None = None
    offset: int | None = None
    letter: int | None = None
    """A dead letter that has a copy."""
    schedule: str | None = None
    """The id of its pending schedule."""
    sent_at: float | None = None
    """About when it was sent, if no subscriber has recorded its offset yet."""


class Payload(NamedTuple):
    event: ShownEvent
    origin: str
    """Where it was read, as in "order[2]@17"."""


def find_payload(address: EventAddress, timeout: float) -> Payload | None:
    """None if the event is gone. A record counts only if it has the event's id, because a topic
    may have been recreated. Raises `BrokerError` and `OperationRefused`.
    """
    lookup = _PayloadLookup(address, time.monotonic() + timeout)
    try:
        found = lookup.unpublished() or lookup.published()
    except BrokerError:
        if found := lookup.dead_letter():
            return found
        raise
    return found or lookup.dead_letter()


class _PayloadLookup:
    def __init__(self, address: EventAddress, deadline: float) -> None:
        self._address, self._deadline = address, deadline
        connection, topic = address.connection, address.topic
        self._source = EventSource(connection, topic, aggregate_type_of(connection, topic))

    def unpublished(self) -> Payload | None:
        address = self._address
        if address.offset is not None:
            return None
        if address.schedule is not None:
            found = schedules.with_id(address.connection, address.schedule, None, self._left)
            records, origin = [each.record for each in found], "its schedule"
        else:
            rows, _ = find_rows(address.connection, Q(event_id=address.id, schedule_id=None), 1)
            records, origin = list(map(record_of, rows)), "the outbox"
        return self._pick(map(unplaced, records), origin)

    def published(self) -> Payload | None:
        address, admin = self._address, broker_for(self._address.connection).admin()
        if not self._may_read_topic():
            return None
        if address.partition is not None and address.offset is not None:
            partition = Partition(address.topic, address.partition)
            ranges = {partition: OffsetRange(address.offset, address.offset + 1)}
        else:
            ranges = self._sent_before((address.sent_at or time.time()) + _CLOCKS_DIFFER_BY)
        return self._pick(reversed(admin.read(ranges, self._left)) if ranges else ())

    def dead_letter(self) -> Payload | None:
        if self._address.letter is None:
            return None
        rows = dead_letters.stored(self._address.connection.alias, ids=[self._address.letter])
        return self._pick((row.record for row in rows), "the copy in its dead letter")

    @property
    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.1)

    def _may_read_topic(self) -> bool:
        """The broker may hold other teams' topics, which a made-up address must not open."""
        address = self._address
        with contextlib.suppress(OperationRefused):
            if source_named(address.topic, address.connection.alias).topic == address.topic:
                return True
        entries = JournalTable(address.connection).having("event", [address.id], 100)
        return any(each.entry.event.topic == address.topic for each in entries)

    def _sent_before(self, latest: float) -> dict[Partition, OffsetRange]:
        broker = broker_for(self._address.connection)
        logs = known_offset_ranges(broker.admin(), self._address.topic, self._left)
        ends = {partition: offsets.end for partition, offsets in logs.items()}
        if logs and broker.capabilities.seek_by_time and latest < time.time():
            at = datetime.fromtimestamp(latest, UTC)
            ends |= broker.admin().offsets_at(list(logs), at, self._left)
        depth = _MOST_SEARCHED // max(len(logs), 1) + 1
        ranges = {p: OffsetRange(max(logs[p].start, end - depth), end) for p, end in ends.items()}
        return {partition: each for partition, each in ranges.items() if each.start < each.end}

    def _pick(self, records: Iterable[Record], origin: str = "") -> Payload | None:
        for record in records:
            if record.topic != self._address.topic:
                continue
            for event in shown_events(self._source, record, self._left):
                if self._address.id in (event.id, shown_id(event_id(record, None, 0))):
                    position = f"{record.topic}[{record.partition}]@{record.offset}"
                    return Payload(event, origin or position)
        return None
