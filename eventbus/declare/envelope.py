"""An event together with its metadata and its position in the log."""

import uuid
from collections.abc import Mapping
from datetime import datetime
from typing import Generic, TypeVar

import msgspec

E_co = TypeVar("E_co", covariant=True)

# Part of every idempotency key and inbox row: changing it would repeat effects.
_KEY_NAMESPACE = uuid.UUID("6c0f3c1e-5a55-4d0b-9b0e-3f6f6f1b7a01")


class Envelope(msgspec.Struct, Generic[E_co], frozen=True, kw_only=True):
    """An event with its metadata, which a handler gets when it is annotated `Envelope[...]`.

    ```python
    @handler("order")
    def charge(envelope: Envelope[OrderPlaced]) -> None:
        gateway.charge(envelope.event.total, idempotency_key=envelope.idempotency_key)
    ```
    """

    event: E_co
    """The event itself, or for `Envelope[dict]` its data."""
    id: str
    """The producer's id for the event, or one made from its position if it has none."""
    source: str
    """Who published it: for eventbus, the publisher's `SERVICE`. Empty if unknown."""
    type: str
    """The event's name on the wire, such as "order.placed"."""
    aggregate_type: str
    """The kind of thing that the event is about, such as "order"."""
    aggregate_id: str | None
    """Which one it is about, such as "o-17". None if the record has no key."""
    time: datetime | None
    """When the event happened, or else when its record was written. None if neither is known."""
    headers: Mapping[str, str]
    """The record's headers as text, with those that its format keeps inside the value."""
    correlation_id: str | None
    """The id that the events of one request share with all that they cause."""
    causation_id: str | None
    """The id of the event whose handler published this one."""
    topic: str
    """The topic that the record was read from."""
    partition: int
    """The number of its partition."""
    offset: int
    """Its place in that partition."""
    attempt: int
    """1 for the first call. The count starts again after a restart or a rebalance."""
    subscriber: str
    """The name of the subscriber that is handling it."""
    handler: str
    """The name of the handler that is being called."""
    renamed_from: str | None = None
    """The handler's first name, if it has been renamed."""
    tenant: str | None = None
    """The text of the connection's `TENANT_HEADER`, if that is set and the event has it."""
    id_scope: str | None = None
    """The topic, if the handler has several aggregates and `id` may be unique only in one."""

    @property
    def idempotency_key(self) -> str:
        """For outside calls: the same in every retry and replay, and different for each handler."""
        handler = self.renamed_from or self.handler
        return str(delivery_uuid(self.subscriber, handler, self.source, self.id, self.id_scope))


def delivery_uuid(
    subscriber: str, handler: str, source: str, event_id: str, scope: str | None = None
) -> uuid.UUID:
    parts = (subscriber, handler, source, event_id)
    return uuid.uuid5(_KEY_NAMESPACE, ascii(parts if scope is None else (*parts, scope)))
