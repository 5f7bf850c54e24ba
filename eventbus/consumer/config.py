"""A subscriber's declarations joined with its connection's settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from eventbus.conf import Connection, get_connection
from eventbus.consumer.flow_options import flow_errors
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.handlers import Handler
from eventbus.declare.registry import subscribed_handlers
from eventbus.declare.subscribers import SubscriberOptions


@dataclass(frozen=True)
class SubscriberConfig:
    subscriber: SubscriberOptions
    connection: Connection
    topics: Mapping[str, Sequence[Handler]]
    """Each topic's handlers, in the order declared."""
    is_declared: bool = False
    """True for `@handler`s, and False for a `subscribe()` call."""

    @property
    def name(self) -> str:
        return self.subscriber.name

    @property
    def group(self) -> str:
        connection = self.connection
        return connection.prefixed(self.subscriber.group or f"{connection.service}.{self.name}")

    @property
    def is_saga(self) -> bool:
        return any(handler.saga is not None for handler in self.handlers)

    @property
    def handlers(self) -> list[Handler]:
        """Each handler once, although it may be in several topics."""
        named = {handler.name: handler for own in self.topics.values() for handler in own}
        return list(named.values())


def subscriber_configs(names: Sequence[str] = ()) -> list[SubscriberConfig]:
    """For the named subscribers, or for all. Raises `ConfigurationError`."""
    found = {name: config_of(handlers) for name, handlers in subscribed_handlers().items()}
    if error := next(shared_groups(found.values()), None):
        raise error
    for config in found.values():
        if error := next(flow_errors(config.topics, config.connection), None):
            raise error
    for name in names:
        if name not in found:
            raise ConfigurationError(
                "E125", f'No subscriber is named "{name}".', suggest(name, found)
            )
    return [found[name] for name in dict.fromkeys(names or sorted(found))]


def shared_groups(among: Iterable[SubscriberConfig]) -> Iterator[ConfigurationError]:
    """An error for each subscriber whose consumer group an earlier one already has."""
    groups: dict[tuple[str, ...], SubscriberConfig] = {}
    for config in among:
        # In the database, a partition's rows are known by group and topic, whatever the broker.
        keys = [(config.connection.database, config.group, topic) for topic in config.topics]
        others = [groups.setdefault((config.connection.url, config.group), config)]
        others += [groups.setdefault(key, config) for key in keys]
        if other := next((each for each in others if each is not config), None):
            yield ConfigurationError(
                "E124",
                f'The subscribers "{other.name}" and "{config.name}" share the group '
                f'"{config.group}", so each would miss the events that the other gets.',
                "Give each its own group=.",
            )


def config_of(handlers: Sequence[Handler]) -> SubscriberConfig:
    subscriber = handlers[0].subscriber
    connection = get_connection(subscriber.connection)
    topics: dict[str, list[Handler]] = {}
    for handler in handlers:
        own = topics.setdefault(connection.topic_of(handler.aggregate), [])
        if own and own[-1].name == handler.name:
            own[-1] = _merged(own[-1], handler)
        else:
            own.append(handler)
    return SubscriberConfig(subscriber, connection, topics, is_declared=True)


def _merged(first: Handler, second: Handler) -> Handler:
    """One function's handlers of two aggregates that share a topic, so that it is called once."""
    events = {**(second.signature.events or {}), **(first.signature.events or {})}
    return replace(first, signature=replace(first.signature, events=events))
