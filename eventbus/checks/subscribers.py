"""Mistakes in handlers and subscribers, and between them and their connections."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from eventbus.brokers import broker_for
from eventbus.checks.connections import raised_by, valid_connections
from eventbus.conf import aliases
from eventbus.consumer.config import SubscriberConfig, config_of, shared_groups
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.registry import resolve_all
from eventbus.declare.subscribers import SubscriberOptions, declared
from eventbus.executors import celery


def errors() -> Iterator[ConfigurationError]:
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
        yield from celery.mistakes(handlers, connection)
        for handler in handlers:
            yield from raised_by(connection.topic_of, handler.aggregate)
        with contextlib.suppress(ConfigurationError):
            configs.append(config_of(handlers))
    yield from shared_groups(configs)
    for config in configs:
        yield from _impossible_start(config)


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
