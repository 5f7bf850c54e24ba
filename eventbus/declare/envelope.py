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
    """What a handler gets when it is annotated `Envelope[...]`."""

    event: E_co
    id: str
    """The producer's id for the event, or one made from its position if it has none."""
    source: str
    type: str
    aggregate_type: str
    aggregate_id: str | None
    time: datetime | None
    headers: Mapping[str, str]
    correlation_id: str | None
    causation_id: str | None
    topic: str
    partition: int
    offset: int
    attempt: int
    subscriber: str
    handler: str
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
