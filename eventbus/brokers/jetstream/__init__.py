"""NATS JetStream, through nats-py. A topic is a stream, and has one partition."""

from importlib.util import find_spec

from eventbus.brokers.base import Broker
from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError

__all__ = ["connect"]


def connect(connection: Connection) -> Broker:
    if find_spec("nats") is None:
        raise ConfigurationError(
            "E005",
            f'EVENTBUS["{connection.alias}"]["URL"] names NATS, but nats-py is not installed.',
            "Run: pip install nats-py",
        )
    from eventbus.brokers.jetstream.broker import JetStreamBroker

    return JetStreamBroker(connection)
