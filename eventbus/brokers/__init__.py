"""Broker adapters, chosen by the scheme of the connection's URL."""

import functools
from importlib import import_module

from eventbus.brokers.base import Broker
from eventbus.brokers.in_tests import substitute
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError, suggest

# Each module has `connect(connection) -> Broker`, and is imported only when it is used.
_ADAPTERS = {
    "kafka": "eventbus.brokers.kafka",
    "embedded": "eventbus.brokers.embedded",
    "memory": "eventbus.brokers.memory",
    "nats": "eventbus.brokers.jetstream",
}


def broker_for(connection: Connection) -> Broker:
    return substitute(_configured(connection), connection)


@functools.cache
def _configured(connection: Connection) -> Broker:
    if connection.scheme not in _ADAPTERS:
        raise ConfigurationError(
            "E005",
            f'EVENTBUS["{connection.alias}"]["URL"] has the unknown scheme "{connection.scheme}".',
            suggest(connection.scheme, _ADAPTERS),
        )
    broker: Broker = import_module(_ADAPTERS[connection.scheme]).connect(connection)
    return broker
