"""Reads and decodes a topic's recent events for display, without moving any consumer group."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice

import msgspec

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerUnavailable, OffsetRange, PartialAnswer
from eventbus.conf import Connection, aliases, get_connection
from eventbus.core.records import Partition, Record
from eventbus.declare.errors import suggest
from eventbus.declare.registry import declared_events
from eventbus.formats import format_for
from eventbus.formats.base import FormatUnavailable, Message
from eventbus.formats.context import event_id, text_headers
from eventbus.formats.keys import likely_id
from eventbus.operations.health.subscribers import OperationRefused, known_subscribers
from eventbus.text import printable

MOST_SEARCHED = 20_000
MOST_CHARACTERS = 20_000
_RECORDS_A_READ = 2000
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class EventSource:
    """A topic, with the aggregate type that decides its format."""

    connection: Connection
    topic: str
    aggregate: str


@dataclass(frozen=True, kw_only=True)
class ShownEvent:
    record: Record
    aggregate_id: str | None
    type: str = ""
    id: str = ""
    headers: Sequence[tuple[str, str]] = ()
    data: bytes | None = None
    """JSON, or the record's raw value if there is a `problem`."""
    problem: str = ""

    @property
    def written_at(self) -> datetime | None:
        try:
            written_at = _EPOCH + timedelta(milliseconds=self.record.timestamp)
        except OverflowError:
            return None
        # Near the calendar's end, a change of time zone would overflow.
        return written_at if self.record.timestamp >= 0 and written_at.year < 9999 else None

    @property
    def line(self) -> str:
        return self.text(indent=0)

    def json(self, indent: int = 0) -> str | None:
        """The whole of the data, if it is JSON."""
        if self.problem or not self.data:
            return None
        try:
            return msgspec.json.format(self.data, indent=indent).decode()
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return None

    def text(self, indent: int = 2) -> str:
        """The data, cut to a size that a page or a terminal can take."""
        data = self.data or b""
        text = self.json(indent) if len(data) <= MOST_CHARACTERS else None
        return printable(text or data.decode(errors="backslashreplace"), MOST_CHARACTERS)


@dataclass(frozen=True)
class SearchResult:
    events: list[ShownEvent]
    """Newest first."""
    searched: int
    rest: Mapping[int, int] = field(default_factory=dict)
    """By partition, the offset below which there may be more. `recent` can go on from these."""
    busiest: Sequence[tuple[str, int]] = ()
    ran_out_of_time: bool = False
    silent: Sequence[Partition] = ()
    """Partitions that were not searched, because the broker cannot answer for them."""

    @property
    def complete(self) -> bool:
        return not (self.rest or self.silent)


def sources() -> list[EventSource]:
    """Every topic that the project reads, writes or configures."""
    found: dict[tuple[str, str], EventSource] = {}

    def add(connection: Connection, topic: str, aggregate: str) -> None:
        found.setdefault((topic, connection.alias), EventSource(connection, topic, aggregate))

    for config in known_subscribers():
        for topic, handlers in config.topics.items():
            add(config.connection, topic, handlers[0].aggregate if handlers else topic)
    published = {cls.__wire__.aggregate for cls in declared_events()}
    for connection in map(get_connection, aliases()):
        own = published if connection.alias == "default" else set()
        for aggregate in filter(None, {*connection.aggregates, *own}):
            add(connection, connection.topic_of(aggregate), aggregate)
    return [found[key] for key in sorted(found)]


def source_named(name: str, alias: str | None = None) -> EventSource:
    """Finds a source by its topic or its aggregate type."""
    wanted = None if alias is None else get_connection(alias)
    known = [each for each in sources() if wanted in (None, each.connection)]
    for source in known:
        if name == source.aggregate or source.topic in (name, source.connection.prefixed(name)):
            return source
    fix = suggest(name, [each.topic for each in known])
    raise OperationRefused(f'This project has no topic or aggregate type "{name}". {fix}')


def source_of(connection: Connection, topic: str) -> EventSource:
    """Like `source_named`, but it also accepts a topic that the project no longer reads."""
    try:
        return source_named(topic, connection.alias)
    except OperationRefused:
        return EventSource(connection, topic, topic)


