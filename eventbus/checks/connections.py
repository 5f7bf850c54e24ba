"""Checks `settings.EVENTBUS`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec

from eventbus import conf
from eventbus.brokers import broker_for
from eventbus.brokers.base import Capabilities
from eventbus.conf import Connection, Topic, aliases, get_connection
from eventbus.declare.errors import ConfigurationError, nearest, suggest
from eventbus.declare.registry import declared_events
from eventbus.declare.subscribers import declared
from eventbus.executors.middleware import load_middleware
from eventbus.formats import format_for
from eventbus.outbox.channels import outbox_databases
from eventbus.outbox.topics import event_specs, schedule_specs, schedule_topics

P = ParamSpec("P")

_NOT_FOR_PRODUCTION = {
    "embedded": "The embedded broker forgets every event when it stops.",
    "memory": "Its events never leave the process that publishes them.",
}


def errors() -> Iterator[ConfigurationError]:
    yield from conf.configuration_errors()
    for connection in valid_connections():
        for load in (broker_for, load_middleware, outbox_databases, event_specs):
            yield from raised_by(load, connection)
        for topic in schedule_topics(connection).values():
            yield from raised_by(schedule_specs, connection, topic, compaction=True)
        for aggregate in connection.aggregates:
            yield from raised_by(connection.topic_of, aggregate)
            yield from raised_by(format_for, connection, aggregate)
        yield from _misspelt_aggregates(connection)
        yield from _mixed_formats(connection)
        yield from _unsupported_topics(connection)


def deploy_errors() -> Iterator[ConfigurationError]:
    for connection in valid_connections():
        if danger := _NOT_FOR_PRODUCTION.get(connection.scheme):
            yield ConfigurationError(
                "E010",
                f'EVENTBUS["{connection.alias}"]["URL"] is {connection.scheme}://, which is not '
                f"for production. {danger}",
                'Deploy with a real broker, as in "kafka://host:9092".',
            )


def _aggregates_in_use() -> set[str]:
    of_events = {cls.__wire__.aggregate for cls in declared_events()}
    return {name for name in of_events | {each.aggregate for each in declared.handlers} if name}


def _misspelt_aggregates(connection: Connection) -> Iterator[ConfigurationError]:
    # Warn only if a similar name exists, since events may be in a module that is not imported yet.
    used = _aggregates_in_use()
    for name in connection.aggregates:
        if name not in used and (meant := nearest(name, used - connection.aggregates.keys())):
            yield ConfigurationError(
                "W001",
                f'EVENTBUS["{connection.alias}"]["AGGREGATES"] has "{name}", to which no event '
                "or handler belongs.",
                f'Did you mean "{meant}"?',
            )


def _mixed_formats(connection: Connection) -> Iterator[ConfigurationError]:
    """Aggregates that share a topic must share a format, since each record is decoded once."""
    first: dict[str, str] = {}
    for name in sorted({*connection.aggregates, *_aggregates_in_use()}):
        topic = connection.aggregate(name).topic or name
        other = first.setdefault(topic, name)
        if _format_settings(connection.aggregate(name)) != _format_settings(
            connection.aggregate(other)
        ):
            yield ConfigurationError(
                "E011",
                f'The aggregates "{other}" and "{name}" share the topic "{topic}", but differ in '
                "how it is read.",
                'Give them the same "FORMAT", "TYPE", "TYPE_FROM", "ID_FROM", "KEY_TYPE" and '
                '"REPLICA_IDENTITY" in '
                f'EVENTBUS["{connection.alias}"]["AGGREGATES"], or a topic each.',
            )


def _format_settings(aggregate: conf.Aggregate) -> tuple[str | None, ...]:
    return (
        aggregate.format or "cloudevents",
        aggregate.type,
        aggregate.type_from,
        aggregate.id_from,
        aggregate.key_type,
        aggregate.replica_identity,
    )


def _unsupported_topics(connection: Connection) -> Iterator[ConfigurationError]:
    try:
        capabilities = broker_for(connection).capabilities
    except ConfigurationError:
        return  # `errors` has reported it.
    # Other brokers ignore declared topics, so that one settings file serves development too.
    if capabilities.manages_topics:
        for name, topic in connection.topics.items():
            yield from _unsupported_settings(capabilities, connection, name, topic)


def _unsupported_settings(
    capabilities: Capabilities, connection: Connection, name: str, topic: Topic
) -> Iterator[ConfigurationError]:
    path, broker = f'EVENTBUS["{connection.alias}"]["TOPICS"]["{name}"]', f"{connection.scheme}://"
    most, known = capabilities.max_partitions, capabilities.topic_settings
    if most is not None and (topic.partitions or 0) > most:
        yield ConfigurationError(
            "E040",
            f"{path} has {topic.partitions} partitions, "
            f"but a topic on {broker} has at most {most}.",
            f'Set "PARTITIONS" to {most}. Aggregates run in parallel within a partition too.',
        )
    if not capabilities.compaction and "compact" in str(topic.config.get("cleanup.policy")):
        yield ConfigurationError(
            "E041",
            f"{path} is compacted, which a topic on {broker} cannot be.",
            'Remove "cleanup.policy", and bound the topic with "retention.ms".',
        )
    for setting in topic.config:
        if known is not None and setting not in known:
            yield ConfigurationError(
                "E042",
                f'{path} has the setting "{setting}", which a topic on {broker} cannot have.',
                suggest(setting, known),
            )


def raised_by(
    action: Callable[P, object], *args: P.args, **kwargs: P.kwargs
) -> Iterator[ConfigurationError]:
    try:
        action(*args, **kwargs)
    except ConfigurationError as error:
        yield error


def valid_connections() -> list[Connection]:
    """The connections whose settings can be read. `errors` reports the others."""
    found = []
    with contextlib.suppress(ConfigurationError):
        for alias in aliases():
            with contextlib.suppress(ConfigurationError):
                found.append(get_connection(alias))
    return found
