"""What a project's classes and handlers ask of a topic's records."""

import functools

from eventbus.conf import Connection
from eventbus.declare.events import TOMBSTONE
from eventbus.declare.registry import declared_events, resolve_all


class DeclaredReaders:
    """Lets a format leave a wrapper closed for a project that opens it itself.

    Each answer is found at first use, since every class is declared before a record is read.
    """

    def __init__(self, connection: Connection, aggregate_type: str) -> None:
        self._connection = connection
        self._topic = self._topic_of(aggregate_type)

    def has_type(self, event_type: str) -> bool:
        return event_type in self._fields

    def has_field(self, event_type: str, name: str) -> bool:
        return name in self._fields.get(event_type, ())

    @functools.cached_property
    def would_miss_tombstones(self) -> bool:
        """Whether a handler takes every event as a dictionary, and none takes a `Tombstone`."""
        wanted = [
            each.signature.events
            for handlers in resolve_all().handlers.values()
            for each in handlers
            if self._topic_of(each.aggregate) == self._topic and each.signature.shape != "record"
        ]
        return None in wanted and not any(TOMBSTONE in events for events in wanted if events)

    @functools.cached_property
    def _fields(self) -> dict[str, tuple[str, ...]]:
        return {
            name: cls.__struct_encode_fields__
            for cls in declared_events()
            if self._topic_of(cls.__wire__.aggregate or "") == self._topic
            for name in cls.__wire__.names
        }

    def _topic_of(self, aggregate_type: str) -> str:
        """One format reads a topic for all the aggregates that share it."""
        return self._connection.aggregate(aggregate_type).topic or aggregate_type
