"""Turns librdkafka's messages into Records. This loop runs once for every event."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, NamedTuple

from confluent_kafka import KafkaError

from eventbus.brokers.kafka.private_api import has_name
from eventbus.brokers.shortcuts import Shortcuts
from eventbus.core.records import Headers, Partition, Record, TypeHeaders, packed
from eventbus.core.work import RawEvent

# For a name that is not UTF-8, `headers` returns a result with an exception still set. Python
# notices that here, but not in a plain call once the loop is hot, and would raise somewhere later.
_headers_of = methodcaller("headers")


_MESSAGES_A_POLL = 500
_BYTES_A_POLL = 8 * 2**20
_MEASURE_EVERY = 7
_NO_SHORTCUTS = Shortcuts()


class PollSizer:
    """How many messages one poll takes.

    A small batch stays in the processor's cache until it is handled, and keeps the GIL from the
    workers only briefly. Large messages are taken a few at a time, since a poll copies them.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._usual_bytes = 0
        self._queue_messages = int(settings["queued.min.messages"])
        self._queue_bytes = 1000 * int(settings["queued.max.messages.kbytes"])

    def next_size(self, first_bytes: int) -> int:
        """Counts the poll's first message, which has been taken already."""
        fitting = _BYTES_A_POLL // max(first_bytes, self._usual_bytes, 1)
        return max(2, min(_MESSAGES_A_POLL, fitting))

    def took(self, messages: list[Any]) -> None:
        sample = messages[::_MEASURE_EVERY]
        self._usual_bytes = sum(map(len, sample)) // len(sample)

    def would_fill_queue(self, count: int) -> bool:
        """Whether so many messages do that to librdkafka's. Their size is only an estimate."""
        return count >= self._queue_messages or 2 * count * self._usual_bytes >= self._queue_bytes


class _KafkaEvent(RawEvent, gc=False, eq=False):
    @property
    def record(self) -> Record:
        message = self.source
        return _record(message, message.topic(), message.partition(), message.headers())


class Jump(NamedTuple):
    """Where a batch's offsets do not follow on."""

    place: int
    """The index of the first record or event that was kept after it."""
    expected: int
    found: int


@dataclass(slots=True)
class PartitionBatch:
    """One partition's share of a poll, in the order fetched. It has `records` or `events`."""

    records: list[Record] = field(default_factory=list)
    events: list[RawEvent] = field(default_factory=list)
    left_out: list[TypeHeaders] = field(default_factory=list)
    first_offset: int | None = None
    next_offset: int = -1
    """These two count the records that were left out too."""
    jumps: list[Jump] = field(default_factory=list)
    end: int | None = None
    epoch: int | None = None
    """The leader epoch of the last record."""

    @property
    def count(self) -> int:
        return len(self.records) + len(self.events) + len(self.left_out)

    def keep_as_records(self) -> None:
        self.records += [each.record for each in self.events]
        self.events.clear()

    def go_on_at(self, offset: int) -> None:
        self.end = None
        if self.first_offset is None:
            self.first_offset = offset
        elif offset != self.next_offset:
            self.jumps.append(Jump(len(self.records or self.events), self.next_offset, offset))


def group_by_partition(
    messages: list[Any],
    on_error: Callable[[Any], None],
    shortcuts: Shortcuts = _NO_SHORTCUTS,
    needs_every_record: Callable[[Partition], bool] = lambda partition: False,
) -> dict[Partition, PartitionBatch]:
    """Empties `messages` as it goes, so that each reuses the memory of the one before.

    `on_error` is given each message that is an error.
    """
    batches: dict[Partition, PartitionBatch] = defaultdict(PartitionBatch)
    topic, number, expected = "", -1, -1
    # Epochs only rise, so each batch's last message alone is asked for its epoch.
    batch, last = PartitionBatch(), None
    messages.reverse()
    while messages:
        message = messages.pop()
        if (error := message.error()) is not None:
            if error.code() == KafkaError._PARTITION_EOF:
                batches[Partition(message.topic(), message.partition())].end = message.offset()
                number = -1
            else:
                on_error(message)
            continue
        offset = message.offset()
        if offset != expected or message.partition() != number or message.topic() != topic:
            if last is not None:
                batch.epoch, batch.next_offset = last.leader_epoch(), expected
            topic, number = partition = Partition(message.topic(), message.partition())
            batch = batches[partition]
            batch.go_on_at(offset)
            unwanted = None if needs_every_record(partition) else shortcuts.unwanted.get(topic)
            find_route = None if batch.records else shortcuts.route_finders.get(partition)
        expected, last = offset + 1, message
        try:
            headers = _headers_of(message) or ()
        except (SystemError, UnicodeDecodeError):
            headers, find_route = _readable_headers(message), None
        if unwanted or find_route:
            named = dict(headers)
            if (
                unwanted
                and (found := (named.get("ce_type"), named.get("content-type"))) in unwanted
            ):
                batch.left_out.append(found)
                continue
            if find_route:
                key, value = message.key(), message.value()
                if route := find_route(named, key, value):
                    size = len(key) + len(value)
                    batch.events.append(_KafkaEvent(route, offset, key, value, size, message))
                    continue
                find_route = None
        if batch.events:
            batch.keep_as_records()
        batch.records.append(_record(message, topic, number, headers))
    if last is not None:
        batch.epoch, batch.next_offset = last.leader_epoch(), expected
    return batches


def _record(message: Any, topic: str, partition: int, headers: Headers) -> Record:
    key = message.key()
    return Record(
        topic,
        partition,
        message.offset(),
        key,
        message.value(),
        packed(headers),
        message.timestamp()[1],
        len(message) + len(key) if key else len(message),
    )


def _readable_headers(message: Any) -> Headers:
    """The headers whose names are UTF-8. `headers` raises only once, and keeps its list."""
    try:
        pairs = _headers_of(message)
    except (SystemError, UnicodeDecodeError):
        return ()
    return [pair for pair in pairs if has_name(pair)]
