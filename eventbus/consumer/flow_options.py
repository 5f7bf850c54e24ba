"""Finds `wait`, `debounce` and `rate` options that cannot work where they were put."""

from collections.abc import Iterator, Mapping, Sequence

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler


def flow_errors(
    topics: Mapping[str, Sequence[Handler]], connection: Connection
) -> Iterator[ConfigurationError]:
    """`topics` has one subscriber's handlers."""
    for topic, handlers in topics.items():
        for handler in handlers:
            yield from _combination_errors(handler)
            yield from _scope_errors(handler, connection)
            other = next((each for each in handlers if each is not handler), None)
            if handler.policy.debounce and other is not None:
                yield ConfigurationError(
                    "E151",
                    f"{handler.name} has debounce=, which would hold up {other.name}: both take "
                    f'events of "{topic}" in the subscriber "{handler.subscriber.name}".',
                    'Give it a subscriber of its own, with @Subscriber("name").handler(...).',
                )


def _combination_errors(handler: Handler) -> Iterator[ConfigurationError]:
    policy = handler.policy
    if policy.wait and policy.debounce:
        yield ConfigurationError(
            "E150",
            f"{handler.name} has both wait= and debounce=, which each say when an event runs.",
            "Remove one of them.",
        )
    elif policy.wait and not policy.batch:
        yield ConfigurationError(
            "E150",
            f"{handler.name} has wait=, but no batch to wait for.",
            "Add batch= and take a list. To run only an aggregate's newest event, use debounce=.",
        )


def _scope_errors(handler: Handler, connection: Connection) -> Iterator[ConfigurationError]:
    policy, subscriber = handler.policy, handler.subscriber
    if subscriber.ordering != "key" and (policy.debounce or policy.rate_per == "aggregate"):
        option = "debounce=" if policy.debounce else 'Rate(per="aggregate")'
        yield ConfigurationError(
            "E152",
            f"{handler.name} has {option}, which needs each aggregate's events kept apart, but the "
            f'subscriber "{subscriber.name}" has ordering="{subscriber.ordering}".',
            'Put it in a subscriber with ordering="key", which is the default.',
        )
    if policy.rate_per == "tenant" and connection.tenant_header is None:
        yield ConfigurationError(
            "E153",
            f'{handler.name} has Rate(per="tenant"), but no header is known to name the tenant.',
            f'Set EVENTBUS["{connection.alias}"]["TENANT_HEADER"].',
        )
