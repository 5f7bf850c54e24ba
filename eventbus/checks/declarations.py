"""Checks event classes, handlers and subscribers, alone and against their connections."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec

from eventbus.brokers import broker_for
from eventbus.checks.connections import raised_by, valid_connections
from eventbus.conf import Connection, aliases
from eventbus.consumer.config import SubscriberConfig, config_of, shared_groups
from eventbus.consumer.flow_options import flow_errors
from eventbus.declare.annotations import same_wire_name
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.events import Event, dotted_name, validate_event
from eventbus.declare.registry import declared_events, resolve_all
from eventbus.declare.subscribers import SubscriberOptions, declared
from eventbus.executors import by_executor


def errors() -> Iterator[ConfigurationError]:
    events = declared_events()
    for cls in events:
        yield from raised_by(validate_event, cls)
        yield from _unreadable_fields(cls)
    for connection in [None, *valid_connections()]:
        yield from _shared_names(events, connection)
    yield from _subscriber_errors()


def _subscriber_errors() -> Iterator[ConfigurationError]:
    found = resolve_all()
    yield from found.errors
    for subscriber in declared.subscribers:
        if subscriber.name not in found.handlers:
            yield _unused(subscriber)
    connections = {connection.alias: connection for connection in valid_connections()}
    configs = []
    for handlers in filter(None, found.handlers.values()):
        subscriber = handlers[0].subscriber
        if (connection := connections.get(subscriber.connection)) is None:
            yield from _unknown_connection(subscriber)
            continue
        for executor, own in by_executor(handlers).items():
            yield from executor.check(own, connection)
        for handler in handlers:
            yield from raised_by(connection.topic_of, handler.aggregate)
        with contextlib.suppress(ConfigurationError):
            configs.append(config_of(handlers))
    yield from shared_groups(configs)
    for config in configs:
        yield from _impossible_start(config)
        yield from flow_errors(config.topics, config.connection)


def _unused(subscriber: SubscriberOptions) -> ConfigurationError:
    return ConfigurationError(
        "W101",
        f'Subscriber("{subscriber.name}") has no handlers, so it never runs and its options '
        "apply to nothing.",
        "Declare some with its .handler(...), or name it after the label of the app whose plain "
        "@handlers it should configure.",
    )


def _unknown_connection(subscriber: SubscriberOptions) -> Iterator[ConfigurationError]:
    with contextlib.suppress(ConfigurationError):
        if subscriber.connection not in (known := aliases()):
            yield ConfigurationError(
                "E001",
                f'The subscriber "{subscriber.name}" uses the connection '
                f'"{subscriber.connection}", which is not in EVENTBUS.',
                suggest(subscriber.connection, known),
            )


def _impossible_start(config: SubscriberConfig) -> Iterator[ConfigurationError]:
    if not isinstance(config.subscriber.start, datetime):
        return
    with contextlib.suppress(ConfigurationError):
        if not broker_for(config.connection).capabilities.seek_by_time:
            yield ConfigurationError(
                "E126",
                f'Subscriber("{config.name}") starts at a time, but the '
                f"{config.connection.scheme}:// broker cannot seek by time.",
                'Use start="earliest" or "latest" with this broker.',
            )


def _shared_names(
    events: Sequence[type[Event]], connection: Connection | None
) -> Iterator[ConfigurationError]:
    """Finds a wire name used twice in one aggregate or, given a connection, in one topic."""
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