def shown_events(source: EventSource, record: Record, timeout: float) -> list[ShownEvent]:
    """Decodes a record, and reports a failure as a `problem`. It may wait for a schema."""
    try:
        messages = _read(source, record, time.monotonic() + timeout)
    except Exception as error:
        return [_undecoded(record, str(error) or type(error).__name__)]
    if not messages:
        return [_undecoded(record, "The record holds no event.")]
    return [
        ShownEvent(
            record=record,
            aggregate_id=None if each.aggregate_id is None else printable(each.aggregate_id, 255),
            type=printable(each.type, 255),
            id=printable(event_id(record, each, index), 255),
            headers=_printable_headers(record, each),
            data=record.value if each.unreadable else each.data,
            problem=printable(each.unreadable or "", 1000),
        )
        for index, each in enumerate(messages)
    ]


def recent(
    source: EventSource,
    count: int,
    key: str | None,
    timeout: float,
    below: Mapping[int, int] | None = None,
) -> SearchResult:
    """Reads backwards until it has the newest `count`, or runs out of time or `MOST_SEARCHED`.

    It returns more than `count` only to finish a record. `below` is an earlier result's `rest`.
    It raises `BrokerError` if the broker refuses, or does not even list the topic in time.
    """
    deadline = time.monotonic() + timeout
    logs, silent = _offset_ranges(source, timeout)
    if below is not None:
        logs = {
            each: OffsetRange(log.start, min(log.end, below.get(each.number, 0)))
            for each, log in logs.items()
        }
    search = _BackwardSearch(source, count, key, logs)
    ran_out_of_time = False
    while search.wanted and search.searched < MOST_SEARCHED and not ran_out_of_time:
        began = time.monotonic()
        try:
            search.read_further(deadline)
        except BrokerUnavailable:
            # It has just listed the topic, so a read that fails at the deadline was merely slow.
            if time.monotonic() < deadline:
                raise
        took = time.monotonic() - began
        ran_out_of_time = bool(search.wanted) and time.monotonic() + 2 * took > deadline
    newest, rest = search.newest_and_rest()
    rest |= {each.number: below[each.number] for each in silent if below and each.number in below}
    busiest = search.seen.most_common(5)
    return SearchResult(newest, search.searched, rest, busiest, ran_out_of_time, silent)


