"""The one place where an event becomes a record."""

import uuid
from collections.abc import Mapping
from datetime import datetime

import msgspec

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.declare.events import Event, aggregate_id_of, validate_event
from eventbus.formats import format_for
from eventbus.formats.base import Draft
from eventbus.formats.context import event_id, lineage, text_headers
from eventbus.formats.payloads import encode_event
from eventbus.outbox import EventTooLarge
from eventbus.outbox.topics import size_limit
from eventbus.tracing.context import handling, members
from eventbus.tracing.spans import traced_draft

# The most that Kafka adds around a lone record, and around each of its headers.
_RECORD_FRAMING = 100
_HEADER_FRAMING = 6


class PreparedRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A record that is known to fit its topic, with what its outbox row needs besides."""

    record: OutgoingRecord
    event_id: str
    event_type: str
    schedule_id: bytes | None = None


def prepare_record(
    event: Event, connection: Connection, headers: Mapping[str, str] | None, time: datetime
) -> PreparedRecord:
    """Validates the event, gives it a new id, and encodes it in its aggregate's format."""
    draft = traced_draft(_draft(event, connection, headers or {}, time), connection)
    value, written = format_for(connection, draft.aggregate_type).write(draft)
    key = None if draft.aggregate_id is None else draft.aggregate_id.encode()
    record = OutgoingRecord(draft.topic, key, value, written, draft.id)
    require_fit(record, draft.type, connection)
    return PreparedRecord(record=record, event_id=draft.id, event_type=draft.type)


def require_fit(record: OutgoingRecord, event_type: str, connection: Connection) -> None:
    size = _RECORD_FRAMING + len(record.key or b"") + len(record.value or b"")
    for name, value in record.headers:
        size += _HEADER_FRAMING + len(name.encode()) + len(value or b"")
    if size > (limit := size_limit(connection, record.topic)):
        raise EventTooLarge(
            f'This "{event_type}" takes {size:,} bytes with its key and headers, and the limit of '
            f'the topic "{record.topic}" is {limit:,}. Publish a reference to the data, or raise '
            'both "max.message.bytes" in the topic\'s declaration and "message.max.bytes" in '
            "OPTIONS.",
            size,
            limit,
        )


def _draft(
    event: Event, connection: Connection, headers: Mapping[str, str], time: datetime
) -> Draft:
    if not isinstance(event, Event):
        given = f"the class {event.__name__}" if isinstance(event, type) else type(event).__name__
        raise TypeError(f"Only an instance of an eventbus.Event can be published, not {given}.")
    validate_event(type(event))
    _validate_headers(headers)
    wire = event.__wire__
    assert wire.name is not None and wire.aggregate is not None
    aggregate_id = aggregate_id_of(event)
    correlation_id, causation_id = _lineage(aggregate_id)
    return Draft(
        id=str(uuid.uuid4()),
        source=connection.service,
        type=wire.name,
        aggregate_type=wire.aggregate,
        aggregate_id=aggregate_id,
        time=time,
        data=encode_event(event),
        topic=connection.topic_of(wire.aggregate),
        headers=headers,
        correlation_id=correlation_id,
        causation_id=causation_id,
    )


def _validate_headers(headers: Mapping[str, str]) -> None:
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a dictionary, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A header's name must be printable text, unlike {name!r}.")
        if not isinstance(value, str):
            raise TypeError(f'The header "{name}" must be a str, not {type(value).__name__}.')


def _lineage(aggregate_id: str | None) -> tuple[str | None, str | None]:
    """The correlation and causation ids for an event that a handler publishes.

    In a batch, the cause is the last event of the same aggregate, if there is one.
    """
    if (unit := handling.get()) is None:
        return None, None
    causes = members(unit)
    if len(causes) > 1:
        causes = [
            each
            for each in causes
            if aggregate_id is not None and getattr(each.message, "aggregate_id", 0) == aggregate_id
        ]
    if not causes:
        return None, None
    cause = causes[-1]
    cause_id = event_id(cause.record, cause.message, cause.index)
    if cause.message is None:
        return cause_id, cause_id
    return lineage(text_headers(cause.record, cause.message))[0] or cause_id, cause_id
