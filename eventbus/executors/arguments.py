"""Builds what a handler's annotation asks for."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eventbus.conf import get_connection
from eventbus.core.records import unpacked
from eventbus.core.work import Delivery, RawEvent
from eventbus.declare.envelope import Envelope
from eventbus.declare.handlers import Handler
from eventbus.formats.base import DecodeError, Message
from eventbus.formats.context import event_id, event_time, lineage, text_headers
from eventbus.formats.payloads import Decoder, clean_decoder_for, decoder_for
from eventbus.formats.tenants import tenant_of
from eventbus.store.inbox import id_scope


class Arguments:
    """`build` gives the handler's own shape. Any of these may raise `DecodeError`."""

    def __init__(self, handler: Handler, tenant_header: str | None) -> None:
        self._handler = handler
        self._tenant_header = tenant_header
        events = handler.signature.events
        self._decoders: Mapping[str, Callable[[Message], Any]] = (
            defaultdict(lambda: decoder_for(None))
            if events is None
            else {name: decoder_for(cls) for name, cls in events.items()}
        )
        self._spanned = _spanned_events(handler) if handler.spans else None
        self.build: Callable[[Delivery], Any] = getattr(self, handler.signature.shape)

    def record(self, delivery: Delivery) -> Any:
        return unpacked(delivery.record)

    def event(self, delivery: Delivery) -> Any:
        message = delivery.message
        if self._spanned is None:
            return self._decoders[message.type](message)
        _, decode = self._spanned[delivery.record.topic, message.type]
        return decode(message)

    def builder_for_raw_events(self) -> Callable[[RawEvent], Any]:
        """Like `event`, for a handler that takes event classes of one aggregate."""
        events = self._handler.signature.events or {}
        decoders = {name: clean_decoder_for(cls) for name, cls in events.items()}

        def build(raw: RawEvent) -> Any:
            event = decoders[raw.route.type](raw.value)
            return self.event(raw.delivery) if event is None else event

        return build

    def envelope(self, delivery: Delivery) -> Envelope[Any]:
        record, message = delivery.record, delivery.message
        headers, time = text_headers(record, message), None
        if self._handler.signature.shape == "envelope":
            time = event_time(record, message)
        else:
            # Only middleware is asking, and must not fail an event that the handler can read.
            with contextlib.suppress(DecodeError):
                time = event_time(record, message)
        correlation_id, causation_id = lineage(headers)
        return Envelope(
            event=self.event(delivery),
            id=event_id(record, message, delivery.index),
            source=message.source,
            type=message.type,
            aggregate_type=self._aggregate_type(delivery),
            aggregate_id=message.aggregate_id,
            time=time,
            headers=headers,
            correlation_id=correlation_id,
            causation_id=causation_id,
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            attempt=delivery.attempt,
            subscriber=self._handler.subscriber.name,
            handler=self._handler.name,
            renamed_from=next(iter(self._handler.former_names), None),
            tenant=self.tenant(delivery),
            id_scope=id_scope(self._handler, delivery),
        )

    def tenant(self, delivery: Delivery) -> str | None:
        return tenant_of(self._tenant_header, delivery.record, delivery.message)

    def _aggregate_type(self, delivery: Delivery) -> str:
        if self._spanned is None:
            return self._handler.aggregate
        aggregate, _ = self._spanned[delivery.record.topic, delivery.message.type]
        return aggregate


def _spanned_events(handler: Handler) -> dict[tuple[str, str], tuple[str, Decoder]]:
    """The aggregate and decoder for each topic and type. Aggregates may use the same type names."""
    connection = get_connection(handler.subscriber.connection)
    found: dict[tuple[str, str], tuple[str, Decoder]] = {}
    for aggregate, signature in handler.signatures.items():
        for name, cls in (signature.events or {}).items():
            found.setdefault((connection.topic_of(aggregate), name), (aggregate, decoder_for(cls)))
    return found


class LazyEnvelopes(Sequence[Envelope[Any]]):
    """A call's envelopes, each decoded when middleware or the handler first asks for it."""

    def __init__(self, arguments: Arguments, deliveries: Sequence[Delivery]) -> None:
        self._arguments = arguments
        self._deliveries = deliveries
        self.decoded: dict[Delivery, Envelope[Any]] = {}

    def __len__(self) -> int:
        return len(self._deliveries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        delivery = self._deliveries[index]
        if delivery not in self.decoded:
            self.decoded[delivery] = self._arguments.envelope(delivery)
        return self.decoded[delivery]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} envelopes>"
