"""The one place where an event becomes a record."""

import functools
import uuid
from collections.abc import Mapping
from datetime import datetime

import msgspec

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.declare.events import TOMBSTONE, Event, Tombstone, aggregate_id_of, validate_event
from eventbus.formats import format_for, key_for
from eventbus.formats.base import Draft
from eventbus.formats.tenants import tenant_in
from eventbus.formats.tombstones import write_tombstone
from eventbus.outbox import EventTooLarge, InvalidEvent
from eventbus.outbox.inheritance import inherit, transaction_correlation_id
from eventbus.outbox.topics import size_limit
from eventbus.outbox.validation import encoded, require_readable
from eventbus.text import plain_text
from eventbus.tracing.context import checked_headers, overlaid
from eventbus.tracing.spans import traced_draft

# The most that Kafka adds around a lone record, and around each of its headers.
_RECORD_FRAMING = 100
_HEADER_FRAMING = 6


class PreparedRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A record that is known to fit its topic, with what its outbox row needs besides."""

    record: OutgoingRecord
    event_id: str
    event_type: str
    tenant: str | None = None
    schedule_id: bytes | None = None


def prepare_record(
    event: Event,
    connection: Connection,
    headers: Mapping[str, str] | None,
    time: datetime,
    database: str | None = None,
    *,
    check: bool = True,
) -> PreparedRecord:
    """Validates the event, gives it a new id, and encodes it in its aggregate's format.

    `database` is the one whose transaction the event is published in. Without `check`, an
    event that its class cannot read back is let through, as another service's would be.
    """
    draft = _draft(event, connection, headers, time, database)
    if check:
        require_readable(event, draft, connection)
    draft = traced_draft(draft, connection)
    if type(event) is Tombstone:
        value, written = write_tombstone(draft, connection)
    else:
        value, written = format_for(connection, draft.aggregate_type).write(draft)
    key = key_for(connection, draft.aggregate_type, draft.aggregate_id)
    record = OutgoingRecord(draft.topic, key, value, written, draft.id)
    require_fit(record, draft.type, connection)
    tenant = tenant_in(connection.tenant_header, draft.headers)
    return PreparedRecord(record=record, event_id=draft.id, event_type=draft.type, tenant=tenant)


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
    event: Event,
    connection: Connection,
    headers: Mapping[str, str] | None,
    time: datetime,
    database: str | None,
) -> Draft:
    if not isinstance(event, Event):
        given = f"the class {event.__name__}" if isinstance(event, type) else type(event).__name__
        raise TypeError(f"Only an instance of an eventbus.Event can be published, not {given}.")
    event_type, aggregate_type = _names_of(event)
    data, aggregate_id = encoded(event), aggregate_id_of(event)
    id = str(uuid.uuid4())
    inherited = inherit(connection, aggregate_id)
    return Draft(
        id=id,
        source=connection.service,
        type=event_type,
        aggregate_type=aggregate_type,
        aggregate_id=aggregate_id,
        time=time,
        data=data,
        event=event,
        topic=connection.topic_of(aggregate_type),
        headers=overlaid(inherited.headers, checked_headers(headers)),
        correlation_id=inherited.correlation_id or transaction_correlation_id(database, id),
        causation_id=inherited.causation_id,
    )


def _names_of(event: Event) -> tuple[str, str]:
    """The event's type and its aggregate's."""
    if type(event) is Tombstone:
        if event.aggregate_id is None or not isinstance(event.aggregate_type, str):
            raise InvalidEvent(
                "A Tombstone must say which key of which topic it deletes, as in "
                'Tombstone(aggregate_type="order", aggregate_id="o-1").'
            )
        return TOMBSTONE, plain_text(event.aggregate_type)
    return _names_of_class(type(event))


@functools.cache
def _names_of_class(cls: type[Event]) -> tuple[str, str]:
    validate_event(cls)
    wire = cls.__wire__
    assert wire.name is not None and wire.aggregate is not None
    return wire.name, wire.aggregate
