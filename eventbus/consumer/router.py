"""Decodes a record's envelope, and makes a delivery for each handler that wants its event."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from eventbus.brokers.shortcuts import RouteFinder
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Record, TypeHeaders, key_text
from eventbus.core.retry import RetryPolicy
from eventbus.core.work import (
    Delivery,
    DirectRoute,
    HandlerPolicy,
    Route,
    RoutingDeferred,
    lane_key,
)
from eventbus.declare.annotations import HandlerSignature
from eventbus.declare.handlers import Handler
from eventbus.declare.registry import declared_events
from eventbus.formats import format_for
from eventbus.formats.base import TOMBSTONE, UNTYPED, DecodeError, FormatUnavailable, Message
from eventbus.formats.detection import AutoDetectedFormat
from eventbus.formats.payloads import untyped_error, with_data
from eventbus.formats.tenants import tenant_of
from eventbus.models import DeadLetter
from eventbus.text import printable

logger = logging.getLogger("eventbus")

_MOST_UNKNOWN_TYPES = 50
_MOST_UNWANTED_TYPES = 1000
UNREADABLE = "(decoding)"
"""The handler of a record that cannot be decoded. It always fails, which makes a dead letter."""


class _TopicRoutes:
    """The names of a topic's handlers, by event type, always in the order declared."""

    def __init__(self, config: SubscriberConfig, handlers: Sequence[Handler]) -> None:
        self.raw = tuple(each.name for each in handlers if each.signature.shape == "record")
        """Those that take undecoded records."""
        decoding = [each for each in handlers if each.signature.shape != "record"]
        format = format_for(config.connection, decoding[0].aggregate) if decoding else None
        self.read = format.read if format else _read_nothing
        self.cloudevents = format if isinstance(format, AutoDetectedFormat) else None
        self.unwanted: dict[TypeHeaders, str] = {}
        """The types that no handler wants, by the headers from which the broker can tell them."""
        self._passed_over_types: set[str] = set()
        self.for_other_types = tuple(
            each.name for each in handlers if each.signature.events is None
        )
        types = {TOMBSTONE, *(name for each in handlers for name in each.signature.events or ())}
        self.by_type = {
            name: tuple(each.name for each in handlers if _wants(each, name)) for name in types
        }
        if any(each.signature.events for each in handlers):
            # An event without a type may be one of theirs, so it cannot be passed over.
            self.by_type[UNTYPED] = (*self.for_other_types, UNREADABLE)

    def note_unwanted(self, record: Record, event_type: str) -> None:
        seen = self._passed_over_types
        if event_type in seen or len(seen) >= _MOST_UNWANTED_TYPES:
            return
        seen.add(event_type)
        if self.cloudevents and (headers := self.cloudevents.headers_of_type(record)):
            self.unwanted[headers] = event_type


def _wants(handler: Handler, event_type: str) -> bool:
    if handler.signature.events is None:
        return handler.signature.shape == "record" or event_type != TOMBSTONE
    return event_type in handler.signature.events


def _read_nothing(record: Record) -> Sequence[Message]:
    return ()


