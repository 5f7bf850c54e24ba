"""Mistakes in event classes, whether or not a handler takes them."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eventbus.checks.connections import raised_by, valid_connections
from eventbus.conf import Connection
from eventbus.declare.annotations import same_wire_name
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event, dotted_name, validate_event
from eventbus.declare.registry import declared_events


def errors() -> Iterator[ConfigurationError]:
    events = declared_events()
    for cls in events:
        yield from raised_by(validate_event, cls)
        yield from _unreadable_fields(cls)
    yield from _shared_names(events, None)
    for connection in valid_connections():
        yield from _shared_names(events, connection)


def _shared_names(
    events: Sequence[type[Event]], connection: Connection | None
) -> Iterator[ConfigurationError]:
    """Within an aggregate, or on a connection, within a topic."""
    first: dict[tuple[str, str], type[Event]] = {}
    for cls in events:
        if (aggregate := cls.__wire__.aggregate) is None:
            continue
        topic = connection.aggregate(aggregate).topic if connection else None
        scope = topic or aggregate
        for name in cls.__wire__.names:
            if (other := first.setdefault((scope, name), cls)) is not cls:
                yield same_wire_name(name, other, cls)


def _unreadable_fields(cls: type[Event]) -> Iterator[ConfigurationError]:
    try:
        # Unlike making a decoder, this visits every nested type and tells of those it cannot read.
        msgspec.json.schema(cls, schema_hook=_refuse)
    except NameError as error:
        yield ConfigurationError(
            "E105",
            f"The fields of {dotted_name(cls)} cannot be read: {error}.",
            "Import what they name at the top of the module, outside `if TYPE_CHECKING`.",
        )
    except TypeError as error:
        yield ConfigurationError(
            "E105",
            f"{dotted_name(cls)} has a field that cannot be read from JSON: "
            f"{str(error).rstrip('.')}.",
            "Use numbers, text, Decimal, UUID, dates, enums, structs and collections of those. "
            "For a model, carry its primary key.",
        )


def _refuse(kind: type) -> dict[str, Any]:
    if kind is object:
        return {}
    raise TypeError(f"{dotted_name(kind)} is not plain data")
