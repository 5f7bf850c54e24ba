"""From a published record back to its event."""

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.declare.events import Event
from eventbus.declare.registry import declared_events
from eventbus.formats import format_for
from eventbus.formats.payloads import decoder_for


def event_in(record: Record, connection: Connection) -> Event:
    """As a handler would get it, so that an event which cannot make the trip fails its test."""
    for cls in reversed(declared_events()):
        aggregate = cls.__wire__.aggregate
        if aggregate is None or _topic_of(aggregate, connection) != record.topic:
            continue
        (message,) = format_for(connection, aggregate).read(record)
        if message.type in cls.__wire__.names:
            event: Event = decoder_for(cls)(message)
            return event
    raise AssertionError(
        f'What was published to "{record.topic}" reads back as no declared event. Check the '
        'aggregate\'s "FORMAT" and "TYPE", or look at bus.records.'
    )


def _topic_of(aggregate: str, connection: Connection) -> str:
    return connection.prefixed(connection.aggregate(aggregate).topic or aggregate)
