"""The one place where an event becomes a record."""

import uuid
from collections.abc import Mapping
from datetime import datetime

import msgspec

from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import Connection
from eventbus.declare.events import Event, aggregate_id_of, validate_event
from eventbus.formats import format_for, key_for
from eventbus.formats.base import Draft
from eventbus.formats.payloads import encode_event
from eventbus.formats.tenants import tenant_in
from eventbus.outbox import EventTooLarge
from eventbus.outbox.inheritance import inherit, transaction_correlation_id
from eventbus.outbox.topics import size_limit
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
) -> PreparedRecord:
    """Validates the event, gives it a new id, and encodes it in its aggregate's format.

    `database` is the one whose transaction the event is published in.
    """
    draft = traced_draft(_draft(event, connection, headers, time, database), connection)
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
    validate_event(type(event))
    wire = event.__wire__
    assert wire.name is not None and wire.aggregate is not None
    data, aggregate_id = encode_event(event), aggregate_id_of(event)
    id = str(uuid.uuid4())
    inherited = inherit(connection, aggregate_id)
    return Draft(
        id=id,
        source=connection.service,
        type=wire.name,
        aggregate_type=wire.aggregate,
        aggregate_id=aggregate_id,
        time=time,
        data=data,
        event=event,
        topic=connection.topic_of(wire.aggregate),
        headers=overlaid(inherited.headers, checked_headers(headers)),
        correlation_id=inherited.correlation_id or transaction_correlation_id(database, id),
        causation_id=inherited.causation_id,
    )
