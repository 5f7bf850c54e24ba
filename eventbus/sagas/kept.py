"""Stores an early event as a row, and gives it back as the delivery that it was."""

from collections.abc import Iterable
from contextvars import Context, copy_context

import msgspec
from django.db.models import Q

from eventbus.core.records import Record
from eventbus.core.work import Delivery
from eventbus.declare.events import Event
from eventbus.formats.base import Message
from eventbus.formats.context import event_id
from eventbus.models import KeptEvent
from eventbus.models.sagas import instance_id
from eventbus.outbox.api import publish
from eventbus.sagas.definition import SagaDefinition
from eventbus.tracing.context import handling


class _KeptDocument(msgspec.Struct, kw_only=True):
    """Version 1. The data is as the format read it, so no Schema Registry is needed again."""

    id: str
    type: str
    source: str
    time: str | None
    aggregate_id: str | None
    attributes: dict[str, str] | None
    data: bytes | None
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    headers: list[tuple[str, bytes | None]]
    before: bytes | None = None
    dialect: str | None = None
    column_types: dict[str, str] | None = None
    unavailable: tuple[str, ...] = ()


def document_of(delivery: Delivery) -> bytes:
    record, message = delivery.record, delivery.message
    document = _KeptDocument(
        id=event_id(record, message, delivery.index),
        type=message.type,
        source=message.source,
        time=message.time,
        aggregate_id=message.aggregate_id,
        attributes=message.attributes and dict(message.attributes),
        data=message.data,
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        timestamp=record.timestamp,
        key=record.key,
        headers=list(iter(record.headers)),
        before=message.before,
        dialect=message.dialect,
        column_types=message.column_types and dict(message.column_types),
        unavailable=message.unavailable,
    )
    return msgspec.msgpack.encode(document)


def delivery_of(row: KeptEvent, definition: SagaDefinition) -> Delivery:
    kept = msgspec.msgpack.decode(row.document, type=_KeptDocument)
    record = Record(
        kept.topic, kept.partition, kept.offset, kept.key, None, kept.headers, kept.timestamp
    )
    message = Message(
        type=kept.type,
        aggregate_id=kept.aggregate_id,
        data=kept.data,
        id=kept.id,
        source=kept.source,
        time=kept.time,
        attributes=kept.attributes,
        before=kept.before,
        dialect=kept.dialect,
        column_types=kept.column_types,
        unavailable=kept.unavailable,
    )
    handler = definition.handlers[row.aggregate_type]
    return Delivery(handler.name, kept.aggregate_id or kept.offset, record, message)


def lane_of(aggregate_type: str, delivery: Delivery) -> int:
    """An event with no aggregate id has no order, so it gets a lane of its own."""
    message = delivery.message
    name = message.aggregate_id or event_id(delivery.record, message, delivery.index)
    return instance_id(aggregate_type, name)


def of_classes(events: Iterable[type[Event]]) -> Q:
    """Selects the rows that this release can read as one of these."""
    condition = Q(pk__in=[])
    for cls in events:
        condition |= Q(aggregate_type=cls.__wire__.aggregate, event_type__in=cls.__wire__.names)
    return condition & Q(version=KeptEvent.VERSION)


def context_of(delivery: Delivery) -> Context:
    """What is published in it has this event's tenant and correlation id, and it as the cause."""
    context = copy_context()
    context.run(handling.set, delivery)
    return context


def queue_retry(row: KeptEvent, definition: SagaDefinition) -> None:
    """Has the saga's subscriber offer the row again. Call it in a transaction."""
    retry = definition.retry_event(key=row.key, kept_id=row.pk, lane=f"{row.key}/{row.pk}")
    using, context = definition.database, context_of(delivery_of(row, definition))
    context.run(publish, retry, using=using, connection=definition.connection.alias)
    KeptEvent.objects.using(using).filter(pk=row.pk).update(is_queued=True)