class _BackwardSearch:
    def __init__(
        self, source: EventSource, count: int, key: str | None, logs: dict[Partition, OffsetRange]
    ) -> None:
        self._source, self._count, self._key = source, count, key
        self._unread = _non_empty(logs)
        self._found: dict[int, list[ShownEvent]] = defaultdict(list)
        self._reached: dict[int, int] = {}
        """The time of each partition's earliest record read."""
        self.wanted = self._unread
        """The unread offsets that may still hold one of the newest events."""
        self.searched = 0
        self.seen: Counter[str] = Counter()

    def read_further(self, deadline: float) -> None:
        """If it raises `BrokerError`, nothing has changed."""
        depth = max(1, _RECORDS_A_READ // len(self.wanted))
        if self._key is None:
            depth = min(depth, self._count)
        ranges = {
            each: OffsetRange(max(log.start, log.end - depth), log.end)
            for each, log in self.wanted.items()
        }
        admin = broker_for(self._source.connection).admin()
        for record in reversed(admin.read(ranges, max(deadline - time.monotonic(), 0.1))):
            events = shown_events(self._source, record, deadline - time.monotonic())
            self.seen.update(filter(None, (each.aggregate_id for each in events)))
            self._found[record.partition] += [e for e in reversed(events) if _has_key(e, self._key)]
            self._reached[record.partition] = record.timestamp
        self.searched += sum(read.end - read.start for read in ranges.values())
        left = {p: OffsetRange(self._unread[p].start, read.start) for p, read in ranges.items()}
        self.wanted = self._unread = _non_empty(self._unread | left)
        newest = list(islice(self._merged(), self._count))
        if len(newest) == self._count:
            last = _time_of(newest[-1])
            self.wanted = {
                each: log
                for each, log in self._unread.items()
                if len(self._found[each.number]) < self._count
                and self._reached.get(each.number, last + 1) > last
            }

    def newest_and_rest(self) -> tuple[list[ShownEvent], dict[int, int]]:
        merged = list(self._merged())
        records = {(e.record.partition, e.record.offset) for e in merged[: self._count]}
        newest, rest = [], {each.number: log.end for each, log in self._unread.items()}
        for event in merged:
            number, offset = event.record.partition, event.record.offset
            if (number, offset) in records:
                newest.append(event)
            else:
                rest[number] = max(rest.get(number, 0), offset + 1)
        return newest, rest

    def _merged(self) -> Iterator[ShownEvent]:
        """Merged, not sorted: a partition keeps its order, whatever its producers' clocks said."""
        yield from heapq.merge(*self._found.values(), key=_time_of, reverse=True)


def at_offset(source: EventSource, number: int, offset: int, timeout: float) -> list[ShownEvent]:
    wanted = {Partition(source.topic, number): OffsetRange(offset, offset + 1)}
    records = broker_for(source.connection).admin().read(wanted, timeout)
    return [event for record in records for event in shown_events(source, record, timeout / 2)]


class TopicFollower:
    """Yields each event that is written after it was created, once, for `tail --follow`."""

    def __init__(self, source: EventSource, key: str | None, timeout: float) -> None:
        self._source, self._key, self._timeout = source, key, timeout
        self.has_caught_up = True
        logs, _ = _offset_ranges(source, timeout)
        self._next = {each: offsets.end for each, offsets in logs.items()}

    def is_new(self, event: ShownEvent) -> bool:
        record = event.record
        return record.offset >= self._next.get(Partition(record.topic, record.partition), 0)

    def poll(self) -> Iterator[ShownEvent]:
        logs, _ = _offset_ranges(self._source, self._timeout)
        depth = max(1, _RECORDS_A_READ // len(logs))
        ranges = {}
        for partition, offsets in logs.items():
            start = min(max(self._next.get(partition, 0), offsets.start), offsets.end)
            ranges[partition] = OffsetRange(start, min(offsets.end, start + depth))
        admin = broker_for(self._source.connection).admin()
        unread = _non_empty(ranges)
        records = admin.read(unread, self._timeout) if unread else []
        self._next = {each: offsets.end for each, offsets in ranges.items()}
        self.has_caught_up = all(self._next[each] == offsets.end for each, offsets in logs.items())
        for record in records:
            for event in shown_events(self._source, record, self._timeout):
                if _has_key(event, self._key):
                    yield event


def _offset_ranges(
    source: EventSource, timeout: float
) -> tuple[dict[Partition, OffsetRange], list[Partition]]:
    """The offsets of the partitions that answer, and those that do not. It raises if none does."""
    try:
        logs = broker_for(source.connection).admin().offset_ranges([source.topic], timeout)
    except PartialAnswer as partial:
        if not partial.offset_ranges:
            raise
        return partial.offset_ranges, partial.missing
    if not logs:
        raise OperationRefused(f'The topic "{source.topic}" does not exist.')
    return logs, []


def _non_empty(ranges: dict[Partition, OffsetRange]) -> dict[Partition, OffsetRange]:
    return {
        partition: offsets for partition, offsets in ranges.items() if offsets.start < offsets.end
    }


def _has_key(event: ShownEvent, key: str | None) -> bool:
    return key is None or event.aggregate_id == printable(key, 255)


def _time_of(event: ShownEvent) -> int:
    return event.record.timestamp


def _read(source: EventSource, record: Record, deadline: float) -> list[Message]:
    while True:
        try:
            return list(format_for(source.connection, source.aggregate).read(record))
        except FormatUnavailable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)


def _undecoded(record: Record, problem: str) -> ShownEvent:
    key = likely_id(record.key)
    return ShownEvent(
        record=record,
        aggregate_id=None if key is None else printable(key, 255),
        headers=_printable_headers(record, Message("", None, None)),
        data=record.value,
        problem=printable(problem, 1000),
    )


def _printable_headers(record: Record, message: Message) -> list[tuple[str, str]]:
    headers = list(text_headers(record, message).items())[:100]
    return [(printable(name, 255), printable(value, 1000)) for name, value in headers]
