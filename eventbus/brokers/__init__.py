"""Broker adapters, chosen by the scheme of the connection's URL."""

import functools
from importlib import import_module

from eventbus.conf import Connection
from eventbus.declare.errors import Mistake, suggest
from eventbus.ports.broker import Broker

# Each module has `connect(connection) -> Broker`, and is imported only when it is used.
_ADAPTERS = {
    "kafka": "eventbus.brokers.kafka",
    "embedded": "eventbus.brokers.embedded",
    "memory": "eventbus.brokers.memory",
    "nats": "eventbus.brokers.jetstream",
}


@functools.cache
def broker_for(connection: Connection) -> Broker:
    if connection.scheme not in _ADAPTERS:
        raise Mistake(
            "E005",
            f'EVENTBUS["{connection.alias}"]["URL"] has the unknown scheme "{connection.scheme}".',
            suggest(connection.scheme, _ADAPTERS),
        )
    broker: Broker = import_module(_ADAPTERS[connection.scheme]).connect(connection)
    return broker
