"""What the journal stores, as MessagePack arrays. A later version may only append fields."""

from enum import StrEnum, auto

import msgspec

from eventbus.conf import Connection
from eventbus.core.records import Record, key_text
from eventbus.formats import format_for
from eventbus.formats.base import Message
from eventbus.formats.context import event_id, lineage, text_headers
from eventbus.formats.keys import likely_id
from eventbus.text import printable

VERSION = 1
MAX_ID = 255
MAX_ERROR = 500
NOT_STORED = -1
"""The partition and the offset of a record whose place in the broker is not known."""

_NO_MESSAGE = Message("", None, None)


class EntryKind(StrEnum):
    # The scheduler has read the event's schedule.
    SCHEDULED = auto()
    # It has read a schedule or a cancellation, which ends any earlier schedule of that id. The
    # entry's `event` is that record: its id is the `schedule_name`, and `cited_as` is the id of
    # the event that it schedules.
    REVISED = auto()
    # The broker has confirmed the event, to the relay or to the scheduler.
    PUBLISHED = auto()
    # No handler of the subscriber takes the event.
    PASSED_OVER = auto()
    # In memory, behind a slow or failing event of its lane.
    WAITING = auto()
    # In the database, behind a dead letter or a slow event.
    HELD = auto()
    # The call has not ended within its `timeout`, or ten seconds.
    RUNNING = auto()
    # It is to be called again later, and has used no attempt.
    DEFERRED = auto()
    # Its batch has failed, and is run again in parts.
    SPLIT = auto()
    RETRYING = auto()
    # For good.
    FAILED = auto()
    DONE = auto()
    # `dedupe` has found it in the inbox, so the handler was not called.
    DUPLICATE = auto()
    # `debounce` has a newer event of the aggregate, so the handler was not called.
    SUPERSEDED = auto()


class EventFacts(msgspec.Struct, array_like=True, gc=False):
    """All that the journal keeps of an event. Its texts are shortened and printable."""

    id: str
    source: str = ""
    type: str = ""
    aggregate_type: str = ""
    aggregate_id: str | None = None
    correlation_id: str | None = None
    causation_id: str | None = None
    topic: str = ""
    partition: int = NOT_STORED
    offset: int = NOT_STORED
    index: int = 0
    timestamp: int = -1
    """The record's, in milliseconds."""
    cited_as: str | None = None
    """The causation id that a handler of undecoded records gives its events, if not `id`."""


class JournalEntry(msgspec.Struct, array_like=True, gc=False):
    """One thing that happened to one event. Times are seconds since the epoch."""

    kind: str
    """An `EntryKind`, unless a later version wrote it."""
    at: float
    event: EventFacts
    subscriber: str = ""
    handler: str = ""
    attempt: int = 0
    seconds: float | None = None
    """How long the call took."""
    error: str = ""
    due: float | None = None
    """When the next attempt or the schedule is due."""
    batch: int = 0
    """How many events the call had, if the handler takes batches."""
    stored: bool = False
    """It ran from the database: replayed, or after being held."""
    schedule: str | None = None
    """See `schedule_name`."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, JournalEntry]).decode


def write_entry(entry: JournalEntry) -> bytes:
    return _encode((VERSION, entry))


def read_entry(document: bytes | memoryview) -> JournalEntry | None:
    """None if this version cannot read it."""
    try:
        version, entry = _decode(document)
    except msgspec.DecodeError:
        return None
    return entry if version == VERSION else None


def schedule_name(topic: str, schedule_id: bytes) -> str:
    """A schedule's id is unique only within its topic."""
    return f"{topic}/{shown_id(key_text(schedule_id) or '')}"


def shown_id(text: str) -> str:
    """As the journal and the dead letters store an id."""
    if len(text) <= MAX_ID and text.isprintable():
        return text
    return printable(text, MAX_ID)


def facts_of(
    record: Record, message: Message | None, index: int, aggregate_type: str
) -> EventFacts:
    """Without a `message`, they are those of a record that cannot be read."""
    aggregate_id = message.aggregate_id if message else likely_id(record.key)
    known = message or _NO_MESSAGE
    correlation_id, causation_id = lineage(text_headers(record, known))
    return EventFacts(
        shown_id(event_id(record, message, index)),
        shown_id(known.source),
        shown_id(known.type),
        aggregate_type,
        aggregate_id and shown_id(aggregate_id),
        correlation_id and shown_id(correlation_id),
        causation_id and shown_id(causation_id),
        record.topic,
        record.partition,
        record.offset,
        index,
        record.timestamp,
    )


def decoded_facts(connection: Connection, record: Record) -> EventFacts:
    """Those of the record's first event. It never waits and never raises."""
    aggregate_type = aggregate_type_of(connection, record.topic)
    try:
        message = format_for(connection, aggregate_type).read(record)[0]
    except Exception:
        return facts_of(record, None, 0, aggregate_type)
    return facts_of(record, message, 0, aggregate_type)


def aggregate_type_of(connection: Connection, topic: str) -> str:
    """The reverse of `Connection.topic_of`."""
    for name, aggregate in connection.aggregates.items():
        if aggregate.topic and connection.prefixed(aggregate.topic) == topic:
            return name
    return topic.removeprefix(connection.prefixed(""))
