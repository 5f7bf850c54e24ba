"""A Kafka broker for development, with nothing to install: librdkafka's mock cluster."""

from eventbus.brokers.embedded.client import EmbeddedBroker
from eventbus.conf import Connection

__all__ = ["connect"]


def connect(connection: Connection) -> EmbeddedBroker:
    return EmbeddedBroker(connection)