class Router:
    """The same record always gives the same deliveries, so a stored one can be made again.

    The loop routes fetched records, and the store thread routes rows.
    """

    def __init__(self, config: SubscriberConfig, *, warns: bool = True) -> None:
        self.passed_over = 0
        self._warns = warns
        self.unknown_types: dict[tuple[str, str], int] = {}
        self.on_passed_over: Callable[[Record, Message | None, int], None] | None = None
        self._subscriber = config.name
        self._declared_types = {
            name for cls in declared_events() for name in cls.__wire__.names
        } | {TOMBSTONE}
        self._topics = {
            topic: _TopicRoutes(config, handlers) for topic, handlers in config.topics.items()
        }
        self.unwanted = {name: topic.unwanted for name, topic in self._topics.items()}
        """For `Shortcuts`. It stays empty with `on_passed_over`, which must see every record."""
        self._ordering = config.subscriber.ordering
        self._by_key = self._ordering == "key"
        unreadable = Handler(
            subscriber=config.subscriber,
            aggregate="",
            target=self._raise_decode_error,
            signature=HandlerSignature("record"),
            policy=HandlerPolicy(
                name=UNREADABLE,
                pool="thread",
                retry=RetryPolicy(attempts=1, detect_outages=False),
                on_failure=config.subscriber.on_failure,
            ),
        )
        self.handlers = [*config.handlers, unreadable]
        self._renamed = {name: each.name for each in self.handlers for name in each.names}
        self.names = self._renamed.keys()
        self._tenant_header = config.connection.tenant_header
        self.route: Route = self._route_with_tenants if self._tenant_header else self._route

    def _route_with_tenants(self, record: Record) -> Sequence[Delivery]:
        deliveries = self._route(record)
        for delivery in deliveries:
            delivery.tenant = tenant_of(self._tenant_header, record, delivery.message)
        return deliveries

    def _route(self, record: Record) -> Sequence[Delivery]:
        topic = self._topics[record.topic]
        try:
            messages = topic.read(record)
        except FormatUnavailable as error:
            raise RoutingDeferred(error.retry_after) from error
        except Exception:
            return self._deliveries((*topic.raw, UNREADABLE), record)
        if len(messages) == 1:
            message = messages[0]
            names = topic.by_type.get(message.type, topic.for_other_types)
            if len(names) == 1 and self._by_key and (key := message.aggregate_id) is not None:
                return (Delivery(names[0], message.lane or key, record, message),)
        elif not messages:
            return self._deliveries(topic.raw, record)
        return [
            delivery
            for index, message in enumerate(messages)
            for delivery in self._deliveries(_names(topic, message, index), record, message, index)
        ]

    def route_finders(self, handlers: Collection[str]) -> dict[str, RouteFinder]:
        """By topic, for the types of event that one of these handlers wants, and no other does."""
        finders: dict[str, RouteFinder] = {}
        for name, topic in self._topics.items():
            routes = {
                event_type: DirectRoute(wanting[0], event_type, self._ordering, self.route)
                for event_type, wanting in topic.by_type.items()
                if len(wanting) == 1 and wanting[0] in handlers
            }
            if routes and topic.cloudevents:
                finders[name] = topic.cloudevents.finder(routes)
        return finders

    def count_left_out(self, topic: str, left_out: Sequence[TypeHeaders]) -> None:
        """For the unwanted records that the broker has passed over itself."""
        for headers, count in Counter(left_out).items():
            self._count_passed_over(topic, self.unwanted[topic][headers], count)

    def peers(self, delivery: Delivery) -> Sequence[str]:
        """Every handler that wants the delivery's event."""
        topic = self._topics[delivery.record.topic]
        if delivery.message is not None:
            return _names(topic, delivery.message, delivery.index)
        return (*topic.raw, UNREADABLE) if delivery.handler == UNREADABLE else topic.raw

    def deliveries_for_row(self, row: DeadLetter) -> Sequence[Delivery] | None:
        """What a stored row stands for today. None if no handler of its name takes the event."""
        deliveries = self.route(row.record)
        place = row.event_index, self._renamed.get(row.handler)
        if own := [each for each in deliveries if (each.index, each.handler) == place]:
            if row.edited_data is not None and own[0].message is not None:
                own[0].message = with_data(own[0].message, bytes(row.edited_data))
            return own
        if row.handler == UNREADABLE:
            served = {self._renamed.get(peer) for peer in row.peers}
            return [each for each in deliveries if each.handler not in served]
        return None

    def _deliveries(
        self, names: Sequence[str], record: Record, message: Message | None = None, index: int = 0
    ) -> list[Delivery]:
        if not names:
            if self.on_passed_over:
                self.on_passed_over(record, message, index)
            elif message is not None and not index:
                self._topics[record.topic].note_unwanted(record, message.type)
            self._count_passed_over(record.topic, None if message is None else message.type, 1)
            return []
        key = key_text(record.key) if message is None else message.lane or message.aggregate_id
        lane = lane_key(self._ordering, key, record.offset)
        return [
            Delivery(name, lane, record, message, index, step) for step, name in enumerate(names)
        ]

    def _count_passed_over(self, topic: str, event_type: str | None, count: int) -> None:
        self.passed_over += count
        if not self._warns or event_type is None or event_type in self._declared_types:
            return
        counts, key = self.unknown_types, (topic, printable(event_type, 255))
        if key in counts:
            counts[key] += count
        elif len(counts) < _MOST_UNKNOWN_TYPES:
            counts[key] = count
            text = (
                '%s passes over events of the type %r on "%s", which no event class declares. If '
                "a later deploy is to handle them, they will not come again."
            )
            logger.warning(text, self._subscriber, key[1], topic)

    def _raise_decode_error(self, record: Record) -> Any:
        for message in self._topics[record.topic].read(record):
            if message.type == UNTYPED:
                raise untyped_error(message)
        raise DecodeError("The record could not be read at first, but can be now. Replay it.")


def _names(topic: _TopicRoutes, message: Message, index: int) -> Sequence[str]:
    names = topic.by_type.get(message.type, topic.for_other_types)
    # A handler of undecoded records gets each record once, with its first event.
    return [name for name in names if name not in topic.raw] if index else names
